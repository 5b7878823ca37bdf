"""Replays the rounds that other instances have committed, and takes over once elected."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from streamrank.common.background_task import BackgroundTask
from streamrank.formats.progress import ChangelogPosition, OffsetRun, ProgressRecord
from streamrank.formats.records import Records
from streamrank.formats.stale_keys import StaleKeyTracker
from streamrank.kafka.changelog.mappings import validate_mappings
from streamrank.kafka.changelog.recovery import ChangelogRecovery
from streamrank.kafka.changelog.state_topic import StateTopic
from streamrank.kafka.election import LeaderElection
from streamrank.kafka.sink import KafkaSink
from streamrank.pipeline.protocols import RecoverableError, ReplayableSource
from streamrank.pipeline.roles import Role

log = logging.getLogger(__name__)


class _TakeoverPhase(Enum):
    """The steps of a takeover, in order. Each ends only when all known rounds are counted."""

    NOT_ELECTED = auto()
    FENCING = auto()  # aborts the previous leader's transaction and revokes its producer
    FINAL_REPLAY = auto()  # reads the rounds that were committed before the fence
    VERIFYING = auto()  # runs `_verify_takeover`


@dataclass
class ChangelogFollower:
    """Advances `role` from RESTORING, through STANDBY if another instance leads, to LEADING."""

    generation: int
    recovery: ChangelogRecovery
    source: ReplayableSource
    topic: StateTopic
    sink: KafkaSink
    election: LeaderElection

    def __post_init__(self) -> None:
        self.role = Role.RESTORING
        self.stale_keys = StaleKeyTracker()  # final once `role` is LEADING
        self._cursor = self.recovery.cursor
        self._phase = _TakeoverPhase.NOT_ELECTED
        self._takeover = BackgroundTask("takeover")
        self._runs: deque[OffsetRun] = deque()  # committed input that is not counted yet
        self._mark_after_runs: ChangelogPosition | None = None
        self._has_markers = False  # whether a round after `cursor.mark` has an activity marker
        self._has_outdated_marks = False  # the previous generation changed them after recovery
        self._fence_if_elected()

    @property
    def has_lost_election(self) -> bool:
        return self._phase is not _TakeoverPhase.NOT_ELECTED and not self.election.is_elected

    def replay_batch(self, timeout: float, has_capacity: bool) -> Sequence[Records]:
        self._fence_if_elected()
        if not self._runs:
            self._advance_mark()  # the caller has counted the previous batch
            self._read_rounds(timeout)
        is_blocked = bool(self._runs) and not has_capacity
        self.election.is_ready = self.role is not Role.RESTORING and not is_blocked
        if is_blocked:
            time.sleep(timeout)
        return self.source.replay_runs(self._runs, timeout) if self._runs and has_capacity else []

    def prepare_checkpoint(self, has_pending_batch: bool) -> bool:
        if not self._runs and not has_pending_batch:
            self._advance_mark()
        # A replay skips the records that a checkpoint covers, but would repeat its markers.
        return not self._has_markers

    def _advance_mark(self) -> None:
        self._cursor.mark = self._mark_after_runs or self._cursor.mark
        self._has_markers = False

    def _fence_if_elected(self) -> None:
        if self.election.is_elected and self._phase is _TakeoverPhase.NOT_ELECTED:
            self._phase = _TakeoverPhase.FENCING
            self._takeover.start_job(self.sink.fence_producers)

    def _read_rounds(self, timeout: float) -> None:
        if self.topic.position >= self._cursor.end_offset:
            if self._phase is not _TakeoverPhase.NOT_ELECTED:
                self._advance_takeover(timeout)
                return
            if self.role is Role.RESTORING:
                log.info("standby, caught up with version %d", self._cursor.version)
                self.role = Role.STANDBY
        for offset, progress in self.topic.read_progress(timeout, self._cursor.end_offset):
            self._queue_round(offset, progress)

    def _advance_takeover(self, timeout: float) -> None:
        if self._phase is _TakeoverPhase.FINAL_REPLAY:
            self._phase = _TakeoverPhase.VERIFYING
            self._takeover.start_job(self._verify_takeover)
        if not self._takeover.is_done(timeout):
            return
        if self._phase is _TakeoverPhase.FENCING:
            self._cursor.end_offset = self.topic.get_end_offset()
            self._phase = _TakeoverPhase.FINAL_REPLAY
        else:
            self.role = Role.LEADING

    def _verify_takeover(self) -> None:
        """Check the input and list stale output keys, once no other instance can commit."""
        if self._has_outdated_marks:
            raise RecoverableError("the previous generation has changed its hidden marks")
        self._cursor.epochs.validate_offsets()
        last, sink = self._cursor.last_progress, self.sink
        if (last.generation if last else 1) < self.generation or (last and last.has_stale_keys):
            previous = self.recovery.previous_generation
            self.stale_keys = previous.find_stale_keys(sink.connection, sink.topics)

    def _queue_round(self, offset: int, progress: ProgressRecord) -> None:
        cursor, topic_name = self._cursor, self.topic.name
        mark = self._mark_after_runs or cursor.mark
        cursor.last_progress, cursor.version = progress, max(cursor.version, progress.version)
        if progress.generation < self.generation:
            has_new_copy = progress.copy != self.recovery.previous_generation.copy
            self._has_outdated_marks |= has_new_copy or bool(progress.hidden_marks)
            return
        cursor.epochs.offsets = progress.leader_epochs
        if mark and progress.sequence <= mark.sequence:
            return
        if mark is None or progress.history != mark.history:
            raise RecoverableError(f"another instance has started a new history in {topic_name}")
        if progress.sequence != mark.sequence + 1:
            raise RecoverableError(f"round {mark.sequence + 1} is no longer in {topic_name}")
        if progress.mappings and any(run.is_active is None for run in progress.runs):
            validate_mappings(progress.mappings, self.recovery.mappings)
        self._runs += progress.runs
        self._has_markers |= any(run.is_active is not None for run in progress.runs)
        self._mark_after_runs = replace(mark, sequence=progress.sequence, position=offset + 1)
