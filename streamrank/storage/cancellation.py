"""Cancels a negative count against counts of the same choice in other records.

A cell is the count of one winner in one choice set. Rankings that share a suffix, and the set with
the same members, each have their own copy of a cell. The estimate depends on the sum of the copies,
clamped at zero, so copies with opposite signs must be merged. For example, checkpoint format 1
stores a ranking as sets, and its retraction is stored as a ranking.
"""

from typing import Any

import numpy as np
from numpy import uint64

from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.storage import hashing
from streamrank.storage.hashing import Words, create_hash_table, reserve_keys
from streamrank.storage.set_updates import get_member_range, hash_member
from streamrank.storage.store import StoreArrays
from streamrank.storage.summation import LARGE_COUNT, add_count

_WINNER_MULTIPLIER = uint64(0x9E3779B97F4A7C15)  # distinguishes the winner's term in a cell's key


def merge_negative_cells(arrays: StoreArrays, board_index: int) -> None:
    """Merge all copies of each cell that has a negative copy. The board must then be recounted."""
    negative_count = np.count_nonzero(arrays.members["wins"] < 0)
    table = reserve_keys(create_hash_table(), int(negative_count))
    _merge_copies(arrays, board_index, table, True)
    _merge_copies(arrays, board_index, table, False)
    targets = table[table[:, 0] != 0, 1] & hashing.INDEX_MASK
    arrays.boards["has_negative_wins"][board_index] = (arrays.members["wins"][targets] < 0).any()


@jit_no_alloc
def _merge_copies(arrays: StoreArrays, board_index: int, table: Words, is_negative: bool) -> None:
    """Move each negative, or each positive, count to the copy of its cell that `table` refers to.

    A negative count whose cell is not in `table` is inserted.
    """
    board = arrays.boards[board_index]
    for is_ranked in (False, True):
        index = board.last_ranking if is_ranked else board.last_set
        while index >= 0:
            record = arrays.sets[index]
            key = tag = uint64(0)  # the fingerprint of the members from `suffix_start` on
            suffix_start = record.start + record.size
            for distance in get_member_range(record):
                i = record.start + (record.start + record.size - uint64(1) - distance)
                member = arrays.members[i]
                while suffix_start > record.start + uint64(member.offset if is_ranked else 0):
                    suffix_start -= uint64(1)
                    other = arrays.members[suffix_start]
                    other_key, other_tag = hash_member(other.item, other.slot, 0)
                    key, tag = key + other_key, tag + other_tag
                if member.wins == 0 or (member.wins < 0) != is_negative:
                    continue
                own_key, own_tag = hash_member(member.item, member.slot, 0)
                multiplier = _WINNER_MULTIPLIER + uint64(is_ranked)  # a set's suffix includes it
                cell_key, cell_tag = key + multiplier * own_key, tag + multiplier * own_tag
                target = hashing.find_key(table, cell_key, cell_tag)
                if target < 0 and is_negative:
                    hashing.insert_key(table, cell_key, cell_tag, i)
                elif target >= 0 and uint64(target) != i:
                    _move_wins(arrays, i, target)
            index = record.previous_set


@jit_inline
def _move_wins(arrays: StoreArrays, source_index: Any, target_index: Any) -> None:
    source, target = arrays.members[source_index], arrays.members[target_index]
    residuals, max_count = arrays.member_residuals, arrays.items[source.item].max_count
    residual = residuals[source_index] if abs(source.wins) >= LARGE_COUNT else 0.0
    for change in (residual, source.wins):  # in this order, so that a cancellation comes last
        if change:
            target.wins = add_count(target.wins, change, residuals, target_index, max_count)
    source.wins = 0.0
