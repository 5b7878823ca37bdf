"""The JSON deserializer: a record holds one event object, or an array of them."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from operator import countOf
from typing import Any

import numpy as np
import orjson

from streamrank.common.array_types import Floats
from streamrank.events.column_builder import BLOCK_EVENTS, KNOWN_FIELDS, ColumnBuilder
from streamrank.events.decoding import decode_builder, decode_columns, decode_events
from streamrank.events.exact_json import dump_exact_json, needs_exact_parse, parse_exact_json
from streamrank.events.rejection import ErrorCode, create_rejection
from streamrank.formats import deserializer
from streamrank.formats.deserializer import DecodedRecords, EventExtractor
from streamrank.formats.json_columns import parse_columns
from streamrank.formats.json_lines import PARSER_MAX_NESTING

_CHUNK_RECORDS = 40 * BLOCK_EVENTS
_CHUNK_BYTES = 1 << 20
_VALIDATION_SLICE_EVENTS = 16 * BLOCK_EVENTS
_FIELD_PATHS = tuple((field,) for field in sorted(KNOWN_FIELDS))
_FRAME_MAGIC_BYTES = (0, 1)  # before a schema id and before a schema GUID
_BYTES_PER_DELIMITER = {b"{": 400, b"[": 120, b",": 120}  # Python objects and column cells

# The closing quote is optional, so that a malformed record is still scanned only once.
_STRING_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_DEPTH_DELTAS = np.zeros(256, np.int8)
_DEPTH_DELTAS[list(b"[{")], _DEPTH_DELTAS[list(b"]}")] = 1, -1

JsonLoader = Callable[[bytes], Any]


class JsonLimits:
    """The limits and memory estimates of JSON values."""

    max_expansion = 64  # nested empty arrays take about 50

    def __init__(self, max_nesting: int) -> None:
        self.max_safe_bytes = 2 * max_nesting if max_nesting < PARSER_MAX_NESTING else math.inf
        self._max_nesting = max_nesting

    def estimate_decode_bytes(self, value: bytes) -> int:
        object_bytes = sum(size * value.count(d) for d, size in _BYTES_PER_DELIMITER.items())
        return 4 * len(value) + object_bytes

    def find_limit_violation(self, value: bytes) -> str | None:
        if len(value) > self.max_safe_bytes and _exceeds_nesting(value, self._max_nesting):
            return f"the record nests deeper than max_nesting, {self._max_nesting}"
        return None


class JsonDeserializer(JsonLimits):
    """The `Deserializer` for JSON records that are events."""

    empty_value = b"[]"

    def decode_values(
        self, values: Sequence[bytes], time_caps: Floats, has_timestamps: bool, max_events: int
    ) -> DecodedRecords:
        decoded = _decode_typed(values, time_caps, has_timestamps)
        return decoded or _decode_chunk(values, time_caps, has_timestamps, max_events)


def _decode_typed(
    values: Sequence[bytes], time_caps: Floats, has_timestamps: bool
) -> DecodedRecords | None:
    """Return None if the typed decoder declines all `values`, or one that holds a valid event."""
    if (parsed := parse_columns(values, _FIELD_PATHS)) is None:
        return None
    replacements = {}
    if declined := parsed.declined.tolist():
        others = _decode_chunk([values[i] for i in declined], time_caps[declined], has_timestamps)
        if others.starts is not None or len(others.events.rejections) < len(declined):
            return None
        replacements = {declined[r.index]: r for r in others.events.rejections}
    fields = {field: column for (field,), column in parsed.columns.items()}
    events = decode_columns(fields, time_caps, has_timestamps)
    if replacements:  # each declined value has been rejected as an empty object
        rejections = [
            replace(replacements[r.index], index=r.index) if r.index in replacements else r
            for r in events.rejections
        ]
        events = replace(events, rejections=rejections)
    return DecodedRecords(events, values, None, create_extractor)


def decode_records(
    values: Sequence[bytes], time_caps: float | Floats, has_timestamps: bool
) -> Iterator[DecodedRecords]:
    """Decode all JSON `values` in chunks, without limits. See `Deserializer.decode_values`."""
    start, value_caps = 0, np.full(len(values), time_caps)
    while start < len(values):
        sample = values[start : start + _CHUNK_RECORDS : BLOCK_EVENTS]
        record_count = _CHUNK_BYTES * len(sample) // (1 + sum(map(len, sample)))
        rows = slice(start, start + max(1, min(record_count, _CHUNK_RECORDS)))
        decoded = _decode_chunk(values[rows], value_caps[rows], has_timestamps)
        yield replace(decoded, first_index=start)
        start = rows.stop


def _decode_chunk(
    values: Sequence[bytes],
    time_caps: Floats,
    has_timestamps: bool,
    max_events: int | None = None,
    parse_json: JsonLoader = orjson.loads,
) -> DecodedRecords:
    builder = ColumnBuilder()
    syntax_errors: dict[int, str] = {}  # by record index
    array_lengths: dict[int, int] = {}  # by record index
    start = 0
    while start < len(values):
        parsed, errors = _parse_values(values[start : start + BLOCK_EVENTS], parse_json)
        if not builder.add_uniform_block(parsed):
            if list in set(map(type, parsed)):
                count = _count_records(parsed, max_events - builder.size) if max_events else 0
                if max_events and count < len(parsed):
                    if start + count == 0:
                        parsed.clear()  # freed before the exact parse, which long integer ids need
                        count, parsed = 1, [parse_exact_json(values[0])]
                        _check_invalid_count(parsed[0], time_caps[0], has_timestamps, max_events)
                    parsed, values = parsed[:count], values[: start + count]
                    time_caps = time_caps[: len(values)]
                array_lengths |= {i: len(p) for i, p in enumerate(parsed, start) if type(p) is list}
                parsed = list(chain.from_iterable(p if type(p) is list else [p] for p in parsed))
            builder.add_events(parsed)
        syntax_errors |= {start + i: text for i, text in errors.items() if start + i < len(values)}
        del parsed  # so that the next block reuses its memory, which is in the CPU cache
        start += BLOCK_EVENTS
    starts, event_caps = None, time_caps
    if array_lengths:
        sizes = np.ones(len(values), np.int64)
        sizes[list(array_lengths)] = list(array_lengths.values())
        starts, event_caps = np.cumsum(sizes) - sizes, np.repeat(time_caps, sizes)
        syntax_errors = {int(starts[index]): text for index, text in syntax_errors.items()}
    events = decode_builder(builder, event_caps, has_timestamps)
    if parse_json is orjson.loads and needs_exact_parse(events.rejections, values):
        return _decode_chunk(values, time_caps, has_timestamps, max_events, parse_exact_json)
    if syntax_errors:
        by_index = {rejection.index: rejection for rejection in events.rejections}
        for index, text in syntax_errors.items():
            by_index[index] = create_rejection(index, ErrorCode.JSON, value=text)
        events = replace(events, rejections=list(by_index.values()))
    return DecodedRecords(events, values, starts, create_extractor)


def _count_records(parsed: list[Any], max_events: int) -> int:
    """Count the leading records that hold at most `max_events` events in total."""
    totals = np.cumsum([len(record) if type(record) is list else 1 for record in parsed])
    return int(totals.searchsorted(max_events, "right"))


def _check_invalid_count(
    events: list[Any], time_cap: float, has_timestamps: bool, max_invalid: int
) -> None:
    """Decode in slices and raise at `max_invalid`, so that no further error message is built."""
    invalid_count = len(events) - countOf(map(type, events), dict)
    objects = [event for event in events if type(event) is dict]
    for start in range(0, len(objects), _VALIDATION_SLICE_EVENTS):
        if invalid_count > max_invalid:
            break
        event_slice = objects[start : start + _VALIDATION_SLICE_EVENTS]
        invalid_count += len(decode_events(event_slice, time_cap, has_timestamps).rejections)
    if invalid_count > max_invalid:
        raise deserializer.TooManyInvalidEventsError(
            f"over {max_invalid:,} of the array's {len(events):,} elements are invalid events, "
            "which is the limit for one record, so none of its events counts"
        )


def _parse_values(
    values: Sequence[bytes], parse_json: JsonLoader
) -> tuple[list[Any], dict[int, str]]:
    """Parse each value separately. A malformed one gives {}, and an error message by its index."""
    parsed: list[Any] = []
    errors, remaining = {}, iter(values)
    while len(parsed) < len(values):
        try:
            parsed.extend(map(parse_json, remaining))
        except orjson.JSONDecodeError as error:
            errors[len(parsed)] = describe_syntax_error(values[len(parsed)], error)
            parsed.append({})
    return parsed, errors


def describe_syntax_error(value: bytes, error: ValueError) -> str:
    if len(value) > 4 and value[0] in _FRAME_MAGIC_BYTES:
        return "the record has Schema Registry framing: set schema_registry_url to read it"
    return str(error) if value else "the record is empty"


def create_extractor(value: bytes) -> EventExtractor:
    (parsed,), _ = _parse_values([value], parse_exact_json)

    def extract_event(index: int) -> bytes:
        if type(parsed) is list:
            with suppress(orjson.JSONEncodeError):  # nested too deeply to be serialized again
                # Copied, because orjson leaves kilobytes of spare capacity in each result.
                return bytes(memoryview(dump_exact_json(parsed[index])))
        return value

    return extract_event


def _exceeds_nesting(value: bytes, max_nesting: int) -> bool:
    if value.count(b"[") + value.count(b"{") <= max_nesting:
        return False
    deltas = _DEPTH_DELTAS[np.frombuffer(_STRING_PATTERN.sub(b"", value), np.uint8)]
    return bool(deltas.cumsum(dtype=np.int32).max(initial=0) > max_nesting)
