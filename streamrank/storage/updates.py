"""In-place updates of the store: adding counts, and recounting after decay or retraction."""

from typing import Any

import numpy as np

from streamrank.common.array_types import Ints, RecordArray
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.storage import summation
from streamrank.storage.cancellation import merge_negative_cells
from streamrank.storage.counts import Counts
from streamrank.storage.pair_updates import add_pairs, update_edge_totals
from streamrank.storage.rows import SparseRows, get_entry_range
from streamrank.storage.set_updates import add_sets, recount_sets
from streamrank.storage.store import CountStore, StoreArrays
from streamrank.storage.summation import LARGE_COMPARISONS
from streamrank.storage.update_helpers import (
    find_root,
    scale_count,
)


def add_counts(store: CountStore, counts: Counts) -> None:
    """Add signed `counts`. Their items must already be registered in `store`."""
    if len(counts.winners):
        add_pairs(store, counts)
    _add_sets(store, counts)


def _add_sets(store: CountStore, counts: Counts) -> None:
    if set_count := len(counts.starts) - 1:
        store.reserve_sets(set_count, len(counts.members))
        if counts.opponent_offsets.any():
            store.reserve_ranking_flows()
        store.advance_compactions(len(counts.members), "memberships")
        index = 0  # of the first set that did not fit in the arena
        while (index := add_sets(store.arrays, counts, store.scratch, index)) < set_count:
            store.reserve_row_growth("memberships")


def load_sets(store: CountStore, counts: Counts) -> None:
    """Add the sets of `counts`, which are all new, reserving each row's capacity first."""
    offsets = counts.opponent_offsets
    set_members = counts.members[offsets == 0] if offsets.any() else counts.members
    if len(set_members):
        sizes = np.bincount(set_members, minlength=store.get_count("items"))
        store.repack_arena("memberships", sizes)
    _add_sets(store, counts)


def recount_board(arrays: StoreArrays, index: int, nodes: Ints, factor: float) -> None:
    """Scale the counts of board `index` by `factor`, and zero those up to NEGLIGIBLE_COUNT.

    The totals and connected components of the board's items, `nodes`, are then recomputed.
    """
    if arrays.boards[index]["has_negative_wins"] and arrays.boards[index]["last_ranking"] >= 0:
        merge_negative_cells(arrays, index)
    _scale_board(arrays, index, nodes, factor)


@jit_no_alloc
def _scale_board(arrays: StoreArrays, index: int, nodes: Ints, factor: float) -> None:
    board, items = arrays.boards[index], arrays.items
    for item in nodes:
        items[item].comparisons = summation.scale_compensated(
            items[item].comparisons, factor, arrays.comparison_residuals, item, LARGE_COMPARISONS
        )
        items[item].loss_total = items[item].max_count = 0.0
        items[item].parent = item
    board.zero_entries = board.slots = 0
    for item in nodes:
        _scale_row(arrays.lost, item, factor)
        _scale_row(arrays.won, item, factor)
        for i in get_entry_range(arrays.won, item):
            update_edge_totals(items, item, arrays.won.indices[i], 0.0, arrays.won.counts[i])
            board.zero_entries += arrays.won.counts[i] == 0
    recount_sets(arrays, board, factor)
    board.stale, board.residual_mode = False, 0


@jit_inline
def _scale_row(rows: SparseRows, item: Any, factor: float) -> None:
    for i in get_entry_range(rows, item):
        rows.counts[i] = scale_count(rows.counts[i], factor, rows.residuals, i)


@jit_no_alloc
def label_components(items: RecordArray, nodes: Ints, scratch: Ints, labels: Ints) -> int:
    """Write component numbers to `labels` in order of appearance, and return their count."""
    for node in range(len(nodes)):
        labels[node] = np.int32(find_root(items, nodes[node]))
        scratch[labels[node]] = -1
    component_count = 0
    for node in range(len(nodes)):
        if scratch[labels[node]] < 0:
            scratch[labels[node]] = component_count
            component_count += 1
        labels[node] = scratch[labels[node]]
    return component_count
