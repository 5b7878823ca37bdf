"""The interface between table formats and layouts: a header, and chunks of rows."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol, Self

import numpy as np

from streamrank.common.array_types import Flags, Ints
from streamrank.common.columns import DictionaryColumn
from streamrank.formats.tables.batch import Part

CHUNK_ROWS = 1 << 16
ROW_ERROR = -1  # pseudo-column: the error message for a malformed row, or None


@dataclass(frozen=True)
class NumberColumn(DictionaryColumn):
    """A column whose `values` is an array of all its cells, with NaN for an empty one."""

    values: Any

    @classmethod
    def from_array(cls, numbers: Any) -> Self:
        return cls(np.asarray(numbers, np.float64), np.arange(len(numbers)))

    def __getitem__(self, index: int) -> float | None:
        return None if np.isnan(number := float(self.values[index])) else number

    def tolist(self) -> list[Any]:
        return list(np.where(np.isnan(self.values), None, self.values.astype(object)))

    def take_cells(self, selection: Ints | Flags | slice) -> "NumberColumn":
        return self.from_array(self.values[selection])


@dataclass(frozen=True)
class RowChunk:
    """Rows of a table, stored by column."""

    cells: Mapping[int, DictionaryColumn]  # by column index
    numbers: Ints  # line or row number of each row; −1 after grouping
    repeats: Ints | None = None  # after grouping, the number of equal rows that each row represents
    distinct_count: int = 0  # after grouping, the number of distinct rows in the whole table

    def __len__(self) -> int:
        return len(self.numbers)

    @classmethod
    def from_values(cls, cells: Mapping[int, Sequence[Any]], numbers: Sequence[int] | Ints) -> Self:
        coded = {column: DictionaryColumn.from_cells(values) for column, values in cells.items()}
        return cls(coded, np.asarray(numbers, np.int64))

    @classmethod
    def from_chunks(cls, chunks: Sequence["RowChunk"]) -> Self:
        cells = {
            key: _concatenate_columns([c.cells[key] for c in chunks]) for key in chunks[0].cells
        }
        return cls(cells, np.concatenate([chunk.numbers for chunk in chunks]))

    def select_rows(self, selection: Ints | Flags | slice) -> "RowChunk":
        cells = {column: coded.take_cells(selection) for column, coded in self.cells.items()}
        repeats = None if self.repeats is None else self.repeats[selection]
        return RowChunk(cells, self.numbers[selection], repeats, self.distinct_count)

    def split_chunks(self) -> Iterator["RowChunk"]:
        """Split grouped rows into cache-sized chunks of at least 8 rows per distinct value."""
        columns = (c for c in self.cells.values() if not isinstance(c, NumberColumn))
        size = max(CHUNK_ROWS, *(8 * len(coded.values) for coded in columns))
        if self.repeats is None or (count := len(self) // size) < 2:
            return iter([self])
        bounds = (index * len(self) // count for index in range(count + 1))
        return (self.select_rows(slice(*ends)) for ends in pairwise(bounds))

    def count_rows(self, selection: Flags) -> int:
        """Return the number of input rows that the mask `selection` represents."""
        return int(selection.sum() if self.repeats is None else self.repeats[selection].sum())


def _concatenate_columns(columns: Sequence[DictionaryColumn]) -> DictionaryColumn:
    if all(isinstance(column, NumberColumn) for column in columns):
        return NumberColumn.from_array(np.concatenate([column.values for column in columns]))
    return DictionaryColumn.concatenate_columns(columns)


class RowSpool(Protocol):
    """Temporary storage for rows that are read a second time and may not fit in memory."""

    def write(self, rows: RowChunk, /) -> int:
        """Append `rows` and return their offset. All writes must precede the first read."""

    def read(self, offset: int, /) -> RowChunk:
        """Return the rows that were written at `offset`."""


SpoolFactory = Callable[[], AbstractContextManager[RowSpool]]


class SourceTable:
    """An open table: the base class of all table formats."""

    name: str
    header: list[str]
    unit = "row"  # the unit of `RowChunk.numbers`, for error messages
    first_number = 1
    is_text = False  # whether all cells are stored as text
    resolves_paths = False  # whether `header` already has each requested path that has a value
    decimal_point = True  # whether the "." in "1.234" is a decimal mark by default
    implied_columns: Mapping[str, tuple[str, ...]] = {}  # headings by role, set by the format
    number_columns: Collection[int] = ()  # these may be returned as a NumberColumn

    def request_numbers(self, columns: Collection[int]) -> None:
        """Allow `columns` to be read as arrays of numbers, with a decimal point if in text."""
        self.number_columns = columns

    def format_location(self, number: int) -> str:
        """Return the error message prefix for line or row `number`."""
        return f"{self.name}, {self.unit} {number}"

    def read_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        """Read the columns with the indices `columns`, in row order."""
        raise NotImplementedError

    def read_grouped_rows(self, columns: Sequence[int], part: Part) -> Iterator[RowChunk]:
        """Read in any order, possibly merging equal rows. Background work may start at once."""
        return self.read_rows(columns)

    def reread_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        """Read the rows again, in order. Yields nothing if the input is a pipe."""
        return self.read_rows(columns)
