"""The deserializer of mapped inputs: parses records, applies `where`, and maps paths to roles."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import orjson

from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.common.paths import FieldPath, parse_path
from streamrank.config.input_options import InputOptions
from streamrank.events import MISSING, EventBatch, Rejection, decode_columns, grammar
from streamrank.formats.deserializer import DecodedRecords, Deserializer, TooManyInvalidEventsError
from streamrank.formats.json_columns import parse_columns
from streamrank.formats.json_events import JsonDeserializer
from streamrank.formats.json_parser import JsonParser
from streamrank.formats.mapping.comparisons import ComparisonMapper
from streamrank.formats.mapping.join_inputs import JoinMapper, merge_rows
from streamrank.formats.mapping.rows import MappedEvents, SelectedRows, take_cells
from streamrank.formats.mapping.values import find_present
from streamrank.formats.packed_values import measure_values
from streamrank.formats.record_parser import EMPTY_VALUE, ParsedRows, RecordError, RecordParser
from streamrank.formats.tables.conditions import match_values, parse_accepted_values

_REPLICA_IDENTITY_HINT = (
    ". This is the row before a change: to retract it, the connector must send all its columns "
    "(in PostgreSQL, REPLICA IDENTITY FULL)"
)


def create_deserializer(
    inputs: Sequence[InputOptions], max_nesting: int, parser: RecordParser | None = None
) -> Deserializer:
    """Return the deserializer of one topic's `inputs`. Without `parser`, records are JSON."""
    if parser is None and len(inputs) == 1 and not inputs[0].is_mapped:
        if inputs[0].features:  # any record may hold them in keys such as `length_a`
            return MappedDeserializer(inputs, JsonParser(max_nesting, False))
        return UnmappedDeserializer(max_nesting)
    return MappedDeserializer(inputs, parser or JsonParser(max_nesting))


class UnmappedDeserializer(JsonDeserializer):
    """Reads JSON events, and the other records whose keys match a layout of files."""

    def __init__(self, max_nesting: int) -> None:
        super().__init__(max_nesting)
        self._mapper = ComparisonMapper(InputOptions())
        # It reads an event exactly as the superclass does, so no record depends on its batch.
        self._fallback = MappedDeserializer([InputOptions()], JsonParser(max_nesting, False))

    def decode_values(
        self, values: Sequence[bytes], time_caps: Floats, has_timestamps: bool, max_events: int
    ) -> DecodedRecords:
        if not self._has_layout(values[0]):
            decoded = super().decode_values(values, time_caps, has_timestamps, max_events)
            rejected = map(decoded.find_source_record, decoded.events.rejections)
            if not any(map(self._has_layout, map(itemgetter(1), rejected))):
                return decoded
        return self._fallback.decode_values(values, time_caps, has_timestamps, max_events)

    def _has_layout(self, value: bytes) -> bool:
        try:  # faster than `suppress`, and this runs per rejected record
            return value[:1] != b"[" and self._mapper.has_layout(orjson.loads(value))
        except orjson.JSONDecodeError:
            return False


class MappedDeserializer:
    """The `Deserializer` for the inputs of one topic. Each reads every row that it selects."""

    empty_value = EMPTY_VALUE

    def __init__(self, inputs: Sequence[InputOptions], parser: RecordParser) -> None:
        self._parser = parser
        self._has_change_ids = any(options.format == "debezium" for options in inputs)
        self.max_expansion, self.max_safe_bytes = parser.max_expansion, parser.max_safe_bytes
        self._mappers = [
            ComparisonMapper(options) if options.kind == "comparison" else JoinMapper(options)
            for options in inputs
        ]
        self._conditions = [
            {
                parse_path(path): parse_accepted_values(v, MISSING)
                for path, v in options.where.items()
            }
            for options in inputs
        ]
        path_lists = [*(mapper.paths for mapper in self._mappers), *self._conditions]
        self._paths = tuple(dict.fromkeys(path for paths in path_lists for path in paths))

    def estimate_decode_bytes(self, value: bytes) -> int:
        return self._parser.estimate_decode_bytes(value)

    def find_limit_violation(self, value: bytes) -> str | None:
        return self._parser.find_limit_violation(value)

    def decode_values(
        self, values: Sequence[bytes], time_caps: Floats, has_timestamps: bool, max_events: int
    ) -> DecodedRecords:
        parsed = self._parse_rows(values)
        row_records = parsed.get_record_indices()
        if len(row_records) > max_events and (count := max(row_records[max_events], 1)) < len(
            values
        ):
            return self.decode_values(values[:count], time_caps[:count], has_timestamps, max_events)
        parts, join_parts = self._map_rows(values, parsed, time_caps[row_records])

        # A record that could not be parsed has no row, so it gets one after all the others.
        failed = np.array(sorted(parsed.errors), np.int64)
        errors = {parsed.row_count + i: parsed.errors[r] for i, r in enumerate(failed.tolist())}
        row_records = np.concatenate([row_records, failed])
        ranks = row_records.argsort(kind="stable").argsort() if errors else None
        mapped = MappedEvents.merge_parts(
            [*parts, MappedEvents.from_errors(errors)],
            lambda part: part.row_indices if ranks is None else ranks[part.row_indices],
        )
        rows, retract = mapped.row_indices, np.zeros(len(mapped.row_indices), np.bool_)
        if parsed.retract is not None:
            retract = np.append(parsed.retract, np.zeros(len(failed), np.bool_))[rows]
        events = _decode_events(mapped, retract, time_caps[row_records[rows]], has_timestamps)
        if parsed.retract is not None:
            # Under one id, a payload that an update keeps or restores would be a duplicate.
            lacks_id = _find_changed_rows(parsed)
            if parsed.change_ids is not None:
                lacks_id &= ~find_present(parsed.change_ids)
            events.event_headers["id"][np.isin(rows, np.flatnonzero(lacks_id))] = -1
        if self._has_change_ids:
            events = replace(events, has_change_ids=True)
        if events.rejections and retract.any():
            events, kept = _resolve_invalid_retractions(events, row_records[rows], retract)
            rows = rows[kept]
        if len(values) == 1 and len(events.rejections) > max_events:
            raise TooManyInvalidEventsError(
                f"over {max_events:,} of the record's {parsed.row_count:,} rows are invalid, which "
                "is the limit for one record, so none of its events counts"
            )

        event_records, join_rows = row_records[rows], {}
        is_used = np.zeros(len(values), np.bool_)
        is_used[event_records] = True
        for kind, kind_parts in join_parts.items():
            if (merged := merge_rows(kind_parts)) is not None:
                join_rows[kind] = replace(merged, record_indices=row_records[merged.record_indices])
                is_used[join_rows[kind].record_indices] = True
        excluded = np.flatnonzero(~is_used)
        if len(excluded):
            short = excluded[measure_values(values)[excluded] == len(EMPTY_VALUE)].tolist()
            empty = [index for index in short if values[index] == EMPTY_VALUE]
            excluded = np.delete(excluded, excluded.searchsorted(empty))
        starts = row_offsets = None
        if parsed.record_indices is not None or not np.array_equal(rows, row_records):
            starts = event_records.searchsorted(np.arange(len(values)))
            first_rows = row_records[: parsed.row_count].searchsorted(event_records)
            row_offsets = np.where(rows < parsed.row_count, rows - first_rows, 0)
        return DecodedRecords(
            *(events, values, starts, self._parser.create_extractor),
            excluded=excluded,
            impressions=join_rows.get("impression"),
            clicks=join_rows.get("click"),
            row_offsets=row_offsets,
        )

    def _parse_rows(self, values: Sequence[bytes]) -> ParsedRows:
        is_typed = isinstance(self._parser, JsonParser) and self._parser.is_typed
        if not is_typed or (found := parse_columns(values, self._paths)) is None:
            return self._parser.parse_values(values, self._paths)
        absent = next(iter(found.columns.values())).create_absent_column()
        columns: dict[FieldPath, Any] = dict.fromkeys(self._paths, absent) | found.columns
        if not (declined := found.declined.tolist()):
            return ParsedRows(columns, len(values))
        others = self._parser.parse_values([values[index] for index in declined], self._paths)
        if others.row_count:
            return self._parser.parse_values(values, self._paths)
        kept = np.delete(np.arange(len(values)), declined)
        columns = {path: column.take_cells(kept) for path, column in columns.items()}
        errors = {declined[index]: error for index, error in others.errors.items()}
        return ParsedRows(columns, len(kept), kept, errors)

    def _parse_column(
        self, values: Sequence[bytes], parsed: ParsedRows, path: FieldPath
    ) -> list[Any]:
        """Parse one more column of `parsed`. A record may now fail in a field that was skipped."""
        again = self._parser.parse_values(values, [path])
        records, new_records = parsed.get_record_indices(), again.get_record_indices()
        if np.array_equal(records, new_records):
            return again.columns[path]
        indices = (
            new_records.searchsorted(records)
            + np.arange(len(records))
            - records.searchsorted(records)
        )
        indices[indices >= new_records.searchsorted(records, "right")] = -1
        return list(take_cells([*again.columns[path], MISSING], indices))

    def _map_rows(
        self, values: Sequence[bytes], parsed: ParsedRows, time_caps: Floats
    ) -> tuple[list[MappedEvents], dict[str, list[Any]]]:
        """Return the events, with one for each invalid impression or click, and the join's rows."""
        columns = dict(parsed.columns)

        def get_column(path: FieldPath) -> list[Any]:
            if path not in columns:  # whole rows are parsed only if a layout depends on their keys
                columns[path] = self._parse_column(values, parsed, path)
            return columns[path]

        all_rows = SelectedRows(np.arange(parsed.row_count), get_column)
        parts: list[MappedEvents] = []
        join_parts: dict[str, list[Any]] = {"impression": [], "click": []}
        errors: dict[int, RecordError] = {}
        inputs = zip(self._mappers, self._conditions, strict=True)
        for input_index, (mapper, conditions) in enumerate(inputs):
            masks = (match_values(columns[path], accepted) for path, accepted in conditions.items())
            rows = all_rows.select_rows(np.all([*masks], axis=0)) if conditions else all_rows
            if not len(rows):
                continue
            if isinstance(mapper, ComparisonMapper):
                parts += (_set_change_ids(p, parsed, input_index) for p in mapper.map_rows(rows))
            else:
                join_parts[mapper.kind].append(
                    mapper.map_rows(rows, time_caps[rows.indices], errors)
                )
        return [*parts, MappedEvents.from_errors(errors)], join_parts


def _find_changed_rows(parsed: ParsedRows) -> Flags:
    """Return a mask of the rows whose record holds an update or a delete."""
    record_indices = parsed.get_record_indices()
    return np.isin(record_indices, record_indices[parsed.retract])


def _set_change_ids(part: MappedEvents, parsed: ParsedRows, input_index: int) -> MappedEvents:
    """Give each event an id that is unique to its change, its input and its `retract` flag.

    An insert keeps a mapped id, which a later snapshot read repeats. An invalid id is kept too, so
    that a row that was rejected for it is not retracted.
    """
    if parsed.change_ids is None or parsed.retract is None or not part.fields:
        return part
    cells = part.fields.get("id", [MISSING] * len(part.row_indices))
    ids = list(cells) if isinstance(cells, list) else cells.tolist()
    is_changed, retract = _find_changed_rows(parsed).tolist(), parsed.retract.tolist()
    for index, (row, cell) in enumerate(zip(part.row_indices.tolist(), ids, strict=True)):
        is_replaceable = is_changed[row] and type(cell) in (str, int) and cell != ""
        if (change_id := parsed.change_ids[row]) and (is_replaceable or cell in (None, MISSING)):
            ids[index] = f"{change_id}/{input_index}/{retract[row]:d}"
    return replace(part, fields={**part.fields, "id": ids})


def _decode_events(
    mapped: MappedEvents, retract: Flags, time_caps: Floats, has_timestamps: bool
) -> EventBatch:
    fields = mapped.fields or {"winner": [MISSING] * len(time_caps)}
    events = decode_columns(fields, time_caps, has_timestamps)
    events.event_headers["retract"] |= retract
    if not mapped.errors:
        return events
    for name, value in (("shape", grammar.INVALID), ("size", 0)):
        events.event_headers[name][list(mapped.errors)] = value
    rejections = {rejection.index: rejection for rejection in events.rejections}
    rejections |= {index: Rejection(index, *error) for index, error in mapped.errors.items()}
    return replace(events, rejections=[rejections[index] for index in sorted(rejections)])


def _resolve_invalid_retractions(
    events: EventBatch, event_records: Ints, retract: Flags
) -> tuple[EventBatch, Flags]:
    """Drop each invalid retraction that a new row follows, since that row was never counted.

    Returns the remaining events and their mask.
    """
    invalid = np.array([rejection.index for rejection in events.rejections])
    is_update = np.isin(event_records[invalid], event_records[~retract])
    kept = np.ones(len(events), np.bool_)
    kept[invalid[retract[invalid] & is_update]] = False
    new_indices = (kept.cumsum() - 1).tolist()
    rejections = [
        Rejection(
            new_indices[r.index],
            r.reason,
            r.message + _REPLICA_IDENTITY_HINT * bool(retract[r.index]),
        )
        for r in events.rejections
        if kept[r.index]
    ]
    return events.select_events(np.flatnonzero(kept), rejections), kept
