"""The rows that an input selects, and the events that it reads from them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from streamrank.common.array_types import Flags, Ints
from streamrank.common.paths import FieldPath
from streamrank.events import MISSING
from streamrank.events.tree_column import TreeColumn
from streamrank.events.value_tree import ABSENT_NODE
from streamrank.formats.record_parser import RecordError


@dataclass(frozen=True)
class SelectedRows:
    """A subset of the parsed rows."""

    indices: Ints  # increasing, in the parsed rows
    get_column: Callable[[FieldPath], list[Any]]  # the caller must not modify the result

    def __len__(self) -> int:
        return len(self.indices)

    def select_rows(self, mask: Flags) -> "SelectedRows":
        if mask.all():
            return self
        indices = np.flatnonzero(mask)
        return SelectedRows(
            self.indices[indices], lambda path: take_cells(self.get_column(path), indices)
        )


@dataclass(frozen=True)
class MappedEvents:
    """Events as one column per field."""

    row_indices: Ints  # of each event, non-decreasing
    fields: Mapping[str, Any]
    errors: Mapping[int, RecordError] = field(default_factory=dict)  # by event index

    @classmethod
    def from_errors(cls, errors: Mapping[int, RecordError]) -> Self:
        """Return one invalid event for each row index in `errors`."""
        rows = sorted(errors)
        return cls(np.array(rows, np.int64), {}, dict(enumerate(map(errors.__getitem__, rows))))

    @classmethod
    def merge_parts(cls, parts: Iterable[Self], get_keys: Callable[[Self], Ints]) -> Self:
        """Concatenate `parts`, stably sorted by `get_keys`."""
        parts = [part for part in parts if len(part.row_indices)] or [cls.from_errors({})]
        if len(parts) == 1:
            return parts[0]
        keys = np.concatenate(list(map(get_keys, parts)))
        order = keys.argsort(kind="stable")
        positions, start = order.argsort(kind="stable"), 0
        errors: dict[int, RecordError] = {}
        for part in parts:
            errors |= {int(positions[start + index]): e for index, e in part.errors.items()}
            start += len(part.row_indices)
        row_indices = np.concatenate([part.row_indices for part in parts])[order]
        names = dict.fromkeys(name for part in parts for name in part.fields)
        fields = {name: take_cells(_concatenate_field(parts, name), order) for name in names}
        return cls(row_indices, fields, errors)


def _concatenate_field(parts: Sequence[MappedEvents], name: str) -> Sequence[Any]:
    """Return the cells of the field `name` in all `parts`, with MISSING where a part lacks it."""
    first, *others = (part.fields[name] for part in parts if name in part.fields)
    if isinstance(first, TreeColumn) and not others:
        nodes = [
            first.nodes if name in part.fields else np.full(len(part.row_indices), ABSENT_NODE)
            for part in parts
        ]
        return replace(first, nodes=np.concatenate(nodes))
    column: list[Any] = []
    for part in parts:
        cells = part.fields[name] if name in part.fields else [MISSING] * len(part.row_indices)
        column += cells if isinstance(cells, list) else cells.tolist()
    return column


def take_cells(cells: Sequence[Any], indices: Sequence[int] | Ints) -> Any:
    """Return a TreeColumn if `cells` is one, and otherwise a list."""
    if isinstance(cells, TreeColumn):
        return cells.take_cells(np.asarray(indices, np.int64))
    index_list = indices.tolist() if isinstance(indices, np.ndarray) else indices
    return list(map(cells.__getitem__, index_list))


def create_missing_error(role: str, path: str) -> RecordError:
    return RecordError("shape", f'the record has no value at "{path}", the path of {role}')
