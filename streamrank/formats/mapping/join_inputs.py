"""Maps rows to validated impressions and clicks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from streamrank.common.array_types import Floats
from streamrank.common.columns import ListColumn, StringColumn
from streamrank.common.paths import parse_path
from streamrank.common.text import format_value
from streamrank.config.input_options import InputOptions
from streamrank.events import MISSING
from streamrank.events.cells import INTEGER, LIST, TEXT
from streamrank.events.flattening import TokenBuffer, tokenize_strings
from streamrank.events.rejection import MAX_ID_BYTES, MAX_PAIRS
from streamrank.events.tree_column import TreeColumn
from streamrank.formats.join_rows import ClickRows, ImpressionRows
from streamrank.formats.mapping.rows import SelectedRows, create_missing_error, take_cells
from streamrank.formats.mapping.values import (
    convert_ids,
    convert_number_lists,
    is_absent,
    parse_times,
)
from streamrank.formats.record_parser import RecordError

JoinRowsT = TypeVar("JoinRowsT", ImpressionRows, ClickRows)

_MAX_FUTURE_SECONDS = 86400.0
_MAX_SLOT = 2**31 - 1


class JoinMapper:
    """Reads one impression or click input. An unmapped role is read from the key of its name."""

    def __init__(self, options: InputOptions) -> None:
        self.kind = options.kind
        names = {role: options.columns.get(role, (role,)) for role in options.get_roles()}
        self._names = {role: name[0] for role, name in names.items() if name}
        self.paths = list(map(parse_path, self._names.values()))

    def map_rows(
        self, rows: SelectedRows, time_caps: Floats, errors: dict[int, RecordError]
    ) -> ImpressionRows | ClickRows:
        """Return the valid rows, with row indices for record indices. Add the rest to `errors`."""
        reader = _RoleReader(rows, self._names)
        times, users = reader.read_times(time_caps), reader.read_ids("user")
        key_role = "id" if self.kind == "impression" else "impression"
        keys = reader.read_ids(key_role)
        if not (StringColumn in (type(keys), type(users)) or all(keys) or all(users)):
            for index, pair in enumerate(zip(keys, users, strict=True)):
                if pair == (None, None):
                    reader.reject_missing(index, key_role, "user")
        result: ImpressionRows | ClickRows
        if self.kind == "impression":
            items, tokens = _pack_id_lists(reader.get_cells("items")) or (
                reader.read_id_lists("items"),
                None,
            )
            boards, slots = reader.read_ids("board"), reader.read_slots(items)
            result = ImpressionRows(rows.indices, times, keys, users, boards, items, slots, tokens)
        elif packed := _pack_ids(reader.get_cells("item")):
            result = ClickRows(rows.indices, times, keys, users, packed[0])
        else:
            items = reader.read_id_lists("item", accepts_scalar=True)
            sources = np.repeat(np.arange(len(rows)), list(map(len, items)))
            keys, users = (take_cells(list(column), sources) for column in (keys, users))
            clicked = list(chain.from_iterable(items))
            result = ClickRows(rows.indices[sources], times[sources], keys, users, clicked)
        if not reader.errors:
            return result
        invalid = {int(rows.indices[index]): error for index, error in reader.errors.items()}
        errors |= invalid | errors
        valid_indices = np.flatnonzero(~np.isin(result.record_indices, list(invalid)))
        valid_rows: ImpressionRows | ClickRows = take_rows(result, valid_indices)
        return valid_rows


def take_rows(rows: Any, indices: Any) -> Any:
    """Return the ImpressionRows or ClickRows at `indices`."""
    columns, index_list = _get_columns(rows), indices.tolist()
    return type(rows)(
        *(take_cells(c, index_list) if type(c) is list else c[indices] for c in columns)
    )


def merge_rows(parts: list[JoinRowsT]) -> JoinRowsT | None:
    """Concatenate `parts` in record order."""
    if len(parts) < 2:
        return next(iter(parts), None)
    columns = zip(*map(_get_columns, parts), strict=True)
    joined: list[Any] = [
        list(chain(*c)) if type(c[0]) is list else np.concatenate(c) for c in columns
    ]
    merged: JoinRowsT = take_rows(type(parts[0])(*joined), joined[0].argsort(kind="stable"))
    return merged


def _get_columns(rows: Any) -> list[Any]:
    """Return the fields that have one cell for each row."""
    columns = (getattr(rows, field.name) for field in fields(rows) if field.name != "item_tokens")
    return [c.tolist() if isinstance(c, StringColumn | ListColumn) else c for c in columns]


class _RoleReader:
    """Validates columns by role, and records the first error of each row."""

    def __init__(self, rows: SelectedRows, names: dict[str, str]) -> None:
        self._rows, self._names = rows, names
        self.errors: dict[int, RecordError] = {}

    def get_cells(self, role: str) -> list[Any]:
        if role not in self._names:
            return [MISSING] * len(self._rows)
        return self._rows.get_column(parse_path(self._names[role]))

    def reject_missing(self, index: int, *roles: str) -> None:
        paths = '" or "'.join(self._names.get(role, role) for role in roles)
        self.errors.setdefault(index, create_missing_error(" or ".join(roles), paths))

    def _reject_cell(self, index: int, role: str, cell: Any, reason: str, detail: str) -> None:
        message = f'"{self._names[role]}" holds {format_value(cell)}, but {detail}'
        self.errors.setdefault(index, RecordError(reason, message))

    def read_times(self, time_caps: Floats) -> Floats:
        if is_absent(cells := self.get_cells("ts")):
            return time_caps
        times = parse_times(cells)
        for index in np.flatnonzero(times > time_caps + _MAX_FUTURE_SECONDS).tolist():
            detail = "a time is ISO 8601 or an epoch number, and at most a day in the future"
            self._reject_cell(index, "ts", cells[index], "ts", detail)
        capped: Floats = np.fmin(times, time_caps)
        return capped

    def read_ids(self, role: str) -> Any:
        """Return each id as a string, or None if it is absent or empty."""
        if is_absent(cells := self.get_cells(role)):
            return [None] * len(cells)
        if packed := _pack_ids(cells):
            return packed[0]
        if set(map(type, cells)) == {int} and _are_ids(texts := list(map(str, cells))):
            return texts
        return [
            None if cell in (None, MISSING, "") else self._convert_id(index, role, cell)
            for index, cell in enumerate(convert_ids(cells))
        ]

    def read_id_lists(self, role: str, accepts_scalar: bool = False) -> list[list[str]]:
        cells = list(self.get_cells(role))
        if set(map(type, cells)) == {list} and all(cells) and max(map(len, cells)) <= MAX_PAIRS:
            if _are_ids(elements := list(chain.from_iterable(cells))):
                return cells
            if set(map(type, elements)) == {int} and max(map(abs, elements)) < 2**64:
                return [list(map(str, cell)) for cell in cells]
        lists = []
        for index, cell in enumerate(convert_ids(cells)):
            if cell is None or cell is MISSING or cell == []:
                self.reject_missing(index, role)
            elif type(cell) is not list and not accepts_scalar:
                self._reject_cell(index, role, cell, "shape", f"{role} must be a list")
            elif type(cell) is list and len(cell) > MAX_PAIRS:
                self._reject_cell(index, role, cell, "limit", f"the limit is {MAX_PAIRS:,} items")
            ids = [] if index in self.errors else cell if type(cell) is list else [cell]
            lists.append(ids if _are_ids(ids) else [self._convert_id(index, role, i) for i in ids])
        return lists

    def read_slots(self, items: list[list[str]] | ListColumn) -> Any:
        if is_absent(cells := self.get_cells("slots")):
            return [None] * len(cells)
        if isinstance(cells, TreeColumn) and cells.kind_set == {LIST}:
            is_aligned = isinstance(items, ListColumn) and np.array_equal(cells.sizes, items.sizes)
            if is_aligned and cells.elements.kind_set == {INTEGER}:
                numbers = cells.elements.get_integers()
                if _are_slots([int(numbers.min()), int(numbers.max())]):
                    return ListColumn(numbers, cells.sizes)
        cells = list(cells)
        with suppress(TypeError, ValueError):
            is_aligned = list(map(len, cells)) == list(map(len, items))
            if is_aligned and set(map(type, cells)) == {list} and _are_slots(chain(*cells)):
                return cells
        slots = [None if cell is MISSING else cell for cell in convert_number_lists(cells)]
        for index, (cell, ids) in enumerate(zip(slots, items, strict=True)):
            is_aligned = type(cell) is list and len(cell) == len(ids)
            if cell is not None and not (is_aligned and _are_slots(cell)):
                detail = "slots must be one integer from 1 for each item"
                self._reject_cell(index, "slots", cell, "shape", detail)
        return slots

    def _convert_id(self, index: int, role: str, cell: Any) -> Any:
        if not _are_ids([text := str(cell) if type(cell) is int else cell]):
            detail = f"an id is an integer or a non-empty string of at most {MAX_ID_BYTES:,} bytes"
            self._reject_cell(index, role, None if cell is MISSING else cell, "id", detail)
        return text


def _are_ids(cells: list[Any]) -> bool:
    """Return whether all `cells` are non-empty strings of at most MAX_ID_BYTES in UTF-8."""
    try:
        text = "".join(cells)
        sizes = map(len, cells if text.isascii() else map(str.encode, cells))
        return all(cells) and max(sizes, default=0) <= MAX_ID_BYTES
    except (TypeError, UnicodeEncodeError):
        return False


def _pack_ids(cells: Sequence[Any]) -> tuple[StringColumn, TokenBuffer] | None:
    """Return `cells` in two forms, or None unless they are valid ids of one type without a NUL."""
    if isinstance(cells, TreeColumn):
        source: Any = cells if cells.kind_set in ({TEXT}, {INTEGER}) else None
    else:
        source = StringColumn.from_cells(cells)
    if source is None:
        return None
    tokens = tokenize_strings(source)
    sizes, text = np.diff(tokens.bounds) - 1, tokens.text[: tokens.bounds[-1]]
    has_nul = np.count_nonzero(np.frombuffer(text, np.uint8)) < sizes.sum()
    is_valid = sizes.min() > 0 and sizes.max() <= MAX_ID_BYTES and not has_nul
    return (StringColumn(text, len(cells)), tokens) if is_valid else None


def _pack_id_lists(cells: Sequence[Any]) -> tuple[ListColumn, TokenBuffer] | None:
    """Return `cells` and their elements, or None unless `_pack_ids` accepts each as a list."""
    elements: Sequence[Any]
    if isinstance(cells, TreeColumn):
        if cells.kind_set != {LIST}:
            return None
        sizes, elements = cells.sizes, cells.elements
    elif set(map(type, cells)) == {list}:
        sizes, elements = np.array(list(map(len, cells))), list(chain.from_iterable(cells))
    else:
        return None
    packed = _pack_ids(elements) if sizes.min() > 0 and sizes.max() <= MAX_PAIRS else None
    return packed and (ListColumn(packed[0], sizes), packed[1])


def _are_slots(cells: Any) -> bool:
    slots = list(cells)
    return set(map(type, slots)) == {int} and min(slots) >= 1 and max(slots) <= _MAX_SLOT
