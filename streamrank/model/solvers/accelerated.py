"""The default solver: accelerated sweeps, with a multilevel correction where they are slow.

A small step does not imply a small error when a cluster has large counts inside and small counts to
the rest. So sweeps alone count as converged only if every item's imbalance is also small relative
to the prior, the one edge that each item always has. Without a prior, or when progress is slow,
each iteration adds a multilevel correction, whose step approximates the error.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_no_alloc
from streamrank.model.parameter_blocks import ParameterBlock
from streamrank.model.problem import RankingProblem, compute_node_priors
from streamrank.model.solvers.anderson_solver import AndersonSolver
from streamrank.model.solvers.sweep import balance_components, run_sweep, scatter_weights
from streamrank.storage.store import CountStore, StoreArrays
from streamrank.storage.updates import label_components

if TYPE_CHECKING:
    from streamrank.model.solvers.correction import MultilevelCorrection

_RATE_INTERVAL = 20  # sweeps between two estimates of the convergence rate
_AGGREGATION_THRESHOLD = 100  # estimated remaining sweeps


def build_problem(
    store: CountStore, boards: Ints, nodes: Ints, scales: Floats, mle: bool
) -> RankingProblem:
    """Build the problem of the ascending `boards`, whose count units are `scales`.

    A board with no prior must be the only one in its problem.
    """
    arrays, components = store.arrays, np.empty(len(nodes), np.int32)
    label_components(arrays.items, nodes, store.scratch, components)
    records = arrays.boards[boards]
    positions = boards.searchsorted(arrays.items["board"][nodes]) if len(boards) > 1 else slice(1)
    is_no_choice = nodes == records["no_choice_index"][positions]
    priors = compute_node_priors(records["prior"][positions], is_no_choice, mle) / scales[positions]
    return RankingProblem(boards, nodes, components, priors, mle)


class AcceleratedSolver(AndersonSolver):
    """Iterates on boards' weights in place. A board can resume until its counts change."""

    iteration_limit = 2000

    def __init__(
        self,
        store: CountStore,
        problem: RankingProblem,
        node_counts: Ints,
        blocks: list[ParameterBlock],
        amplifications: Floats,
    ) -> None:
        """Create a solver. `problem.nodes` are grouped by board, with sizes `node_counts`."""
        self._store, self._problem = store, problem
        self._anchored = bool(problem.priors.all())
        self._node_starts = starts = np.concatenate([[0], node_counts.cumsum()])
        point = store.arrays.weights[problem.nodes]
        self._node_positions: Ints | slice = slice(None)  # indices of the weights in `_point`
        self._blocks: list[tuple[ParameterBlock, Ints]] = []
        if blocks:  # each board's block values follow its weights
            node_boards = np.repeat(np.arange(len(node_counts)), node_counts)
            value_boards = [node_boards, *(block.board_positions for block in blocks)]
            board_positions = np.concatenate(value_boards)
            order = board_positions.argsort(kind="stable")
            point = np.concatenate([point, *(block.get_values() for block in blocks)])[order]
            starts = board_positions[order].searchsorted(np.arange(len(starts)))
            ends = np.cumsum(list(map(len, value_boards)))
            positions = np.split(order.argsort(kind="stable"), ends)
            self._node_positions = positions[0]
            self._blocks = list(zip(blocks, positions[1:], strict=False))
        super().__init__(point, starts, amplifications)
        self._anderson.segments["is_nonconvex"] = np.diff(starts) > node_counts  # has block values
        self._has_nodes = node_counts > 0  # a segment may hold only block values
        self._image = point.copy()
        self._corrections: dict[int, MultilevelCorrection] = {}
        self._sweep_amplifications: dict[int, float] = {}  # from before each correction
        self._previous_errors: dict[int, float] = {}  # `min_error` at the last rate estimate

    def _compute_image(self, active: Ints) -> Floats:
        problem, starts = self._problem, self._node_starts
        weights = self._image[self._node_positions]
        _sweep_boards(self._store.arrays, problem, starts, active, weights, self._imbalances)
        for block, positions in self._blocks:
            self._image[positions] = block.compute_image(active)
        if self._corrections:
            for index in self._corrections.keys() & active.tolist():
                self._corrections[index].correct_weights(weights[starts[index] : starts[index + 1]])
                self._imbalances[index] = 0.0
        if not self._anchored:
            self._imbalances[:] = 0.0
        balance_components(weights, problem.components, problem.priors, problem.mle)
        if self._blocks:  # otherwise `weights` is a view
            self._image[self._node_positions] = weights
        return self._image

    def _run_iteration(self, active: Ints, tol: float) -> None:
        super()._run_iteration(active, tol)
        weights, nodes = self._point[self._node_positions], self._problem.nodes
        _scatter_boards(self._store.arrays.weights, nodes, self._node_starts, active, weights)
        for block, positions in self._blocks:
            block.set_values(self._point[positions], active)
        if self._anchored:
            active = active[self._progress["stage_iterations"][active] % _RATE_INTERVAL == 0]
        for index in active.tolist():
            if index not in self._corrections and self._needs_aggregation(index, tol):
                self._add_correction(index)

    def _get_amplifications(self) -> Floats:
        """Return those of sweeps alone, since the next solver starts with no correction."""
        amplifications = super()._get_amplifications().copy()
        for index, amplification in self._sweep_amplifications.items():
            amplifications[index] = amplification
        return amplifications

    def _needs_aggregation(self, index: int, tol: float) -> bool:
        progress = self._progress[index]
        if progress["converged"]:
            return not self._anchored
        if progress["stage_iterations"] % _RATE_INTERVAL:
            return False
        error, previous_error = float(progress["min_error"]), self._previous_errors.get(index)
        self._previous_errors[index] = error
        if previous_error is None or not error > tol:
            return False
        rate = math.log(previous_error / error) / _RATE_INTERVAL
        return math.log(error / tol) > _AGGREGATION_THRESHOLD * rate

    def _add_correction(self, index: int) -> None:
        # Imported on demand, because SciPy is slow to import.
        from streamrank.model.solvers.correction import MultilevelCorrection

        problem, span = self._problem, slice(*self._node_starts[index : index + 2])
        board_problem = problem._replace(
            boards=problem.boards[index : index + 1],
            nodes=problem.nodes[span],
            components=problem.components[span],
            priors=problem.priors[span],
        )
        self._corrections[index] = MultilevelCorrection(self._store, board_problem)
        self._sweep_amplifications[index] = self._anderson.segments["amplification"][index]
        self._restart_stage(index)


@jit_no_alloc
def _sweep_boards(
    arrays: StoreArrays,
    problem: RankingProblem,
    starts: Ints,
    active: Ints,
    image: Floats,
    imbalances: Floats,
) -> None:
    for index in active:
        start, end = starts[index], starts[index + 1]
        boards, nodes = problem.boards[index : index + 1], problem.nodes[start:end]
        components, priors = problem.components[start:end], problem.priors[start:end]
        board_problem = RankingProblem(boards, nodes, components, priors, problem.mle)
        imbalances[index] = run_sweep(arrays, board_problem, image[start:end])


@jit_no_alloc
def _scatter_boards(
    weights: Floats, nodes: Ints, starts: Ints, active: Ints, values: Floats
) -> None:
    for index in active:
        start, end = starts[index], starts[index + 1]
        scatter_weights(weights, nodes[start:end], values[start:end])
