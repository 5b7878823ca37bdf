"""CSV and TSV. The csv module defines the syntax; large, well-formed files are grouped."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain, islice, tee
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from streamrank.common.array_types import Ints
from streamrank.common.errors import EventError, StreamrankError
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.files.lines import MAX_LINE_BYTES, InputFile, open_file, translate_read_errors
from streamrank.formats.tables.batch import Part, ReadProgress
from streamrank.formats.tables.layout_detection import NoLayoutError, find_layout
from streamrank.formats.tables.layouts import MATRIX_ERROR, is_matrix
from streamrank.formats.tables.rows import CHUNK_ROWS, ROW_ERROR, RowChunk, SourceTable

if TYPE_CHECKING:
    from _csv import Reader

GROUP_FROM_BYTES = 8 << 20  # a smaller file is parsed in less time than a grouper takes to load
_SEPARATORS = ",\t;|"
_MAX_TITLE_LINES = 50
_SLICE_ROWS = 512  # complete rows in memory at a time, since a row may be wide
_LINE_END = re.compile(r"\r\n|\r|\n")
_REOPENED_QUOTE = re.compile(r'("")|"( +)"')


class CsvTable(SourceTable):
    """A delimited text file. Its header is the first line that matches a known layout."""

    unit, is_text = "line", True

    def __init__(
        self, opened: InputFile, options: FileOptions, stack: ExitStack, progress: ReadProgress
    ):
        self.name, self._opened, self._options = opened.name, opened, options
        self._stack, self._progress = stack, progress
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        # An undecodable byte is an error only in a used cell, where it is reported.
        text = io.TextIOWrapper(opened.stream, opened.encoding, "surrogateescape", newline="")
        with translate_read_errors(self.name):
            head = list(islice(iter(lambda: text.readline(MAX_LINE_BYTES), ""), _MAX_TITLE_LINES))
        self._header_start, self._header_end, self._separator, self.header = self._find_header(head)
        self._lines = chain(head[self._header_end :], text)
        self._header_text = "".join(head[: self._header_end])
        self._quoted_title = any(line.count('"') % 2 for line in head[: self._header_start])
        self.decimal_point = self._separator != ";"

    def _find_header(self, head: list[str]) -> tuple[int, int, str, list[str]]:
        """Return the header's start and end index in `head`, separator and headings."""
        head = [line[: 1 << 16] for line in head]
        best_error: StreamrankError = EventError(f"there are no events in {self.name}")
        max_width, single_column = 0, None
        for number in range(len(head)):
            for separator in _SEPARATORS:
                header, line_count = _parse_header(head[number:], separator)
                candidate = number, number + line_count, separator, header
                if not (width := sum(bool(name.strip()) for name in header)):
                    continue
                try:
                    layout = find_layout(header, self._options, ReadRequirements())
                    if len(layout.columns) > 1:
                        return candidate
                    single_column = single_column or candidate  # "Ranking" may be just a title
                except NoLayoutError as error:
                    # R and pandas leave the index column unnamed.
                    width += width == len(header) - 1 > 1 and not header[0].strip()
                    if width > max_width:
                        body = _create_reader(head[number + line_count :], separator, strict=False)
                        cause = MATRIX_ERROR if is_matrix(header, body) else error
                        best_error = NoLayoutError(f"{self.name}, line {number + 1}: {cause}")
                        max_width = width
        if single_column:
            return single_column
        raise best_error

    def read_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        cells: dict[int, list[str | None]] = {column: [] for column in (*columns, ROW_ERROR)}
        numbers: list[Ints] = []
        for rows, lines in self._parse_rows():
            cells[ROW_ERROR] += self._pad_rows(rows, max(columns))
            for column in columns:
                cells[column] += map(itemgetter(column), rows)
            numbers.append(lines)
            if len(cells[ROW_ERROR]) >= CHUNK_ROWS:
                yield RowChunk.from_values(cells, np.concatenate(numbers))
                cells, numbers = {column: [] for column in cells}, []
        if numbers:
            yield RowChunk.from_values(cells, np.concatenate(numbers))

    def _parse_rows(self) -> Iterator[tuple[list[list[str]], Ints]]:
        """Yield up to _SLICE_ROWS rows at a time, with the line number at which each starts."""
        lines, replay = tee(self._lines)
        reader = _create_reader(lines, self._separator)
        line_offset, trimming = self._header_end, False
        while True:
            rows: list[list[str]] = []
            start_line, failure = reader.line_num, None
            try:
                with translate_read_errors(self.name):
                    rows.extend(islice(reader, _SLICE_ROWS))
            except csv.Error as error:
                if not trimming:  # trimming costs Python code per line, so it starts on demand
                    reader = _create_reader(_trim_quotes(replay, self._separator), self._separator)
                    line_offset, trimming = line_offset + start_line, True
                    del lines  # an unread tee buffers every later line
                    continue
                failure = error
            if not trimming:
                deque(islice(replay, reader.line_num - start_line), maxlen=0)
            starts = np.arange(len(rows) + 1) + start_line + line_offset + 1
            if rows and reader.line_num - start_line > len(rows):
                starts[1:] += np.cumsum([len(_LINE_END.findall(",".join(row))) for row in rows])
            if failure:
                # The boundaries of later rows are unknown, so --skip-invalid does not apply.
                raise EventError(
                    f"{self.name}, line {starts[-1]}: a quoted cell is not closed, or has text "
                    f"after its closing quote ({failure}). Write a quote inside a cell twice",
                    int(starts[-1]) - 1,
                )
            if not rows:
                return
            yield rows, starts[:-1]

    def _pad_rows(self, rows: list[list[str]], max_column: int) -> list[str | None]:
        """Pad short rows in place, and return each row's cell count error or None."""
        width, errors = len(self.header), list[str | None]([None]) * len(rows)
        if set(map(len, rows)) != {width}:
            used = max(column for column, name in enumerate(self.header) if name.strip()) + 1
            for i, row in enumerate(rows):
                if len(row) <= max_column or (len(row) > width and "".join(row[used:]).strip()):
                    hint = f"; quote cells that contain {self._separator!r}" * (len(row) > width)
                    errors[i] = f"the header has {width} cells, but this row has {len(row)}{hint}"
                    row += [""] * (width - len(row))
        return errors

    def read_grouped_rows(self, columns: Sequence[int], part: Part) -> Iterator[RowChunk]:
        opened = self._opened
        is_large = opened.size is not None and opened.size >= GROUP_FROM_BYTES
        if not is_large or opened.encoding not in ("utf-8", "utf-8-sig"):
            return self.read_rows(columns)
        has_numbers = not set(columns).isdisjoint(self.number_columns)
        if has_numbers and opened.is_plain and not self._quoted_title:
            return self._scan_number_rows(columns, part)
        return self._group_text_rows(columns)

    def _group_text_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        """Group the rows up to the first irregular one, and read the others one by one."""
        from streamrank.files.csv_grouping import CsvFormat, CsvGrouper

        header_bytes = len(self._header_text.encode(errors="surrogateescape"))
        csv_format = CsvFormat(self._separator, len(self.header), header_bytes)
        grouper = CsvGrouper(self._opened, csv_format, columns, self._progress)
        self._stack.enter_context(grouper)

        def iterate_chunks() -> Iterator[RowChunk]:
            yield from grouper.iterate_chunks()
            if grouper.is_complete:
                return
            self._progress.get_fraction = self._opened.get_fraction_read
            skip_count = grouper.record_count
            for rows in self.read_rows(columns):
                if skip_count < len(rows):
                    yield rows.select_rows(slice(skip_count, None)) if skip_count else rows
                skip_count = max(skip_count - len(rows), 0)

        return iterate_chunks()

    def _scan_number_rows(self, columns: Sequence[int], part: Part) -> Iterator[RowChunk]:
        """Read the rows with DuckDB, which parses `number_columns` to arrays."""
        opened = self._opened
        from streamrank.files.database import DuckDbScanError, DuckDbScanner

        scanner = self._stack.enter_context(DuckDbScanner(opened.path, self._progress))
        # The scan includes the header, to verify that the correct lines were skipped.
        scan = scanner.build_csv_scan(self._separator, self._header_start, len(self.header))
        grouped = scanner.start_grouping(
            scan, columns, part[1] > 1, self.header, self.number_columns
        )

        def iterate_chunks() -> Iterator[RowChunk]:
            with suppress(DuckDbScanError):  # raised before the first chunk, if at all
                yield from grouped
                return
            self._progress.get_fraction = opened.get_fraction_read
            yield from self.read_rows(columns)

        return iterate_chunks()

    def reread_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        if self._opened.size is None:
            return
        with open_file(self._opened.path, self._opened.encoding) as opened:
            renamed, progress = replace(opened, name=self.name), ReadProgress()
            yield from CsvTable(renamed, self._options, self._stack, progress).read_rows(columns)


def _create_reader(lines: Iterable[str], separator: str, strict: bool = True) -> "Reader":
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _parse_header(lines: list[str], separator: str) -> tuple[list[str], int]:
    """Return the first row of `lines` and its line count, which is 1 if quotes are malformed."""
    reader = _create_reader(_trim_quotes(lines, separator), separator)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return next(_create_reader(lines[:1], separator, strict=False)), 1


def _trim_quotes(lines: Iterable[str], separator: str) -> Iterator[str]:
    """Remove spaces after a closing quote, which DuckDB accepts and the csv module rejects."""
    quoted_cell = re.compile(
        rf"""(?<![^{separator}]) *+"((?:[^"]++|" *")*+)(?:(")(?: +(?![^{separator}\r\n]))?)?"""
    )
    prefix = ""  # an opening quote, while a cell continues from the previous line

    def rewrite_cell(match: re.Match[str]) -> str:
        nonlocal prefix
        prefix = "" if match[2] else '"'
        return '"' + _REOPENED_QUOTE.sub(r"\1\2", match[1]) + (match[2] or "")

    for line in lines:
        start = len(prefix)
        yield quoted_cell.sub(rewrite_cell, prefix + line)[start:]
