"""Converts the cells of mapped paths to the types of event fields, each cell independently.

The cells are a list or a TreeColumn, which is returned as it is if no cell needs a conversion.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags, Floats
from streamrank.common.columns import ListColumn, StringColumn
from streamrank.common.epoch import convert_epoch
from streamrank.events import MISSING
from streamrank.events.cells import ABSENT, FLOAT, INTEGER, LIST, NULL
from streamrank.events.numeric_fields import read_times
from streamrank.events.tree_column import TreeColumn
from streamrank.formats.tables.dates import INVALID_DATE, DateParser
from streamrank.formats.tables.normalization import normalize_value
from streamrank.formats.tables.value_parsing import AmbiguousValueError, parse_flag

_ABSENT_TYPES = frozenset([type(None), type(MISSING)])
_ID_TYPES = _ABSENT_TYPES | {str, int}
_MIN_COMPACT_DATE, _MAX_COMPACT_DATE = 1e7, 1e8  # YYYYMMDD


def is_absent(cells: Sequence[Any]) -> bool:
    """Return whether all `cells` are MISSING."""
    if isinstance(cells, TreeColumn):
        return cells.kind_set == {ABSENT}
    return cells[0] is MISSING and cells.count(MISSING) == len(cells)


def find_present(cells: Sequence[Any]) -> Flags:
    """Return a mask of the `cells` that are neither null nor MISSING."""
    if isinstance(cells, TreeColumn):
        return cells.kinds > NULL
    return ~np.frombuffer(bytes(map(_ABSENT_TYPES.__contains__, map(type, cells))), np.bool_)


def replace_missing(cells: Sequence[Any]) -> Any:
    if isinstance(cells, TreeColumn):
        return cells.replace_absent()
    return [None if cell is MISSING else cell for cell in cells]


def convert_field(field: str, cells: list[Any]) -> Any:
    """Return the column of the event field `field`. An invalid cell is left for the grammar."""
    if field == "ts":
        times = parse_times(cells)
        if np.isfinite(times).all():
            return times
        return [t if np.isfinite(t) else c for t, c in zip(times.tolist(), cells, strict=True)]
    if field in ("tie", "retract", "hidden"):
        return _convert_other_types(cells, _ABSENT_TYPES | {bool}, _convert_flag)
    if field == "weight":
        return _convert_other_types(cells, _ABSENT_TYPES | {int, float}, _convert_number)
    if field == "slots":
        return convert_number_lists(cells)
    if isinstance(cells, TreeColumn) and not _has_integral_float(cells):
        return cells
    if strings := StringColumn.from_cells(cells):
        return strings
    if set(map(type, cells)) == {list}:
        elements = StringColumn.from_cells(list(chain.from_iterable(cells)))
        if elements:
            return ListColumn(elements, np.fromiter(map(len, cells), np.int64, len(cells)))
    return convert_ids(cells)


def convert_ids(cells: list[Any]) -> list[Any]:
    """Convert bytes, UUIDs and integral floats to ids, as in a file."""
    return _convert_other_types(cells, _ID_TYPES, _normalize_id)


def convert_number_lists(cells: list[Any]) -> list[Any]:
    """Parse the numeric strings in lists. A list that has no value becomes None."""
    if isinstance(cells, TreeColumn) and _has_only_kinds(cells, {INTEGER}):
        return cells
    with suppress(TypeError):
        if set(map(type, chain.from_iterable(cells))) <= {int}:
            return cells
    return [_convert_number_list(cell) if type(cell) is list else cell for cell in cells]


def parse_times(cells: list[Any]) -> Floats:
    """Return epoch seconds: NaN for an absent cell, and infinity for an invalid one."""
    times = None
    first = (cells.take_cells(slice(1)) if isinstance(cells, TreeColumn) else cells)[0]
    with suppress(TypeError, ValueError):
        if type(first) is str and first.isdigit() and "".join(cells).isdigit():
            times = convert_epoch(np.fromiter(map(float, cells), np.float64, len(cells)))
    times = read_times(cells) if times is None else times
    is_compact = (times >= _MIN_COMPACT_DATE) & (times < _MAX_COMPACT_DATE)
    for index in np.flatnonzero(np.isinf(times) | is_compact).tolist():
        times[index] = _parse_date(cells[index])
    return times


def _has_only_kinds(cells: TreeColumn, kinds: set[int]) -> bool:
    """Return whether each cell is absent, null, of one of `kinds`, or a list of `kinds`."""
    if not cells.kind_set <= {ABSENT, NULL, LIST, *kinds}:
        return False
    return LIST not in cells.kind_set or cells.select_kind(LIST)[1].elements.kind_set <= kinds


def _has_integral_float(cells: TreeColumn) -> bool:
    """Return whether any cell or element holds the only JSON value that `convert_ids` changes."""
    if FLOAT in cells.kind_set and (cells.select_kind(FLOAT)[1].read_numbers() % 1 == 0).any():
        return True
    return LIST in cells.kind_set and _has_integral_float(cells.select_kind(LIST)[1].elements)


def _parse_date(cell: Any) -> float:
    """Parse a date notation of files, if the cell alone determines its meaning."""
    if type(cell) in (str, int, float):
        with suppress(AmbiguousValueError, OverflowError):
            (parsed,) = DateParser(None).parse_values([cell])
            if parsed != INVALID_DATE and parsed is not None:
                return float(read_times([parsed])[0])
    return np.inf


def _convert_other_types(
    cells: list[Any], valid_types: frozenset[type], convert: Callable[[Any], Any]
) -> list[Any]:
    types = cells.get_types() if isinstance(cells, TreeColumn) else set(map(type, cells))
    if types <= valid_types:
        return cells
    return [cell if type(cell) in valid_types else convert(cell) for cell in cells]


def _normalize_id(cell: Any) -> Any:
    with suppress(RecursionError):
        return normalize_value(cell)
    return {}  # an invalid id


def _convert_flag(cell: Any) -> Any:
    flag = parse_flag(cell) if type(cell) in (str, int, float) else -1
    return cell if flag < 0 else bool(flag)


def _convert_number(cell: Any) -> Any:
    with suppress(ValueError):
        if type(cell) is str:
            return int(cell) if cell.isdigit() else float(cell)
    return cell


def _convert_number_list(cell: list[Any]) -> list[Any] | None:
    return None if _ABSENT_TYPES.issuperset(map(type, cell)) else list(map(_convert_number, cell))
