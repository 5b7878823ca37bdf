"""Micro-batches of the input topics' committed records, fetched ahead on a background thread."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, islice

from streamrank.formats.progress import OffsetRun, StartCutoff, merge_runs
from streamrank.formats.records import PartitionKey, Records, create_activity_marker
from streamrank.kafka.client import Connection, translate_errors
from streamrank.kafka.fetch import positions
from streamrank.kafka.fetch.activity import ActivityTracker
from streamrank.kafka.fetch.batches import DEFAULT_BULK_BYTES, MAX_RECORD_BYTES, FetchedPart
from streamrank.kafka.fetch.bulk_consumer import enable_bulk_fetch
from streamrank.kafka.fetch.fetcher import QUEUE_CAPACITY, Fetcher
from streamrank.kafka.fetch.positions import PartitionOffsets, PositionLostError, group_by_topic
from streamrank.kafka.partition_discovery import PartitionDiscovery
from streamrank.pipeline.protocols import Offsets

__all__ = ["KafkaSource", "PositionLostError"]

_MAX_BUFFERED_BYTES = 64 << 20  # of other partitions, while a replay needs one in particular
_MAX_BATCH_BYTES = 32 << 20  # ends a micro-batch of large records before its count does
_ENVELOPE_BYTES = 1 << 20  # allowed for the key and headers of a record, beyond its value
_CONSUMER_SETTINGS = {
    "max_partition_fetch_bytes": 4 << 20,
    "fetch_max_bytes": 8 << 20,
    "retry_backoff_ms": 20,  # also the minimum interval between metadata requests at start-up
    "metadata_max_age_ms": 5000,  # the delay before added partitions are detected
}
# A resumed partition is fetched only after its broker has answered the fetch in flight.
_PAUSING_SETTINGS = {"fetch_max_wait_ms": 50}


class KafkaSource:
    """Reads one or more topics. A batch closes at `max_records`, or after `max_wait` seconds.

    With `share` (i, n), it reads only the partitions whose number is i modulo n.
    A compressed record whose value is far larger than `max_value_bytes` is never held in memory.
    A topic without saved offsets is read from `start_time`, in epoch seconds.
    With `tracks_activity`, batches include markers; see `Records.is_active`.
    `find_skipped_bounds` maps new topics' start offsets to `StartCutoff.skipped_bounds`.
    """

    def __init__(
        self,
        connection: Connection,
        topics: str | Sequence[str],
        max_records: int,
        max_wait: float,
        share: tuple[int, int] = (0, 1),
        max_value_bytes: int = MAX_RECORD_BYTES,
        start_time: float | None = None,
        tracks_activity: bool = False,
        find_skipped_bounds: Callable[
            [PartitionOffsets], Mapping[PartitionKey, list[int]]
        ] = lambda _: {},
        max_bulk_bytes: int = DEFAULT_BULK_BYTES,
    ) -> None:
        self._find_skipped_bounds = find_skipped_bounds
        self._connection = connection
        self._topics = (topics,) if isinstance(topics, str) else tuple(topics)
        self._share = share
        self._max_records, self._max_wait = max_records, max_wait
        self._start_time_ms = None if start_time is None else math.ceil(round(start_time * 1e3, 2))
        settings = _CONSUMER_SETTINGS | (_PAUSING_SETTINGS if tracks_activity else {})
        consumer = enable_bulk_fetch(connection.create_consumer(**settings))
        self._fetcher = Fetcher(
            consumer, share, max_records, max_value_bytes + _ENVELOPE_BYTES, max_bulk_bytes
        )
        self._tracks_activity = tracks_activity
        self._activity: ActivityTracker | None = None  # created by the first `read`
        self._is_splitting = False  # whether a replay's runs end inside the fetched parts
        self._paused: Collection[PartitionKey] = ()
        self._buffered: dict[PartitionKey, deque[FetchedPart]] = defaultdict(deque)  # not returned
        self._buffered_bytes = 0
        self._positions: PartitionOffsets = {}  # the next offsets that `read` returns
        self._initial_end_offsets: PartitionOffsets = {}

    def seek(self, offsets: Offsets) -> Offsets:
        """Start fetching all topics, at `offsets` if they are there. Return the start offsets."""
        return {**self.resume_topics(offsets, ()), **self.start_new_topics()[0]}

    def resume_topics(self, offsets: Offsets, cutoffs: Sequence[StartCutoff]) -> Offsets:
        topics = [topic for topic in offsets if offsets[topic]]
        positions.validate_input_topics(offsets, self._topics)
        if not topics:
            return {}
        with translate_errors(f"read {', '.join(topics)}"):
            firsts, ends = positions.read_offset_ranges(self._fetcher.consumer, topics, self._share)
        # A partition without a saved offset was added later, so it is read from offset 0.
        starts = dict.fromkeys(firsts, 0) | {
            (topic, partition): offset
            for topic in topics
            for partition, offset in offsets[topic].items()
            if partition % self._share[1] == self._share[0]
        }
        positions.validate_positions(starts, firsts, ends)
        return self._add_topics(topics, starts, ends, cutoffs)

    def start_new_topics(self) -> tuple[Offsets, list[StartCutoff]]:
        if not (topics := [topic for topic in self._topics if topic not in self._fetcher.topics]):
            return {}, []
        consumer, start_time_ms = self._fetcher.consumer, self._start_time_ms
        with ExitStack() as stack, translate_errors(f"read {', '.join(topics)}"):
            if self._fetcher.is_started:
                consumer = stack.enter_context(closing(self._connection.create_consumer()))
            firsts, ends = positions.read_offset_ranges(consumer, topics, self._share)
            starts = positions.find_start_offsets(consumer, firsts, ends, start_time_ms)
            skipped_bounds = self._find_skipped_bounds(starts)
        cutoffs = [
            StartCutoff(*key, ends[key], start_time_ms or 0, skipped_bounds.get(key, ()))
            for key in starts
            if key in skipped_bounds or (start_time_ms is not None and starts[key] < ends[key])
        ]
        return self._add_topics(topics, starts, ends, cutoffs), cutoffs

    def pause_partitions(self, partitions: Collection[PartitionKey]) -> None:
        self._paused = partitions

    def read(self, timeout: float) -> list[Records]:
        """Return the next micro-batch, or [] if nothing arrives within `timeout` seconds."""
        fetcher = self._fetcher
        fetcher.required_partition, self._is_splitting = None, False
        # Fetching resumes only once a partition's buffer is empty, which bounds that buffer.
        fetcher.paused_partitions = {
            *self._paused,
            *(key for key in fetcher.paused_partitions if key in self._buffered),
        }
        previous_positions = dict(self._positions) if self._tracks_activity else None
        parts = self._read_parts(timeout)
        batch = [part.cached_records for part in parts]
        if previous_positions is None:
            return batch
        activity = self._activity = self._activity or ActivityTracker(
            self._connection.create_consumer(), PartitionDiscovery(self._connection, self._topics)
        )
        offsets = {part.key: part.next_offset for part in parts}
        if not activity.discovery.wait_for_metadata(offsets, fetcher.high_watermarks):
            for part in reversed(parts):
                self._buffer_part(part, at_front=True)
            self._positions = previous_positions
            return []
        return self._create_markers(activity, previous_positions, parts) + batch

    def replay_runs(self, runs: deque[OffsetRun], timeout: float) -> list[Records]:
        """Read only the input of `runs`, in their order, and remove the finished runs."""
        batch: list[Records] = []
        capacity, size = self._max_records, 0
        deadline = time.monotonic() + timeout
        while runs and capacity and size < _MAX_BATCH_BYTES:
            if len(runs) > 1 and (merged := merge_runs(runs[0], runs[1])):
                runs.popleft()
                runs[0] = merged
                continue
            run = runs[0]
            key = run.topic, run.partition
            if run.is_active is not None:
                batch.append(create_activity_marker(key, run.next_offset, run.is_active))
            if run.is_active is not None or self._positions.get(key, 0) >= run.next_offset:
                runs.popleft()
                continue
            if (part := self._get_partition_part(key, deadline)) is None:
                break
            deadline = min(deadline, time.monotonic() + self._max_wait)
            if part.is_bulk and batch and len(part) > capacity:
                self._buffer_part(part, at_front=True)
                break
            count = min(int(part.columns.offsets.searchsorted(run.next_offset)), capacity)
            self._is_splitting = count < min(len(part), capacity)
            if count < len(part):
                part, rest = part.split_records(count)
                self._buffer_part(rest, at_front=True)
            part = part if run.read_time is None else replace(part, read_time=run.read_time)
            # Format 1 records neither a read time nor rejections.
            rejected_offsets = None if run.read_time is None else run.rejected_offsets
            batch.append(replace(part.to_records(), rejected_offsets=rejected_offsets))
            capacity -= count
            size += part.size
            self._positions[key] = part.next_offset
        return batch

    def peek_records(self) -> list[Records]:
        """Return the next bulk parts without consuming them, unless a replay would split them."""
        parts = chain(*self._buffered.values(), self._fetcher.peek_parts())
        upcoming = islice((part for part in parts if part.key not in self._paused), QUEUE_CAPACITY)
        return [part.cached_records for part in upcoming if part.is_bulk and not self._is_splitting]

    def get_lag(self) -> Offsets:
        return {topic: {} for topic in self._fetcher.topics} | group_by_topic(self._compute_lags())

    def is_at_end(self) -> bool:
        """Return whether all records that were committed at the start have been read."""
        return self.covers_backlog(group_by_topic(self._positions))

    def covers_backlog(self, offsets: Offsets) -> bool:
        end_offsets = self._initial_end_offsets.items()
        return all(offsets[topic][partition] >= end for (topic, partition), end in end_offsets)

    def close(self) -> None:
        self._fetcher.close()
        if self._activity:
            self._activity.close()

    def _add_topics(
        self,
        topics: Sequence[str],
        start_offsets: PartitionOffsets,
        end_offsets: PartitionOffsets,
        cutoffs: Sequence[StartCutoff],
    ) -> Offsets:
        self._positions |= start_offsets
        self._initial_end_offsets |= end_offsets
        self._fetcher.add_topics(topics, start_offsets, cutoffs)
        return group_by_topic(start_offsets)

    def _compute_lags(self) -> PartitionOffsets:
        end_offsets = self._initial_end_offsets | self._fetcher.high_watermarks
        return {key: max(0, end - self._positions.get(key, 0)) for key, end in end_offsets.items()}

    def _read_parts(self, timeout: float) -> list[FetchedPart]:
        parts: list[FetchedPart] = []
        capacity, size = self._max_records, 0
        deadline = time.monotonic() + timeout
        while capacity and size < _MAX_BATCH_BYTES:
            if (part := self._get_next_part(deadline)) is None:
                break
            if not parts:
                deadline = time.monotonic() + self._max_wait
            elif part.is_bulk:
                self._buffer_part(part, at_front=True)
                break
            if len(part) > capacity:
                part, rest = part.split_records(capacity)
                self._buffer_part(rest, at_front=True)
            parts.append(part)
            capacity -= len(part)
            size += part.size
            self._positions[part.key] = part.next_offset
            if part.is_bulk:
                break
            is_only_part = len(parts) == 1 and not self._buffered and not self._fetcher.peek_parts()
            if is_only_part and any(self._compute_lags().values()):
                break  # the next fetch is in flight, so process this part meanwhile
        return parts

    def _create_markers(
        self,
        activity: ActivityTracker,
        previous_positions: Mapping[PartitionKey, int],
        parts: Sequence[FetchedPart],
    ) -> list[Records]:
        """Return the markers that precede `parts`, which were read from `previous_positions`."""
        lags = self._compute_lags()
        unread = {part.key for part in parts} | {key for key, lag in lags.items() if lag}
        offsets = {**dict.fromkeys([*lags, *unread], 0), **previous_positions}
        changes = activity.find_changes(offsets, unread)
        return [
            create_activity_marker(key, offsets.get(key, 0), is_active)
            for key, is_active in changes
        ]

    def _get_next_part(self, deadline: float) -> FetchedPart | None:
        for key in self._buffered:
            if key not in self._paused:
                return self._pop_buffered_part(key)
        while (part := self._fetcher.dequeue_part(deadline)) is not None:
            if part.key not in self._paused:
                break
            self._buffer_part(part, at_front=False)
        return part

    def _get_partition_part(self, key: PartitionKey, deadline: float) -> FetchedPart | None:
        while key not in self._buffered:
            is_full = self._buffered_bytes > _MAX_BUFFERED_BYTES
            self._fetcher.required_partition = key if is_full else None
            if (part := self._fetcher.dequeue_part(deadline)) is None:
                return None
            self._buffer_part(part, at_front=False)
        return self._pop_buffered_part(key)

    def _buffer_part(self, part: FetchedPart, at_front: bool) -> None:
        parts = self._buffered[part.key]
        parts.insert(0 if at_front else len(parts), part)
        self._buffered_bytes += part.size

    def _pop_buffered_part(self, key: PartitionKey) -> FetchedPart:
        part = self._buffered[key].popleft()
        if not self._buffered[key]:
            del self._buffered[key]
        self._buffered_bytes -= part.size
        return part
