"""Reads all committed records that a topic holds now."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from kafka import TopicPartition

from streamrank.kafka.client import BrokerError, Connection

_TIMEOUT_SECONDS = 120.0  # without progress; a read quota can delay a fetch by tens of seconds
_POLL_MS = 50


def scan_topic(connection: Connection, topic: str) -> Iterator[Any]:
    """Yield kafka-python's records, in offset order within each partition. Raises KafkaError."""
    consumer = connection.create_consumer(
        fetch_max_wait_ms=_POLL_MS, max_poll_records=10_000, auto_offset_reset="earliest"
    )
    with closing(consumer):
        partitions = [TopicPartition(topic, i) for i in consumer.partitions_for_topic(topic)]
        end_offsets = consumer.end_offsets(partitions, _TIMEOUT_SECONDS * 1000)
        consumer.assign(partitions)
        consumer.seek_to_beginning()
        previous_lag, deadline = None, 0.0
        while lag := sum(
            max(end_offset - (consumer.position(partition, _TIMEOUT_SECONDS * 1000) or 0), 0)
            for partition, end_offset in end_offsets.items()
        ):
            if lag != previous_lag:
                previous_lag, deadline = lag, time.monotonic() + _TIMEOUT_SECONDS
            elif time.monotonic() > deadline:
                raise BrokerError(f"could not read {topic}: no progress in {_TIMEOUT_SECONDS:g} s")
            for partition, records in consumer.poll(_POLL_MS).items():
                yield from (record for record in records if record.offset < end_offsets[partition])
