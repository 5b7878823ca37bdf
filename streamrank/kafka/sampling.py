"""Reads the newest records of a topic without joining a group or committing offsets."""

import time
from contextlib import closing
from heapq import nlargest
from typing import Any

from kafka import TopicPartition

from streamrank.kafka.client import BrokerError, Connection, translate_errors

_TIMEOUT_SECONDS = 30.0


def read_newest_records(connection: Connection, topic: str, count: int) -> list[Any]:
    """Return the `count` committed ConsumerRecords with the latest timestamps, oldest first."""
    records: list[Any] = []
    with translate_errors(f"sample {topic}"), closing(connection.create_consumer()) as consumer:
        partitions = [TopicPartition(topic, p) for p in consumer.partitions_for_topic(topic) or ()]
        starts, ends = consumer.beginning_offsets(partitions), consumer.end_offsets(partitions)
        for partition in partitions:
            end, span, newest = ends[partition], count, list[Any]()
            # Transaction markers, aborted records and compaction leave offsets without a record.
            while len(newest) < count and end > starts[partition]:
                start = max(starts[partition], end - span)
                newest = [*_read_range(consumer, partition, start, end), *newest][-count:]
                end, span = start, 4 * span
            records = nlargest(count, records + newest, key=lambda r: (r.timestamp, r.offset))
    return records[::-1]


def _read_range(consumer: Any, partition: TopicPartition, start: int, end: int) -> list[Any]:
    consumer.assign([partition])
    consumer.seek(partition, start)
    records: list[Any] = []
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while consumer.position(partition) < end:
        if time.monotonic() > deadline:
            raise BrokerError(f"could not sample {partition.topic} within {_TIMEOUT_SECONDS:g} s")
        records += [r for r in consumer.poll(200).get(partition, ()) if r.offset < end]
    return records
