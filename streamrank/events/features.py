"""The field `features`. It stays unparsed until a board's options name the features to read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product, repeat
from typing import Any, NamedTuple, Self

import numpy as np

from streamrank.common.array_types import Bytes, Flags, Floats, Ints, RecordArray
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.common.text import format_value
from streamrank.events.grammar import HIDE
from streamrank.events.number_lists import ABSENT_SIZE, NumberLists
from streamrank.events.rejection import MAX_FEATURE_VALUE, ErrorCode, Rejection, create_rejection

_BLOCK_EVENTS = 4096  # their headers and output rows stay in the CPU cache for all features


@dataclass(frozen=True)
class FeatureColumns:
    """The column `features` by name: each a column of lists, or an array with a row per event."""

    columns: Mapping[str, Any]
    size: int
    objects: Any = None  # a column of objects, for the features that are not in `columns`

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, Any]:
        cells = {name: column[index] for name, column in self.columns.items()}
        others = None if self.objects is None else self.objects[index]
        converted = {name: _convert_cell(cell) for name, cell in cells.items()}
        return {**others, **converted} if isinstance(others, Mapping) else converted

    def tolist(self) -> list[dict[str, Any]]:
        if self.objects is not None:
            return list(map(self.__getitem__, range(self.size)))
        lists = (c if isinstance(c, list) else c.tolist() for c in self.columns.values())
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*lists, strict=True)]


@dataclass(frozen=True)
class EventFeatures:
    """The `features` of a batch: event k's are in cell `rows[k]` of `column`."""

    column: Any  # a FeatureColumns, or one cell per event
    rows: Ints | None = None  # None selects every cell
    _parsed: dict[str, NumberLists] = field(default_factory=dict)  # shared between selections

    def select_events(self, selection: slice | Ints) -> Self:
        rows = np.arange(len(self.column)) if self.rows is None else self.rows
        return replace(self, rows=rows[selection])

    def read_feature(self, name: str) -> NumberLists:
        if name not in self._parsed:
            self._parsed[name] = NumberLists.from_column(self._extract_column(name))
        lists = self._parsed[name]
        return lists if self.rows is None else lists.select_events(self.rows)

    def get_cell(self, name: str, event: int) -> Any:
        cell = self.column[event if self.rows is None else int(self.rows[event])]
        return _convert_cell(cell.get(name)) if isinstance(cell, Mapping) else None

    def _extract_column(self, name: str) -> Any:
        if isinstance(cells := self.column, FeatureColumns):
            if name in cells.columns:
                return cells.columns[name]
            cells = [None] * len(cells) if cells.objects is None else cells.objects
        cells = cells.tolist() if hasattr(cells, "tolist") else cells
        try:
            return list(map(dict.get, cells, repeat(name)))
        except TypeError:  # a cell is not a dict
            return [cell.get(name) if isinstance(cell, Mapping) else None for cell in cells]


class FeatureRequest(NamedTuple):
    """How each board reads one feature."""

    columns: Ints  # the feature's index in the board's option `features`, or −1
    is_relative: Flags


def read_features(
    features: EventFeatures | None,
    requests: Mapping[str, FeatureRequest],
    headers: RecordArray,
    participants: RecordArray,
    boards: Ints,
    values: Floats,
) -> list[Rejection]:
    """Write each participant's features to its row of `values`. Return the events that fail.

    `boards` holds each event's index in the arrays of `requests`, negative to skip the event.
    """
    rejections: dict[int, Rejection] = {}
    codes = np.empty(min(len(headers), _BLOCK_EVENTS), np.uint8)
    absent = NumberLists.create_absent(0 if features else len(headers))
    columns = {name: features.read_feature(name) if features else absent for name in requests}
    for start, name in product(range(0, len(headers), _BLOCK_EVENTS), requests):
        block = slice(start, start + _BLOCK_EVENTS)
        arrays = headers[block], participants, boards[block], values, codes
        if _copy_feature(columns[name].select_events(block), requests[name], *arrays):
            for offset in np.flatnonzero(codes[: len(headers) - start]).tolist():
                if (index := start + offset) not in rejections:
                    cell = format_value(features and features.get_cell(name, index))
                    rejections[index] = create_rejection(index, codes[offset], name, cell)
    return list(rejections.values())


def _convert_cell(cell: Any) -> Any:
    if isinstance(cell, list):
        return list(map(_convert_cell, cell))
    return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell


@jit_no_alloc
def _copy_feature(
    lists: NumberLists,
    request: FeatureRequest,
    headers: RecordArray,
    participants: RecordArray,
    boards: Ints,
    values: Floats,
    codes: Bytes,
) -> int:
    """Write each event's error code, or 0, to `codes`. Return the number of errors."""
    error_count = 0
    for event in range(len(headers)):
        header, board, code = headers[event], boards[event], 0
        if board >= 0 and header.shape < HIDE and request.columns[board] >= 0:
            start, size = np.uint64(lists.starts[event]), lists.sizes[event]
            total = _sum_values(lists.values, start, size) if size == header.side_count else np.nan
            divisor = total + 1 if request.is_relative[board] else 1.0
            if np.isnan(total):
                is_absent = size == ABSENT_SIZE
                code = ErrorCode.MISSING_FEATURE.value if is_absent else ErrorCode.FEATURE.value
            elif divisor <= 0:
                code = ErrorCode.RELATIVE_FEATURE.value
            else:
                first, column = header.first_participant, np.uint64(request.columns[board])
                for index in range(np.uint64(first), np.uint64(first + header.size)):
                    value = lists.values[start + participants[index].side] / divisor
                    values[index, column] = value + 0.0  # −0.0 becomes 0.0
        codes[event] = code
        error_count += code != 0
    return error_count


@jit_inline
def _sum_values(values: Floats, start: Any, size: Any) -> float:
    """Return the sum of `size` values from `start`, or NaN if one is out of range.

    The sum is compensated, so that a retraction may list the sides in another order.
    """
    total, error = 0.0, 0.0
    for index in range(start, start + np.uint64(size)):
        value = values[index]
        if not abs(value) <= MAX_FEATURE_VALUE:
            return np.nan
        updated = total + value
        added = updated - total
        total, error = updated, error + ((total - (updated - added)) + (value - added))
    return total + error
