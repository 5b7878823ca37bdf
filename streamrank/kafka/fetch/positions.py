"""Finds and validates the offsets at which reading starts."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from kafka import KafkaConsumer, TopicPartition

from streamrank.common.errors import OptionError, StreamrankError
from streamrank.formats.records import PartitionKey

log = logging.getLogger(__name__)

RESET_HINT = "To drop the counts and rank what the topic holds now, raise --generation"
LOOKUP_TIMEOUT_MS = 10_000

PartitionOffsets = dict[PartitionKey, int]


class PositionLostError(StreamrankError):
    """The topic no longer holds the next record, so continuing would give a wrong ranking."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. {RESET_HINT}")


def validate_state_origin(saved_topics: Collection[str], topics: Collection[str]) -> None:
    """Raise StreamrankError if the saved counts come from none of `topics`."""
    if saved_topics and set(saved_topics).isdisjoint(topics):
        raise StreamrankError(
            f"the saved counts come from {min(saved_topics)!r}, not from topic "
            f"{', '.join(map(repr, topics))}: give each input its own --state-dir"
        )


def validate_input_topics(saved_topics: Collection[str], topics: Collection[str]) -> None:
    """Raise StreamrankError unless `topics` include all `saved_topics`."""
    validate_state_origin(saved_topics, topics)
    if dropped_topics := sorted(set(saved_topics).difference(topics)):
        raise StreamrankError(
            f"the saved counts include topic {dropped_topics[0]!r}, which is not an input of this "
            "instance: add its [[inputs]] table, or raise --generation to count only the others"
        )


def group_by_topic(offsets: Mapping[PartitionKey, int]) -> dict[str, dict[int, int]]:
    grouped: dict[str, dict[int, int]] = {}
    for (topic, partition), offset in offsets.items():
        grouped.setdefault(topic, {})[partition] = offset
    return grouped


def list_partitions(
    consumer: KafkaConsumer, topics: Iterable[str], share: tuple[int, int]
) -> list[TopicPartition]:
    """Return the partitions of `topics` whose number is `share[0]` modulo `share[1]`."""
    return [
        TopicPartition(topic, partition)
        for topic in topics
        for partition in sorted(consumer.partitions_for_topic(topic))
        if partition % share[1] == share[0]
    ]


def read_offset_ranges(
    consumer: KafkaConsumer, topics: Collection[str], share: tuple[int, int]
) -> tuple[PartitionOffsets, PartitionOffsets]:
    """Return the first offset and the end offset of each partition in `share`."""
    for topic in topics:
        if not consumer.partitions_for_topic(topic):
            raise StreamrankError(f"topic {topic!r} does not exist")
    partitions = list_partitions(consumer, topics, share)

    def read_offsets(lookup: Callable[..., PartitionOffsets]) -> PartitionOffsets:
        return dict(lookup(partitions, LOOKUP_TIMEOUT_MS)) if partitions else {}

    return read_offsets(consumer.beginning_offsets), read_offsets(consumer.end_offsets)


def validate_positions(
    positions: PartitionOffsets, first_offsets: PartitionOffsets, end_offsets: PartitionOffsets
) -> None:
    """Raise PositionLostError for a saved position outside its partition's offset range."""
    for key, offset in positions.items():
        prefix = f"the saved counts reach offset {offset} of {key[0]}, partition {key[1]}"
        if offset > end_offsets.get(key, -1):
            raise PositionLostError(f"{prefix}, past its end: was the topic re-created?")
        if offset < first_offsets[key]:
            raise PositionLostError(f"{prefix}, but all before {first_offsets[key]} has expired")


def find_start_offsets(
    consumer: KafkaConsumer,
    first_offsets: PartitionOffsets,
    end_offsets: PartitionOffsets,
    start_time_ms: int | None,
) -> PartitionOffsets:
    """Return each partition's first offset with a timestamp of `start_time_ms` or later."""
    starts = dict(first_offsets)
    if start_time_ms is not None and starts:
        if start_time_ms > time.time() * 1000:
            raise OptionError("start_at is in the future: expected a time that has passed")
        request = dict.fromkeys(starts, max(start_time_ms, 0))
        for key, match in consumer.offsets_for_times(request, LOOKUP_TIMEOUT_MS).items():
            starts[key] = min(match.offset, end_offsets[key]) if match else end_offsets[key]
    oldest_starts = {key: start for key, start in starts.items() if start == first_offsets[key]}
    for topic, offsets in group_by_topic(oldest_starts).items():
        if expired_count := sum(offsets.values()):
            log.warning("the first %d offsets of %s have expired unread", expired_count, topic)
    return starts
