"""Latency from producing an event to reading a snapshot that includes it, under a steady load.

The service runs in a separate process with default settings. Its peak rate is measured while it
drains the history, and the load is a fraction of that rate. The baseline is a relay: a minimal
confluent-kafka loop that consumes the same load and produces its offset in a transaction. The
broker and the reader share the machine. The load is encoded beforehand, since encoding it at that
rate would occupy a core.
"""

import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager

import click
import confluent_kafka
import numpy as np
import orjson
from kafka.record.default_records import DefaultRecordBatchBuilder

from benchmarks.games import GameSampler
from benchmarks.topics import create_consumer, create_temporary_topic, wait_for_end_offset
from streamrank.kafka.client import Connection, create_topics
from tests.broker import provide_broker

TICK_SECONDS = 0.01
TOPIC_CONFIG = {"message.timestamp.type": "LogAppendTime"}
RELAY_SCRIPT = "from benchmarks.latency import run_relay; import sys; run_relay(*sys.argv[1:])"


def run_relay(broker, topic, first):
    consumer = create_consumer(broker, topic, int(first))
    producer = confluent_kafka.Producer({"bootstrap.servers": broker, "transactional.id": topic})
    producer.init_transactions()
    while True:
        if messages := consumer.consume(100_000, 0.02):
            position = orjson.dumps({"events": messages[-1].offset() + 1})
            producer.begin_transaction()
            producer.produce(f"{topic}.snapshots", position)
            producer.commit_transaction()


@contextmanager
def start_process(*command):
    process = subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        process.kill()
        process.wait()


class LoadGenerator:
    def __init__(self, broker, topic, items):
        self.topic, self.sampler, self.sent_count = topic, GameSampler(items), 0
        host, port = broker.rsplit(":", 1)
        self.socket = socket.create_connection((host, int(port)))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = create_consumer(broker, f"{topic}.snapshots", 0)
        self.observations = [(0, 0.0)]

    def encode_request(self, count):
        """Encode `count` new games as one batch in a Produce request (version 3, acks=0)."""
        batch = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, batch_size=1 << 30)
        for offset, value in enumerate(self.sampler.sample_json(count)):
            batch.append(offset, 0, None, value, [])
        name, records = self.topic.encode(), batch.build()
        body = struct.pack(">hhihhhiih", 0, 3, 0, -1, -1, 0, 30_000, 1, len(name)) + name
        body += struct.pack(">iii", 1, 0, len(records)) + records
        return count, struct.pack(">i", len(body)) + body

    def send_request(self, count, request):
        self.socket.sendall(request)
        self.sent_count += count

    def read_until(self, predicate):
        deadline = time.monotonic() + 300
        while time.monotonic() < deadline:
            if message := self.reader.poll(0.1):
                snapshot = orjson.loads(message.value())
                self.observations.append((snapshot["events"], time.perf_counter()))
                if predicate(snapshot):
                    return
        raise TimeoutError("no snapshot satisfied the predicate within 300 s")

    def measure_latencies(self, rate, seconds):
        """Return each tick's latency from its scheduled time, which avoids coordinated omission."""
        self.send_request(*self.encode_request(1))
        self.read_until(lambda snapshot: snapshot["events"] == self.sent_count)
        tick_events, tick_count = int(rate * TICK_SECONDS), int(seconds / TICK_SECONDS)
        ticks = [self.encode_request(tick_events) for _ in range(tick_count)]
        ends = self.sent_count + np.cumsum([count for count, _ in ticks])
        due = time.perf_counter() + TICK_SECONDS * np.arange(len(ticks))

        def send_ticks():
            for due_time, tick in zip(due, ticks, strict=True):
                time.sleep(max(due_time - time.perf_counter(), 0))
                self.send_request(*tick)

        sender = threading.Thread(target=send_ticks)
        sender.start()
        self.read_until(lambda snapshot: snapshot["events"] == ends[-1])
        sender.join()
        covered, times = np.array(self.observations).T
        return times[covered.searchsorted(ends)] - due


def print_latencies(name, rate, latencies):
    median, p99 = np.percentile(latencies, [50, 99]) * 1e3
    print(f"  {name:12}{rate:10,.0f} events/s   median {median:6.0f} ms   p99 {p99:6.0f} ms")


def measure_service(broker, topic, items, history, shares, seconds):
    load = LoadGenerator(broker, topic, items)
    while load.sent_count < history:
        load.send_request(*load.encode_request(10_000))
    with tempfile.TemporaryDirectory() as directory:
        flags = "-b", broker, "-t", topic, "--state-dir", directory, "--http", "off"
        with start_process("-m", "streamrank", "run", *flags):
            load.read_until(lambda snapshot: snapshot["events"] == load.sent_count)
            (first, start), (last, end) = load.observations[1], load.observations[-1]
            peak = (last - first) / (end - start)
            print(f"\n{items:,} items after {history:,} events, drained at {peak:,.0f} events/s")
            load.read_until(lambda snapshot: snapshot["convergence"]["converged"])
            for rate in (rates := [share * peak for share in shares]):
                print_latencies("streamrank", rate, load.measure_latencies(rate, seconds))
    with start_process("-c", RELAY_SCRIPT, broker, topic, str(load.sent_count)):
        for rate in rates:
            print_latencies("bare relay", rate, load.measure_latencies(rate, seconds))
    load.reader.close()
    load.socket.close()


@click.command(help=__doc__)
@click.option("--size", "sizes", type=(int, int), multiple=True, help="Items, and history events.")
@click.option("--share", "shares", default=[0.05, 0.5], multiple=True)
@click.option("--seconds", default=8)
def main(sizes, shares, seconds):
    with provide_broker() as broker:
        for items, history in sizes or [(25_000, 3_000_000), (1_000_000, 10_000_000)]:
            with create_temporary_topic(broker, "latency", TOPIC_CONFIG) as topic:
                create_topics(Connection(broker), {f"{topic}.snapshots": {}}, partitions=1)
                wait_for_end_offset(broker, topic, 0)  # waits for the partition's leader
                measure_service(broker, topic, items, history, shares, seconds)


if __name__ == "__main__":
    main()
