"""Converts files, data frames and iterables to batches of events."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any, Self, cast

import orjson

from streamrank.common.errors import OptionError
from streamrank.config.read_options import OVERALL_BOARD, FileOptions, ReadRequirements
from streamrank.files.frames import FrameTable, get_frame_library
from streamrank.files.lines import MAX_LINE_BYTES, PathName
from streamrank.files.multifile import FILE_STRIDE, expand_paths
from streamrank.files.opening import OpenSource, SourceOpener
from streamrank.files.record_blocks import ObjectBlock, split_objects
from streamrank.files.records import RecordStream, RecordTable
from streamrank.files.spool import open_spool
from streamrank.formats.tables.batch import InputBatch, Part, ReadProgress, SkipReport
from streamrank.formats.tables.cells import EventColumns
from streamrank.formats.tables.layouts import format_names, normalize_name
from streamrank.formats.tables.mapped_table import find_nested_paths, map_table, select_mappings
from streamrank.formats.tables.reader import TableReader, encode_events
from streamrank.formats.tables.rows import SourceTable

if TYPE_CHECKING:
    from streamrank.events import Rejection

# `Any` stands for a pandas, polars or Arrow data frame.
Source = PathName | Sequence[PathName] | Iterable[Mapping[str, Any]] | Any
Reader = TableReader | RecordStream
PartReaders = Iterator[tuple[Reader, Part]]

_ID_DROPPED = 'Dropped the "id" column of {rows}. To send it as the event id, give --dedupe.'


class InputReader:
    """Reads files, a data frame or events. As a context manager, it removes its temporary files."""

    def __init__(self, source: Source, options: FileOptions | None = None) -> None:
        is_path = isinstance(source, str | os.PathLike)
        is_iterable = isinstance(source, Iterable) and not isinstance(source, Mapping | bytes)
        is_frame, type_name = get_frame_library(source), type(source).__name__
        if not (is_path or is_iterable or is_frame):
            raise TypeError(f"source must be a path, a frame or an iterable, not {type_name}")
        if not (is_path or is_frame or isinstance(source, Sequence)):
            remaining = iter(cast(Any, source))  # such as Path.glob(), or a generator of events
            first = list(islice(remaining, 1))
            source = sorted([*first, *remaining]) if _are_paths(first) else chain(first, remaining)
        self.source: Any = source
        patterns: Any = [source] if is_path else source
        self.paths = expand_paths(patterns) if _are_paths(patterns) else []
        self.options = options or FileOptions()
        self.skipped, self.progress = SkipReport(), ReadProgress()
        self.columns: str | None = None  # description of the table columns that were read
        self._descriptions: dict[str, None] = {}
        self._stack = ExitStack()
        self._started: dict[tuple[ReadRequirements, Part], PartReaders] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def is_rereadable(self) -> bool:
        """Whether the source is regular files, which unlike a pipe can be opened again."""
        return bool(self.paths) and self.paths != ["-"] and os.path.isfile(self.paths[0])

    def start_reading(self, requirements: ReadRequirements) -> None:
        """Read the header, and start the background work for `read_batches`."""
        readers = self._open_readers(requirements, (0, 1))
        self._started[requirements, (0, 1)] = chain([next(readers)], readers)

    def read_batches(
        self, now: float, requirements: ReadRequirements, part: Part = (0, 1)
    ) -> Iterator[InputBatch]:
        """Decode `part` of the input incrementally. `now` is the upper bound of each `ts`."""
        started = self._started.pop((requirements, part), None)
        readers = started or self._open_readers(requirements, part)
        self.skipped, self.progress.is_done = SkipReport(), False
        for index, (reader, reader_part) in enumerate(readers):
            if isinstance(reader, RecordStream):
                batches = self._decode_stream(reader, now, reader_part)
            else:
                batches = (batch for _, batch in self._decode_table(reader, now))
            for batch in map(_add_overall_board, batches) if self.options.overall else batches:
                yield replace(batch, position=batch.position + index * FILE_STRIDE)
        self.progress.is_done = True

    def _decode_table(
        self, reader: TableReader, now: float
    ) -> Iterator[tuple[EventColumns, InputBatch]]:
        for position, columns in reader.read_events(open_spool):
            self.skipped.note_counts += columns.note_counts
            if len(columns.row_indices):
                yield columns, reader.decode_events(columns, position, now)

    def _decode_stream(self, stream: RecordStream, now: float, part: Part) -> Iterator[InputBatch]:
        for position, block in islice(enumerate(stream.blocks), part[0], None, part[1]):
            batches = stream.decode_block(block, position, now)
            keys = set().union(*(batch.events.keys for batch in batches))
            if table := stream.build_table(block, keys):
                for reader in self._create_readers(table, stream.requirements):
                    for _, batch in self._decode_table(reader, now):
                        yield replace(batch, position=batch.position + position * MAX_LINE_BYTES)
            else:
                yield from batches

    def handle_rejections(self, batch: InputBatch, rejections: Sequence["Rejection"]) -> None:
        """Raise EventError for the first of `rejections`, or count them under `skip_invalid`."""
        if not rejections:
            return
        if not self.options.skip_invalid:
            raise batch.create_error(rejections)
        repeats, indices = batch.events.repeat_counts, [rejection.index for rejection in rejections]
        count = len(indices) if repeats is None else int(repeats[indices].sum())
        self.skipped.invalid_count += count
        self.skipped.first_error = self.skipped.first_error or batch.create_error(rejections)

    def read_records(
        self, now: float, features: tuple[str, ...] = (), required_features: tuple[str, ...] = ()
    ) -> Iterator[bytes]:
        """Return the events as JSON, with a table's `features`.

        A single file of events is passed through unchanged. Other input is validated completely
        before the first event is returned.
        """
        requirements = ReadRequirements(features=features, required_features=required_features)
        readers = (reader for reader, _ in self._open_readers(requirements, (0, 1)))
        first = next(readers)
        records = chain.from_iterable(self._encode_records(r, now) for r in chain([first], readers))
        if len(self.paths) < 2 and not isinstance(first, TableReader):
            return records
        spool = self._stack.enter_context(tempfile.TemporaryFile(prefix="streamrank-"))  # noqa: SIM115
        spool.writelines(record + b"\n" for record in records)
        size, file = spool.tell(), spool.raw
        spool.seek(0)
        self.progress.get_fraction = lambda: None if file.closed or not size else file.tell() / size
        return map(bytes.rstrip, spool)

    def _encode_records(self, reader: Reader, now: float) -> Iterator[bytes]:
        if isinstance(reader, RecordStream):
            for block in reader.blocks:
                if table := reader.build_table(block):
                    for table_reader in self._create_readers(table, reader.requirements):
                        yield from self._encode_records(table_reader, now)
                elif isinstance(block, ObjectBlock):
                    yield from map(orjson.dumps, block.records)
                else:
                    yield from block.get_values()
            return
        layout = reader.layout
        used = {*layout.groups, *layout.roles.values()}
        unused = [name for column, name in enumerate(layout.header) if column not in used]
        assigned = {*layout.roles, *self.options.columns}
        drops_id = "id" in map(normalize_name, unused) and "id" not in assigned
        for columns, batch in self._decode_table(reader, now):
            self.handle_rejections(batch, batch.events.rejections)
            if drops_id:
                self.skipped.note_counts[_ID_DROPPED] += len(columns.rows)
            if unused and isinstance(reader.table, RecordTable):
                note = f"Converted {{rows}} to events, without the keys {format_names(unused)}."
                self.skipped.note_counts[note] += len(columns.rows)
            yield from encode_events(columns, batch)

    def _open_readers(self, requirements: ReadRequirements, part: Part) -> PartReaders:
        """Yield each reader with its part. Parts rotate, so small files are distributed evenly."""
        for index, source in enumerate(self._open_sources(requirements)):
            rotated = (part[0] + index) % part[1], part[1]
            if isinstance(source, SourceTable):
                yield from zip(self._create_readers(source, requirements, rotated), repeat(rotated))
            else:
                yield source, rotated

    def _create_readers(
        self, table: SourceTable, requirements: ReadRequirements, part: Part = (0, 1)
    ) -> Iterator[TableReader]:
        mappings = select_mappings(table, self.options)
        if len(mappings) > 1 and table.is_text and not self.is_rereadable:
            raise OptionError(f"several inputs read {table.name}, so it must be a regular file")
        for options in mappings:
            assigned = {*chain.from_iterable(options.columns.values())}
            assigned |= {path[0] for path in find_nested_paths(options).values()}
            implied = {r: names for r, names in table.implied_columns.items() if r not in assigned}
            columns = implied | options.columns
            mapped_options = options.model_copy(update={"columns": columns})
            reader = TableReader(map_table(table, options), mapped_options, requirements, part)
            conditions = (f"{name}={'|'.join(texts)}" for name, texts in options.where.items())
            description = ", where ".join([reader.layout.describe_columns(), *conditions])
            self._descriptions[description] = None
            self.columns = "; ".join(self._descriptions)
            yield reader

    def _open_sources(self, requirements: ReadRequirements) -> Iterator[OpenSource]:
        opener = SourceOpener(self.options, requirements, self.progress)
        if len(self.paths) > 1:
            yield from opener.open_paths(self.paths, self._stack)
        elif self.paths:
            yield self._stack.enter_context(opener.open_path(self.paths[0]))
        elif get_frame_library(self.source):
            yield FrameTable(self.source)
        else:
            read = partial(split_objects, self.source)
            stream = RecordStream("the list", read(), self.options, requirements, "row", 0)
            reopen = read if isinstance(self.source, Sequence) else None
            yield stream.detect_table(reopen, self._stack, ())


def _add_overall_board(batch: InputBatch) -> InputBatch:
    from streamrank.events.board_lists import add_board

    return replace(batch, events=add_board(batch.events, OVERALL_BOARD))


def _are_paths(source: object) -> bool:
    if not isinstance(source, list | tuple) or not source:
        return False
    return all(isinstance(element, str | os.PathLike) for element in source)
