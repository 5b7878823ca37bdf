"""Produces impressions and clicks to Kafka as a live site would."""

import random
from itertools import groupby

import orjson

from tests.pipeline.join_log import START_TIME

WINDOW = 600


def group_deliveries(impressions, clicks, seed):
    """Yield lists of (is_click, row) that span WINDOW / 20, with delays of up to as much again."""
    rng, span = random.Random(seed), WINDOW / 20
    rows = [(False, row) for row in impressions] + [(True, row) for row in clicks]
    timed = [((row[1]["ts"] - START_TIME) / span + rng.random(), row) for row in rows]
    timed.sort(key=lambda pair: pair[0])
    for _, group in groupby(timed, lambda pair: pair[0] // 1):
        yield [row for _, row in group]


def produce_deliveries(writer, topics, partition_count, deliveries):
    """Produce to `topics`, which are for impressions and for clicks, and wait for the broker."""
    for is_click, row in deliveries:
        partition = int(row["ts"] * 1000) // 7 % partition_count
        writer.produce(topics[is_click], orjson.dumps(row), partition=partition)
    assert writer.flush(600) == 0


def create_orphan_clicks(impressions):
    return [{"impression": "missing", "item": "a", "ts": row["ts"]} for row in impressions[::50]]


def create_closing_impression(impressions):
    """Return an impression that expires all of `impressions`, and counts on another board."""
    return {"id": "last", "items": ["a"], "board": "last", "ts": impressions[-1]["ts"] + 3 * WINDOW}
