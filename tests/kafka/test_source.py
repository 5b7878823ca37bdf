"""KafkaSource must return the same records as kafka-python's unpatched poll()."""

import random
import socket
import time
from collections import deque
from contextlib import closing

import pytest
from kafka import TopicPartition

from streamrank.common.errors import StreamrankError
from streamrank.formats.progress import OffsetRun
from streamrank.kafka.client import Connection, create_topics, send_values
from streamrank.kafka.fetch.source import KafkaSource, PositionLostError
from tests.kafka import peer

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]


def read_with_source(connection, topic, starts=None, max_records=1000):
    rows = []
    with closing(KafkaSource(connection, topic, max_records, 0.001)) as source:
        source.seek({topic: starts or {}})
        while not source.is_at_end():
            batch = source.read(30)
            assert sum(len(records.values) for records in batch) <= max_records
            for records in batch:
                assert all(records.offsets < records.next_offset)
                for index, value in enumerate(records.values):
                    record = records.get_record(index)
                    assert value == (record.value or b"")
                    position = records.partition, int(records.offsets[index])
                    timestamp_ms = round(records.timestamps[index] * 1000)
                    assert record.timestamp_ms == timestamp_ms
                    contents = record.key, record.value, list(record.headers)
                    rows.append((*position, timestamp_ms, *contents))
    return sorted(rows, key=lambda row: row[0])


def read_with_poll(connection, topic, starts=None):
    rows = []
    with closing(connection.create_consumer()) as consumer:
        partitions = [TopicPartition(topic, n) for n in consumer.partitions_for_topic(topic)]
        consumer.assign(partitions)
        for partition, start in consumer.beginning_offsets(partitions).items():
            consumer.seek(partition, (starts or {}).get(partition.partition, start))
        ends = consumer.end_offsets(partitions)
        while any(consumer.position(partition) < end for partition, end in ends.items()):
            for records in consumer.poll(20).values():
                rows += [
                    (r.partition, r.offset, r.timestamp, r.key, r.value, r.headers) for r in records
                ]
    return sorted(rows, key=lambda row: row[0])


@pytest.fixture
def connection(broker):
    return Connection(broker, {"fetch.max.wait.ms": 20})


def create_random_record(rng):
    return {
        "key": rng.choice([None, b"", rng.randbytes(5)]),
        "value": rng.choice([None, b"", b"a\0b", rng.randbytes(300), b"x" * rng.randrange(2000)]),
        "headers": rng.choice([[], [("é", b"1"), ("é", b"")]]),
        "timestamp": int(time.time() * 1000) + rng.randrange(-(10**6), 10**6),
    }


@pytest.mark.parametrize("timestamp_type", ["CreateTime", "LogAppendTime"])
def test_a_random_log_reads_as_with_plain_poll(broker, connection, topic, timestamp_type):
    rng = random.Random(timestamp_type)
    create_topics(connection, {topic: {"message.timestamp.type": timestamp_type}}, partitions=2)
    producers = [peer.create_producer(broker, True, compression_type=codec) for codec in CODECS]
    pending = {}  # records in each open transaction
    committed_count = 0
    for index in [*rng.choices(range(5), k=45), *range(5)]:
        producer = producers[index]
        if index not in pending:
            producer.begin_transaction()
        count = rng.choice([1, 3, 60])
        pending[index] = pending.get(index, 0) + count
        for _ in range(count):
            producer.produce(topic, partition=rng.randrange(2), **create_random_record(rng))
        peer.flush_producer(producer, topic)
        if (outcome := rng.random()) < 0.3:
            producer.abort_transaction(30)
            del pending[index]
        elif outcome < 0.6:
            producer.commit_transaction(30)
            committed_count += pending.pop(index)
    for index in pending:
        producers[index].abort_transaction(30)
    # Transaction markers are written asynchronously.
    while len(all_rows := read_with_poll(connection, topic)) < committed_count:
        time.sleep(0.05)

    assert len(all_rows) == committed_count
    assert read_with_source(connection, topic) == all_rows
    # Small fetches end inside batches, and seeks land inside batches and aborted transactions.
    small = Connection(broker, {**connection.settings, "max.partition.fetch.bytes": 5000})
    for _ in range(3):
        starts = {0: rng.randrange(300), 1: rng.randrange(300)}
        expected = [row for row in all_rows if row[1] >= starts[row[0]]]
        assert read_with_source(small, topic, starts, max_records=7) == expected


@pytest.mark.parametrize("codec", CODECS[1:])
def test_the_java_framing_of_each_codec_is_read(connection, topic, codec):
    create_topics(connection, {topic: {"compression.type": codec}})  # the broker recompresses
    values = [b"value %d" % i * 20 for i in range(1000)]
    peer.produce_values(connection.bootstrap_servers, topic, values)
    assert [row[4] for row in read_with_source(connection, topic)] == values


def test_gaps_left_by_compaction_are_skipped(broker, connection, topic):
    compacted = {"cleanup.policy": "compact", "segment.ms": "1", "min.cleanable.dirty.ratio": "0"}
    create_topics(connection, {topic: compacted})
    producer = peer.create_producer(broker, compression_type="lz4")
    for _ in range(3):
        for i in range(100):
            key = b"once %d" % random.getrandbits(60) if i % 10 == 3 else b"again"
            producer.produce(topic, b"%d" % i, key)
        peer.flush_producer(producer, topic)
        time.sleep(0.01)
    producer.produce(topic, b"closes the last segment", b"last")
    peer.flush_producer(producer, topic)
    while len(expected := read_with_poll(connection, topic)) > 30 + 2:
        time.sleep(0.2)
    assert read_with_source(connection, topic) == expected
    assert read_with_source(connection, topic, {0: 97}) == [row for row in expected if row[1] >= 97]


def test_lag_falls_to_zero_and_added_partitions_are_read(broker, topic):
    connection = Connection(broker, {"metadata.max.age.ms": 200, "fetch.max.wait.ms": 20})
    send_values(connection, topic, [b"old"] * 5)
    with closing(KafkaSource(connection, topic, 3, 0.001)) as source:
        source.seek({})
        assert source.get_lag() == {topic: {0: 5}}
        assert source.read(30)[0].next_offset == 3
        assert source.get_lag() == {topic: {0: 2}}
        source.read(30)
        assert source.get_lag() == {topic: {0: 0}}
        with closing(connection.create_admin()) as admin:
            admin.create_partitions({topic: 2})
            admin.wait_for_topics([topic])
        producer = peer.create_producer(broker)
        producer.produce(topic, b"new", partition=1)
        peer.flush_producer(producer, topic)
        (records,) = source.read(30)
    assert (records.partition, records.values) == (1, [b"new"])


def test_reading_continues_after_the_connection_drops(connection, topic):
    send_values(connection, topic, [b"before"])
    with closing(KafkaSource(connection, topic, 10, 0.001)) as source:
        source.seek({})
        assert source.read(30)[0].values == [b"before"]
        source._fetcher.consumer._manager._conns[1].transport._sock.shutdown(socket.SHUT_RDWR)
        send_values(connection, topic, [b"after"])
        assert source.read(30)[0].values == [b"after"]


def test_an_out_of_range_position_is_rejected(connection, topic):
    send_values(connection, topic, [b"x"] * 10)
    with closing(connection.create_admin()) as admin:
        admin.delete_records({TopicPartition(topic, 0): 5})
    with pytest.raises(PositionLostError, match="before 5 has expired"):
        read_with_source(connection, topic, {0: 4})
    with pytest.raises(PositionLostError, match="re-created"):
        read_with_source(connection, topic, {0: 11})
    with (
        closing(KafkaSource(connection, topic, 1, 1)) as source,
        pytest.raises(StreamrankError, match="come from 'another'"),
    ):
        source.seek({"another": {0: 5}})
    assert [row[1] for row in read_with_source(connection, topic)] == [5, 6, 7, 8, 9]


def test_peeked_parts_are_read_later_and_a_replay_stops_at_its_end_offset(broker, topic):
    connection = Connection(broker)
    create_topics(connection, {topic: {}}, partitions=1)
    values = [b"%050d" % number for number in range(80_000)]
    peer.produce_values(broker, topic, values)

    with closing(KafkaSource(connection, topic, 10_000, 0.001)) as source:
        source.seek({})
        runs, read = deque([OffsetRun(0, 5, topic=topic), OffsetRun(0, 25_001, topic=topic)]), []
        while runs:
            read += source.replay_runs(runs, 30)
        assert read[-1].next_offset == sum(len(records.values) for records in read) == 25_001
        read += source.read(30)
        deadline = time.monotonic() + 30
        while not (peeked := source.peek_records()):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        while not source.is_at_end():
            read += source.read(30)

    assert [value for records in read for value in records.values] == values
    assert set(map(id, peeked)) <= set(map(id, read))


def test_a_replay_does_not_buffer_a_large_batch_of_another_partition(broker, topic, monkeypatch):
    monkeypatch.setattr("streamrank.kafka.fetch.source._MAX_BUFFERED_BYTES", 0)
    monkeypatch.setattr("streamrank.kafka.fetch.batches._DECOMPRESSED_BYTES", 1 << 18)
    connection = Connection(broker, {"fetch.max.wait.ms": 20})
    create_topics(connection, {topic: {}}, partitions=2)
    sizes = {"batch_size": 10**8, "message_max_bytes": 10**8, "linger_ms": 60_000}
    producer = peer.create_producer(broker, compression_type="zstd", **sizes)
    for _ in range(2000):
        producer.produce(topic, b"x" * 10_000, partition=0)
    peer.flush_producer(producer, topic)

    with closing(KafkaSource(connection, topic, 10_000, 0.001)) as source:
        source.seek({})
        runs, batch = deque([OffsetRun(1, 1, topic=topic), OffsetRun(0, 2000, topic=topic)]), []
        while not source._buffered_bytes:
            assert source.replay_runs(runs, 0.1) == []
        producer.produce(topic, b"first", partition=1)
        peer.flush_producer(producer, topic)
        peak_bytes = 0
        while runs:
            peak_bytes = max(peak_bytes, source._buffered_bytes)
            batch += source.replay_runs(runs, 0.1)

    assert peak_bytes < 5 << 20  # of 20 MB
    values = [value for records in batch for value in records.values]
    assert values == [b"first", *[b"x" * 10_000] * 2000]
