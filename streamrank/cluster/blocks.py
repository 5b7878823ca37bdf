"""The parameter blocks of a plain board: summed on each shard, and updated on the coordinator.

Both halves call the functions that one process uses, in `model.parameter_blocks`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamrank.boards import Board
from streamrank.cluster.board import MergedBoard
from streamrank.cluster.messages import BlockStatistics
from streamrank.cluster.parameters import BoardParameters
from streamrank.cluster.shared_rows import SharedRows
from streamrank.common.array_types import Floats, Ints
from streamrank.model import parameter_blocks
from streamrank.model.slot_smoothing import update_multipliers


def sum_block_statistics(board: Board, nodes: Ints, shared: SharedRows | None) -> BlockStatistics:
    """Sum one shard's statistics. The sets' strengths and the ranking flows must be current."""
    arrays, scale, slots, items = board.store.arrays, board.scale, None, None
    if board.options.position_bias:
        slots = parameter_blocks.sum_slot_statistics(arrays, board.index) * scale
    if board.options.prior == "auto":
        items = parameter_blocks.sum_prior_statistics(arrays, nodes)
        items *= [[scale], [scale * scale], [scale]]
        if shared:
            items[1] += shared.sum_pair_terms(arrays.weights[nodes])
    return BlockStatistics(slots, items)


class BoardBlocks(NamedTuple):
    """One board's values in a solver's vector: the multipliers after the first, then the prior."""

    board: MergedBoard

    def get_values(self) -> Floats:
        return self._flatten_parameters(self.board.parameters)

    def set_values(self, values: Floats) -> None:
        board = self.board
        multipliers, slot_count = board.parameters.multipliers.copy(), max(board.slot_count, 1)
        multipliers[1:slot_count] = values[: slot_count - 1]
        prior = float(values[-1]) if board.options.prior == "auto" else board.prior
        board.parameters = board.parameters._replace(prior=prior, multipliers=multipliers)

    def compute_image(
        self, weights: Floats, priors: Floats, shards: Sequence[BlockStatistics | None]
    ) -> Floats:
        """Compute the next values, given each node's weight and prior and each shard's sums."""
        board = self.board
        prior, multipliers = board.prior, board.parameters.multipliers.copy()
        if board.slot_count:
            statistics = np.sum([s.slots for s in shards if s and s.slots is not None], axis=0)
            update_multipliers(multipliers[: board.slot_count], statistics[0], statistics[1])
        if board.options.prior == "auto":
            statistics = np.zeros((3, len(weights)))
            for positions, shard in zip(board.shard_positions, shards, strict=True):
                if shard and shard.items is not None:
                    statistics[:, positions] += shard.items
            is_item = (board.nodes != 0) | (board.options.estimator != "asr-mle")
            nodes = parameter_blocks.PriorNodes(
                weights, priors, is_item, np.zeros_like(board.nodes)
            )
            ratios = np.array([board.variance_ratio])
            (prior,) = parameter_blocks.update_priors(statistics, nodes, np.array([prior]), ratios)
        return self._flatten_parameters(
            board.parameters._replace(prior=prior, multipliers=multipliers)
        )

    def _flatten_parameters(self, parameters: BoardParameters) -> Floats:
        priors = [parameters.prior] if self.board.options.prior == "auto" else []
        return np.append(parameters.multipliers[1 : self.board.slot_count], priors)
