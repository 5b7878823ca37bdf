"""Grouping of equal (winner, loser) rows before they are decoded.

An arena log of millions of votes has a few thousand distinct pairs. Strings are first compared by
object identity, which is fastest and suffices for a data frame's column.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Ints
from streamrank.common.jit import jit_no_alloc
from streamrank.events.numeric_fields import Column
from streamrank.storage.hashing import Words, mix_word

_MIN_ROWS = 20_000  # grouping a shorter input costs more than it saves
_MAX_GROUPS = 1 << 16  # keeps the hash table in the CPU cache
_BLOCK_ROWS = 1 << 14


def group_pairs(winners: Column, losers: Column) -> tuple[Ints, Ints] | None:
    """Return each distinct pair's first row index and row count, or None if few rows repeat."""
    if len(winners) < _MIN_ROWS or not all(map(_supports_keys, (winners, losers))):
        return None
    groups = _group_by_keys(winners, losers, _get_identity_keys)
    if groups is None and len(set(map(str, winners[:1000]))) < _MAX_GROUPS**0.5:
        codes: defaultdict[Any, int] = defaultdict(count().__next__)
        with suppress(TypeError):  # a value that cannot be hashed
            groups = _group_by_keys(winners, losers, lambda block: _get_value_keys(codes, block))
        if not all(isinstance(value, str) for value in codes):  # True and 1.0 both equal 1
            return None
    return groups


def _group_by_keys(
    winners: Column, losers: Column, get_keys: Callable[[Any], Words]
) -> tuple[Ints, Ints] | None:
    table = np.zeros((2 * _MAX_GROUPS, 4), uint64)  # two keys, the first row and the count
    capacity = min(_MAX_GROUPS, len(winners) // 3)
    for start in range(0, len(winners), _BLOCK_ROWS):
        keys = [get_keys(column[start : start + _BLOCK_ROWS]) for column in (winners, losers)]
        if (capacity := _count_pairs(table, keys[0], keys[1], start, capacity)) < 0:
            return None
    first_rows, row_counts = table[table[:, 3] > 0, 2:].astype(np.int64).T
    order = np.argsort(first_rows)
    return first_rows[order], row_counts[order]


def _get_value_keys(codes: defaultdict[Any, int], column: Column) -> Words:
    return np.fromiter(map(codes.__getitem__, column), uint64, len(column))


def _supports_keys(column: Column) -> bool:
    return not isinstance(column, np.ndarray) or (column.ndim == 1 and column.dtype.kind in "iuO")


def _get_identity_keys(column: Column) -> Words:
    if not isinstance(column, np.ndarray):
        column = np.fromiter(column, object, len(column))
    if column.dtype == object:
        return np.frombuffer(column.tobytes(), np.uintp).astype(uint64)  # object addresses
    return column.astype(uint64)


@jit_no_alloc
def _count_pairs(table: Words, winners: Words, losers: Words, start: int, capacity: int) -> int:
    """Count the pairs in `table`. Return the remaining `capacity` in groups, or −1 if exceeded."""
    mask = uint64(len(table) - 1)
    for row in range(len(winners)):
        slot = mix_word(winners[row] * uint64(0x9E3779B97F4A7C15) + losers[row]) & mask
        while table[slot, 3] and (table[slot, 0] != winners[row] or table[slot, 1] != losers[row]):
            slot = (slot + uint64(1)) & mask
        if not table[slot, 3]:
            if (capacity := capacity - 1) < 0:
                break
            table[slot, 0], table[slot, 1], table[slot, 2] = winners[row], losers[row], start + row
        table[slot, 3] += uint64(1)
    return capacity
