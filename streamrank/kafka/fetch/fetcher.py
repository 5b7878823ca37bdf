"""The background thread that fetches the input topics into a bounded queue."""

import logging
import queue
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain

from kafka import KafkaConsumer
from kafka.errors import LogTruncationError, OffsetOutOfRangeError

from streamrank.formats.progress import StartCutoff
from streamrank.formats.records import PartitionKey
from streamrank.kafka.client import translate_errors
from streamrank.kafka.fetch.batches import FetchedPart, PartitionFetch
from streamrank.kafka.fetch.positions import PartitionOffsets, PositionLostError, list_partitions

log = logging.getLogger(__name__)

QUEUE_CAPACITY = 4
_POLL_TIMEOUT_MS = 250


class Fetcher:
    """Its thread owns `consumer` once started. The two threads share attributes by replacement."""

    def __init__(
        self,
        consumer: KafkaConsumer,
        share: tuple[int, int],
        max_records: int,
        max_record_bytes: int,
        max_bulk_bytes: int,
    ) -> None:
        self.consumer = consumer
        self.topics: tuple[str, ...] = ()
        self.high_watermarks: PartitionOffsets = {}
        self.required_partition: PartitionKey | None = None  # if set, no other is fetched
        self.paused_partitions: Collection[PartitionKey] = ()
        self._share = share
        self._max_records, self._max_record_bytes = max_records, max_record_bytes
        self._max_bulk_bytes = max_bulk_bytes
        self._start_offsets: PartitionOffsets = {}
        self._cutoffs: dict[PartitionKey, StartCutoff] = {}
        self._fetches: dict[PartitionKey, Iterator[FetchedPart]] = {}  # partly enqueued
        self._queue: queue.Queue[FetchedPart | Exception] = queue.Queue(QUEUE_CAPACITY)
        self._thread = threading.Thread(target=self._run_fetch_loop, name="fetch", daemon=True)
        self._closing = threading.Event()

    @property
    def is_started(self) -> bool:
        return self._thread.ident is not None

    def add_topics(
        self, topics: Iterable[str], offsets: PartitionOffsets, cutoffs: Iterable[StartCutoff]
    ) -> None:
        """Start fetching `topics`. A partition that `offsets` lacks is read from offset 0."""
        self._start_offsets = self._start_offsets | offsets
        self._cutoffs = self._cutoffs | {(c.topic, c.partition): c for c in cutoffs}
        self.topics += tuple(topics)  # last, because the thread reads it first
        if not self.is_started:
            self._thread.start()

    def peek_parts(self) -> list[FetchedPart]:
        with self._queue.mutex:
            return [part for part in self._queue.queue if isinstance(part, FetchedPart)]

    def dequeue_part(self, deadline: float) -> FetchedPart | None:
        """Return the next part, or None at the monotonic `deadline`. Raise the thread's error."""
        try:
            part = self._queue.get(timeout=max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            return None
        if isinstance(part, Exception):
            raise part
        return part

    def close(self) -> None:
        """Signal the thread, which closes the consumer after its current poll."""
        self._closing.set()
        if not self.is_started:
            self.consumer.close(autocommit=False)

    # The methods below run on the fetch thread.

    def _run_fetch_loop(self) -> None:
        try:
            while not self._closing.is_set():
                with translate_errors(f"read {', '.join(self.topics)}"):
                    self._assign_new_partitions()
                    self._poll_consumer()
        except Exception as error:
            self._enqueue_part(error)
        finally:
            self.consumer.close(autocommit=False)

    def _assign_new_partitions(self) -> None:
        assigned = self.consumer.assignment()
        if added := set(list_partitions(self.consumer, self.topics, self._share)) - assigned:
            self.consumer.assign([*assigned, *added])
            for partition in added:
                if partition not in self._start_offsets:
                    log.info("topic %s has the new partition %d", *partition)
                self.consumer.seek(partition, self._start_offsets.get(partition, 0))

    def _is_enabled(self, key: PartitionKey) -> bool:
        return self.required_partition in (None, key) and key not in self.paused_partitions

    def _poll_consumer(self) -> None:
        consumer = self.consumer
        assigned = consumer.assignment()
        paused = {key for key in assigned if key in self._fetches or not self._is_enabled(key)}
        can_resume = any(map(self._is_enabled, self._fetches))
        if paused != consumer.paused():
            consumer.resume(*assigned - paused)
            consumer.pause(*paused)
        # The reader may resume a paused partition at any moment.
        timeout_ms = _POLL_TIMEOUT_MS // 25 if self.paused_partitions else _POLL_TIMEOUT_MS
        try:
            polled = consumer.poll(0 if can_resume else timeout_ms)
        except LogTruncationError as error:
            topics = " or ".join(self.topics)
            cause = f"the cluster has lost records of {topics} that were already read"
            raise PositionLostError(f"{cause} ({error})") from error
        except OffsetOutOfRangeError as error:
            topics = " or ".join(self.topics)
            cause = f"records of {topics} expired or were deleted before they were read"
            raise PositionLostError(f"{cause} ({error})") from error
        watermarks = {key: consumer.highwater(key) for key in assigned}
        known = {key: offset for key, offset in watermarks.items() if offset is not None}
        self.high_watermarks = self.high_watermarks | known
        for key, fetches in polled.items():
            self._fetches[key] = self._unpack_fetches(fetches, self._cutoffs.get(key))
        for key in list(self._fetches):
            self._drain_fetch(key)

    def _unpack_fetches(
        self, fetches: list[PartitionFetch], cutoff: StartCutoff | None
    ) -> Iterator[FetchedPart]:
        parts: Iterator[FetchedPart] = chain.from_iterable(
            fetch.unpack_parts(self._max_record_bytes) for fetch in fetches
        )
        for part in parts:
            for kept in part.drop_old_records(*cutoff[2:]) if cutoff else [part]:
                yield from kept.split_bulk_parts(self._max_records, self._max_bulk_bytes)

    def _drain_fetch(self, key: PartitionKey) -> None:
        """Enqueue a fetch, which can be gigabytes, while its partition is enabled."""
        while self._is_enabled(key) and not self._closing.is_set():
            if (part := next(self._fetches[key], None)) is None:
                del self._fetches[key]
                return
            if part.is_bulk:
                _ = part.cached_records  # built here, so that the reader's thread does not wait
            self._enqueue_part(part)

    def _enqueue_part(self, part: FetchedPart | Exception) -> None:
        while not self._closing.is_set():
            with suppress(queue.Full):
                return self._queue.put(part, timeout=0.1)
