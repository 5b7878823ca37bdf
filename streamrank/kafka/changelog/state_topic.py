"""Reads the state topic: its last progress record, a copy of the checkpoint, and later rounds."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kafka import TopicPartition
from kafka.errors import KafkaTimeoutError

from streamrank.formats import progress
from streamrank.formats.progress import CheckpointLocation, ProgressRecord, decode_progress
from streamrank.kafka.client import BrokerError, Connection, translate_errors
from streamrank.kafka.throttling import get_clock, wait_for_response

_TIMEOUT_SECONDS = 10.0  # without a response, excluding throttled time
_MAX_THROTTLED_SECONDS = 120.0  # without any record, which is ten of the broker's quota windows
_SHORT_POLL_SECONDS = 0.02  # a poll that fetches only markers blocks for its whole timeout
_IDLE_SECONDS = 1.0  # without records, after which polls become this infrequent
_INITIAL_SEARCH_SPAN = 4  # offsets before the end


class StateTopic:
    """Uses only partition 0. Not thread-safe."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.name = name
        self._partition = TopicPartition(name, 0)
        self._consumer = connection.create_consumer(
            max_partition_fetch_bytes=8 << 20,
            max_poll_records=10_000,
            retry_backoff_ms=20,  # also the minimum interval between metadata requests at start-up
            fetch_max_wait_ms=100,  # an open fetch delays the request for the end offset
        )
        self._consumer.assign([self._partition])
        self.position = 0  # of the next record that `read_progress` returns
        self._last_poll_time = self._last_record_time = time.monotonic()

    def get_end_offset(self) -> int:
        """Return the offset before which every transaction has committed or aborted."""
        end_offsets: dict[TopicPartition, int] = {}
        timeout_ms = _TIMEOUT_SECONDS * 1000

        def request_end_offset(_seconds: float) -> bool:
            with suppress(KafkaTimeoutError):
                end_offsets.update(self._consumer.end_offsets([self._partition], timeout_ms))
            return bool(end_offsets)

        with translate_errors(f"read {self.name}"):
            wait_for_response(self._consumer, request_end_offset, _TIMEOUT_SECONDS)
        return int(end_offsets[self._partition])

    def seek(self, position: int) -> None:
        self.position = position
        self._consumer.seek(self._partition, position)

    def find_last_progress(self, end_offset: int) -> ProgressRecord | None:
        """Search backwards from `end_offset` for the last progress record."""
        span = _INITIAL_SEARCH_SPAN
        while end_offset:
            start = max(end_offset - span, 0)
            records = self._read_range(start, end_offset)
            if values := [record.value for record in records if _is_progress(record)]:
                return decode_progress(values[-1], self.name)
            end_offset, span = start, span * 8
        return None

    def read_chunks(self, copy: CheckpointLocation, end_offset: int) -> list[bytes]:
        """Return the chunks of `copy` in order. A missing chunk is empty."""
        chunks = {copy.format_chunk_key(chunk): b"" for chunk in range(copy.chunk_count)}
        for record in self._read_range(copy.position, end_offset):
            if record.key in chunks:
                chunks[record.key] = record.value or b""
            elif _is_progress(record) and decode_progress(record.value, self.name).copy == copy:
                break
        return list(chunks.values())

    def read_progress(self, timeout: float, end_offset: int) -> list[tuple[int, ProgressRecord]]:
        """Return the next (offset, progress) pairs. Records exist at least up to `end_offset`."""
        now = time.monotonic()
        if self.position < end_offset:
            timeout = _SHORT_POLL_SECONDS
        elif now - self._last_record_time > _IDLE_SECONDS:  # limits idle CPU use
            time.sleep(timeout)
            if now - self._last_poll_time < _IDLE_SECONDS:
                return []
            timeout = 0.0
        return [
            (record.offset, decode_progress(record.value, self.name))
            for record in self._poll_records(timeout)
            if _is_progress(record)
        ]

    def close(self) -> None:
        self._consumer.close(autocommit=False)

    def _read_range(self, start: int, end_offset: int) -> Iterator[Any]:
        self.seek(start)
        clock, prefix = get_clock(self._consumer), f"could not read {self.name}"
        progress_time, throttled_seconds = clock.get_time(), clock.throttled_seconds
        while (start := self.position) < end_offset:
            records = self._poll_records(_SHORT_POLL_SECONDS)
            yield from (record for record in records if record.offset < end_offset)
            if self.position > start:
                progress_time, throttled_seconds = clock.get_time(), clock.throttled_seconds
            elif clock.get_time() - progress_time > _TIMEOUT_SECONDS:
                raise BrokerError(f"{prefix}: no response in {_TIMEOUT_SECONDS:g} s")
            elif clock.throttled_seconds - throttled_seconds > _MAX_THROTTLED_SECONDS:
                raise BrokerError(
                    f"{prefix}: throttled for {_MAX_THROTTLED_SECONDS:g} s at offset {start}. The "
                    "quota consumer_byte_rate must allow one record batch (up to "
                    "max_message_bytes) in 10 s"
                )

    def _poll_records(self, timeout: float) -> list[Any]:
        with translate_errors(f"read {self.name}"):
            records: list[Any] = self._consumer.poll(timeout * 1000).get(self._partition, [])
            # Transaction markers occupy offsets, so the last record may precede the position.
            self.position = self._consumer.position(self._partition, 0) or self.position
        self._last_poll_time = time.monotonic()
        if records:
            self._last_record_time = self._last_poll_time
        return records


def _is_progress(record: Any) -> bool:
    return bool(record.value and record.key and record.key.startswith(progress.PROGRESS_KEY_PREFIX))
