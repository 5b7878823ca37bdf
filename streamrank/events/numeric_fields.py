"""Parsing of numbers and of the field `ts`. In results, NaN is absent and infinity is invalid."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrank.common.array_types import Floats
from streamrank.common.columns import DictionaryColumn
from streamrank.common.epoch import convert_epoch
from streamrank.events.cells import MISSING, TEXT
from streamrank.events.iso_times import parse_iso_times
from streamrank.events.tree_column import TreeColumn

Column = Sequence[Any] | NDArray[Any]

_NAIVE_EPOCH, _EPOCH = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
_MIN_TIME = (datetime.min - _NAIVE_EPOCH).total_seconds()


def read_numbers(column: Column) -> Floats:
    if isinstance(column, DictionaryColumn):
        return read_numbers(column.values)[column.codes]
    if isinstance(column, TreeColumn):
        return column.read_numbers()
    weights = _convert_numeric_column(column)
    return _convert_cells(_parse_number, column) if weights is None else weights


def read_times(column: Column) -> Floats:
    """Parse a `ts` column to epoch seconds."""
    if isinstance(column, DictionaryColumn):
        return read_times(column.values)[column.codes]
    if isinstance(column, np.ndarray) and column.dtype.kind == "M":
        times: Floats = (column - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    elif isinstance(column, TreeColumn):
        times = _read_tree_times(column)
    elif (numbers := _convert_numeric_column(column)) is not None:
        times = convert_epoch(numbers)
    else:
        is_text = set(map(type, column)) == {str}
        times = _convert_cells(_parse_time_text if is_text else _parse_time, column)
    return np.where(times < _MIN_TIME, np.inf, times)


def _read_tree_times(column: TreeColumn) -> Floats:
    times: Floats = convert_epoch(column.read_numbers())
    if TEXT in column.kind_set:
        mask, texts = column.select_kind(TEXT)
        parsed = parse_iso_times(texts.tree, texts.nodes)
        if (is_other := np.isnan(parsed)).any():
            parsed[is_other] = _convert_cells(_parse_time_text, texts.take_cells(is_other))
        times[mask] = parsed
    return times


def _convert_numeric_column(column: Column) -> Floats | None:
    """Convert `column` to floats, or return None if it contains a non-number."""
    if isinstance(column, np.ndarray):
        is_numeric = column.dtype.kind in "iuf"
    else:
        is_numeric = type(column[0]) in (int, float) and set(map(type, column)) <= {int, float}
    with suppress(OverflowError):
        if is_numeric:
            return np.nan_to_num(np.array(column, np.float64), False, np.inf, np.inf, np.inf)
    return None


def _convert_cells(parse: Callable[[Any], float], column: Column) -> Floats:
    return np.fromiter(map(parse, column), np.float64, len(column))


def _parse_number(value: Any) -> float:
    if value is MISSING or value is None:
        return math.nan
    is_builtin = type(value) in (float, int)  # avoids the slow abstract base class check
    if is_builtin or (isinstance(value, Real | Decimal) and not isinstance(value, bool)):
        try:  # faster than `suppress`, and this runs per cell
            return float(value) if math.isfinite(value) else math.inf
        except OverflowError:
            pass
    return math.inf


def _parse_time(value: Any) -> float:
    if isinstance(value, str):
        return _parse_time_text(value)
    if isinstance(value, date | np.datetime64):
        return _parse_time_text(str(value))
    return float(convert_epoch(_parse_number(value)))


@lru_cache(maxsize=4096)
def _parse_time_text(text: str) -> float:
    try:
        if text.replace(".", "", 1).isdigit() and (len(text) != 8 or "." in text):  # not YYYYMMDD
            return float(convert_epoch(float(text)))
        parsed = datetime.fromisoformat(text)
    except ValueError:
        return math.inf
    return (parsed - (_EPOCH if parsed.tzinfo else _NAIVE_EPOCH)).total_seconds()
