"""Tests the typed JSON decoder against the general parsers and the standard library."""

import random
from collections import Counter
from datetime import UTC, datetime

import numpy as np
import orjson
import pytest

from streamrank.events import MISSING
from streamrank.events.iso_times import parse_iso_times
from streamrank.formats.json_columns import MIN_RECORDS, parse_columns
from tests.fuzz import json_columns

PAIR = b'{"winner":"a","loser":"b"}'
PATHS = (("winner",), ("loser",), ("ts",))


def test_typed_and_general_decoding_agree():
    outcomes = Counter()
    for seed in range(1500):
        json_columns.run_round(random.Random(seed), outcomes)
    assert outcomes["typed"] > 500 and outcomes["rejected"] > 500


@pytest.mark.parametrize(
    "values",
    [
        [PAIR + PAIR, b'{"x":[{}', b"{}]}"],
        [PAIR + b"\n" + PAIR, b'{"x":"}', b'{"}'],
        [PAIR + PAIR, b'{"x":', b"{}}"],
        [PAIR + PAIR, b""],
        [b'{"x":1e999}'],
        [b'{"x":[-1.5E+0400 ]}'],
        [b'{"x":%b}' % (b"9" * 309)],
        [b'{"x":"\xff"}'],
        [b'{"x":%b}' % (b"[" * 1024 + b"]" * 1024)],
    ],
)
def test_values_that_orjson_rejects_are_declined(values):
    for value in values:
        with pytest.raises(orjson.JSONDecodeError):
            orjson.loads(value)
    columns, declined = parse_columns([PAIR] * MIN_RECORDS + values + [PAIR], PATHS)
    assert declined.tolist() == list(range(MIN_RECORDS, MIN_RECORDS + len(values)))
    assert columns[("winner",)].tolist() == ["a"] * MIN_RECORDS + [MISSING] * len(values) + ["a"]


@pytest.mark.parametrize("malformed", [b"{oops}", b"oops", b'{"x":"\xff"}'])
def test_a_step_of_mostly_malformed_values_is_left_to_the_general_parsers(malformed):
    assert parse_columns([PAIR, malformed] * MIN_RECORDS, PATHS) is None


def test_common_variations_are_not_declined():
    values = [
        b' {"winner": 7, "x": "0b3e4567-e89b \xc3\xa9", "y": [1e-100, 12345]}\r\n',
        b'{"ts":null}',
    ]
    columns, declined = parse_columns([PAIR] * MIN_RECORDS + values, PATHS)
    assert not len(declined)
    assert columns[("winner",)][-3:] == ["a", 7, MISSING]
    assert columns[("ts",)][-3:] == [MISSING, MISSING, None]


def test_iso_times_equal_those_of_the_standard_library():
    rng = random.Random(0)
    texts = [json_columns.create_time_text(rng) for _ in range(30_000)]
    column = parse_columns([orjson.dumps({"ts": text}) for text in texts], PATHS)[0][("ts",)]
    times = parse_iso_times(column.tree, column.nodes)
    indices = np.flatnonzero(~np.isnan(times))
    assert len(indices) > 3000
    for index in indices:
        parsed = datetime.fromisoformat(texts[index])
        assert times[index] == parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp(), texts[index]
