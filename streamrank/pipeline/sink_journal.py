"""The `Journal` for outputs without transactions."""

from collections.abc import Callable, Sequence

from streamrank.boards.hidden_marks import HiddenMarks
from streamrank.formats.records import Records
from streamrank.pipeline.protocols import CheckpointLoader, Offsets, OutputRound, Sink, Source
from streamrank.pipeline.roles import Role
from streamrank.state import State


class SinkJournal:
    """Adapts a plain sink. It records no progress, and its instance is always the leader."""

    role = Role.LEADING
    is_reachable = True
    is_stalled = has_pending_records = False
    restore_source = "checkpoint"
    version = 0

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.inherited_marks: HiddenMarks = {}

    def raise_pending_error(self) -> None:
        return

    def recover_state(self, load_checkpoint: CheckpointLoader) -> State | None:
        return load_checkpoint()

    def resume_input(self, source: Source, offsets: Offsets) -> Offsets:
        return source.seek(offsets) or {}

    def start_new_input(self) -> Offsets:
        return {}

    def prepare_checkpoint(self, has_pending_batch: bool) -> bool:
        return True

    def replay_batch(self, timeout: float, has_capacity: bool) -> Sequence[Records]:
        return []

    def suspend_replay(self) -> None:
        return

    def begin_leading(self, get_state: Callable[[], State]) -> None:
        return

    def prepare_round(self, output: OutputRound) -> Callable[[], int]:
        def write_round() -> int:
            self._sink.write(output.messages, output.offsets)
            return 0

        return write_round

    def annotate_state(self, state: State) -> State:
        return state

    def is_copy_due(self, is_stopping: bool) -> bool:
        return False

    def queue_copy(self, state: State) -> None:
        return
