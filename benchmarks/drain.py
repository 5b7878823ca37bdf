"""Kafka backlog throughput of the whole service, compared with other consumers.

Each consumer is timed from before it connects until it has closed. For the service, that includes
creating its output topics, every snapshot, convergence to 1e-6, a full copy of the weights and a
checkpoint. A warm-up run excludes imports and compilation. "Net" figures subtract start-up: the
same consumer's time on 1,000 records. The broker runs on the same machine and handles one request
per batch, so the case with one-record batches has fewer events.
"""

import gc
import statistics
import tempfile
import time
import uuid
from collections import defaultdict
from functools import partial

import click
import numpy as np
import orjson
from kafka import TopicPartition

import streamrank
from benchmarks.backlogs import BACKLOGS, SlateBacklog
from benchmarks.topics import create_consumer
from streamrank.config.settings import Settings
from streamrank.kafka.client import Connection
from streamrank.service.kafka_stream import create_kafka_stream
from streamrank.service.runner import run_service
from tests.broker import provide_broker

CONFLUENT_CONFIG = {"enable.auto.offset.store": False, "max.partition.fetch.bytes": 4 << 20}
START_UP_EVENTS = 1000


def drain_with_service(broker, topic, backlog):
    output = f"{topic}.{uuid.uuid4().hex[:8]}"
    flags = {f"{name}_topic": f"{output}.{name}" for name in ("snapshots", "weights", "dead")}
    flags |= {"bootstrap_servers": broker, "topic": topic, "http": "127.0.0.1:0"}
    flags |= backlog.options
    with tempfile.TemporaryDirectory() as directory:
        settings = Settings.from_sources({**flags, "state_dir": directory, "exit_at_end": True}, {})
        run_service(settings, create_kafka_stream(settings))

    def check_result():
        with streamrank.SnapshotReader(broker, output) as reader:
            snapshot = reader.latest(timeout=60)
        assert snapshot.events == backlog.events
        expected = [backlog.scores[item] for item in snapshot.items]
        assert len(expected) == len(backlog.scores)
        assert np.abs(snapshot.scores - expected).max() < 1e-5

    return check_result


def run_confluent_elo(broker, topic, backlog):
    consumer = create_consumer(broker, topic, 0, CONFLUENT_CONFIG, backlog.partition_count)
    ratings = {}
    loads, get_rating = orjson.loads, ratings.get
    remaining = backlog.events
    while remaining:
        messages = consumer.consume(min(remaining, 2000), 1)
        remaining -= len(messages)
        for message in messages:
            event = loads(message.value())
            winner, loser = event["winner"], event["loser"]
            winner_elo, loser_elo = get_rating(winner, 1500.0), get_rating(loser, 1500.0)
            change = 24 / (1 + 10 ** ((winner_elo - loser_elo) / 400))
            ratings[winner], ratings[loser] = winner_elo + change, loser_elo - change
    consumer.close()
    return lambda: check_elo(ratings, backlog)


def run_confluent_counters(broker, topic, backlog):
    consumer = create_consumer(broker, topic, 0, CONFLUENT_CONFIG, backlog.partition_count)
    impressions, clicks = defaultdict(int), defaultdict(int)
    loads, remaining = orjson.loads, backlog.events
    while remaining:
        messages = consumer.consume(min(remaining, 2000), 1)
        remaining -= len(messages)
        for message in messages:
            event = loads(message.value())
            for item in event["items"]:
                impressions[item] += 1
            if (winner := event["winner"]) is not None:
                clicks[winner] += 1
    consumer.close()

    def check_result():
        assert impressions.keys() == backlog.scores.keys()
        assert sum(clicks.values()) == backlog.click_count

    return check_result


def check_elo(ratings, backlog):
    assert ratings.keys() == backlog.scores.keys()
    exact = [backlog.scores[item] for item in ratings]
    assert np.corrcoef(list(ratings.values()), exact)[0, 1] > 0.5 or len(ratings) > backlog.events


def run_kafka_python_poll(broker, topic, backlog):
    consumer = Connection(broker).create_consumer(
        check_crcs=False, max_partition_fetch_bytes=4 << 20, max_poll_records=2000
    )
    consumer.assign([TopicPartition(topic, index) for index in range(backlog.partition_count)])
    consumer.seek_to_beginning()
    loads, remaining = orjson.loads, backlog.events
    while remaining:
        for records in consumer.poll(1000).values():
            remaining -= len(records)
            for record in records:
                event = loads(record.value)
    consumer.close()

    def check_result():
        assert "winner" in event and remaining == 0

    return check_result


def run_quix_elo(broker, topic, backlog):
    """Run Elo in Quix Streams, with a dict in place of its slower state store and changelog."""
    import quixstreams

    ratings = {}

    def update_elo(event):
        winner, loser = event["winner"], event["loser"]
        winner_elo, loser_elo = ratings.get(winner, 1500.0), ratings.get(loser, 1500.0)
        change = 24 / (1 + 10 ** ((winner_elo - loser_elo) / 400))
        ratings[winner], ratings[loser] = winner_elo + change, loser_elo - change

    with tempfile.TemporaryDirectory() as directory:
        app = quixstreams.Application(
            broker,
            consumer_group=uuid.uuid4().hex,
            auto_offset_reset="earliest",
            consumer_extra_config={"fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 1},
            state_dir=directory,
            loglevel="ERROR",
        )
        app.dataframe(app.topic(topic)).update(update_elo)
        app.run(count=backlog.events, collect=False)
    return lambda: check_elo(ratings, backlog)


def select_consumers(backlog_type, has_all_peers):
    consumers = {"streamrank, whole service": drain_with_service}
    if backlog_type is SlateBacklog:
        return consumers | {"confluent-kafka + orjson + counters": run_confluent_counters}
    consumers["confluent-kafka + orjson + Elo"] = run_confluent_elo
    if has_all_peers:
        consumers["kafka-python poll() + orjson"] = run_kafka_python_poll
        consumers["Quix Streams + Elo"] = run_quix_elo
    return consumers


def time_consumer(run_consumer, broker, topic, backlog):
    """Return the wall and CPU seconds of one checked run, with garbage collection made rare."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(200_000)
    wall, cpu = time.perf_counter(), time.process_time()
    check_result = run_consumer(broker, topic, backlog)
    elapsed = time.perf_counter() - wall, time.process_time() - cpu
    check_result()
    return elapsed


def print_report(runs, events):
    baseline = [wall for wall, _ in next(iter(runs.values()))]
    print(f"{'':36}{'events/s':>12}{'CPU µs/event':>14}   our speed-up (min to max)")
    for name, times in runs.items():
        walls, cpus = zip(*times, strict=True)
        ratios = [wall / base for wall, base in zip(walls, baseline, strict=True)]
        print(
            f"{name:36}{events / statistics.median(walls):12,.0f}"
            f"{statistics.median(cpus) / events * 1e6:14.2f}"
            f"   {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def measure_backlog(broker, backlog, consumers, batch_size, codec, rounds):
    """Return the wall and CPU seconds of each run, by consumer."""
    runs = {name: [] for name in consumers}
    with backlog.produce_topic(broker, batch_size, codec) as topic:
        for _ in range(rounds):
            for name, run_consumer in consumers.items():
                runs[name].append(time_consumer(run_consumer, broker, topic, backlog))
    return runs


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--workload", "workloads", type=click.Choice(BACKLOGS), default=BACKLOGS, multiple=True
)
@click.option(
    "--case",
    "cases",
    type=(int, int),
    default=[(200, 3_000_000), (1, 500_000)],
    multiple=True,
    help="Records per producer batch, and total events.",
)
@click.option("--items", default=25_000)
@click.option("--partitions", default=4)
@click.option("--codec", default="none")
@click.option("--rounds", default=3, help="Number of runs of each consumer.")
@click.option("--all-peers", is_flag=True, help="Also run kafka-python and Quix Streams on pairs.")
def main(workloads, cases, items, partitions, codec, rounds, all_peers):
    with provide_broker() as broker:
        for workload in workloads:
            backlog_type = BACKLOGS[workload]
            consumers = select_consumers(backlog_type, all_peers)
            measure = partial(measure_backlog, broker, consumers=consumers, codec=codec)
            warm_up_backlog = backlog_type(100_000, items, 1, partitions)
            measure(warm_up_backlog, batch_size=200, rounds=1)
            small_backlog = backlog_type(START_UP_EVENTS, items, 1, partitions)
            start_ups = measure(small_backlog, batch_size=200, rounds=rounds)
            for size, events in cases:
                backlog = backlog_type(events, items, 0, partitions)
                runs = measure(backlog, batch_size=size, rounds=rounds)
                print(f"\n{workload}: {events:,} events, {items:,} items, {size} per batch")
                print_report(runs, events)
                print("net of start-up:")
                net_runs = {name: runs[name] - np.median(start_ups[name], 0) for name in runs}
                print_report(net_runs, events - START_UP_EVENTS)


if __name__ == "__main__":
    main()
