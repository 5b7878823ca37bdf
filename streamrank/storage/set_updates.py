"""In-place updates of the store's sets and rankings."""

from typing import Any

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Ints
from streamrank.common.jit import jit_inline, jit_internal, jit_no_alloc, prefetch_element
from streamrank.storage import hashing
from streamrank.storage.counts import Counts, is_ranking
from streamrank.storage.hashing import Words, mix_word, remix_word
from streamrank.storage.rows import add_entry, reserve_entry
from streamrank.storage.store import SLOT_BITS, StoreArrays
from streamrank.storage.summation import add_count
from streamrank.storage.update_helpers import (
    flag_decrease,
    get_rounding_scale,
    merge_components,
    scale_count,
)

_PREFETCH_ROWS = 32
_MAX_SEARCHED_WINNERS = 4  # further winners of a row are found through an index of its members


@jit_inline
def get_member_range(record: Any) -> range:
    """Return the indices in `StoreArrays.members` of the members of a SET `record`."""
    return range(record.start, record.start + record.size)


@jit_inline
def hash_member(item: Any, slot: Any, opponent_offset: Any) -> tuple[Any, Any]:
    """Return a member's terms in its row's fingerprint, which is a sum and so ignores order."""
    word = (uint64(item) + uint64(1)) << uint64(8) | uint64(slot)
    if opponent_offset:
        word += mix_word(uint64(opponent_offset))
    return mix_word(word), remix_word(word)


def add_sets(arrays: StoreArrays, counts: Counts, scratch: Ints, first: int) -> int:
    """Add the rows from `first` on. Return the index of the first one that did not fit."""
    return _add_rows(arrays, counts, scratch, first, np.empty((_PREFETCH_ROWS, 3), uint64))


@jit_no_alloc
def _add_rows(arrays: StoreArrays, counts: Counts, scratch: Ints, first: int, keys: Words) -> int:
    prefetched_end = first
    for row in range(first, len(counts.starts) - 1):
        start, end = counts.starts[row], counts.starts[row + 1]
        if row >= prefetched_end:
            prefetched_end = min(row + _PREFETCH_ROWS, len(counts.starts) - 1)
            _prefetch_records(arrays, counts, row, prefetched_end, keys)
        is_ranked, key, tag = (
            is_ranking(counts, start),
            keys[row % _PREFETCH_ROWS, 0],
            keys[row % _PREFETCH_ROWS, 1],
        )
        board = arrays.boards[arrays.items[counts.members[start]].board]
        index = hashing.find_key(arrays.set_table, key, tag)
        had_counts = index >= 0 and _has_counts(arrays, arrays.sets[index])
        if index < 0:
            for i in range(end, min(2 * end - start, len(counts.members))):  # prefetch the next set
                span = arrays.memberships.spans[counts.members[i]]
                prefetch_element(arrays.memberships.counts, span.start + span.size)
                prefetch_element(arrays.memberships.indices, span.start + span.size)
            for i in range(start, start if is_ranked else end):
                if not reserve_entry(arrays.memberships, counts.members[i]):
                    return row
            index = _create_record(arrays, board, counts, start, end)
            hashing.insert_key(arrays.set_table, key, tag, index)
        record = arrays.sets[index]
        _add_wins(arrays, board, record, counts, start, scratch)
        _update_totals(arrays, board, record, is_ranked)
        board.set_members += (end - start) * (int(_has_counts(arrays, record)) - int(had_counts))
        board.peak_set_members = max(board.peak_set_members, board.set_members)
        # The new wins may cancel a negative count in another record; see storage.cancellation.
        board.stale |= board.has_negative_wins and board.last_ranking >= 0
    return len(counts.starts) - 1


@jit_inline
def _prefetch_records(
    arrays: StoreArrays, counts: Counts, first: int, end: int, keys: Words
) -> None:
    """Write the rows' fingerprints to `keys`, and prefetch the records of those that exist.

    Each pass needs the loads of the previous one. Within a pass, the cache misses overlap.
    """
    table, memberships = arrays.set_table, arrays.memberships
    for row in range(first, end):
        start, key, tag = counts.starts[row], uint64(0), uint64(0)
        is_ranked = is_ranking(counts, start)
        for i in range(start, counts.starts[row + 1]):
            offset = counts.opponent_offsets[i] if is_ranked else 0
            member_key, member_tag = hash_member(counts.members[i], counts.slots[i], offset)
            key, tag = key + member_key, tag + member_tag
        keys[row % _PREFETCH_ROWS, 0], keys[row % _PREFETCH_ROWS, 1] = key, tag
        prefetch_element(table, hashing.get_bucket_index(table, key | uint64(1)))
        prefetch_element(arrays.items, counts.members[start])
    found_count = 0  # the third column of `keys` lists the sets, and then their last members
    for row in range(first, end):
        index = hashing.find_key(
            table, keys[row % _PREFETCH_ROWS, 0], keys[row % _PREFETCH_ROWS, 1]
        )
        if index >= 0:
            prefetch_element(arrays.sets, index)
            keys[found_count, 2], found_count = index, found_count + 1
    for found in range(found_count):
        record = arrays.sets[keys[found, 2]]
        for i in range(record.start, record.start + record.size, 3):  # 3 members per cache line
            prefetch_element(arrays.members, i)
        keys[found, 2] = record.start + record.size - uint64(1)
        prefetch_element(arrays.members, keys[found, 2])
    for found in range(found_count):  # the last member is usually the no-choice item, and wins
        member = arrays.members[keys[found, 2]]
        prefetch_element(memberships.counts, memberships.spans[member.item].start + member.offset)


@jit_inline
def _has_counts(arrays: StoreArrays, record: Any) -> bool:
    """Return whether any member of `record` has a non-zero signed count."""
    has_counts: bool = record.win_total > 0
    if not has_counts:
        for i in get_member_range(record):
            has_counts |= arrays.members[i].wins != 0
    return has_counts


@jit_inline
def _create_record(arrays: StoreArrays, board: Any, counts: Counts, start: int, end: int) -> int:
    totals, is_ranked = arrays.totals[0], is_ranking(counts, start)
    index: int = totals.sets
    record = arrays.sets[index]
    record.start, record.size = totals.members, end - start
    if is_ranked:
        record.previous_set, board.last_ranking = board.last_ranking, index
        board.residual_mode = 0  # the incremental solver does not support rankings
    else:
        record.previous_set, board.last_set = board.last_set, index
    for i in range(start, end):
        member = arrays.members[totals.members]
        member.item, member.slot = counts.members[i], counts.slots[i]
        if is_ranked:
            member.offset = counts.opponent_offsets[i]
        else:
            membership_key = uint64(index) << uint64(SLOT_BITS) | uint64(member.slot)
            member.offset = add_entry(arrays.memberships, member.item, membership_key)
        if board.residual_mode:
            multiplier = arrays.multipliers[board.multipliers, member.slot]
            record.total_weight += arrays.weights[member.item] * multiplier
        totals.members += 1
    totals.sets += 1
    board.entries += end - start
    return index


@jit_inline
def _add_wins(
    arrays: StoreArrays, board: Any, record: Any, counts: Counts, start: int, offsets: Ints
) -> None:
    """Add the wins of the row at `start` to `record`, whose members may be in another order."""
    winner_count = 0
    for i in range(start, start + record.size):
        if not counts.set_wins[i]:
            continue
        item, member_index = counts.members[i], record.start
        if winner_count == _MAX_SEARCHED_WINNERS:
            for index in get_member_range(record):
                offsets[arrays.members[index].item] = index - record.start
        if winner_count >= _MAX_SEARCHED_WINNERS:
            member_index += uint64(offsets[item])
        while arrays.members[member_index].item != item:
            member_index += uint64(1)
        winner_count += 1
        member = arrays.members[member_index]
        scale = get_rounding_scale(arrays.boards, arrays.items[item])
        before, change = member.wins, counts.set_wins[i]
        member.wins = add_count(before, change, arrays.member_residuals, member_index, scale)
        if not 0 <= before < member.wins:
            flag_decrease(board, before, member.wins)
            board.has_negative_wins |= member.wins < 0
        if not is_ranking(counts, start):
            _update_membership(arrays, board, member, True)


@jit_inline
def _update_membership(arrays: StoreArrays, board: Any, member: Any, has_wins: bool) -> None:
    """Copy the member's effective wins to its entry in `arrays.memberships`."""
    rows = arrays.memberships
    wins = max(member.wins, 0.0) + board.set_prior if has_wins else 0.0
    rows.counts[rows.spans[member.item].start + member.offset] = wins


@jit_inline
def _update_totals(arrays: StoreArrays, board: Any, record: Any, is_ranked: bool) -> None:
    """Update the win total of `record`, and the maxima, components and slots of its members."""
    if is_ranked:
        _update_ranking_totals(arrays, board, record)
        return
    items, members = arrays.items, arrays.members
    win_total = max_count = 0.0
    for i in get_member_range(record):
        win_total += max(members[i].wins, 0.0)
        max_count = max(max_count, members[i].wins)
    first_item, set_prior = members[record.start].item, board.set_prior
    had_wins, has_wins = record.win_total > 0, win_total > 0
    record.win_total = win_total + set_prior * record.size if has_wins else 0.0
    for i in get_member_range(record):
        item = members[i].item
        items[item].max_count = max(items[item].max_count, max_count)
        if has_wins and not had_wins:
            merge_components(items, first_item, item)
            board.slots = max(board.slots, members[i].slot + 1)
        if set_prior and has_wins != had_wins:
            _update_membership(arrays, board, members[i], has_wins)


@jit_internal
def _update_ranking_totals(arrays: StoreArrays, board: Any, record: Any) -> None:
    items, last_item = arrays.items, arrays.members[record.start + record.size - uint64(1)].item
    record.win_total, max_wins, max_higher_wins = 0.0, 0.0, 0.0
    for i in get_member_range(record):
        member = arrays.members[i]
        max_count = max(member.wins, max_higher_wins)
        if max_count > 0:
            items[member.item].max_count = max(items[member.item].max_count, max_count)
            merge_components(items, last_item, member.item)  # the last is in every choice
            board.slots = max(board.slots, member.slot + 1)
        record.win_total += max(member.wins, 0.0)
        max_wins = max(max_wins, member.wins)
        if record.start + member.offset == i + uint64(1):  # the last member of its rank
            max_higher_wins = max_wins


@jit_internal
def recount_sets(arrays: StoreArrays, board: Any, factor: float) -> None:
    """Scale the wins in the sets and rankings of `board`, and recompute their totals."""
    board.set_members = 0
    for is_ranked in (False, True):
        index = board.last_ranking if is_ranked else board.last_set
        while index >= 0:
            record = arrays.sets[index]
            for i in get_member_range(record):
                member = arrays.members[i]
                member.wins = scale_count(member.wins, factor, arrays.member_residuals, i)
                if not is_ranked:
                    _update_membership(arrays, board, member, not board.set_prior)
            record.win_total = 0.0
            _update_totals(arrays, board, record, is_ranked)
            if _has_counts(arrays, record):
                board.set_members += record.size
            else:
                board.zero_entries += record.size
            index = record.previous_set
