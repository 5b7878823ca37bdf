"""Exactly-once processing: every instance counts the input in the state topic's recorded order.

An instance holds only committed input, except the leader, which is one round ahead and is rebuilt
after any error. Checkpoints, checkpoint copies and standbys are thus prefixes of one history.
"""

import logging
import time
from collections.abc import Callable, Sequence

from streamrank.boards.hidden_marks import HiddenMarks
from streamrank.formats.records import Records
from streamrank.kafka.changelog.copies import CopyWriter
from streamrank.kafka.changelog.follower import ChangelogFollower
from streamrank.kafka.changelog.leader import RoundWriter
from streamrank.kafka.changelog.recovery import ChangelogRecovery, JournalConfig
from streamrank.kafka.changelog.state_topic import StateTopic
from streamrank.kafka.election import LeaderElection
from streamrank.kafka.sink import KafkaSink
from streamrank.kafka.topic_monitor import TopicMonitor
from streamrank.pipeline.protocols import (
    CheckpointLoader,
    Offsets,
    OutputRound,
    RecoverableError,
    ReplayableSource,
    Source,
)
from streamrank.pipeline.roles import Role
from streamrank.state import State

log = logging.getLogger(__name__)


class KafkaJournal:
    """Implements `Journal` by delegating to the recovery, the follower and the writers."""

    def __init__(
        self,
        config: JournalConfig,
        source: ReplayableSource,
        topic: StateTopic,
        sink: KafkaSink,
        election: LeaderElection,
        monitor: TopicMonitor,
        copies: CopyWriter,
    ) -> None:
        self._sink, self._election, self._monitor, self._copies = sink, election, monitor, copies
        self._source = source
        self._recovery = ChangelogRecovery(config, topic, monitor)
        self._cursor = self._recovery.cursor
        self._follower = ChangelogFollower(
            config.generation, self._recovery, source, topic, sink, election
        )
        self._writer = RoundWriter(config, self._cursor, copies, source, sink, monitor)

    @property
    def role(self) -> Role:
        return self._follower.role

    @property
    def version(self) -> int:
        return self._cursor.version

    @property
    def is_reachable(self) -> bool:
        return self._monitor.reachable

    @property
    def is_stalled(self) -> bool:
        return self._sink.stalled

    @property
    def restore_source(self) -> str:
        return self._recovery.restore_source

    @property
    def inherited_marks(self) -> HiddenMarks:
        return self._recovery.previous_generation.marks

    @property
    def has_pending_records(self) -> bool:
        return self._writer.has_pending_records

    def raise_pending_error(self) -> None:
        if error := self._monitor.error or self._election.error:
            raise error
        if self._follower.has_lost_election:
            raise RecoverableError("another instance has been elected leader")

    def recover_state(self, load_checkpoint: CheckpointLoader) -> State | None:
        return self._recovery.recover_state(load_checkpoint)

    def resume_input(self, source: Source, offsets: Offsets) -> Offsets:
        return self._source.resume_topics(offsets, self._cursor.cutoffs)

    def start_new_input(self) -> Offsets:
        return self._writer.start_new_topics()

    def prepare_checkpoint(self, has_pending_batch: bool) -> bool:
        return self._follower.prepare_checkpoint(has_pending_batch)

    def replay_batch(self, timeout: float, has_capacity: bool) -> Sequence[Records]:
        return self._follower.replay_batch(timeout, has_capacity)

    def suspend_replay(self) -> None:
        self._election.is_ready = False

    def begin_leading(self, get_state: Callable[[], State]) -> None:
        log.info("leading, after version %d", self.version)
        self._writer.begin_leading(get_state, self._follower.stale_keys)

    def prepare_round(self, output: OutputRound) -> Callable[[], int]:
        return self._writer.prepare_round(output)

    def annotate_state(self, state: State) -> State:
        return self._writer.annotate_state(state)

    def is_copy_due(self, is_stopping: bool) -> bool:
        last = self._cursor.last_progress
        return self.role is Role.LEADING and self._copies.is_due(last, is_stopping)

    def queue_copy(self, state: State) -> None:
        self._copies.queue_state(state, self._cursor.last_progress, time.time())
