"""Decompresses a raw snappy block in chunks. librdkafka writes a whole batch as one block.

The library decompresses only whole blocks. So a large block is split between elements, and each
section becomes a block of its own, which starts with the earlier output that its copies refer to.
"""

from collections.abc import Iterator

import cramjam
import numpy as np

from streamrank.common.array_types import Bytes
from streamrank.common.jit import jit_no_alloc
from streamrank.kafka.fetch.framing import read_byte

_CHUNK_BYTES = 4 << 20
_LONG_LITERAL_TAG = bytes([63 << 2])  # followed by the literal's size minus one, in four bytes


def decompress_snappy_block(block: memoryview) -> Iterator[bytes]:
    """Yield chunks. Memory use is one chunk plus the longest copy distance: 64 KiB in practice."""
    remaining_size = cramjam.snappy.decompress_raw_len(bytes(block[:5]))
    if remaining_size <= _CHUNK_BYTES:
        yield bytes(cramjam.snappy.decompress_raw(bytes(block)))
        return
    data = np.frombuffer(block.toreadonly(), np.uint8)
    start = int(np.argmax(data[:5] < 0x80)) + 1  # after the varint of the size
    stop, size, window_size = _scan_elements(data, start, remaining_size + 1)
    if (stop, size) != (len(data), remaining_size):
        raise ValueError(f"a snappy block declares {remaining_size} bytes, but holds {size}")
    window = b""
    while start < len(data):
        stop, size, _ = _scan_elements(data, start, _CHUNK_BYTES)
        header = _encode_size(len(window) + size)
        if window:
            header += _LONG_LITERAL_TAG + (len(window) - 1).to_bytes(4, "little") + window
        output = memoryview(cramjam.snappy.decompress_raw(header + block[start:stop]))
        yield bytes(output[len(window) :])
        window, start = bytes(output[max(len(output) - window_size, 0) :]), stop


def _encode_size(size: int) -> bytes:
    """Encode an unsigned varint, padded to five bytes."""
    return bytes(size >> shift & 0x7F | (0x80 if shift < 28 else 0) for shift in range(0, 35, 7))


@jit_no_alloc
def _scan_elements(data: Bytes, position: int, min_size: int) -> tuple[int, int, int]:
    """Skip elements until they produce `min_size` bytes or `data` ends.

    Returns the position after them, the size of their output, and their longest copy distance.
    The position is past the end of `data` if the last element is incomplete.
    """
    size = max_distance = 0
    while position < len(data) and size < min_size:
        tag = read_byte(data, position)
        kind, argument = tag & 3, tag >> 2
        operand_size = 1 << (kind - 1) if kind else max(argument - 59, 0)
        position += 1 + operand_size
        if position > len(data):
            break
        operand = 0
        for index in range(operand_size):
            operand = operand << 8 | read_byte(data, position - 1 - index)
        if kind == 0:
            length = (operand if operand_size else argument) + 1
            position += length
        elif kind == 1:
            length = (argument & 7) + 4
            max_distance = max(max_distance, (argument >> 3) << 8 | operand)
        else:
            length = argument + 1
            max_distance = max(max_distance, operand)
        size += length
    return position, size, max_distance
