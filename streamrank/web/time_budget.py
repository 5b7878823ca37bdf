"""Limits the CPU time of query handling, which competes with ingest for the GIL."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_MAX_CREDIT_SECONDS = 0.1  # CPU time that a burst may use without delay


class CpuBudget:
    """A token bucket that limits the calling thread to `cpu_share` of one core."""

    def __init__(
        self,
        cpu_share: float,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self._cpu_share, self._clock, self._cpu_clock = cpu_share, clock, cpu_clock
        self._credit = _MAX_CREDIT_SECONDS
        self._balance: float | None = None

    def compute_delay(self, has_backlog: bool) -> float:
        """Return the seconds to wait before the next request: always 0 without a backlog."""
        balance = self._cpu_share * self._clock() - self._cpu_clock()
        if has_backlog and self._balance is not None:
            self._credit = min(self._credit + balance - self._balance, _MAX_CREDIT_SECONDS)
        else:
            self._credit = _MAX_CREDIT_SECONDS
        self._balance = balance
        return max(-self._credit / self._cpu_share, 0.0)


class ThrottledExecutor:
    """Runs jobs serially on a worker thread, with delays that limit it to `cpu_share` of a core."""

    def __init__(self, cpu_share: float) -> None:
        self.pending_count = 0  # includes the running job
        self._cpu_share = cpu_share
        self._lock = asyncio.Lock()
        self._next_start_time = 0.0

    async def run_job(
        self, job: Callable[[], T], before_start: Callable[[], Awaitable[None]] | None = None
    ) -> T:
        """Return the result of `job`. `before_start` runs after the wait; it raises to cancel."""
        self.pending_count += 1
        try:
            async with self._lock:
                await asyncio.sleep(self._next_start_time - time.monotonic())
                if before_start:
                    await before_start()
                return await asyncio.to_thread(self._run_timed, job)
        finally:
            self.pending_count -= 1

    def _run_timed(self, job: Callable[[], T]) -> T:
        start_time, cpu_start = time.monotonic(), time.thread_time()
        try:
            return job()
        finally:
            self._next_start_time = start_time + (time.thread_time() - cpu_start) / self._cpu_share
