"""Parsers for the envelopes of Kafka Connect's JSON converter and of Debezium's change events."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags, Ints
from streamrank.common.paths import FieldPath
from streamrank.common.text import format_value
from streamrank.events import MISSING
from streamrank.formats.change_ids import ROW_NUMBER_FIELDS, compute_change_id
from streamrank.formats.deserializer import EventExtractor
from streamrank.formats.mapping.values import find_present
from streamrank.formats.record_parser import EMPTY_VALUE, ParsedRows, RecordError, RecordParser

_PAYLOAD, _BEFORE, _AFTER, _OPERATION = "payload", "before", "after", ("op",)
_SOURCE = "source"
_ROW_NUMBER_PATHS = [(_SOURCE, field) for field in ROW_NUMBER_FIELDS]

# Whether each operation retracts `before`, and whether it counts `after`.
_OPERATIONS = {
    "c": (False, True),
    "r": (False, True),  # a snapshot read
    "u": (True, True),
    "d": (True, False),
    "m": (False, False),  # a logical decoding message
}
_MIN_EVENT_COLUMNS = 3  # a key and two items
_KEY_ONLY_ERROR = RecordError(
    "retract",
    "the change event's `before` lacks the old row, so it cannot be retracted: on PostgreSQL, run "
    "ALTER TABLE ... REPLICA IDENTITY FULL; on MySQL, set binlog_row_image = FULL",
)


class _EnvelopeParser:
    """Delegates the limits to `parser`, and ignores tombstones."""

    def __init__(self, parser: RecordParser) -> None:
        self._parser = parser
        self.max_expansion, self.max_safe_bytes = parser.max_expansion, parser.max_safe_bytes

    def estimate_decode_bytes(self, value: bytes) -> int:
        return self._parser.estimate_decode_bytes(value)

    def find_limit_violation(self, value: bytes) -> str | None:
        return self._parser.find_limit_violation(value)

    def create_extractor(self, value: bytes) -> EventExtractor:
        return self._parser.create_extractor(value)

    def _parse_envelopes(self, values: Sequence[bytes], paths: Sequence[FieldPath]) -> ParsedRows:
        if not all(values := list(values)):
            values = [value or EMPTY_VALUE for value in values]
        return self._parser.parse_values(values, paths)


class ConnectParser(_EnvelopeParser):
    """Reads the `payload` of `{schema, payload}`. A record without a `payload` is read as it is."""

    def parse_values(self, values: Sequence[bytes], paths: Sequence[FieldPath]) -> ParsedRows:
        payload_paths = [(_PAYLOAD, *path) for path in paths]
        rows = self._parse_envelopes(values, list(dict.fromkeys([*paths, *payload_paths])))
        columns = {}
        for path in paths:
            cells, outer_cells = rows.columns[(_PAYLOAD, *path)], rows.columns[path]
            if (missing_count := cells.count(MISSING)) == len(cells):
                cells = outer_cells
            elif missing_count:
                cells = [o if c is MISSING else c for c, o in zip(cells, outer_cells, strict=True)]
            columns[path] = cells
        return replace(rows, columns=columns)


class DebeziumParser(_EnvelopeParser):
    """Converts each change event to a retraction of `before`, a row for `after`, or both."""

    def parse_values(self, values: Sequence[bytes], paths: Sequence[FieldPath]) -> ParsedRows:
        values = list(values)
        image_paths = [(image, *path) for image in (_BEFORE, _AFTER) for path in paths]
        changes = self._parse_envelopes(values, [_OPERATION, *_ROW_NUMBER_PATHS, *image_paths])
        operations = changes.columns[_OPERATION]
        before, after = ({p: changes.columns[(i, *p)] for p in paths} for i in (_BEFORE, _AFTER))
        has_row_number = np.any([find_present(changes.columns[p]) for p in _ROW_NUMBER_PATHS], 0)
        insert_count = 0 if has_row_number.any() else operations.count("c")
        if insert_count + operations.count("r") == len(operations):
            return replace(changes, columns=after)
        record_indices = changes.get_record_indices()
        errors = dict(changes.errors)
        is_used: Flags = np.zeros((changes.row_count, 2), np.bool_)  # `before`, then `after`
        for row, operation in enumerate(operations):
            if not isinstance(operation, str) or operation not in _OPERATIONS:
                errors[int(record_indices[row])] = _describe_operation_error(operation)
            else:
                is_used[row] = _OPERATIONS[operation]
        indices = np.unique(record_indices[is_used[:, 0] | has_row_number])
        change_ids = np.full(changes.row_count, None, object)
        parsed_ids, parse_errors = self._parse_whole_changes(values, indices)
        change_ids[np.isin(record_indices, np.setdiff1d(indices, list(parse_errors)))] = parsed_ids
        errors |= parse_errors
        is_used[np.isin(record_indices, list(errors))] = False
        rows, images = is_used.nonzero()
        selected = (rows + images * changes.row_count).tolist()
        columns = {p: list(map((before[p] + after[p]).__getitem__, selected)) for p in paths}
        row_ids = change_ids[rows].tolist() if any(parsed_ids) else None
        return ParsedRows(columns, len(rows), record_indices[rows], errors, images == 0, row_ids)

    def create_extractor(self, value: bytes) -> EventExtractor:
        return lambda _: value

    def _parse_whole_changes(
        self, values: list[bytes], indices: Ints
    ) -> tuple[list[str | None], dict[int, RecordError]]:
        """Return the change ids of the valid records among `indices`, and the others' errors.

        It reads whole rows, since `where` would silently exclude one that lacks its column, and
        an id must not depend on the mapping.
        """
        paths = [_OPERATION, (_BEFORE,), (_AFTER,), (_SOURCE,)]
        changes = self._parse_envelopes([values[index] for index in indices.tolist()], paths)
        columns = [changes.columns[path] for path in paths]
        record_indices = indices[changes.get_record_indices()].tolist()
        errors = {int(indices[index]): error for index, error in changes.errors.items()}
        key_only_indices = compress(record_indices, map(_is_key_only, *columns[:3]))
        errors |= dict.fromkeys(key_only_indices, _KEY_ONLY_ERROR)
        is_valid = (index not in errors for index in record_indices)
        return list(compress(map(compute_change_id, *columns), is_valid)), errors


def _describe_operation_error(operation: Any) -> RecordError:
    if operation == "t":
        return RecordError("retract", "a truncation does not list its rows, so none is retracted")
    found = "no `op`" if operation is MISSING else f"the `op` {format_value(operation)}"
    return RecordError("shape", f"the record has {found}: expected a Debezium change event")


def _is_key_only(operation: Any, before: Any, after: Any) -> bool:
    """Check whether the `before` of an update or a delete lacks columns of the old row."""
    if operation not in ("u", "d"):
        return False
    if not isinstance(before, dict):
        return True
    if operation == "u":  # a longer row may only have omitted its null columns
        is_short = len(before) < _MIN_EVENT_COLUMNS
        return is_short and isinstance(after, dict) and not before.keys() >= after.keys()
    # The columns outside the key are absent, null, or their type's zero value if NOT NULL.
    cells = [cell for cell in before.values() if cell]
    if len(cells) > 1 or any(isinstance(cell, list | dict) for cell in cells):
        return False
    return list(before.values()).count(0) != 1  # a single 0 may be an item id
