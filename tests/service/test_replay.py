"""A replay counts exactly what the first read did, on a real broker."""

import threading
import time
from types import SimpleNamespace

import orjson
import pytest

from streamrank.kafka.client import Connection, create_topics
from streamrank.kafka.fetch import batches
from streamrank.kafka.fetch.source import KafkaSource
from tests.kafka import peer
from tests.service import instances
from tests.service.instances import encode_pair, read_dead_letters, run_in_thread, run_to_end
from tests.service.test_recovery import get_comparisons, read_comparisons, read_latest_snapshot

ANY_TIMESTAMP = {"message.timestamp.after.max.ms": str(2**63 - 1)}


def produce_future_records(broker, topic, padding_count=0):
    """Produce wins for a now, one for c 50 minutes ahead, and one for e 36 hours ahead."""
    create_topics(Connection(broker), {topic: ANY_TIMESTAMP}, partitions=1)
    producer, now_ms = peer.create_producer(broker, linger_ms=1000), int(time.time() * 1000)
    for _ in range(30 + padding_count):
        producer.produce(topic, encode_pair("a", "b"), timestamp=now_ms)
    producer.produce(topic, encode_pair("c", "d"), timestamp=now_ms + 3_000_000)
    producer.produce(topic, encode_pair("e", "f"), timestamp=now_ms + 129_600_000)
    peer.flush_producer(producer, topic)


@pytest.mark.parametrize("padding_count", [0, 5000], ids=["inline", "decoded ahead"])
def test_a_standby_and_a_restart_use_the_recorded_read_time(
    broker, topic, tmp_path, monkeypatch, padding_count
):
    produce_future_records(broker, topic, padding_count)
    options = {"half_life": "10m", "durable": False}
    with run_in_thread(broker, topic, tmp_path / "leader", **options) as (leader, wait_for_leader):
        wait_for_leader(lambda: leader.view().snapshots and read_dead_letters(broker, topic))
        expected = read_comparisons(broker, topic)
        # With this clock, no timestamp would be capped or rejected.
        monkeypatch.setattr(batches, "time", SimpleNamespace(time=lambda: time.time() + 172_800))
        with run_in_thread(broker, topic, tmp_path / "standby", **options) as (standby, wait):
            wait(lambda: standby.view().snapshots)
            assert get_comparisons(standby.view().snapshots["default"]) == pytest.approx(expected)
    restarted = run_to_end(broker, topic, tmp_path / "new", half_life="10m")

    assert restarted.view().ingest_stats.records == 32 + padding_count
    assert expected.keys() == {"a", "b", "c", "d"}
    assert expected["a"] > 0.5 * (30 + padding_count)  # 50 minutes would leave 1/32
    assert read_comparisons(broker, topic) == pytest.approx(expected, rel=1e-12)
    assert read_dead_letters(broker, topic) == [(0, 31 + padding_count)]


def test_uncapped_reads_share_one_run_in_the_progress_record(broker, topic, tmp_path):
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    for _ in range(5):
        peer.produce_values(broker, topic, [encode_pair("a", "b")] * 20)

    run_to_end(broker, topic, tmp_path, batch_records=1, kafka={"max.partition.fetch.bytes": 1})

    records = peer.consume_messages(broker, f"{topic}.state")
    rounds = [orjson.loads(r.value()) for r in records if r.key()[:1] == b"p" and r.value()]
    assert {progress["format"] for progress in rounds} == {2}
    assert max(len(progress["runs"]) for progress in rounds) == 1


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_every_event_of_a_batch_over_64_mib_counts(broker, topic, tmp_path, codec):
    produce_large_batch(broker, topic, codec)

    status = run_to_end(broker, topic, tmp_path)

    assert status.view().ingest_stats.events == 70_000
    assert read_dead_letters(broker, topic) == []


def produce_large_batch(broker, topic, codec, middle_value=None):
    create_topics(Connection(broker), {topic: {"max.message.bytes": str(8 << 20)}}, partitions=1)
    values = [encode_pair("a", "b") + b" " * 1000] * 70_000
    if middle_value:
        values.insert(35_000, middle_value)
    sizes = {"batch_size": 10**9, "message_max_bytes": 10**9, "batch_num_messages": 10**6}
    peer.produce_values(broker, topic, values, compression_type=codec, linger_ms=60_000, **sizes)


def test_a_restart_resumes_and_replays_inside_a_large_batch(broker, topic, tmp_path, monkeypatch):
    produce_large_batch(broker, topic, "zstd", middle_value=b" " * (70 << 20))
    read = KafkaSource.read

    def run_until_offset(offset, durable):
        is_idle = threading.Event()

        def read_or_idle(source, timeout):
            if source._positions[topic, 0] < offset:
                return read(source, timeout)
            is_idle.set()
            time.sleep(timeout)
            return []

        monkeypatch.setattr(KafkaSource, "read", read_or_idle)
        with run_in_thread(broker, topic, tmp_path, durable, batch_records=777) as (_, wait):
            wait(is_idle.is_set)

    run_until_offset(10_000, durable=True)  # ends with a checkpoint
    run_until_offset(50_000, durable=False)  # leaves only progress records
    monkeypatch.undo()
    assert 50_000 <= read_latest_snapshot(broker, topic).events < 70_000

    status = run_to_end(broker, topic, tmp_path)

    assert instances.get_metric(status, "restores_total", source="checkpoint") == 1
    assert 50_000 < status.view().ingest_stats.records <= 60_001
    assert read_comparisons(broker, topic) == {"a": 70_000, "b": 70_000}
    assert read_dead_letters(broker, topic) == [(0, 35_000)]
