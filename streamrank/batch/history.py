"""Ranks a complete input as of the end of each period, in one warm-started pass."""

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, overload

from streamrank.batch.fit import format_convergence_warning, select_boards
from streamrank.batch.periods import parse_period, split_periods
from streamrank.boards import LocalBoardSet
from streamrank.boards.identification import require_identified
from streamrank.common.errors import DisconnectedError, OptionError
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.files.sources import InputReader, Source
from streamrank.snapshot import Snapshot
from streamrank.snapshot.comparison import apply_anchor_option, parse_anchor

if TYPE_CHECKING:
    import pandas

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _HistoryOptions(ModelOptions, StoreOptions, FileOptions):
    """The keyword options of `fit_history`."""


class History(Sequence[Snapshot]):
    """A board's snapshots, oldest first. The `time` of each is the end of its period."""

    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        self._snapshots = snapshots

    def __len__(self) -> int:
        return len(self._snapshots)

    @overload
    def __getitem__(self, index: int) -> Snapshot: ...
    @overload
    def __getitem__(self, index: slice) -> "History": ...
    def __getitem__(self, index: int | slice) -> "Snapshot | History":
        if isinstance(index, slice):
            return History(self._snapshots[index])
        return self._snapshots[index]

    def __repr__(self) -> str:
        return f"<History of {len(self)} snapshots>"

    def to_pandas(self) -> "pandas.DataFrame":
        """Return one row per period and item: `time`, and the columns of `Snapshot.to_pandas`."""
        import pandas

        frame = pandas.concat([snapshot.to_pandas() for snapshot in self], ignore_index=True)
        times = pandas.DatetimeIndex([snapshot.time for snapshot in self])
        frame.insert(0, "time", times.repeat(list(map(len, self))))
        return frame


def fit_history(
    source: Source,
    period: str | float | timedelta,
    *,
    board: str | None = None,
    tol: float = 1e-6,
    max_iterations: int | None = None,
    with_se: bool = True,
    anchor: str | tuple[str | int, float] | None = None,
    **options: Any,
) -> History:
    """Rank the items as of the end of each period that has events.

    Each snapshot equals `fit` on the events whose `ts` is at most its `time`. `period` is a
    duration such as "30d", a timedelta, or seconds. The other arguments, the warnings and the
    errors are those of `fit`. With `anchor`, the periods that lack its item are omitted.
    """
    seconds, validated = parse_period(period), _HistoryOptions.from_values(**options)
    try:
        anchor_item = parse_anchor(anchor)[0] if isinstance(anchor, str) else anchor and anchor[0]
    except (LookupError, TypeError, ValueError) as error:
        raise OptionError(f"invalid anchor {anchor!r:.200}: {error}") from None
    snapshots: list[Snapshot] = []
    with InputReader(source, validated) as reader:
        limits = tol, max_iterations, with_se
        for snapshot in solve_periods(reader, seconds, validated, {}, validated, board, *limits):
            if snapshots and snapshot.board != snapshots[0].board:
                names = f"{snapshots[0].board!r} and {snapshot.board!r}"
                raise OptionError(f"the events are on {names}: pick one with board=")
            if anchor is not None and anchor_item is not None and anchor_item in snapshot:
                snapshot = apply_anchor_option(snapshot, anchor)
            append_snapshot(snapshots, snapshot)
    if reader.skipped.invalid_count:
        warnings.warn(" ".join(reader.skipped.format_notes()), RuntimeWarning, stacklevel=2)
    if unconverged := next((s for s in snapshots if not s.convergence.converged), None):
        warnings.warn(format_period_warning(unconverged), RuntimeWarning, stacklevel=2)
    if anchor is not None:  # without the item in any period, this raises
        anchored = [snapshot for snapshot in snapshots if snapshot.anchor]
        snapshots = anchored or [apply_anchor_option(snapshots[-1], anchor)]
    return History(snapshots)


def solve_periods(
    source: InputReader,
    period: float,
    model: ModelOptions,
    overrides: Mapping[str, ModelOptions],
    store: StoreOptions,
    board: str | None,
    tol: float,
    max_iterations: int | None,
    with_se: bool,
) -> Iterator[Snapshot]:
    """Yield, period by period, a snapshot of each changed board, or only of `board`."""
    boards = LocalBoardSet(model, overrides, store)
    requirements = ReadRequirements.from_models([model, *overrides.values()])
    requirements = replace(requirements, timestamps=True, event_order=True)
    latest: dict[str, Snapshot] = {}
    errors: dict[str, DisconnectedError] = {}
    event_counts: dict[str, int] = {}
    batches = source.read_batches(time.time(), requirements)
    for end, parts in split_periods(batches, period, source.handle_rejections):
        with boards.sort_by_time():
            for batch, rows in parts:
                result = boards.apply_events(batch.events.select_events(rows, []))
                rejections = [replace(r, index=int(rows[r.index])) for r in result.rejections]
                source.handle_rejections(batch, rejections)
        for name in boards.get_changed_names():
            event_count = int(boards[name].record["events"])
            if board not in (None, name) or event_counts.get(name) == event_count:
                continue
            event_counts[name] = event_count
            try:
                boards.solve_boards([name], tol, max_iterations)
            except DisconnectedError as error:  # later events may connect the items
                errors[name] = error
                continue
            errors.pop(name, None)
            if with_se:
                boards[name].compute_standard_errors()
            version = latest[name].version + 1 if name in latest else 1
            date = _EPOCH + timedelta(seconds=end)
            latest[name] = replace(boards.build_snapshot(name), time=date, version=version)
            yield latest[name]
    for name in select_boards(boards, board):
        if name in errors:
            raise errors[name]
        require_identified(latest[name], boards[name].identification)


def append_snapshot(snapshots: list[Snapshot], snapshot: Snapshot) -> None:
    """Append `snapshot`, and drop the previous one's covariance, whose size can be quadratic."""
    if snapshots:
        source = snapshots[-1].anchor_source
        source = None if source is None else replace(source, covariance=None)
        snapshots[-1] = replace(snapshots[-1], covariance=None, anchor_source=source)
    snapshots.append(snapshot)


def format_period_warning(snapshot: Snapshot) -> str:
    """Return the warning message for a period whose solve did not converge."""
    return f"as of {snapshot.time:%Y-%m-%d %H:%M:%S}, {format_convergence_warning(snapshot)}"
