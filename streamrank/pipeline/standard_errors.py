"""Recomputes standard errors on a background thread, within a fraction of the elapsed time."""

import atexit
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, replace

from streamrank.boards import BoardSet, RankedBoard
from streamrank.common.array_types import Ints
from streamrank.model.covariance_budget import compute_covariance_limit
from streamrank.model.uncertainty import CovarianceInput, Uncertainty, estimate_uncertainty

_POLL_INTERVAL_SECONDS = 0.05
_MAX_JOB_BOARDS, _MAX_JOB_ENTRIES = 50, 200_000  # small boards share one job
_MAX_INLINE_ITEMS, _MAX_INLINE_ENTRIES = 400, 200_000  # about 10 ms, which is less than a job
_MAX_EXIT_ENTRIES = 5_000_000  # a larger board would delay the shutdown by seconds
# Unless it is urgent, a job waits this many times longer than `share` requires, up to a limit.
_DEFERRAL_FACTOR, _MAX_DEFERRAL_SECONDS = 10, 30.0
_EXIT_TIMEOUT_SECONDS = 10.0  # per board: an ill-conditioned one can take minutes at any size


@dataclass(frozen=True)
class _RefreshJob:
    start: float
    boards: dict[str, tuple[RankedBoard, Ints]]  # except those that were refreshed inline since
    thread: "_StandardErrorThread"


class StandardErrorRefresher:
    """The background thread reads only copies. The caller's thread stores the results."""

    def __init__(self, boards: BoardSet, share: float, clock: Callable[[], float]) -> None:
        self._boards, self._share, self._clock = boards, share, clock
        self._stale: dict[str, None] = {}  # in first-in, first-out order
        self._job: _RefreshJob | None = None
        self._next_job_time = self._deferred_job_time = -math.inf
        self._is_urgent = False  # of any stale board
        self._names: set[str] = set()  # of all boards that were ever stale

    @property
    def due_time(self) -> float:
        """The time on `clock` at which to collect results or start a job, or infinity."""
        if self._job:
            is_done = self._job.thread.future.done()
            return self._clock() + (0.0 if is_done else _POLL_INTERVAL_SECONDS)
        if not self._stale:
            return math.inf
        return self._next_job_time if self._is_urgent else self._deferred_job_time

    def mark_stale(self, names: Iterable[str], is_urgent: bool = True) -> None:
        """Record that the scores of the boards `names` have changed.

        `is_urgent` is False if they have changed little, and may change again soon.
        """
        if self._share:
            self._is_urgent = is_urgent or (self._is_urgent and bool(self._stale))
            self._stale.update(stale := dict.fromkeys(names))
            self._is_urgent |= not self._names.issuperset(stale)
            self._names.update(stale)

    def refresh_if_small(self, name: str) -> None:
        """Refresh a stale board on the caller's thread, if it is small and has converged."""
        if name not in self._stale or not (board := self._boards[name]).is_exact:
            return
        if len(board) <= _MAX_INLINE_ITEMS and board.entry_count <= _MAX_INLINE_ENTRIES:
            nodes, inputs = self._build_input(board)
            board.set_uncertainty(nodes, estimate_uncertainty(inputs))
            del self._stale[name]
            if self._job:
                self._job.boards.pop(name, None)

    def refresh_remaining(self) -> list[str]:
        """Refresh all but the slowest boards now, and return those whose `se` has changed."""
        if self._job:
            self._job.thread.cancelled.set()
            self.mark_stale(self._job.boards)
            self._job = None
        names = [n for n in self._stale if self._boards[n].entry_count <= _MAX_EXIT_ENTRIES]
        self._stale.clear()
        return [name for name in names if self._try_refresh(self._boards[name])]

    def start_job(self) -> None:
        """Start a background job for the first stale boards, if one is due."""
        if self._job or not self._stale or self._clock() < self.due_time:
            return
        start, inputs, entry_count = self._clock(), {}, 0
        boards: dict[str, tuple[RankedBoard, Ints]] = {}
        while self._stale and len(boards) < _MAX_JOB_BOARDS and entry_count < _MAX_JOB_ENTRIES:
            board = self._boards[next(iter(self._stale))]
            del self._stale[board.name]
            nodes, inputs[board.name] = self._build_input(board)
            boards[board.name] = board, nodes
            entry_count += board.entry_count
        thread = _StandardErrorThread(inputs)
        self._job = _RefreshJob(start, boards, thread)
        weakref.finalize(self._job, thread.cancelled.set)  # a task is discarded after an error
        thread.start()

    def collect_results(self) -> list[str]:
        """Store a finished job's results, and return the boards whose `se` has changed."""
        if not (job := self._job) or not job.thread.future.done():
            return []
        self._job, refreshed = None, []
        seconds = (self._clock() - job.start) / self._share
        self._next_job_time = job.start + seconds
        deferral = min(_DEFERRAL_FACTOR * seconds, _MAX_DEFERRAL_SECONDS)
        self._deferred_job_time = job.start + max(seconds, deferral)
        for name, (board, nodes) in job.boards.items():
            if self._boards[name] is board:
                board.set_uncertainty(nodes, job.thread.future.result()[name])
                refreshed.append(name)
            else:  # compaction has renumbered the nodes
                self.mark_stale([name])
        return refreshed

    def _build_input(self, board: RankedBoard) -> tuple[Ints, CovarianceInput]:
        nodes, inputs = board.build_covariance_input()
        max_bytes = compute_covariance_limit(len(self._names), board.entry_count)
        return nodes, replace(inputs, max_covariance_bytes=max_bytes)

    def _try_refresh(self, board: RankedBoard) -> bool:
        """Compute the board's `se`. After a timeout, keep the old values and return False."""
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        nodes, inputs = self._build_input(board)
        inputs = replace(inputs, is_cancelled=lambda: time.monotonic() > deadline)
        try:
            uncertainty = estimate_uncertainty(inputs)
        except CancelledError:
            return False
        board.set_uncertainty(nodes, uncertainty)
        return True


class _StandardErrorThread(threading.Thread):
    """Computes standard errors. After `cancelled` is set, it ends within one matrix operation."""

    def __init__(self, inputs: dict[str, CovarianceInput]) -> None:
        # The interpreter joins non-daemon threads before `atexit` handlers could cancel them.
        super().__init__(name="se", daemon=True)
        self.cancelled = threading.Event()
        self.future: Future[dict[str, Uncertainty]] = Future()
        self._inputs = inputs

    def run(self) -> None:
        try:
            results = {
                name: estimate_uncertainty(replace(inputs, is_cancelled=self.cancelled.is_set))
                for name, inputs in self._inputs.items()
            }
        except Exception as error:
            if not self.cancelled.is_set():  # the traceback would keep the inputs in memory
                self.future.set_exception(error)
        else:
            self.future.set_result(results)
        finally:
            self._inputs.clear()


@atexit.register
def _stop_background_threads() -> None:
    """Join the threads before OpenBLAS unmaps its buffers at exit, which would crash them."""
    threads = [t for t in threading.enumerate() if isinstance(t, _StandardErrorThread)]
    for thread in threads:
        thread.cancelled.set()
    for thread in threads:
        thread.join()
