import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrank.formats.json_events import JsonDeserializer
from tests.pipeline.driver import TaskDriver, create_records, get_error_message

TEXT = st.text('[]{}"\\a')
JSON = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def compute_depth(value):
    if isinstance(value, str):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(compute_depth, children), default=0)


def create_nested_event(levels):
    depth = levels - 1
    return b'{"winner": "a", "loser": "b", "extra": %b%b}' % (b"[" * depth, b"]" * depth)


@given(JSON, st.integers(1, 4))
def test_nesting_is_that_of_the_parsed_value(value, limit):
    violation = JsonDeserializer(limit).find_limit_violation(orjson.dumps(value))
    assert bool(violation) == (compute_depth(value) > limit)


@pytest.mark.parametrize(
    ("options", "valid", "invalid", "expected_message"),
    [
        (
            {"max_record_bytes": 99},
            create_nested_event(2).ljust(99),
            create_nested_event(2).ljust(100),
            "max_record_bytes",
        ),
        ({"max_nesting": 8}, create_nested_event(8), create_nested_event(9), "max_nesting"),
        ({}, create_nested_event(1024), create_nested_event(1025), "JSON"),
    ],
    ids=["size", "nesting", "default nesting"],
)
def test_a_record_over_a_limit_is_a_dead_letter(options, valid, invalid, expected_message):
    task = TaskDriver(**options).task
    first, second = task.ingest_batch(
        [create_records([valid]), create_records([valid, invalid, b"invalid", valid])], 0.0
    )
    assert (first.value, second.value) == (invalid, b"invalid")
    assert expected_message in get_error_message(first)
    assert task.view.ingest_stats.events == 3
