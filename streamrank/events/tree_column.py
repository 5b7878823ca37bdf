"""A column of JSON values that are not Python objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from streamrank.common.array_types import Bytes, Flags, Floats, Ints
from streamrank.common.paths import EACH, FieldPath
from streamrank.events import value_tree
from streamrank.events.cells import (
    ABSENT,
    FALSE,
    FLOAT,
    INTEGER,
    LIST,
    MISSING,
    NULL,
    OTHER,
    TEXT,
    TRUE,
)
from streamrank.events.value_tree import ABSENT_NODE, NULL_NODE, ValueTree

_CONSTANTS = {ABSENT: MISSING, NULL: None, FALSE: False, TRUE: True}
_TYPES: dict[int, type] = {TEXT: str, LIST: list, OTHER: dict, INTEGER: int, FLOAT: float}
_TYPES |= {kind: type(constant) for kind, constant in _CONSTANTS.items()}
_CELLS_PER_SINGLE_READ = 200  # converting one cell costs as much as this many in a whole column


@dataclass(frozen=True, eq=False)
class TreeColumn(Sequence[Any]):
    """The values of `nodes`. Iteration, or reading many cells, converts all to Python objects."""

    tree: ValueTree
    nodes: Ints
    element_path: FieldPath = ()  # selects a part of each element of a list

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or "_cells" in vars(self) or not self._is_read_sparse(index):
            return self._cells[index]
        return self.take_cells(np.array([index]))._cells[0]

    def _is_read_sparse(self, index: int) -> bool:
        """Record a read, and return whether converting single cells is still the cheaper way."""
        self._read_indices.append(index)
        return _CELLS_PER_SINGLE_READ * len(self._read_indices) < len(self)

    @cached_property
    def _read_indices(self) -> list[int]:
        return []

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cells)

    def tolist(self) -> list[Any]:
        return list(self._cells)

    @cached_property
    def kinds(self) -> Bytes:
        return self.tree.kinds.take(self.nodes)

    @cached_property
    def kind_set(self) -> frozenset[int]:
        """The distinct `kinds`."""
        if not len(self):
            return frozenset()
        first, last = int(self.kinds.min()), int(self.kinds.max())
        between = (kind for kind in range(first + 1, last) if (self.kinds == kind).any())
        return frozenset([first, *between, last])

    @cached_property
    def sizes(self) -> Ints:
        """The byte count of each string, and the length of each list."""
        return self.tree.sizes.take(self.nodes)

    def take_cells(self, selection: Ints | Flags | slice) -> "TreeColumn":
        return replace(self, nodes=self.nodes[selection])

    def select_kind(self, kind: int) -> tuple[Flags | slice, "TreeColumn"]:
        """Return an index of the cells of `kind`, and those cells."""
        if self.kind_set == {kind}:
            return slice(None), self
        if kind not in self._selections:  # cached, because the selection caches its `elements`
            mask = self.kinds == kind
            self._selections[kind] = mask, self.take_cells(mask)
        return self._selections[kind]

    @cached_property
    def _selections(self) -> dict[int, tuple[Flags, "TreeColumn"]]:
        return {}

    def select_paths(self, paths: Sequence[FieldPath]) -> dict[FieldPath, "TreeColumn"]:
        """Return the column of each of `paths`, without the paths whose keys no cell has.

        A path has no list index, and its cells are lists or absent where it has EACH.
        """
        columns = {path: self for path in paths if not path}
        for path in paths:
            if path[:1] == (EACH,):
                lists = np.where(self.kinds == LIST, self.nodes, ABSENT_NODE)
                columns[path] = TreeColumn(self.tree, lists, path[1:])
        if keys := list(dict.fromkeys(path[0] for path in paths if path not in columns)):
            for key, nodes in value_tree.find_members(self.tree, self.nodes, keys).items():
                suffixes = [path[1:] for path in paths if path[:1] == (key,)]
                members = TreeColumn(self.tree, nodes).select_paths(suffixes)
                columns |= {(key, *suffix): column for suffix, column in members.items()}
        return columns

    def replace_absent(self) -> "TreeColumn":
        """Return the column with null in its absent cells."""
        return replace(self, nodes=np.where(self.kinds == ABSENT, NULL_NODE, self.nodes))

    def get_types(self) -> set[type]:
        """Return the Python types of the cells."""
        return {_TYPES[kind] for kind in self.kind_set}

    def create_absent_column(self) -> "TreeColumn":
        return TreeColumn(self.tree, np.full(len(self), ABSENT_NODE))

    @cached_property
    def elements(self) -> "TreeColumn":
        """The concatenated children of the cells, which must all be lists or all be objects."""
        nodes = np.empty(self.sizes.sum(), np.int64)
        value_tree.list_children(self.tree, self.nodes, nodes)
        children, path = TreeColumn(self.tree, nodes), self.element_path
        return children.select_paths([path]).get(path) or children.create_absent_column()

    def join_strings(self) -> tuple[bytes, Ints]:
        """Return the cells, which must be strings, each followed by a NUL, and their ends."""
        text, ends = np.empty(self.sizes.sum() + len(self), np.uint8), np.empty(len(self), np.int64)
        value_tree.copy_strings(self.tree, self.nodes, text, ends)
        return text.tobytes(), ends

    def get_integers(self) -> Ints:
        """Return the cells, which must be integers."""
        return self.tree.references.take(self.nodes)

    def read_numbers(self) -> Floats:
        """Return each number, NaN for an absent or null cell, and infinity for any other."""
        words, numbers = self.get_integers(), np.where(self.kinds <= NULL, np.nan, np.inf)
        for kind, values in ((INTEGER, words), (FLOAT, words.view(np.float64))):
            if kind in self.kind_set:
                np.copyto(numbers, values, where=self.kinds == kind)
        return numbers

    @cached_property
    def _cells(self) -> list[Any]:
        groups = {kind: self.select_kind(kind)[1]._convert_kind(kind) for kind in self.kind_set}
        if len(groups) < 2:
            return list(chain.from_iterable(groups.values()))
        iterators = {kind: iter(cells) for kind, cells in groups.items()}
        return list(map(next, map(iterators.__getitem__, self.kinds.tolist())))

    def _convert_kind(self, kind: int) -> list[Any]:
        """Return the cells, which are all of `kind`, as Python objects."""
        if kind in _CONSTANTS:
            return [_CONSTANTS[kind]] * len(self)
        if kind == TEXT:
            text, ends = self.join_strings()
            if len(strings := text[:-1].decode().split("\0")) == len(self):
                return strings
            return [text[start : end - 1].decode() for start, end in pairwise([0, *ends.tolist()])]
        if kind in (LIST, OTHER):
            children = iter(self.elements)
            lists = [list(islice(children, size)) for size in self.sizes.tolist()]
            if kind == LIST:
                return lists
            return [dict(zip(cells[::2], cells[1::2], strict=True)) for cells in lists]
        return list((self.get_integers() if kind == INTEGER else self.read_numbers()).tolist())
