"""Reconciles retractions that were applied on a different worker than their original events.

A negative count is treated as zero, so the sum over shards is correct only if no count is negative
on one shard and positive on another. Workers identify each negative count by a hash of its set and
winner, and all workers report their values for those keys. A transfer then assigns the exact
sum to one worker, and zero to the others.
"""

from collections.abc import Sequence

import numpy as np

from streamrank.boards import Board
from streamrank.boards.serialization import renumber_counts
from streamrank.cluster.row_cells import SignedRowCells
from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_no_alloc
from streamrank.events.flattening import tokenize_strings
from streamrank.storage.counts import copy_signed_counts, select_counts
from streamrank.storage.hashing import Words
from streamrank.storage.summation import LARGE_COMPARISONS, LARGE_COUNT, add_count
from streamrank.storage.updates import add_counts

_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SLOT_MULTIPLIER = np.uint64(0xBF58476D1CE4E5BA)  # even, so that each slot's factor is odd
_NO_CHOICE_FINGERPRINT = np.uint64(0xD1B54A32D192ED03)  # the no-choice item has no id


class SignedCountTable:
    """One shard's signed counts of a board, under keys that are the same on every shard.

    Its cells are the pairs' wins, the set members' wins, and the items' `comparisons`. Several
    rankings and a set may each have a copy of one cell, under the same key. The cells of the
    general rows follow those.
    """

    def __init__(self, board: Board) -> None:
        if board.options.half_life:
            board.rescale_counts()  # gives all shards the same landmark, and so the same unit
        self._board, self._nodes = board, board.get_all_nodes()
        counts, self._values, self._residuals = copy_signed_counts(
            board.store, np.array([board.index]), self._nodes
        )
        self._counts, self._count_cells = counts, len(self._values) - len(self._nodes)
        fingerprints = tokenize_strings(board.catalogue.names).fingerprints[:, 0]
        fingerprints = np.append(fingerprints, _NO_CHOICE_FINGERPRINT)
        winners, members = fingerprints[counts.winners], fingerprints[counts.members]
        members *= counts.slots * _SLOT_MULTIPLIER + np.uint64(1)
        sums = np.append(np.uint64(0), members).cumsum()  # modulo 2⁶⁴
        sizes, offsets = np.diff(counts.starts), counts.opponent_offsets
        sets = np.repeat(sums[counts.starts[1:]], sizes) + members * (offsets > 0)
        sets -= sums[np.repeat(counts.starts[:-1], sizes) + offsets]
        keys = np.concatenate([winners + fingerprints[counts.losers], sets])
        keys += _ODD_MULTIPLIER * np.concatenate([winners, members])
        self._item_cells = slice(self._count_cells, len(self._values))
        self._rows = rows = SignedRowCells(board, self._nodes, fingerprints)
        self._keys = np.concatenate([keys, fingerprints[: len(self._nodes)], rows.keys])
        self._values = np.append(self._values, rows.values)
        self._residuals = np.append(self._residuals, rows.residuals)
        self._cells = self._key_indices = np.zeros(0, np.int64)

    def find_negative_keys(self) -> Words:
        # The coordinator adds up `comparisons` with their signs, so only large ones lose precision.
        is_negative = self._values < 0
        is_negative[self._item_cells] = self._values[self._item_cells] < -LARGE_COMPARISONS
        return self._keys[is_negative]

    def get_values(self, keys: Words) -> Floats:
        """Return the values and residuals for the sorted `keys`, with shape (2, len(keys))."""
        key_indices = keys.searchsorted(self._keys).clip(max=len(keys) - 1)
        self._cells = np.flatnonzero((keys[key_indices] == self._keys) & (self._values != 0))
        self._key_indices = key_indices[self._cells]
        reported = np.zeros((2, len(keys)))
        copies = np.array([self._values[self._cells], self._residuals[self._cells]])
        _sum_signed_counts(self._key_indices, copies, reported, np.zeros(len(keys)))
        return reported

    def apply_transfer(self, transfer: Floats) -> None:
        """Replace the values from the last `get_values`, given a row of `compute_transfers`."""
        is_replaced, values, residuals = transfer.reshape(3, -1)[:, self._key_indices]
        is_first_copy = np.zeros(len(values), np.bool_)
        is_first_copy[np.unique(self._key_indices, return_index=True)[1]] = True
        values, residuals = values * is_first_copy, residuals * is_first_copy
        cells, values, residuals = (a[is_replaced > 0] for a in (self._cells, values, residuals))
        store, is_count = self._board.store, cells < self._count_cells
        for changes in (-self._residuals[cells], -self._values[cells], residuals, values):
            counts = select_counts(self._counts, cells[is_count], changes[is_count])
            add_counts(store, renumber_counts(counts, self._nodes))
        is_row = cells >= self._item_cells.stop
        is_item = ~(is_count | is_row)
        items = self._nodes[cells[is_item] - self._count_cells]
        store.arrays.items["comparisons"][items] = values[is_item]
        store.arrays.comparison_residuals[items] = residuals[is_item]
        row_cells = cells[is_row] - self._item_cells.stop
        self._rows.replace_cells(row_cells, values[is_row], residuals[is_row])


def compute_transfers(shard_values: Sequence[Floats]) -> tuple[Floats, bool]:
    """Return a row for each shard's `apply_transfer`, and whether any total is negative.

    A row has three equal parts: flags for the keys to replace, new values, and new residuals.
    """
    reported = np.array(shard_values)
    values, totals = reported[:, 0], np.zeros(reported.shape[1:])
    key_count = values.shape[1]
    key_indices = np.tile(np.arange(key_count), len(reported))
    _sum_signed_counts(key_indices, np.hstack(shard_values), totals, np.zeros(key_count))
    is_mixed = (values > 0).any(axis=0) & (values < 0).any(axis=0)
    keys = np.flatnonzero(is_mixed)
    receivers = (values[:, keys] * np.sign(totals[0, keys])).argmax(axis=0)
    transfer = np.zeros((len(reported), 3, reported.shape[2]))
    transfer[:, 0] = is_mixed & (values != 0)
    transfer[receivers, 1, keys], transfer[receivers, 2, keys] = totals[:, keys]
    return transfer.reshape(len(reported), -1), bool((totals[0] < 0).any())


@jit_no_alloc
def _sum_signed_counts(key_indices: Ints, terms: Floats, totals: Floats, peaks: Floats) -> None:
    """Add each column of `terms`, a value and its residual, to its key's column of `totals`."""
    values, residuals = totals[0], totals[1]
    for term, key in enumerate(key_indices):
        peaks[key] = max(peaks[key], abs(terms[0, term]))
        for part in (1, 0):  # the residual first, so that a cancellation comes last
            if terms[part, term] != 0:
                values[key] = add_count(values[key], terms[part, term], residuals, key, peaks[key])
    for key in range(len(values)):
        if abs(values[key]) < LARGE_COUNT:
            residuals[key] = 0.0
