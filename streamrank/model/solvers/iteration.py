"""The iteration loop of every solver: budgets, deadlines, stopping and traces.

Boards are solved in batches, since a call costs more than a small board's sweep. They share only
the calls: each has its own error estimate and result, and stops independently.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints, RecordArray, create_record_dtype
from streamrank.common.jit import jit_kernel
from streamrank.snapshot import Convergence, Trace

_PROGRESS = create_record_dtype(
    iterations="i8",
    residual="f8",  # of the last iteration
    error="f8",
    stage_iterations="i8",  # since the board's map last changed
    min_error="f8",  # since then
    progress_error="f8",  # at the last iteration that made progress
    progress_iteration="i8",
    out_of_range_iterations="i8",  # consecutive
    converged="?",
    stalled="?",
)


class SolveResult(NamedTuple):
    """The outcome of `BatchSolver.run` for one board."""

    convergence: Convergence
    stalled: bool  # further iterations on the same counts would not converge
    amplification: float  # the largest observed ratio of error to step
    trace: Trace


class BatchSolver(ABC):
    """Iterates on a batch of boards. Each board can pause and resume."""

    # The default budget of a run. A board that makes no progress for as long has stalled.
    iteration_limit: int

    def __init__(self, has_nodes: Flags) -> None:
        """Create a solver for `len(has_nodes)` boards. A board without nodes is never iterated."""
        self._has_nodes = has_nodes
        self._progress = np.zeros(len(has_nodes), _PROGRESS)
        self._progress["min_error"] = self._progress["progress_error"] = np.inf
        self._traces: dict[int, Floats] = {}  # of the paused boards

    def run(
        self, indices: Sequence[int], tol: float, max_iterations: int | None, deadline: float
    ) -> list[SolveResult]:
        """Iterate until each board at `indices` (ascending) has converged to `tol` or stalled.

        Stop sooner after `max_iterations`, or when `time.monotonic()` passes `deadline`.
        """
        requested = np.array(indices, np.int64)
        active = requested[self._has_nodes[requested]]
        converged, stalled = self._progress["converged"], self._progress["stalled"]
        board_indices, rows = [active[:0]], [np.empty((0, Trace.COLUMN_COUNT))]
        for _ in range(max_iterations or self.iteration_limit):
            if not len(active):
                break
            self._run_iteration(active, tol)
            board_indices.append(active)
            rows.append(_build_trace_rows(self._progress, active))
            active = active[~(converged[active] | stalled[active])]
            if time.monotonic() >= deadline:
                break
        return self._collect_results(requested, np.concatenate(board_indices), np.concatenate(rows))

    @abstractmethod
    def _run_iteration(self, active: Ints, tol: float) -> None:
        """Run one iteration on the `active` boards, and update their `_progress` records."""

    def _get_amplifications(self) -> Floats:
        return np.ones(len(self._progress))

    def _collect_results(
        self, indices: Ints, board_indices: Ints, rows: Floats
    ) -> list[SolveResult]:
        """Split this run's trace `rows` by `board_indices`, and build the results at `indices`."""
        order = board_indices.argsort(kind="stable")
        rows, ends = rows[order], board_indices[order].searchsorted(indices, "right").tolist()
        amplifications = self._get_amplifications()[indices].tolist()
        stalls = self._progress["stalled"][indices].tolist()
        results = []
        for index, start, end, stalled, amplification in zip(
            indices.tolist(), [0, *ends], ends, stalls, amplifications, strict=False
        ):
            trace = rows[start:end].copy()
            converged, _, residual, error = trace[-1].tolist() if end > start else (1, 0, 0.0, 0.0)
            if index in self._traces:
                trace = np.concatenate([self._traces.pop(index), trace])[-self.iteration_limit :]
            if not converged:
                self._traces[index] = trace
            convergence = Convergence(bool(converged), end - start, residual, error)
            results.append(SolveResult(convergence, stalled, amplification, Trace(trace)))
        return results


@jit_kernel
def _build_trace_rows(table: RecordArray, active: Ints) -> Floats:
    """Copy the fields of `Convergence` from the progress records of the `active` boards."""
    rows = np.empty((len(active), 4))
    for row in range(len(active)):
        progress = table[active[row]]
        rows[row, 0], rows[row, 1] = progress.converged, progress.iterations
        rows[row, 2], rows[row, 3] = progress.residual, progress.error
    return rows
