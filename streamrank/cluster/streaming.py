"""Adapts the workers to the service's source and task interfaces.

Workers count events only during `ShardedSource.read` and `replay_runs`. Between those
calls every shard is exactly at the task's offsets, and so is each snapshot and checkpoint.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from streamrank.boards.hidden_marks import HiddenMarks, merge_marks
from streamrank.cluster.boards import ShardedBoardSet
from streamrank.cluster.shard import ShardConfig
from streamrank.cluster.worker import PartitionProgress, Worker, WorkerInput, WorkerReport
from streamrank.cluster.worker_pool import WorkerPool
from streamrank.common.errors import RegistryUnavailableError
from streamrank.formats.progress import OffsetRun, StartCutoff
from streamrank.pipeline.decoder_pause import DecoderPause
from streamrank.pipeline.protocols import Offsets, ReplayableSource
from streamrank.pipeline.steps import StepResult
from streamrank.pipeline.task import BaseTask, TaskOptions
from streamrank.pipeline.view import IngestStats, merge_ingest_stats
from streamrank.state import State

# Opens the source for worker i of n. It is serialized and called in that worker.
SourceOpener = Callable[[tuple[int, int]], AbstractContextManager[WorkerInput]]

_INPUT_TIMEOUT_SECONDS = 1.0
_MAX_RUNS_PER_CALL = 1000


class ShardedTask(BaseTask):
    """A task whose batches hold PartitionProgress instead of records."""

    def __init__(
        self, config: ShardConfig, pool: WorkerPool, options: TaskOptions, state: State | None
    ) -> None:
        self.pool, self.options = pool, options
        self._sharded = ShardedBoardSet(config, pool)
        super().__init__(self._sharded, options)
        self.resident_bytes = [0] * len(pool)  # by worker
        self._worker_stats = [IngestStats()] * len(pool)
        self._registry_errors: list[str | None] = [None] * len(pool)
        self._decoder_pause = DecoderPause()  # only logs, since Ray keeps the workers' logs
        self._pending_reports: list[WorkerReport] = []
        self._mark_changes: HiddenMarks = {}
        if state:
            self.load_meta(state.meta)
            self.load_history(state)

    def receive_report(self, worker: int, report: WorkerReport) -> None:
        self._sharded.record_changes(worker, report.changes)
        self._worker_stats[worker] = report.ingest_stats
        self.resident_bytes[worker] = report.resident_bytes
        if report.progress:
            self._pending_reports.append(report)
        merge_marks(self._mark_changes, report.mark_changes.items())
        self._registry_errors[worker] = report.registry_error
        if error := next(filter(None, self._registry_errors), None):
            self._decoder_pause.record_failure(RegistryUnavailableError(error))
        else:
            self._decoder_pause.record_success()
        self.has_paused_decoder = self._decoder_pause.is_paused

    def drain_mark_changes(self) -> HiddenMarks:
        changes, self._mark_changes = self._mark_changes, {}
        return changes

    def ingest_step(
        self, batch: Sequence[Any], now: float, free_bytes: float = math.inf
    ) -> StepResult:
        """Record the progress in `batch`, whose events the workers have already counted."""
        reports, self._pending_reports = self._pending_reports, []
        self._advance_offsets(batch)
        if time_ranges := [report.time_range for report in reports if report.changes.newest_times]:
            oldest, newest = zip(*time_ranges, strict=True)
            self._track_ingested_events(min(oldest), max(newest), now)
        self.view = replace(self.view, ingest_stats=merge_ingest_stats(self._worker_stats))
        dead_letters = [message for report in reports for message in report.dead_letters]
        return StepResult(batch, (), dead_letters)


class ShardedSource(ReplayableSource):
    """Worker i of n reads the partitions p with p % n == i."""

    def __init__(self, get_task: Callable[[], ShardedTask], opener: SourceOpener) -> None:
        """Create the source. `get_task` is not called before `resume_topics`."""
        self._get_task, self._opener = get_task, opener
        self._latest_reports: dict[int, WorkerReport] = {}
        self._waiting_workers: dict[Any, int] = {}  # object reference → worker index
        self._runs: list[list[OffsetRun]] = []  # each worker's remaining runs

    def seek(self, offsets: Offsets) -> Offsets:
        return {**self.resume_topics(offsets, ()), **self.start_new_topics()[0]}

    def resume_topics(self, offsets: Offsets, cutoffs: Sequence[StartCutoff]) -> Offsets:
        self._task = task = self._get_task()
        self._pool, size = task.pool, len(task.pool)
        openers = [partial(self._opener, (index, size)) for index in range(size)]
        calls = [(opener, offsets, cutoffs, task.options) for opener in openers]
        starts, reports = zip(*self._pool.call_workers(Worker.open_source, calls), strict=True)
        self._record_reports(dict(enumerate(reports)))
        return _merge_offsets(starts)

    def start_new_topics(self) -> tuple[Offsets, list[StartCutoff]]:
        results = self._pool.call_workers(Worker.start_new_topics, [()] * len(self._pool))
        starts, cutoffs, reports = zip(*results, strict=True)
        self._record_reports(dict(enumerate(reports)))
        return _merge_offsets(starts), list(chain.from_iterable(cutoffs))

    def read(self, timeout: float) -> Sequence[Any]:
        """Collect one step from each idle worker. One that waits for input blocks no other."""
        pool, waiting, deadline = self._pool, self._waiting_workers, time.monotonic() + timeout
        while True:
            if waiting:
                wait_seconds = deadline - time.monotonic() if len(waiting) == len(pool) else 0.0
                refs = pool.get_ready_refs(list(waiting), wait_seconds)
                pool.get_results(refs)
                for ref in refs:
                    del waiting[ref]
            idle = set(range(len(pool))).difference(waiting.values())
            calls = {worker: pool.submit_call(worker, Worker.ingest_records) for worker in idle}
            progress = self._collect_reports(calls)
            for worker in idle:
                report = self._latest_reports[worker]
                if not (report.progress and report.has_lag):
                    ref = pool.submit_call(worker, Worker.wait_for_input, _INPUT_TIMEOUT_SECONDS)
                    waiting[ref] = worker
            if progress or time.monotonic() >= deadline:
                return progress

    def replay_runs(self, runs: deque[OffsetRun], timeout: float) -> Sequence[Any]:
        """Replay one step on each worker. `runs` is cleared once all workers have finished."""
        pool, size = self._pool, len(self._pool)
        if not any(self._runs):
            self._runs = [[run for run in runs if run.partition % size == i] for i in range(size)]
        refs = {
            worker: pool.submit_call(worker, Worker.replay_runs, part[:_MAX_RUNS_PER_CALL], timeout)
            for worker, part in enumerate(self._runs)
            if part
        }
        progress = self._collect_reports(refs)
        for worker in refs:
            del self._runs[worker][: self._latest_reports[worker].finished_run_count]
        if not any(self._runs):
            runs.clear()
        return progress

    def get_lag(self) -> Offsets:
        return _merge_offsets([report.lag for report in self._latest_reports.values()])

    def is_at_end(self) -> bool:
        return all(report.at_end for report in self._latest_reports.values())

    def covers_backlog(self, offsets: Offsets) -> bool:
        return self.is_at_end()  # a worker is not at the end until it has counted what it read

    def close(self) -> None:
        """Do nothing: the sources close with the workers, which may still hold a checkpoint."""

    def _collect_reports(self, refs: dict[int, Any]) -> list[PartitionProgress]:
        results = self._pool.get_results(list(refs.values()))
        return self._record_reports(dict(zip(refs, results, strict=True)))

    def _record_reports(self, reports: dict[int, WorkerReport]) -> list[PartitionProgress]:
        self._latest_reports |= reports
        for worker, report in reports.items():
            self._task.receive_report(worker, report)
        return [entry for report in reports.values() for entry in report.progress]


def _merge_offsets(parts: Sequence[Offsets]) -> Offsets:
    merged: dict[str, dict[int, int]] = {}
    for part in parts:
        for topic, partitions in part.items():
            merged.setdefault(topic, {}).update(partitions)
    return merged
