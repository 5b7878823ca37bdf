"""Array-backed column types, which avoid one Python object per cell."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamrank.common.array_types import Flags, Ints


@dataclass(frozen=True)
class DictionaryColumn:
    """A dictionary-encoded column: cell k is values[codes[k]]."""

    values: Sequence[Any]
    codes: Ints

    @classmethod
    def from_cells(cls, cells: Sequence[Any]) -> Self:
        """Encode `cells`. Equal cells share a code, assigned in order of first appearance."""
        code_by_value: defaultdict[Any, int] = defaultdict(count().__next__)
        try:
            codes = np.fromiter(map(code_by_value.__getitem__, cells), np.int64, len(cells))
        except TypeError:  # lists cannot be hashed
            return cls(cells, np.arange(len(cells)))
        return cls(list(code_by_value), codes)

    @classmethod
    def concatenate_columns(cls, parts: Sequence["DictionaryColumn"]) -> Self:
        """Concatenate `parts`, merging their dictionaries so that equal cells share a code."""
        merged = cls.from_cells(list(chain.from_iterable(part.values for part in parts)))
        starts = np.cumsum([0, *(len(part.values) for part in parts[:-1])])
        offset_parts = zip(starts, parts, strict=True)
        codes = [merged.codes[start:][part.codes] for start, part in offset_parts]
        return cls(merged.values, np.concatenate(codes))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int) -> Any:
        return self.values[self.codes[index]]

    def tolist(self) -> list[Any]:
        return list(map(self.values.__getitem__, self.codes.tolist()))

    def map_values(self, function: Callable[[Any], Any]) -> "DictionaryColumn":
        return DictionaryColumn(list(map(function, self.values)), self.codes)

    def map_to_array(
        self, function: Callable[[Any], Any], dtype: DTypeLike = np.bool_
    ) -> NDArray[Any]:
        """Apply `function` once per distinct value, and return the result for each cell."""
        return np.fromiter(map(function, self.values), dtype, len(self.values))[self.codes]

    def take_cells(self, selection: Ints | Flags | slice) -> "DictionaryColumn":
        """Return the cells in `selection`, dropping the dictionary values that they do not use."""
        codes = self.codes[selection]
        is_used = np.zeros(len(self.values), np.bool_)
        is_used[codes] = True
        if is_used.all():
            return DictionaryColumn(self.values, codes)
        values = list(map(self.values.__getitem__, np.flatnonzero(is_used).tolist()))
        return DictionaryColumn(values, (np.cumsum(is_used) - 1)[codes])


@dataclass(frozen=True)
class StringColumn:
    """A column of NUL-free strings, stored as UTF-8 with a NUL terminator after each."""

    text: bytes
    size: int

    @classmethod
    def from_cells(cls, cells: Sequence[Any]) -> Self | None:
        """Concatenate `cells`, or return None unless all are NUL-free, encodable strings."""
        try:
            text = "\0".join(cells).encode() + b"\0"
        except (TypeError, UnicodeEncodeError):
            return None
        return cls(text, len(cells)) if text.count(0) == len(cells) else None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> str:
        return self._cells[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def tolist(self) -> list[str]:
        return self.text[:-1].decode().split("\0")

    @cached_property
    def _cells(self) -> list[str]:
        return self.tolist()


@dataclass(frozen=True)
class ListColumn:
    """A column of lists: cell k is the next sizes[k] elements, or null if sizes[k] is −1."""

    elements: "list[Any] | NDArray[Any] | DictionaryColumn | StringColumn | ListColumn"
    sizes: Ints

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> list[Any] | None:
        if self.sizes[index] < 0:
            return None
        return [self.elements[i] for i in range(self._bounds[index], self._bounds[index + 1])]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def tolist(self) -> list[Any]:
        elements = self.elements if isinstance(self.elements, list) else self.elements.tolist()
        return [
            None if size < 0 else elements[start:end]
            for size, (start, end) in zip(self.sizes.tolist(), pairwise(self._bounds), strict=True)
        ]

    @cached_property
    def _bounds(self) -> list[int]:
        return [0, *np.cumsum(self.sizes.clip(0)).tolist()]
