"""The copies that `replay-dead` has added to the input, and those that a recount must skip.

A new generation reads the input again, including a rejected record and its copy. It skips the copy
unless the original has expired.
"""

import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import orjson
from kafka import TopicPartition

from streamrank.formats.records import PartitionKey
from streamrank.kafka import client
from streamrank.kafka.client import BrokerError, Connection
from streamrank.kafka.topic_scan import scan_topic

COPIES_KEY_PREFIX = b"copies/"  # in the replayed topic; the value is a JSON array of ReplayedCopy
_TIMEOUT_SECONDS = 120.0  # without progress
_POLL_MS = 50
_MAX_SCANNED_GAP = 5000  # offsets between two copies, above which the consumer seeks


class ReplayedCopy(NamedTuple):
    topic: str
    partition: int
    offset: int
    original_offset: int  # in the same partition
    generation: int
    timestamp_ms: int
    value_checksum: int


def get_replayed_topic(dead_topic: str) -> str:
    return f"{dead_topic}.replayed"


def compute_value_checksum(value: bytes | None) -> int:
    return zlib.crc32(value or b"")


def find_redundant_copies(
    connection: Connection, dead_topic: str, start_offsets: Mapping[PartitionKey, int]
) -> dict[PartitionKey, list[int]]:
    """Return `StartCutoff.skipped_bounds` for a read from `start_offsets`. Raises KafkaError."""
    if (replayed_topic := get_replayed_topic(dead_topic)) not in client.list_topics(connection):
        return {}
    copies: defaultdict[PartitionKey, list[ReplayedCopy]] = defaultdict(list)
    for record in scan_topic(connection, replayed_topic):
        if (record.key or b"").startswith(COPIES_KEY_PREFIX):
            for copy in map(ReplayedCopy._make, orjson.loads(record.value)):
                copies[copy.topic, copy.partition].append(copy)
    bounds = {}
    for key in copies.keys() & start_offsets.keys():
        redundant = list(select_redundant_copies(copies[key], start_offsets[key]))
        if offsets := list(_find_stored_offsets(connection, TopicPartition(*key), redundant)):
            # Each offset is the range [offset, offset + 1); bounds that coincide cancel out.
            bounds[key] = np.setxor1d(offsets, np.add(offsets, 1)).tolist()
    return bounds


def select_redundant_copies(
    copies: Sequence[ReplayedCopy], start_offset: int
) -> Iterator[ReplayedCopy]:
    """Yield the `copies` of one partition that repeat another record from `start_offset` on."""
    root_offsets: dict[int, int] = {}  # by a copy's offset, since a copy may be replayed too
    first_generations: dict[tuple[int, int], int] = {}  # each generation may replay an event once
    for copy in copies:
        root_offset = root_offsets.get(copy.original_offset, copy.original_offset)
        root_offsets[copy.offset] = root_offset
        if copy.offset >= start_offset:
            event = root_offset, copy.value_checksum
            is_repeated = first_generations.setdefault(event, copy.generation) != copy.generation
            if is_repeated or copy.original_offset >= start_offset:
                yield copy


def _find_stored_offsets(
    connection: Connection, partition: TopicPartition, copies: Sequence[ReplayedCopy]
) -> Iterator[int]:
    """Yield the offsets that still hold `copies`: a re-created or truncated topic reuses them."""
    expected = {copy.offset: (copy.timestamp_ms, copy.value_checksum) for copy in copies}
    consumer = connection.create_consumer(fetch_max_wait_ms=_POLL_MS, auto_offset_reset="earliest")
    with closing(consumer):
        consumer.assign([partition])
        timeout_ms = _TIMEOUT_SECONDS * 1000
        end_offset = consumer.end_offsets([partition], timeout_ms)[partition]
        position = -_MAX_SCANNED_GAP - 1
        for offset in sorted(offset for offset in expected if offset < end_offset):
            if offset - position > _MAX_SCANNED_GAP:
                consumer.seek(partition, position := offset)
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while position <= offset:
                if time.monotonic() > deadline:
                    raise BrokerError(f"could not read offset {offset} of {partition}: timed out")
                for record in consumer.poll(_POLL_MS).get(partition, ()):
                    identity = record.timestamp, compute_value_checksum(record.value)
                    if expected.get(record.offset) == identity:
                        yield record.offset
                position = consumer.position(partition, timeout_ms) or position
