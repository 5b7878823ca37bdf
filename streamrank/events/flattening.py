"""Conversion of columns of Python values to flat arrays, which the grammar kernel validates.

Each step is one pass of a built-in over a whole column, with no Python loop over events.
"""

from array import array
from collections.abc import Sequence
from itertools import chain, compress
from numbers import Integral
from operator import countOf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrank.common.array_types import Bytes, Ints
from streamrank.common.columns import DictionaryColumn, ListColumn, StringColumn
from streamrank.common.jit import jit_no_alloc
from streamrank.events.cells import (
    ABSENT,
    FALSE,
    INTEGER,
    LIST,
    MISSING,
    NULL,
    OTHER,
    TEXT,
    TRUE,
    MissingValue,
)
from streamrank.events.tree_column import TreeColumn
from streamrank.storage.hashing import PADDING_BYTES, Words, compute_fingerprints

__all__ = ["ABSENT", "FALSE", "LIST", "MISSING", "NULL", "OTHER", "TEXT", "TRUE"]

_MIN_SHARED_INTEGERS, _MIN_TOKEN_USES = 1024, 2
_MAX_SHARED_TOKENS = 4096  # beyond this, random access to them costs more than sharing saves

_AnyColumn = Sequence[Any] | NDArray[Any] | DictionaryColumn | StringColumn | ListColumn


class TokenBuffer(NamedTuple):
    """UTF-8 strings in one buffer: token k is text[bounds[k] : bounds[k + 1] − 1]."""

    text: bytes
    bounds: Ints
    fingerprints: Words

    def decode_strings(self, tokens: Ints) -> list[str]:
        text, starts, ends = self.text, self.bounds[tokens], self.bounds[tokens + 1] - 1
        return [text[a:b].decode() for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]


class FlatCells(NamedTuple):
    kinds: Bytes
    references: Ints  # for TEXT, the token index; for LIST, the cell index of the first element
    sizes: Ints  # for LIST, the number of elements


class _KindByType(dict[type, int]):
    """A cache of cell kinds that classifies each new type on first lookup."""

    def __missing__(self, cell_type: type) -> int:
        matches = (kind for base, kind in _BASE_KINDS.items() if issubclass(cell_type, base))
        return self.setdefault(cell_type, next(matches, OTHER))


_BOOLEAN, _SEQUENCE = bool | np.bool_, list | tuple | np.ndarray
_BASE_KINDS: dict[Any, int] = {str: TEXT, _BOOLEAN: FALSE, Integral: INTEGER, _SEQUENCE: LIST}
_KINDS = _KindByType({MissingValue: ABSENT, type(None): NULL})


def classify_cells(column: Sequence[Any]) -> Bytes:
    """Return the kind of each cell, from its type alone."""
    if len(column) and countOf(map(type, column), type(column[0])) == len(column):
        return np.full(len(column), _KINDS[type(column[0])], np.uint8)
    return np.frombuffer(bytearray(map(_KINDS.__getitem__, map(type, column))), np.uint8)


class ColumnFlattener:
    """A builder of the flat cell and token arrays of a set of columns."""

    def __init__(self) -> None:
        empty = np.zeros(0, np.int64)
        self._cells = [FlatCells(np.zeros(0, np.uint8), empty, empty)]
        self._cell_count = self._token_count = self._byte_count = 0
        self._texts: list[bytes] = []
        self._bounds: list[Ints] = [np.zeros(1, np.int64)]

    def add_column(self, column: _AnyColumn, depth: int = 0) -> int:
        """Append `column`, flattening lists up to `depth` levels. Return its first cell index."""
        if isinstance(column, DictionaryColumn):  # its values are never lists
            self.add_column(column.values)
            self._cells.append(FlatCells._make(part[column.codes] for part in self._cells[-1]))
            self._cell_count += len(column)
            return self._cell_count - len(column)
        base, size = self._cell_count, len(column)
        self._cell_count += size
        if isinstance(column, TreeColumn):
            self._add_tree_column(column, depth)
            return base
        if isinstance(column, ListColumn):
            sizes, references = column.sizes.clip(0).astype(np.int64), np.empty(size, np.int64)
            kinds = np.where(column.sizes < 0, NULL, LIST).astype(np.uint8)
            self._cells.append(FlatCells(kinds, references, sizes))
            references[:] = self.add_column(column.elements, depth - 1) + np.cumsum(sizes) - sizes
            return base
        sizes = np.zeros(size, np.int64)
        if isinstance(column, np.ndarray):
            if column.ndim == 1 and np.can_cast(column.dtype, np.int64) and column.dtype != bool:
                tokens = self._add_integers(column.astype(np.int64))
                self._cells.append(FlatCells(np.full(size, TEXT, np.uint8), tokens, sizes))
                return base
            column = list(column.tolist())
        strings = column if isinstance(column, StringColumn) else StringColumn.from_cells(column)
        if strings:
            tokens = self._add_string_column(strings)
            self._cells.append(FlatCells(np.full(size, TEXT, np.uint8), tokens, sizes))
            return base
        assert not isinstance(column, StringColumn)
        kinds = classify_cells(column)
        references, kind_counts = np.zeros(size, np.int64), np.bincount(kinds, minlength=8)
        self._cells.append(FlatCells(kinds, references, sizes))

        def select_kind(kind: int) -> tuple[Any, Sequence[Any]]:
            if kind_counts[kind] == size:
                return slice(None), column
            mask = kinds == kind
            return mask, list(compress(column, mask.tobytes()))

        if kind_counts[TEXT]:
            mask, texts = select_kind(TEXT)
            references[mask] = self._add_strings(texts)
        if kind_counts[INTEGER]:
            mask, integers = select_kind(INTEGER)
            kinds[mask] = TEXT
            try:
                references[mask] = self._add_integers(np.frombuffer(array("q", integers), np.int64))
            except OverflowError:
                references[mask] = self._add_strings(list(map(str, integers)))
        if kind_counts[FALSE]:
            mask, flags = select_kind(FALSE)
            kinds[mask] = FALSE + np.array(flags, np.uint8)
        if kind_counts[LIST] and depth:
            mask, lists = select_kind(LIST)
            sizes[mask] = lengths = np.fromiter(map(len, lists), np.int64, len(lists))
            first = self.add_column(list(chain.from_iterable(lists)), depth - 1)
            references[mask] = first + np.cumsum(lengths) - lengths
        return base

    def _add_tree_column(self, column: TreeColumn, depth: int) -> None:
        kinds = np.minimum(column.kinds, OTHER)
        references, sizes = np.zeros(len(column), np.int64), np.zeros(len(column), np.int64)
        self._cells.append(FlatCells(kinds, references, sizes))
        if TEXT in column.kind_set:
            mask, texts = column.select_kind(TEXT)
            references[mask] = self._add_tokens(*texts.join_strings())
        if INTEGER in column.kind_set:
            mask, integers = column.select_kind(INTEGER)
            kinds[mask], references[mask] = TEXT, self._add_integers(integers.get_integers())
        if LIST in column.kind_set and depth:
            mask, lists = column.select_kind(LIST)
            sizes[mask], first = lists.sizes, self.add_column(lists.elements, depth - 1)
            references[mask] = first + np.cumsum(lists.sizes) - lists.sizes

    def _add_strings(self, texts: Sequence[str]) -> Ints:
        if strings := StringColumn.from_cells(texts):
            return self._add_string_column(strings)
        # Some strings contain a NUL or a lone surrogate. The latter become empty tokens.
        encoded = [t.encode() if t.encode(errors="replace").decode() == t else b"" for t in texts]
        ends = np.cumsum([len(token) + 1 for token in encoded], dtype=np.int64)
        return self._add_tokens(b"\0".join(encoded) + b"\0", ends)

    def _add_string_column(self, strings: StringColumn) -> Ints:
        ends = np.empty(len(strings), np.int64)
        _find_token_ends(np.frombuffer(strings.text, np.uint8), ends)
        return self._add_tokens(strings.text, ends)

    def _add_integers(self, integers: Ints) -> Ints:
        if len(integers) >= _MIN_SHARED_INTEGERS:
            lowest, highest = int(integers.min()), int(integers.max())
            if highest - lowest < min(len(integers) // _MIN_TOKEN_USES, _MAX_SHARED_TOKENS):
                first_token, tokens = self._token_count, integers - lowest
                self._format_tokens(np.arange(highest - lowest + 1) + lowest)
                tokens += first_token
                return tokens
        return self._format_tokens(integers)

    def _format_tokens(self, integers: Ints) -> Ints:
        text, ends = np.empty(21 * len(integers), np.uint8), np.empty(len(integers), np.int64)
        return self._add_tokens(text[: _format_integers(integers, text, ends)].tobytes(), ends)

    def _add_tokens(self, text: bytes, ends: Ints) -> Ints:
        if len(ends):
            self._texts.append(text)
            self._bounds.append(ends + self._byte_count)
            self._byte_count += len(text)
        self._token_count += len(ends)
        return np.arange(self._token_count - len(ends), self._token_count)

    def build_cells(self) -> FlatCells:
        return FlatCells(*map(np.concatenate, zip(*self._cells, strict=True)))

    def build_tokens(self) -> TokenBuffer:
        text, bounds = b"".join([*self._texts, bytes(PADDING_BYTES)]), np.concatenate(self._bounds)
        fingerprints = np.empty((self._token_count, 2), np.uint64)
        compute_fingerprints(np.frombuffer(text, np.uint8), bounds, fingerprints)
        return TokenBuffer(text, bounds, fingerprints)


@jit_no_alloc
def _find_token_ends(text: Bytes, ends: Ints) -> None:
    token = np.uint64(0)
    for offset in range(len(text)):
        ends[token] = offset + 1
        token += np.uint64(text[offset] == 0)


@jit_no_alloc
def _format_integers(integers: Ints, text: Bytes, ends: Ints) -> int:
    """Write each integer in decimal, followed by a NUL. Return the byte count."""
    end, ten = 0, np.uint64(10)
    for index in range(len(integers)):
        remainder, text[end] = np.uint64(abs(integers[index])), ord("-")
        end += 1 + (integers[index] < 0)
        power = ten
        while power <= remainder:
            end, power = end + 1, power * ten
        offset = np.uint64(end)
        while power > 1:
            offset, power = offset - np.uint64(1), power // ten
            text[offset], remainder = np.uint64(ord("0")) + remainder % ten, remainder // ten
        text[end] = 0
        ends[index] = end = end + 1
    return end


def tokenize_strings(texts: Sequence[str] | StringColumn) -> TokenBuffer:
    flattener = ColumnFlattener()
    flattener.add_column(texts)
    return flattener.build_tokens()
