"""The loop that moves records from a source through the task to a journal.

It first replays committed input without publishing, and stays caught up with the leader if there is
one. It publishes once the journal grants it the LEADING role.

An error ends the loop without a checkpoint, because checkpoints hold only committed input.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from streamrank.common.errors import RegistryUnavailableError, StreamrankError
from streamrank.formats.records import Records
from streamrank.monitoring.rejection_log import RejectionLog
from streamrank.monitoring.status import ServiceStatus
from streamrank.pipeline.decoder_pause import DecoderPause
from streamrank.pipeline.protocols import BufferedSource, Journal, Offsets, Source, StreamTask
from streamrank.pipeline.roles import Role
from streamrank.pipeline.steps import StepResult, add_pending_lag
from streamrank.service.background import CheckpointWriter, OutputBuffer
from streamrank.service.memory import MemoryBound

log = logging.getLogger(__name__)

_MAX_WAIT_SECONDS = 0.25  # bounds how long an idle loop takes to notice `stop`
_FETCH_WAIT_SECONDS = 0.1  # while there is lag, a shorter gap in the input does not count as idle
_OFFSETS_INTERVAL_SECONDS = 0.5  # after a round, before one that would commit only offsets
_FINAL_COMMIT_TIMEOUT_SECONDS = 25.0  # Kubernetes allows 30 s after SIGTERM


@dataclass
class ServiceLoop:
    """One thread calls `run`. Any thread may read `status` or set `stop`."""

    task: StreamTask
    source: Source
    journal: Journal
    writer: CheckpointWriter | None
    memory: MemoryBound
    status: ServiceStatus
    stop: threading.Event
    # Builds the task that a first leader starts from, or returns None once its argument is true.
    backfill: Callable[[Callable[[], bool]], StreamTask | None] | None = None

    def __post_init__(self) -> None:
        self._buffered_source = self.source if isinstance(self.source, BufferedSource) else None
        self._output = OutputBuffer(self.journal, self.status.counters)
        self._rejection_log = RejectionLog()
        self._decoder_pause = DecoderPause()
        self._pending: Sequence[Records] = ()  # returned by the source, but not counted yet
        self._required_bytes = 0  # for the first pending record, if it did not fit in memory

    def run(self, exit_at_end: bool) -> None:
        status = self.status
        try:
            status.view = lambda: self.task.view
            self._add_offsets(self.journal.resume_input(self.source, self.task.offsets))
            while self.journal.role is not Role.LEADING and not self.stop.is_set():
                self._run_follower_step()
            if self.journal.role is Role.LEADING and self._run_backfill():
                self._begin_leading()
                while not self.stop.is_set() and not (exit_at_end and self._is_at_end()):
                    self._run_leader_step()
                status.set_role(Role.DRAINING)
                self._drain_output()
                status.set_role(Role.STOPPING)
            else:
                status.set_role(Role.STOPPING)
                if self.writer and self._can_save_follower_state():
                    self.writer.is_done(timeout=None)
                    self.writer.save_state(self.writer.capture_state(self.task))
            stats = self.task.view.ingest_stats
            rejected_count = sum(stats.rejected.values())
            log.info("stopped after %d events, and %d invalid", stats.events, rejected_count)
        except BaseException:
            status.set_role(Role.FENCED)
            raise
        finally:
            view = self.task.view
            status.view = lambda: view  # releases the task's counts before they are rebuilt

    def _add_offsets(self, offsets: Offsets) -> None:
        for topic, start_offsets in offsets.items():
            self.task.offsets.setdefault(topic, {}).update(start_offsets)

    def _can_save_follower_state(self) -> bool:
        """Before the first leader's state exists, a checkpoint would be mistaken for it."""
        has_state = bool(self.task.offsets) and not self.backfill
        return has_state and self.journal.prepare_checkpoint(bool(self._pending))

    def _run_backfill(self) -> bool:
        """Count the backfill, if one is due. Return False if `stop` has interrupted it."""

        def should_stop() -> bool:
            self.journal.raise_pending_error()  # raises once another instance is elected
            return self.stop.is_set()

        if self.backfill:
            if (task := self.backfill(should_stop)) is None:
                return False
            task.offsets, self.task = self.task.offsets, task
        return True

    def _is_at_end(self) -> bool:
        return not self._pending and self.source.is_at_end()

    def _update_status(self) -> None:
        self.journal.raise_pending_error()
        status, offsets = self.status, self.task.offsets
        status.broker_reachable = self.journal.is_reachable
        status.commit_stalled = status.leader and self.journal.is_stalled
        status.lag = add_pending_lag(self.source.get_lag(), self._pending)
        status.offset_total = sum(sum(partitions.values()) for partitions in offsets.values())
        status.decoder_paused = self._decoder_pause.is_paused or self.task.has_paused_decoder
        status.memory_paused = self.memory.is_reached(self._required_bytes)

    def _can_ingest(self) -> bool:
        return not self.status.memory_paused and not self._decoder_pause.is_waiting

    def _run_follower_step(self) -> None:
        task, journal, timeout = self.task, self.journal, _MAX_WAIT_SECONDS
        if journal.role is Role.STANDBY:
            timeout = min(task.get_wait_seconds(), timeout)
        self._update_status()
        self.status.set_role(journal.role)
        has_capacity = self._can_ingest()
        if not self._pending:  # `replay_batch` assumes that its last batch has been counted
            self._pending = journal.replay_batch(timeout, has_capacity)
        elif not has_capacity:
            journal.suspend_replay()
            self.stop.wait(timeout)
        # The step's dead letters were committed with the round that is being replayed.
        has_input = has_capacity and bool(self._pending) and bool(self._count_step().ingested)
        if journal.role is Role.STANDBY:
            # Solving keeps the scores current for a takeover.
            task.publish_snapshots(time.time(), idle=not has_input)
        if self.writer and self.writer.is_due() and self._can_save_follower_state():
            self.writer.save_after_commit(self._output.future, self.writer.capture_state(task))

    def _begin_leading(self) -> None:
        self._add_offsets(self.journal.start_new_input())
        self.task.version = self.journal.version
        self.task.republish_boards()
        self.journal.begin_leading(self.task.export_state)
        if self.journal.has_pending_records:
            self._output.send_round(self.task)
        self.status.commit_stalled = self.journal.is_stalled
        self.status.set_role(Role.LEADING)

    def _run_leader_step(self) -> None:
        self._update_status()
        output, has_capacity = self._output, self._can_ingest()
        is_sending = not output.is_done()
        if output.is_full:
            if output.is_done(_MAX_WAIT_SECONDS):
                output.send_round(self.task)
            return
        has_lag = has_capacity and any(any(lags.values()) for lags in self.status.lag.values())
        timeout, has_input = 0.0, False
        if not is_sending and not output.has_output:
            timeout = min(self.task.get_wait_seconds(), _MAX_WAIT_SECONDS)
        if has_capacity:
            has_input = self._ingest_step(max(timeout, _FETCH_WAIT_SECONDS) if has_lag else timeout)
        else:
            self.stop.wait(timeout)
        # Without input or lag, the only remaining work is to wait for the round in flight.
        if output.is_done(0.0 if has_input or has_lag else _FETCH_WAIT_SECONDS):
            self._publish_round(is_idle=not has_input and not is_sending)

    def _ingest_step(self, timeout: float) -> bool:
        if not self._pending:
            start = time.perf_counter()
            if self._buffered_source:
                paused_partitions = self.task.get_paused_partitions(self.status.lag)
                self._buffered_source.pause_partitions(paused_partitions)
            self._pending = self.source.read(timeout)
            if not self._pending:
                return False
            self.status.counters.stage_seconds["read"] += time.perf_counter() - start
        step = self._count_step()
        self._output.add_messages(step.dead_letters)
        self._output.record_input(step.ingested)
        return bool(step.ingested)

    def _count_step(self) -> StepResult:
        if self._buffered_source:
            self.task.decode_ahead(self._buffered_source.peek_records())
        try:
            step = self.task.ingest_step(self._pending, time.time(), self.memory.get_free_bytes())
        except RegistryUnavailableError as error:
            self._decoder_pause.record_failure(error)
            return StepResult((), self._pending)
        self._decoder_pause.record_success()
        self._pending, self._required_bytes = step.remaining, step.required_bytes
        if self.writer and step.ingested:
            self.writer.has_unsaved_changes = True
        self._rejection_log.log_new_reasons(self.task.view.ingest_stats)
        return step

    def _publish_round(self, is_idle: bool) -> None:
        writer = self.writer
        messages = self.task.publish_snapshots(time.time(), is_idle)
        self._output.add_messages(messages)
        if writer and messages:
            writer.has_unsaved_changes = True  # the version has increased
        is_saving = writer is not None and writer.is_due()
        # A round that would commit only offsets waits until the input is idle.
        is_overdue = time.monotonic() >= self._output.send_time + _OFFSETS_INTERVAL_SECONDS
        if (is_idle and is_overdue) or is_saving or self._output.has_output:
            self._output.send_round(self.task)
        if writer and is_saving:
            writer.save_after_commit(self._output.future, writer.capture_state(self.task))

    def _drain_output(self) -> None:
        task, writer = self.task, self.writer
        self._output.add_messages(task.publish_final_snapshots(time.time()))
        self._wait_for_commit()
        self._output.send_round(task)
        state = writer.capture_state(task) if writer else None
        self._wait_for_commit()
        if writer and state:
            writer.is_done(timeout=None)
            writer.start_job(lambda: writer.save_state(state))
            if self.journal.is_copy_due(is_stopping=True):
                self.journal.queue_copy(state)
            while self.journal.has_pending_records:
                self._output.send_round(task)
                self._wait_for_commit()
            writer.is_done(timeout=None)

    def _wait_for_commit(self) -> None:
        """Wait for the round in flight. The timeout applies only once `stop` is set."""
        while not self._output.is_done(_FINAL_COMMIT_TIMEOUT_SECONDS):
            if self.stop.is_set():
                raise StreamrankError(
                    f"transaction commit timed out after {_FINAL_COMMIT_TIMEOUT_SECONDS:g} s; "
                    "a restart resumes from the last committed offsets"
                )
