"""Tests the mapping of records to events, impressions and clicks."""

import json
import random
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np
import pytest

from streamrank.common.errors import OptionError
from streamrank.common.paths import extract_column, format_path, parse_path
from streamrank.config.input_options import InputOptions
from streamrank.events import MISSING
from streamrank.formats.deserializer import TooManyInvalidEventsError
from streamrank.formats.json_parser import JsonParser
from streamrank.formats.mapped_events import create_deserializer

NOW = 1.8e9
PAIRS = {"columns": {"winner": "result.won", "loser": "result.lost", "ts": "at"}}
SIDES = {"columns": {"first": "left", "second": "right", "winner": "vote"}}
SCORES = {"columns": {"first": "a", "second": "b", "first_score": "x[0]", "second_score": "x[1]"}}
SLATES = {"columns": {"items": "shown[].sku", "winner": "tap.sku"}}
IMPRESSIONS = {
    "kind": "impression",
    "where": {"type": "view"},
    "columns": {"items": "shown[].sku", "slots": "shown[].at"},
}
CLICKS = {"kind": "click", "where": {"type": ["tap", "buy"]}, "columns": {"impression": "view"}}


def encode_records(records):
    return [r if isinstance(r, bytes) else json.dumps(r).encode() for r in records]


def decode_records(inputs, records, max_events=1000):
    deserializer = create_deserializer([InputOptions(**options) for options in inputs], 1024)
    values = encode_records(records)
    return deserializer.decode_values(values, np.full(len(values), NOW), True, max_events)


def list_results(decoded):
    """Return each record's events: the ranks of a valid one, or the reason for its rejection."""
    events, results = decoded.events, []
    reasons = {rejection.index: rejection.reason for rejection in events.rejections}
    for index, header in enumerate(events.event_headers):
        members = events.participants[header["first_participant"] :][: header["size"]]
        names = events.tokens.decode_strings(members["token"].astype(np.int64))
        results.append(
            reasons.get(index) or dict(zip(names, members["rank"].tolist(), strict=True))
        )
    bounds = list(map(decoded.get_event_index, range(len(decoded.values) + 1)))
    return [results[start:end] for start, end in pairwise(bounds)]


@pytest.mark.parametrize(
    ("options", "record", "expected"),
    [
        (PAIRS, {"result": {"won": "a", "lost": 7}, "items": [1]}, [{"a": 0, "7": 1}]),
        (PAIRS, {"result": {"won": 2**70, "lost": 7.0}}, [{str(2**70): 0, "7": 1}]),
        (PAIRS, {"result": {"won": "a", "lost": "b"}, "tie": True}, [{"a": 0, "b": 0}]),
        (SIDES, {"left": "a", "right": "b", "vote": "right"}, [{"b": 0, "a": 1}]),
        (SIDES, {"left": "a", "right": "b", "vote": "a"}, [{"a": 0, "b": 1}]),
        (SIDES, {"left": "a", "right": "b", "vote": "tie (bothbad)"}, [{"a": 0, "b": 0}]),
        (SIDES, {"left": "right", "right": "b", "vote": "right"}, ["shape"]),
        (
            SIDES | {"outcomes": {"0": "second"}},
            {"left": "a", "right": "b", "vote": 0},
            [{"b": 0, "a": 1}],
        ),
        (SCORES, {"a": "p", "b": "q", "x": [1, "3"]}, [{"q": 0, "p": 1}]),
        (SCORES, {"a": "p", "b": "q", "x": None}, []),
        (SLATES, {"shown": [{"sku": "a"}, {"sku": "b"}], "tap": {"sku": "b"}}, [{"b": 0, "a": 1}]),
        (SLATES, {"shown": [{"sku": "a"}, {"sku": "b"}]}, [{"a": 0, "b": 0}]),
        ({}, {"model_a": "x", "model_b": "y", "winner": "model_b"}, [{"y": 0, "x": 1}]),
        ({}, {"home": "x", "away": "y", "home_score": 2, "away_score": 0}, [{"x": 0, "y": 1}]),
        ({}, {"home": "x", "away": "y", "result": "H", "status": "postponed"}, []),
        ({"columns": {"winner": "v"}}, {"left": "x", "right": "y", "v": "y"}, [{"y": 0, "x": 1}]),
        (
            {"where": {"n": 1, "ok": True}},
            {"n": 1, "ok": True, "ranking": [1, 2]},
            [{"1": 0, "2": 1}],
        ),
        ({"where": {"n": 1, "ok": True}}, {"n": 1, "ok": False, "ranking": [1, 2]}, []),
        ({"where": {"tags[]": "x"}}, {"tags": ["y", "x"], "ranking": [1, 2]}, [{"1": 0, "2": 1}]),
    ],
)
def test_a_record_is_read_with_the_layouts_of_files(options, record, expected):
    decoded = decode_records([options], [record])
    assert list_results(decoded) == [expected]
    assert decoded.excluded.tolist() == ([] if expected else [0])


@pytest.mark.parametrize(
    "time",
    [
        1700000000,
        1700000000000,
        1700000000000000,
        "1700000000000000",
        "1700000000.0",
        "2023-11-14 22:13:20 UTC",
    ],
)
def test_times_may_be_microseconds_or_numeric_strings(time):
    decoded = decode_records([PAIRS], [{"result": {"won": "a", "lost": "b"}, "at": time}])
    assert decoded.events.times.tolist() == [
        datetime(2023, 11, 14, 22, 13, 20, tzinfo=UTC).timestamp()
    ]
    assert not decoded.events.rejections


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"result": {"won": "a"}}, 'no value at "result.lost"'),
        ({"result": "a"}, 'no value at "result.won"'),
        ({"result": {"won": "a", "lost": "b"}, "at": "soon"}, "'soon'"),
        (b"\0\0\0\0\x01\x02a", "set schema_registry_url"),
        (b'{"result": ', "broken JSON"),
        (b"3", "must be an object, not 3"),
    ],
)
def test_a_bad_record_is_one_rejection_that_names_its_cause(record, message):
    valid = {"result": {"won": "a", "lost": "b"}}
    decoded = decode_records([PAIRS], [valid, record, valid])
    (rejection,) = decoded.events.rejections
    assert message in rejection.message and len(decoded.events) == 3
    assert decoded.find_source_record(rejection) == (1, *encode_records([record]))


def generate_records(seed, count):
    """Return records that have the keys of every mapping, each often absent or of a wrong type."""
    rng = random.Random(seed)
    scalars = [
        "a",
        "b",
        "left",
        "tie",
        "",
        0,
        1,
        True,
        1.0,
        1.5,
        None,
        "1,234",
        "31/01/2024",
        [],
        {},
    ]

    def pick_value(*usual):
        return rng.choice(usual if rng.random() < 0.85 else scalars)

    def create_record():
        shown = [pick_value({"sku": pick_value(s), "at": pick_value(1, "2")}) for s in "ab"]
        record = {
            "result": pick_value({"won": pick_value("a"), "lost": pick_value("b")}),
            **{key: pick_value("a", "b", "left", 1) for key in ("left", "right", "a", "b", "item")},
            "vote": pick_value("a", "b", "left", "right", "tie"),
            "winner": pick_value("a", "left"),
            "x": pick_value([pick_value(1, "1.234"), pick_value(2, "1,5")]),
            "shown": pick_value(shown),
            "tap": pick_value({"sku": pick_value("a")}),
            "type": pick_value("view", "tap"),
            **{key: pick_value(1700000000, "1700000001000") for key in ("at", "ts", "id", "view")},
        }
        record |= {
            k: pick_value(1) for k in ("tie", "weight", "loser", "count") if rng.random() < 0.1
        }
        return {key: value for key, value in record.items() if rng.random() < 0.93}

    others = [b"", b"{", b"null", b"[]", b'{"winner": "a", "loser": "b", "z": "\xff"}']
    return [
        rng.choices([create_record(), [create_record(), 1], rng.choice(others)], [20, 1, 1])[0]
        for _ in range(count)
    ]


def list_join_rows(decoded, index):
    batch_fields = "record_indices", "item_tokens", "item_bounds"
    return [
        [column[row] for name, column in vars(rows).items() if name not in batch_fields]
        for rows in filter(None, (decoded.impressions, decoded.clicks))
        for row in np.flatnonzero(rows.record_indices == index)
    ]


@pytest.mark.parametrize(
    "inputs",
    [
        [{}],
        [PAIRS],
        [SIDES],
        [SCORES],
        [SLATES],
        [{"where": {"type": "tap"}}],
        [IMPRESSIONS, CLICKS, SIDES],
    ],
)
def test_a_record_is_read_the_same_alone_and_in_any_batch(inputs):
    records = generate_records(1, 300)
    batch = decode_records(inputs, records, 10_000)
    results = list_results(batch)
    assert any(isinstance(event, dict) for events in results for event in events)
    for index, record in enumerate(records):
        alone, start = decode_records(inputs, [record]), batch.get_event_index(index)
        assert list_results(alone) == [results[index]], record
        assert list_join_rows(alone, 0) == list_join_rows(batch, index), record
        for offset, event in enumerate(results[index]):
            if isinstance(event, dict):
                assert alone.events.times[offset] == batch.events.times[start + offset]
                assert alone.events.weights[offset] == batch.events.weights[start + offset]


def test_the_typed_decoder_equals_extraction_from_the_standard_parser():
    records = [record for record in generate_records(2, 600) if isinstance(record, dict)]
    for texts in (["result.won", "shown[].sku", "shown[].at", "x[1]"], ["result", "result.won"]):
        paths = list(map(parse_path, texts))
        parsed = JsonParser(1024).parse_values(encode_records(records), paths)
        assert parsed.columns == {path: extract_column(records, path, MISSING) for path in paths}


def test_two_inputs_split_one_topic_into_impressions_and_clicks():
    view = {"type": "view", "id": 5, "shown": [{"sku": "a", "at": "2"}, {"sku": 9, "at": 4}]}
    tap = {"type": "buy", "view": 5, "item": ["a", 9], "ts": 1700000000}
    decoded = decode_records([IMPRESSIONS, CLICKS], [{"type": "other"}, view, tap, {"type": "tap"}])
    assert list_join_rows(decoded, 1) == [[NOW, "5", None, None, ["a", "9"], [2, 4]]]
    assert list_join_rows(decoded, 2) == [[1.7e9, "5", None, "a"], [1.7e9, "5", None, "9"]]
    assert decoded.excluded.tolist() == [0] and list_results(decoded) == [[], [], [], ["shape"]]
    assert 'no value at "view" or "user"' in decoded.events.rejections[0].message


def test_an_invalid_element_of_an_array_is_its_own_dead_letter():
    rows = [{"k": 0}, {"k": 1, "winner": "a", "loser": "b"}, {"k": 1, "winner": "a", "loser": "a"}]
    decoded = decode_records([{"where": {"k": 1}}], [rows[1], rows])
    index, value = decoded.find_source_record(*decoded.events.rejections)
    assert (index, json.loads(value)) == (1, rows[2])


def test_the_event_limit_ends_a_batch_and_rejects_a_record_of_invalid_rows():
    assert len(decode_records([PAIRS], [[{}] * 3] * 3, max_events=7).values) == 2
    with pytest.raises(TooManyInvalidEventsError):
        decode_records([PAIRS], [[{}] * 8, {}], max_events=7)


def test_roles_that_span_records_are_refused():
    with pytest.raises(OptionError, match="one row per item"):
        decode_records([{"columns": {"group": "race", "item": "driver", "rank": "place"}}], [{}])


@pytest.mark.parametrize("text", ["a", "a.b[].c", 'headers."user.id"', "a[][]"])
def test_a_formatted_path_is_its_source_text(text):
    assert format_path(parse_path(text)) == text
