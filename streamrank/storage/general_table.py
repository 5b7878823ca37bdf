"""A growable table of distinct general rows, shared by all boards, and the reading of its rows.

Rows are appended in order of arrival, so a solver reads them sequentially. They have no per-item
index. Each row links to its board's previous row, so that a small board is read in its own time.
"""

from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Floats, Ints, RecordArray, create_record_dtype
from streamrank.common.errors import StreamrankError
from streamrank.common.jit import jit_no_alloc
from streamrank.storage.general_rows import (
    GeneralRows,
    RowSizes,
    create_general_rows,
    find_counted_rows,
    get_row_sizes,
    select_general_rows,
    slice_general_rows,
)
from streamrank.storage.hashing import Words, create_hash_table, reserve_keys
from streamrank.storage.rows import grow_array, grow_sparse_array

MAX_TABLE_MEMBERS = 2**32 - 1  # offsets have 32 bits

TABLE_BOARD = create_record_dtype(
    row_count="i8",
    last_row="i8",
    needs_clamping="?",  # a row may have a negative count, or no positive one
)


class TableIndex(NamedTuple):
    """The arrays that only updates of the table need."""

    row_count: Ints  # shape (1,)
    boards: RecordArray  # grown when rows are added, so it may omit the newest boards
    previous_rows: Ints  # by row: the previous row of the same board
    hash_table: Words  # a row's fingerprint → its index
    win_residuals: Floats  # see storage.summation
    draw_residuals: Floats


class GeneralTable:
    """The owner of the arrays. `rows` includes the spare capacity."""

    def __init__(self, is_likelihood: bool) -> None:
        """Create an empty table. Its rows are terms of the likelihood if `is_likelihood`."""
        self.is_likelihood = is_likelihood
        self.clear_rows()

    def clear_rows(self) -> None:
        self.rows = create_general_rows()
        self.index = TableIndex(
            np.zeros(1, np.int64),
            np.zeros(0, TABLE_BOARD),
            np.zeros(0, np.uint32),
            create_hash_table(),
            np.zeros(0),
            np.zeros(0),
        )

    def __len__(self) -> int:
        return int(self.index.row_count[0])

    @property
    def feature_count(self) -> int:
        return int(self.rows.features.shape[1])

    @property
    def sizes(self) -> RowSizes:
        alternative_count = int(self.rows.starts[len(self)])
        return len(self), alternative_count, int(self.rows.member_starts[alternative_count])

    @property
    def nbytes(self) -> int:
        """The bytes in use. The pages of spare capacity and of residuals are mostly unmapped."""
        if not len(self):
            return 0
        arrays = *self.get_stored_rows(), self.index.boards, self.index.hash_table
        return sum(array.nbytes for array in arrays) + self.index.previous_rows[: len(self)].nbytes

    def get_stored_rows(self) -> GeneralRows:
        """Return a view of the rows of all boards, with signed counts."""
        return slice_general_rows(self.rows, len(self))

    def count_board_rows(self, board: int) -> int:
        boards = self.index.boards
        return int(boards["row_count"][board]) if board < len(boards) else 0

    def list_board_rows(self, board: int) -> Ints:
        """Return the ascending indices of the rows of `board`."""
        indices = np.empty(self.count_board_rows(board), np.int64)
        if len(indices):
            _list_board_rows(self.index, board, indices)
        return indices

    def reserve_features(self, feature_count: int) -> None:
        if feature_count > self.feature_count:
            features = np.zeros((len(self.rows.wins), feature_count))
            used = self.get_stored_rows().features
            features[: len(used), : self.feature_count] = used
            self.rows = self.rows._replace(features=features)

    def reserve_rows(self, added: RowSizes, board_count: int) -> None:
        """Reserve capacity for rows of the sizes `added`, on any of `board_count` boards."""
        row_count, alternative_count, member_count = map(sum, zip(self.sizes, added, strict=True))
        if member_count > MAX_TABLE_MEMBERS:
            raise StreamrankError(
                f"the rows with features, teams or draws would have over {MAX_TABLE_MEMBERS:,}"
                " members: set half_life, or shard the counts with --ray"
            )
        sizes = {"starts": row_count + 1, "has_draw": row_count, "draws": row_count}
        sizes |= {"member_starts": alternative_count + 1, "members": member_count}
        # One array at a time, so that only one has two copies in memory.
        for name, used in zip(GeneralRows._fields, map(len, self.get_stored_rows()), strict=True):
            size = sizes.get(name, alternative_count)
            if size > len(getattr(self.rows, name)):
                grown = grow_array(getattr(self.rows, name)[:used], size)
                self.rows = self.rows._replace(**{name: grown})
        index = self.index
        self.index = index._replace(
            boards=grow_array(index.boards, board_count),
            previous_rows=grow_array(index.previous_rows, row_count),
            hash_table=reserve_keys(index.hash_table, row_count),
            win_residuals=grow_sparse_array(index.win_residuals, len(self.rows.wins)),
            draw_residuals=grow_sparse_array(index.draw_residuals, len(self.rows.draws)),
        )


def read_general_rows(
    table: GeneralTable, board: int, feature_count: int, signed: bool = False
) -> GeneralRows:
    """Return the rows of `board` in stored units. The result may be a view of the table.

    With `signed`, counts are as stored. Otherwise they are the estimator's input: clamped at zero,
    without the rows that have no positive count.
    """
    if not (row_count := table.count_board_rows(board)):
        return create_general_rows(feature_count)
    rows = table.get_stored_rows()
    if row_count < len(table) or feature_count != table.feature_count:
        rows = select_general_rows(rows, table.list_board_rows(board), feature_count)
    if signed or not table.index.boards["needs_clamping"][board]:
        return rows
    rows = rows._replace(wins=rows.wins.clip(0), draws=rows.draws.clip(0))
    outcomes = rows._replace(draws=rows.draws * rows.has_draw) if table.is_likelihood else rows
    indices = find_counted_rows(outcomes)
    return rows if len(indices) == get_row_sizes(rows)[0] else select_general_rows(rows, indices)


@jit_no_alloc
def _list_board_rows(index: TableIndex, board: int, indices: Ints) -> None:
    row = index.boards[board].last_row
    for position in range(len(indices) - 1, -1, -1):
        indices[position], row = row, np.int64(index.previous_rows[row])
