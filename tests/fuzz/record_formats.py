"""Fuzz target for registry framing, Avro, Protobuf, JSON Schema and the envelopes.

Corrupt records are mixed with intact ones. Each record must decode as it does on its own.
"""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import orjson
from kafka.record.default_records import DefaultRecordBatchBuilder

from streamrank.config.input_options import InputOptions
from streamrank.formats.envelopes import ConnectParser, DebeziumParser
from streamrank.formats.json_parser import JsonParser
from streamrank.formats.mapped_events import create_deserializer
from streamrank.formats.registry.avro import AvroDecoder
from streamrank.formats.registry.json_schema import JsonSchemaDecoder
from streamrank.formats.registry.parser import RegistryParser
from streamrank.formats.registry.protobuf import ProtobufDecoder
from streamrank.formats.registry.protocols import SCHEMA_ID_HEADER, UnknownSchemaError
from streamrank.kafka.fetch.batches import CorruptBatchError
from streamrank.schema_registry.protoc import compile_proto
from tests.fuzz.framing import corrupt_batch, read_batches
from tests.schema_registry.support import (
    build_record_schema,
    compile_message_class,
    encode_avro,
    encode_frame,
)

PROTO = """syntax = "proto3"; import "google/protobuf/timestamp.proto";
message Change { Row before = 1; Row after = 2; string op = 3; }
message Row { repeated string items = 1; string winner = 2; map<string, int64> tags = 3;
              google.protobuf.Timestamp ts = 4; Row next = 5; }"""
ROW_FIELDS = {
    "items": {"type": "array", "items": "string"},
    "winner": "string",
    "tags": {"type": "map", "values": "long"},
    "ts": ["null", {"type": "long", "logicalType": "timestamp-millis"}],
}
DECIMAL = {"type": "bytes", "logicalType": "decimal", "precision": 9}
ROW_SCHEMAS = [  # the first is decoded by column, and the second by row
    build_record_schema("Row", **ROW_FIELDS),
    build_record_schema("Row", **ROW_FIELDS, weight=["null", DECIMAL], next=["null", "Row"]),
]
AVRO_SCHEMAS = [
    build_record_schema(before=["null", row], after=["null", "Row"], op="string")
    for row in ROW_SCHEMAS
]
INSERTIONS = [
    *(encode_avro("long", number) for number in (-1, 2**31 - 1, 2**40, 2**63 - 1, -(2**63))),
    *(b"\xff" * 11, b"\2" * 5000, b"[" * 5000, b"\0", b"null"),
]
PATHS = [("winner",), ("items", "[]"), ("tags", "k"), ("ts",), ()]


@cache
def build_codecs():
    """Return the Debezium parser, and an encoder of change events for each format."""
    json_parser, change_class = JsonParser(64), compile_message_class(PROTO, "Change")
    decoders = [AvroDecoder(json.dumps(schema)) for schema in AVRO_SCHEMAS]
    decoders += [ProtobufDecoder(compile_proto(PROTO, {})), JsonSchemaDecoder(json_parser)]

    def load_decoder(schema_id):
        if schema_id not in range(len(decoders)):
            raise UnknownSchemaError
        return decoders[schema_id]

    encoders = [
        lambda change: encode_frame(0) + encode_avro(AVRO_SCHEMAS[0], change),
        lambda change: encode_frame(1) + encode_avro(AVRO_SCHEMAS[1], change),
        lambda change: encode_frame(2) + b"\0" + change_class(**change).SerializeToString(),
        lambda change: encode_frame(3) + orjson.dumps(change),
        lambda change: orjson.dumps({"schema": {}, "payload": change}),
    ]
    source = SimpleNamespace(load_decoder=load_decoder)
    return DebeziumParser(RegistryParser(source, ConnectParser(json_parser))), encoders


def generate_change(rng):
    operation, change = rng.choice("crud"), {}
    for image in {"u": ["before", "after"], "d": ["before"]}.get(operation, ["after"]):
        items = rng.sample("abcdé", rng.randrange(2, 5))
        change[image] = {"items": items, "winner": items[0], "tags": {"k": rng.randrange(999)}}
    return {"op": operation, **change}


def corrupt_value(rng, value):
    data = bytearray(value)
    for _ in range(rng.randrange(1, 4)):
        position = rng.randrange(len(data) + 1)
        insertion = rng.choice([rng.randbytes(1), rng.randbytes(1), b"", rng.choice(INSERTIONS)])
        data[position : position + rng.choice([0, 1, 1, 1, 999])] = insertion
    return bytes(data)


def parse_records(parser, values):
    """Return the rows and the error of each record, as comparable text."""
    rows = parser.parse_values(values, PATHS)
    indices = range(len(values)) if rows.record_indices is None else rows.record_indices
    results = [[rows.errors[i]] if i in rows.errors else [] for i in range(len(values))]
    for index, *cells in zip(indices, *rows.columns.values(), strict=True):
        assert index not in rows.errors
        results[index].append(repr(cells))
    return results


def check_header_framing(rng, value):
    builder = DefaultRecordBatchBuilder(2, 0, False, 7, 0, 0, 1 << 30)
    builder.append(0, 1, None, b"\2" + value, [("a", None), (SCHEMA_ID_HEADER, encode_frame(1))])
    batch = bytes(builder.build())
    assert list(read_batches(batch)[0].values) == [encode_frame(1) + b"\2" + value]
    try:
        parts = read_batches(corrupt_batch(rng, batch))
    except CorruptBatchError:
        return
    assert all(len(value) < len(batch) for part in parts for value in part.values)


def run_round(rng, outcomes):
    parser, encoders = build_codecs()
    encoders = rng.sample(encoders, rng.choice([1, 1, len(encoders)]))
    changes = [generate_change(rng) for _ in range(rng.randrange(1, 12))]
    intact = [rng.choice(encoders)(change) for change in changes]
    values = [corrupt_value(rng, value) if rng.random() < 0.4 else value for value in intact]
    results = parse_records(parser, values)
    assert results == [parse_records(parser, [value])[0] for value in values]

    deserializer = create_deserializer([InputOptions()], 64, parser)
    decoded = deserializer.decode_values(values, np.full(len(values), 1e9), True, 50_000)
    rejected = {decoded.find_source_record(r)[0] for r in decoded.events.rejections}
    for index, change in enumerate(changes):
        if values[index] == intact[index]:
            event_count = decoded.get_event_index(index + 1) - decoded.get_event_index(index)
            assert index not in rejected and event_count == len(change) - 1
        outcomes["rejected" if index in rejected else "read"] += 1
    check_header_framing(rng, values[0])
