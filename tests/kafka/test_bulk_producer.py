"""Tests dead letters in whole batches against kafka-python's encoder and librdkafka's consumer."""

import random
import time

import numpy as np
import pytest
from kafka.record.default_records import DefaultRecordBatchBuilder

from streamrank.formats.messages import Message
from streamrank.kafka import sink as sink_module
from streamrank.kafka.client import BrokerError, Connection, create_topics
from streamrank.kafka.fetch.framing import HEADER_BYTES
from streamrank.kafka.record_batches import encode_batches
from streamrank.kafka.sink import KafkaSink
from streamrank.kafka.timestamps import TimestampRange
from tests.kafka import peer
from tests.service.instances import wait_until


@pytest.mark.parametrize("batch_bytes", [0, 3000, 256 << 10])
def test_batches_equal_those_of_the_library(batch_bytes):
    rng = random.Random(batch_bytes)

    def create_field():
        size = rng.choice([None, 0, 1, 31, 32, 63, 64, 255, 256] * 30 + [8191, 8192, 65536])
        return None if size is None else rng.randbytes(size)

    def create_message():
        names = ["é" * rng.choice([0, 3, 16, 200]) for _ in range(rng.choice([0, 1, 2] * 9 + [70]))]
        headers = tuple((name, create_field()) for name in names)
        timestamp_ms = rng.choice([None, 0, 2**40, 2**63 - 1])
        return Message("dead", create_field(), create_field(), headers, timestamp_ms)

    messages = [create_message() for _ in range(4200)]
    timestamps = np.array([rng.getrandbits(rng.choice([3, 41, 63])) for _ in messages])
    start = 0
    for batch in encode_batches(messages, timestamps, batch_bytes):
        builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, batch_bytes)
        for offset in range(len(batch.timestamps)):
            message, timestamp = messages[start + offset], int(timestamps[start + offset])
            headers = [(name, value or b"") for name, value in message.headers]
            assert builder.append(offset, timestamp, message.key, message.value, headers)
            assert batch.timestamps[offset] == timestamp
        assert batch.data == builder.build()[HEADER_BYTES:]
        start += len(batch.timestamps)
    assert start == len(messages)


def create_sink(broker, topic, config, partitions=1):
    connection = Connection(broker, {"compression.type": "none"} if config else {})
    topics = {"snapshots": f"{topic}.snapshots", "dead": f"{topic}.dead"}
    create_topics(connection, {topics["dead"]: config, topics["snapshots"]: {}}, partitions)
    ranges = {"dead": TimestampRange(60_000, 60_000)}
    sink = KafkaSink(connection, topics, topic, 10**6, timestamp_ranges=ranges)
    sink.fence_producers()
    return sink


def read_records(broker, topic, count):
    wait_until(lambda: len(peer.consume_messages(broker, f"{topic}.dead")) >= count)
    return peer.consume_messages(broker, f"{topic}.dead")


def test_bulk_and_single_sends_store_the_same_records(broker, topic, monkeypatch):
    now_ms = int(time.time() * 1000)
    messages = [
        Message("dead", b"%d" % (i % 20), b"x" * i or None, (("n", None), ("é", b"1")), now_ms - i)
        for i in range(1000)
    ]
    sink = create_sink(broker, topic, {}, partitions=3)
    sink.write([*messages, Message("dead", None, None, timestamp_ms=5)], {})
    monkeypatch.setattr(sink_module, "_MIN_BULK_MESSAGES", 10**6)
    sink.write(messages, {})
    sink.close()
    records = read_records(broker, topic, 2001)
    (keyless,) = (record for record in records if record.key() is None)
    assert keyless.value() is None and keyless.timestamp()[1] >= now_ms
    assert len(records) == 2001
    for partition in range(3):
        selected = [r for r in records if r.partition() == partition and r.key()]
        rows = [(r.key(), r.value(), r.headers(), r.timestamp()) for r in selected]
        assert rows and rows[: len(rows) // 2] == rows[len(rows) // 2 :]


def test_a_batch_over_the_topic_limit_is_split_and_any_failure_aborts_the_round(broker, topic):
    messages = [Message("dead", None, b"%100d" % index) for index in range(100)]
    sink = create_sink(broker, topic, {"max.message.bytes": "4000"})
    sink.write(messages, {})
    with pytest.raises(BrokerError, match="could not publish"):
        sink.write([*messages, Message("dead", None, b"x" * 5000)], {})
    sink.close()
    create_sink(broker, topic, {}).close()  # aborts the open transaction
    assert [r.value() for r in read_records(broker, topic, 100)] == [m.value for m in messages]
