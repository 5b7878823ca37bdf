"""The signed counts of a board's general rows and pair draws, keyed for `retractions`."""

from typing import NamedTuple

import numpy as np

from streamrank.boards import Board
from streamrank.common.array_types import Floats, Ints
from streamrank.storage.general_rows import select_general_rows
from streamrank.storage.general_table import GeneralTable
from streamrank.storage.general_updates import compute_row_fingerprints
from streamrank.storage.hashing import Words
from streamrank.storage.summation import LARGE_COUNT


class _Column(NamedTuple):
    """A board's cells in one count array of a table."""

    values: Floats  # the table's own array
    residuals: Floats  # likewise
    indices: Ints
    keys: Words


class SignedRowCells:
    """Each alternative's wins and each row's draws, under keys that are the same on every shard."""

    def __init__(self, board: Board, nodes: Ints, fingerprints: Words) -> None:
        """Read the cells. `fingerprints` has a hash of the id of each of the board's `nodes`."""
        self._board, store = board, board.store
        self._columns: list[_Column] = []
        for table in (store.general, store.pair_draws):
            if table.count_board_rows(board.index):
                store.scratch[nodes] = np.arange(len(nodes))
                self._columns += _list_columns(table, board.index, store.scratch, fingerprints)
        self.keys = np.concatenate([fingerprints[:0], *(column.keys for column in self._columns)])
        self._ends = np.cumsum([len(column.keys) for column in self._columns])
        self.values, self.residuals = np.zeros((2, len(self.keys)))
        for (values, residuals, indices, _), end in zip(self._columns, self._ends, strict=True):
            start = end - len(indices)
            self.values[start:end] = values[indices]
            large = np.flatnonzero(abs(self.values[start:end]) >= LARGE_COUNT)
            self.residuals[start + large] = residuals[indices[large]]

    def replace_cells(self, cells: Ints, values: Floats, residuals: Floats) -> None:
        """Overwrite the counts at `cells`, which are indices into `keys`."""
        for column, end in zip(self._columns, self._ends, strict=True):
            start = end - len(column.indices)
            is_selected = (start <= cells) & (cells < end)
            indices = column.indices[cells[is_selected] - start]
            column.values[indices] = values[is_selected]
            is_large = abs(values[is_selected]) >= LARGE_COUNT
            column.residuals[indices[is_large]] = residuals[is_selected][is_large]
        self._board.record["stale"] |= len(cells) > 0


def _list_columns(
    table: GeneralTable, board: int, positions: Ints, fingerprints: Words
) -> list[_Column]:
    """Return the wins and the draws. `positions` maps store indices into `fingerprints`."""
    stored, indices = table.get_stored_rows(), table.list_board_rows(board)
    rows = select_general_rows(stored, indices)
    members, hashes = fingerprints[positions[rows.members]], np.empty((len(indices), 2), np.uint64)
    compute_row_fingerprints(rows._replace(members=members), hashes)
    row_keys, sizes = hashes[:, int(table.is_likelihood)], np.diff(rows.starts)
    win_keys = row_keys.repeat(sizes) + np.add.reduceat(members, rows.member_starts[:-1])
    offsets = stored.starts[indices].astype(np.int64) - rows.starts[:-1]
    alternatives = offsets.repeat(sizes) + np.arange(len(rows.wins))
    return [
        _Column(stored.wins, table.index.win_residuals, alternatives, win_keys),
        _Column(stored.draws, table.index.draw_residuals, indices, row_keys),
    ]
