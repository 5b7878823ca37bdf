"""A bounded, thinned history of each board's leading items.

A point holds the time of one snapshot, and one entry per leading item in rank order. An entry has a
hash of the item's id, so a point can be read only for an item that the caller already knows.
"""

import struct
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from itertools import accumulate, count, islice, pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrank.boards.state_validation import InvalidStateError
from streamrank.common.array_types import Floats, Ints
from streamrank.common.order import Order
from streamrank.snapshot import Snapshot
from streamrank.state import State

MAX_HISTORY_BYTES = 32 << 20  # of the points of all boards
_MIN_INTERVAL_SECONDS = 1.0  # between two points of a board
_INTERVAL_SECONDS_PER_BOARD = 1e-3  # limits all boards together to 1,000 points per second
_BUSY_BOARD_SHARE = 1 / 32  # a board with over this fraction of all events keeps the first limits
_EARLY_REDUCTION_SHARE, _EARLY_REDUCTION_STEPS = 7 / 8, 48  # of the limit; boards per point
_MAX_EXTRA_POINTS = 100  # recorded per call, beyond one per new snapshot
_SECTION = "history"
_TIME = struct.Struct("<d")
_ENTRY = np.dtype([("key", "<u8"), ("score", "<f4"), ("se", "<f4")])


class HistoryLimits(NamedTuple):
    point_count: int
    rank_count: int


# The next level applies to every board but the busiest once the total exceeds its limit.
_LEVELS = [
    HistoryLimits(*limits)
    for limits in (
        *((128, 100), (128, 50), (128, 20), (64, 20), (64, 10), (32, 10), (16, 10)),
        *((8, 10), (8, 5), (6, 4), (4, 3), (2, 3), (2, 1)),
    )
]


class BoardHistory(NamedTuple):
    """The immutable history of one board."""

    points: tuple[bytes, ...] = ()  # oldest first
    event_count: int = 0  # at the last point
    rank_count: int = _LEVELS[0].rank_count  # the maximum number of entries of a new point

    def find_series(self, items: Sequence[str]) -> tuple[Floats, Ints, Floats, Floats]:
        """Return the times, and the ranks, scores and `se` of `items`, by item and point.

        Where a point lacks an item, its rank is 0 and its other values are NaN.
        """
        keys, shape = _hash_items(items), (len(items), len(self.points))
        ranks, scores, se = np.zeros(shape, np.int64), *np.full((2, *shape), np.nan)
        entries = np.frombuffer(b"".join(point[_TIME.size :] for point in self.points), _ENTRY)
        starts = np.cumsum([0, *(len(point) // _ENTRY.itemsize for point in self.points)])
        rows, indices = np.nonzero(keys[:, None] == entries["key"])
        columns = starts.searchsorted(indices, "right") - 1
        ranks[rows, columns] = indices - starts[columns] + 1
        scores[rows, columns], se[rows, columns] = entries["score"][indices], entries["se"][indices]
        return np.array(_read_times(self.points)), ranks, scores, se


class HistoryRecorder:
    """Records the last snapshot of each interval. Any thread may look up a board in `boards`."""

    def __init__(self, order: Order, max_bytes: int = MAX_HISTORY_BYTES) -> None:
        self._boards: dict[str, BoardHistory] = {}
        self.boards: Mapping[str, BoardHistory] = MappingProxyType(self._boards)
        self.byte_count = 0
        self._order, self._max_bytes = order, max_bytes
        self._level = self._event_count = 0
        self._pending: OrderedDict[str, tuple[float, Snapshot]] = OrderedDict()  # by first time
        self._unreduced: list[str] = []  # boards that may exceed the limits of `_level`

    def add_snapshots(self, snapshots: Sequence[Snapshot], now: float) -> None:
        """Queue `snapshots`, after recording the queued ones whose interval has ended at `now`."""
        pending = self._pending
        interval = max(_MIN_INTERVAL_SECONDS, _INTERVAL_SECONDS_PER_BOARD * len(self._boards))
        oldest_names = list(islice(pending, len(snapshots) + _MAX_EXTRA_POINTS))
        for name in (*(snapshot.board for snapshot in snapshots), *oldest_names):
            if name in pending and abs(now - pending[name][0]) >= interval:
                self._record_snapshot(pending.pop(name)[1])
        for snapshot in snapshots:
            pending[snapshot.board] = pending.get(snapshot.board, (now,))[0], snapshot

    def add_section(self, state: State) -> State:
        """Record the queued snapshots, and return `state` with a copy of the history."""
        while self._pending:
            self._record_snapshot(self._pending.popitem(last=False)[1][1])
        if not self._boards:
            return state
        histories = self._boards.values()
        points = [point for history in histories for point in history.points]
        counts = [(len(h.points), h.event_count, h.rank_count) for h in histories]
        arrays: dict[str, NDArray[Any]] = {
            f"{_SECTION}/boards": np.array(counts, np.int64),
            f"{_SECTION}/point_sizes": np.fromiter(map(len, points), np.uint16, len(points)),
            f"{_SECTION}/points": np.frombuffer(b"".join(points), np.uint8),
        }
        meta = {"boards": list(self._boards), "level": self._level}
        return State(state.meta | {_SECTION: meta}, state.arrays | arrays)

    def load_section(self, state: State) -> None:
        """Load the history, if `state` has one."""
        if (meta := state.meta.get(_SECTION)) is None:
            return
        try:
            data = state.arrays[f"{_SECTION}/points"].tobytes()
            sizes = state.arrays[f"{_SECTION}/point_sizes"].tolist()
            counts = state.arrays[f"{_SECTION}/boards"].tolist()
            if sum(sizes) != len(data) or any(n % _ENTRY.itemsize != _TIME.size for n in sizes):
                raise ValueError("the point sizes do not match the points")
            if sum(row[0] for row in counts) != len(sizes):
                raise ValueError("the boards' point counts do not match the points")
            points = (data[start:end] for start, end in pairwise(accumulate(sizes, initial=0)))
            for name, (point_count, *fields) in zip(meta["boards"], counts, strict=True):
                self._set_history(name, BoardHistory(tuple(islice(points, point_count)), *fields))
            self._level = range(len(_LEVELS))[meta["level"]]
        except (LookupError, TypeError, ValueError) as error:
            raise InvalidStateError(
                f"the stored history is invalid ({type(error).__name__}: {error}): "
                "restore an earlier checkpoint, or reset the state and read the input again"
            ) from error
        self._unreduced = list(self._boards)

    def _record_snapshot(self, snapshot: Snapshot) -> None:
        assert snapshot.time is not None
        limits, time = self._get_limits(snapshot.events), snapshot.time.timestamp()
        indices = snapshot.find_top_indices(limits.rank_count, self._order)
        entries = np.empty(len(indices), _ENTRY)
        entries["key"] = _hash_items(snapshot.get_names(indices))
        entries["score"], entries["se"] = snapshot.scores[indices], snapshot.se[indices]
        points = self._boards.get(snapshot.board, BoardHistory()).points
        while points and _TIME.unpack_from(points[-1])[0] >= time:  # the clock was set back
            points = points[:-1]
        points = _reduce_points((*points, _TIME.pack(time) + entries.tobytes()), limits)
        self._set_history(snapshot.board, BoardHistory(points, snapshot.events, limits.rank_count))
        for step in count():  # the reduction starts early, so that no single call does all of it
            share = _EARLY_REDUCTION_SHARE if step < _EARLY_REDUCTION_STEPS else 1
            if self.byte_count <= share * self._max_bytes:
                break
            self._reduce_next_board()

    def _get_limits(self, event_count: int) -> HistoryLimits:
        is_busy = event_count > _BUSY_BOARD_SHARE * self._event_count
        return _LEVELS[0 if is_busy else self._level]

    def _reduce_next_board(self) -> None:
        """Apply the limits to one more board. Past the last level, drop a board's history."""
        if not self._unreduced and self._level == len(_LEVELS) - 1:
            names = sorted(self._boards, key=lambda name: self._boards[name].event_count)
            for name in names[: len(names) // 8 + 1]:
                self._set_history(name, BoardHistory())
                del self._boards[name]
            return
        if not self._unreduced:
            self._level, self._unreduced = self._level + 1, list(self._boards)
        points, event_count, _ = self._boards[name := self._unreduced.pop()]
        limits = self._get_limits(event_count)
        max_size = _compute_point_size(limits)
        if len(points) > limits.point_count or max(map(len, points), default=0) > max_size:
            points = _reduce_points(points, limits)
            self._set_history(name, BoardHistory(points, event_count, limits.rank_count))

    def _set_history(self, name: str, history: BoardHistory) -> None:
        previous = self._boards.get(name, BoardHistory())
        self.byte_count += sum(map(len, history.points)) - sum(map(len, previous.points))
        self._event_count += history.event_count - previous.event_count
        self._boards[name] = history


def _hash_items(items: Iterable[str]) -> Ints:
    encoded = (item.encode(errors="surrogatepass") for item in items)
    return np.frombuffer(b"".join(blake2b(e, digest_size=8).digest() for e in encoded), "<u8")


def _read_times(points: Iterable[bytes]) -> list[float]:
    return [_TIME.unpack_from(point)[0] for point in points]


def _compute_point_size(limits: HistoryLimits) -> int:
    return _TIME.size + limits.rank_count * _ENTRY.itemsize


def _reduce_points(points: tuple[bytes, ...], limits: HistoryLimits) -> tuple[bytes, ...]:
    """Truncate and thin `points` to `limits`. The first and the last point are kept.

    Each removal leaves the smallest gap in the square root of the age, so the spacing of the
    remaining points grows with that root.
    """
    max_size = _compute_point_size(limits)
    kept = [point[:max_size] for point in points]
    if len(kept) > limits.point_count:
        times = _read_times(kept)
        roots = [abs(times[-1] - time) ** 0.5 for time in times]
        while len(kept) > limits.point_count:
            gaps = [older - newer for older, newer in zip(roots, roots[2:], strict=False)]
            index = gaps.index(min(gaps)) + 1
            del kept[index], roots[index]
    return tuple(kept)
