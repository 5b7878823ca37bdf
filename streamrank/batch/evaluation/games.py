"""A batch's two-sided comparisons as arrays, with indices that are stable across batches."""

import threading
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from streamrank.batch.evaluation.slates import encode_keys, select_participants
from streamrank.boards.registry import get_board_names
from streamrank.common.array_types import Floats, Ints
from streamrank.events import EventBatch
from streamrank.events.board_lists import expand_board_lists
from streamrank.events.grammar import HIDE


class GameBatch(NamedTuple):
    """Games in CSR form. The first side is the winner, or either side of a draw."""

    starts: Ints  # game g has the members from starts[g] up to starts[g + 1]
    items: Ints  # by member: an index that is unique to the board and item
    signs: Floats  # by member: +1 on the first side, −1 on the second
    results: Floats  # of the first side: 1 or ½
    home_signs: Floats  # +1 if the first side has the earlier slot, −1 if the later, else 0
    boards: Ints
    weights: Floats  # negative for a retraction
    times: Floats  # epoch seconds, or the game's index if the log has no times


class GameEncoder:
    """Encodes each batch once, for all the threads that replay it. Every event has two sides."""

    def __init__(self, has_times: bool) -> None:
        self._has_times, self._game_count = has_times, 0
        self._boards: dict[Hashable, int] = {}
        self._items: dict[Hashable, int] = {}
        self._lock = threading.Lock()
        self._chunks: list[EventBatch] | None = None
        self._batches: list[GameBatch] = []

    def encode_chunks(self, chunks: list[EventBatch]) -> list[GameBatch]:
        with self._lock:
            if chunks is not self._chunks:
                self._chunks, self._batches = chunks, list(map(self._encode_events, chunks))
            return self._batches

    def _encode_events(self, events: EventBatch) -> GameBatch:
        events = events if events.board_lists is None else expand_board_lists(events)[0]
        rows = np.flatnonzero(events.event_headers["shape"] < HIDE)
        headers = events.event_headers[rows]
        sizes, members = select_participants(events, rows)
        starts = np.append(0, sizes.cumsum())
        first, last = members[starts[:-1]], members[starts[1:] - 1]
        boards = encode_keys(self._boards, get_board_names(events, rows))
        names = events.tokens.decode_strings(members["token"])
        items = encode_keys(self._items, zip(boards.repeat(sizes).tolist(), names, strict=True))
        side_numbers = (~members["is_teammate"]).cumsum()
        indices = self._game_count + np.arange(len(rows), dtype=np.float64)
        self._game_count += len(rows)
        return GameBatch(
            starts,
            items,
            np.where(side_numbers % 2, 1.0, -1.0),
            np.where(first["rank"] == last["rank"], 0.5, 1.0),
            np.sign(last["slot"].astype(np.float64) - first["slot"]),
            boards,
            np.where(headers["retract"], -1, 1) * events.weights[rows],
            events.times[rows] if self._has_times else indices,
        )
