"""Kafka Connect's envelope and Debezium's change events."""

import numpy as np
import orjson
import pytest

from streamrank.config.input_options import InputOptions
from streamrank.formats.mapped_events import create_deserializer
from tests.schema_registry.support import (
    build_parser,
    build_record_schema,
    encode_avro,
    encode_frame,
    parse_columns,
)

OLD, NEW = ({"id": 1, "winner": w, "loser": x, "state": "final"} for w, x in ("ab", "ba"))


def build_change(op, before=None, after=None, source=None):
    return {"before": before, "after": after, "op": op, "source": source}


@pytest.fixture(params=["json", "connect", "avro"])
def codec(request, scripted_registry):
    """A Debezium parser, and the function that encodes a change event for it."""
    if request.param != "avro":
        wrap = (lambda c: {"schema": {}, "payload": c}) if request.param == "connect" else dict
        return build_parser(None, "debezium"), lambda change: orjson.dumps(wrap(change))
    text = ["null", "string"]
    row = build_record_schema("Value", id="int", winner=text, loser=text, state=text)
    source = ["null", build_record_schema("Source", lsn="long")]
    images = {"before": ["null", row], "after": ["null", "Value"]}
    schema = build_record_schema(**images, op="string", source=source)
    frame = scripted_registry.add_schema(schema)
    parser = build_parser(scripted_registry.url, "debezium")
    return parser, lambda change: frame + encode_avro(schema, change)


def decode_values(parser, values, **options):
    deserializer = create_deserializer([InputOptions(**options)], 64, parser)
    return deserializer.decode_values(values, np.full(len(values), 1e9), True, 1000)


def test_connect_payload_is_read_and_tombstones_are_ignored():
    values = [orjson.dumps({"schema": {"winner": "x"}, "payload": OLD}), b"", orjson.dumps(NEW)]
    assert parse_columns(build_parser(None, "connect"), values, "winner") == ([["a", "b"]], {})


def test_each_operation_counts_or_retracts(codec):
    parser, encode = codec
    changes = [("r", None, OLD), ("c", None, NEW), ("u", OLD, NEW), ("d", NEW), ("m",), ("t",)]
    values = [encode(build_change(*change)) for change in changes]
    values.insert(4, b"")
    rows = parser.parse_values(values, [("winner",)])
    assert rows.columns["winner",] == list("ababb")
    assert rows.retract.tolist() == [False, False, True, False, True]
    assert rows.record_indices.tolist() == [0, 1, 2, 2, 3] and list(rows.errors) == [6]


@pytest.mark.parametrize("where", [{}, {"state": "final"}])
@pytest.mark.parametrize(
    "change",
    [
        build_change("u", None, NEW),
        build_change("d", {"id": 1}),
        build_change("d", {"id": 1, "winner": "", "loser": "", "state": None}),
    ],
)
def test_key_only_before_names_replica_identity_full(codec, change, where):
    parser, encode = codec
    values = [encode(build_change("c", None, OLD)), encode(change)]
    events = decode_values(parser, values, where=where).events
    (rejection,) = events.rejections
    assert len(events) == 2 and rejection.index == 1
    assert "REPLICA IDENTITY FULL" in rejection.message


def test_update_that_completes_a_row_only_counts_it(codec):
    parser, encode = codec
    unplayed = dict.fromkeys(NEW) | {"id": 1}
    events = decode_values(parser, [encode(build_change("u", unplayed, NEW))]).events
    assert events.event_headers["retract"].tolist() == [False] and not events.rejections


def test_change_ids_depend_on_the_position_and_not_on_the_batch(codec):
    parser, encode = codec
    first, second = (encode(build_change("u", OLD, NEW, {"lsn": lsn})) for lsn in (1, 2))
    key_only = encode(build_change("d", {"id": 1}, None, {"lsn": 3}))
    values = [key_only, b"{", first, b"", encode(build_change("u", OLD, NEW)), second]
    change_ids = parser.parse_values(values, [("winner",)]).change_ids
    assert change_ids[:2] == parser.parse_values([first], [("loser",)]).change_ids
    assert change_ids[2:4] == [None, None] and len(set(change_ids)) == 3


@pytest.mark.parametrize("format_name", ["auto", "connect", "debezium"])
@pytest.mark.parametrize("frame", [encode_frame(7), b"\1" + bytes(16)])
def test_framed_record_without_a_registry_names_the_option(format_name, frame):
    decoded = decode_values(build_parser(None, format_name), [frame + b"\2a\2b"])
    assert "schema_registry_url" in decoded.events.rejections[0].message
