"""Kernels that split CSV records and dictionary-encode their cells.

They accept a subset of the syntax that `files.delimited` reads, and stop at any other record.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import uint64

from streamrank.common.array_types import Bytes, Ints
from streamrank.common.jit import jit_inline, jit_no_alloc, prefetch_element
from streamrank.storage import hashing
from streamrank.storage.hashing import Word, Words

# Why `encode_records` returned.
END_OF_TEXT, NEEDS_CAPACITY, IRREGULAR_RECORD = range(3)
BATCH_ROWS = 128  # split before their cells are looked up, which prefetches the table

_QUOTE, _SPACE, _LINE_FEED, _CARRIAGE_RETURN = b'" \n\r'
_LOW_BITS, _HIGH_BITS = uint64(0x0101010101010101), uint64(0x8080808080808080)
_COLUMN_KEY_STEP = uint64(0x9E3779B97F4A7C16)


class CsvBlock(NamedTuple):
    """Text that starts at a record. A line feed and PADDING_BYTES follow its `size` bytes."""

    text: Bytes
    size: int
    is_last: bool  # whether the file ends here
    separator: int
    column_indices: Ints  # by cell of a record: its column in the output, or −1
    min_width: int  # the cells that a record must have


class CellDictionary(NamedTuple):
    """The codes of distinct cells, which are numbered by column in order of appearance."""

    table: Words
    value_counts: Ints  # by column
    new_cells: Ints  # output: the column, start and end of each cell that got a new code
    batch_cells: Words  # scratch space: the start, end and fingerprint of BATCH_ROWS rows' cells


@jit_no_alloc
def encode_records(
    block: CsvBlock, offset: int, dictionary: CellDictionary, codes: Ints
) -> tuple[int, int, int, int, int]:
    """Write the codes of the complete records from `offset` on to the rows of `codes`.

    A quoted cell's text includes its opening quote only. Return the status, the next offset, and
    the numbers of rows, of blank lines and of new cells.
    """
    table, cells, column_count = dictionary.table, dictionary.batch_cells, codes.shape[1]
    row_count = blank_count = new_count = 0
    status = NEEDS_CAPACITY
    while status == NEEDS_CAPACITY and row_count < len(codes):
        if new_count + len(cells) > len(dictionary.new_cells):
            break
        batch_size = 0
        while batch_size < min(BATCH_ROWS, len(codes) - row_count):
            end, width = _split_record(block, offset, cells, batch_size * column_count)
            if end < 0 or 0 < width < block.min_width:
                status = END_OF_TEXT if end == -1 else IRREGULAR_RECORD
                break
            offset, batch_size, blank_count = (
                end,
                batch_size + (width > 0),
                blank_count + (not width),
            )
        for row in range(batch_size):
            for column in range(column_count):
                cell = uint64(row * column_count + column)
                key, tag = hashing.compute_fingerprint(block.text, cells[cell, 0], cells[cell, 1])
                key += uint64(column) * _COLUMN_KEY_STEP
                cells[cell, 2], cells[cell, 3] = key, tag
                prefetch_element(table, hashing.get_bucket_index(table, key | uint64(1)))
        for row in range(batch_size):
            for column in range(column_count):
                cell = uint64(row * column_count + column)
                code = hashing.find_key(table, cells[cell, 2], cells[cell, 3])
                if code < 0:
                    code = dictionary.value_counts[column]
                    hashing.insert_key(table, cells[cell, 2], cells[cell, 3], code)
                    dictionary.value_counts[column] += 1
                    dictionary.new_cells[new_count, 0] = column
                    dictionary.new_cells[new_count, 1] = cells[cell, 0]
                    dictionary.new_cells[new_count, 2] = cells[cell, 1]
                    new_count += 1
                codes[uint64(row_count + row), uint64(column)] = code
        row_count += batch_size
    return status, offset, row_count, blank_count, new_count


@jit_inline
def _split_record(block: CsvBlock, offset: int, cells: Words, first_cell: int) -> tuple[int, int]:
    """Write the bounds of a record's cells. Return its end and its width, 0 for a blank line.

    The end is −1 if the text has no complete record, and −2 if the record is irregular.
    """
    text, size, position, width = block.text, uint64(block.size), uint64(offset), 0
    if position >= size:
        return -1, 0
    while width or (text[position] != _LINE_FEED and text[position] != _CARRIAGE_RETURN):
        while text[position] == _SPACE:
            position += uint64(1)
        start = position
        if text[position] == _QUOTE:
            end = _find_closing_quote(text, position + uint64(1), size)
            if end == size:
                return (-2 if block.is_last else -1), 0
            position = end + uint64(1)
            while text[position] == _SPACE:
                position += uint64(1)
        else:
            end = position = _find_byte(text, position, block.separator)
        if width == len(block.column_indices):
            return -2, 0
        column = block.column_indices[uint64(width)]
        if column >= 0:
            cells[uint64(first_cell + column), 0], cells[uint64(first_cell + column), 1] = (
                start,
                end,
            )
        width += 1
        if text[position] != block.separator:
            break
        position += uint64(1)
    if text[position] != _LINE_FEED and text[position] != _CARRIAGE_RETURN:
        return -2, 0
    if text[position] == _CARRIAGE_RETURN and text[position + uint64(1)] == _LINE_FEED:
        position += uint64(1)
    if position == size and not block.is_last:
        return -1, 0
    return int(np.int64(position) + 1), width


@jit_inline
def _find_closing_quote(text: Bytes, position: Word, size: Word) -> Word:
    """Return the offset of the first quote from `position` on that is not doubled, or `size`."""
    while True:
        position = _find_byte(text, position, _QUOTE)
        if position == size:
            return position
        if text[position] == _QUOTE:
            if text[position + uint64(1)] != _QUOTE:
                return position
            position += uint64(1)
        position += uint64(1)


@jit_inline
def _find_byte(text: Bytes, position: Word, byte: Any) -> Word:
    """Return the offset of the first `byte` or line end from `position` on."""
    while True:
        word = hashing.load_word(text, position)
        matches = _match_bytes(word, byte) | _match_bytes(word, _LINE_FEED)
        matches |= _match_bytes(word, _CARRIAGE_RETURN)
        if matches:
            return position + (uint64(trailing_zeros(matches)) >> uint64(3))
        position += uint64(8)


@jit_inline
def _match_bytes(word: Word, byte: Any) -> Word:
    """Return a word whose lowest set bit is in the first byte of `word` that equals `byte`."""
    difference = word ^ uint64(byte) * _LOW_BITS
    return (difference - _LOW_BITS) & ~difference & _HIGH_BITS
