"""Sparse rows that grow in place: each has spare capacity in one shared arena.

An entry's offset within its row never changes, so hash tables can store it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrank.common.array_types import Floats, Ints, RecordArray, create_record_dtype
from streamrank.common.jit import jit_inline, prefetch_element
from streamrank.storage.summation import LARGE_COUNT

SPAN = create_record_dtype(start="u8", size="u4", capacity="u4")  # in arena entries
# Indices in `SparseRows.usage`: the arena's unallocated range, and how often rows have outgrown
# their capacity since they were last put in order.
NEXT, LIMIT, MOVE_COUNT = range(3)
USAGE_SIZE = 8


class SparseRows(NamedTuple):
    spans: RecordArray  # one per item
    # The item index or membership key of each entry. In rows that keep residuals, a second half
    # holds each entry's link: see `get_link_index`.
    indices: Ints
    counts: Floats
    usage: Ints  # the allocator's state; see storage.arenas
    residuals: Floats  # of `counts` (see storage.summation); empty if these rows keep none


def create_rows(index_type: type[np.integer[Any]], has_residuals: bool = False) -> SparseRows:
    usage, residuals = np.zeros(USAGE_SIZE, np.int64), np.zeros(int(has_residuals))
    return SparseRows(np.zeros(0, SPAN), np.zeros(0, index_type), np.zeros(0), usage, residuals)


def grow_array(array: NDArray[Any], size: int, fill: float = 0) -> NDArray[Any]:
    """Return `array`, or a copy padded with `fill` if it has fewer than `size` rows."""
    if size <= len(array):
        return array
    resized = np.zeros((max(size, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    # Copy as bytes, since NumPy copies records one field at a time.
    if array.size:
        resized[: len(array)].view(np.uint8)[:] = array.view(np.uint8)
    if fill:
        resized[len(array) :] = fill
    return resized


def grow_sparse_array(array: Floats, size: int) -> Floats:
    """Grow `array` to `size` cells, writing only non-zero ones so other pages stay unmapped."""
    if size <= len(array):
        return array
    resized, indices = np.zeros(size), np.flatnonzero(array)
    resized[indices] = array[indices]
    return resized


def grow_spans(rows: SparseRows, row_count: int) -> SparseRows:
    return rows._replace(spans=grow_array(rows.spans, row_count))


@jit_inline
def get_entry_range(rows: SparseRows, item: int) -> range:
    """Return the arena indices of the entries in the row of `item`."""
    span = rows.spans[item]
    return range(span.start, span.start + span.size)


@jit_inline
def get_link_index(rows: SparseRows, entry: Any) -> Any:
    """Return the index in `rows.indices` of the offset of edge `entry` in its loser's row."""
    return np.uint64(len(rows.counts)) + entry


@jit_inline
def prefetch_row(rows: SparseRows, span_item: Any, row_item: Any) -> None:
    """Prefetch the span of `span_item`, and the first entries in the row of `row_item`."""
    prefetch_element(rows.spans, span_item)
    start = rows.spans[row_item].start
    prefetch_element(rows.indices, start)
    prefetch_element(rows.counts, start)
    prefetch_element(rows.counts, start + np.uint64(8))


@jit_inline
def prefetch_neighbors(rows: SparseRows, item: Any, values: Floats) -> None:
    """Prefetch `values` at the indices that the row of `item` refers to."""
    for entry in get_entry_range(rows, item):
        prefetch_element(values, rows.indices[entry])


@jit_inline
def reserve_entry(rows: SparseRows, item: int) -> bool:
    """Reserve capacity for one more entry in the row of `item`. Return False if out of space."""
    span = rows.spans[item]
    if span.size < span.capacity:
        return True
    capacity = 2 * np.int64(span.size) + 4
    if rows.usage[NEXT] + capacity > rows.usage[LIMIT]:
        return False
    move_row(rows, item, rows, capacity)
    rows.usage[MOVE_COUNT] += 1
    return True


@jit_inline
def add_entry(rows: SparseRows, item: int, target_index: Any) -> Any:
    """Append an entry with count 0 after `reserve_entry`, and return its offset in the row."""
    span = rows.spans[item]
    offset = span.size
    rows.indices[span.start + offset], rows.counts[span.start + offset] = target_index, 0.0
    span.size = offset + 1
    return offset


@jit_inline
def move_row(rows: SparseRows, item: int, target: SparseRows, capacity: Any) -> None:
    """Move the row of `item` to `capacity` newly allocated entries of `target`."""
    span = rows.spans[item]
    old, new = span.start, np.uint64(target.usage[NEXT])
    has_large_count = False
    for offset in range(np.uint64(span.size)):
        target.indices[new + offset] = rows.indices[old + offset]
        target.counts[new + offset] = count = rows.counts[old + offset]
        has_large_count |= abs(count) >= LARGE_COUNT
    if len(rows.residuals):
        old_links, new_links = get_link_index(rows, old), get_link_index(target, new)
        for offset in range(np.uint64(span.size)):
            target.indices[new_links + offset] = rows.indices[old_links + offset]
    # A conditional store can compile to masked vector stores, which are slow on unmapped pages.
    if has_large_count and len(rows.residuals):
        for offset in range(np.uint64(span.size)):
            if abs(rows.counts[old + offset]) >= LARGE_COUNT:
                target.residuals[new + offset] = rows.residuals[old + offset]
    span.start, span.capacity = new, capacity
    target.usage[NEXT] += capacity
