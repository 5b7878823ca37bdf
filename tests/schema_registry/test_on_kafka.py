"""The service on a real broker and registry, with confluent-kafka's serializers as producers."""

import json
import random
import uuid
from types import SimpleNamespace

import orjson
import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
    topic_record_subject_name_strategy,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from streamrank import SnapshotReader, fit
from streamrank.kafka.client import Connection, create_topics
from tests.cluster.conftest import ray_address  # noqa: F401
from tests.cluster.test_on_ray import build_run_command, run_successfully
from tests.kafka import peer
from tests.schema_registry.support import (
    PAIR_SCHEMA,
    build_record_schema,
    compile_message_class,
    encode_frame,
)
from tests.service.instances import get_metric, run_in_thread, run_to_end

NESTED_COLUMNS = {"winner": "winner.sku", "loser": "loser.sku", "weight": "weight"}
# The registry would otherwise be asked for each topic's associations, which Apicurio lacks.
SERIALIZER_CONFIG = {"subject.name.strategy": topic_record_subject_name_strategy}


def generate_events(count=300):
    """The second half has the field that the second schema version adds."""
    rng = random.Random(1)
    pairs = [rng.sample("abcdefg", 2) for _ in range(count)]
    events = [{"winner": winner, "loser": loser} for winner, loser in pairs]
    return [
        e | {"weight": rng.choice([0.5, 3.0])} if 2 * i >= count else e
        for i, e in enumerate(events)
    ]


def create_avro_serializers(client, topic):
    item = json.dumps(build_record_schema("Item", sku="string"))
    client.register_schema(f"{topic}-item", Schema(item, "AVRO"))
    references = [SchemaReference("Item", f"{topic}-item", 1)]
    old = build_record_schema(winner="Item", loser="Item")
    new = build_record_schema(weight="double", loser="Item", winner="Item")
    new["fields"][0]["default"] = 1.0
    schemas = [Schema(json.dumps(schema), "AVRO", references) for schema in (old, new)]
    return [AvroSerializer(client, schema, conf=SERIALIZER_CONFIG) for schema in schemas]


def create_protobuf_serializers(client, topic):
    imports = {f"{topic}/item.proto": 'syntax = "proto3"; message Item { string sku = 1; }'}
    header = f'syntax = "proto3"; import "{topic}/item.proto";'
    old = "message Game { Item winner = 1; Item loser = 2; }"
    new = "message Note {} message Game { Item winner = 1; Item loser = 2; double weight = 3; }"

    def create_serializer(text):
        message_class = compile_message_class(header + text, "Game", imports)
        serializer = ProtobufSerializer(message_class, client, SERIALIZER_CONFIG)
        return lambda row, context: serializer(message_class(**row), context)

    return [create_serializer(old), create_serializer(new)]


def create_json_serializers(client, _topic):
    old = {"title": "Game", "type": "object", "properties": {"winner": {"type": "object"}}}
    new = old | {"properties": old["properties"] | {"weight": {"type": "number"}}}
    return [JSONSerializer(json.dumps(s), client, conf=SERIALIZER_CONFIG) for s in (old, new)]


def serialize_events(create_serializers, registry_url, topic, events):
    with SchemaRegistryClient({"url": registry_url}) as client:
        serializers = create_serializers(client, topic)
        context = SerializationContext(topic, MessageField.VALUE)
        return [
            serializers["weight" in event](
                event | {role: {"sku": event[role]} for role in ("winner", "loser")}, context
            )
            for event in events
        ]


def assert_scores_match(broker, topic, events):
    with SnapshotReader(broker, topic) as reader:
        snapshot = reader.latest(timeout=20)
    expected = fit(events)
    assert dict(zip(snapshot.items, snapshot.scores, strict=True)) == pytest.approx(
        dict(zip(expected.items, expected.scores, strict=True)), abs=1e-5
    )


def read_dead_values(broker, topic):
    return sorted(message.value() for message in peer.consume_messages(broker, f"{topic}.dead"))


SERIALIZER_FACTORIES = [
    create_avro_serializers,
    create_protobuf_serializers,
    create_json_serializers,
]


@pytest.mark.parametrize("create_serializers", SERIALIZER_FACTORIES)
def test_scores_across_a_schema_change_equal_those_of_json(
    broker, registry_url, topic, tmp_path, create_serializers
):
    events = generate_events()
    values = serialize_events(create_serializers, registry_url, topic, events)
    assert len({value[:5] for value in values}) == 2
    invalid = [encode_frame(10**9) + b"x", b"\1" + bytes(20), values[0][:-2]]
    random.Random(2).shuffle(values := values + invalid)
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    peer.produce_values(broker, topic, values)
    run_to_end(broker, topic, tmp_path, schema_registry_url=registry_url, columns=NESTED_COLUMNS)
    assert_scores_match(broker, topic, events)
    assert read_dead_values(broker, topic) == sorted(invalid)


def test_ray_workers_decode_every_format(broker, registry_url, ray_address, topic, tmp_path):  # noqa: F811
    events = generate_events()
    create_topics(Connection(broker), {topic: {}}, partitions=2)
    for index, create_serializers in enumerate(SERIALIZER_FACTORIES):
        values = serialize_events(create_serializers, registry_url, f"{topic}-{index}", events)
        peer.produce_values(broker, topic, values)
    flags = ["--schema-registry-url", registry_url, "--exit-at-end"]
    flags += [f"--column={role}={path}" for role, path in NESTED_COLUMNS.items()]
    run_successfully(build_run_command(broker, topic, topic, tmp_path, ray_address, 2, *flags))
    assert_scores_match(broker, topic, events * 3)


def test_header_framing_is_read_after_an_outage(broker, scripted_registry, topic, tmp_path):
    guid, events = uuid.uuid4(), generate_events()[:150]
    frame = scripted_registry.add_schema(PAIR_SCHEMA, guid=guid)
    context = SerializationContext(topic, MessageField.VALUE, [("trace", b"1")])
    header_schema_id_serializer(b"", context, SimpleNamespace(guid_to_bytes=lambda: frame))
    values = ["\2{winner}\2{loser}".format(**event).encode() for event in events[1:]]
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    producer = peer.create_producer(broker)
    for value in [*values, b"\x08a", orjson.dumps(events[0])]:  # JSON needs no schema
        producer.produce(topic, value, headers=context.headers)
    peer.flush_producer(producer, topic)
    scripted_registry.override = lambda _: (503, {})
    flags = {"schema_registry_url": scripted_registry.url}
    with run_in_thread(broker, topic, tmp_path, **flags) as (status, wait_until):
        wait_until(lambda: len(scripted_registry.requests) >= 2)
        assert not get_metric(status, "events_total")
        scripted_registry.override = lambda _: None
        wait_until(lambda: get_metric(status, "events_total") == len(events))
    assert_scores_match(broker, topic, events)
    assert read_dead_values(broker, topic) == [b"\x08a"]


def test_debezium_changes_give_the_scores_of_the_final_table(broker, topic, tmp_path):
    rng, table, changes = random.Random(3), {}, []
    for event in generate_events():
        key = rng.randrange(60)
        before = table.pop(key, None)
        after = None if before and rng.random() < 0.3 else event | {"id": key}
        operation = "c" if not before else "u" if after else "d"
        changes.append(orjson.dumps({"before": before, "after": after, "op": operation}))
        if after:
            table[key] = after
        else:
            changes.append(None)  # a tombstone
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    peer.produce_values(broker, topic, changes)
    run_to_end(broker, topic, tmp_path, format="debezium")
    assert read_dead_values(broker, topic) == []
    assert_scores_match(broker, topic, list(table.values()))
