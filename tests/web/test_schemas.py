import json
import time
from dataclasses import replace
from itertools import product

import pytest
from jsonschema import Draft202012Validator

from streamrank.formats.json_events import decode_records
from streamrank.formats.snapshots import encode_snapshot
from streamrank.web.response_models import read_json_schema
from tests.snapshot.test_terms import create_arena_snapshot
from tests.support import make_wins, solve_events
from tests.web.serving import create_task, ingest_events

EVENT_VALIDATOR = Draft202012Validator(json.loads(read_json_schema("event")))
SNAPSHOT_VALIDATOR = Draft202012Validator(json.loads(read_json_schema("snapshot")))
ABSENT = object()
SHAPES = [
    {"winner": "a", "loser": "b"},
    {"items": ["a", "b"], "winner": "a"},
    {"items": ["a", "b"], "tie": True},
    {"ranking": ["a", "b"]},
    {"ranking": ["a"], "items": ["a", "b"]},
    {"item": "a", "hidden": True},
]


def get_rejection_reasons(records):
    """Return the decoder's rejection reasons, by record index."""
    values = [json.dumps(record).encode() for record in records]
    return {
        decoded.find_source_record(rejection)[0]: rejection.reason
        for decoded in decode_records(values, time.time(), True)
        for rejection in decoded.events.rejections
    }


def assert_agreement(records):
    reasons = get_rejection_reasons(records)
    assert 0 < len(reasons) < len(records)
    for index, record in enumerate(records):
        # A schema cannot compare one field's values with another's.
        if (reason := reasons.get(index)) not in ("outside", "duplicate"):
            assert EVENT_VALIDATOR.is_valid(record) == (reason is None), (record, reason)


def test_the_schemas_conform_to_the_metaschema():
    for validator in (EVENT_VALIDATOR, SNAPSHOT_VALIDATOR):
        Draft202012Validator.check_schema(validator.schema)


def test_the_schema_and_the_decoder_agree_on_every_field_combination():
    choices = {
        "winner": [ABSENT, None, "a", ["a", "b"]],
        "loser": [ABSENT, None, "b"],
        "items": [ABSENT, None, ["a"], ["a", "b"]],
        "ranking": [ABSENT, ["a"], [["a", "b"]]],
        "tie": [ABSENT, False, True],
        "item": [ABSENT, "a"],
        "hidden": [ABSENT, False],
    }
    rows = (zip(choices, values, strict=True) for values in product(*choices.values()))
    assert_agreement([{key: value for key, value in row if value is not ABSENT} for row in rows])


def test_the_schema_and_the_decoder_agree_on_every_value_type_in_every_field():
    fields = "winner loser items ranking tie item hidden weight ts id board retract other"
    values = [None, True, False, 0, -1, 7, 0.5, "", "a", "x" * 1024, "x" * 1025, {}, []]
    values += [["a"], ["a", 7], [[]], [["a"]], ["a", ["b"]], [[["a", "b"]]], ["a", None]]
    records = [base | {key: value} for base, key, value in product(SHAPES, fields.split(), values)]
    records += [SHAPES[0] | {"ts": ts} for ts in ("2020-01-02", "2020-01-02T03:04Z", 1.6e12)]
    records += [SHAPES[0] | {"weight": weight} for weight in (1e15, 1.1e15)]
    assert_agreement([*records, SHAPES, [], [SHAPES], [SHAPES[0], {}], 7, None])


def test_published_messages_conform_to_the_schema_and_have_no_undeclared_field():
    options = {"shop": {"no_choice": True, "position_bias": True, "half_life": "1d"}}
    task = create_task(options, iterations=1)
    chain = [event for index in range(50) for event in make_wins(index, index + 1)]
    slate = {"board": "shop", "items": ["a", "b"], "winner": "b"}
    retraction = {"board": "empty", "winner": "a", "loser": "b", "retract": True}
    assert not ingest_events(task, [*chain, slate, retraction])
    published = task.publish_snapshots(time.time(), idle=False)
    published += task.publish_final_snapshots(time.time())
    values = [message.value for message in published]
    terms = replace(create_arena_snapshot(), positions=(1.0, 0.5), position_se=(0.0, 0.1))
    values.append(encode_snapshot(terms.anchor_scores("a")))
    dated_events = [event | {"ts": 86_400 * day} for day, event in enumerate(chain)]
    values.append(encode_snapshot(solve_events(dated_events, half_life="auto")))
    messages = list(map(json.loads, [*values, encode_snapshot(solve_events(chain, with_se=True))]))
    for message in messages:
        SNAPSHOT_VALIDATOR.validate(message)
    rows = [row for message in messages for row in message["items"]]
    assert {row["se"] is None for row in rows} == {True, False}
    declared = SNAPSHOT_VALIDATOR.schema["$defs"]
    assert set().union(*messages) == {*declared["Summary"]["properties"], "items"}
    assert set().union(*rows) == set(declared["Row"]["properties"])


@pytest.mark.parametrize("change", [{"format": 2}, {"items": [{"item": 7}]}, {"convergence": {}}])
def test_the_snapshot_schema_rejects_invalid_messages(change):
    message = json.loads(encode_snapshot(solve_events(make_wins("a", "b"), with_se=True)))
    assert not SNAPSHOT_VALIDATOR.is_valid(message | change)
