"""The service's output and CPU time under a light load, and its delay after a restart.

The service runs in its own process, with default settings. Output is the uncompressed size of the
keys and values of the snapshots and weights topics.
"""

import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import click
import numpy as np
import orjson
import psutil
from confluent_kafka import OFFSET_END

from benchmarks.games import GameSampler
from benchmarks.topics import create_consumer, create_temporary_topic
from tests.broker import provide_broker
from tests.kafka import peer
from tests.service.instances import ServiceInstance, wait_until


def encode_games(sampler, count):
    pairs = zip(*(column.tolist() for column in sampler.sample_games(count)), strict=True)
    return [orjson.dumps({"winner": f"player-{a}", "loser": f"player-{b}"}) for a, b in pairs]


@contextmanager
def start_service(broker, history):
    """Yield the topic and a service that has counted the records of `history`."""
    with create_temporary_topic(broker, "output") as topic, tempfile.TemporaryDirectory() as path:
        arrays = [b"[%b]" % b",".join(history[i : i + 5000]) for i in range(0, len(history), 5000)]
        peer.produce_values(broker, topic, arrays)
        with ServiceInstance(broker, topic, Path(path)) as service:
            service.wait_for_metrics(events_total=len(history))
            yield topic, service


@contextmanager
def record_messages(broker, topic):
    """Yield a list that receives (arrival time, message) for each new message of `topic`."""
    arrivals, stop = [], threading.Event()

    def poll_messages():
        with closing(create_consumer(broker, topic, OFFSET_END)) as consumer:
            while not stop.is_set():
                if (message := consumer.poll(0.1)) is not None and message.value():
                    arrivals.append((time.monotonic(), message))

    thread = threading.Thread(target=poll_messages)
    thread.start()
    try:
        yield arrivals
    finally:
        stop.set()
        thread.join()


def compute_delays(arrivals, send_times, first_count):
    """Return the seconds from each event to the first version that includes it."""
    versions = [(arrival, orjson.loads(m.value()).get("events")) for arrival, m in arrivals]
    times, counts = np.array([version for version in versions if version[1]]).T
    return times[counts.searchsorted(first_count + 1 + np.arange(len(send_times)))] - send_times


def measure_load(broker, item_count, rate, seconds):
    sampler = GameSampler(item_count)
    history, load = encode_games(sampler, 20 * item_count), encode_games(sampler, rate * seconds)
    producer = peer.create_producer(broker, linger_ms=0)
    with start_service(broker, history) as (topic, service):
        time.sleep(4 + item_count / 25_000)  # for the history's final version
        with (
            record_messages(broker, f"{topic}.snapshots") as snapshots,
            record_messages(broker, f"{topic}.weights") as weights,
        ):
            producer.list_topics(topic, 30)
            time.sleep(1)
            process = psutil.Process(service.process.pid)
            process.cpu_percent()
            start, send_times = time.monotonic(), []
            for index, value in enumerate(load):
                time.sleep(max(0, start + index / rate - time.monotonic()))
                send_times.append(time.monotonic())
                producer.produce(topic, value)
            cpu_percent = process.cpu_percent()
            output_bytes = sum(len(m.key()) + len(m.value()) for _, m in snapshots + weights)
            producer.flush()
            time.sleep(4)
    delays = [compute_delays(each, send_times, len(history)) for each in (weights, snapshots)]
    print(
        f"{item_count:9,}{rate:10,}{output_bytes / seconds / 1e3:8.0f}"
        f"{output_bytes / sum(map(len, load)):12.1f}{cpu_percent:8.1f}"
        + "".join(f"{np.quantile(each, 0.99) * 1e3:14.0f}" for each in delays),
        flush=True,
    )


def measure_restart(broker, board_count):
    history = [b'{"winner":"a","loser":"b","board":"%d"}' % i for i in range(board_count)]
    with start_service(broker, history) as (topic, service):
        service.process.terminate()
        service.process.wait()
        with record_messages(broker, f"{topic}.snapshots") as arrivals:
            service.start()
            service.wait_for_metrics(leader=1)
            producer, key = peer.create_producer(broker), b"%d" % (board_count - 1)
            producer.list_topics(topic, 30)
            start = time.monotonic()
            producer.produce(topic, history[-1])
            producer.flush()
            end = wait_until(lambda: next((t for t, m in arrivals if m.key() == key), None))
    print(f"\nAfter a restart with {board_count:,} boards, a new event took {end - start:.2f} s")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--load",
    "loads",
    type=(int, int),
    multiple=True,
    default=[(3000, 2), (3000, 25), (200_000, 1000)],
    help="Number of items, and events per second.",
)
@click.option("--seconds", default=30)
@click.option("--boards", default=100_000, help="Number of boards at the restart; 0 skips it.")
def main(loads, seconds, boards):
    with provide_broker() as broker:
        print("    items  events/s    kB/s  over input   CPU %  weights, p99  snapshots, ms")
        for item_count, rate in loads:
            measure_load(broker, item_count, rate, seconds)
        if boards:
            measure_restart(broker, boards)


if __name__ == "__main__":
    main()
