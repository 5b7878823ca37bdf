"""Commits the leader's rounds: the output and its progress record, in one transaction."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from streamrank.formats.dead_letter_parsing import add_generation_header
from streamrank.formats.messages import Message
from streamrank.formats.progress import ChangelogPosition, ProgressRecord, format_progress_key
from streamrank.formats.stale_keys import StaleKeyTracker
from streamrank.kafka.changelog.copies import CopyWriter
from streamrank.kafka.changelog.hidden_marks import MarkQueue
from streamrank.kafka.changelog.mappings import find_changed_topics
from streamrank.kafka.changelog.recovery import ChangelogCursor, JournalConfig
from streamrank.kafka.sink import KafkaSink
from streamrank.kafka.topic_monitor import TopicMonitor
from streamrank.pipeline.protocols import Offsets, OutputRound, ReplayableSource
from streamrank.state import State

_TOMBSTONES_PER_ROUND = 200  # for progress records that a checkpoint copy covers


@dataclass
class RoundWriter:
    config: JournalConfig
    cursor: ChangelogCursor
    copies: CopyWriter
    source: ReplayableSource
    sink: KafkaSink
    monitor: TopicMonitor
    _committed_offset: int = 0  # of this instance's last committed progress record
    _stale_keys: StaleKeyTracker = field(default_factory=StaleKeyTracker)
    _mark_queue: MarkQueue = field(default_factory=MarkQueue)

    @property
    def has_pending_records(self) -> bool:
        return bool(self.copies.pending or self._stale_keys.has_due_keys or self._mark_queue)

    def start_new_topics(self) -> Offsets:
        offsets, cutoffs = self.source.start_new_topics()
        if offsets:  # a new history, whose first copy gives the other instances these offsets
            self.cursor.mark = None
            self.cursor.cutoffs += cutoffs
        return offsets

    def begin_leading(self, get_state: Callable[[], State], stale_keys: StaleKeyTracker) -> None:
        cursor, last = self.cursor, self.cursor.last_progress
        self._committed_offset, self._stale_keys = cursor.end_offset, stale_keys
        # All rounds of a history have one mapping, so no replay needs two.
        if cursor.mark is None or (
            last and find_changed_topics(last.mappings, self.config.mappings)
        ):
            # A history starts with a copy, which gives other instances its initial offsets.
            sequence = last.sequence if last else 0
            cursor.mark = ChangelogPosition(uuid.uuid4().hex, sequence, cursor.end_offset)
            self.copies.queue_state(self.annotate_state(get_state()), last, creation_time=0.0)

    def annotate_state(self, state: State) -> State:
        cursor = self.cursor
        annotations = {
            "generation": self.config.generation,
            # A standby has no offsets of an added topic until a leader has read it.
            "input_ids": {topic: cursor.input_ids[topic] for topic in state.meta["offsets"]},
            "leader_epochs": cursor.epochs.offsets,
            "start_cutoffs": [list(cutoff) for cutoff in cursor.cutoffs],
            "mark": cursor.mark and cursor.mark.to_dict(),
        }
        return State(state.meta | annotations, state.arrays)

    def prepare_round(self, output: OutputRound) -> Callable[[], int]:
        cursor = self.cursor
        assert cursor.mark is not None
        last, sequence = cursor.last_progress, cursor.mark.sequence + 1
        is_first_round = last is None or last.history != cursor.mark.history
        records, completed = self.copies.take_chunks(is_first_round, self.sink.throttled)
        latest = completed or last
        assert latest is not None
        copy = latest.copy
        previous_oldest = last.oldest_sequence if last else sequence
        max_oldest = previous_oldest + _TOMBSTONES_PER_ROUND
        oldest = max(previous_oldest, min(copy.sequence + 1, max_oldest))
        records += [(format_progress_key(i), None) for i in range(previous_oldest, oldest)]
        previous_input_sequence = last.last_input_sequence if last else 0
        marks = self._mark_queue.take_marks(output.mark_changes, sequence, copy.sequence)
        ended_epochs = cursor.epochs.advance_offsets(output.runs)
        messages = [add_generation_header(m, self.config.generation) for m in output.messages]
        messages += self._create_tombstones(output)
        cursor.last_progress = ProgressRecord(
            history=cursor.mark.history,
            generation=self.config.generation,
            group=self.config.group,
            input_ids=cursor.input_ids,
            sequence=sequence,
            last_input_sequence=sequence if output.runs else previous_input_sequence,
            oldest_sequence=oldest,
            version=output.version,
            offsets={
                topic: {str(partition): offset for partition, offset in offsets.items()}
                for topic, offsets in output.offsets.items()
            },
            runs=list(output.runs),
            copy=copy,
            leader_epochs=cursor.epochs.offsets,
            has_stale_keys=bool(self._stale_keys),
            hidden_marks=marks,
            mappings=self.config.mappings,
        )
        records.append(cursor.last_progress.encode())
        cursor.mark = replace(cursor.mark, sequence=sequence, position=self._committed_offset)
        # The input may have been read from a re-created topic of the same name.
        verify = partial(self.monitor.verify_topics, self.config.topics) if output.runs else None
        copied_bytes = len(completed.data) if completed and not is_first_round else 0

        def commit_round() -> int:
            for epoch_offsets in ended_epochs:
                cursor.epochs.validate_offsets(epoch_offsets)
            self._committed_offset = self.sink.write(messages, output.offsets, records, verify)
            return copied_bytes

        return commit_round

    def _create_tombstones(self, output: OutputRound) -> list[Message]:
        if not self._stale_keys:
            return []
        if self.source.covers_backlog(output.offsets):
            self._stale_keys.expire_boards_except(output.get_board_names())
        return self._stale_keys.create_tombstones(output.messages)
