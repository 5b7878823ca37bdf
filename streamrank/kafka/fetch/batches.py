"""One partition's fetched bytes, converted to columns of records with no Python code per record."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Self

import numpy as np
from kafka.record.util import decode_varint

from streamrank.common.array_types import Bytes, RecordArray
from streamrank.common.errors import StreamrankError
from streamrank.formats.messages import Headers
from streamrank.formats.packed_values import PackedValues
from streamrank.formats.records import PartitionKey, Record, Records
from streamrank.kafka.fetch import framing
from streamrank.kafka.fetch.decompression import decompress_chunks
from streamrank.kafka.fetch.slicing import MalformedRecordError, encode_record, slice_records

MAX_RECORD_BYTES = 64 << 20  # by default, of one decompressed record with its key and headers
_DECOMPRESSED_BYTES = 8 << 20  # decompressed at a time, since the ratio can exceed 1000

# The size range of a bulk part. A smaller one costs less than a thread switch, and a larger one
# would not stay in the CPU cache.
_MIN_BULK_BYTES, _MAX_BULK_BYTES = 64 << 10, 2176 << 10
# Decoding ahead is outside the memory estimates, so a small memory limit lowers the maximum size.
DEFAULT_BULK_BYTES, _MEMORY_PER_BULK_BYTE = 896 << 10, 1200

_PROBLEMS = {
    framing.MALFORMED: "is malformed",
    framing.BAD_CHECKSUM: "fails its checksum",
    framing.OLD_FORMAT: "has a format from before Kafka 0.11; copy the records to a new topic",
}


class CorruptBatchError(StreamrankError):
    """A fetched record batch cannot be read. Skipping it would lose events."""

    def __init__(self, topic: str, partition: int, offset: int, problem: str) -> None:
        location = f"{topic}, partition {partition}, from offset {offset} on"
        super().__init__(f"a record batch of {location}, {problem}")


@dataclass(frozen=True)
class FetchedPart:
    """Consecutive records whose values are not yet Python objects."""

    topic: str
    partition: int
    data: Bytes
    columns: framing.RecordColumns
    next_offset: int
    leader_epoch: int
    read_time: float
    mean_record_bytes: float  # in `data`, with keys and headers
    rejection_message: str | None = None  # set if its one record represents rejected input
    is_bulk: bool = False  # whether it is returned as a batch of its own, with lazy values

    def __len__(self) -> int:
        return len(self.columns.offsets)

    @property
    def key(self) -> PartitionKey:
        return self.topic, self.partition

    @property
    def size(self) -> int:
        """The approximate size of its records in bytes."""
        value_bytes = self.columns.bounds[-1] - self.columns.bounds[0]
        return int(max(value_bytes, len(self) * self.mean_record_bytes))

    def split_records(self, count: int) -> tuple[Self, Self]:
        """Return the first `count` records, and the rest. Neither may be empty."""
        head, tail = self.columns.slice_rows(0, count), self.columns.slice_rows(count, len(self))
        first = replace(self, columns=head, next_offset=int(tail.offsets[0]), is_bulk=False)
        return first, replace(self, columns=tail, is_bulk=False)

    def drop_old_records(
        self, end_offset: int, time_ms: int, skipped_bounds: Sequence[int] = ()
    ) -> Iterator[Self]:
        """Yield parts without the records that a `StartCutoff` with these fields skips."""
        offsets, timestamps = self.columns.offsets, self.columns.timestamps
        is_old = (offsets < end_offset) & (timestamps >= 0) & (timestamps < time_ms)
        if skipped_bounds and len(offsets) and offsets[0] < skipped_bounds[-1]:
            is_old |= np.searchsorted(skipped_bounds, offsets, "right") % 2 == 1
        if not is_old.any():
            yield self
            return
        bounds = [0, *(np.flatnonzero(np.diff(is_old)) + 1).tolist(), len(self)]
        for start, stop in pairwise(bounds):
            next_offset = int(offsets[stop]) if stop < len(self) else self.next_offset
            rows = self.columns.slice_rows(start, start if is_old[start] else stop)
            message = None if is_old[start] else self.rejection_message
            yield replace(self, columns=rows, next_offset=next_offset, rejection_message=message)

    def split_bulk_parts(self, max_records: int, max_bytes: int) -> Iterator[Self]:
        """Yield the records in order: as bulk parts while enough remain, then the rest."""
        part = self
        while True:
            bounds, sizes = part.columns.bounds, np.array([_MIN_BULK_BYTES, max_bytes])
            min_count, max_count = (bounds.searchsorted(bounds[0] + sizes, "right") - 1).tolist()
            count = min(max_count, max_records)
            if count <= min_count or count == len(part):
                yield replace(part, is_bulk=count > min_count)
                return
            head, part = part.split_records(count)
            yield replace(head, is_bulk=True)

    @cached_property
    def cached_records(self) -> Records:
        return self.to_records()

    def to_records(self) -> Records:
        """Convert to `Records`. A record without a timestamp gets `read_time`."""
        packed, bounds, offsets, milliseconds, _ = self.columns
        timestamps = np.where(milliseconds < 0, self.read_time, milliseconds / 1000)
        values = PackedValues(packed, bounds)
        return Records(
            self.topic,
            self.partition,
            values if self.is_bulk else list(values),
            offsets,
            timestamps,
            self.next_offset,
            # Bound to a copy: a cycle through `cached_records` would keep the fetch in memory.
            replace(self)._read_record,
            max_value_bytes=int(np.diff(bounds).max(initial=0)),
            rejection_message=self.rejection_message,
            read_time=self.read_time,
            leader_epoch=self.leader_epoch,
        )

    def _read_record(self, index: int) -> Record:
        view = self._data_view
        key, position = _read_field(view, self.columns.keys.item(index))
        value, position = _read_field(view, position)
        headers = self._read_headers(index, position) if view[position] else ()
        timestamp_ms = self.columns.timestamps.item(index)
        return Record(key, value, headers, timestamp_ms if timestamp_ms >= 0 else None)

    def _read_headers(self, index: int, position: int) -> Headers:
        headers = []
        try:
            count, position = decode_varint(self._data_view, position)
            for _ in range(count):
                name, position = _read_field(self._data_view, position)
                value, position = _read_field(self._data_view, position)
                headers.append(((name or b"").decode(errors="replace"), value))
        except (IndexError, ValueError):
            offset = int(self.columns.offsets[index])
            raise CorruptBatchError(self.topic, self.partition, offset, "is malformed") from None
        return tuple(headers)

    @cached_property
    def _data_view(self) -> memoryview:
        return self.data.data


@dataclass(frozen=True)
class PartitionFetch:
    """The verified batches of committed records in one fetch response for one partition."""

    topic: str
    partition: int
    data: Bytes
    batches: RecordArray
    offset: int  # the requested offset, which may lie inside the first batch
    next_offset: int
    leader_epoch: int

    @classmethod
    def scan_batches(
        cls,
        topic: str,
        partition: int,
        offset: int,
        fetched: bytes,
        aborted: Sequence[tuple[int, int]] = (),
    ) -> Self:
        """Verify `fetched`. `aborted` holds (first offset, producer) per aborted transaction."""
        data = _to_readonly_array(fetched)
        transactions = np.array(sorted(aborted), np.int64).reshape(-1, 2)
        producers, transactions[:, 1] = np.unique(transactions[:, 1], return_inverse=True)
        batches = framing.allocate_batch_table(data)
        batch_count, next_offset, epoch, error_code = framing.find_batches(
            data, offset, transactions, producers, batches
        )
        if error_code:
            raise CorruptBatchError(topic, partition, next_offset, _PROBLEMS[error_code])
        return cls(topic, partition, data, batches[:batch_count], offset, next_offset, epoch)

    def unpack_parts(self, max_record_bytes: int = MAX_RECORD_BYTES) -> Iterator[FetchedPart]:
        """Yield at least one part, so that the position also passes markers and aborted records.

        A compressed record of over `max_record_bytes` is skipped, and marked as rejected.
        """
        if not self.batches["codec"].any():
            yield self._unpack_batches(self.data, self.batches, self.next_offset)
            return
        view = self.data.data
        bodies: list[bytes] = []
        size = 0
        fields = self.batches[["start", "stop", "codec", "base_offset"]].tolist()
        for index, (start, stop, codec, base_offset) in enumerate(fields):
            if size >= _DECOMPRESSED_BYTES:
                yield self._unpack_bodies(bodies, index, base_offset)
                bodies, size = [], 0
            chunks = self._decompress_batch(codec, view[start:stop], base_offset)
            body = _read_prefix(chunks, _DECOMPRESSED_BYTES)
            if codec and len(body) > _DECOMPRESSED_BYTES:
                if bodies:
                    yield self._unpack_bodies(bodies, index, base_offset)
                bodies, size = [], 0
                yield from self._unpack_large_batch(index, chain([body], chunks), max_record_bytes)
            else:
                bodies.append(body)
                size += len(body)
        yield self._unpack_bodies(bodies, len(fields), self.next_offset)

    def _decompress_batch(self, codec: int, body: memoryview, base_offset: int) -> Iterator[bytes]:
        try:
            yield from decompress_chunks(codec, body)
        except Exception as error:  # each codec has its own exception types
            problem = f"cannot be decompressed: {error!r}"
            raise CorruptBatchError(self.topic, self.partition, base_offset, problem) from error

    def _unpack_large_batch(
        self, index: int, chunks: Iterator[bytes], max_record_bytes: int
    ) -> Iterator[FetchedPart]:
        """Unpack batch `index` in slices, given its decompressed `chunks`."""
        start, stop, base_offset, _, count, *_ = self.batches.item(index)
        position = max(base_offset, self.offset)
        max_record_bytes = max(max_record_bytes, _DECOMPRESSED_BYTES)  # as in a small batch
        try:
            slices = slice_records(chunks, count, _DECOMPRESSED_BYTES, max_record_bytes)
            for data, record_count, error_message in slices:
                if len(part := self._unpack_slice(index, data, record_count, base_offset)):
                    position = part.next_offset
                    yield replace(part, rejection_message=error_message)
        except MalformedRecordError:
            # The checksum is valid, so the producer wrote these bytes: a retry cannot help.
            stored = bytes(self.data[start - framing.HEADER_BYTES : stop])
            later_offsets = self.batches["base_offset"][index + 1 :]
            next_offset = int(later_offsets[0]) if len(later_offsets) else self.next_offset
            if position < next_offset:
                yield replace(
                    self._unpack_slice(index, encode_record(stored), 1, position),
                    next_offset=next_offset,
                    rejection_message=f"a compressed batch of {count:,} records is malformed from "
                    "this offset on; the value is the batch as stored",
                )

    def _unpack_slice(self, index: int, data: bytes, count: int, base_offset: int) -> FetchedPart:
        """Unpack `count` records of batch `index`. The part ends just after the last of them."""
        batch = self.batches[index : index + 1].copy()
        batch["start"], batch["stop"] = 0, len(data)
        batch["count"], batch["base_offset"] = count, base_offset
        part = self._unpack_batches(_to_readonly_array(data), batch, self.offset)
        return replace(part, next_offset=int(part.columns.offsets[-1]) + 1) if len(part) else part

    def _unpack_bodies(self, bodies: list[bytes], stop: int, next_offset: int) -> FetchedPart:
        """Unpack the batches just before index `stop`, given their decompressed records."""
        batches = self.batches[stop - len(bodies) : stop].copy()
        sizes = np.fromiter(map(len, bodies), np.int64, len(bodies))
        batches["stop"] = sizes.cumsum()
        batches["start"] = batches["stop"] - sizes
        return self._unpack_batches(_to_readonly_array(b"".join(bodies)), batches, next_offset)

    def _unpack_batches(self, data: Bytes, batches: RecordArray, next_offset: int) -> FetchedPart:
        capacity = min(int(batches["count"].sum()), len(data) // framing.MIN_RECORD_BYTES)
        packed, bounds = np.empty(len(data), np.uint8), np.empty(capacity + 1, np.int64)
        offsets, timestamps, keys = (np.empty(capacity, np.int64) for _ in range(3))
        columns = framing.RecordColumns(packed, bounds, offsets, timestamps, keys)
        count = framing.unpack_records(data, batches, self.offset, columns)
        if count < 0:
            offset = int(batches[0]["base_offset"])
            raise CorruptBatchError(self.topic, self.partition, offset, "is malformed")
        rows, mean_bytes = columns.slice_rows(0, count), len(data) / max(capacity, 1)
        epoch, read_time = self.leader_epoch, time.time()
        return FetchedPart(
            self.topic, self.partition, data, rows, next_offset, epoch, read_time, mean_bytes
        )


def select_bulk_bytes(memory_bytes: int) -> int:
    """Return the maximum size of a bulk part. Each part has a fixed cost of about 2 ms."""
    return min(max(memory_bytes // _MEMORY_PER_BULK_BYTE, DEFAULT_BULK_BYTES), _MAX_BULK_BYTES)


def _read_field(view: memoryview, position: int) -> tuple[bytes | None, int]:
    """Return the length-prefixed field at `position`, and its end."""
    size, start = decode_varint(view, position)
    return (view[start : start + size].tobytes(), start + size) if size >= 0 else (None, start)


def _read_prefix(chunks: Iterator[bytes], size: int) -> bytes:
    """Join chunks until they exceed `size` bytes or are exhausted."""
    prefix = []
    for chunk in chunks:
        prefix.append(chunk)
        if (size := size - len(chunk)) < 0:
            break
    return b"".join(prefix)


def _to_readonly_array(buffer: bytes) -> Bytes:
    """Return one array type for any buffer, so that each kernel is compiled once."""
    return np.frombuffer(memoryview(buffer).toreadonly(), np.uint8)
