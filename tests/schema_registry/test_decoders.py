"""The cells that each format produces, and the isolation of malformed records."""

import base64
import sys
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import orjson
import pytest

from streamrank.common.errors import RegistryUnavailableError
from streamrank.events import MISSING
from streamrank.formats.registry.parser import MAX_FRAMED_BYTES
from tests.schema_registry.support import (
    PAIR_SCHEMA,
    build_parser,
    build_record_schema,
    compile_message_class,
    encode_avro,
    parse_columns,
)

PAIR_PROTO = 'syntax = "proto3"; message Game { string winner = 1; string loser = 2; }'
HUGE_COUNT = encode_avro("long", 1 << 60)
# A `bytes` field selects the row decoder in place of the columnar one.
both_avro_decoders = pytest.mark.parametrize("padding_type", ["string", "bytes"])


@both_avro_decoders
def test_avro_paths_reach_nested_and_nullable_fields(scripted_registry, padding_type):
    item = build_record_schema("Item", sku="string", slot=["null", "int"])
    schema = build_record_schema(
        shown=["null", {"type": "array", "items": item}],
        top=["null", "Item"],
        tags={"type": "map", "values": "long"},
        result={"type": "enum", "name": "Result", "symbols": ["tie", "model_a"]},
        id={"type": "string", "logicalType": "uuid"},
        padding=["null", padding_type],
    )
    key = str(uuid.uuid4())
    first, second = {"sku": "é", "slot": 2}, {"sku": "b", "slot": None}
    rows = [
        {"shown": [first, second], "top": first, "tags": {"k": 7}, "result": "tie", "id": key},
        {"shown": None, "top": None, "tags": {}, "result": "model_a", "id": key},
    ]
    frame = scripted_registry.add_schema(schema)
    values = [frame + encode_avro(schema, row) for row in rows]
    expected = {
        "shown[].sku": [["é", "b"], MISSING],
        "shown[].slot": [[2, None], MISSING],
        "shown[1].sku": ["b", MISSING],
        "top": [first, None],
        "top.slot": [2, MISSING],
        "tags.k": [7, MISSING],
        "result": ["tie", "model_a"],
        "result.absent": [MISSING, MISSING],
        "absent": [MISSING, MISSING],
        "": [row | {"padding": None} for row in rows],
    }
    parser = build_parser(scripted_registry.url)
    assert parse_columns(parser, values, *expected) == (list(expected.values()), {})


def test_avro_logical_types_give_times_and_decimals(scripted_registry):
    time, day = datetime(1969, 7, 20, 20, 17, tzinfo=UTC), date(1970, 1, 3)
    times = {
        "ms": ["null", {"type": "long", "logicalType": "timestamp-millis"}],
        "us": {"type": "long", "logicalType": "timestamp-micros"},
        "day": {"type": "int", "logicalType": "date"},
    }
    price = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    row = {"ms": time, "us": time, "day": day, "price": Decimal("-12.50")}
    schemas = [build_record_schema(**times), build_record_schema(**times, price=price)]
    values = [scripted_registry.add_schema(s) + encode_avro(s, row) for s in schemas]
    columns, _ = parse_columns(build_parser(scripted_registry.url), values, *row)
    expected_times = [time.timestamp(), time]
    assert columns == [expected_times, expected_times, [172_800, day], [MISSING, row["price"]]]


def test_renamed_avro_field_is_found_by_its_alias(scripted_registry):
    renamed = build_record_schema(loser="string", victor="string")
    renamed["fields"][1]["aliases"] = ["winner"]
    values = [
        scripted_registry.add_schema(schema) + b"\2a\2b" for schema in (PAIR_SCHEMA, renamed)
    ] * 2
    columns, _ = parse_columns(build_parser(scripted_registry.url), values, "winner", "loser")
    assert columns == [list("abab"), list("baba")]


@both_avro_decoders
@pytest.mark.parametrize(
    "payload", [b"", HUGE_COUNT + b"a", b"\7a", b"\2\xff\0\0", b"\2a" + HUGE_COUNT, b"\xff" * 99]
)
def test_malformed_avro_is_rejected_alone(scripted_registry, padding_type, payload):
    schema = build_record_schema(
        winner="string", items={"type": "array", "items": "int"}, padding=padding_type
    )
    frame = scripted_registry.add_schema(schema)
    values = [frame + b"\2%c\0\0" % (97 + i % 26) for i in range(300)]
    values.insert(123, frame + payload)
    (winners,), errors = parse_columns(build_parser(scripted_registry.url), values, "winner")
    assert winners == [chr(97 + i % 26) for i in range(300)]
    assert list(errors) == [123] and "does not match its Avro schema" in errors[123]


def test_recursive_avro_record_has_a_depth_limit(scripted_registry):
    frame = scripted_registry.add_schema(build_record_schema("Node", next=["null", "Node"]))
    values = [frame + b"\2" * depth + b"\0" for depth in (2, 1_000_000)]
    (cells,), errors = parse_columns(build_parser(scripted_registry.url), values, "next")
    assert cells == [{"next": {"next": None}}] and list(errors) == [1]


@pytest.mark.parametrize(
    ("schema", "schema_type", "message"),
    [
        (build_record_schema(a={"type": "array", "items": "null"}), "AVRO", "in 0 bytes"),
        (build_record_schema(a="Undefined"), "AVRO", "not valid Avro"),
        ('"string"', "AVRO", "must be a record"),
        ('syntax = "proto3"; message {', "PROTOBUF", "does not compile"),
        ("<schema/>", "XSD", "not AVRO, PROTOBUF or JSON"),
    ],
)
def test_unusable_schema_rejects_its_records(scripted_registry, schema, schema_type, message):
    value = scripted_registry.add_schema(schema, schema_type) + HUGE_COUNT
    parser = build_parser(scripted_registry.url)
    for _ in range(2):
        assert message in parse_columns(parser, [value], "a")[1][0]
    assert len(scripted_registry.requests) == 1


def test_protobuf_reference_name_must_be_a_relative_path(scripted_registry, tmp_path):
    reference = {"name": str(tmp_path / "a.proto"), "subject": "a", "version": 1}
    value = scripted_registry.add_schema(PAIR_PROTO, "PROTOBUF", references=[reference]) + b"\0"
    scripted_registry.schemas["/subjects/a/versions/1?deleted=true"] = {"schema": PAIR_PROTO}
    _, errors = parse_columns(build_parser(scripted_registry.url), [value], "winner")
    assert "not a relative path" in errors[0] and not list(tmp_path.iterdir())


def test_protobuf_paths_presence_and_message_indexes(scripted_registry):
    text = """syntax = "proto3"; package shop;
    import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto";
    import "google/type/date.proto"; import "confluent/meta.proto";
    message Item { string sku = 1 [(confluent.field_meta) = {doc: "id"}]; }
    message Outer { map<string, string> unused = 1; message View {
      enum Result { TIE = 0; HOME = 1; }
      repeated Item shown = 1; Item top_item = 2; Result result = 3; int32 goals = 4;
      optional double weight = 5; google.protobuf.Timestamp at = 6; string board = 7;
      google.protobuf.Int32Value count = 8; map<string, int32> tags = 9; google.type.Date day = 10;
    } }"""
    view = compile_message_class(text, "shop.Outer.View")(
        shown=[{"sku": "a"}, {"sku": "b"}],
        top_item={"sku": "c"},
        result=1,
        goals=3,
        weight=0,
        at={"seconds": -5, "nanos": 500_000_000},
        board="x",
        count={"value": 0},
        tags={"k": 7},
    )
    frame = scripted_registry.add_schema(text, "PROTOBUF")
    payloads = [
        b"\4\2\0" + view.SerializeToString(),  # Java's indexes
        b"\4\2\0\x0a\xff\xff\xff\xff\x07",  # a length of 2 GiB
        b"\4\2\2",  # Python's indexes
        b"\2\x08",
        HUGE_COUNT,
        b"\0\x0a\1z",
    ]
    expected = {
        "shown[].sku": [["a", "b"], MISSING, MISSING],
        "topItem.sku": ["c", MISSING, MISSING],
        "result": ["HOME", "TIE", MISSING],
        "goals": [3, 0, MISSING],
        "weight": [0, None, MISSING],
        "at": [-4.5, None, MISSING],
        "board": ["x", None, MISSING],
        "count": [0, None, MISSING],
        "tags.k": [7, MISSING, MISSING],
        "sku": [MISSING, MISSING, "z"],
    }
    parser, values = build_parser(scripted_registry.url), [frame + p for p in payloads]
    columns, errors = parse_columns(parser, values, *expected)
    assert dict(zip(expected, columns, strict=True)) == expected
    assert sorted(errors) == [1, 3, 4] and "message indexes" in errors[3]
    (rows,), _ = parse_columns(parser, values, "")
    assert rows[0]["shown"] == [{"sku": "a"}, {"sku": "b"}] and rows[2] == {"sku": "z"}


def test_protobuf_schema_may_be_a_base64_descriptor(scripted_registry):
    text = """syntax = "proto3"; import "google/protobuf/timestamp.proto"; import "item.proto";
    message Game { Item winner = 1; google.protobuf.Timestamp ts = 2; }"""
    item_text = 'syntax = "proto3"; message Item { string sku = 1; }'
    game_class = compile_message_class(text, "Game", {"item.proto": item_text})
    encoded = base64.b64encode(game_class.DESCRIPTOR.file.serialized_pb).decode()
    references = [{"name": "item.proto", "subject": "a/b", "version": 1}]
    frame = scripted_registry.add_schema(encoded, "PROTOBUF", references=references)
    scripted_registry.schemas["/subjects/a%2Fb/versions/1?deleted=true"] = {"schema": item_text}
    value = frame + b"\0" + game_class(winner={"sku": "a"}, ts={"seconds": 5}).SerializeToString()
    parser = build_parser(scripted_registry.url)
    assert parse_columns(parser, [value], "winner.sku", "ts") == ([["a"], [5]], {})


def test_formats_and_framings_mix_in_one_batch(scripted_registry):
    add_schema = scripted_registry.add_schema
    json_frame = add_schema({}, "JSON", uuid.uuid4())
    values = [
        add_schema(PAIR_SCHEMA) + b"\2a\2x",
        b'{"winner": "b"}',
        json_frame + b'[{"winner": "c"}, {"winner": "d"}]',
        b"[]",
        b"\0\0",
        add_schema(PAIR_SCHEMA, guid=uuid.uuid4()) + b"\2e\2x",
        add_schema(PAIR_PROTO, "PROTOBUF", uuid.uuid4()) + b"\0\x0a\1f",
    ]
    parser = build_parser(scripted_registry.url)
    rows = parser.parse_values(values, [("winner",)])
    assert rows.columns["winner",] == list("abcdef") and list(rows.errors) == [4]
    assert rows.record_indices.tolist() == [0, 1, 2, 2, 5, 6]
    assert parser.create_extractor(values[2])(1) == json_frame + orjson.dumps({"winner": "d"})
    assert "over the limit" in parser.find_limit_violation(values[0] + bytes(MAX_FRAMED_BYTES))


def test_missing_extra_pauses_and_names_the_package(scripted_registry, monkeypatch):
    monkeypatch.delitem(sys.modules, "streamrank.formats.registry.avro", raising=False)
    monkeypatch.setitem(sys.modules, "pyruhvro", None)
    value = scripted_registry.add_schema(PAIR_SCHEMA) + b"\2a\2b"
    with pytest.raises(RegistryUnavailableError, match=r"pip install 'streamrank\[avro\]'"):
        parse_columns(build_parser(scripted_registry.url), [value], "winner")
