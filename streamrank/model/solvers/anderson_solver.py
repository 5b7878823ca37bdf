"""The accelerated iteration and its convergence test, for one process and for a cluster."""

from abc import abstractmethod

import numpy as np

from streamrank.common.array_types import Floats, Ints, RecordArray
from streamrank.common.jit import jit_no_alloc
from streamrank.model.rates import MAX_ITEM_WEIGHT, MIN_ITEM_WEIGHT
from streamrank.model.solvers import anderson
from streamrank.model.solvers.iteration import BatchSolver

_MAX_OUT_OF_RANGE_ITERATIONS = 100
_PROGRESS_FACTOR = 0.9  # a smaller reduction of the error does not count as progress


class AndersonSolver(BatchSolver):
    """Accelerates a fixed-point map on a vector with one segment per board."""

    def __init__(self, point: Floats, starts: Ints, amplifications: Floats) -> None:
        super().__init__(np.diff(starts) > 0)
        self._point, self._starts = point, starts
        self._anderson = anderson.create_anderson(starts, amplifications)
        self._imbalances = np.zeros(len(amplifications))  # in units of the prior; 0 if unused

    @abstractmethod
    def _compute_image(self, active: Ints) -> Floats:
        """Apply the map to the `active` segments of `_point`, and set their `_imbalances`."""

    def _run_iteration(self, active: Ints, tol: float) -> None:
        state, point, limit = self._anderson, self._point, self.iteration_limit
        anderson.advance_segments(state, active, point, self._compute_image(active))
        _update_progress(self._progress, state, active, point, self._imbalances, tol, limit)

    def _get_amplifications(self) -> Floats:
        amplifications: Floats = self._anderson.segments["amplification"]
        return amplifications

    def _restart_stage(self, index: int) -> None:
        """Discard the history of the board at `index`, because its map has changed."""
        anderson.restart_segments(self._anderson, index, 1.0)
        progress = self._progress[index]
        progress["stage_iterations"], progress["converged"] = 0, False
        progress["min_error"] = progress["progress_error"] = np.inf


@jit_no_alloc
def _update_progress(
    table: RecordArray,
    state: anderson.AndersonState,
    active: Ints,
    point: Floats,
    imbalances: Floats,
    tol: float,
    stall_iterations: int,
) -> None:
    """Test each `active` board for convergence or a stall after an iteration."""
    for index in active:
        progress, segment = table[index], state.segments[index]
        progress.iterations += 1
        progress.stage_iterations += 1
        error = max(segment.error, imbalances[index] / 2)
        in_range = True
        for i in range(np.uint64(state.starts[index]), np.uint64(state.starts[index + 1])):
            in_range &= (point[i] > 10 * MIN_ITEM_WEIGHT) & (point[i] < MAX_ITEM_WEIGHT / 10)
        if in_range:
            progress.out_of_range_iterations = 0
        else:
            progress.out_of_range_iterations += 1
            error = max(error, 1.0)
        progress.min_error = min(progress.min_error, error)
        if error < _PROGRESS_FACTOR * progress.progress_error:
            progress.progress_error, progress.progress_iteration = error, progress.iterations
        # The amplification, and so the error estimate, is reliable only after 3 iterations.
        is_reliable = progress.stage_iterations >= 3 or error <= tol * 1e-6
        progress.converged = in_range and error <= tol and is_reliable
        progress.stalled = not progress.converged and (
            progress.out_of_range_iterations >= _MAX_OUT_OF_RANGE_ITERATIONS
            or progress.iterations - progress.progress_iteration >= stall_iterations
        )
        progress.residual, progress.error = segment.residual, error
