"""Writes and reads checkpoint copies, which the state topic stores in chunks."""

import io
import time
from dataclasses import dataclass

from streamrank.formats.checkpoint import DamagedCheckpointError, read_state, write_state
from streamrank.formats.progress import ChangelogPosition, CheckpointLocation, ProgressRecord
from streamrank.kafka.changelog.state_topic import StateTopic
from streamrank.kafka.fetch.positions import RESET_HINT
from streamrank.kafka.sink import StateRecord
from streamrank.pipeline.protocols import RecoverableError
from streamrank.state import State

_COPY_BYTES_PER_ROUND = 16 << 20  # limits how long a large copy delays snapshots


@dataclass
class PendingCopy:
    copy: CheckpointLocation
    data: memoryview
    sent_chunk_count: int = 0


class CopyWriter:
    """Splits one checkpoint copy at a time over consecutive rounds."""

    def __init__(self, interval_seconds: float, chunk_bytes: int) -> None:
        self.pending: PendingCopy | None = None
        self._interval_seconds = interval_seconds
        self._chunk_bytes = chunk_bytes

    def is_due(self, last: ProgressRecord | None, is_stopping: bool) -> bool:
        if not last or last.last_input_sequence <= last.copy.sequence:
            return False
        age_seconds = abs(time.time() - last.copy.time)
        return is_stopping or (not self.pending and age_seconds >= self._interval_seconds)

    def queue_state(self, state: State, last: ProgressRecord | None, creation_time: float) -> None:
        """Encode `state` for the slot that does not hold the complete copy named by `last`."""
        file, mark = io.BytesIO(), get_state_mark(state)
        assert mark is not None
        write_state(file, state)
        chunk_count = -(-file.tell() // self._chunk_bytes)
        slot = 1 - last.copy.slot if last else 0
        copy = CheckpointLocation(slot, chunk_count, mark.sequence, mark.position, creation_time)
        self.pending = PendingCopy(copy, file.getbuffer())

    def take_chunks(
        self, take_all: bool, is_throttled: bool
    ) -> tuple[list[StateRecord], PendingCopy | None]:
        """Return one round's chunks, and the pending copy if they complete it."""
        if (pending := self.pending) is None:
            return [], None
        copy, size, start = pending.copy, self._chunk_bytes, pending.sent_chunk_count
        max_count = 1 if is_throttled else max(_COPY_BYTES_PER_ROUND // size, 1)
        end = copy.chunk_count if take_all else min(start + max_count, copy.chunk_count)
        chunks: list[StateRecord] = [
            (copy.format_chunk_key(i), bytes(pending.data[i * size : (i + 1) * size]))
            for i in range(start, end)
        ]
        pending.sent_chunk_count = end
        if end < copy.chunk_count:
            return chunks, None
        self.pending = None
        return chunks, pending


def read_copy(topic: StateTopic, copy: CheckpointLocation, end_offset: int) -> State:
    data = io.BytesIO(b"".join(topic.read_chunks(copy, end_offset)))
    try:
        return read_state(data, f"the copy in {topic.name}")
    except DamagedCheckpointError as error:
        last = topic.find_last_progress(topic.get_end_offset())
        if last and last.copy != copy:
            raise RecoverableError("the checkpoint copy was replaced during the read") from None
        raise DamagedCheckpointError(
            f"{error}, and no checkpoint is as new: copy another instance's state directory. "
            + RESET_HINT
        ) from None


def get_state_mark(state: State | None) -> ChangelogPosition | None:
    fields = state.meta.get("mark") if state else None
    return ChangelogPosition.from_dict(fields) if fields else None
