"""Samples the service's status once a second, so that a new page can chart the recent history."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Literal, Protocol

from streamrank.pipeline.protocols import Offsets
from streamrank.pipeline.view import TaskView

InstanceState = Literal["starting", "standby", "leader", "stopping"]

_HISTORY_SECONDS = 300
_LAG_WINDOW_SECONDS = 4


class ObservedService(Protocol):
    """The service state that the HTTP thread reads."""

    offset_total: int | None
    broker_reachable: bool
    memory_paused: bool
    lag: Offsets

    @property
    def view(self) -> Callable[[], TaskView]: ...
    @property
    def ready(self) -> bool: ...
    @property
    def leader(self) -> bool: ...
    @property
    def stopping(self) -> bool: ...


def get_instance_state(service: ObservedService) -> InstanceState:
    if not service.leader:
        if service.stopping:
            return "stopping"
        return "standby" if service.ready else "starting"
    view = service.view()
    has_counts = view.ingest_stats.events or (view.sizes and view.sizes.boards)
    return "starting" if has_counts and not view.snapshots else "leader"


class StatusHistory:
    def __init__(self, service: ObservedService) -> None:
        self._service = service
        self._readings: deque[dict[str, Any]] = deque(maxlen=_HISTORY_SECONDS)
        # (lag, offset_total) at each of the last readings
        self._lag_samples: deque[tuple[int, int]] = deque(maxlen=_LAG_WINDOW_SECONDS)

    def get_readings(self, since: float) -> list[dict[str, Any]]:
        return [reading for reading in self._readings if reading["time"] > since]

    @property
    def total_lag(self) -> int:
        return sum(sum(partitions.values()) for partitions in self._service.lag.values())

    def sample_lag(self) -> None:
        if (offset_total := self._service.offset_total) is None:
            self._lag_samples.clear()  # a restore makes the offsets jump
        else:
            self._lag_samples.append((self.total_lag, offset_total))

    def is_catching_up(self, is_pipe: bool) -> bool:
        """Return whether the lag exceeds the offsets read in the last _LAG_WINDOW_SECONDS.

        A pipe's lag covers only buffered input, so there it is whether the buffer never emptied.
        """
        lag, offset_total = self.total_lag, self._service.offset_total
        if not lag or offset_total is None or not self._lag_samples:
            return lag > 0
        if is_pipe:
            return all(sampled_lag for sampled_lag, _ in self._lag_samples)
        _, oldest_total = self._lag_samples[0]
        return lag > offset_total - oldest_total

    @asynccontextmanager
    async def run_sampler(self, app: object) -> AsyncIterator[None]:
        """Record readings for the lifespan of the ASGI application `app`."""
        task = asyncio.create_task(self._record_readings())
        yield
        task.cancel()

    async def _record_readings(self) -> None:
        previous, previous_time, error = self._service.view(), time.monotonic(), None
        while True:
            await asyncio.sleep(1)
            view, now = self._service.view(), time.monotonic()
            if error is None or view.snapshots is not previous.snapshots:
                errors = (snapshot.convergence.error for snapshot in view.snapshots.values())
                error = max(errors, default=None)
            stats, previous_stats = view.ingest_stats, previous.ingest_stats
            loss = stats.log_loss - previous_stats.log_loss
            predicted = stats.predicted - previous_stats.predicted
            rejected = sum(stats.rejected.values()) - sum(previous_stats.rejected.values())
            event_count, elapsed = stats.events - previous_stats.events, now - previous_time
            self.sample_lag()
            reading = {
                "time": time.time(),
                "throughput": max(event_count, 0) / elapsed,
                "rejection_rate": max(rejected, 0) / elapsed,
                "lag": self.total_lag,
                "error": error,
                "log_loss": loss / predicted if predicted > 0 else None,
            }
            self._readings.append(reading)
            previous, previous_time = view, now
