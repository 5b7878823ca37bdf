"""The service without its I/O: it takes records and the time, and returns messages to publish."""

import math
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from streamrank.boards import BoardSet, LocalBoardSet
from streamrank.boards.hidden_marks import HiddenMarks
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.config.task_options import TaskOptions
from streamrank.formats.deserializer import Deserializer
from streamrank.formats.json_events import JsonDeserializer
from streamrank.formats.messages import Message
from streamrank.formats.records import Records
from streamrank.formats.snapshots import decode_offsets, encode_offsets
from streamrank.pipeline.decode import DecodeStage
from streamrank.pipeline.history import HistoryRecorder
from streamrank.pipeline.ingestion import Ingester
from streamrank.pipeline.join.stage import JoinStage
from streamrank.pipeline.protocols import Offsets
from streamrank.pipeline.publisher import Publisher
from streamrank.pipeline.schema_rejections import annotate_rejections
from streamrank.pipeline.steps import StepResult, split_batch
from streamrank.pipeline.view import TaskView
from streamrank.state import State

__all__ = ["BaseTask", "LocalTask", "TaskOptions"]

_BACKLOG_AGE_SECONDS = 0.25  # a step whose newest record is older is part of a backlog
_HISTORY_COPY_COUNT = 2  # a checkpoint's, and its serialized form for the state topic


class BaseTask(ABC):
    """Solves, publishes and saves a `BoardSet`. A subclass implements ingestion.

    One thread calls the methods, and any thread may read `view`. The task limits its own
    publishing rate, so call `publish_snapshots` after every batch and every empty poll, and wait
    for input no longer than `get_wait_seconds()`. `now` is in epoch seconds and timestamps the
    output. `clock` only measures durations.
    """

    def __init__(
        self,
        boards: BoardSet,
        options: TaskOptions,
        weights: bool = True,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.offsets: dict[str, dict[int, int]] = {}  # the next to read, by topic and partition
        self._history = HistoryRecorder(options.order)
        self.view = TaskView(sizes=boards.get_sizes(), histories=self._history.boards)
        self.has_paused_decoder = False  # whether a remote worker waits for the schema registry
        self._boards = boards
        self._publisher = Publisher(boards, options, weights, clock)
        self._has_backlog = False

    @property
    def version(self) -> int:
        """The last version assigned to a snapshot of any board. Setting it can only raise it."""
        return self._publisher.version

    @version.setter
    def version(self, version: int) -> None:
        self._publisher.version = max(self._publisher.version, version)

    @property
    def board_names(self) -> list[str]:
        """The boards that have been or will be published."""
        return self._boards.names

    @property
    def is_finished(self) -> bool:
        """Whether no work remains until more input arrives."""
        return self.get_wait_seconds() == math.inf

    def get_wait_seconds(self) -> float:
        """Return the seconds until publishing has work if no input arrives, or infinity."""
        return self._publisher.get_wait_seconds(is_idle=True, has_backlog=False)

    def decode_ahead(self, upcoming: Sequence[Records]) -> None:  # noqa: B027 (optional hook)
        """Start decoding parts that later batches will hold. This affects only speed."""

    def get_paused_partitions(self, lag: Offsets | None = None) -> Collection[tuple[str, int]]:
        """Return each (topic, partition) that should not be read until the others catch up.

        With `lag`, only a partition that has unread records can pause another.
        """
        return ()

    @abstractmethod
    def ingest_step(
        self, batch: Sequence[Records], now: float, free_bytes: float = math.inf
    ) -> StepResult:
        """Ingest a prefix of `batch` that is bounded in work and estimated to fit `free_bytes`.

        An exception from a deserializer leaves the task unchanged, so the call can be repeated.
        """

    @abstractmethod
    def drain_mark_changes(self) -> HiddenMarks:
        """Return the hidden marks that have been set since the last call."""

    def ingest_batch(self, batch: Sequence[Records], now: float) -> list[Message]:
        """Ingest all valid events of `batch`, and return the dead letters for the others."""
        dead_letters: list[Message] = []
        while batch:
            step = self.ingest_step(batch, now)
            dead_letters += step.dead_letters
            batch = step.remaining
        return dead_letters

    def publish_snapshots(self, now: float, idle: bool) -> list[Message]:
        """Solve for one time slice and return the resulting messages, or [] if none is due.

        `idle` indicates that no input is waiting.
        """
        has_backlog = self._has_backlog and not idle
        if self._publisher.get_wait_seconds(idle, has_backlog):
            return []
        messages = self._publisher.publish_slice(now, self.offsets, has_backlog)
        return self._update_view(messages, now)

    def publish_final_snapshots(self, now: float) -> list[Message]:
        """Converge every board, and return a full copy of each whose last version was not final."""
        return self._update_view(self._publisher.publish_final(now, self.offsets), now)

    def republish_boards(self) -> None:
        """Schedule a full copy of every board, for when the topics' contents are unknown."""
        self._publisher.schedule_full_copies()

    def export_state(self) -> State:
        """Return an immutable copy of the counts, with the offsets that they cover."""
        boards = self._boards.export_state()
        meta = {
            "boards": boards.meta,
            "offsets": encode_offsets(self.offsets),
            "version": self.version,
            "most_parts": self._publisher.max_part_counts,
        }
        return self._history.add_section(State(meta, boards.arrays))

    def load_meta(self, meta: Mapping[str, Any]) -> None:
        """Load the offsets and versions from the `meta` of the state that the boards came from."""
        self.version = meta["version"]
        self.offsets = decode_offsets(meta["offsets"])
        self._publisher.max_part_counts = meta["most_parts"]

    def load_history(self, state: State) -> None:
        """Load the history of the leading items, if `state` has one."""
        self._history.load_section(state)

    def _track_ingested_events(self, oldest: float | None, newest: float, now: float) -> None:
        """Record a step's range of record times. `oldest` is None if no board has changed."""
        self._has_backlog = now - newest > _BACKLOG_AGE_SECONDS
        if oldest is not None:
            self._publisher.track_events(min(oldest, now))

    def _advance_offsets(self, ingested: Sequence[Records]) -> None:
        for records in ingested:
            self.offsets.setdefault(records.topic, {})[records.partition] = records.next_offset

    def _update_view(self, messages: list[Message], now: float) -> list[Message]:
        self.view = replace(self.view, publish_stats=self._publisher.stats)
        if messages:
            snapshots = dict(self._publisher.snapshots)
            keys = (message.key for message in messages if message.stream == "snapshots")
            self._history.add_snapshots([snapshots[key.decode()] for key in keys if key], now)
            sizes, history_bytes = self._boards.get_sizes(), self._history.byte_count
            self.view = replace(
                self.view, snapshots=snapshots, sizes=sizes, history_bytes=history_bytes
            )
        return messages


class LocalTask(BaseTask):
    """The task of one process: decode, join, count and publish.

    `deserializers` is by topic. By default, every topic holds JSON events. `is_join_topic`
    enables the join, and tells whether a topic has an impression or a click input.
    """

    def __init__(
        self,
        boards: LocalBoardSet,
        options: TaskOptions,
        weights: bool = True,
        clock: Callable[[], float] = time.perf_counter,
        deserializers: Mapping[str, Deserializer] | None = None,
        is_join_topic: Callable[[str], bool] | None = None,
    ) -> None:
        super().__init__(boards, options, weights, clock)
        if deserializers is None:
            deserializers = defaultdict(lambda: JsonDeserializer(options.max_nesting))
        self._decode_stage = DecodeStage(deserializers, options, clock, boards.requires_sets)
        self._join = (
            JoinStage(boards, options.join_window, is_join_topic) if is_join_topic else None
        )
        self._ingester = Ingester(boards, options.max_message_bytes, clock, self._join)

    @classmethod
    def from_state(
        cls,
        state: State,
        options: ModelOptions,
        overrides: Mapping[str, ModelOptions],
        store: StoreOptions,
        task_options: TaskOptions,
        weights: bool = True,
        now: float | None = None,
        deserializers: Mapping[str, Deserializer] | None = None,
        is_join_topic: Callable[[str], bool] | None = None,
    ) -> Self:
        """Resume from `state`, starting with a full copy of every board.

        A board's clock that is ahead of `now`, by default the wall clock, is reset.
        """
        counts, now = State(state.meta["boards"], state.arrays), time.time() if now is None else now
        boards = LocalBoardSet.from_state(counts, options, overrides, store, now)
        task = cls(
            boards, task_options, weights, deserializers=deserializers, is_join_topic=is_join_topic
        )
        task.load_meta(state.meta)
        task.load_history(state)
        if task._join:
            task._join.load_section(state)
            task.view = replace(task.view, join_stats=task._join.stats)
        return task

    def decode_ahead(self, upcoming: Sequence[Records]) -> None:
        self._decode_stage.decode_ahead(upcoming)

    def ingest_step(
        self, batch: Sequence[Records], now: float, free_bytes: float = math.inf
    ) -> StepResult:
        ingested, remaining = split_batch(batch, 0)  # leading parts that hold no records
        totals = self.view.ingest_stats
        dead_letters: list[Message] = []
        if remaining and not _select_markers(ingested):
            reserved_bytes = _HISTORY_COPY_COUNT * self._history.byte_count
            free_bytes -= reserved_bytes
            source = self._decode_stage.decode_step(remaining, now, free_bytes)
            if isinstance(source, int):
                return StepResult((), batch, required_bytes=source + reserved_bytes)
            plan = self._ingester.plan_step(source, free_bytes)
            if isinstance(plan, int):
                return StepResult((), batch, required_bytes=plan + reserved_bytes)
            has_timestamps = remaining[0].timestamps is not None
            ingested, remaining = split_batch(batch, plan.record_count)
            ingested = annotate_rejections(ingested, source)
            change_count = self._ingester.change_count
            totals, dead_letters = self._ingester.apply_step(plan, totals)
            times = source.time_caps[: plan.record_count]
            newest_time = float(times.max()) if has_timestamps else -math.inf
            oldest_time = float(times.min()) if self._ingester.change_count > change_count else None
            self._track_ingested_events(oldest_time, newest_time, now)
        if markers := _select_markers(ingested):  # none of them precedes a record of this step
            totals, unmatched = self._ingester.apply_markers(markers, totals)
            dead_letters += unmatched
        join_stats = self._join.stats if self._join else self.view.join_stats
        self.view = replace(self.view, ingest_stats=totals, join_stats=join_stats)
        self._advance_offsets(ingested)
        return StepResult(ingested, remaining, dead_letters)

    def get_paused_partitions(self, lag: Offsets | None = None) -> Collection[tuple[str, int]]:
        return self._join.get_paused_partitions(lag) if self._join else ()

    def export_state(self) -> State:
        state = super().export_state()
        return self._join.add_section(state) if self._join else state

    def drain_mark_changes(self) -> HiddenMarks:
        changes, self._ingester.mark_changes = self._ingester.mark_changes, {}
        return changes


def _select_markers(batch: Sequence[Records]) -> list[Records]:
    return [records for records in batch if records.is_active is not None]
