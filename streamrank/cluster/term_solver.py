"""Solves a board with features, teams or Davidson draws by the Newton steps of one process.

The solver runs on the coordinator. Its likelihood is the sum of the shards'.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from streamrank.boards.base_board import SolveLimits
from streamrank.cluster.board import MergedBoard
from streamrank.cluster.likelihood import DerivativeRequest, ShardLikelihood
from streamrank.cluster.messages import ShardGroup
from streamrank.cluster.parameters import BoardParameters
from streamrank.cluster.shard import Shard
from streamrank.common.array_types import Floats, Ints
from streamrank.model.likelihood import MAX_MATRIX_SIZE, Derivatives, ParameterLayout
from streamrank.model.solvers.newton import NewtonSolver, TermProblem


class DistributedLikelihood:
    """The `Likelihood` of a board's counts on all shards. Each method is one round trip."""

    def __init__(self, board: MergedBoard, layout: ParameterLayout, shards: ShardGroup) -> None:
        self._name, self._layout, self._shards = board.name, layout, shards
        self._shard_nodes = list(board.shard_positions)
        slots = np.arange(layout.node_count, layout.sparse_count)
        self._sparse_indices = [np.append(nodes, slots) for nodes in self._shard_nodes]

    def compute_derivatives(self, parameters: Floats) -> Derivatives:
        layout, sparse_count = self._layout, self._layout.sparse_count
        dense_count, has_matrix = layout.size - sparse_count, sparse_count <= MAX_MATRIX_SIZE
        dense_values = parameters[sparse_count:]
        calls = [
            (
                self._name,
                DerivativeRequest(np.append(parameters[i], dense_values), layout, has_matrix),
            )
            for i in self._sparse_indices
        ]
        replies = self._shards.call_all(Shard.compute_derivatives, calls)
        parts = [(i, part) for i, part in zip(self._sparse_indices, replies, strict=True) if part]
        gradient, diagonal = np.zeros(layout.size), np.zeros(sparse_count)
        border, block = np.zeros((sparse_count, dense_count)), np.zeros((dense_count, dense_count))
        has_matrix &= all(part.matrix is not None for _, part in parts)
        matrix = np.zeros((sparse_count, sparse_count)) if has_matrix else None
        for indices, part in parts:
            gradient[indices] += part.gradient[: len(indices)]
            gradient[sparse_count:] += part.gradient[len(indices) :]
            diagonal[indices] += part.diagonal
            border[indices] += part.border
            block += part.block
            if matrix is not None:
                matrix[np.ix_(indices, indices)] += part.matrix
        log_likelihood = sum(part.log_likelihood for _, part in parts)
        comparison_count = sum(part.comparison_count for _, part in parts)
        return Derivatives(
            log_likelihood, comparison_count, gradient, diagonal, border, block, matrix
        )

    def multiply_vector(self, vector: Floats) -> Floats:
        arguments = [(vector[indices],) for indices in self._sparse_indices]
        result = np.zeros(self._layout.sparse_count)
        self._add_results(result, self._sparse_indices, ShardLikelihood.multiply_vector, arguments)
        return result

    def sum_squared_curvatures(self) -> Floats:
        result, method = np.zeros(self._layout.node_count), ShardLikelihood.sum_squared_curvatures
        self._add_results(result, self._shard_nodes, method, [()] * len(self._shards))
        return result

    def _add_results(
        self,
        total: Floats,
        shard_indices: list[Ints],
        method: Callable[..., Floats],
        arguments: Iterable[tuple[Any, ...]],
    ) -> None:
        calls = [(self._name, method, *values) for values in arguments]
        parts = self._shards.call_all(Shard.call_likelihood, calls)
        for indices, part in zip(shard_indices, parts, strict=True):
            if part is not None:
                total[indices] += part


class DistributedTermSolver(NewtonSolver):
    """Solves one board. It can resume until the board's counts change."""

    def __init__(self, board: MergedBoard, shards: ShardGroup) -> None:
        self._shards, options, stored = shards, board.options, board.parameters
        layout = ParameterLayout(
            node_count=len(board.nodes),
            slot_count=board.slot_count,
            feature_count=len(options.features),
            has_tie=options.tie_model == "davidson",
            no_choice_node=0 if 0 in board.nodes[:1] else -1,
        )
        weights = np.append(board.weights[board.nodes], stored.multipliers[: layout.slot_count])
        tie_scores = [stored.tie_score] * layout.has_tie
        parameters = np.concatenate([np.log(weights), stored.coefficients, tie_scores])
        variance_ratio = board.variance_ratio if options.prior == "auto" else None
        problem = TermProblem(layout, board.prior, variance_ratio)
        super().__init__(DistributedLikelihood(board, layout, shards), problem, parameters)

    def solve_boards(self, boards: list[MergedBoard], limits: SolveLimits, deadline: float) -> None:
        """Iterate on this solver's board, and store the result in it and on the shards."""
        (board,) = boards
        (result,) = self.run([0], limits.tol, limits.max_iterations, deadline)
        layout, multipliers = self._layout, board.parameters.multipliers.copy()
        values = self.parameters if layout.node_count else np.zeros(layout.size)
        weights = board.weights[board.nodes] = np.exp(values[layout.nodes])
        multipliers[: layout.slot_count] = np.exp(values[layout.slots])
        tie_score = float(values[-1]) if layout.has_tie else 0.0
        coefficients = values[layout.features].copy()
        board.parameters = BoardParameters(self.prior, multipliers, coefficients, tie_score)
        board.identification = self.identification
        board.store_result(result)
        is_finished = result.convergence.converged or result.stalled
        board.solver = None if is_finished else self
        calls = [
            (board.name, weights[nodes], board.parameters, is_finished)
            for nodes in board.shard_positions
        ]
        self._shards.call_all(Shard.store_solution, calls)
