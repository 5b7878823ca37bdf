"""Joins record values to lines that a JSON decoder can read in one call.

Each line starts with "{" and ends with "}". A newline is invalid inside a string, and outside of
one "}" can be followed by "{" only between two documents. So if the lines decode, each holds at
least one whole document, and exactly one if there are as many documents as lines.
"""

import codecs
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy import uint8, uint64

from streamrank.common.array_types import Bytes, Flags, Ints
from streamrank.common.byte_copy import copy_bytes
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.formats.packed_values import VALUE_HEADER_BYTES, PackedValues
from streamrank.storage.hashing import Words

PARSER_MAX_NESTING = 1024  # orjson rejects deeper values
_SCAN_BYTES = 16 << 10
_DIGIT_WINDOW_BYTES = 100  # a run of 200 digits covers one aligned window


class JoinedLines(NamedTuple):
    text: Bytes
    bounds: Ints
    is_declined: Flags  # by line; such a line holds an empty object in place of its value


def join_lines(values: Sequence[bytes], max_declined: int) -> JoinedLines | None:
    """Return the lines, or None if a value may be an array or over `max_declined` are declined.

    A value is declined if it is no object. msgspec accepts invalid UTF-8, infinite numbers and any
    nesting in the fields that it skips, and orjson does not. So a value that may have one of those
    is declined too.
    """
    source = PackedValues.from_values(values)
    text = np.empty(source.bounds[-1] - source.bounds[0], np.uint8)
    bounds, is_declined = np.empty(len(values) + 1, np.int64), np.zeros(len(values), np.bool_)
    flag_words = np.empty(_SCAN_BYTES // 8, np.uint64)
    lines = JoinedLines(text, bounds, is_declined)
    if not _copy_lines(source.packed, source.bounds, lines, flag_words.view(np.uint8), flag_words):
        return None
    lines = lines._replace(text=text[: bounds[-1]])
    if lines.text.max() > 0x7F:
        is_declined[list(islice(_find_invalid_utf8(lines), max_declined + 1))] = True
    if len(declined := is_declined.nonzero()[0]) > max_declined:
        return None
    for index in declined.tolist():
        text[bounds[index] + 1 : bounds[index + 1] - 2] = ord(" ")
    return lines


def _find_invalid_utf8(lines: JoinedLines) -> Iterator[int]:
    """Yield the index of each line that is not valid UTF-8."""
    start = 0
    while start < len(lines.text):
        chunk = lines.text.data[start : start + _SCAN_BYTES]
        try:  # in chunks, because an error copies its input
            start += codecs.utf_8_decode(chunk)[1]
        except UnicodeDecodeError as error:
            next_line = int(lines.bounds.searchsorted(start + error.start, "right"))
            start = int(lines.bounds[next_line])
            yield next_line - 1


@jit_inline
def _is_whitespace(byte: int) -> bool:
    return byte in (0x20, 0x0A, 0x0D, 0x09)


@jit_inline
def _is_digit(byte: int) -> bool:
    return bool(uint8(byte - ord("0")) < uint8(10))


@jit_no_alloc
def _copy_lines(
    packed: Bytes, packed_bounds: Ints, lines: JoinedLines, flags: Bytes, flag_words: Words
) -> bool:
    text, bounds, is_declined = lines
    size = bounds[0] = 0
    for index in range(len(bounds) - 1):
        start, end = packed_bounds[index] + VALUE_HEADER_BYTES, packed_bounds[index + 1]
        while start < end and _is_whitespace(packed[uint64(start)]):
            start += 1
        while start < end and _is_whitespace(packed[uint64(end - 1)]):
            end -= 1
        if start == end or packed[uint64(start)] != ord("{") or packed[uint64(end - 1)] != ord("}"):
            if start < end and packed[start] == ord("[") and packed[end - 1] == ord("]"):
                return False
            text[size], text[size + 1], is_declined[index] = ord("{"), ord("}"), True
            size += 3
        else:
            if end - start > 2 * PARSER_MAX_NESTING:
                opener_count = 0
                for position in range(start, end):
                    opener_count += packed[uint64(position)] | 0x20 == ord("{")  # "[" too
                is_declined[index] = opener_count >= PARSER_MAX_NESTING
            copy_bytes(text, size, packed, start, end - start)
            size += end - start + 1
        text[uint64(size - 1)], bounds[index + 1] = ord("\n"), size
    _decline_infinite_numbers(lines, flags, flag_words)
    return True


@jit_inline
def _decline_line_at(lines: JoinedLines, position: int, index: int) -> int:
    """Decline the line that holds `position`, which is line `index` or a later one. Return it."""
    while lines.bounds[index + 1] <= position:
        index += 1
    lines.is_declined[index] = True
    return index


@jit_inline
def _decline_infinite_numbers(lines: JoinedLines, flags: Bytes, flag_words: Words) -> None:
    """Look for 200 digits or a positive exponent of 3. `flags` and `flag_words` share a buffer."""
    text, size = lines.text, lines.bounds[-1]
    line: Any = np.int64(0)  # not a literal, for which the callee would be compiled again
    for start in range(0, size - _DIGIT_WINDOW_BYTES, _DIGIT_WINDOW_BYTES):
        count = 0
        while count < _DIGIT_WINDOW_BYTES and _is_digit(text[uint64(start + count)]):
            count += 1
        if count == _DIGIT_WINDOW_BYTES:
            line = _decline_line_at(lines, start, line)
    line = np.int64(0)
    for start in range(0, size - 3, _SCAN_BYTES):
        count, chunk = min(size - 3 - start, _SCAN_BYTES), text[start:]
        flag_words[(count - 1) // 8] = 0
        for i in range(count):  # flags three digits that end a token; has no branch
            byte = chunk[i + 3]
            is_closer = uint8(byte | 0x20) == uint8(0x7D)
            is_end = (byte <= uint8(0x20)) | (byte == uint8(0x2C)) | is_closer
            has_digits = _is_digit(chunk[i]) & _is_digit(chunk[i + 1])
            flags[i] = is_end & has_digits & _is_digit(chunk[i + 2])
        for word in range((count + 7) // 8):
            if flag_words[word]:
                for i in range(8 * word, 8 * word + 8):
                    if flags[i]:
                        position = start + i
                        while _is_digit(text[position]):  # the line's "{" ends this loop
                            position -= 1
                        position -= text[position] == ord("+")
                        if text[position] | 0x20 == ord("e") and _is_digit(text[position - 1]):
                            line = _decline_line_at(lines, position, line)
