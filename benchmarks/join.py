"""Kafka backlog throughput of the service's join, compared with a loop that joins in a dict.

Both read one topic of impressions and one of clicks, and end with the count of each distinct slate
and set of clicked items. The service also solves, publishes and writes a checkpoint. The second
loop only joins, and counts nothing.
"""

import tempfile
import uuid
from collections import Counter, deque
from contextlib import contextmanager

import click
import confluent_kafka
import numpy as np
import orjson

import streamrank
from benchmarks.drain import CONFLUENT_CONFIG, print_report, time_consumer
from benchmarks.topics import create_consumer, create_temporary_topic, wait_for_end_offset
from streamrank.config.settings import Settings
from streamrank.monitoring.status import ServiceStatus
from streamrank.service.kafka_stream import create_kafka_stream
from streamrank.service.runner import run_service
from tests.broker import provide_broker

WINDOW_SECONDS = 1800
SLATE_SIZE = 10
MAPPINGS = {
    "impression": {"id": "view_id", "items": "shown", "ts": "at"},
    "click": {"impression": "view_id", "item": "sku", "ts": "at"},
}


class JoinBacklog:
    """Impressions at 100 a second, of which 30% get one click within 5 minutes."""

    def __init__(self, impression_count, item_count, slate_count, seed=0):
        rng, names = np.random.default_rng(seed), [f"sku-{i}" for i in range(item_count)]
        slates = [rng.choice(item_count, SLATE_SIZE, replace=False) for _ in range(slate_count)]
        slates = [[names[index] for index in slate] for slate in slates]
        self.impressions = [
            {"view_id": f"view-{number}", "shown": slates[index], "at": 1.7e9 + number / 100}
            for number, index in enumerate(
                rng.integers(slate_count, size=impression_count).tolist()
            )
        ]
        draws = zip(self.impressions, rng.random((impression_count, 3)).tolist(), strict=True)
        self.clicks = [
            {
                "view_id": row["view_id"],
                "sku": row["shown"][int(slot * SLATE_SIZE)],
                "at": row["at"] + 300 * delay,
            }
            for row, (sample, slot, delay) in draws
            if sample < 0.3
        ]
        self.clicks.sort(key=lambda row: row["at"])
        self.record_count = impression_count + len(self.clicks)

    def check_scores(self, snapshot):
        winners = {row["view_id"]: row["sku"] for row in self.clicks}
        events = [
            {"items": r["shown"], "winner": winners.get(r["view_id"])} for r in self.impressions
        ]
        fit = streamrank.fit(events, no_choice=True, tol=1e-8)
        expected = dict(zip(fit.items, fit.scores, strict=True))
        assert snapshot.events == len(events)
        assert np.abs(snapshot.scores - [expected[item] for item in snapshot.items]).max() < 1e-5

    @contextmanager
    def produce_topics(self, broker):
        """Yield the names of temporary topics that hold the impressions and the clicks."""
        config = {"bootstrap.servers": broker, "batch.num.messages": 200}
        producer = confluent_kafka.Producer(config | {"queue.buffering.max.messages": 0})
        with (
            create_temporary_topic(broker, "views") as views,
            create_temporary_topic(broker, "clicks") as clicks,
        ):
            for topic, rows in ((views, self.impressions), (clicks, self.clicks)):
                for row in rows:
                    producer.produce(topic, orjson.dumps(row))
                producer.flush()
                wait_for_end_offset(broker, topic, len(rows))
            yield views, clicks


def join_with_service(broker, topics, backlog):
    output, status = f"{topics[0]}.{uuid.uuid4().hex[:8]}", ServiceStatus()
    flags = {f"{name}_topic": f"{output}.{name}" for name in ("snapshots", "weights", "dead")}
    flags |= {"bootstrap_servers": broker, "http": "127.0.0.1:0", "exit_at_end": True}
    flags["inputs"] = [
        {"topic": topic, "kind": kind, "columns": columns}
        for topic, (kind, columns) in zip(topics, MAPPINGS.items(), strict=True)
    ]
    flags |= {"join_window": WINDOW_SECONDS, "max_set_members": 1 << 40}
    with tempfile.TemporaryDirectory() as directory:
        settings = Settings.from_sources({**flags, "state_dir": directory}, {})
        run_service(settings, create_kafka_stream(settings), status=status)

    def check_result():
        stats = status.view().join_stats
        assert stats.matched_clicks == len(backlog.clicks)
        print(f"  {stats.state_bytes / stats.open_impressions:.0f} bytes per open impression")
        with streamrank.SnapshotReader(broker, output) as reader:
            backlog.check_scores(reader.latest(timeout=60))

    return check_result


def join_in_dict(broker, topics, backlog, is_counting=True):
    """Join by id, with early, repeated and redelivered records, and expire on the slower topic."""
    consumer = create_consumer(broker, topics[0], 0, CONFLUENT_CONFIG)
    consumer.assign([confluent_kafka.TopicPartition(topic, 0, 0) for topic in topics])
    open_impressions, early_clicks, expiry_queue, counts = {}, {}, deque(), Counter()
    loads, remaining = orjson.loads, backlog.record_count
    impression_time = click_time = matched_count = 0
    while remaining:
        messages = consumer.consume(min(remaining, 2000), 1)
        remaining -= len(messages)
        for message in messages:
            row = loads(message.value())
            key = row["view_id"]
            if "shown" in row:
                impression_time = row["at"]
                if key in open_impressions:
                    continue
                items, clicked = tuple(dict.fromkeys(row["shown"])), frozenset()
                if key in early_clicks:
                    clicked = frozenset(early_clicks.pop(key)).intersection(items)
                    matched_count += len(clicked)
                open_impressions[key] = state = items, clicked
                expiry_queue.append((impression_time, key))
                if is_counting:
                    counts[state] += 1
                continue
            click_time, item = row["at"], row["sku"]
            if (state := open_impressions.get(key)) is None:
                early_clicks.setdefault(key, []).append(item)
            elif item in state[0] and item not in state[1]:
                matched_count += 1
                open_impressions[key] = amended = state[0], state[1] | {item}
                if is_counting:
                    counts[state] -= 1
                    counts[amended] += 1
        cutoff = min(impression_time, click_time) - WINDOW_SECONDS
        while expiry_queue and expiry_queue[0][0] < cutoff:
            del open_impressions[expiry_queue.popleft()[1]]
    consumer.close()

    def check_result():
        assert matched_count == len(backlog.clicks)
        assert counts.total() == is_counting * len(backlog.impressions)

    return check_result


CONSUMERS = {
    "streamrank, whole service": join_with_service,
    "confluent-kafka + dict + counts": join_in_dict,
    "confluent-kafka + dict": lambda *arguments: join_in_dict(*arguments, is_counting=False),
}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--impressions", default=1_500_000)
@click.option("--items", default=5_000)
@click.option("--slates", default=20_000, help="Number of distinct slates.")
@click.option("--rounds", default=3, help="Number of runs of each consumer.")
def main(impressions, items, slates, rounds):
    with provide_broker() as broker:
        for count, round_count in ((min(impressions, 20_000), 1), (impressions, rounds)):
            backlog = JoinBacklog(count, items, slates)  # the first is a warm-up
            runs = {name: [] for name in CONSUMERS}
            with backlog.produce_topics(broker) as topics:
                for _ in range(round_count):
                    for name, run_consumer in CONSUMERS.items():
                        runs[name].append(time_consumer(run_consumer, broker, topics, backlog))
        print(f"\n{backlog.record_count:,} records, {items:,} items, {slates:,} distinct slates")
        print_report(runs, backlog.record_count)


if __name__ == "__main__":
    main()
