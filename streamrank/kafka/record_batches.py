"""Encodes messages as the records of Kafka's batches (format 2), with no Python code per field."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from streamrank.common.array_types import Bytes, Ints
from streamrank.common.byte_copy import copy_bytes
from streamrank.common.jit import jit_internal, jit_no_alloc
from streamrank.events.cells import NULL
from streamrank.events.value_tree import read_header
from streamrank.formats.messages import Message
from streamrank.kafka.fetch.framing import HEADER_BYTES

_CHUNK_MESSAGES = 4096  # bounds the time for which msgspec holds the GIL
# A record's length, attributes and deltas. No other field is longer than in MessagePack.
_MAX_RECORD_OVERHEAD = 21


class EncodedBatch(NamedTuple):
    """The uncompressed records of one batch, without its header."""

    data: bytes
    timestamps: Ints  # of each record, in epoch milliseconds


def encode_batches(
    messages: Sequence[Message], timestamps: Ints, batch_bytes: int
) -> Iterator[EncodedBatch]:
    """Yield batches of at most `batch_bytes` with their header, or of one record.

    `timestamps` replaces each `timestamp_ms`. A null header value is written as an empty one.
    """
    for start in range(0, len(messages), _CHUNK_MESSAGES):
        rows = slice(start, start + _CHUNK_MESSAGES)
        packed = np.frombuffer(msgspec.msgpack.encode(messages[rows]), np.uint8)
        record, output = np.empty((2, len(packed) + _MAX_RECORD_OVERHEAD), np.uint8)
        remaining, position = timestamps[rows], 0
        max_bytes = min(batch_bytes - HEADER_BYTES, len(output))
        while len(remaining):
            count, position, size = _write_records(
                packed, position, remaining, max_bytes, record, output
            )
            yield EncodedBatch(output[:size].tobytes(), remaining[:count])
            remaining = remaining[count:]


@jit_internal
def _write_varint(output: Bytes, size: int, number: int) -> int:
    """Append a zigzag varint to the `size` bytes of `output`, and return the new size."""
    bits = (number << 1) ^ (number >> 63)
    while bits >> 7:
        output[size] = bits & 0x7F | 0x80
        bits, size = (bits >> 7) & (2**57 - 1), size + 1
    output[size] = bits
    return size + 1


@jit_internal
def _copy_field(
    packed: Bytes, position: int, output: Bytes, size: int, null_length: int
) -> tuple[int, int]:
    """Append the string at `position` with its length. Return the new `position` and `size`."""
    kind, length, position = read_header(packed, position)
    size = _write_varint(output, size, null_length if kind == NULL else length)
    copy_bytes(output, size, packed, position, length)
    return position + length, size + length


@jit_no_alloc
def _write_records(
    packed: Bytes, position: int, timestamps: Ints, max_bytes: int, record: Bytes, output: Bytes
) -> tuple[int, int, int]:
    """Write one batch to `output`. Return its record count, the next `position` and its size."""
    constants: Any = np.int64(0), np.int64(-1), np.int64(0)  # literals would recompile the callees
    size, null_length, empty_length = constants
    if position == 0:
        position = read_header(packed, position)[2]  # of the list of messages
    for index in range(len(timestamps)):
        _, stream_length, end = read_header(packed, read_header(packed, position)[2])
        length = _write_varint(record, empty_length, empty_length)  # the attributes
        length = _write_varint(record, length, timestamps[index] - timestamps[0])
        length = _write_varint(record, length, index)
        end, length = _copy_field(packed, end + stream_length, record, length, null_length)
        end, length = _copy_field(packed, end, record, length, null_length)
        _, header_count, end = read_header(packed, end)
        length = _write_varint(record, length, header_count)
        for _ in range(header_count):
            end = read_header(packed, end)[2]
            for _ in range(2):  # the name and the value
                end, length = _copy_field(packed, end, record, length, empty_length)
        if index and size + _write_varint(record, length, length) > max_bytes:
            return index, position, size
        size = _write_varint(output, size, length)
        copy_bytes(output, size, record, 0, length)
        size, position = size + length, read_header(packed, end)[2]  # skips `timestamp_ms`
    return len(timestamps), position, size
