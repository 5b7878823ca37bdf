"""Standard errors across shards: the information matrix is the sum of the shards' matrices.

Each worker keeps an immutable copy of its terms, so the computation can run on any thread,
concurrently with ingest. A shard's parameters are its nodes, and then the board's other parameters.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.model.draw_variance import DrawJoin, compute_variance_ratios, sum_by_key
from streamrank.model.information_matrix import CovarianceInput, InformationMatrix, LocalMatrix
from streamrank.storage.general_rows import GeneralRows, create_general_rows, scale_general_rows
from streamrank.storage.hashing import Words

_JACOBIAN, _VARIANCE = range(2)


def _scale_rows(rows: GeneralRows | None, scale: float) -> GeneralRows | None:
    return scale_general_rows(rows, np.full(len(rows.draws), scale)) if rows else None


class ShardInformation:
    """A worker's terms, without the priors', in true units."""

    def __init__(self, board: CovarianceInput) -> None:
        counts, scale = board.counts, board.scale
        pair_wins, set_wins = counts.pair_wins * scale, counts.set_wins * scale
        self._board = replace(
            board,
            counts=counts._replace(pair_wins=pair_wins, set_wins=set_wins),
            general_rows=_scale_rows(board.general_rows, scale),
            pair_draws=_scale_rows(board.pair_draws, scale),
            scale=1.0,
            prior=0.0,
        )
        self._matrices: list[LocalMatrix] = []  # at _JACOBIAN and _VARIANCE
        self._join: DrawJoin | None = None

    def apply_operation(self, operation: str, *arguments: Any) -> Any:
        """Call the method named `operation`, and return its result."""
        return getattr(self, operation)(*arguments)

    def build_matrices(self, slot_count: int, fixed_features: tuple[int, ...]) -> bool:
        """Build the matrices with the coordinator's settings. Return whether there are draws."""
        board = self._board = replace(
            self._board, slot_count=slot_count, fixed_features=fixed_features
        )
        jacobian = board.build_matrix(0 if board.mle else 1)
        self._matrices = [jacobian, jacobian if board.mle else board.build_matrix(2)]
        return board.has_half_draws

    def list_draws(self, node_ids: Ints) -> tuple[Words, Floats]:
        board = self._board
        matrix = self._matrices[_JACOBIAN] if board.mle else board.build_matrix(0)
        pair_draws = board.pair_draws or create_general_rows(0)
        self._join = DrawJoin(matrix.terms, matrix.general, pair_draws, node_ids)
        return self._join.list_draws()

    def sum_information(self, keys: Words) -> Floats:
        assert self._join
        return self._join.sum_information(keys)

    def scale_variances(self, ratios: Floats) -> None:
        assert self._join
        self._matrices[_VARIANCE] = self._matrices[_VARIANCE].scale_terms(self._join, ratios)
        self._join = None

    def multiply_vectors(self, index: int, vectors: Floats) -> Floats:
        result = np.empty_like(vectors)
        self._matrices[index].multiply_vectors(np.array(vectors), result)
        return result

    def call_matrix(self, index: int, method: str, *arguments: Any) -> Any:
        return getattr(self._matrices[index], method)(*arguments)


@dataclass(frozen=True)
class DistributedCovarianceInput(CovarianceInput):
    """The coordinator's input. Its counts are empty, so its local terms are the anchor's."""

    call_shards: Callable[[list[tuple[Any, ...]]], list[Any]]  # takes one argument tuple per shard
    shard_nodes: list[Ints]  # the indices of each shard's nodes among the board's
    copy_id: int  # identifies the workers' copy of the board

    def build_matrices(
        self, discounts_draws: bool = True
    ) -> tuple[InformationMatrix, InformationMatrix]:
        settings = self.slot_count, self.fixed_features
        has_draws = any(self.broadcast_operation("build_matrices", *settings))
        jacobian = _DistributedMatrix(self, _JACOBIAN, self.build_matrix(0 if self.mle else 1))
        if has_draws and discounts_draws:
            self._discount_draws()
        elif self.mle:
            return jacobian, jacobian
        return jacobian, _DistributedMatrix(
            self, _VARIANCE, self.build_matrix(0 if self.mle else 2)
        )

    def _discount_draws(self) -> None:
        """Reduce the variance of each pair with draws, from its totals over all shards."""
        replies = self.run_operation("list_draws", [(nodes,) for nodes in self.shard_nodes])
        keys, draws = sum_by_key(*map(np.concatenate, zip(*replies, strict=True)))
        information = np.sum(self.broadcast_operation("sum_information", keys), axis=0)
        self.broadcast_operation("scale_variances", compute_variance_ratios(information, draws))

    def run_operation(self, operation: str, shard_arguments: list[tuple[Any, ...]]) -> list[Any]:
        """Call a method of each `ShardInformation`. Return the replies of the shards with nodes."""
        if self.is_cancelled and self.is_cancelled():
            raise CancelledError
        calls = [(self.copy_id, operation, *arguments) for arguments in shard_arguments]
        replies = zip(self.shard_nodes, self.call_shards(calls), strict=True)
        return [reply for nodes, reply in replies if len(nodes)]

    def broadcast_operation(self, operation: str, *arguments: Any) -> list[Any]:
        return self.run_operation(operation, [arguments] * len(self.shard_nodes))


class _DistributedMatrix:
    def __init__(self, board: DistributedCovarianceInput, index: int, local: LocalMatrix) -> None:
        self._board, self._index, self._local = board, index, local
        self.anchor = local.anchor
        shared = np.arange(board.layout.node_count, board.layout.size)
        self._shard_parameters = [np.append(nodes, shared) for nodes in board.shard_nodes]

    def compute_diagonal(self) -> Floats:
        parts = self._board.broadcast_operation("call_matrix", self._index, "compute_diagonal")
        return self._add_parts(self._local.compute_diagonal(), parts)

    def to_dense(self) -> Floats:
        dense = self._local.to_dense()
        parts = self._board.broadcast_operation("call_matrix", self._index, "to_dense")
        for parameters, part in self._pair_with_parameters(parts):
            dense[np.ix_(parameters, parameters)] += part
        return dense

    def multiply_vectors(self, vectors: Floats, result: Floats) -> None:
        self._local.multiply_vectors(vectors, result)
        arguments = [(self._index, vectors[parameters]) for parameters in self._shard_parameters]
        self._add_parts(result, self._board.run_operation("multiply_vectors", arguments))

    def sample_noise(self, rng: np.random.Generator) -> Floats:
        shard_rngs = rng.spawn(len(self._shard_parameters))
        arguments = [(self._index, "sample_noise", shard_rng) for shard_rng in shard_rngs]
        parts = self._board.run_operation("call_matrix", arguments)
        return self._add_parts(self._local.sample_noise(rng), parts)

    def has_unequal_teams(self) -> bool:
        return any(self._board.broadcast_operation("call_matrix", self._index, "has_unequal_teams"))

    def _add_parts(self, total: Floats, parts: list[Floats]) -> Floats:
        for parameters, part in self._pair_with_parameters(parts):
            total[parameters] += part
        return total

    def _pair_with_parameters(self, parts: list[Floats]) -> Iterator[tuple[Ints, Floats]]:
        """Pair the reply of each shard that has nodes with the indices of its parameters."""
        has_nodes = map(len, self._board.shard_nodes)
        return zip(compress(self._shard_parameters, has_nodes), parts, strict=True)
