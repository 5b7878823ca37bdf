"""Kernels that read Kafka's record batches (format 2) directly from fetched bytes.

Every length in the input is checked before use, so corrupt bytes give an error code, never a crash.
"""

from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Bytes, Ints, RecordArray
from streamrank.common.byte_copy import copy_bytes
from streamrank.common.jit import jit_inline, jit_kernel, jit_no_alloc
from streamrank.formats.packed_values import VALUE_HEADER_BYTES, VALUE_TAG
from streamrank.formats.registry.protocols import SCHEMA_ID_HEADER
from streamrank.kafka.fetch.checksum import compute_checksum

# Byte offsets of batch fields. The length counts from _EPOCH, the checksum from _ATTRIBUTES.
_LENGTH, _EPOCH, _MAGIC, _CRC, _ATTRIBUTES, _LAST_DELTA = 8, 12, 16, 17, 21, 23
_FIRST_TIME, _MAX_TIME, _PRODUCER, _COUNT = 27, 35, 43, 57
_CODEC, _APPEND_TIME, _TRANSACTIONAL, _CONTROL = 0x07, 0x08, 0x10, 0x20

_SCHEMA_ID_NAME = np.frombuffer(SCHEMA_ID_HEADER.encode(), np.uint8)
_JSON_OPENERS, _JSON_SECOND_BYTES, _JSON_LAST_BYTES = map(tuple, (b"{[", b'"{ \r\n', b"}]\n"))

HEADER_BYTES, MIN_RECORD_BYTES = 61, 7
NO_ERROR, MALFORMED, BAD_CHECKSUM, OLD_FORMAT = range(4)

_BATCH_DTYPE = np.dtype(
    [
        ("start", np.int64),  # of its records, which may be compressed
        ("stop", np.int64),
        ("base_offset", np.int64),
        ("time", np.int64),  # milliseconds
        ("count", np.int32),
        ("codec", np.int16),
        ("has_deltas", np.int16),  # 1 if records add a delta to `time`, 0 under LogAppendTime
    ]
)


class RecordColumns(NamedTuple):
    """Output buffers for unpacked records."""

    packed: Bytes  # each value as `marshal` writes bytes: a tag, the length, the bytes
    bounds: Ints  # value i starts at packed[bounds[i]]
    offsets: Ints
    timestamps: Ints  # epoch milliseconds; negative if the record has none
    keys: Ints  # the input position of the record's key length; value and headers follow

    def slice_rows(self, start: int, stop: int) -> "RecordColumns":
        rows = (column[start:stop] for column in (self.offsets, self.timestamps, self.keys))
        return RecordColumns(self.packed, self.bounds[start : stop + 1], *rows)


@jit_inline
def read_byte(data: Bytes, position: int) -> int:
    # An unsigned index avoids numba's check for negative indices.
    return np.int64(data[np.uint64(position)])  # type: ignore[return-value]


@jit_inline
def _read_big_endian(data: Bytes, position: int, size: int) -> int:
    """Read an integer of `size` bytes, which is unsigned unless `size` is 8."""
    number = 0
    for i in range(size):
        number = (number << 8) | read_byte(data, position + i)
    return number


@jit_inline
def _read_varint(data: Bytes, position: int, stop: int) -> tuple[int, int]:
    """Return a zigzag varint and its end position, which exceeds `stop` if it is malformed."""
    bits = shift = 0
    while position < stop and shift < 64:
        byte = read_byte(data, position)
        bits |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            return ((bits >> 1) & 0x7FFFFFFFFFFFFFFF) ^ -(bits & 1), position
        shift += 7
    return 0, stop + 1


@jit_inline
def _read_field_bounds(data: Bytes, position: int, stop: int) -> tuple[int, int]:
    """Return the bounds of a length-prefixed field. The end exceeds `stop` if it is malformed."""
    size, position = _read_varint(data, position, stop)
    if size < -1 or size > stop - position:
        return position, stop + 1
    return position, position + max(size, 0)


@jit_inline
def _is_abort_marker(data: Bytes, position: int, stop: int) -> bool:
    """Check a control record's key, which holds a version and a type: 0 for an abort."""
    _, position = _read_varint(data, position, stop)
    _, position = _read_varint(data, position + 1, stop)
    _, position = _read_varint(data, position, stop)
    key, end = _read_field_bounds(data, position, stop)
    return end <= stop and end - key >= 4 and _read_big_endian(data, key + 2, 2) == 0


@jit_kernel
def find_batches(
    data: Bytes, fetch_offset: int, aborted: Ints, producers: Ints, batches: RecordArray
) -> tuple[int, int, int, int]:
    """Verify each complete batch, and list in `batches` those that hold committed records.

    Each row of `aborted` is an aborted transaction's first offset and its producer's index in the
    sorted `producers`, by first offset. Returns the number listed, the offset after the last valid
    batch, that batch's leader epoch, and an error code. The broker may truncate the last batch.
    """
    is_aborting = np.zeros(len(producers), np.bool_)
    position = batch_count = aborted_index = 0
    epoch = -1
    while position + _EPOCH <= len(data):
        stop = position + _EPOCH + _read_big_endian(data, position + _LENGTH, 4)
        if stop > len(data):
            break
        if stop > position + _MAGIC and data[position + _MAGIC] < 2:
            return batch_count, fetch_offset, epoch, OLD_FORMAT
        if stop < position + HEADER_BYTES or data[position + _MAGIC] != 2:
            return batch_count, fetch_offset, epoch, MALFORMED
        checksum = _read_big_endian(data, position + _CRC, 4)
        if compute_checksum(data, position + _ATTRIBUTES, stop) != checksum:
            return batch_count, fetch_offset, epoch, BAD_CHECKSUM

        base_offset = _read_big_endian(data, position, 8)
        next_offset = base_offset + _read_big_endian(data, position + _LAST_DELTA, 4) + 1
        attributes = _read_big_endian(data, position + _ATTRIBUTES, 2)
        count = _read_big_endian(data, position + _COUNT, 4)
        if count > next_offset - base_offset or count >= 2**31:
            return batch_count, fetch_offset, epoch, MALFORMED
        is_selected = count > 0 and next_offset > fetch_offset and not attributes & _CONTROL

        if attributes & _TRANSACTIONAL:
            while aborted_index < len(aborted) and aborted[aborted_index, 0] < next_offset:
                is_aborting[aborted[aborted_index, 1]] = True
                aborted_index += 1
            producer = _read_big_endian(data, position + _PRODUCER, 8)
            index = np.searchsorted(producers, producer)
            if index < len(producers) and producers[index] == producer and is_aborting[index]:
                is_selected = False
                if attributes & _CONTROL and _is_abort_marker(data, position + HEADER_BYTES, stop):
                    is_aborting[index] = False

        if is_selected:
            batch = batches[batch_count]
            has_deltas = not attributes & _APPEND_TIME
            batch["start"], batch["stop"] = position + HEADER_BYTES, stop
            batch["base_offset"], batch["count"] = base_offset, count
            time_field = _FIRST_TIME if has_deltas else _MAX_TIME
            batch["time"] = _read_big_endian(data, position + time_field, 8)
            batch["codec"], batch["has_deltas"] = attributes & _CODEC, has_deltas
            batch_count += 1
        fetch_offset = max(fetch_offset, next_offset)
        epoch = int(np.int32(_read_big_endian(data, position + _EPOCH, 4)))
        position = stop
    return batch_count, fetch_offset, epoch, NO_ERROR


def allocate_batch_table(data: Bytes) -> RecordArray:
    return np.empty(len(data) // HEADER_BYTES, _BATCH_DTYPE)


@jit_no_alloc
def find_complete_records(data: Bytes, max_count: int, max_record_bytes: int) -> tuple[int, int]:
    """Return the count and total size of the leading complete records within the limits."""
    count = size = 0
    while count < max_count:
        start, stop = _read_field_bounds(data, size, len(data))
        if stop > len(data) or not MIN_RECORD_BYTES - 1 <= stop - start <= max_record_bytes:
            break
        count, size = count + 1, stop
    return count, size


@jit_no_alloc
def _find_header_frame(data: Bytes, value: int, position: int, stop: int) -> tuple[int, int]:
    """Return the bounds of the schema id in the headers at `position`, or an empty range.

    The range is also empty if the `value`, which ends at `position`, is JSON and needs no schema.
    """
    if position - value > 2:
        first, second, last = data[value], data[value + 1], data[position - 1]
        if first in _JSON_OPENERS and second in _JSON_SECOND_BYTES and last in _JSON_LAST_BYTES:
            return 0, 0
    frame_start = frame_end = 0
    header_count, position = _read_varint(data, position, stop)
    for _ in range(header_count):
        name, name_end = _read_field_bounds(data, position, stop)
        start, position = _read_field_bounds(data, name_end, stop)
        if position > stop:
            break
        is_match = name_end - name == len(_SCHEMA_ID_NAME)
        for i in range(len(_SCHEMA_ID_NAME)):
            is_match = is_match and data[name + i] == _SCHEMA_ID_NAME[i]
        if is_match:
            frame_start, frame_end = start, position
    return frame_start, frame_end


@jit_no_alloc
def unpack_records(data: Bytes, batches: RecordArray, fetch_offset: int, out: RecordColumns) -> int:
    """Copy the records from `fetch_offset` on to `out`. Return their count, or -1 if malformed.

    `out` needs a row for each record, and as many bytes as the batches. A schema id in a header is
    copied in front of the value, where the other Schema Registry framings have it.
    """
    count = packed_size = 0
    out.bounds[0] = 0
    for b in range(len(batches)):
        batch = batches[b]
        position, stop = batch["start"], batch["stop"]
        for _ in range(batch["count"]):
            start, position = _read_field_bounds(data, position, stop)
            if position > stop:
                return -1
            time_delta, key = _read_varint(data, start + 1, position)
            offset_delta, key = _read_varint(data, key, position)
            _, value = _read_field_bounds(data, key, position)
            value, end = _read_field_bounds(data, value, position)
            if end >= position:  # the count of headers must follow
                return -1
            if batch["base_offset"] + offset_delta < fetch_offset:
                continue
            frame = frame_end = 0
            if read_byte(data, end) and (end > value or read_byte(data, value - 1) == 0):
                frame, frame_end = _find_header_frame(data, value, end, position)  # unless null
            size = frame_end - frame + end - value
            out.packed[packed_size] = VALUE_TAG
            for i in range(4):
                out.packed[packed_size + 1 + i] = (size >> 8 * i) & 0xFF
            packed_size += VALUE_HEADER_BYTES + size
            if frame_end > frame:
                copy_bytes(out.packed, packed_size - size, data, frame, frame_end - frame)
            copy_bytes(out.packed, packed_size - (end - value), data, value, end - value)
            out.timestamps[count] = batch["time"] + batch["has_deltas"] * time_delta
            out.offsets[count] = batch["base_offset"] + offset_delta
            out.keys[count] = key
            count += 1
            out.bounds[count] = packed_size
        if position != stop:
            return -1
    return count
