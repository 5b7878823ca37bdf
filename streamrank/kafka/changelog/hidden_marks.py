"""Records changed hidden marks in the state topic, for the next generation to inherit."""

from collections import deque

import orjson

from streamrank.boards.hidden_marks import HiddenMarks
from streamrank.formats.progress import MarkChange

_MARK_BYTES_PER_ROUND = 64 << 10


class MarkQueue:
    """Spreads changed marks over progress records, whose size is bounded."""

    def __init__(self) -> None:
        self._queue: deque[tuple[int, MarkChange]] = deque()  # with their round numbers

    def __bool__(self) -> bool:
        return bool(self._queue)

    def take_marks(self, changes: HiddenMarks, sequence: int, copy_round: int) -> list[MarkChange]:
        """Queue the `changes` of round `sequence`, and return the marks to record in that round.

        Changes up to `copy_round` are dropped, because the checkpoint copy holds them.
        """
        self._queue.extend((sequence, (*key, *mark)) for key, mark in changes.items())
        marks, size = [], 0
        while self._queue and size < _MARK_BYTES_PER_ROUND:
            change_round, change = self._queue.popleft()
            if change_round > copy_round:
                marks.append(change)
                size += len(orjson.dumps(change))
        return marks
