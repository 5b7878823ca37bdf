"""Groups an input's events by the period of their `ts`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.common.errors import OptionError
from streamrank.config.model_options import parse_duration
from streamrank.events import Rejection
from streamrank.events.grammar import HIDE, INVALID
from streamrank.formats.tables.batch import InputBatch

PeriodParts = list[tuple[InputBatch, Ints]]  # batches, with the indices of one period's events

_YEAR, _WEEK = parse_duration("1y"), parse_duration("1w")
_FIRST_MONDAY = parse_duration("4d")
_MIN_TIME = -62_135_596_800.0  # 0001-01-01, the minimum of `datetime`
_MIN_PERIOD, _MAX_PERIOD = 1e-3, 1000 * _YEAR
_NO_TIME = 'a history needs a "ts", from the year 1 on, in every event'


def parse_period(period: object) -> float:
    """Return the duration `period` in seconds, or raise OptionError."""
    try:
        if not _MIN_PERIOD <= (seconds := parse_duration(period)) <= _MAX_PERIOD:
            raise ValueError(f"{period!r} is not from 1ms to 1000y")
    except ValueError as error:
        raise OptionError(f"invalid history period: {error}") from None
    return seconds


def compute_period_ends(times: Floats, period: float) -> Floats:
    """Return the first period end at or after each of `times`."""
    if period % _YEAR:
        origin = 0.0 if period % _WEEK else _FIRST_MONDAY
        return np.ceil((times - origin) / period) * period + origin
    step, previous_seconds = int(period // _YEAR), np.ceil(times).astype(np.int64) - 1
    years = previous_seconds.astype("M8[s]").astype("M8[Y]").astype(np.int64) + 1970
    ends = (years // step + 1) * step - 1970
    return np.asarray(ends.astype("M8[Y]").astype("M8[s]").astype(np.int64), np.float64)


def split_periods(
    batches: Iterable[InputBatch],
    period: float,
    handle_rejections: Callable[[InputBatch, Sequence[Rejection]], None],
) -> Iterator[tuple[float, PeriodParts]]:
    """Yield each period's end and valid events, oldest first. The newest event ends the last.

    A retraction or a hidden mark without `ts` belongs to the period of the event before it.
    """
    parts: defaultdict[float, PeriodParts] = defaultdict(list)
    previous_end = newest_time = -np.inf
    for batch in batches:
        events, headers = batch.events, batch.events.event_headers
        is_valid = headers["shape"] != INVALID
        is_dated = is_valid & events.has_ts & (events.times >= _MIN_TIME)
        needs_time = is_valid & ~is_dated & ~headers["retract"] & (headers["shape"] < HIDE)
        undated = [Rejection(i, "ts", _NO_TIME) for i in np.flatnonzero(needs_time).tolist()]
        handle_rejections(batch, sorted([*events.rejections, *undated], key=attrgetter("index")))
        newest_time = events.times[is_dated].max(initial=newest_time)
        dated_ends = np.append(previous_end, compute_period_ends(events.times[is_dated], period))
        previous_end, rows = dated_ends[-1], np.flatnonzero(is_valid & ~needs_time)
        ends = dated_ends[is_dated.cumsum()[rows]]
        order = np.argsort(ends, kind="stable")
        distinct_ends, starts = np.unique(ends[order], return_index=True)
        for end, group in zip(distinct_ends, np.split(rows[order], starts[1:]), strict=False):
            parts[float(end)].append((batch, group))
    leading_parts = parts.pop(-np.inf, [])
    for end in sorted(parts):
        yield min(end, float(newest_time)), leading_parts + parts.pop(end)
        leading_parts = []
