"""All data stored by release 0.1.0 loads completely. Never regenerate the files in `0.1.0/`."""

import base64
import gzip
import pickle
import shutil
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import orjson
import pytest

import streamrank
from streamrank.kafka.client import Connection, create_topics
from tests.kafka import peer
from tests.oracle import get_scores_by_item
from tests.released.events import (
    BOARD_OPTIONS,
    SHARDED_BOARDS,
    build_checkpointed_events,
    build_later_events,
)

FIXTURE_DIRECTORY = Path(__file__).with_name("0.1.0")
BOARDS = tuple(BOARD_OPTIONS)
CHECKPOINTED_EVENTS = build_checkpointed_events(BOARDS)
PUBLISHED_EVENTS = CHECKPOINTED_EVENTS + build_later_events(BOARDS, day=8)


@pytest.fixture
def topic_prefix(broker):
    """Stored offsets name their topic, so these tests cannot use a random name."""
    yield "released"
    with closing(Connection(broker).create_admin()) as admin:
        admin.delete_topics([name for name in admin.list_topics() if name.startswith("released-")])


def assert_matches_fit(snapshot, events, tolerance=1e-5):
    events = [event for event in events if event["board"] == snapshot.board]
    expected = streamrank.fit(events, **BOARD_OPTIONS[snapshot.board])
    assert snapshot.events == expected.events
    assert {"hidden", "retracted"}.isdisjoint(snapshot.items)
    scores = get_scores_by_item(snapshot)
    assert scores == pytest.approx(get_scores_by_item(expected), abs=tolerance)
    expected_positions = pytest.approx(expected.positions or (), rel=max(tolerance, 1e-3))
    assert (snapshot.positions or ()) == expected_positions


def produce_events(broker, topic, events, partition_count=1):
    create_topics(Connection(broker), {topic: {}}, partition_count)
    producer = peer.create_producer(broker)
    for index, event in enumerate(events):
        producer.produce(topic, orjson.dumps(event), partition=index % partition_count)
    peer.flush_producer(producer, topic)


def read_stored_records(kind):
    return orjson.loads(gzip.decompress((FIXTURE_DIRECTORY / f"{kind}-topic.json.gz").read_bytes()))


def read_stored_snapshots(board):
    records = [record for record in read_stored_records("snapshots") if record["key"] == board]
    return [orjson.loads(base64.b64decode(record["value"])) for record in records]


def restore_topic(broker, topic, kind):
    """Write each stored record at its offset. Tombstones replace transaction markers."""
    name = f"{topic}.{kind}"
    create_topics(Connection(broker), {name: {"cleanup.policy": "compact"}}, 1)
    records = {record["offset"]: record for record in read_stored_records(kind)}
    producer = peer.create_producer(broker)
    for offset in range(max(records) + 2):
        record = records.get(offset, {"key": "marker/0", "value": None})
        producer.produce(name, record["value"] and base64.b64decode(record["value"]), record["key"])
    peer.flush_producer(producer, name)


def run_service(broker, topic, directory, boards, *flags):
    """Run to the end of the input. Return the log and the last snapshot of each board."""
    lines = [
        f"boards.{board}.{option} = {orjson.dumps(value).decode()}\n"
        for board in boards
        for option, value in BOARD_OPTIONS[board].items()
    ]
    (config_path := directory / "config.toml").write_text("".join(lines))
    command = [sys.executable, "-m", "streamrank", "run", "-b", broker, "-t", topic, *flags]
    command += ["--state-dir", directory, "--config", config_path, "--http=off", "--exit-at-end"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    with streamrank.SnapshotReader(broker, topic) as reader:
        return result.stderr, [reader.latest(board, timeout=60) for board in boards]


@pytest.mark.parametrize("board", BOARDS)
def test_a_pickled_ranker_keeps_its_counts_and_event_ids(board):
    ranker = pickle.loads((FIXTURE_DIRECTORY / f"ranker-{board}.pickle").read_bytes())
    assert (ranker.solve().se > 0).all()
    assert_matches_fit(ranker.solve(), CHECKPOINTED_EVENTS)
    ranker.update(build_later_events([board], day=8))
    assert_matches_fit(ranker.solve(), PUBLISHED_EVENTS)


def test_the_weights_topic_is_read(broker, topic_prefix):
    topic = f"{topic_prefix}-weights"
    restore_topic(broker, topic, "weights")
    with streamrank.SnapshotReader(broker, topic) as reader:
        assert sorted(reader.boards(timeout=60)) == sorted(BOARDS)
        snapshots = {board: reader.latest(board, timeout=60) for board in BOARDS}
    # Release 0.1.0 had another click model, so its own snapshot message has the expected values.
    slates, message = snapshots.pop("slates"), read_stored_snapshots("slates")[-1]
    expected_scores = {row["item"]: row["score"] for row in message["items"]}
    assert get_scores_by_item(slates) == pytest.approx(expected_scores, abs=0.01)
    assert (slates.events, list(slates.positions)) == (message["events"], message["positions"])
    assert slates.likelihood == "full"
    for snapshot in snapshots.values():  # five iterations each, and min_change is 0.01
        assert_matches_fit(snapshot, PUBLISHED_EVENTS, tolerance=0.05)


@pytest.mark.parametrize("has_checkpoint", [True, False], ids=["checkpoint", "checkpoint copy"])
def test_the_service_resumes_from_the_stored_topics(broker, topic_prefix, tmp_path, has_checkpoint):
    topic = f"{topic_prefix}-games"
    for kind in ("state", "weights", "snapshots"):
        restore_topic(broker, topic, kind)
    if has_checkpoint:
        shutil.copy(FIXTURE_DIRECTORY / "checkpoint.npz", tmp_path)
    events = PUBLISHED_EVENTS + build_later_events(BOARDS, day=9)
    # The checkpointed records are replaced with invalid ones, so that only the state has them.
    count = len(CHECKPOINTED_EVENTS)
    produce_events(broker, topic, [{}] * count + events[count:])

    log, snapshots = run_service(broker, topic, tmp_path, BOARDS)
    assert ("restored from the checkpoint copy" not in log) == has_checkpoint
    for snapshot in snapshots:
        assert_matches_fit(snapshot, events)
    assert peer.consume_messages(broker, f"{topic}.dead") == []
    published = peer.consume_messages(broker, f"{topic}.snapshots")
    versions = [orjson.loads(record.value())["version"] for record in published if record.value()]
    assert versions == sorted(set(versions))


@pytest.mark.skipif(find_spec("ray") is None, reason="Ray is not installed")
def test_ray_resumes_from_a_sharded_checkpoint(broker, topic_prefix, tmp_path):
    topic = f"{topic_prefix}-sharded"
    shutil.copy(FIXTURE_DIRECTORY / "checkpoint-sharded.npz", tmp_path / "checkpoint.npz")
    checkpointed = build_checkpointed_events(SHARDED_BOARDS)
    later = build_later_events(SHARDED_BOARDS, day=8)
    produce_events(broker, topic, [{}] * len(checkpointed) + later, partition_count=2)

    flags = "--ray", "local", "--workers", "2"
    for snapshot in run_service(broker, topic, tmp_path, SHARDED_BOARDS, *flags)[1]:
        assert_matches_fit(snapshot, checkpointed + later)
    assert peer.consume_messages(broker, f"{topic}.dead") == []
