"""Reads JSON objects and dicts as events, or as table rows if a key needs a table's rules."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from streamrank.common.errors import EventError, OptionError
from streamrank.common.paths import extract_column, parse_path
from streamrank.config.input_options import InputOptions
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.files import record_blocks
from streamrank.files.jsonl import JsonBlock
from streamrank.files.lines import MAX_LINE_BYTES
from streamrank.files.record_blocks import Block, ObjectBlock, parse_dicts, split_objects
from streamrank.formats.tables.batch import InputBatch
from streamrank.formats.tables.layout_detection import NoLayoutError, find_layout
from streamrank.formats.tables.layouts import normalize_name
from streamrank.formats.tables.mapped_table import find_nested_paths, list_names
from streamrank.formats.tables.optional_columns import is_unplayed
from streamrank.formats.tables.outcomes import TIE_WORDS
from streamrank.formats.tables.rows import CHUNK_ROWS, ROW_ERROR, RowChunk, SourceTable
from streamrank.formats.tables.value_parsing import fold_case

if TYPE_CHECKING:
    from streamrank.events import Rejection
    from streamrank.formats.deserializer import DecodedRecords

BlockReader = Callable[[], Iterable[Block]]

_SAMPLE_RECORDS = 1000
_SHAPE_KEYS = frozenset(["loser", "items", "ranking", "hidden"])  # only events have these
_OPTIONAL_KEYS = ("weight", "board", "id", "tie", "ts", "retract")
_EVENT_KEYS = _SHAPE_KEYS | {"winner", "item", "slots", *_OPTIONAL_KEYS}
_EVENT_KEYS |= {"teams", "ranks", "scores", "features"}
_SIDE_ROLES = ("first", "second", "first_score", "second_score", "neutral")


def _has_event_shape(keys: Sequence[str]) -> bool:
    has_teams = "teams" in keys and ("ranks" in keys or "scores" in keys)
    return has_teams or not _SHAPE_KEYS.isdisjoint(keys)


def _list_keys(records: Iterable[dict[Any, Any]]) -> list[str]:
    return [key for key in dict.fromkeys(chain.from_iterable(records)) if isinstance(key, str)]


def _flatten_record(record: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten members to keys such as `score.ft.0`. An object's value is its `name` member."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if not prefix and key == "features":  # the event field is read as a whole
            flat[key] = value
            continue
        if prefix and type(value) is list and len(value) == 2:
            value = dict(enumerate(value))
        if type(value) is dict and prefix.count(".") < 3:
            flat |= _flatten_record(value, f"{prefix}{key}.")
            if (value := value.get("name", value.get(f"{key}_name"))) is None:
                continue
        if value is not None:
            flat[f"{prefix}{key}"] = value
    return flat


class RecordTable(SourceTable):
    """Records as rows. The header is the union of their keys, collected in an extra pass."""

    resolves_paths = True

    def __init__(self, stream: "RecordStream", read_blocks: BlockReader, nested: bool) -> None:
        self.name, self.unit, self.first_number = stream.name, stream.unit, stream.first_number
        self._read_blocks, self._nested = read_blocks, nested
        self._paths = find_nested_paths(stream.options)
        self.header = _list_keys(chain.from_iterable(dicts for *_, dicts in self._parse_blocks()))
        self.implied_columns = _get_implied_columns(self.header)

    def _parse_blocks(self) -> Iterator[tuple[Sequence[int], list[Any], list[dict[Any, Any]]]]:
        for numbers, records in map(record_blocks.parse_block, self._read_blocks()):
            dicts = record_blocks.coerce_dicts(records)
            rows = list(map(_flatten_record, dicts)) if self._nested or self._paths else dicts
            for name, path in self._paths.items():
                for row, cell in zip(rows, extract_column(dicts, path), strict=True):
                    if cell is not None:
                        row.setdefault(name, cell)
            yield numbers, records, rows

    def read_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        chunks = []
        for numbers, records, dicts in self._parse_blocks():
            cells = {c: list(map(dict.get, dicts, repeat(self.header[c]))) for c in columns}
            cells[ROW_ERROR] = [None] * len(records)
            for index in np.flatnonzero(np.logical_not(list(map(len, dicts)))).tolist():
                if isinstance(records[index], ValueError):
                    cells[ROW_ERROR][index] = f"broken JSON: {records[index]}"
                elif not isinstance(records[index], Mapping):
                    cells[ROW_ERROR][index] = "the record is not an object"
            chunks.append(RowChunk.from_values(cells, numbers))
            if sum(map(len, chunks)) >= CHUNK_ROWS:
                yield RowChunk.from_chunks(chunks)
                chunks = []
        if chunks:
            yield RowChunk.from_chunks(chunks)


def _get_implied_columns(keys: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the optional event fields in `keys`, which need no --column in an event."""
    is_event = _has_event_shape(keys)
    return {key: (key,) for key in _OPTIONAL_KEYS if is_event and key in keys}


def _is_mapped(options: InputOptions, keys: Sequence[str]) -> bool:
    """Return whether `keys` has a condition of `options`, or the first key of all its paths."""
    roots = {name: parse_path(name)[0] in keys or name in keys for name in list_names(options)}
    return any(map(roots.get, options.where)) or (bool(roots) and all(roots.values()))


@dataclass(frozen=True)
class RecordStream:
    """Blocks of records that can be iterated once."""

    name: str
    blocks: Iterator[Block]
    options: FileOptions
    requirements: ReadRequirements
    unit: str = "line"
    first_number: int = 1

    def detect_table(
        self, reopen: BlockReader | None, stack: ExitStack, extra_keys: Iterable[str]
    ) -> "RecordStream | RecordTable":
        """Return a table if the first records are rows; without `reopen`, it is spooled to disk."""
        first = list(islice(self.blocks, 1))
        stream = replace(self, blocks=chain(first, self.blocks))
        sample = parse_dicts(first[0], _SAMPLE_RECORDS) if first else []
        keys = _list_keys(sample)
        has_rows = not _has_event_shape(keys) and not _EVENT_KEYS.issuperset(keys)
        # Only a table can take columns from the names of its directories.
        has_rows |= not _EVENT_KEYS.isdisjoint(extra_keys) and bool(keys)
        if not (has_rows or (keys and self.requires_table([*keys, *extra_keys]))):
            return stream
        used = None
        with suppress(OptionError):
            used = [keys[c] for c in find_layout(keys, self.options, self.requirements).columns]
        is_mapped = any(path[0] in keys for path in find_nested_paths(self.options).values())
        if used is None and has_rows and len(sample) == 1 and self.unit == "line" and not is_mapped:
            if following := list(islice(self.blocks, 1)):
                stream = replace(self, blocks=chain(first, following, self.blocks))
            elif records := _unwrap_records(sample[0]):
                reopen = partial(split_objects, records, 1)
                return replace(self, blocks=reopen(), unit="record").detect_table(reopen, stack, ())
        used = [key for key in used or keys if key != "features"]
        nested = any(type(record.get(key)) is dict for record in sample for key in used)
        return RecordTable(self, reopen or record_blocks.spool_blocks(stream.blocks, stack), nested)

    def requires_table(self, keys: Iterable[Any], block: Block | None = None) -> bool:
        """Return whether a table would read a key that the event decoder ignores or rejects.

        A status or comment key counts only if it marks one of the records of `block`.
        """
        header, explicit = [key for key in keys if isinstance(key, str)], self.options.columns
        if self.options.where or any(_is_mapped(i, header) for i in self.options.inputs):
            return bool(header)
        if any(explicit.values()) or not explicit.keys().isdisjoint(header):
            return bool(header)
        if {"loser", "tie"} <= {*header} and not {"items", "ranking", "hidden"} & {*header}:
            return True
        if _EVENT_KEYS.issuperset(header):
            return False
        roles = _get_implied_columns(header) | explicit
        options = self.options.model_copy(update={"columns": roles})
        try:
            layout = find_layout(header, options, self.requirements)
        except OptionError as error:
            return not isinstance(error, NoLayoutError)
        # With a winner and a loser, the side columns add only the display order.
        unused = () if self.requirements.slots_required or "loser" not in header else _SIDE_ROLES
        columns = {*layout.columns} - {*map(layout.roles.get, unused), *layout.status_columns}
        if not _EVENT_KEYS.issuperset(header[column] for column in columns):
            return True
        records = parse_dicts(block) if block and layout.status_columns else []
        return any(
            is_unplayed(normalize_name(key), options, value) or value in TIE_WORDS
            for key in (header[column] for column in layout.status_columns)
            for value in {fold_case(v) for v in {*map(str, map(dict.get, records, repeat(key)))}}
        )

    def build_table(self, block: Block, keys: Iterable[Any] | None = None) -> RecordTable | None:
        """Return `block` as a table if it needs one. A key may first appear in any block."""
        header = sorted(set().union(*parse_dicts(block)) if keys is None else keys, key=str)
        is_table = self.requires_table(header, block)
        return RecordTable(self, lambda: [block], nested=False) if is_table else None

    def decode_block(self, block: Block, position: int, now: float) -> list[InputBatch]:
        """Decode `block` as events. `now` is the upper bound of each `ts`."""
        from streamrank.events import decode_events
        from streamrank.formats.json_events import decode_records

        start = position * MAX_LINE_BYTES
        if isinstance(block, ObjectBlock):
            events = decode_events(block.records, now)
            return [InputBatch(events, partial(_build_object_error, block), start)]
        build_error = partial(_build_line_error, self.name, block)
        return [
            InputBatch(d.events, partial(build_error, d), start + d.first_index)
            for d in decode_records(block.get_values(), now, has_timestamps=False)
        ]


def _build_line_error(
    name: str, block: JsonBlock, decoded: "DecodedRecords", rejections: Sequence["Rejection"]
) -> EventError:
    rejection = min(rejections, key=lambda rejection: rejection.index)
    index, value = decoded.find_source_record(rejection)
    number, message = block.get_line_numbers()[index], rejection.message
    with suppress(ValueError):
        message = _format_rejection(rejection, orjson.loads(value))
    if rejection.reason == "conflict":
        message += '. If "id" does not identify an event, give --column id='
    return EventError(f"{name}, line {number}: {message}", number - 1, rejection.reason)


def _build_object_error(block: ObjectBlock, rejections: Sequence["Rejection"]) -> EventError:
    rejection = min(rejections, key=lambda rejection: rejection.index)
    index = block.first + rejection.index
    message = _format_rejection(rejection, block.records[rejection.index])
    return EventError(f"event {index}: {message}", index, rejection.reason)


def _format_rejection(rejection: "Rejection", record: Any) -> str:
    if rejection.reason != "shape" or not isinstance(record, Mapping) or not record:
        return rejection.message
    keys = ", ".join(repr(key)[:40] for key in islice(record, 20))
    return f"{rejection.message}. The keys found are {keys}"


def _unwrap_records(document: dict[Any, Any]) -> list[Any] | None:
    """Return the only list of objects in a document such as {"matches": [...]}, or None."""
    lists = [v for v in document.values() if type(v) is list and v and type(v[0]) is dict]
    return lists[0] if len(lists) == 1 else None
