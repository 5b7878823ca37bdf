"""Conversion of event dicts to columns, one block at a time.

A block's objects are read several times, so a block is small enough to stay in the CPU cache. Its
strings are concatenated immediately, so the objects can be freed after the block.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from streamrank.common.columns import ListColumn, StringColumn
from streamrank.events.flattening import MISSING
from streamrank.events.grammar import FIELDS, VALUE_FIELDS

BLOCK_EVENTS = 512
KNOWN_FIELDS = frozenset([*FIELDS, *VALUE_FIELDS])

ColumnChunk = list[Any] | StringColumn | ListColumn


class ColumnBuilder:
    """A builder of one column per known field from event dicts."""

    def __init__(self) -> None:
        self.size = 0
        self.non_objects: dict[int, Any] = {}  # the inputs that are not mappings, by index
        self.keys: set[Any] = set()  # the keys of all events, unknown fields included
        self._blocks: list[tuple[int, dict[str, ColumnChunk]]] = []

    def add_events(self, events: Sequence[Any]) -> None:
        for start in range(0, len(events), BLOCK_EVENTS):
            if not self.add_uniform_block(block := events[start : start + BLOCK_EVENTS]):
                self._add_mixed_block(block)

    def add_uniform_block(self, block: Sequence[Any]) -> bool:
        """Add `block` and return True if all its events have the same keys (the fast path)."""
        with suppress(LookupError, TypeError):
            keys = block[0].keys() if type(block[0]) is dict else ()
            if keys and sum(map(len, block)) == len(keys) * len(block):
                columns = {key: list(map(itemgetter(key), block)) for key in keys}
                self._append_block(len(block), columns)
                self.keys.update(keys)
                return True
        return False

    def build_columns(self) -> dict[str, Any]:
        """Return each field's column, with MISSING where an event lacks the field."""
        columns = {}
        for field in set().union(*(block for _, block in self._blocks)):
            chunks = [block.get(field) or [MISSING] * size for size, block in self._blocks]
            columns[field] = _merge_chunks(chunks)
        return columns

    def _add_mixed_block(self, block: Sequence[Any]) -> None:
        if set(map(type, block)) - {dict}:
            for index, event in enumerate(block, self.size):
                if not isinstance(event, Mapping):
                    self.non_objects[index] = event
            block = [dict(event) if isinstance(event, Mapping) else {} for event in block]
        keys = set().union(*block)
        self.keys |= keys
        columns = {
            field: list(map(dict.get, block, repeat(field), repeat(MISSING)))
            for field in KNOWN_FIELDS.intersection(keys)
        }
        self._append_block(len(block), columns)

    def _append_block(self, size: int, columns: dict[str, list[Any]]) -> None:
        chunks = {
            field: _pack_cells(cells, FIELDS[field]) if field in FIELDS else cells
            for field, cells in columns.items()
            if field in KNOWN_FIELDS
        }
        self._blocks.append((size, chunks))
        self.size += size


def _pack_cells(cells: list[Any], depth: int) -> ColumnChunk:
    if depth and set(map(type, cells[:1])) == {list} == set(map(type, cells)):
        sizes = np.fromiter(map(len, cells), np.int64, len(cells))
        return ListColumn(_pack_cells(list(chain.from_iterable(cells)), depth - 1), sizes)
    return StringColumn.from_cells(cells) or cells


def _merge_chunks(chunks: list[Any]) -> ColumnChunk:
    kinds = set(map(type, chunks))
    if kinds == {StringColumn}:
        return StringColumn(b"".join([chunk.text for chunk in chunks]), sum(map(len, chunks)))
    if kinds == {ListColumn}:
        sizes = np.concatenate([chunk.sizes for chunk in chunks])
        return ListColumn(_merge_chunks([chunk.elements for chunk in chunks]), sizes)
    cells: list[Any] = []
    for chunk in chunks:
        cells += chunk if type(chunk) is list else chunk.tolist()
    return cells
