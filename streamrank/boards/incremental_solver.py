"""Incremental solving of a large board by relaxing residuals, and the bound on its error.

Small remaining steps imply a small error, apart from the overall scale, only if the graph mixes
quickly. The mixing test perturbs the weights and measures the convergence rate. Added counts only
improve connectivity, so the per-item limits from that test remain valid. For an item that is newer,
or outside the largest component, the limit uses only its anchor edge, which bounds its error
unconditionally.
"""

import time

import numpy as np

from streamrank.boards.base_board import SolveLimits
from streamrank.boards.board import Board
from streamrank.common.array_types import Ints
from streamrank.model.solvers import incremental
from streamrank.model.solvers.accelerated import build_problem
from streamrank.model.solvers.incremental import UNTRACKED, IncrementalProblem
from streamrank.model.solvers.sweep import balance_components, run_sweep, scatter_weights
from streamrank.snapshot import Convergence
from streamrank.storage.updates import label_components

MIN_INCREMENTAL_ENTRIES = 100_000
# Events per entry. For a larger batch, relaxation costs more than a few full sweeps.
_SMALL_BATCH, _MEDIUM_BATCH = 1 / 150, 1 / 20
_INITIAL_SWEEPS = 2  # full sweeps before relaxing a medium batch
_SWEEP_INTERVAL = 16  # medium batches; the others skip the sweeps if residuals can be pushed
_MIN_TOL = 1e-4  # below this, any change propagates to the whole graph
_MAX_ERROR_FACTOR = 7  # times `tol`; `converged` guarantees 10
_MIN_AMPLIFICATION, _MAX_AMPLIFICATION = 2.0, 4.0  # minimum assumed, maximum accepted
_MIN_SOLVES_BETWEEN_TESTS = 50  # when retractions or decay invalidate the mixing test
_MAX_ROUGH_ROUNDS = 20  # then a full iteration, for the slow modes that relaxation misses


class IncrementalSolver:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._event_count = -1  # at the last solve
        self._entries_at_test = 0  # at the last mixing test
        self._verified_landmark: float | None = None  # set if the mixing test passed
        self._amplification, self._stiffness = _MIN_AMPLIFICATION, np.inf
        self._prior = self._base_error = 0.0  # when tracking began
        self._round_count = self._failure_count = self._backoff_count = self._solve_count = 0
        self._needs_sweeps = False
        self._peak_flow = 0.0  # see `incremental.push_residuals`

    def register_batch(self, tol: float) -> bool:
        """Return whether the new events are few enough for `try_solve`. Call once per solve."""
        previous_count, self._event_count = self._event_count, int(self._board.record["events"])
        self._backoff_count, self._solve_count = self._backoff_count - 1, self._solve_count + 1
        events_per_entry = (self._event_count - previous_count) / self._board.entry_count
        self._needs_sweeps = events_per_entry > _SMALL_BATCH
        is_small = events_per_entry <= (_MEDIUM_BATCH if tol >= _MIN_TOL else _SMALL_BATCH)
        return previous_count >= 0 and is_small and self._backoff_count < 0

    def needs_mixing_test(self, tol: float) -> bool:
        options, board = self._board.options, self._board
        if tol < _MIN_TOL or options.position_bias or options.prior == "auto":
            return False
        is_expired = self._verified_landmark is not None and not self._is_mixing_verified
        is_retest_due = is_expired and self._solve_count >= _MIN_SOLVES_BETWEEN_TESTS
        return is_retest_due or board.entry_count > 2 * self._entries_at_test

    def perturb_weights(self) -> None:
        board, nodes = self._board, self._board.get_counted_nodes()
        board.store.arrays.weights[nodes] *= np.random.default_rng(0).uniform(0.9, 1.1, len(nodes))
        board.amplification, board.job = 1.0, None

    def record_mixing_test(self, amplification: float) -> None:
        """Record the `amplification` of the solve that followed `perturb_weights`."""
        board, store, nodes = self._board, self._board.store, self._board.get_all_nodes()
        self._entries_at_test, self._solve_count = board.entry_count, 0
        self._verified_landmark = None
        if board.convergence.converged and amplification <= _MAX_AMPLIFICATION:
            labels = np.empty(len(nodes), np.int32)
            label_components(store.arrays.items, nodes, store.scratch, labels)
            in_largest_component = labels == np.bincount(labels).argmax()
            self._stiffness = self._start_tracking(in_largest_component.astype(np.int8))
            self._amplification = max(amplification, _MIN_AMPLIFICATION)
            self._verified_landmark, board.record["has_decreased"] = board.record["landmark"], False

    def resume_tracking(self, tol: float, is_rough: bool) -> None:
        """Start tracking residuals after a full solve, if a later `try_solve` can use them."""
        size = len(self._board) + self._board.options.no_choice
        if self._is_mixing_verified and tol >= _MIN_TOL and self._board.convergence.converged:
            self._start_tracking(np.full(size, -1, np.int8))
        elif is_rough and not self._is_mixing_verified:
            self._start_tracking(np.ones(size, np.int8))

    def try_solve(self, limits: SolveLimits, deadline: float) -> bool:
        """Update the scores incrementally. Return False if a full solve is required."""
        tol, max_passes, rough_tol = limits
        board, record = self._board, self._board.record
        if record["stale"] or record["residual_mode"] == UNTRACKED:
            return False
        self._round_count += 1
        is_verified = self._is_mixing_verified and tol >= _MIN_TOL
        if not is_verified and (rough_tol is None or self._round_count > _MAX_ROUGH_ROUNDS):
            return False
        problem = self._build_problem()
        can_push = is_verified and not problem.mle and not board.store.get_count("sets")
        if self._needs_sweeps and not (can_push and self._round_count % _SWEEP_INTERVAL):
            self._run_full_sweeps(problem)
        arrays = board.store.arrays
        # Decay increases the prior relative to the stored counts, which the residuals omit.
        untracked_error = self._base_error + 4 * abs(problem.prior / self._prior - 1)
        threshold = (_MAX_ERROR_FACTOR - 1) * tol / self._amplification
        if rough_tol and not is_verified:
            threshold = rough_tol
        queue = np.empty(len(problem.nodes), np.uint32)
        budget, pass_count = 4 * board.entry_count, 0
        while True:
            queue_length = incremental.find_active_items(arrays, problem, threshold, queue)
            is_over_limit = pass_count == max_passes or time.monotonic() >= deadline
            must_stop = pass_count > 0 and is_over_limit
            if not queue_length or must_stop:
                break
            budget -= incremental.count_set_updates(arrays, queue[:queue_length], budget)
            if budget < 0:
                self._failure_count += 1
                self._backoff_count = 2**self._failure_count
                return False
            if can_push:
                budget -= self._push_residuals(problem, queue[:queue_length])
            else:
                budget -= incremental.balance_items(arrays, problem, queue[:queue_length])
            pass_count += 1
        max_step, residual_sum = incremental.summarize_residuals(arrays, problem)
        scale_error = abs(residual_sum) / self._stiffness
        error = self._amplification * max_step + scale_error + untracked_error
        converged = bool(is_verified and error <= _MAX_ERROR_FACTOR * tol)
        if is_verified and not converged and not must_stop:
            return False
        board.convergence = Convergence(converged, pass_count, float(max_step) / 2, float(error))
        board.job, record["pending_batch"], self._failure_count = None, 0, 0
        return True

    @property
    def _is_mixing_verified(self) -> bool:
        record = self._board.record
        return bool(self._verified_landmark == record["landmark"] and not record["has_decreased"])

    def _build_problem(self) -> IncrementalProblem:
        board, mle = self._board, self._board.options.estimator == "asr-mle"
        prior = board.prior / board.scale
        return IncrementalProblem(board.get_all_nodes(), board.store.limits, prior, mle)

    def _push_residuals(self, problem: IncrementalProblem, queue: Ints) -> int:
        arrays = self._board.store.arrays
        cost, self._peak_flow = incremental.push_residuals(arrays, problem, queue, self._peak_flow)
        if self._needs_sweeps:
            incremental.balance_scale(arrays, problem)
        return cost

    def _run_full_sweeps(self, problem: IncrementalProblem) -> None:
        """Absorb most of a medium batch with full sweeps, then recompute the residuals."""
        self._board.repack_store()
        board, arrays, boards = self._board, self._board.store.arrays, np.array([self._board.index])
        nodes, scales = board.get_counted_nodes(), np.array([board.scale])
        sweep_problem = build_problem(board.store, boards, nodes, scales, problem.mle)
        weights = np.empty(len(sweep_problem.nodes))
        for _ in range(_INITIAL_SWEEPS):
            run_sweep(arrays, sweep_problem, weights)
            balance_components(weights, sweep_problem.components, sweep_problem.priors, problem.mle)
            scatter_weights(arrays.weights, sweep_problem.nodes, weights)
        verified_flags = np.full(len(problem.nodes), -1, np.int8)
        incremental.recompute_residuals(arrays, boards, problem, verified_flags)

    def _start_tracking(self, verified_flags: np.typing.NDArray[np.int8]) -> float:
        board, problem = self._board, self._build_problem()
        arrays, boards = board.store.arrays, np.array([board.index])
        stiffness = incremental.recompute_residuals(arrays, boards, problem, verified_flags)
        mode = incremental.TRACKED_MLE if problem.mle else incremental.TRACKED_ASR
        board.record["residual_mode"] = mode
        self._prior, self._base_error, self._round_count = problem.prior, board.convergence.error, 0
        self._peak_flow = 0.0
        return stiffness
