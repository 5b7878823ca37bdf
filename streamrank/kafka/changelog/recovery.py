"""Selects the state to start from, and verifies that it belongs to this service and input."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from streamrank.common.errors import StreamrankError
from streamrank.formats.checkpoint import DamagedCheckpointError
from streamrank.formats.progress import (
    ChangelogPosition,
    CheckpointLocation,
    ProgressRecord,
    StartCutoff,
    read_input_identity,
)
from streamrank.kafka.changelog.copies import get_state_mark, read_copy
from streamrank.kafka.changelog.epochs import LeaderEpochs
from streamrank.kafka.changelog.generation import PreviousGeneration
from streamrank.kafka.changelog.mappings import validate_mappings
from streamrank.kafka.changelog.state_topic import StateTopic
from streamrank.kafka.fetch.positions import (
    PositionLostError,
    validate_input_topics,
    validate_state_origin,
)
from streamrank.kafka.topic_monitor import TopicMonitor, merge_topic_ids
from streamrank.pipeline.protocols import CheckpointLoader, RecoverableError
from streamrank.state import State

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JournalConfig:
    topics: tuple[str, ...]  # the input topics
    group: str
    generation: int
    mappings: dict[str, str] = field(default_factory=dict)  # each topic's mapping fingerprint


@dataclass
class ChangelogCursor:
    """An instance's progress in the state topic. Recovery, follower and leader update it."""

    input_ids: dict[str, str]  # Kafka's id of each input topic
    epochs: LeaderEpochs  # of the input that `last_progress` covers
    end_offset: int = 0  # of the state topic: at recovery, and again after fencing
    version: int = 0  # the last one that another leader committed
    last_progress: ProgressRecord | None = None  # the newest record read or prepared
    mark: ChangelogPosition | None = None  # the counts cover this round; None without a history
    cutoffs: list[StartCutoff] = field(default_factory=list)


class ChangelogRecovery:
    """Only reads from Kafka, so it cannot disturb a running service."""

    def __init__(self, config: JournalConfig, topic: StateTopic, monitor: TopicMonitor) -> None:
        input_ids = {name: monitor.topic_ids[name] for name in config.topics}
        self.cursor = ChangelogCursor(input_ids, LeaderEpochs(monitor.admin))
        self.previous_generation = PreviousGeneration()
        self.restore_source = "checkpoint"
        self.mappings = config.mappings
        self._config = config
        self._topic = topic
        self._monitor = monitor

    def recover_state(self, load_checkpoint: CheckpointLoader) -> State | None:
        """Return the checkpoint or the copy, and seek the state topic to the rounds after it."""
        if state := self._select_state(load_checkpoint):
            self.cursor.cutoffs = [StartCutoff(*row) for row in state.meta.get("start_cutoffs", ())]
        return state

    def _select_state(self, load_checkpoint: CheckpointLoader) -> State | None:
        def load_own_checkpoint() -> State | None:
            if state := load_checkpoint():  # our next save would overwrite another input's counts
                validate_state_origin(state.meta["offsets"], self._config.topics)
            return state

        cursor = self.cursor
        cursor.end_offset = self._topic.get_end_offset()
        last = cursor.last_progress = self._topic.find_last_progress(cursor.end_offset)
        self._topic.seek(cursor.end_offset)
        if last is None:
            return self._recover_without_history(load_own_checkpoint())
        cursor.version = last.version
        if self._is_outdated(last.generation):
            return self._start_generation(load_own_checkpoint, last.copy)
        self._validate_progress(last)
        try:
            state = load_own_checkpoint()
        except DamagedCheckpointError:
            log.warning("every checkpoint is damaged; using the copy in %s", self._topic.name)
            state = None
        mark = get_state_mark(state)
        is_same_history = mark is not None and mark.history == last.history
        if not (mark and is_same_history and last.copy.sequence <= mark.sequence <= last.sequence):
            del state  # free it before the copy is read
            state = read_copy(self._topic, last.copy, cursor.end_offset)
            mark, self.restore_source = get_state_mark(state), "copy"
            log.info("restored from the checkpoint copy in %s", self._topic.name)
        assert mark is not None
        if mark.sequence >= last.last_input_sequence:  # no input to replay, as after a clean stop
            mark = replace(mark, sequence=last.sequence, position=cursor.end_offset)
        else:
            validate_mappings(last.mappings, self.mappings)
        cursor.mark = mark
        self._topic.seek(mark.position)
        return state

    def _start_generation(
        self, load_checkpoint: CheckpointLoader, copy: CheckpointLocation
    ) -> State | None:
        """Collect the hidden marks of the previous generation, whose last copy is `copy`."""
        topic, end_offset = self._topic, self.cursor.end_offset
        for load_state in (load_checkpoint, lambda: read_copy(topic, copy, end_offset)):
            try:
                state = load_state()
            except DamagedCheckpointError as error:
                log.warning("hidden marks that only a damaged state holds are lost (%s)", error)
                continue
            if state and get_state_mark(state) and not self._is_outdated(state.meta["generation"]):
                return self._recover_without_history(state)
            if state:
                self.previous_generation.add_state(state)
            del state  # free it before the next is read
        topic.seek(copy.position)
        while topic.position < end_offset:
            if not self._monitor.reachable:
                raise RecoverableError(f"could not read {topic.name}: no broker is reachable")
            for _, progress in topic.read_progress(0.0, end_offset):
                self.previous_generation.add_round(progress)
        topic.seek(end_offset)
        self.previous_generation.copy = copy
        return None

    def _recover_without_history(self, state: State | None) -> State | None:
        if state is None:
            return None
        if self._is_outdated(state.meta.get("generation", self._config.generation)):
            self.previous_generation.add_state(state)
            self.cursor.version = state.meta["version"]
            return None
        input_ids, epochs = read_input_identity(state.meta)
        self._validate_input_ids(input_ids)
        self.cursor.epochs.restore_offsets(epochs)
        log.warning(
            "%s has no progress records, so output since the checkpoint will be published again",
            self._topic.name,
        )
        return state

    def _is_outdated(self, generation: int) -> bool:
        if generation > self._config.generation:
            raise StreamrankError(
                f"the stored counts are of generation {generation}, and this instance is of "
                f"generation {self._config.generation}: set --generation {generation}"
            )
        return generation < self._config.generation

    def _validate_input_ids(self, stored_ids: Mapping[str, str]) -> None:
        current_ids = self.cursor.input_ids
        shared_topics = [topic for topic in current_ids if topic in stored_ids]
        merged_ids = {t: merge_topic_ids(stored_ids[t], current_ids[t]) for t in shared_topics}
        if stored_ids and not shared_topics:
            merged_ids = {self._config.topics[0]: None}
        for topic, merged_id in merged_ids.items():
            if merged_id is None:
                raise PositionLostError(
                    f"the stored counts have a different topic id than {topic}: they "
                    "come from another topic, or the topic was deleted and re-created"
                )
            current_ids[topic] = merged_id
        validate_input_topics(stored_ids, self._config.topics)

    def _validate_progress(self, last: ProgressRecord) -> None:
        self._validate_input_ids(last.input_ids)
        group = self._config.group
        if last.group != group:
            raise StreamrankError(
                f"{self._topic.name} is written by group {last.group}, not {group}: give every "
                "instance of a service the same --group, and each service its own --state-topic"
            )
        for topic, offsets in last.offsets.items():
            self._validate_end_offsets(topic, {int(key): offset for key, offset in offsets.items()})
        self.cursor.epochs.restore_offsets(last.leader_epochs)

    def _validate_end_offsets(self, topic: str, offsets: Mapping[int, int]) -> None:
        """Detect truncation: a replay would wait for lost records, and count their replacements."""
        for partition, end_offset in self._monitor.get_end_offsets(topic, offsets).items():
            if offsets[partition] > end_offset:
                raise PositionLostError(
                    f"the published counts reach offset {offsets[partition]} of {topic}, partition "
                    f"{partition}, past its end offset {end_offset}: the cluster has lost records"
                )
