"""Decides when to delete the keys that an earlier generation left on the output topics."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

from streamrank.formats.messages import Message, OutputStream

OutputKey = tuple[OutputStream, bytes]

_TOMBSTONES_PER_ROUND = 10_000


class StaleKeyTracker:
    """A board's keys remain until it is published again, or is known to have no events.

    So a board that exists in both generations is never absent from the topics.
    """

    def __init__(self, keys: Iterable[OutputKey] = ()) -> None:
        self._undecided: dict[bytes, list[OutputKey]] = defaultdict(list)  # by board
        self._due: dict[OutputKey, None] = {}
        for key in sorted(keys):
            self._undecided[_get_board(key)].append(key)

    def __bool__(self) -> bool:
        return bool(self._undecided or self._due)

    @property
    def has_due_keys(self) -> bool:
        return bool(self._due)

    def expire_boards_except(self, board_names: Iterable[str]) -> None:
        for board in self._undecided.keys() - {name.encode() for name in board_names}:
            self._expire_board(board)

    def create_tombstones(self, messages: Sequence[Message]) -> list[Message]:
        """Return the tombstones to commit with `messages`. Call it for every transaction."""
        for message in messages:
            if message.stream != "dead" and message.key is not None:
                key: OutputKey = message.stream, message.key
                self._expire_board(_get_board(key))
                self._due.pop(key, None)
        keys = list(islice(self._due, _TOMBSTONES_PER_ROUND))
        for key in keys:
            del self._due[key]
        return [Message(stream, key, None) for stream, key in keys]

    def _expire_board(self, board: bytes) -> None:
        self._due.update(dict.fromkeys(self._undecided.pop(board, ())))


def _get_board(output_key: OutputKey) -> bytes:
    stream, key = output_key
    return key.rpartition(b"/")[0] if stream == "weights" else key
