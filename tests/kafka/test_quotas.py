"""Broker quotas slow the service down and never stop it. Each test has its own client id."""

import os
import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient

from streamrank.formats.messages import Message
from streamrank.formats.progress import CheckpointLocation
from streamrank.kafka import sink
from streamrank.kafka.changelog import state_topic
from streamrank.kafka.client import BrokerError, Connection, create_topics
from tests.kafka import peer
from tests.quotas import apply_quotas
from tests.service import instances
from tests.service.instances import encode_pair, read_snapshots, run_in_thread, wait_until


def open_sink(broker, topic, settings):
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    writer = sink.KafkaSink(Connection(broker, settings), {"snapshots": topic}, topic, 10**6)
    writer.fence_producers()
    return closing(writer)


def read_values(broker, topic):
    return [message.value() for message in wait_until(lambda: peer.consume_messages(broker, topic))]


def test_a_request_quota_does_not_drop_transaction_requests(broker, topic, caplog):
    with (
        open_sink(broker, topic, {"client.id": topic}) as writer,
        apply_quotas(broker, topic, request_percentage=0.001),  # throttles every request
    ):
        writer.write([Message("snapshots", b"key", b"value")], {topic: {0: 7}})
    assert "throttled" in caplog.text
    assert read_values(broker, topic) == [b"value"]
    assert peer.get_committed_offsets(broker, topic, topic, 1) == {0: 7}


def test_a_write_throttle_longer_than_every_timeout_is_not_a_failure(broker, topic, monkeypatch):
    values = [os.urandom(size) for size in (700_000, 300_000)]  # the first costs 4 s of throttle
    with (
        apply_quotas(broker, topic, producer_byte_rate=50_000) as settings,
        open_sink(broker, topic, settings | {"request.timeout.ms": 2000}) as writer,
    ):
        monkeypatch.setattr(sink, "STEP_TIMEOUT_SECONDS", 2.0)
        start_time = time.monotonic()
        writer.write([Message("snapshots", b"key", value) for value in values], {})
        assert time.monotonic() - start_time > 2.0
    assert read_values(broker, topic) == values


def test_a_transaction_may_last_as_long_as_the_broker_allows(broker, topic):
    with open_sink(broker, topic, {}), closing(KafkaAdminClient(bootstrap_servers=broker)) as admin:
        assert admin.describe_transactions([topic])[topic].transaction_timeout_ms == 900_000


def test_a_read_throttle_longer_than_the_timeout_is_not_a_failure(broker, topic, monkeypatch):
    copy = CheckpointLocation(slot=0, chunk_count=5, sequence=0, position=0, time=0.0)
    chunks = [os.urandom(500_000) for _ in range(copy.chunk_count)]
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    producer = peer.create_producer(broker)
    for index, chunk in enumerate(chunks):
        producer.produce(topic, chunk, copy.format_chunk_key(index))
    peer.flush_producer(producer, topic)
    monkeypatch.setattr(state_topic, "_TIMEOUT_SECONDS", 2.0)
    with (
        apply_quotas(broker, topic, consumer_byte_rate=200_000) as settings,
        closing(state_topic.StateTopic(Connection(broker, settings), topic)) as reader,
    ):
        start_time = time.monotonic()
        assert reader.read_chunks(copy, reader.get_end_offset()) == chunks
        assert time.monotonic() - start_time > 2.0


def test_throttled_transaction_timeout_names_both_settings(broker, topic):
    messages = [Message("snapshots", b"key", os.urandom(size)) for size in (700_000, 300_000)]
    with (
        apply_quotas(broker, topic, producer_byte_rate=50_000) as settings,
        open_sink(broker, topic, settings | {"transaction.timeout.ms": 500}) as writer,
    ):
        with pytest.raises(BrokerError, match=r"transaction\.timeout\.ms=500.*producer_byte_rate"):
            writer.write(messages, {})
        assert writer.stalled
    assert peer.consume_messages(broker, topic) == []


def test_leader_is_not_ready_while_a_quota_delays_output(broker, topic, tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "STALL_SECONDS", 1.0)
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    peer.produce_values(broker, topic, [encode_pair("a", "b")])
    with run_in_thread(broker, topic, tmp_path, kafka={"client.id": topic}) as (status, wait_for):
        wait_for(lambda: status.ready and status.leader and read_snapshots(broker, topic))
        with apply_quotas(broker, topic, producer_byte_rate=50_000):
            peer.produce_values(broker, topic, [b"x" + os.urandom(350_000) for _ in range(3)])
            wait_until(lambda: not status.ready, 20)
        wait_for(lambda: status.ready and len(peer.consume_messages(broker, f"{topic}.dead")) == 3)
        assert instances.get_metric(status, "interruptions_total") == 0
