"""Splits the decompressed records of one large batch into slices of bounded size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from kafka.record.util import decode_varint, encode_varint

from streamrank.formats.dead_letters import TRUNCATED_HEADER
from streamrank.kafka.fetch import framing

_KEPT_BYTES = 16 << 10  # of each of the key, the value and the headers of an oversized record
_MAX_VARINT_BYTES = 10


class MalformedRecordError(Exception):
    """The decompressed bytes are not the number of records that the batch declares."""


class RecordSlice(NamedTuple):
    """Complete records in Kafka's encoding."""

    data: bytes
    record_count: int
    error_message: str | None = None  # set if its one record is a truncated, oversized record


class _ChunkReader:
    """A buffered reader of chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.buffer = bytearray()
        self.position = 0
        self._chunks = chunks

    def fill_buffer(self, size: int) -> None:
        """Buffer at least `size` bytes, or all that remain."""
        while len(self.buffer) < size and (chunk := next(self._chunks, None)) is not None:
            self.buffer += chunk

    def read_bytes(self, size: int, kept_size: int | None = None) -> bytes:
        """Consume `size` bytes, and return the first `kept_size` of them (default: all)."""
        kept_size = size if kept_size is None else min(size, kept_size)
        self.fill_buffer(kept_size)
        kept = bytes(memoryview(self.buffer)[:kept_size])
        self.position += size
        while size > len(self.buffer):
            size -= len(self.buffer)
            self.buffer.clear()
            self.fill_buffer(1)
            if not self.buffer:
                raise MalformedRecordError
        del self.buffer[:size]
        return kept

    def peek_varint(self) -> tuple[int, int]:
        """Return the next varint and its size, without consuming it."""
        self.fill_buffer(_MAX_VARINT_BYTES)
        try:
            value, size = decode_varint(self.buffer, 0)
        except (IndexError, ValueError):
            raise MalformedRecordError from None
        return value, size

    def read_varint(self) -> int:
        value, size = self.peek_varint()
        self.read_bytes(size)
        return value

    def read_field_prefix(self) -> bytes | None:
        size = self.read_varint()
        return self.read_bytes(size, _KEPT_BYTES) if size >= 0 else None


def slice_records(
    chunks: Iterator[bytes], record_count: int, slice_bytes: int, max_record_bytes: int
) -> Iterator[RecordSlice]:
    """Yield slices of about `slice_bytes`, or of one record. Raises MalformedRecordError."""
    reader = _ChunkReader(chunks)
    while record_count:
        record_size, prefix_size = reader.peek_varint()
        if record_size > max_record_bytes:
            next_slice = _truncate_record(reader)
        else:
            reader.fill_buffer(max(slice_bytes, prefix_size + record_size))
            data = np.frombuffer(bytes(reader.buffer), np.uint8)
            count, size = framing.find_complete_records(data, record_count, max_record_bytes)
            del data  # not retained across the yield
            if not count:
                raise MalformedRecordError
            next_slice = RecordSlice(reader.read_bytes(size), count)
        record_count -= next_slice.record_count
        yield next_slice
    reader.fill_buffer(1)
    if reader.buffer:
        raise MalformedRecordError


def encode_record(
    value: bytes | None,
    key: bytes | None = None,
    timestamp_delta: int = 0,
    offset_delta: int = 0,
    headers: bytes = b"\0",
) -> bytes:
    """Encode one record in Kafka's encoding. `headers` is already encoded, with its count."""
    deltas = _encode_varint(timestamp_delta) + _encode_varint(offset_delta)
    return _encode_field(b"\0" + deltas + _encode_field(key) + _encode_field(value) + headers)


def _truncate_record(reader: _ChunkReader) -> RecordSlice:
    """Skip one record, keeping what its dead letter needs."""
    record_size = reader.read_varint()
    end = reader.position + record_size
    reader.read_bytes(1)  # attributes
    timestamp_delta, offset_delta = reader.read_varint(), reader.read_varint()
    key, value = reader.read_field_prefix(), reader.read_field_prefix()
    header_count = reader.read_varint()
    if (headers_size := end - reader.position) < 0 or header_count < 0:
        raise MalformedRecordError
    headers = reader.read_bytes(headers_size, _KEPT_BYTES)
    if headers_size > _KEPT_BYTES:
        header_count, headers = 0, b""
    headers += _encode_field(TRUNCATED_HEADER.encode()) + _encode_field(b"%d" % record_size)
    headers = _encode_varint(header_count + 1) + headers
    error = f"the record has {record_size:,} bytes with its key and headers, over max_record_bytes"
    return RecordSlice(encode_record(value, key, timestamp_delta, offset_delta, headers), 1, error)


def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    encode_varint(number, encoded.append)
    return bytes(encoded)


def _encode_field(field: bytes | None) -> bytes:
    return _encode_varint(-1) if field is None else _encode_varint(len(field)) + field
