"""The status of a running service. The service writes it, and any thread may read it."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from streamrank.pipeline.protocols import Offsets
from streamrank.pipeline.roles import Role, validate_transition
from streamrank.pipeline.view import TaskView

_INITIAL_STAGE_SECONDS = {"read": 0.0, "send": 0.0, "checkpoint": 0.0}  # the task times the rest


class WriteStatistics(NamedTuple):
    """Totals for checkpoints or for checkpoint copies."""

    write_count: int = 0
    last_time: float = 0.0  # epoch seconds
    last_bytes: int = 0

    def add_write(self, byte_count: int) -> "WriteStatistics":
        return WriteStatistics(self.write_count + 1, time.time(), byte_count)


@dataclass
class ServiceCounters:
    """Totals since the process started. They survive reconnections."""

    stage_seconds: dict[str, float] = field(default_factory=_INITIAL_STAGE_SECONDS.copy)
    checkpoints: WriteStatistics = field(default_factory=WriteStatistics)
    copies: WriteStatistics = field(default_factory=WriteStatistics)
    restores: Counter[str] = field(default_factory=lambda: Counter(checkpoint=0, copy=0))
    checkpoint_failures: int = 0
    interruptions: int = 0

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.stage_seconds[stage] += time.perf_counter() - start


@dataclass
class ServiceStatus:
    view: Callable[[], TaskView] = TaskView  # returns the task's latest immutable view
    role: Role = Role.RESTORING
    broker_reachable: bool = True
    commit_stalled: bool = False
    memory_paused: bool = False
    decoder_paused: bool = False  # the schema registry is unavailable
    memory_limit: int = 0  # bytes; 0 for no limit
    lag: Offsets = field(default_factory=dict)  # replaced on update, never mutated
    offset_total: int | None = None  # sum of the next offsets to read, in the unit of `lag`
    counters: ServiceCounters = field(default_factory=ServiceCounters)

    @property
    def ready(self) -> bool:
        role = self.role
        is_committing = role is Role.LEADING and not self.commit_stalled
        return self.broker_reachable and (is_committing or role is Role.STANDBY)

    @property
    def leader(self) -> bool:
        return self.role in (Role.LEADING, Role.DRAINING)

    @property
    def stopping(self) -> bool:
        return self.role in (Role.DRAINING, Role.STOPPING)

    def set_role(self, role: Role) -> None:
        """Change the role. Raise RuntimeError if the transition table does not allow it."""
        validate_transition(self.role, role)
        self.role = role
