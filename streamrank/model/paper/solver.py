"""Runs one of the paper's algorithms on a board's weights, with a certified error bound."""

from collections.abc import Sequence

import numpy as np

from streamrank.common.array_types import Ints
from streamrank.model.paper.algorithms import ALGORITHMS
from streamrank.model.paper.certificate import ErrorCertificate
from streamrank.model.paper.graph import ComparisonGraph
from streamrank.model.rates import MAX_ITEM_WEIGHT, MIN_ITEM_WEIGHT
from streamrank.model.solvers.iteration import BatchSolver, SolveResult
from streamrank.storage.counts import Counts
from streamrank.storage.store import CountStore

_REBUILD_ITERATIONS = (0, 32, 512, 8192)  # each rebuilds the certificate's spanning tree


class CertifiedSolver(BatchSolver):
    """Solves one board, at index 0, from its stored weights. It can resume until counts change."""

    iteration_limit = 10_000

    def __init__(
        self, name: str, store: CountStore, nodes: Ints, counts: Counts, prior: float
    ) -> None:
        """Start algorithm `name`. `prior` is in count units; 0 needs strong connectivity."""
        super().__init__(np.array([len(nodes) > 0]))
        self._store, self._nodes = store, nodes
        self._graph = ComparisonGraph(counts, len(nodes), prior)
        weights = np.append(store.arrays.weights[nodes], [1.0] * self._graph.anchored)
        self._weights = np.maximum(weights / weights.sum(), MIN_ITEM_WEIGHT)
        self._iterates = ALGORITHMS[name](self._graph, self._weights)

    def run(
        self, indices: Sequence[int], tol: float, max_iterations: int | None, deadline: float
    ) -> list[SolveResult]:
        """Iterate as `BatchSolver.run` does, then write the weights to the store."""
        results = super().run(indices, tol, max_iterations, deadline)
        unit = self._weights[-1] if self._graph.anchored else self._weights.mean()
        weights = self._weights[: len(self._nodes)] / unit
        self._store.arrays.weights[self._nodes] = weights.clip(MIN_ITEM_WEIGHT, MAX_ITEM_WEIGHT)
        return results

    def _run_iteration(self, active: Ints, tol: float) -> None:
        progress, previous, weights = self._progress[0], self._weights, next(self._iterates)
        self._weights = weights = np.maximum(weights / weights.sum(), MIN_ITEM_WEIGHT)
        if progress["iterations"] in _REBUILD_ITERATIONS:
            self._certificate = ErrorCertificate(self._graph, weights)
        progress["iterations"] += 1
        progress["residual"] = np.abs(weights - previous).sum() / 2
        progress["error"] = self._certificate.compute_bound(weights)
        progress["converged"] = progress["error"] <= tol
