"""Commits rounds and writes checkpoints on background threads, so that ingestion continues."""

import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future

from streamrank.common.background_task import BackgroundTask
from streamrank.common.process import release_memory
from streamrank.formats.checkpoint import CheckpointError
from streamrank.formats.messages import Message
from streamrank.formats.progress import OffsetRun, create_run, merge_runs
from streamrank.formats.records import Records
from streamrank.monitoring.status import ServiceCounters
from streamrank.persistence.checkpoints import CheckpointDirectory
from streamrank.pipeline.protocols import Journal, Offsets, OutputRound, StreamTask
from streamrank.state import State

log = logging.getLogger(__name__)

# Ingestion waits for the round in flight once the buffer reaches one of these limits.
_MAX_BUFFERED_MESSAGES = 50_000
_MAX_BUFFERED_BYTES = 64 << 20
_MAX_BUFFERED_RUNS = 10_000  # of up to 60 bytes each; they must fit in one progress record

_MAX_CAPTURE_SHARE = 0.05  # of wall time, during which ingestion waits for `capture_state`


class OutputBuffer(BackgroundTask):
    """Buffers messages while a round is in flight, and sends them as the next round."""

    def __init__(self, journal: Journal, counters: ServiceCounters) -> None:
        super().__init__("publish")
        self.send_time = -math.inf  # of the last round, on the monotonic clock
        self._counters = counters
        self._journal = journal
        self._messages: list[Message] = []
        self._byte_count = 0
        self._runs: list[OffsetRun] = []
        self._sent_offsets: Offsets = {}

    @property
    def is_full(self) -> bool:
        return (
            len(self._messages) >= _MAX_BUFFERED_MESSAGES
            or self._byte_count >= _MAX_BUFFERED_BYTES
            or len(self._runs) >= _MAX_BUFFERED_RUNS
        )

    @property
    def has_output(self) -> bool:
        """Whether the next round would commit more than new offsets."""
        return bool(self._messages) or self.is_full or self._journal.has_pending_records

    def add_messages(self, messages: Sequence[Message]) -> None:
        self._messages += messages
        self._byte_count += sum(message.size for message in messages)

    def record_input(self, batch: Sequence[Records]) -> None:
        """Add `batch` to the input that the next round covers."""
        for records in batch:
            run = create_run(records) if isinstance(records, Records) else records.run
            if self._runs and (merged := merge_runs(self._runs[-1], run)):
                self._runs[-1] = merged
            else:
                self._runs.append(run)

    def send_round(self, task: StreamTask) -> None:
        """Start a round if there is new output or input. The previous round must be done."""
        if not self.has_output and task.offsets == self._sent_offsets:
            return
        self.send_time = time.monotonic()
        self._sent_offsets = {topic: dict(offsets) for topic, offsets in task.offsets.items()}
        output = OutputRound(
            self._messages,
            self._sent_offsets,
            self._runs,
            task.version,
            lambda: task.board_names,
            task.drain_mark_changes(),
        )
        self._messages, self._byte_count, self._runs = [], 0, []
        commit_round = self._journal.prepare_round(output)

        def deliver_round() -> None:
            with self._counters.time_stage("send"):
                if copied_bytes := commit_round():
                    self._counters.copies = self._counters.copies.add_write(copied_bytes)

        self.start_job(deliver_round)


class CheckpointWriter(BackgroundTask):
    """Writes checkpoints and their copies, never before the output that they cover commits."""

    def __init__(
        self,
        checkpoints: CheckpointDirectory,
        journal: Journal,
        interval: float,
        counters: ServiceCounters,
    ) -> None:
        super().__init__("checkpoint")
        self.has_unsaved_changes = False
        self._counters = counters
        self._checkpoints = checkpoints
        self._journal = journal
        self._interval = interval  # seconds
        self._due_time = time.monotonic() + interval

    def is_due(self) -> bool:
        is_needed = self.has_unsaved_changes or self._journal.is_copy_due(is_stopping=False)
        return is_needed and time.monotonic() >= self._due_time and self.is_done()

    def capture_state(self, task: StreamTask) -> State:
        """Copy the state of `task`. Rounds that were sent must cover all of its input."""
        start = time.monotonic()
        state = task.export_state()
        self.has_unsaved_changes = False
        duration = time.monotonic() - start
        self._due_time = start + max(self._interval, duration / _MAX_CAPTURE_SHARE)
        return self._journal.annotate_state(state)

    def save_after_commit(self, commit: Future[None], state: State) -> None:
        """Save `state` after `commit`, or else a crash would lose that round's dead letters."""
        is_copy_due = self._journal.is_copy_due(is_stopping=False)

        def save_and_copy() -> None:
            nonlocal state
            commit.result()
            try:
                self.save_state(state)
            except CheckpointError as error:
                self.has_unsaved_changes = True
                self._counters.checkpoint_failures += 1
                log.error("%s; retrying in %g s", error, self._interval)
            if is_copy_due:
                self._journal.queue_copy(state)
            del state
            release_memory()

        self.start_job(save_and_copy)

    def save_state(self, state: State) -> None:
        with self._counters.time_stage("checkpoint"):
            byte_count = self._checkpoints.save_state(state)
        self._counters.checkpoints = self._counters.checkpoints.add_write(byte_count)
