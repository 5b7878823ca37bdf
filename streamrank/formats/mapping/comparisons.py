"""Maps rows to comparison events with the layouts of files. No row depends on another."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from operator import countOf
from typing import Any

import numpy as np

from streamrank.common.columns import DictionaryColumn, ListColumn, StringColumn
from streamrank.common.errors import OptionError
from streamrank.common.paths import extract_column, parse_path
from streamrank.common.text import format_value
from streamrank.config.input_options import (
    FEATURE_PREFIX,
    LONG_FORM_ROLES,
    InputOptions,
    get_numbered_role,
)
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.events import MISSING
from streamrank.events.column_builder import KNOWN_FIELDS
from streamrank.events.features import FeatureColumns
from streamrank.formats.mapping.rows import (
    MappedEvents,
    SelectedRows,
    create_missing_error,
    take_cells,
)
from streamrank.formats.mapping.values import (
    convert_field,
    convert_ids,
    convert_number_lists,
    find_present,
    is_absent,
    replace_missing,
)
from streamrank.formats.record_parser import RecordError
from streamrank.formats.tables.cells import CellReader, ParseState
from streamrank.formats.tables.layout_detection import NoLayoutError, find_layout
from streamrank.formats.tables.layouts import TableLayout, format_names
from streamrank.formats.tables.rows import RowChunk, SourceTable
from streamrank.formats.tables.wide_form import read_games

SHAPE_FIELDS = ("loser", "items", "ranking", "hidden")  # only events have these, or `teams`
_COMMON_FIELDS = ("ts", "board", "id", "retract")  # every layout passes these through
_DEFAULT_FIELDS = ("weight", "tie", "ts", "board", "retract")  # read from their own keys
_MAX_LAYOUT_KEYS = 512
_SIDE_NUMBERS = ("ranks", "scores")


class ComparisonMapper:
    """Reads one comparison input.

    If `columns` names a complete layout, only its paths are parsed. Otherwise a row with the
    fields of an event is one, and the keys of any other row determine its layout.
    """

    def __init__(self, options: InputOptions) -> None:
        if long_form_roles := [role for role in LONG_FORM_ROLES if options.columns.get(role)]:
            raise OptionError(
                f"the role {long_form_roles[0]} is for files with one row per item. A record holds "
                "a whole event: map its lists to items and winner, or to ranking"
            )
        self._options = options
        self._requirements = ReadRequirements(features=options.features)
        self._names = {
            get_numbered_role(role, number): name
            for role, names in options.columns.items()
            for number, name in enumerate(names, 1)
            if not role.startswith(FEATURE_PREFIX)
            or role.removeprefix(FEATURE_PREFIX) in options.features
        }
        self._explicit = {role: parse_path(name) for role, name in self._names.items()}
        self._find_layout = lru_cache(maxsize=256)(self._detect_layout)
        layout = self._find_layout(())
        self._layout = layout if isinstance(layout, TableLayout) else None
        is_wide = self._layout is not None and self._layout.kind != "events"
        mapped_features = {FEATURE_PREFIX + name for name in options.features}
        if is_wide and "features" not in self._names and not mapped_features <= self._names.keys():
            self._layout = None  # each record's keys determine the columns of the other features
        self._is_event = all(map(_is_event_role, self._explicit))
        defaults = [*KNOWN_FIELDS] if self._is_event else []
        if self._layout:
            has_event_keys = any(self._explicit.get(field) == (field,) for field in SHAPE_FIELDS)
            defaults = [*_DEFAULT_FIELDS, *["id", "slots"] * has_event_keys]
            defaults += ["features"] * (self._layout.kind == "events")
        if not options.features:
            defaults = [field for field in defaults if field != "features"]
        if options.format == "debezium":  # a table may reuse the key of a deleted row
            defaults = [field for field in defaults if field != "id"]
        self._fields = self._explicit | {
            field: (field,)
            for field in sorted(KNOWN_FIELDS.intersection(defaults) - options.columns.keys())
            if (field,) not in self._explicit.values()
        }
        self.paths = [*self._fields.values(), *([] if self._layout or self._is_event else [()])]

    def has_layout(self, row: Any) -> bool:
        """Return whether `row` is not an event, but its keys match a layout."""
        is_candidate = type(row) is dict and countOf(map(row.get, SHAPE_FIELDS), None) == len(
            SHAPE_FIELDS
        )
        is_candidate = is_candidate or self._has_feature_keys(row)
        layout = self._find_layout(_get_keys(row)) if is_candidate else None
        return isinstance(layout, TableLayout) and "teams" not in layout.roles

    def _has_feature_keys(self, row: Any) -> bool:
        """Return whether `row` is a pair with its features in keys such as `winner_length`."""
        if not self._options.features or type(row) is not dict or row.get("features") is not None:
            return False
        layout = self._find_layout(_get_keys(row))
        return isinstance(layout, TableLayout) and bool(layout.feature_names)

    def map_rows(self, rows: SelectedRows) -> Iterator[MappedEvents]:
        columns = {field: rows.get_column(path) for field, path in self._fields.items()}
        columns = {f: c for f, c in columns.items() if f in self._explicit or not is_absent(c)}
        if self._layout:
            yield from self._map_layout(self._layout, rows.indices, columns, self._explicit)
            return
        is_event = np.zeros(len(rows), np.bool_)
        for field in SHAPE_FIELDS:
            if self._is_event and field in columns and not is_event.all():
                is_event |= find_present(columns[field])
        for field in _SIDE_NUMBERS if self._is_event and "teams" in columns else ():
            if field in columns:
                has_teams = find_present(columns["teams"]) & find_present(columns[field])
                if "winner" in columns:  # the record may have a layout, with unused `teams`
                    has_teams &= ~find_present(columns["winner"])
                is_event |= has_teams
        if self._options.features and "loser" in columns:
            has_object = find_present(columns["features"]) if "features" in columns else False
            if len(indices := np.flatnonzero(is_event & ~has_object).tolist()):
                documents = take_cells(rows.get_column(()), indices)
                is_event[indices] = [not self._has_feature_keys(row) for row in documents]
        if not (is_event.all() or self._options.is_mapped):  # the grammar rejects the other objects
            documents = rows.get_column(())
            is_event |= [type(row) is dict and not self.has_layout(row) for row in documents]
        if is_event.any():
            indices, events = _select_rows(rows.indices, columns, is_event)
            yield MappedEvents(indices, _convert_fields(events, self._explicit))
        if not is_event.all():
            yield from self._map_by_keys(rows.select_rows(~is_event))

    def _map_by_keys(self, rows: SelectedRows) -> Iterator[MappedEvents]:
        documents, groups = rows.get_column(()), defaultdict(list)
        for index, keys in enumerate(map(_get_keys, documents)):
            groups[keys].append(index)
        errors, layouts = {}, {}
        members: defaultdict[object, list[int]] = defaultdict(list)  # by equivalent layout
        for keys, indices in groups.items():
            if isinstance(layout := self._find_layout(keys), TableLayout):
                signature = _get_signature(layout)
                layouts[signature] = layout
                members[signature] += indices
                continue
            for index in indices:
                message = f"an event must be an object, not {format_value(documents[index])}"
                message = "the record is malformed" if documents[index] is MISSING else message
                is_object = isinstance(documents[index], Mapping)
                errors[int(rows.indices[index])] = RecordError(
                    "shape", layout if is_object else message
                )
        yield MappedEvents.from_errors(errors)
        for signature, layout in layouts.items():
            indices = sorted(members[signature])
            group = take_cells(documents, indices)
            paths = {name: self._explicit[role] for role, name in self._names.items()}
            names = {column: layout.header[column] for column in layout.columns}
            cells = {
                c: extract_column(group, paths.get(n, (n,)), MISSING) for c, n in names.items()
            }
            columns = {role: cells[column] for role, column in layout.roles.items()}
            yield from self._map_layout(layout, rows.indices[indices], columns, columns, cells)

    def _detect_layout(self, keys: tuple[str, ...]) -> TableLayout | str:
        """Return the layout of a row that has `keys`, or an error message."""
        header = list(dict.fromkeys([*self._names.values(), *keys]))
        implied = {f: (f,) for f in _DEFAULT_FIELDS if f in keys and f not in self._names.values()}
        mapped = {r: n for r, n in self._options.columns.items() if r in self._names or not n}
        options = FileOptions(columns=implied | mapped)
        try:
            layout = find_layout(header, options, self._requirements)
        except NoLayoutError as error:
            hint = str(error).rpartition("\n")[2]
            return f"no recognisable shape in the keys {format_names(keys) or '(none)'}. {hint}"
        except OptionError as error:
            return str(error)
        if layout.kind == "long":
            return "no recognisable shape: the record is one item's row, but must be a whole event"
        alternates = tuple(a for a in layout.alternates if a.keys().isdisjoint(("ts", "weight")))
        return replace(layout, alternates=alternates, ids={})

    def _map_layout(
        self,
        layout: TableLayout,
        indices: Any,
        columns: dict[str, list[Any]],
        mapped_roles: Mapping[str, Any],
        alternate_cells: Mapping[int, list[Any]] | None = None,
    ) -> Iterator[MappedEvents]:
        """Convert `columns`, which are by role. Event fields bypass the table reader."""
        is_game = np.full(
            len(indices),
            layout.kind != "events"
            and (not columns.keys() <= KNOWN_FIELDS or bool(layout.alternates)),
        )
        if layout.kind == "pairs" and "tie" in columns:
            is_game |= np.fromiter(map(bool, replace_missing(columns["tie"])), np.bool_)
        if not is_game.all():
            event_indices, events = _select_rows(indices, columns, ~is_game)
            if layout.kind == "events" and "winner" in events:  # no click is no winner
                events["winner"] = replace_missing(events["winner"])
            fields = _convert_fields(events, mapped_roles)
            yield MappedEvents(event_indices, fields, _find_missing_values(layout, fields))
        if is_game.any():
            games = _select_rows(indices, columns, is_game)
            yield self._read_games(layout, *games, alternate_cells or {})

    def _read_games(
        self,
        layout: TableLayout,
        indices: Any,
        columns: dict[str, list[Any]],
        alternate_cells: Mapping[int, list[Any]],
    ) -> MappedEvents:
        added = [role for role in columns if role not in layout.roles]
        roles = {**layout.roles, **{role: c for c, role in enumerate(added, len(layout.header))}}
        roles = {role: column for role, column in roles.items() if role not in _COMMON_FIELDS}
        header, explicit = [*layout.header, *added], layout.explicit | {*added}
        layout = replace(layout, header=header, roles=roles, explicit=explicit)
        cells = {**alternate_cells, **{column: columns[role] for role, column in roles.items()}}
        feature_columns = {c for role, c in roles.items() if role.startswith("features")}
        encoded = {
            c: _wrap_cells(cells[c]) if c in feature_columns else _encode_cells(cells[c])
            for c in layout.columns
        }
        chunk = RowChunk(encoded, indices)
        outcomes, winner_is = self._options.outcomes, self._options.winner_is
        options = FileOptions(outcomes=outcomes, winner_is=winner_is, decimal="point")
        state = ParseState(
            SourceTable(), layout, options, self._requirements, has_independent_rows=True
        )
        games = read_games(CellReader(chunk, state))
        fields, kept = dict(games.fields), games.row_indices.tolist()
        for field in columns.keys() & _COMMON_FIELDS if kept else ():
            fields[field] = convert_field(field, take_cells(columns[field], kept))
        errors = {index: RecordError("shape", text) for index, text in games.errors.items()}
        return MappedEvents(indices[games.row_indices], fields, errors)


def _get_keys(row: Any) -> tuple[str, ...]:
    is_usable = isinstance(row, (dict, Mapping)) and len(row) <= _MAX_LAYOUT_KEYS
    return tuple(row) if is_usable else ()


def _get_signature(layout: TableLayout) -> object:
    """Return a key that is equal for layouts that read a row in the same way."""
    mappings = (layout.roles, *layout.alternates)
    names = tuple(tuple((role, layout.header[c]) for role, c in m.items()) for m in mappings)
    return (
        layout.kind,
        names,
        bool(layout.unknown),
        layout.roles.get("first", 0) > layout.roles.get("second", 0),
    )


def _select_rows(
    indices: Any, columns: dict[str, list[Any]], mask: Any
) -> tuple[Any, dict[str, list[Any]]]:
    if mask.all():
        return indices, dict(columns)
    selected = np.flatnonzero(mask).tolist()
    return indices[mask], {role: take_cells(cells, selected) for role, cells in columns.items()}


def _convert_fields(columns: dict[str, list[Any]], mapped: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the columns of the `mapped` roles, and merge those of features into one field."""
    fields: dict[str, Any] = {}
    features = {}
    for role, cells in columns.items():
        if role.startswith(FEATURE_PREFIX):
            features[role.removeprefix(FEATURE_PREFIX)] = _convert_lists(cells)
        elif role not in mapped or role == "features":
            fields[role] = cells
        else:
            is_numeric = role in _SIDE_NUMBERS
            fields[role] = _convert_lists(cells) if is_numeric else convert_field(role, cells)
    if features:
        size = len(next(iter(columns.values())))
        fields["features"] = FeatureColumns(features, size, fields.get("features"))
    return fields


def _convert_lists(cells: Any) -> Any:
    """Parse the numeric strings in lists, such as 64-bit integers in Protobuf's JSON."""
    with suppress(TypeError):
        if set(map(type, chain.from_iterable(cells))) <= {int, float}:
            return cells
    return convert_number_lists(list(cells))


def _is_event_role(role: str) -> bool:
    return role in KNOWN_FIELDS or (role.startswith(FEATURE_PREFIX) and ":" not in role)


def _wrap_cells(cells: Any) -> DictionaryColumn:
    return DictionaryColumn(replace_missing(cells), np.arange(len(cells)))


def _find_missing_values(layout: TableLayout, fields: Mapping[str, Any]) -> dict[int, RecordError]:
    """Return an error that names the path, for each event that lacks a required value."""
    required: Sequence[str] = ("winner", "loser")
    if layout.kind == "events":
        required = ["items"] * ("items" in fields and "teams" not in fields)
        required += ["ranking"] * ("ranking" in fields and "winner" not in fields)
    errors: dict[int, RecordError] = {}
    for role in required:
        if not isinstance(fields[role], StringColumn | ListColumn):
            error = create_missing_error(role, layout.get_heading(role))
            errors = (
                dict.fromkeys(np.flatnonzero(~find_present(fields[role])).tolist(), error) | errors
            )
    return errors


def _encode_cells(cells: list[Any]) -> DictionaryColumn:
    """Encode `cells` without merging equal values of different types, such as 1 and true."""
    if not set(map(type, cells)) <= {str, int, type(None)}:
        cells = list(map(_make_hashable, convert_ids(cells)))
    return DictionaryColumn.from_cells(cells).map_values(lambda cell: None if cell == "" else cell)


def _make_hashable(cell: Any) -> Any:
    if type(cell) is bool:
        return "true" if cell else "false"
    return None if cell is MISSING else _Container(cell) if isinstance(cell, list | dict) else cell


class _Container:
    """A hashable stand-in for a list or a dict, which is invalid in every column of a game."""

    def __init__(self, cell: Any) -> None:
        self._text = format_value(cell)

    def __repr__(self) -> str:
        return self._text
