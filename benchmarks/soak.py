"""Memory use over a long run at full load on a fixed catalogue, followed by idle CPU use.

Pairs keep a backlog waiting. Slates, and impressions and clicks to join, arrive at a fixed rate.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.topics import create_temporary_topic
from tests.broker import provide_broker
from tests.kafka import peer
from tests.service.instances import ServiceInstance, encode_pair
from tests.service.slate_load import BOARDS, SlateLoad

ITEM_COUNT = 5000
POOL_EVENTS = 1_200_000  # resent cyclically; exceeds the dedupe window, so all are counted
EVENTS_PER_RECORD = 100  # with fewer, the producer is the bottleneck
BACKLOG_RECORDS = 30_000
SLATES_PER_BATCH, SLATE_SIZE, MAX_SET_MEMBERS = 2000, 10, 200_000  # about one batch a second
RETENTION = {"retention.ms": "120000", "segment.bytes": str(128 << 20)}


def create_records():
    rng = np.random.default_rng(0)
    first = rng.integers(ITEM_COUNT, size=POOL_EVENTS)
    second = (first + rng.integers(1, ITEM_COUNT, size=POOL_EVENTS)) % ITEM_COUNT
    rows = np.c_[first, second, np.arange(POOL_EVENTS)].reshape(-1, EVENTS_PER_RECORD, 3)
    arrays = (b",".join(encode_pair(a, b, id=n) for a, b, n in chunk.tolist()) for chunk in rows)
    return [b"invalid", *(b"[%b]" % array for array in arrays)]


def get_private_memory(instance):
    """Return resident MiB without shared pages, whose eviction could mask growth."""
    memory = psutil.Process(instance.process.pid).memory_info()
    return (memory.rss - memory.shared) / 2**20


def run_load(broker, topic, instance, seconds, slates):
    """Maintain a backlog. Return the event count, and (seconds, MiB) samples taken each second."""
    records, producer = create_records(), peer.create_producer(broker, compression_type="lz4")
    slate_writer = peer.create_producer(broker, compression_type="lz4")
    sent = events = 0
    start, resident = time.monotonic(), []
    while (elapsed := time.monotonic() - start) < seconds or not slates.has_crossed_limit:
        metrics = instance.scrape_metrics()
        resident.append((elapsed, get_private_memory(instance)))
        if len(resident) == 1 or elapsed * 20 // seconds > resident[-2][0] * 20 // seconds:
            counted, memory = metrics["events_total"], resident[-1][1]
            print(f"{elapsed:6.0f} s {memory:7.0f} MiB {counted:15,.0f} events", flush=True)
        for _ in range(
            BACKLOG_RECORDS - sent - slates.record_count + int(metrics["records_total"])
        ):
            producer.produce(topic, records[sent % len(records)])
            events += EVENTS_PER_RECORD if sent % len(records) else 0
            sent += 1
        producer.poll(0)
        slates.produce_batch(slate_writer, SLATES_PER_BATCH)
        time.sleep(1)
    peer.flush_producer(producer, topic)
    slates.close_impressions(slate_writer)
    return events + len(BOARDS) * slates.slate_count + 1, np.array(resident)


def measure_cpu_percent(instance, seconds):
    process = psutil.Process(instance.process.pid)
    process.cpu_percent()
    time.sleep(seconds)
    return process.cpu_percent()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = parser.parse_args().minutes * 60
    with (
        provide_broker() as broker,
        create_temporary_topic(broker, "soak", RETENTION) as topic,
        tempfile.TemporaryDirectory() as directory,
    ):
        slates = SlateLoad(topic, ITEM_COUNT, SLATE_SIZE, MAX_SET_MEMBERS, seed=0)
        slates.create_topics(broker)
        (config_path := Path(directory, "config.toml")).write_text(slates.create_config())
        flags = "--config", str(config_path)
        with ServiceInstance(broker, topic, Path(directory, "leader"), *flags) as leader:
            leader.wait_for_metrics(leader=1)
            events, resident = run_load(broker, topic, leader, seconds, slates)
            last = leader.wait_for_metrics(board_events=events, converged=1)
            print(f"{events:,} events, all counted; {events / seconds:,.0f} per second")
            statistics, violations = slates.audit_output(broker, leader)
            print(statistics)
            assert not violations, violations
            for name in ("checkpoints", "state_copies", "interruptions"):
                print(f"{name}: {last[f'{name}_total']:.0f}")
            quarters = np.array_split(resident[:, 1], 4)
            medians = [np.median(quarter) for quarter in quarters]
            print("median MiB by quarter:", *(f"{median:.0f}" for median in medians))
            print("peak MiB by quarter:", *(f"{quarter.max():.0f}" for quarter in quarters))
            leader.process.terminate()  # writes a checkpoint copy, needed as retention is short
            assert leader.process.wait() == 0
        with leader, ServiceInstance(broker, topic, Path(directory, "other"), *flags) as other:
            for instance in (leader, other):
                instance.wait_for_metrics(board_events=events, converged=1, ready=1)
            time.sleep(35)  # wait for the last checkpoint and the standard errors
            for instance in (leader, other):
                role = "leader" if instance.scrape_metrics()["leader"] else "standby"
                print(f"idle {role}: {measure_cpu_percent(instance, 15):.1f}% of a core")
    # In a short run, the tables are still growing during the first quarter.
    assert seconds < 600 or medians[3] < 1.05 * min(medians), f"memory grew by 5%: {medians} MiB"


if __name__ == "__main__":
    main()
