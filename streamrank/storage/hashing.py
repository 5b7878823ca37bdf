"""Text fingerprints, and the open-addressing hash table of items, boards and sets.

A table row is two words: a non-zero key and a payload. In a table keyed by fingerprint, the
payload's upper half holds 32 more fingerprint bits and its lower half holds an index.
"""

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from streamrank.common.array_types import Bytes, Ints
from streamrank.common.jit import jit_inline, jit_no_alloc

Words = NDArray[np.uint64]
Word = Any  # a uint64 inside a kernel

INDEX_MASK = uint64(0xFFFFFFFF)
TAG_MASK = uint64(0xFFFFFFFF00000000)
PADDING_BYTES = 8  # text must be followed by this many readable bytes
MAX_LOAD = 0.7


@jit_inline
def mix_word(word: Word) -> Word:
    """Hash a 64-bit word with a bijective mixing function."""
    word = (word ^ (word >> uint64(32))) * uint64(0xD6E8FEB86659FD93)
    word = (word ^ (word >> uint64(32))) * uint64(0xD6E8FEB86659FD93)
    return word ^ (word >> uint64(32))


@jit_inline
def remix_word(word: Word) -> Word:
    """Hash a 64-bit word with a mixing function independent of `mix_word`."""
    word = (word ^ (word >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> uint64(27))) * uint64(0x94D049BB133111EB)
    return word ^ (word >> uint64(31))


@jit_inline
def load_word(text: Bytes, offset: Word) -> Word:
    word = uint64(0)
    for byte in range(8):  # compiles to one load
        word |= uint64(text[offset + uint64(byte)]) << uint64(8 * byte)
    return word


@jit_inline
def compute_fingerprint(text: Bytes, offset: Word, end: Word) -> tuple[Word, Word]:
    """Return the 128-bit fingerprint of text[offset:end].

    Checkpoints store the fingerprints of event ids, so this function is part of their format.
    """
    first = second = (end - offset + uint64(1)) * uint64(0x9E3779B97F4A7C15)
    while offset < end:
        excess_bytes = uint64(8) - min(end - offset, uint64(8))
        word = load_word(text, offset) << (uint64(8) * excess_bytes)
        first, second = mix_word(first ^ word), remix_word(second + word)
        offset += uint64(8)
    return first, second


@jit_no_alloc
def compute_fingerprints(text: Bytes, bounds: Ints, fingerprints: Words) -> None:
    """Write the fingerprint of each token, text[bounds[k] : bounds[k + 1] − 1]."""
    for token in range(len(fingerprints)):
        offset, end = uint64(bounds[token]), uint64(bounds[token + 1] - 1)
        fingerprints[token, 0], fingerprints[token, 1] = compute_fingerprint(text, offset, end)


@jit_inline
def get_bucket_index(table: Words, key: Word) -> Word:
    """Return the first row to probe for `key`. Resizing preserves the order of these rows."""
    return (mix_word(key) >> uint64(32)) * uint64(len(table)) >> uint64(32)


@jit_inline
def probe_table(table: Words, key: Word, tag: Word, tag_mask: Word) -> Word:
    """Return the index of the row that holds `key`, or of the empty row to insert it in."""
    row = get_bucket_index(table, key)
    while table[row, 0] != 0 and (table[row, 0] != key or (table[row, 1] ^ tag) & tag_mask):
        row = (row + uint64(1)) & uint64(len(table) - 1)
    return row


@jit_inline
def find_key(table: Words, first: Word, second: Word) -> int:
    """Return the index stored under the fingerprint (`first`, `second`), or −1."""
    row = probe_table(table, first | uint64(1), second, TAG_MASK)
    index: Word = np.int64(table[row, 1] & INDEX_MASK) if table[row, 0] else -1
    return int(index)


@jit_inline
def insert_key(table: Words, first: Word, second: Word, index: int) -> None:
    """Store `index` under the fingerprint (`first`, `second`), which must be new."""
    row = probe_table(table, first | uint64(1), second, TAG_MASK)
    table[row, 0], table[row, 1] = first | uint64(1), (second & TAG_MASK) | uint64(index)


def create_hash_table(row_count: int = 16) -> Words:
    return np.zeros((row_count, 2), uint64)


def count_table_rows(table: Words, key_count: int) -> int:
    """Return the number of rows that `table` has after reserving `key_count` keys."""
    if key_count <= MAX_LOAD * len(table):
        return len(table)
    return 1 << int(key_count / MAX_LOAD).bit_length()


def reserve_keys(table: Words, key_count: int) -> Words:
    """Return `table`, or a rehashed larger copy if `key_count` keys would exceed MAX_LOAD."""
    if (row_count := count_table_rows(table, key_count)) == len(table):
        return table
    larger = create_hash_table(row_count)
    _rehash_table(table, larger)
    return larger


@jit_no_alloc
def _rehash_table(table: Words, larger: Words) -> None:
    for old_row in range(len(table)):
        if table[old_row, 0]:
            row = probe_table(larger, table[old_row, 0], table[old_row, 1], TAG_MASK)
            larger[row, 0], larger[row, 1] = table[old_row, 0], table[old_row, 1]
