"""The table of general rows: merging, clamping and selection."""

import numpy as np

from streamrank.storage.general_rows import (
    GeneralRows,
    concatenate_general_rows,
    select_general_rows,
)
from streamrank.storage.general_table import read_general_rows
from streamrank.storage.general_updates import add_general_rows, recount_general_rows
from streamrank.storage.store import CountStore


def create_store(item_boards):
    store = CountStore()
    for _ in set(item_boards):
        store.add_board(None, 0.0, False, False)
    store.reserve_items(len(item_boards))
    store.totals["items"] = item_count = len(item_boards)
    store.arrays.items["board"][:item_count] = item_boards
    store.arrays.items["parent"][:item_count] = range(item_count)
    return store


def create_row(sides, wins, features):
    return GeneralRows(
        np.array([0, len(sides)], np.uint32),
        np.zeros(1, np.bool_),
        np.zeros(1),
        np.cumsum([0, *map(len, sides)], dtype=np.uint32),
        np.zeros(len(sides), np.uint8),
        np.array(features, float).reshape(len(sides), 1),
        np.array(wins, float),
        np.concatenate(sides).astype(np.uint32),
    )


def test_equal_rows_merge_in_any_order():
    store = create_store([0] * 4)
    rows = [
        create_row([[0, 1], [2, 3]], [1, 0], [5, 0]),
        create_row([[3, 2], [1, 0]], [2, 4], [-0.0, 5]),
        create_row([[0, 2], [1, 3]], [1, 0], [5, 0]),
        create_row([[0, 1], [2, 3]], [1, 0], [0, 5]),
    ]
    add_general_rows(store, store.general, concatenate_general_rows(rows))
    stored = read_general_rows(store.general, 0, 1)
    assert stored.wins.tolist() == [5, 2, 1, 0, 1, 0]
    assert select_general_rows(stored, np.array([1])).members.tolist() == [0, 2, 1, 3]


def test_each_board_reads_its_own_positive_rows():
    store = create_store([0, 0, 1, 1])
    for sides, wins, value in (([[0], [1]], 1, 1), ([[2], [3]], 2, 2), ([[0], [1]], -3, 3)):
        add_general_rows(store, store.general, create_row(sides, [wins, 0], [value, 0]))
    recount_general_rows(store, 0, 0.5)
    assert read_general_rows(store.general, 0, 1, signed=True).wins.tolist() == [0.5, 0, -1.5, 0]
    assert read_general_rows(store.general, 0, 1).features.tolist() == [[1], [0]]
    assert read_general_rows(store.general, 1, 0).wins.tolist() == [2, 0]
