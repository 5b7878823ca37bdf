"""In-place updates of the tables of general rows."""

from typing import Any

import numpy as np
from numpy import uint64

from streamrank.common.array_types import RecordArray
from streamrank.common.jit import jit_inline, jit_no_alloc, prefetch_element
from streamrank.storage.general_rows import (
    GeneralRows,
    append_row_structure,
    get_alternative_range,
    get_row_member_range,
    get_row_sizes,
    get_side_range,
)
from streamrank.storage.general_table import GeneralTable, TableIndex
from streamrank.storage.hashing import (
    Words,
    find_key,
    get_bucket_index,
    insert_key,
    mix_word,
    remix_word,
)
from streamrank.storage.store import CountStore
from streamrank.storage.summation import add_count
from streamrank.storage.update_helpers import (
    flag_decrease,
    get_rounding_scale,
    merge_components,
    scale_count,
)

_PREFETCH_DISTANCE = 16  # rows
_SALT_STEP = uint64(0x9E3779B97F4A7C15)


def add_general_rows(store: CountStore, table: GeneralTable, rows: GeneralRows) -> None:
    """Add the signed counts of `rows` to `table`. Their items must be registered in `store`.

    Rows with equal members, slots and feature values are merged, in any order of alternatives and
    of members. `rows` may have fewer feature columns than `table`; the others are 0.
    """
    if not len(rows.draws):
        return
    table.reserve_features(rows.features.shape[1])
    table.reserve_rows(get_row_sizes(rows), store.get_count("boards"))
    fingerprints = np.empty((len(rows.draws), 2), uint64)
    compute_row_fingerprints(rows, fingerprints)
    items, boards = store.arrays.items, store.arrays.boards
    _add_rows(items, boards, table.rows, table.index, table.is_likelihood, rows, fingerprints)


def recount_general_rows(store: CountStore, board: int, factor: float) -> None:
    """Scale the general rows of `board`, after `recount_board` has reset its items' totals."""
    items, boards = store.arrays.items, store.arrays.boards
    for table in (store.general, store.pair_draws):
        if table.count_board_rows(board):
            _scale_rows(items, boards, table.rows, table.index, table.is_likelihood, board, factor)


@jit_no_alloc
def compute_row_fingerprints(rows: GeneralRows, fingerprints: Words) -> None:
    """Hash each row. Sums make the result independent of order, and of trailing zero features."""
    for row in range(len(rows.draws)):
        key = tag = uint64(rows.has_draw[row]) * _SALT_STEP
        for alternative in get_alternative_range(rows, row):
            side_key = side_tag = uint64(rows.slots[alternative])
            for member in get_side_range(rows, alternative):
                word = uint64(rows.members[member]) + uint64(1)
                side_key, side_tag = side_key + mix_word(word), side_tag + remix_word(word)
            for feature in range(rows.features.shape[1]):
                value = rows.features[alternative, feature]
                if value != 0:
                    bits, salt = np.float64(value).view(uint64), ~uint64(feature) * _SALT_STEP
                    side_key += mix_word(bits + salt)
                    side_tag += remix_word(bits ^ salt)
            key, tag = key + mix_word(side_key), tag + remix_word(side_tag)
        fingerprints[row, 0], fingerprints[row, 1] = key, tag


@jit_no_alloc
def _add_rows(
    items: RecordArray,
    boards: RecordArray,
    stored: GeneralRows,
    index: TableIndex,
    is_likelihood: bool,
    rows: GeneralRows,
    fingerprints: Words,
) -> None:
    table = index.hash_table
    for row in range(len(rows.draws)):
        ahead = row + _PREFETCH_DISTANCE
        if ahead < len(rows.draws):
            prefetch_element(table, get_bucket_index(table, fingerprints[ahead, 0] | uint64(1)))
            for member in get_row_member_range(rows, ahead):
                prefetch_element(items, rows.members[member])
        first_item = items[rows.members[rows.member_starts[rows.starts[row]]]]
        board, table_board = boards[first_item.board], index.boards[first_item.board]
        target = find_key(table, fingerprints[row, 0], fingerprints[row, 1])
        if target < 0:
            target = index.row_count[0]
            insert_key(table, fingerprints[row, 0], fingerprints[row, 1], target)
            append_row_structure(rows, row, stored, target)
            index.previous_rows[target], table_board.last_row = table_board.last_row, target
            index.row_count[0] += 1
            table_board.row_count += 1
            if is_likelihood:
                member_count = np.int64(len(get_row_member_range(rows, row)))
                board.entries += member_count
                board.general_members += member_count
                board.residual_mode = 0  # the incremental solver does not support general rows

        scale = get_rounding_scale(boards, first_item)
        for alternative in get_alternative_range(rows, row):
            change = rows.wins[alternative]
            if change != 0:
                cell = _find_alternative(rows, row, alternative, stored, target)
                before = stored.wins[cell]
                stored.wins[cell] = add_count(before, change, index.win_residuals, cell, scale)
                if not 0 <= before < stored.wins[cell]:
                    flag_decrease(board, before, stored.wins[cell])
        change = rows.draws[row]
        if change != 0:
            before = stored.draws[target]
            stored.draws[target] = add_count(before, change, index.draw_residuals, target, scale)
            if is_likelihood and not 0 <= before < stored.draws[target]:
                flag_decrease(board, before, stored.draws[target])
        _update_totals(items, board, table_board, stored, target, is_likelihood)


@jit_inline
def _find_alternative(
    rows: GeneralRows, row: int, alternative: Any, stored: GeneralRows, target: int
) -> Any:
    """Return the alternative of the stored row `target` that has the members of `alternative`."""
    item = rows.members[rows.member_starts[alternative]]
    same_offset = uint64(stored.starts[target]) + alternative - uint64(rows.starts[row])
    if stored.members[stored.member_starts[same_offset]] != item:
        for candidate in get_alternative_range(stored, target):
            for member in get_side_range(stored, candidate):
                if stored.members[member] == item:
                    return candidate
    return same_offset


@jit_inline
def _update_totals(
    items: RecordArray,
    board: Any,
    table_board: Any,
    stored: GeneralRows,
    row: int,
    is_likelihood: bool,
) -> bool:
    """Update the maxima, components and slots that `row` affects. Return whether it has counts."""
    draws = stored.draws[row]
    max_count = max(draws, 0.0) if stored.has_draw[row] or not is_likelihood else 0.0
    min_count, max_slot = min(draws, 0.0), 0
    for alternative in get_alternative_range(stored, row):
        max_count = max(max_count, stored.wins[alternative])
        min_count = min(min_count, stored.wins[alternative])
        max_slot = max(max_slot, np.int64(stored.slots[alternative]))  # type: ignore[assignment]
    table_board.needs_clamping |= min_count < 0 or max_count == 0
    if is_likelihood and max_count > 0:
        board.slots = max(board.slots, max_slot + 1)
        first_item = stored.members[stored.member_starts[stored.starts[row]]]
        for member in get_row_member_range(stored, row):
            item = stored.members[member]
            items[item].max_count = max(items[item].max_count, max_count)
            merge_components(items, first_item, item)
    return bool(max_count > 0 or min_count < 0 or draws > 0)


@jit_no_alloc
def _scale_rows(
    items: RecordArray,
    boards: RecordArray,
    stored: GeneralRows,
    index: TableIndex,
    is_likelihood: bool,
    board_index: int,
    factor: float,
) -> None:
    board, table_board = boards[board_index], index.boards[board_index]
    row, table_board.needs_clamping = table_board.last_row, False
    for _ in range(table_board.row_count):
        for cell in get_alternative_range(stored, row):
            stored.wins[cell] = scale_count(stored.wins[cell], factor, index.win_residuals, cell)
        stored.draws[row] = scale_count(stored.draws[row], factor, index.draw_residuals, row)
        has_counts = _update_totals(items, board, table_board, stored, row, is_likelihood)
        if is_likelihood and not has_counts:
            board.zero_entries += np.int64(len(get_row_member_range(stored, row)))
        row = np.int64(index.previous_rows[row])
