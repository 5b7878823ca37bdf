"""Applies paths and `where` to a table, and selects the configured inputs that fit it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from streamrank.common.columns import DictionaryColumn
from streamrank.common.errors import OptionError
from streamrank.common.paths import FieldPath, extract_column, parse_path
from streamrank.config.input_options import MappingOptions
from streamrank.config.read_options import FileOptions
from streamrank.formats.tables.batch import Part
from streamrank.formats.tables.conditions import match_values, parse_accepted_values
from streamrank.formats.tables.layouts import format_names, normalize_name
from streamrank.formats.tables.rows import ROW_ERROR, RowChunk, SourceTable

Location = tuple[int, FieldPath]  # a column, and a path within its cells

_OPTIONAL_ROLES = {"weight", "ts", "board", "id", "retract", "tie", "neutral", "status", "slots"}
_OPTIONAL_ROLES |= {"features"}
_BOOLEANS = ("TRUE", "True", "FALSE", "False")


def list_names(options: MappingOptions) -> list[str]:
    """Return the headings and paths that `options` names."""
    return list(dict.fromkeys([*chain.from_iterable(options.columns.values()), *options.where]))


def find_nested_paths(options: FileOptions) -> dict[str, FieldPath]:
    """Return the paths with several segments that `options` or its inputs name, by their text."""
    paths = {}
    for name in chain.from_iterable(map(list_names, (options, *options.inputs))):
        with suppress(ValueError):  # a heading need not be a path
            if (path := parse_path(name)) != (name,):
                paths[name] = path
    return paths


def select_mappings(table: SourceTable, options: FileOptions) -> list[FileOptions]:
    """Return the options of each pass over `table`: one for each input whose paths it has.

    `options.columns` replaces the inputs' mappings. A table that fits no input, such as history
    in another layout, is read with the part of a mapping that applies to it.
    """
    inputs = [i for i in options.inputs if i.is_mapped and not any(options.columns.values())]
    fitting = [i for i in inputs if all(_find_location(table, name) for name in list_names(i))]
    if any(i.kind == "impression" for i in fitting) and any(i.kind == "click" for i in fitting):
        raise OptionError(
            f"{table.name} holds separate impressions and clicks, which only the service joins: "
            "give a joined log, or use `streamrank run --input FILE --exit-at-end`"
        )
    fitting = [i for i in fitting if i.kind == "comparison"]
    mappings: list[MappingOptions] = [i for i in fitting if i.topic == fitting[0].topic]
    if not mappings:
        reduced = [_reduce_mapping(table, i) for i in inputs if i.kind == "comparison"]
        mappings = sorted(reduced, key=lambda mapping: not mapping.columns)[:1]
    return [_merge_mapping(options, mapping) for mapping in mappings] or [options]


def _reduce_mapping(table: SourceTable, mapping: MappingOptions) -> MappingOptions:
    """Drop the paths that `table` lacks, and all columns unless those roles are optional."""
    absent = {name for name in list_names(mapping) if not _find_location(table, name)}
    columns = {role: names for role, names in mapping.columns.items() if absent.isdisjoint(names)}
    dropped = {role.partition(".")[0] for role in mapping.columns.keys() - columns.keys()}
    has_layout = dropped <= _OPTIONAL_ROLES
    where = {name: texts for name, texts in mapping.where.items() if name not in absent}
    return mapping.model_copy(update={"columns": columns if has_layout else {}, "where": where})


def _merge_mapping(options: FileOptions, mapping: MappingOptions) -> FileOptions:
    tables = ("columns", "where", "outcomes")
    update = {key: getattr(mapping, key) | getattr(options, key) for key in tables}
    return options.model_copy(update=update | {"winner_is": options.winner_is or mapping.winner_is})


def _find_location(table: SourceTable, name: str) -> Location | None:
    """Find the column with the heading `name`, or else the nested column at the path `name`."""
    headings = [heading.strip() for heading in table.header]
    if name.strip() in headings:
        return headings.index(name.strip()), ()
    with suppress(ValueError):
        root, *rest = parse_path(name)
        if root in headings and not (rest and (table.is_text or table.resolves_paths)):
            return headings.index(root), tuple(rest)
    with suppress(ValueError):
        return list(map(normalize_name, headings)).index(normalize_name(name)), ()
    return None


def map_table(table: SourceTable, options: FileOptions) -> SourceTable:
    """Return `table` with a column for each path of `options`, and only the selected rows."""
    locations = {name: _find_location(table, name) for name in list_names(options)}
    for name in options.where:
        if not locations[name]:
            headings = format_names(table.header)
            raise OptionError(f"{table.name}: no column {name!r} for --where among {headings}")
    found = {name: location for name, location in locations.items() if location}
    has_paths = any(path for _, path in found.values())
    return _MappedTable(table, found, options.where) if has_paths or options.where else table


class _MappedTable(SourceTable):
    def __init__(
        self,
        table: SourceTable,
        locations: Mapping[str, Location],
        where: Mapping[str, Sequence[str]],
    ) -> None:
        self._table, nested = table, {name: loc for name, loc in locations.items() if loc[1]}
        self.name, self.unit, self.first_number = table.name, table.unit, table.first_number
        self.is_text, self.decimal_point = table.is_text, table.decimal_point
        # A nested column's own heading, such as `items`, must not take a role as well.
        roots = {c for c, _ in nested.values()} - {c for c, path in locations.values() if not path}
        self.header = [*("" if c in roots else h for c, h in enumerate(table.header)), *nested]
        self._locations = [*((column, ()) for column in range(len(table.header))), *nested.values()]
        self._conditions = [(locations[n], parse_accepted_values(t)) for n, t in where.items()]

    def format_location(self, number: int) -> str:
        return self._table.format_location(number)

    def request_numbers(self, columns: Collection[int]) -> None:
        whole = {column for column, path in map(self._locations.__getitem__, columns) if not path}
        self._table.request_numbers(whole.difference(loc[0] for loc, _ in self._conditions))

    def read_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        chunks = self._table.read_rows(self._list_sources(columns))
        return map(partial(self._map_chunk, columns), chunks)

    def read_grouped_rows(self, columns: Sequence[int], part: Part) -> Iterator[RowChunk]:
        chunks = self._table.read_grouped_rows(self._list_sources(columns), part)
        return map(partial(self._map_chunk, columns), chunks)

    def reread_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        chunks = self._table.reread_rows(self._list_sources(columns))
        return map(partial(self._map_chunk, columns), chunks)

    def _list_sources(self, columns: Sequence[int]) -> list[int]:
        locations = [*(self._locations[c] for c in columns), *(loc for loc, _ in self._conditions)]
        return sorted({column for column, _ in locations})

    def _map_chunk(self, columns: Sequence[int], rows: RowChunk) -> RowChunk:
        mask = np.ones(len(rows), np.bool_)
        for location, accepted in self._conditions:
            column = _extract_cells(rows, location)
            values: Sequence[object] = column.values
            if self.is_text:  # CSV has no types, and spreadsheets write TRUE
                texts = [(text or "").strip() for text in column.values]
                values = [text.lower() if text in _BOOLEANS else text or None for text in texts]
            mask &= match_values(values, accepted)[column.codes]
        cells = {column: _extract_cells(rows, self._locations[column]) for column in columns}
        if ROW_ERROR in rows.cells:  # a malformed row is reported, whatever its cells are
            cells[ROW_ERROR] = rows.cells[ROW_ERROR]
            mask |= cells[ROW_ERROR].map_to_array(bool)
        mapped = replace(rows, cells=cells)
        return mapped if mask.all() else mapped.select_rows(mask)


def _extract_cells(rows: RowChunk, location: Location) -> DictionaryColumn:
    column, path = rows.cells[location[0]], location[1]
    if not path:
        return column
    extracted = DictionaryColumn.from_cells(extract_column(column.values, path))
    return DictionaryColumn(extracted.values, extracted.codes[column.codes])
