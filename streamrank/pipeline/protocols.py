"""The interfaces between the service's loop and its source, task and output."""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from streamrank.boards.hidden_marks import HiddenMarks
from streamrank.common.errors import StreamrankError
from streamrank.formats.messages import Message
from streamrank.formats.progress import OffsetRun, StartCutoff
from streamrank.formats.records import PartitionKey, Records
from streamrank.pipeline.roles import Role
from streamrank.pipeline.steps import StepResult
from streamrank.pipeline.view import TaskView
from streamrank.state import State

Offsets = Mapping[str, Mapping[int, int]]  # the next offset to read, by topic and partition
CheckpointLoader = Callable[[], State | None]


class RecoverableError(StreamrankError):
    """A transient error. The service discards its counts and restores the committed state."""


class Source(Protocol):
    """The input. Only the loop's thread calls it, and its creator closes it."""

    def seek(self, offsets: Offsets) -> Offsets | None:
        """Set the position, once, before any read. Return the start offsets if input can expire."""

    def read(self, timeout: float) -> Sequence[Records]:
        """Return the next micro-batch, which is empty if none arrives in `timeout` seconds."""

    def get_lag(self) -> Offsets:
        """Return the number of offsets known to follow the last read. Must not block."""

    def is_at_end(self) -> bool:
        """Return whether `read` has returned all input. Called only with `exit_at_end`."""


class ReplayableSource(Source, Protocol):
    """A source that can read committed input again, in the order that the journal recorded."""

    def resume_topics(self, offsets: Offsets, cutoffs: Sequence[StartCutoff]) -> Offsets:
        """Like `seek`, but only for the topics in `offsets`. `cutoffs` were saved with them."""

    def start_new_topics(self) -> tuple[Offsets, list[StartCutoff]]:
        """Start reading the remaining topics. Return their start offsets and cutoffs, to save."""

    def replay_runs(self, runs: deque[OffsetRun], timeout: float) -> Sequence[Records]:
        """Read only the input of `runs`, in order, and remove each finished run from `runs`."""

    def covers_backlog(self, offsets: Offsets) -> bool:
        """Return whether `offsets` follow all input that existed at the time of `seek`."""

    def close(self) -> None: ...


@runtime_checkable
class BufferedSource(Protocol):
    """A source that fetches ahead of its reader."""

    def peek_records(self) -> Sequence[Records]:
        """Return large batches that later reads will return, without consuming them."""

    def pause_partitions(self, partitions: Collection[PartitionKey]) -> None:
        """Make `read` return no records of `partitions`, and resume all other partitions."""


class StreamTask(Protocol):
    """The part of `BaseTask` that the loop uses."""

    offsets: dict[str, dict[int, int]]
    view: TaskView
    has_paused_decoder: bool
    version: int

    @property
    def board_names(self) -> list[str]: ...

    def get_wait_seconds(self) -> float: ...
    def get_paused_partitions(self, lag: Offsets | None = None) -> Collection[PartitionKey]: ...
    def decode_ahead(self, upcoming: Sequence[Records]) -> None: ...
    def ingest_step(
        self, batch: Sequence[Records], now: float, free_bytes: float
    ) -> StepResult: ...
    def publish_snapshots(self, now: float, idle: bool) -> list[Message]: ...
    def publish_final_snapshots(self, now: float) -> list[Message]: ...
    def drain_mark_changes(self) -> HiddenMarks: ...
    def republish_boards(self) -> None: ...
    def export_state(self) -> State: ...


@runtime_checkable
class Sink(Protocol):
    """A plain output. A background thread calls it for one round at a time, so it may block."""

    def write(self, messages: Sequence[Message], offsets: Offsets) -> None:
        """Deliver the `messages` of one round, which covers all input before `offsets`."""


@dataclass(frozen=True)
class OutputRound:
    """The messages of one transaction, and the input since the last round that they cover."""

    messages: Sequence[Message]
    offsets: Offsets
    runs: Sequence[OffsetRun]
    version: int
    get_board_names: Callable[[], Sequence[str]]  # valid during `Journal.prepare_round`
    mark_changes: HiddenMarks


class Journal(Protocol):
    """An output that records what it has committed, and decides which instance may add to it."""

    @property
    def role(self) -> Role:
        """RESTORING, then STANDBY once caught up, and LEADING once this instance may commit."""

    @property
    def version(self) -> int:
        """The last snapshot version that was committed before this instance became the leader."""

    @property
    def is_reachable(self) -> bool: ...

    @property
    def is_stalled(self) -> bool:
        """Whether commits are failing or overdue."""

    @property
    def restore_source(self) -> str:
        """Where `recover_state` found its result: "checkpoint" or "copy"."""

    @property
    def inherited_marks(self) -> HiddenMarks:
        """The marks of the previous generation, to apply if `recover_state` returned None."""

    @property
    def has_pending_records(self) -> bool:
        """Whether a chunk of a checkpoint copy, a tombstone or a hidden mark awaits a round."""

    def raise_pending_error(self) -> None:
        """Raise any error that a background thread found, including the loss of leadership."""

    def recover_state(self, load_checkpoint: CheckpointLoader) -> State | None:
        """Return the state to start from, or None to start with empty counts."""

    def resume_input(self, source: Source, offsets: Offsets) -> Offsets:
        """Position `source` at the recovered `offsets`, and return its start offsets."""

    def start_new_input(self) -> Offsets:
        """Start the topics without saved offsets, before `begin_leading`. Return their offsets."""

    def prepare_checkpoint(self, has_pending_batch: bool) -> bool:
        """Return whether a follower may save its state now.

        `has_pending_batch` indicates that part of the last `replay_batch` is not counted yet.
        """

    def replay_batch(self, timeout: float, has_capacity: bool) -> Sequence[Records]:
        """Return the next batch of committed input, in the order in which it was counted.

        Without `has_capacity` it is empty, but a caught-up instance can still become the leader.
        """

    def suspend_replay(self) -> None:
        """Report that the last batch of `replay_batch` does not fit in memory yet."""

    def begin_leading(self, get_state: Callable[[], State]) -> None:
        """Prepare for the first round. Called once, when `role` has become LEADING."""

    def prepare_round(self, output: OutputRound) -> Callable[[], int]:
        """Assign the next round number, and return a function that commits the round.

        That function runs on a background thread and must finish before the next round. It returns
        the size in bytes of the checkpoint copy that the round completed, or 0.
        """

    def annotate_state(self, state: State) -> State:
        """Add the journal's position to `state.meta`. It is valid once the last round commits."""

    def is_copy_due(self, is_stopping: bool) -> bool: ...

    def queue_copy(self, state: State) -> None:
        """Send an annotated `state` with the next rounds. Called from a background thread."""


StreamEndpoints = tuple[Source, Sink | Journal]
