"""The hash index that finds an edge in its winner's row.

A short row is scanned instead, and a long one is indexed when it is first updated, so loading a
store builds no index. The table grows incrementally: each reservation migrates a range of buckets
to the larger table, and a cursor shows which of the two tables holds a key.

A bucket is one word: 32 hash bits, then the edge's offset in the row plus 1. Zero is empty.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Flags, RecordArray, create_record_dtype
from streamrank.common.jit import jit_inline, jit_no_alloc, prefetch_element
from streamrank.storage.hashing import (
    INDEX_MASK,
    MAX_LOAD,
    TAG_MASK,
    Word,
    Words,
    count_table_rows,
    mix_word,
)
from streamrank.storage.rows import SparseRows, get_entry_range

MAX_SCANNED_SIZE = 64  # entries; a longer row is indexed before it is updated
MAX_CACHED_SCANNED_SIZE = 512  # the same limit while consecutive pairs have one winner
_BUCKETS_PER_KEY = 16  # migrated per reserved key, which bounds the load of the old table
_MIN_MIGRATED_BUCKETS = 1 << 16

STATUS = create_record_dtype(
    key_count="i8",
    key_limit="i8",  # the key count up to which capacity is reserved
    requested_keys="i8",  # the keys that the last kernel call could not insert, or 0
    unindexed_entries="i8",  # in the unindexed rows that are longer than MAX_SCANNED_SIZE
    cursor="u8",  # keys whose first bucket in `old_table` is below this have been migrated
)


class EdgeIndex(NamedTuple):
    status: RecordArray  # one record
    table: Words
    old_table: Words  # empty unless a migration is in progress
    is_indexed: Flags  # by winner


def create_edge_index() -> EdgeIndex:
    table, old_table = np.zeros(16, uint64), np.zeros(0, uint64)
    return EdgeIndex(np.zeros(1, STATUS), table, old_table, np.zeros(0, np.bool_))


def reserve_edge_keys(index: EdgeIndex, count: int) -> EdgeIndex:
    """Reserve capacity for `count` more keys, migrating a proportional number of buckets."""
    status = index.status[0]
    key_count = int(status["key_count"]) + count
    if (bucket_count := count_table_rows(index.table, key_count)) > len(index.table):
        old_table = _advance_migration(index, len(index.old_table)).table
        index = index._replace(table=np.zeros(bucket_count, uint64), old_table=old_table)
    index = _advance_migration(index, max(_BUCKETS_PER_KEY * count, _MIN_MIGRATED_BUCKETS))
    status["key_limit"] = key_count if len(index.old_table) else int(MAX_LOAD * len(index.table))
    status["requested_keys"] = 0
    return index


def estimate_index_growth(index: EdgeIndex, edge_count: int, added_count: int) -> int:
    """Return an upper bound on the bytes that updating `added_count` pairs maps for the index."""
    status, table = index.status[0], index.table
    indexed_count = status["key_count"] + status["unindexed_entries"]
    key_count = min(edge_count, int(indexed_count) + MAX_SCANNED_SIZE * added_count) + added_count
    unmapped_bytes = table.nbytes - _count_mapped_bytes(index)
    # `add_pairs` reserves up to a sixteenth of the table more than it needs.
    if (bucket_count := count_table_rows(table, key_count + key_count // 4)) == len(table):
        return unmapped_bytes
    # With several doublings, the last two tables are allocated at the same time.
    return unmapped_bytes + table.itemsize * (bucket_count + bucket_count // 2 - len(table))


def count_index_bytes(index: EdgeIndex) -> int:
    """Return the bytes in use, without the part of a new table that is not yet written."""
    return _count_mapped_bytes(index) + index.old_table.nbytes + index.is_indexed.nbytes


def _count_mapped_bytes(index: EdgeIndex) -> int:
    if not len(index.old_table):
        return index.table.nbytes
    return index.table.nbytes * int(index.status[0]["cursor"]) // len(index.old_table)


def _advance_migration(index: EdgeIndex, bucket_count: int) -> EdgeIndex:
    if not (old_size := len(index.old_table)):
        return index
    start = int(index.status[0]["cursor"])
    end = min(start + bucket_count, old_size)
    _migrate_buckets(index.old_table, index.table, start, end)
    index.status["cursor"] = end % old_size
    return index if end < old_size else index._replace(old_table=np.zeros(0, uint64))


@jit_no_alloc
def _migrate_buckets(old_table: Words, table: Words, start: int, end: int) -> None:
    """Copy the keys whose first bucket is in [`start`, `end`). Probing may have put them later."""
    for position in range(start, start + len(old_table)):
        word = old_table[position & (len(old_table) - 1)]
        if word:
            if start <= np.int64(_get_first_bucket(old_table, word)) < end:
                _insert_word(table, word)
        elif position >= end:
            break


@jit_inline
def _hash_edge(winner: Any, loser: Any) -> Word:
    return mix_word(uint64(winner) << uint64(32) | uint64(loser)) & TAG_MASK


@jit_inline
def _get_first_bucket(table: Words, word: Word) -> Word:
    return (word >> uint64(32)) * uint64(len(table)) >> uint64(32)


@jit_inline
def _select_table(table: Words, old_table: Words, status: RecordArray, tag: Word) -> Words:
    if len(old_table) and _get_first_bucket(old_table, tag) >= status[0].cursor:
        return old_table
    return table


@jit_inline
def _insert_word(table: Words, word: Word) -> None:
    bucket = _get_first_bucket(table, word)
    while table[bucket]:
        bucket = (bucket + uint64(1)) & uint64(len(table) - 1)
    table[bucket] = word


@jit_inline
def prefetch_bucket(index: EdgeIndex, winner: Any, loser: Any) -> None:
    tag = _hash_edge(winner, loser)
    table = _select_table(index.table, index.old_table, index.status, tag)
    prefetch_element(table, _get_first_bucket(table, tag))


@jit_inline
def probe_edge(index: EdgeIndex, won: SparseRows, winner: Any, loser: Any, verify: bool) -> Word:
    """Return the offset of `loser` in the indexed row of `winner`, or the row's size if absent.

    Without `verify` the row is not read, and a hash collision may give another offset in it.
    """
    tag, span = _hash_edge(winner, loser), won.spans[winner]
    table = _select_table(index.table, index.old_table, index.status, tag)
    bucket = _get_first_bucket(table, tag)
    while table[bucket]:
        offset = (table[bucket] ^ tag) - uint64(1)  # over INDEX_MASK if the hash bits differ
        if offset < uint64(span.size) and (not verify or won.indices[span.start + offset] == loser):
            return offset
        bucket = (bucket + uint64(1)) & uint64(len(table) - 1)
    return uint64(span.size)


@jit_inline
def insert_edge(index: EdgeIndex, winner: Any, loser: Any, offset: Any) -> None:
    tag = _hash_edge(winner, loser)
    table = _select_table(index.table, index.old_table, index.status, tag)
    _insert_word(table, tag | (uint64(offset) + uint64(1)) & INDEX_MASK)
    index.status[0].key_count += 1


@jit_inline
def index_row(index: EdgeIndex, won: SparseRows, winner: Any) -> None:
    """Insert every edge of `winner`, whose row must not be indexed yet."""
    span = won.spans[winner]
    for entry in get_entry_range(won, winner):
        prefetch_bucket(index, winner, won.indices[entry])
    for entry in get_entry_range(won, winner):
        insert_edge(index, winner, won.indices[entry], entry - span.start)
    index.is_indexed[winner] = True
    index.status[0].unindexed_entries -= np.int64(span.size) * (span.size > MAX_SCANNED_SIZE)
