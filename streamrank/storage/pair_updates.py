"""Adds the counts of plain pairs to the store's edges."""

from typing import Any

import numpy as np
from numpy import uint32, uint64

from streamrank.common.array_types import Ints, RecordArray
from streamrank.common.jit import jit_inline, jit_no_alloc, prefetch_element
from streamrank.storage import edge_index
from streamrank.storage.counts import Counts
from streamrank.storage.edge_index import MAX_CACHED_SCANNED_SIZE, MAX_SCANNED_SIZE, EdgeIndex
from streamrank.storage.rows import SparseRows, add_entry, get_link_index, reserve_entry
from streamrank.storage.store import CountStore, StoreArrays
from streamrank.storage.summation import add_count
from streamrank.storage.update_helpers import flag_decrease, get_rounding_scale, merge_components

_STAGE_DISTANCE = 4  # pairs between two stages of prefetching
_HINT_COUNT = 16  # a power of two, over 2 · _STAGE_DISTANCE
_MAX_RESERVED_KEYS = 1 << 15  # beyond those that one row needs
_INDICES_PER_CACHE_LINE = 16
_MAX_CACHED_EDGES = 1 << 15  # a store with fewer is in the CPU cache, so nothing is prefetched


def add_pairs(store: CountStore, counts: Counts) -> None:
    """Add the signed pair counts of `counts`."""
    pair, pair_count, hints = 0, len(counts.winners), np.empty(_HINT_COUNT, uint64)
    store.advance_compactions(pair_count, "won", "lost")
    if len(store.edge_index.old_table):  # frees the old table even if no key is added
        store.reserve_edge_keys(min(pair_count, len(store.edge_index.table) // 32))
    while (pair := _add_pairs(store.arrays, store.edge_index, counts, hints, pair)) < pair_count:
        if requested_count := int(store.edge_index.status[0]["requested_keys"]):
            spare_count = min(len(store.edge_index.table) // 32, _MAX_RESERVED_KEYS)
            store.reserve_edge_keys(max(requested_count, spare_count))
        else:
            store.reserve_row_growth("won", "lost")


@jit_no_alloc
def _add_pairs(
    arrays: StoreArrays, index: EdgeIndex, counts: Counts, hints: Ints, first: int
) -> int:
    """Add the pairs from `first` on. Return the index of the first that needs more capacity."""
    won, lost, items, status = arrays.won, arrays.lost, arrays.items, index.status[0]
    is_cached = arrays.totals[0].edges < _MAX_CACHED_EDGES  # then every updated row is indexed
    for pair in range(first if is_cached else first - 4 * _STAGE_DISTANCE, len(counts.winners)):
        if not is_cached:
            _prefetch_pairs(arrays, index, counts, hints, pair, first)
            if pair < first:
                continue
        winner, loser = counts.winners[uint64(pair)], counts.losers[uint64(pair)]
        span, was_indexed = won.spans[winner], index.is_indexed[winner]
        offset = uint64(span.size) if is_cached else hints[pair & (_HINT_COUNT - 1)]
        is_indexed = was_indexed or is_cached or _needs_index(counts, pair, span.size)
        if not is_indexed:
            while offset < span.size and won.indices[span.start + offset] != loser:
                offset += uint64(1)
        elif not (was_indexed and offset < span.size and won.indices[span.start + offset] == loser):
            key_count = 1 if was_indexed else 1 + np.int64(span.size)
            if status.key_count + key_count > status.key_limit:
                status.requested_keys = key_count
                return pair
            if not was_indexed:
                edge_index.index_row(index, won, winner)
            offset = edge_index.probe_edge(index, won, winner, loser, True)
        if offset == span.size:
            if not (reserve_entry(won, winner) and reserve_entry(lost, loser)):
                return pair
            add_entry(won, winner, loser)
            won.indices[get_link_index(won, span.start + offset)] = add_entry(lost, loser, winner)
            if is_indexed:
                edge_index.insert_edge(index, winner, loser, offset)
            elif offset >= MAX_SCANNED_SIZE:
                status.unindexed_entries += 1 + MAX_SCANNED_SIZE * (offset == MAX_SCANNED_SIZE)
            arrays.totals[0].edges += 1
            arrays.boards[items[winner].board].entries += 1
        edge = span.start + offset
        before, change = won.counts[edge], counts.pair_wins[uint64(pair)]
        scale = get_rounding_scale(arrays.boards, items[winner]) if min(before, change) < 0 else 0.0
        after = add_count(before, change, won.residuals, edge, scale)
        lost_edge = lost.spans[loser].start + won.indices[get_link_index(won, edge)]
        won.counts[edge] = lost.counts[lost_edge] = after
        update_edge_totals(items, winner, loser, before, after)
        if not 0 <= before < after:
            flag_decrease(arrays.boards[items[winner].board], before, after)
    return len(counts.winners)


@jit_inline
def _needs_index(counts: Counts, pair: int, row_size: Any) -> Any:
    """Return whether the winner's row, of `row_size` entries, is too long to scan for `pair`."""
    if row_size <= MAX_SCANNED_SIZE:
        return False
    winners, last = counts.winners, len(counts.winners) - 1
    # In sorted input the row stays in the cache.
    is_in_run = pair >= 2 and winners[pair - 2] == winners[pair - 1] == winners[pair]
    is_in_run |= pair < last and winners[min(pair + 2, last)] == winners[pair + 1] == winners[pair]
    return row_size > MAX_CACHED_SCANNED_SIZE or not is_in_run


@jit_inline
def _scan_row(won: SparseRows, winner: Any, loser: Any) -> Any:
    """Return the offset of `loser` in the row of `winner`, or the row's size if it is absent."""
    span = won.spans[winner]
    start, match_count = span.start, uint32(0)
    for entry in range(uint64(span.size)):  # no early exit, so that it is vectorized
        match_count = uint32(match_count + uint32(won.indices[start + entry] == loser))
    if not match_count:
        return uint64(span.size)
    offset = uint64(0)
    while won.indices[start + offset] != loser:
        offset += uint64(1)
    return offset


@jit_inline
def _prefetch_pairs(
    arrays: StoreArrays, index: EdgeIndex, counts: Counts, hints: Ints, current: int, first: int
) -> None:
    """Prefetch for four pairs after `current`. Each stage's addresses depend on the last stage.

    The third stage writes the edge's probable offset to `hints`. In a row that is scanned, the edge
    is not at a lower offset.
    """
    won, lost, end = arrays.won, arrays.lost, len(counts.winners)
    pair = current + 4 * _STAGE_DISTANCE
    if pair < end:
        winner, loser = counts.winners[uint64(pair)], counts.losers[uint64(pair)]
        prefetch_element(index.is_indexed, winner)
        for rows, item in ((won, winner), (lost, loser)):
            prefetch_element(rows.spans, item)
            prefetch_element(arrays.items, item)
    pair = current + 3 * _STAGE_DISTANCE
    if first <= pair < end:
        winner, loser = counts.winners[uint64(pair)], counts.losers[uint64(pair)]
        span = won.spans[winner]
        if index.is_indexed[winner]:
            edge_index.prefetch_bucket(index, winner, loser)
        else:
            size = uint64(min(span.size, MAX_SCANNED_SIZE))
            for line in range(4):
                line_offset = min(uint64(line * _INDICES_PER_CACHE_LINE), size)
                prefetch_element(won.indices, span.start + line_offset)
            prefetch_element(won.indices, span.start + size)
    pair = current + 2 * _STAGE_DISTANCE
    if first <= pair < end:
        winner, loser = counts.winners[uint64(pair)], counts.losers[uint64(pair)]
        span, offset = won.spans[winner], uint64(0)
        if index.is_indexed[winner]:
            offset = edge_index.probe_edge(index, won, winner, loser, False)
        elif span.size <= MAX_CACHED_SCANNED_SIZE:
            offset = _scan_row(won, winner, loser)
        hints[pair & (_HINT_COUNT - 1)], edge = offset, span.start + offset
        prefetch_element(won.indices, edge)
        prefetch_element(won.indices, get_link_index(won, edge))
        prefetch_element(won.counts, edge)
        if offset == span.size:
            lost_end = lost.spans[loser].start + lost.spans[loser].size
            prefetch_element(lost.indices, lost_end)
            prefetch_element(lost.counts, lost_end)
    pair = current + _STAGE_DISTANCE
    if first <= pair < end:
        span, offset = won.spans[counts.winners[uint64(pair)]], hints[pair & (_HINT_COUNT - 1)]
        if offset < span.size:
            link = won.indices[get_link_index(won, span.start + offset)]
            prefetch_element(lost.counts, lost.spans[counts.losers[uint64(pair)]].start + link)


@jit_inline
def update_edge_totals(
    items: RecordArray, winner: Any, loser: Any, before: float, after: float
) -> None:
    items[loser].loss_total += max(after, 0.0) - max(before, 0.0)
    items[loser].max_count = max(items[loser].max_count, after)
    items[winner].max_count = max(items[winner].max_count, after)
    if before <= 0 < after:
        merge_components(items, winner, loser)
