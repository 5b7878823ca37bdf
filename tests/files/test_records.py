"""A key in JSON or in a dict has the meaning of that CSV column, wherever it first appears."""

import json
import subprocess
import sys

import pytest

import streamrank
from streamrank.common.errors import EventError, OptionError
from streamrank.files import lines, record_blocks
from tests.files.helpers import CASES, assert_fit_fails, assert_wins, read_records

ARENA_WIN = {"model_a": "a", "model_b": "b", "winner": "model_a"}
EVENT_WIN = {"winner": "a", "loser": "b"}
UNKNOWN_KEYS = {"weight": 2, "id": 1, "judge": "j", "left": "1.png", "right": "2.png"}
COMPLETED_STATUS = {"status": "ok", "user": "u", "score": "6-3", "comment": ["x"]}


def dump_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(params=["jsonl", "array", "list", "generator"])
def make_source(request, write_file, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 40_000)
    monkeypatch.setattr(record_blocks, "_BLOCK_RECORDS", 1100)
    return {
        "jsonl": lambda rows: write_file(dump_json_lines(rows), "log.jsonl"),
        "array": lambda rows: write_file(json.dumps(rows, indent=1), "log.json"),
        "list": list,
        "generator": iter,
    }[request.param]


@pytest.mark.parametrize(
    ("win", "late_key", "expected"),
    [
        (ARENA_WIN, {"weight": 7}, {"a": 2507, "b": 0}),
        (ARENA_WIN, {"retract": True}, {"a": 2499, "b": 0}),
        (ARENA_WIN, {"board": "other"}, {"a": 2500, "b": 0}),
        (EVENT_WIN, {"count": 7}, {"a": 2507, "b": 0}),
        (EVENT_WIN, {"Weight": 7}, {"a": 2507, "b": 0}),
        (EVENT_WIN, {"draw": True}, {"a": 2500.5, "b": 0.5}),
        (EVENT_WIN, {"tie": True}, {"a": 2500.5, "b": 0.5}),
    ],
)
def test_a_key_only_in_the_last_row_is_read(make_source, win, late_key, expected):
    snapshot = streamrank.fit(make_source([win] * 2500 + [win | late_key]), board="default")
    assert_wins(snapshot, expected)


def test_a_late_key_is_read_from_a_pipe():
    text = dump_json_lines([ARENA_WIN] * 2500 + [ARENA_WIN | {"retract": True}])
    script = "from tests.files.helpers import read_records; print(read_records('-')[0][-1])"
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, input=text.encode(), capture_output=True, cwd=CASES.parents[2])
    assert b"'retract': True" in result.stdout, result.stderr


def test_a_generator_may_yield_values_that_cannot_be_pickled():
    assert streamrank.fit(ARENA_WIN | {"callback": lambda: 0} for _ in range(3)).events == 3


def test_send_converts_a_late_count_key(read_events, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 10_000)
    sent = read_events(dump_json_lines([EVENT_WIN] * 2500 + [EVENT_WIN | {"count": 7}]), "a.jsonl")
    assert (len(sent), sum(event.get("weight", 1) for event in sent)) == (2501, 2507)


@pytest.mark.parametrize("keys", [UNKNOWN_KEYS, COMPLETED_STATUS])
def test_events_with_unknown_keys_or_a_completed_status_are_sent_unchanged(read_events, keys):
    rows = [EVENT_WIN | keys]
    assert read_events(dump_json_lines(rows), "log.jsonl") == rows


def test_send_reports_the_keys_that_a_conversion_drops(write_file):
    rows = [EVENT_WIN | {"status": status, "user": "u"} for status in ("ok", "postponed")]
    events, notes = read_records(write_file(dump_json_lines(rows), "log.jsonl"))
    assert events == [EVENT_WIN]
    assert "Converted 2 rows to events, without the keys 'user'." in notes


@pytest.mark.parametrize(("key", "role"), [("date", "ts"), ("count", "weight"), ("draw", "tie")])
def test_an_invalid_key_names_the_flag_that_ignores_it(read_events, key, role):
    rows = [EVENT_WIN | {key: "yesterday"}]
    with pytest.raises(EventError, match=f"--column {role}=$"):
        read_events(dump_json_lines(rows), "log.jsonl")
    assert read_events(dump_json_lines(rows), "log.jsonl", columns={role: ""}) == rows


def test_events_read_as_a_table_keep_their_id_and_weight():
    row = EVENT_WIN | {"id": 1, "weight": 3, "draw": False, "judge": "j"}
    assert_wins(streamrank.fit([row, row]), {"a": 3, "b": 0})


def test_a_date_key_is_the_event_time():
    rows = [EVENT_WIN | {"date": "2024-01-01"}, {"winner": "b", "loser": "a", "date": "2024-01-02"}]
    assert_wins(streamrank.fit(rows, half_life="1d"), {"a": 0.5, "b": 1})


def test_integer_ids_over_64_bits_are_exact_in_a_json_table(write_file):
    row = {"model_a": 2**70, "model_b": 2**70 + 1, "winner": "model_b"}
    snapshot = streamrank.fit(write_file(dump_json_lines([row]), "a.jsonl"))
    assert_wins(snapshot, {str(2**70): 0, str(2**70 + 1): 1})


def test_an_error_lists_the_keys_found(make_source):
    with pytest.raises(OptionError, match="'victor', 'vanquished'"):
        streamrank.fit(make_source([{"victor": "a", "vanquished": "b"}]))
    with pytest.raises(EventError, match="The keys found are 'winner', 'looser'"):
        streamrank.fit(make_source([EVENT_WIN, {"winner": "a", "looser": "b"}]))


def test_invalid_json_in_a_table_is_reported_with_its_line_number(write_file):
    path = write_file(f"{json.dumps([ARENA_WIN] * 2)}\n\n{{broken\n7\n", "a.jsonl")
    assert_fit_fails(path, EventError, "line 3: broken JSON")
    with pytest.warns(RuntimeWarning, match="Skipped 2 invalid events"):
        assert streamrank.fit(path, skip_invalid=True).events == 2


def test_nested_objects_are_columns(write_file):
    match = {"home": {"name": "a", "score": 0}, "away": {"name": "b", "score": 2}}
    document = {"name": "League", "count": 2, "matches": [match, match]}
    assert_wins(streamrank.fit(write_file(json.dumps(document), "a.json")), {"a": 0, "b": 2})


def test_a_nested_score_pair_can_be_named(write_file):
    match = {"team1": "a", "team2": "b"}
    matches = [match | {"score": {"ht": [0, 1], "ft": [2, 1]}}, match]
    path = write_file(json.dumps({"matches": matches}, indent=2), "a.json")
    assert_fit_fails(path, OptionError, r"'score\.ft\.0', 'score\.ft\.1'")
    columns = {"first_score": "score.ft.0", "second_score": "score.ft.1"}
    assert [event["ranking"] for event in read_records(path, columns=columns)[0]] == [["a"]]


def test_nan_in_a_json_table_is_an_empty_cell(write_file):
    text = dump_json_lines([ARENA_WIN | {"latency": float("nan")}, ARENA_WIN])
    assert_wins(streamrank.fit(write_file(text, "a.jsonl")), {"a": 2, "b": 0})
