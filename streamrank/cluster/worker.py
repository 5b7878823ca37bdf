"""The object in each Ray actor: a shard, and the reader of its partitions of the input."""

import math
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from streamrank.boards.hidden_marks import HiddenMarks
from streamrank.cluster.deduplication import ClaimResolver
from streamrank.cluster.messages import ShardChanges, T
from streamrank.cluster.shard import Shard, ShardConfig
from streamrank.common.errors import RegistryUnavailableError
from streamrank.formats.deserializer import Deserializer
from streamrank.formats.messages import Message
from streamrank.formats.progress import OffsetRun, StartCutoff, create_run
from streamrank.formats.records import Records
from streamrank.pipeline.decoder_pause import DecoderPause
from streamrank.pipeline.event_time import compute_time_caps
from streamrank.pipeline.protocols import BufferedSource, Offsets, ReplayableSource
from streamrank.pipeline.steps import add_pending_lag
from streamrank.pipeline.task import LocalTask, TaskOptions
from streamrank.pipeline.view import IngestStats
from streamrank.state import State

_STEP_SECONDS = 0.1  # maximum time between two reports during a backlog
_GAP_SECONDS = 0.005  # a longer gap in the input ends a step
_MAX_DEAD_LETTERS = 10_000

WorkerInput = tuple[ReplayableSource, Mapping[str, Deserializer]]  # deserializers by topic
WorkerSourceOpener = Callable[[], AbstractContextManager[WorkerInput]]


@dataclass(frozen=True)
class PartitionProgress:
    """The offset up to which a worker has counted one partition."""

    topic: str
    partition: int
    next_offset: int
    run: OffsetRun


@dataclass(frozen=True)
class WorkerReport:
    """The result of one step of a worker."""

    progress: list[PartitionProgress]  # in the order of reading
    dead_letters: list[Message]
    mark_changes: HiddenMarks
    time_range: tuple[float, float]  # timestamps of the oldest and the newest record
    changes: ShardChanges
    ingest_stats: IngestStats  # since the worker started
    lag: Offsets
    at_end: bool
    finished_run_count: int
    resident_bytes: int
    registry_error: str | None  # set while the worker waits for the schema registry

    @property
    def has_lag(self) -> bool:
        return _has_lag(self.lag)


class Worker:
    """The caller must not make concurrent calls that change the counts."""

    _shard: Shard
    _task: LocalTask
    _source: ReplayableSource

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._decoder_pause = DecoderPause()
        self._registry_error: str | None = None
        self._prefetched: Sequence[Records] = ()
        self._remaining: Sequence[Records] = ()  # read from the source, but not counted yet

    def call_shard(self, method: Callable[..., T], *arguments: Any) -> T:
        return method(self._shard, *arguments)

    def get_address(self) -> str:
        return f"process {os.getpid()} on {socket.gethostname()}"

    def load_shard(
        self, config: ShardConfig, resolver: ClaimResolver | None, state: State | None
    ) -> None:
        if state:  # copied, since Ray delivers read-only arrays and kernels expect writable ones
            state = State(state.meta, {name: np.array(a) for name, a in state.arrays.items()})
        self._shard = Shard(config, resolver, state, time.time())

    def open_source(
        self,
        opener: WorkerSourceOpener,
        offsets: Offsets,
        cutoffs: Sequence[StartCutoff],
        options: TaskOptions,
    ) -> tuple[Offsets, WorkerReport]:
        """Open the source at `offsets`. Return the start offsets and an initial report."""
        source, deserializers = self._stack.enter_context(opener())
        self._task = LocalTask(self._shard.boards, options, deserializers=deserializers)
        self._source = source
        self._buffered_source = source if isinstance(source, BufferedSource) else None
        return source.resume_topics(offsets, cutoffs), self._run_step(lambda: ())

    def start_new_topics(self) -> tuple[Offsets, list[StartCutoff], WorkerReport]:
        return *self._source.start_new_topics(), self._run_step(lambda: ())

    def wait_for_input(self, timeout: float) -> bool:
        """Wait for input and buffer it for `ingest_records`, without changing any count."""
        if self._remaining:  # the schema registry is unavailable
            time.sleep(min(timeout, _STEP_SECONDS))
            return True
        self._prefetched = self._prefetched or self._source.read(timeout)
        return bool(self._prefetched)

    def ingest_records(self) -> WorkerReport:
        """Count the available records, for at most one step."""

        def read_batch() -> Sequence[Records]:
            prefetched, self._prefetched = self._prefetched, ()
            return prefetched or self._source.read(_GAP_SECONDS)

        return self._run_step(read_batch)

    def replay_runs(self, runs: list[OffsetRun], timeout: float) -> WorkerReport:
        """Count a prefix of `runs`, and no records beyond them."""
        pending_runs = deque(runs)
        return self._run_step(
            lambda: self._source.replay_runs(pending_runs, timeout) if pending_runs else (),
            lambda: len(runs) - len(pending_runs),
        )

    def _run_step(
        self, read: Callable[[], Sequence[Records]], count_finished: Callable[[], int] = int
    ) -> WorkerReport:
        progress: list[PartitionProgress] = []
        dead_letters: list[Message] = []
        oldest, newest = math.inf, -math.inf
        deadline = time.monotonic() + _STEP_SECONDS
        while batch := self._remaining or read():
            self._remaining = batch
            if self._decoder_pause.is_waiting:
                time.sleep(_STEP_SECONDS)
                break
            if self._buffered_source:
                self._task.decode_ahead(self._buffered_source.peek_records())
            try:
                step = self._task.ingest_step(batch, time.time())
            except RegistryUnavailableError as error:
                self._decoder_pause.record_failure(error)
                self._registry_error = str(error)
                break
            self._decoder_pause.record_success()
            self._remaining, self._registry_error = step.remaining, None
            dead_letters += step.dead_letters
            for records in step.ingested:
                position = records.topic, records.partition, records.next_offset
                progress.append(PartitionProgress(*position, create_run(records)))
                time_caps = compute_time_caps(records, time.time())
                oldest = float(time_caps.min(initial=oldest))
                newest = float(time_caps.max(initial=newest))
            has_lag = bool(self._remaining) or _has_lag(self._source.get_lag())
            is_full = len(dead_letters) >= _MAX_DEAD_LETTERS
            if not has_lag or is_full or time.monotonic() >= deadline:
                break
        return WorkerReport(
            progress,
            dead_letters,
            self._task.drain_mark_changes(),
            (oldest, newest),
            self._shard.drain_changes(),
            self._task.view.ingest_stats,
            add_pending_lag(self._source.get_lag(), self._remaining),
            self._source.is_at_end() and not self._remaining,
            0 if self._remaining else count_finished(),
            psutil.Process().memory_info().rss,
            self._registry_error,
        )


def _has_lag(lag: Offsets) -> bool:
    return any(any(partitions.values()) for partitions in lag.values())
