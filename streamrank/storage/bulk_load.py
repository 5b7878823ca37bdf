"""Builds the pair rows of an empty store from sorted counts, with no lookup and no hash index."""

from functools import partial

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Floats, Ints, RecordArray, create_record_dtype
from streamrank.common.jit import jit_no_alloc, prefetch_element
from streamrank.common.parallel import run_in_parallel
from streamrank.storage.counts import Counts
from streamrank.storage.edge_index import MAX_SCANNED_SIZE
from streamrank.storage.pair_updates import add_pairs
from streamrank.storage.rows import NEXT, SparseRows, get_entry_range, get_link_index
from streamrank.storage.store import CountStore
from streamrank.storage.summation import LARGE_COUNT
from streamrank.storage.update_helpers import flag_decrease, merge_components

_PREFETCH_DISTANCE = 32  # pairs
_PARENT = create_record_dtype(parent="u4")  # the field of ITEM, in an array that fits the cache


def load_pairs(store: CountStore, counts: Counts) -> None:
    """Add the pairs of `counts` to a `store` that has their items and no counts.

    This is fastest if the pairs are distinct and sorted by winner, as `copy_counts` returns them.
    """
    if not (pair_count := len(counts.winners)):
        return
    item_count, pairs = store.get_count("items"), (counts.winners, counts.losers, counts.pair_wins)
    win_sizes, loss_records = np.zeros(item_count, np.uint32), np.zeros((item_count, 2), np.uint32)
    is_canonical = _count_row_sizes(counts.winners, counts.losers, win_sizes, loss_records)
    store.repack_arena("won", win_sizes)
    store.repack_arena("lost", loss_records[:, 0])
    if not is_canonical:
        return add_pairs(store, counts)
    arrays, parents = store.arrays, np.arange(item_count, dtype=np.uint32).view(_PARENT)
    arrays.won.spans["size"][:item_count] = win_sizes
    steps = [
        partial(_fill_lost_rows, arrays.won, arrays.lost, *pairs),
        partial(_fill_won_rows, arrays.won, arrays.items, arrays.boards, parents, *pairs[1:]),
    ]
    run_in_parallel(steps, pair_count)
    _sum_losses(arrays.lost, arrays.items, parents)
    item_boards, board_count = arrays.items["board"][:item_count], len(store.boards)
    store.boards["entries"] += np.bincount(item_boards, win_sizes, board_count).astype(np.int64)
    store.totals["edges"] = pair_count
    store.edge_index.status["unindexed_entries"] = win_sizes[win_sizes > MAX_SCANNED_SIZE].sum()


@jit_no_alloc
def _count_row_sizes(winners: Ints, losers: Ints, win_sizes: Ints, loss_records: Ints) -> bool:
    """Count each row's entries. Return whether the pairs are distinct and sorted by winner.

    A row of `loss_records` is the loser's entry count, and its last winner plus 1.
    """
    is_canonical, previous_winner = True, winners[0]
    for pair in range(len(winners)):
        prefetch_element(loss_records, losers[min(pair + 2 * _PREFETCH_DISTANCE, len(losers) - 1)])
        winner, loser = winners[pair], losers[pair]
        is_canonical &= (winner >= previous_winner) & (loss_records[loser, 1] != winner + 1)
        win_sizes[winner] += 1
        loss_records[loser, 0] += 1
        loss_records[loser, 1], previous_winner = winner + 1, winner
    return is_canonical


@jit_no_alloc
def _fill_won_rows(
    won: SparseRows,
    items: RecordArray,
    boards: RecordArray,
    parents: RecordArray,
    losers: Ints,
    wins: Floats,
) -> None:
    """Write the entries of `won` except their links, and merge the components in `parents`."""
    pair, last = uint64(0), uint64(len(losers) - 1)
    for winner in range(np.uint32(len(parents))):
        max_count = 0.0
        for edge in get_entry_range(won, winner):
            prefetch_element(parents, losers[min(pair + uint64(_PREFETCH_DISTANCE), last)])
            won.indices[edge], won.counts[edge] = loser, count = losers[pair], wins[pair]
            if abs(count) >= LARGE_COUNT:
                won.residuals[edge] = 0.0
            if count > 0:
                merge_components(parents, winner, loser)
            else:
                flag_decrease(boards[items[winner].board], 0.0, count)
            pair, max_count = pair + uint64(1), max(max_count, count)
        items[winner].max_count = max_count


@jit_no_alloc
def _fill_lost_rows(
    won: SparseRows, lost: SparseRows, winners: Ints, losers: Ints, wins: Floats
) -> None:
    """Write the entries of `lost`, and the links of `won` to them."""
    # Most counts of a sparse graph are 1, and a sequential write is much faster than a random one.
    for entry in range(uint64(lost.usage[NEXT])):
        lost.counts[entry] = 1.0
    previous_winner, edge, last = winners[0], won.spans[winners[0]].start, len(losers) - 1
    for pair in range(len(winners)):
        prefetch_element(lost.spans, losers[uint64(min(pair + 2 * _PREFETCH_DISTANCE, last))])
        near_pair = uint64(min(pair + _PREFETCH_DISTANCE, last))
        span = lost.spans[losers[near_pair]]
        prefetch_element(lost.indices, span.start + span.size)
        prefetch_element(lost.counts, (span.start + span.size) * uint64(wins[near_pair] != 1))
        winner, span = winners[pair], lost.spans[losers[pair]]
        if winner != previous_winner:
            previous_winner, edge = winner, won.spans[winner].start
        offset = span.size
        lost.indices[span.start + offset] = winner
        if wins[pair] != 1:
            lost.counts[span.start + offset] = wins[pair]
        won.indices[get_link_index(won, edge)], span.size = offset, offset + 1
        edge += uint64(1)


@jit_no_alloc
def _sum_losses(lost: SparseRows, items: RecordArray, parents: RecordArray) -> None:
    """Complete the totals of `items` from `lost`, and copy their `parents`."""
    for item in range(len(parents)):
        loss_total, max_count = 0.0, items[item].max_count
        for edge in get_entry_range(lost, item):
            loss_total += max(lost.counts[edge], 0.0)
            max_count = max(max_count, lost.counts[edge])
        items[item].loss_total, items[item].max_count = loss_total, max_count
        items[item].parent = parents[item].parent
