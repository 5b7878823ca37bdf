"""Allocation and compaction of the arenas that hold sparse rows.

A small arena is repacked by copying it. A large one is a range of address space with two halves,
whose pages are mapped on first write. Compaction moves its rows to the other half a few at a time,
and then releases the pages of the first, so no step takes time in proportion to the arena's size.
"""

import mmap
import resource
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamrank.common.array_types import Ints, RecordArray
from streamrank.common.jit import jit_no_alloc
from streamrank.storage.rows import (
    LIMIT,
    MOVE_COUNT,
    NEXT,
    USAGE_SIZE,
    SparseRows,
    move_row,
    prefetch_row,
)

# More indices in `SparseRows.usage`: the first entry of the current half, the next row to move, the
# entries allocated in the other half, an estimate of those that its rows need after the move, and
# the `is_growing` argument of the compaction.
_BASE, _CURSOR, _OLD_SIZE, _PENDING, _IS_GROWING = range(3, USAGE_SIZE)

UNLIMITED = 1 << 60  # entries

# Moving this many entries takes as long as one out-of-order row adds to ten sweeps.
_ENTRIES_PER_INVERSION = 150
_MIN_MAPPED_ENTRIES = 1 << 21  # a smaller arena is copied in about 10 ms
_MIN_HALF_ENTRIES = 1 << 29
_MIN_STEP_ENTRIES = 1 << 15
_ENTRIES_PER_ROW = 8  # moving a row costs as much as this many more entries
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # named since Python 3.13


def repack_rows(rows: SparseRows, extra_entries: Ints) -> SparseRows:
    """Copy the rows in item order to a new arena, reserving `extra_entries` more for each."""
    sizes = rows.spans["size"].astype(np.int64)
    sizes[: len(extra_entries)] += extra_entries
    capacities = _add_spare_capacity(sizes)
    return _copy_rows(rows, capacities, _compute_limit(sizes, capacities))


def start_compaction(rows: SparseRows, is_growing: bool) -> SparseRows:
    """Start to compact `rows`, or return a repacked copy. No compaction may be in progress.

    If `is_growing`, rows keep their spare capacity, and those that are nearly full get more.
    """
    sizes, usage, half_size = rows.spans["size"].astype(np.int64), rows.usage, len(rows.counts) // 2
    capacities = _plan_capacities(rows.spans, is_growing)
    limit, old_size = _compute_limit(sizes, capacities), usage[NEXT] - usage[_BASE]
    # The new half must hold rows that grow, up to `limit`, and then all others at twice their size.
    if not isinstance(rows.counts.base, mmap.mmap) or 2 * (limit + old_size) > half_size:
        return _copy_rows(rows, capacities, limit)
    usage[NEXT] = usage[_BASE] = half_size - usage[_BASE]
    usage[LIMIT], usage[_CURSOR], usage[_IS_GROWING] = usage[_BASE] + limit, 0, is_growing
    usage[_OLD_SIZE], usage[_PENDING], usage[MOVE_COUNT] = old_size, capacities.sum(), 0
    return rows


def advance_compaction(rows: SparseRows, entry_count: int = UNLIMITED) -> None:
    """Move about `entry_count` more entries, if a compaction is in progress."""
    if not is_compacting(rows):
        return
    usage, half_size = rows.usage, len(rows.counts) // 2
    first, entry_count = int(usage[_CURSOR]), max(entry_count, _MIN_STEP_ENTRIES)
    spans = rows.spans[first : first + 1 + entry_count // _ENTRIES_PER_ROW]
    costs = np.cumsum(spans["size"], dtype=np.int64) + _ENTRIES_PER_ROW * np.arange(len(spans))
    spans = spans[: 1 + costs.searchsorted(entry_count)]
    capacities = _plan_capacities(spans, bool(usage[_IS_GROWING]))
    # A row that has grown since the compaction began is in the current half already.
    is_moved = spans["start"] // half_size == usage[_BASE] // half_size
    _move_rows(rows, rows, first, np.where(is_moved, -1, capacities))
    usage[_CURSOR] += len(spans)
    usage[_PENDING] -= capacities.sum()
    if usage[_CURSOR] < len(rows.spans):
        return
    for array in (rows.indices, rows.counts, rows.residuals):
        for start in range(half_size - rows.usage[_BASE], len(array), 2 * half_size):
            assert isinstance(array.base, mmap.mmap)
            array.base.madvise(
                mmap.MADV_DONTNEED, start * array.itemsize, half_size * array.itemsize
            )
    rows.usage[_OLD_SIZE] = rows.usage[_PENDING] = 0


def is_compacting(rows: SparseRows) -> bool:
    return bool(rows.usage[_OLD_SIZE])


def is_arena_full(rows: SparseRows) -> bool:
    """Return whether `reserve_entry` could fail for the longest row."""
    return 2 * int(rows.spans["size"].max(initial=0)) + 4 > count_free_entries(rows)


def is_fragmented(rows: SparseRows, entry_count: int) -> bool:
    """Return whether so many rows are out of order that compacting `entry_count` entries pays."""
    if rows.usage[MOVE_COUNT] * _ENTRIES_PER_INVERSION <= entry_count:
        return False
    starts = rows.spans["start"][rows.spans["size"] > 0]
    return bool(np.count_nonzero(starts[1:] < starts[:-1]) * _ENTRIES_PER_INVERSION > entry_count)


def count_free_entries(rows: SparseRows) -> int:
    return int(rows.usage[LIMIT] - rows.usage[NEXT])


def count_allocated_entries(rows: SparseRows) -> int:
    return int(rows.usage[NEXT] - rows.usage[_BASE] + rows.usage[_OLD_SIZE])


def count_pending_entries(rows: SparseRows) -> int:
    """Return about how many entries the current compaction has yet to allocate."""
    return max(int(rows.usage[_PENDING]), 0)


def get_entry_bytes(rows: SparseRows) -> int:
    """Return the bytes that one entry maps, which exclude its residual."""
    return rows.counts.itemsize + rows.indices.itemsize * (2 if len(rows.residuals) else 1)


def _add_spare_capacity(sizes: Ints) -> Ints:
    return sizes + (sizes + 3) // 4


def _plan_capacities(spans: RecordArray, is_growing: bool) -> Ints:
    sizes, capacities = spans["size"].astype(np.int64), spans["capacity"].astype(np.int64)
    if not is_growing:
        return _add_spare_capacity(sizes)
    capacities += sizes * (8 * sizes > 7 * capacities)
    return np.asarray(np.clip(capacities, _add_spare_capacity(sizes), 2 * sizes))


def _compute_limit(sizes: Ints, capacities: Ints) -> int:
    """Return the entries of an arena in which any row can double."""
    return (
        int(capacities.sum() + max(sizes.sum(), 2 * sizes.max(initial=0))) + 8 * len(sizes) + 1024
    )


def _copy_rows(rows: SparseRows, capacities: Ints, limit: int) -> SparseRows:
    packed = _allocate_arena(rows, limit)
    _move_rows(rows, packed, 0, capacities)
    return packed


def _allocate_arena(rows: SparseRows, limit: int) -> SparseRows:
    """Return `rows` with a new, empty arena for `limit` entries. Unwritten pages stay unmapped."""

    def allocate_arrays(allocate: Any, size: int) -> SparseRows:
        usage, has_links = np.zeros(USAGE_SIZE, np.int64), bool(len(rows.residuals))
        usage[LIMIT] = limit
        indices = allocate(size * (1 + has_links), rows.indices.dtype)
        residuals = allocate(size, np.float64) if has_links else rows.residuals
        return SparseRows(rows.spans, indices, allocate(size, np.float64), usage, residuals)

    is_unlimited = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    if limit >= _MIN_MAPPED_ENTRIES and sys.platform == "linux" and is_unlimited:
        half_size = max(_MIN_HALF_ENTRIES, 8 << limit.bit_length())
        with suppress(OSError):  # the kernel may refuse to overcommit
            return allocate_arrays(_map_array, 2 * half_size)
    return allocate_arrays(np.empty, limit)


def _map_array(size: int, dtype: DTypeLike) -> NDArray[Any]:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    mapping = mmap.mmap(-1, size * np.dtype(dtype).itemsize, flags)
    with suppress(OSError):  # the kernel may lack huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(size, dtype, mapping)


@jit_no_alloc
def _move_rows(rows: SparseRows, target: SparseRows, first: int, capacities: Ints) -> None:
    """Move the rows from `first` on to `target`, except those whose capacity is −1."""
    for index in range(len(capacities)):
        prefetch_row(rows, first + index + 8, first + min(index + 4, len(capacities) - 1))
        if capacities[index] >= 0:
            move_row(rows, first + index, target, capacities[index])
