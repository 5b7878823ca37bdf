"""The hidden marks that a new generation inherits, and the output keys that it deletes."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from streamrank.boards.hidden_marks import HiddenMarks, read_marks
from streamrank.boards.sharded_state import split_state
from streamrank.formats.messages import OutputStream
from streamrank.formats.progress import CheckpointLocation, ProgressRecord
from streamrank.formats.stale_keys import OutputKey, StaleKeyTracker
from streamrank.formats.weights import format_part_key
from streamrank.kafka.changelog.topic_keys import list_live_keys
from streamrank.kafka.client import Connection
from streamrank.state import State

log = logging.getLogger(__name__)

_KEYED_STREAMS: tuple[OutputStream, ...] = ("snapshots", "weights")


@dataclass
class PreviousGeneration:
    marks: HiddenMarks = field(default_factory=dict)
    part_counts: dict[str, int] = field(default_factory=dict)  # weights keys, by board
    copy: CheckpointLocation | None = None  # its last checkpoint copy
    _round: int = -1  # of the newest state that was added

    def add_state(self, state: State) -> None:
        """Merge in a checkpoint or a copy. For an item that both mark, the newer state decides."""
        boards_state = State(state.meta["boards"], state.arrays)
        marks = read_marks(boards_state)
        for shard in split_state(boards_state):
            for name in shard.meta["boards"]:
                part_count = state.meta["most_parts"].get(name, 1)
                self.part_counts[name] = max(part_count, self.part_counts.get(name, 1))
        state_round = (state.meta.get("mark") or {}).get("round", -1)
        self.marks = self.marks | marks if state_round >= self._round else marks | self.marks
        self._round = max(self._round, state_round)

    def add_round(self, progress: ProgressRecord) -> None:
        """Merge in the marks of a round. Call it after `add_state`, in the order of rounds."""
        for board, item, event_time, is_hidden in progress.hidden_marks:
            if event_time >= self.marks.get((board, item), (event_time, False))[0]:
                self.marks[board, item] = event_time, is_hidden

    def find_stale_keys(self, connection: Connection, topics: Mapping[str, str]) -> StaleKeyTracker:
        """Return the keys on `topics`, or the saved boards' keys without the Read permission."""
        keys: list[OutputKey] = []
        for stream in _KEYED_STREAMS:
            if (live_keys := list_live_keys(connection, topics[stream])) is None:
                log.warning(
                    "cannot list the keys of %s, so only the boards of the last saved state are "
                    "deleted: grant Read on it",
                    topics[stream],
                )
                stale_keys = StaleKeyTracker(self._list_saved_keys())
                stale_keys.expire_boards_except(
                    ()
                )  # immediately: a restart could not list them again
                return stale_keys
            keys += [(stream, key) for key in live_keys]
        return StaleKeyTracker(keys)

    def _list_saved_keys(self) -> Iterator[OutputKey]:
        for name, part_count in self.part_counts.items():
            yield "snapshots", name.encode()
            for part in range(part_count):
                yield "weights", format_part_key(name, part)
