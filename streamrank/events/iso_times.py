"""Converts the common form of ISO 8601 times to epoch seconds, without Python objects."""

import numpy as np

from streamrank.common.array_types import Bytes, Floats, Ints
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.events.value_tree import ValueTree

_MIN_YEAR, _MAX_YEAR = 1700, 2200  # within these, a float holds epoch microseconds exactly
_DATE_TIME_BYTES = len("2025-01-02T03:04:05")
_DAYS_BEFORE_MONTH = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_NOT_DIGIT = 100_000  # exceeds every valid field


def parse_iso_times(tree: ValueTree, nodes: Ints) -> Floats:
    """Parse the strings `nodes` as `datetime.fromisoformat` does, with UTC as the default zone.

    The form is YYYY-MM-DD, T or a space, HH:MM:SS, an optional fraction, and an optional Z or
    ±HH:MM. Any other string, valid or not, gives NaN.
    """
    times = np.empty(len(nodes))
    _parse_nodes(tree, nodes, times)
    return times


@jit_no_alloc
def _parse_nodes(tree: ValueTree, nodes: Ints, times: Floats) -> None:
    for index in range(len(nodes)):
        start = tree.references[nodes[index]]
        times[index] = _parse_time(tree.data, start, start + tree.sizes[nodes[index]])


@jit_inline
def _read_digits(data: Bytes, position: int, count: int) -> int:
    number = 0
    for offset in range(count):
        digit = data[np.uint64(position + offset)] - ord("0")
        number = 10 * number + (digit if 0 <= digit <= 9 else _NOT_DIGIT)
    return number


@jit_inline
def _count_leap_years(last_year: int) -> int:
    return last_year // 4 - last_year // 100 + last_year // 400


@jit_inline
def _parse_time(data: Bytes, start: int, end: int) -> float:
    position = start + _DATE_TIME_BYTES
    if position > end or not (
        data[start + 4] == data[start + 7] == ord("-")
        and (data[start + 10] == ord("T") or data[start + 10] == ord(" "))
        and data[start + 13] == data[start + 16] == ord(":")
    ):
        return np.nan
    year, month = _read_digits(data, start, 4), _read_digits(data, start + 5, 2)
    day, hour = _read_digits(data, start + 8, 2), _read_digits(data, start + 11, 2)
    minute, second = _read_digits(data, start + 14, 2), _read_digits(data, start + 17, 2)
    if not (_MIN_YEAR <= year <= _MAX_YEAR and 1 <= month <= 12):
        return np.nan
    leap_days = _count_leap_years(year - (month <= 2))
    month_days = _DAYS_BEFORE_MONTH[month] - _DAYS_BEFORE_MONTH[month - 1]
    if month == 2:
        month_days += _count_leap_years(year) - leap_days
    if not (1 <= day <= month_days and hour < 24 and minute < 60 and second < 60):
        return np.nan
    days = 365 * (year - 1970) + leap_days - _count_leap_years(1969)
    minutes = 60 * (24 * (days + _DAYS_BEFORE_MONTH[month - 1] + day - 1) + hour) + minute

    microseconds = 0
    if position < end and data[position] == ord("."):
        position, unit = position + 1, 100_000
        while position < end and _read_digits(data, position, 1) < 10:
            microseconds += unit * _read_digits(data, position, 1)
            position, unit = position + 1, unit // 10
        if unit == 100_000:
            return np.nan
    if end - position == 6 and data[position + 3] == ord(":"):
        sign = 1 if data[position] == ord("+") else -1 if data[position] == ord("-") else 0
        zone_hours = _read_digits(data, position + 1, 2)
        zone_minutes = _read_digits(data, position + 4, 2)
        if sign == 0 or zone_hours >= 24 or zone_minutes >= 60:
            return np.nan
        minutes -= sign * (60 * zone_hours + zone_minutes)
    elif position != end and (end - position != 1 or data[position] != ord("Z")):
        return np.nan
    return float((60 * minutes + second) * 1_000_000 + microseconds) / 1e6
