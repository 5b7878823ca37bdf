"""One shard's terms of the likelihood of a board with features, teams or Davidson draws."""

from typing import NamedTuple

import numpy as np

from streamrank.boards import Board
from streamrank.cluster.shared_rows import SharedRows
from streamrank.common.array_types import Floats, Ints
from streamrank.model.likelihood import Derivatives, ParameterLayout, RowLikelihood


class DerivativeRequest(NamedTuple):
    parameters: Floats  # the shard's own nodes, followed by all other parameters of the board
    board_layout: ParameterLayout
    needs_matrix: bool


class ShardLikelihood:
    """A `RowLikelihood` over the shard's own nodes, so that messages omit all other items."""

    def __init__(
        self, board: Board, nodes: Ints, board_layout: ParameterLayout, shared: SharedRows | None
    ) -> None:
        no_choice_node = len(nodes) - 1 if nodes[-1] == board.record["no_choice_index"] else -1
        layout = board_layout._replace(node_count=len(nodes), no_choice_node=no_choice_node)
        counts, rows = board.copy_effective_counts(nodes), board.get_general_rows(nodes)
        self._likelihood = RowLikelihood(counts, rows, layout, board.scale)
        self._cross_terms = RowLikelihood(*shared, layout, 1.0) if shared else None
        self._parameters = np.zeros(layout.size)

    def compute_derivatives(self, request: DerivativeRequest) -> Derivatives:
        self._parameters = np.array(request.parameters)  # Ray delivers read-only arrays
        derivatives = self._likelihood.compute_derivatives(self._parameters)
        return derivatives if request.needs_matrix else derivatives._replace(matrix=None)

    def multiply_vector(self, vector: Floats) -> Floats:
        return self._likelihood.multiply_vector(np.array(vector))

    def sum_squared_curvatures(self) -> Floats:
        squares = self._likelihood.sum_squared_curvatures()
        if self._cross_terms:
            self._cross_terms.compute_derivatives(self._parameters)
            squares += self._cross_terms.sum_squared_curvatures()
        return squares
