"""Columns whose cells are lists of numbers: `slots`, `ranks`, `scores` and each feature."""

from itertools import chain, compress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streamrank.common.array_types import Ints
from streamrank.common.columns import DictionaryColumn, ListColumn, StringColumn
from streamrank.events.flattening import ABSENT, LIST, NULL, classify_cells
from streamrank.events.numeric_fields import read_numbers

ABSENT_SIZE, INVALID_SIZE = -1, -2


class NumberLists(NamedTuple):
    """Event k's list is values[starts[k] : starts[k] + sizes[k]]. A non-number is not finite."""

    sizes: Ints  # ABSENT_SIZE for a missing or null cell, INVALID_SIZE for any other non-list
    starts: Ints
    values: NDArray[Any]

    @classmethod
    def from_column(cls, column: Any) -> Self:
        """Parse a sequence of cells, a ListColumn, or an array with one row per event."""
        sizes, elements = _split_lists(column)
        if isinstance(elements, np.ndarray) and elements.dtype.kind in "biuf":
            values = np.require(elements, np.float64, ["C", "W"])
        else:
            values = read_numbers(elements) if len(elements) else np.zeros(0)
        if isinstance(column, np.ndarray) and column.ndim == 2 and (width := column.shape[1]):
            return cls(sizes, np.arange(0, column.size, width), values)
        lengths = sizes.clip(0)
        return cls(sizes, np.cumsum(lengths) - lengths, values)

    @classmethod
    def create_absent(cls, event_count: int) -> Self:
        return cls(np.full(event_count, ABSENT_SIZE), np.zeros(event_count, np.int64), np.zeros(0))

    def select_events(self, selection: slice | Ints) -> Self:
        return self._replace(sizes=self.sizes[selection], starts=self.starts[selection])


def _split_lists(column: Any) -> tuple[Ints, Any]:
    """Return the length of each cell, negative if it is not a list, and all lists' elements."""
    if isinstance(column, ListColumn):
        return column.sizes.astype(np.int64), column.elements
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return np.full(len(column), column.shape[1]), column.ravel()
    if isinstance(column, DictionaryColumn | StringColumn | np.ndarray):
        column = column.tolist()
    kinds = classify_cells(column)
    sizes = np.where((kinds == ABSENT) | (kinds == NULL), ABSENT_SIZE, INVALID_SIZE)
    lists = list(compress(column, (kinds == LIST).tobytes()))
    sizes[kinds == LIST] = np.fromiter(map(len, lists), np.int64, len(lists))
    return sizes, list(chain.from_iterable(lists))
