"""Hidden marks separate from the counts: reading, merging and applying them."""

import logging
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
import orjson

from streamrank.boards.ingest import HiddenMarks
from streamrank.boards.local_boards import LocalBoardSet
from streamrank.boards.sharded_state import split_state
from streamrank.events.decoding import decode_events
from streamrank.state import State

__all__ = ["HiddenMarks", "apply_marks", "merge_marks", "read_marks"]

log = logging.getLogger(__name__)

Key = TypeVar("Key")


def merge_marks(
    marks: dict[Key, tuple[float, bool]], changes: Iterable[tuple[Key, tuple[float, bool]]]
) -> None:
    """Merge a shard's `changes` into `marks`. The later event time wins, and on a tie, hidden."""
    for key, mark in changes:
        marks[key] = max(mark, marks.get(key, mark))


def read_marks(state: State) -> HiddenMarks:
    """Return the marks in `state`, which is a result of `BoardSet.export_state`."""
    marks: HiddenMarks = {}
    for shard in split_state(state):
        arrays = shard.arrays
        if len(indices := np.flatnonzero(~np.isnan(arrays["item_marked_at"]))):
            boards, items = shard.meta["boards"], orjson.loads(arrays["item_ids"].tobytes())
            keys = [(boards[arrays["item_boards"][index]], items[index]) for index in indices]
            times, flags = (arrays[k][indices].tolist() for k in ("item_marked_at", "item_hidden"))
            merge_marks(marks, zip(keys, zip(times, flags, strict=True), strict=True))
    return marks


def apply_marks(boards: LocalBoardSet, marks: HiddenMarks, now: float) -> None:
    """Set `marks` on empty `boards`. They do not count as events, so no board is published."""
    if not marks:
        return
    events = [
        {"board": board, "item": item, "hidden": is_hidden}
        for (board, item), (_, is_hidden) in marks.items()
    ]
    event_times = np.minimum([event_time for event_time, _ in marks.values()], now)
    batch = decode_events(events, event_times, has_record_times=True)
    if rejections := boards.apply_events(batch).rejections:
        log.warning("%d hidden marks were dropped: %s", len(rejections), rejections[0].message)
    for name in boards.names:
        record = boards[name].record
        record["events"] = record["pending_batch"] = 0
