"""Keeps a shard's draws in the standard errors when their half wins are on other shards.

Under tie_model="half", a draw is counted as two half wins, and again as a draw for the variance.
Retractions of events from other shards can cancel this shard's wins and leave its draws.
"""

import numpy as np

from streamrank.boards import Board
from streamrank.common.array_types import Ints
from streamrank.model.information_matrix import CovarianceInput
from streamrank.storage.general_rows import GeneralRows, find_counted_rows, select_general_rows
from streamrank.storage.general_table import GeneralTable, read_general_rows


def find_shard_nodes(board: Board) -> Ints:
    """Return the nodes that have counts or draws, in the order of `get_all_nodes`."""
    counted_nodes, store = board.get_counted_nodes(), board.store
    if len(counted_nodes) == len(board) + board.options.no_choice:
        return counted_nodes
    members = [_read_rows(board, table, 0).members for table in (store.general, store.pair_draws)]
    nodes = board.get_all_nodes()
    store.scratch[nodes] = 0
    for used_nodes in (counted_nodes, *members):
        store.scratch[used_nodes] = 1
    return nodes[store.scratch[nodes] > 0]


def build_shard_input(board: Board, nodes: Ints) -> CovarianceInput:
    """Copy the shard's terms over the `nodes` from `find_shard_nodes`."""
    store, record, is_no_choice = (
        board.store,
        board.record,
        nodes == board.record["no_choice_index"],
    )
    rows = _read_rows(board, store.general, len(board.coefficients))
    store.scratch[nodes] = np.arange(len(nodes))
    rows = rows._replace(members=store.scratch[rows.members].astype(np.uint32))
    return CovarianceInput(
        counts=board.copy_effective_counts(nodes),
        scale=board.scale,
        weights=store.arrays.weights[nodes],
        multipliers=store.arrays.multipliers[record["multipliers"]].copy(),
        in_mean=~is_no_choice,
        prior=board.prior,
        mle=board.options.estimator == "asr-mle",
        is_no_choice=is_no_choice,
        general_rows=rows if len(rows.draws) else None,
        pair_draws=board.get_pair_draws(nodes),
        coefficients=board.coefficients.copy(),
        tie_score=board.tie_score,
    )


def _read_rows(board: Board, table: GeneralTable, feature_count: int) -> GeneralRows:
    """Return the rows with a positive count of wins or draws, and a copy of their counts."""
    rows = read_general_rows(table, board.index, feature_count, signed=True)
    rows = rows._replace(wins=rows.wins.clip(0), draws=rows.draws.clip(0))
    indices = find_counted_rows(rows)
    return rows if len(indices) == len(rows.draws) else select_general_rows(rows, indices)
