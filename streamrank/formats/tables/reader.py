"""Converts a table's rows to batches of events, or to JSON records."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import orjson

from streamrank.common.errors import EventError, OptionError
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.formats.tables.batch import InputBatch, Part
from streamrank.formats.tables.cells import CellReader, EventColumns, ParseState
from streamrank.formats.tables.duplicate_names import find_duplicate_names
from streamrank.formats.tables.event_grouping import group_by_event
from streamrank.formats.tables.layout_detection import find_layout
from streamrank.formats.tables.layouts import format_names
from streamrank.formats.tables.long_form import read_long_form
from streamrank.formats.tables.normalization import (
    locate_first_row,
    normalize_chunks,
    normalize_value,
)
from streamrank.formats.tables.rows import RowChunk, SourceTable, SpoolFactory
from streamrank.formats.tables.wide_form import read_events, read_games

if TYPE_CHECKING:
    from streamrank.events import Rejection

_READERS = {"pairs": read_games, "sides": read_games, "long": read_long_form, "events": read_events}
# With only these roles, a pair of items has a small number of distinct rows.
_PAIR_ROLES = {"winner", "loser", "first", "second", "tie", "neutral", "board"}


class TableReader:
    """One pass over a table. The constructor starts any background reading."""

    def __init__(
        self, table: SourceTable, options: FileOptions, requirements: ReadRequirements, part: Part
    ) -> None:
        try:
            self.layout = layout = find_layout(table.header, options, requirements)
        except OptionError as error:
            raise OptionError(f"{table.name}: {error}") from None
        self.table, self._part = table, part
        self._state = ParseState(table, layout, options, requirements)
        if not table.is_text or (table.decimal_point and options.decimal != "comma"):
            table.request_numbers(layout.number_columns)
        # Duplicate ids and undated `hidden` events are resolved by row order.
        if requirements.event_order or layout.kind in ("long", "events") or "id" in layout.roles:
            self._rows = table.read_rows(layout.columns)
        else:
            self._rows = table.read_grouped_rows(layout.columns, part)

    def read_events(self, open_spool: SpoolFactory) -> Iterator[tuple[int, EventColumns]]:
        """Yield this part's chunks. All are parsed, since any may resolve an ambiguous notation."""
        chunks = normalize_chunks(self._rows, self.table)
        state, read = self._state, _READERS[self.layout.kind]
        if self.layout.ids:
            chunks = self._find_duplicate_names(chunks, open_spool)
        if self.layout.kind == "long":
            chunks = group_by_event(chunks, self.layout, open_spool)
        for position, rows in enumerate(filter(len, chunks)):
            columns = read(CellReader(rows, state))
            if state.unknown_outcomes and not state.options.skip_invalid:
                # Collect all unknown outcomes for the error.
                with suppress(EventError, OptionError):
                    for remaining in filter(len, chunks):
                        read(CellReader(remaining, state))
            if state.duplicate_names and not position:
                name = min(state.duplicate_names)
                note = f"Added the id to each name that has several, such as {name!r}."
                columns.note_counts[note] = 1
            if position % self._part[1] == self._part[0]:
                yield position, columns

    def _find_duplicate_names(
        self, chunks: Iterator[RowChunk], open_spool: SpoolFactory
    ) -> Iterator[RowChunk]:
        """Spool all `chunks` while collecting the names that have several ids, then yield them."""
        with open_spool() as spool:
            offsets = list(map(spool.write, chunks))
            names = find_duplicate_names(map(spool.read, offsets), self.layout, self.table.name)
            self._state.duplicate_names = names
            yield from map(spool.read, offsets)

    def decode_events(self, columns: EventColumns, position: int, now: float) -> InputBatch:
        """Validate and decode `columns`. The event of an invalid row is rejected with its error."""
        from streamrank.events import Rejection, decode_columns, grammar

        events, rows = decode_columns(cast(Any, columns.fields), now), columns.rows
        if columns.errors:
            events.event_headers["shape"][list(columns.errors)] = grammar.INVALID
            by_index = {rejection.index: rejection for rejection in events.rejections}
            by_index |= {i: Rejection(i, "shape", error) for i, error in columns.errors.items()}
            events = replace(events, rejections=[by_index[index] for index in sorted(by_index)])
        if rows.repeats is not None:
            events = replace(events, repeat_counts=rows.repeats[columns.row_indices])
        is_pairwise = self.layout.roles.keys() <= _PAIR_ROLES and not self.layout.alternates
        batch_count = rows.distinct_count // (self._part[1] * len(rows)) if is_pairwise else 0
        return InputBatch(events, partial(self._create_error, columns), position, batch_count)

    def _create_error(self, columns: EventColumns, rejections: Sequence["Rejection"]) -> EventError:
        table, indices = self.table, columns.row_indices[[r.index for r in rejections]]
        first, number = locate_first_row(table, columns.rows, indices)
        message, reason = rejections[first].message, rejections[first].reason
        if reason == "ts" and "ts" not in self.layout.roles:
            message += ". Name the column of dates with --column ts=NAME"
        if len(unknown := sorted(self._state.unknown_outcomes)) > 1:
            winners = columns.rows.cells[self.layout.roles["winner"]]
            if str(winners[int(indices[first])]) in unknown:
                message += f". The unknown outcomes are {format_names(unknown)}"
        location = table.format_location(number)
        return EventError(f"{location}: {message}", number - table.first_number, reason)


def encode_events(columns: EventColumns, batch: InputBatch) -> Iterator[bytes]:
    """Yield the valid events of `columns` as JSON."""
    rejected = {rejection.index for rejection in batch.events.rejections}
    fields = {
        name: column if isinstance(column, list) else column.tolist()
        for name, column in columns.fields.items()
    }
    for index, cells in enumerate(zip(*fields.values(), strict=True)):
        if index not in rejected:
            event = {name: c for name, c in zip(fields, cells, strict=True) if c is not None}
            for name in event.keys() & ("ranks", "scores"):
                event[name] = normalize_value(event[name])
            if "ranking" in event:
                event["ranking"] = list(map(_unwrap_level, event["ranking"]))
            elif "items" in event and "tie" not in event and "winner" in fields:
                event["winner"] = _unwrap_level(event.get("winner"))
            yield orjson.dumps(event, default=str)


def _unwrap_level(level: Any) -> Any:
    """Return the only item of a list, None for an empty list, and otherwise `level`."""
    return next(iter(level), None) if isinstance(level, list) and len(level) < 2 else level
