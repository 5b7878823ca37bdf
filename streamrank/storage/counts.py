"""Win counts as a value object: the input of `add_counts` and the output of `copy_counts`."""

from typing import Any, NamedTuple

import numpy as np

from streamrank.common.array_types import Bytes, Flags, Floats, Ints
from streamrank.common.jit import jit_inline, jit_kernel
from streamrank.storage.rows import SparseRows, get_entry_range, prefetch_row
from streamrank.storage.store import CountStore, StoreArrays
from streamrank.storage.summation import LARGE_COMPARISONS, LARGE_COUNT


class Counts(NamedTuple):
    """The win counts of pairs, and of each member of every other choice set.

    A row of `members` is a set or a ranking. A ranking represents many nested sets: its members are
    in rank order, and each won its `set_wins` choices among itself and all lower-ranked members.
    """

    winners: Ints
    losers: Ints
    pair_wins: Floats
    starts: Ints  # set s has members[starts[s] : starts[s + 1]]
    members: Ints
    slots: Bytes  # each member's display slot; 0 without position bias
    set_wins: Floats
    # In a ranking, the offset within the row of the first lower-ranked member, or the row's size if
    # there is none. In a set, 0. The array may be empty if there are no rankings.
    opponent_offsets: Ints = np.zeros(0, np.uint32)


@jit_inline
def is_ranking(counts: Counts, start: Any) -> Any:
    """Return whether the row that begins at member index `start` is a ranking."""
    return start < len(counts.opponent_offsets) and counts.opponent_offsets[start] != 0


def find_ranking_rows(counts: Counts) -> Flags:
    """Return whether each row is a ranking."""
    if not len(counts.opponent_offsets):
        return np.zeros(len(counts.starts) - 1, np.bool_)
    return np.asarray(counts.opponent_offsets[counts.starts[:-1]] != 0)


@jit_kernel
def allocate_counts(pair_count: int, set_count: int, member_count: int) -> Counts:
    """Allocate uninitialized counts of the given sizes; `starts` and `opponent_offsets` are 0."""
    return Counts(
        np.empty(pair_count, np.uint32),
        np.empty(pair_count, np.uint32),
        np.empty(pair_count),
        np.zeros(set_count + 1, np.int64),
        np.empty(member_count, np.uint32),
        np.empty(member_count, np.uint8),
        np.empty(member_count),
        np.zeros(member_count, np.uint32),
    )


@jit_kernel
def slice_counts(counts: Counts, pairs: int, sets: int) -> Counts:
    """Return a view of the first `pairs` pairs and the first `sets` sets."""
    members = counts.starts[sets]
    return Counts(
        counts.winners[:pairs],
        counts.losers[:pairs],
        counts.pair_wins[:pairs],
        counts.starts[: sets + 1],
        counts.members[:members],
        counts.slots[:members],
        counts.set_wins[:members],
        counts.opponent_offsets[:members],
    )


def copy_counts(store: CountStore, boards: Ints, items: Ints, signed: bool) -> Counts:
    """Copy the counts of `boards` in stored units, numbering each item by its index in `items`.

    With `signed`, counts are as stored, so unmatched retractions are negative. Otherwise they are
    the estimator's input: clamped at zero, with the set prior added.
    """
    return _copy_cells(store.arrays, boards, items, store.scratch, signed, np.zeros((2, 0)))[0]


def copy_compensated_counts(
    store: CountStore, boards: Ints, items: Ints
) -> tuple[Counts, Ints, Floats]:
    """Return the signed counts, the cells that have a residual, and those residuals.

    The cells are the pairs' wins, then the set members' wins. See storage.summation.
    """
    entry_counts = store.boards["entries"][boards] - store.boards["general_members"][boards]
    by_kind = np.zeros((2, entry_counts.sum()))  # its pages stay unmapped without large counts
    counts, has_residuals = _copy_cells(store.arrays, boards, items, store.scratch, True, by_kind)
    kinds, indices = np.nonzero(by_kind if has_residuals else by_kind[:, :0])
    return counts, indices + kinds * len(counts.winners), by_kind[kinds, indices]


def copy_comparison_residuals(store: CountStore, items: Ints) -> Floats:
    """Return the residual of the `comparisons` of each of `items`."""
    residuals = np.zeros(len(items))
    large = np.flatnonzero(abs(store.arrays.items["comparisons"][items]) >= LARGE_COMPARISONS)
    residuals[large] = store.arrays.comparison_residuals[items[large]]
    return residuals


def copy_signed_counts(
    store: CountStore, boards: Ints, items: Ints
) -> tuple[Counts, Floats, Floats]:
    """Return the signed counts, all cell values, and their residuals (see storage.summation).

    The cells are the pairs' wins, then the set members' wins, then the items' `comparisons`.
    """
    counts, cells, cell_residuals = copy_compensated_counts(store, boards, items)
    comparisons = store.arrays.items["comparisons"][items]
    values = np.concatenate([counts.pair_wins, counts.set_wins, comparisons])
    pair_count, win_count = len(counts.winners), len(values) - len(items)
    residuals = np.zeros(len(values))
    residuals[cells] = cell_residuals
    residuals[win_count:] = copy_comparison_residuals(store, items)
    counts = counts._replace(pair_wins=values[:pair_count], set_wins=values[pair_count:win_count])
    return counts, values, residuals


def select_counts(counts: Counts, cells: Ints, wins: Floats) -> Counts:
    """Return the pairs and sets that contain `cells`, with `wins` there and 0 in other cells.

    `cells` are ascending indices that number the pairs first and the set members after them.
    """
    cells, wins = cells[wins != 0], wins[wins != 0]
    is_pair = cells < len(counts.winners)
    pairs, member_cells = cells[is_pair], cells[~is_pair] - len(counts.winners)
    sets = np.unique(counts.starts.searchsorted(member_cells, side="right") - 1)
    selected, members = select_rows(counts, sets)
    set_wins = np.zeros(len(members))
    set_wins[members.searchsorted(member_cells)] = wins[~is_pair]
    winners, losers = counts.winners[pairs], counts.losers[pairs]
    return selected._replace(
        winners=winners, losers=losers, pair_wins=wins[is_pair], set_wins=set_wins
    )


def select_rows(counts: Counts, rows: Ints) -> tuple[Counts, Ints]:
    """Return `counts` with all its pairs but only `rows`, and the indices of their members."""
    sizes = counts.starts[rows + 1] - counts.starts[rows]
    starts = np.append(0, np.cumsum(sizes))
    indices = np.repeat(counts.starts[rows] - starts[:-1], sizes) + np.arange(starts[-1])
    offsets = counts.opponent_offsets
    selected = counts._replace(
        starts=starts,
        members=counts.members[indices],
        slots=counts.slots[indices],
        set_wins=counts.set_wins[indices],
        opponent_offsets=offsets[indices] if len(offsets) else offsets,
    )
    return selected, indices


def split_rows(counts: Counts, is_selected: Flags) -> tuple[Counts, Counts]:
    """Return `counts` without the rows in `is_selected`, and with only those. Both have pairs."""
    selected, _ = select_rows(counts, np.flatnonzero(is_selected))
    if not is_selected.any():
        return counts, selected
    return select_rows(counts, np.flatnonzero(~is_selected))[0], selected


@jit_kernel
def _copy_cells(
    arrays: StoreArrays, boards: Ints, items: Ints, local: Ints, signed: bool, residuals: Floats
) -> tuple[Counts, bool]:
    """Copy the counts, using `local` as scratch space that maps store indices to output indices.

    A non-empty `residuals` is filled too: row 0 for the pairs and row 1 for the set members. The
    returned flag is whether any residual was written.
    """
    won, memberships = arrays.won, arrays.memberships
    pairs = members = 0
    for position in range(len(items)):
        local[items[position]] = position
        pairs += won.spans[items[position]].size
    for board in boards:
        members += arrays.boards[board].entries - arrays.boards[board].general_members
    members -= pairs
    counts = allocate_counts(pairs, members // 2, members)

    pairs, has_residuals = _copy_pairs(won, items, local, signed, counts, residuals[0])
    sets = members = 0
    for list_index in range(2 * len(boards)):
        board, is_ranking_list = arrays.boards[boards[list_index // 2]], list_index % 2
        index = board.last_ranking if is_ranking_list else board.last_set
        while index >= 0:
            choice_set = arrays.sets[index]
            has_wins = False
            for entry in range(choice_set.start, choice_set.start + choice_set.size):
                member = arrays.members[entry]
                wins = member.wins
                if is_ranking_list:
                    counts.opponent_offsets[members] = member.offset
                    wins = wins if signed else max(wins, 0.0)
                elif not signed:
                    wins = memberships.counts[memberships.spans[member.item].start + member.offset]
                counts.members[members], counts.slots[members] = local[member.item], member.slot
                counts.set_wins[members] = wins
                if residuals.size and abs(wins) >= LARGE_COUNT:
                    residuals[1, members], has_residuals = arrays.member_residuals[entry], True
                has_wins |= wins != 0
                members += 1
            if has_wins:
                sets += 1
                counts.starts[sets] = members
            elif is_ranking_list:  # the next row reuses these indices, and may be a set
                for unused in range(counts.starts[sets], members):
                    counts.opponent_offsets[unused] = 0
            members, index = counts.starts[sets], choice_set.previous_set
    return slice_counts(counts, pairs, sets), has_residuals


@jit_inline
def _copy_pairs(
    won: SparseRows, items: Ints, local: Ints, signed: bool, counts: Counts, residuals: Floats
) -> tuple[int, bool]:
    """Copy the pairs for `_copy_cells`. Return their count, and whether any has a residual."""
    pair, has_residuals, is_renumbered = np.uint64(0), False, False
    for position in range(len(items)):
        is_renumbered |= items[position] != position
    for winner in range(len(items)):
        prefetch_row(
            won, items[min(winner + 8, len(items) - 1)], items[min(winner + 4, len(items) - 1)]
        )
        for entry in get_entry_range(won, items[winner]):
            count, loser = won.counts[entry], won.indices[entry]
            if count > 0 or (signed and count < 0):
                counts.winners[pair], counts.pair_wins[pair] = winner, count
                counts.losers[pair] = np.uint32(local[loser]) if is_renumbered else loser
                if abs(count) >= LARGE_COUNT and len(residuals):
                    residuals[pair], has_residuals = won.residuals[entry], True
                pair += np.uint64(1)
    return int(np.int64(pair)), has_residuals
