import json
import math
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from streamrank.formats.messages import Message
from streamrank.formats.weights import WeightsEncoder
from streamrank.formats.weights_assembler import WeightsAssembler, WeightsFormatError
from streamrank.snapshot import Catalogue, Convergence
from tests.pipeline.driver import assemble_snapshot
from tests.published import get_score_map, make_long_names, make_snapshot

MAX_BYTES = 16_384
MIN_CHANGE = 0.01


def create_encoder():
    return WeightsEncoder(MIN_CHANGE, MAX_BYTES)


def get_live_keys(messages):
    return {key for key, value in {m.key: m.value for m in messages}.items() if value is not None}


def test_a_full_copy_round_trips_every_field():
    sent = make_snapshot(
        {"7": 0.1, "007": -2.0, 'a"\x00é': 1 / 3},
        se=np.array([0.5, np.nan, 0.25]),
        component=np.array([0, 1, 1]),
        components=2,
        convergence=Convergence(False, 2, 0.1, math.inf),
        board="a/1",
        estimator="asr",
        prior=0.25,
        events=12,
        positions=(1.0, 0.5),
        no_choice_score=2.0,
        version=17,
        offsets={"T": {0: 3, 1: 9}},
    )
    messages = create_encoder().encode_full_copy(sent)
    assembled = assemble_snapshot(messages, "a/1")
    assert assembled.top(None) == sent.top(None)
    for name in (
        *("components", "convergence", "board", "estimator", "prior", "events", "positions"),
        *("no_choice_score", "version", "time", "offsets"),
    ):
        assert getattr(assembled, name) == getattr(sent, name)
    total = math.exp(0.1) + math.exp(-2) + math.exp(1 / 3)
    assert json.loads(messages[-1].value)["log_total"] == pytest.approx(math.log(total))


@pytest.mark.parametrize(
    ("names", "limit"),
    [
        (make_long_names(20_000, 6), 1_000_000),
        ([f"{n:03}" + "\x01" * 1021 for n in range(99)], 65_536),
    ],
    ids=["many", "escaped"],
)
def test_parts_fit_the_limit_for_any_ids(names, limit):
    encoder, catalogue, board = WeightsEncoder(MIN_CHANGE, limit), Catalogue([]), "\x02" * 1024
    scores = dict.fromkeys(names, -1.2345678901234567e-100)
    copy = encoder.encode_full_copy(make_snapshot(scores, catalogue, board=board))
    removal = encoder.encode_delta(make_snapshot({}, catalogue, board=board, version=2))
    assert len(copy) > 2 and max(message.size for message in copy + removal) <= limit
    assert get_score_map(assemble_snapshot(copy, board)) == scores
    assert assemble_snapshot(copy[:-1], board) is None
    assert len(assemble_snapshot(copy + removal, board)) == 0


def test_a_delta_holds_only_changed_items_and_small_changes_accumulate():
    encoder, catalogue = create_encoder(), Catalogue([])
    log = encoder.encode_full_copy(make_snapshot({"a": 0.0, "b": 0.0, "c": 0.0}, catalogue))
    log += encoder.encode_delta(
        make_snapshot({"a": 0.006, "b": 0.5, "d": 0.0}, catalogue, version=2)
    )
    part = json.loads(log[-1].value)
    assert part["items"] == ["b", "d"]
    assembled = assemble_snapshot(log)
    assert get_score_map(assembled) == {"a": 0.0, "b": 0.5, "d": 0.0}
    assert not assembled.convergence.converged
    assert assembled.convergence.error == pytest.approx(0.006 + 4e-7)

    log += encoder.encode_delta(
        make_snapshot({"a": 0.012, "b": 0.5, "c": 0, "d": 0}, catalogue, version=3)
    )
    assert json.loads(log[-1].value)["items"] == ["a", "c"]
    assert get_score_map(assemble_snapshot(log)) == {"a": 0.012, "b": 0.5, "c": 0.0, "d": 0.0}


def test_a_delta_is_rounded_and_its_error_includes_the_rounding():
    encoder, first = create_encoder(), make_snapshot({"a": 0.0, "b": 0.0})
    second = replace(first, scores=np.array([1 / 3, -2.5]), se=np.array([0.12345, 0.00012345]))
    assembled = assemble_snapshot(encoder.encode_full_copy(first) + encoder.encode_delta(second))
    assert (assembled.scores.tolist(), assembled.se.tolist()) == ([0.333, -2.5], [0.123, 0.000123])
    assert assembled.convergence.error == pytest.approx(1 / 3 - 0.333 + 4e-7)


def test_a_new_se_or_component_is_in_the_delta():
    encoder = create_encoder()
    first = make_snapshot({"a": 0.0, "b": 0.0, "c": 0.0})
    second = replace(first, se=np.array([0.3, np.nan, np.nan]), component=np.array([0, 1, 0]))
    log = encoder.encode_full_copy(first) + encoder.encode_delta(second)
    assert json.loads(log[-1].value)["items"] == ["a", "b"]
    assert assemble_snapshot(log).top(None) == second.top(None)


def test_a_returned_snapshot_is_immutable():
    encoder, catalogue, assembler = create_encoder(), Catalogue([]), WeightsAssembler()
    for message in encoder.encode_full_copy(make_snapshot({"a": 0.0, "b": 1.0}, catalogue)):
        assembler.add_record(message.key, message.value)
    first = assembler.get_latest_snapshot("default")
    for message in encoder.encode_delta(make_snapshot({"a": 5.0, "c": 1.0}, catalogue, version=2)):
        assembler.add_record(message.key, message.value)
    assert get_score_map(assembler.get_latest_snapshot("default")) == {"a": 5.0, "c": 1.0}
    assert get_score_map(first) == {"a": 0.0, "b": 1.0} and "c" not in first


def test_a_full_copy_deletes_the_keys_that_it_does_not_use():
    encoder, catalogue = create_encoder(), Catalogue([])
    log = encoder.encode_full_copy(
        make_snapshot(dict.fromkeys(make_long_names(60), 0.0), catalogue)
    )
    small = make_snapshot({"a": 0.0}, catalogue, version=2)
    log += encoder.encode_delta(small)
    assert len(get_live_keys(log)) > 6
    assert get_live_keys(log + encoder.encode_full_copy(small)) == {b"default/0"}
    encoder.require_full_copy()  # that last copy was aborted
    assert not encoder.can_encode_delta(small)
    assert get_live_keys(log + encoder.encode_full_copy(small)) == {b"default/0"}
    restarted = WeightsEncoder(MIN_CHANGE, MAX_BYTES, encoder.max_parts)
    assert get_live_keys(log + restarted.encode_full_copy(small)) == {b"default/0"}


@pytest.mark.parametrize("seed", range(10))
def test_tombstones_delete_a_board_and_a_later_copy_restores_it_in_any_partition_order(seed):
    rng, names = random.Random(seed), make_long_names(60)
    first, second = (
        create_encoder().encode_full_copy(make_snapshot(dict.fromkeys(names, v), version=v))
        for v in (1, 2)
    )
    deletion = first + [Message("weights", message.key, None) for message in first]
    for log, expected_boards in ((deletion, []), (deletion + second, ["default"])):
        assembler = WeightsAssembler()
        for message in interleave_partitions(log, rng):
            board = assembler.add_record(message.key, message.value)
            snapshot = assembler.get_latest_snapshot(board)
        assert assembler.boards == expected_boards
        if expected_boards:
            assert get_score_map(snapshot) == dict.fromkeys(names, 2)
        else:
            assert snapshot is None


def generate_log(rng):
    """Return a random log of two boards, and the expected scores at each (board, version)."""
    names, log, expected = make_long_names(40), [], {}
    boards = {name: [create_encoder(), Catalogue([]), {}, {}] for name in "ab"}
    for version in range(1, 25):
        name = rng.choice("ab")
        encoder, catalogue, scores, published = boards[name]
        for item in rng.sample(names, rng.choice([1, 5, 40])):
            scores[item] = round(scores.get(item, 0) + rng.choice([0.004, 0.004, -1.0]), 3)
        for item in rng.sample(sorted(scores), min(len(scores), rng.choice([0, 0, 2, 30]))):
            del scores[item]
        if rng.random() < 0.1:  # a restart without the saved part count
            encoder = boards[name][0] = create_encoder()
        snapshot = make_snapshot(scores, catalogue, board=name, version=version)
        if encoder.can_encode_delta(snapshot) and rng.random() < 0.7:
            log += encoder.encode_delta(snapshot)
            unchanged = {
                i for i in published if abs(published[i] - scores.get(i, math.inf)) <= MIN_CHANGE
            }
            published = {
                item: published[item] if item in unchanged else scores[item] for item in scores
            }
        else:
            log += encoder.encode_full_copy(snapshot)
            published = dict(scores)
        expected[name, version] = boards[name][3] = published
    return log, expected


def compact_log(log, rng):
    """Remove a random fraction of the superseded records, as the log cleaner would."""
    last = {message.key: offset for offset, message in enumerate(log)}
    fraction = rng.choice([0, 0.1, 0.5, 1])
    kept, seen = [], set()
    for offset, message in enumerate(log):
        is_expired = message.value is None and message.key not in seen  # an old tombstone
        if (offset == last[message.key] and not is_expired) or rng.random() >= fraction:
            kept.append(message)
            seen.add(message.key)
    return kept


def interleave_partitions(log, rng):
    """Assign the keys to three partitions, and interleave the partitions randomly."""
    partition_by_key = {key: rng.randrange(3) for key in sorted({message.key for message in log})}
    read_order = [partition_by_key[message.key] for message in log]
    rng.shuffle(read_order)
    partitions = [iter([m for m in log if partition_by_key[m.key] == n]) for n in range(3)]
    return [next(partitions[number]) for number in read_order]


@pytest.mark.parametrize("seed", range(40))
def test_a_reader_gets_only_complete_versions_and_ends_on_the_last(seed):
    rng = random.Random(seed)
    log, expected = generate_log(rng)
    cases = [(False, 1), (False, 0.2), (False, 0), (True, 1), (True, 0.2)]
    for is_partitioned, read_probability in cases:
        messages = compact_log(log, rng)
        assembler, versions = WeightsAssembler(), {}
        for message in interleave_partitions(messages, rng) if is_partitioned else messages:
            board = assembler.add_record(message.key, message.value)
            is_read = rng.random() < read_probability
            if is_read and (snapshot := assembler.get_latest_snapshot(board)) is not None:
                assert get_score_map(snapshot) == expected[board, snapshot.version]
                assert snapshot.version >= versions.get(board, 0)
                versions[board] = snapshot.version
        for board, version in dict(expected.keys()).items():
            assert assembler.get_latest_snapshot(board).version == version
            assert get_score_map(assembler.get_latest_snapshot(board)) == expected[board, version]


@pytest.mark.parametrize("seed", range(10))
def test_the_documented_consumer_gets_only_complete_versions_and_ends_on_the_last(seed):
    page = (Path(__file__).parents[2] / "docs" / "snapshots.md").read_text()
    code_blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    (source,) = [code for code in code_blocks if "def versions" in code]
    exec(source, names := {})
    rng = random.Random(seed)
    log, expected = generate_log(rng)
    last = {}
    for board, version, scores in names["versions"](m.value for m in compact_log(log, rng)):
        assert scores == expected[board, version]
        last[board] = version
    assert last == dict(expected.keys())


def test_a_service_that_lost_its_state_cannot_cause_a_mix_by_repeating_a_version():
    old = make_snapshot(dict.fromkeys(make_long_names(30), 0.0))
    new = make_snapshot(dict.fromkeys(make_long_names(30), 1.0), time=old.time.replace(hour=13))
    before, after = (create_encoder().encode_full_copy(snapshot) for snapshot in (old, new))
    assert assemble_snapshot(before[1:] + after[:1]) is None


@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        (b"default/0", b'{"format": 2}', "format 2.*upgrade"),
        (b"default/0", b"{", "malformed"),
        (b"default/0", b'{"format": 1, "copy": "1"}', "malformed"),
        (b"default", b"{}", "form BOARD/PART"),
        (None, b"{}", "form BOARD/PART"),
    ],
)
def test_a_message_that_cannot_be_read_is_a_clear_error(key, value, expected_message):
    assembler = WeightsAssembler()
    with pytest.raises(WeightsFormatError, match=expected_message):
        assembler.get_latest_snapshot(assembler.add_record(key, value))
