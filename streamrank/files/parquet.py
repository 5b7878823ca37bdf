"""Reads Parquet files with DuckDB."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import duckdb
import numpy as np

from streamrank.common.errors import StreamrankError
from streamrank.files.database import DuckDbScanError, DuckDbScanner
from streamrank.files.lines import InputFile, translate_read_errors
from streamrank.formats.tables.batch import Part, ReadProgress
from streamrank.formats.tables.rows import CHUNK_ROWS, RowChunk, SourceTable

_NUMERIC = re.compile("[A-Z]*INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN")


def _build_cast(sql_type: str) -> str:
    """Return the cast of a time, or of the times with a zone in a nested type, to text."""
    if sql_type[-1] in "])":
        text_type = sql_type.replace("TIMESTAMP WITH TIME ZONE", "VARCHAR")
        return "" if text_type == sql_type else f"::{text_type}"
    return "::VARCHAR" if sql_type.startswith(("TIME", "DATE")) else ""


class ParquetTable(SourceTable):
    def __init__(self, opened: InputFile, stack: ExitStack, progress: ReadProgress) -> None:
        self.name, self._progress, path = opened.name, progress, opened.path
        # The metadata is in the footer, so a stream is copied to disk first.
        if not opened.is_plain:
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="streamrank-"))  # noqa: SIM115
            with translate_read_errors(self.name):
                shutil.copyfileobj(opened.stream, copy)
                copy.flush()
            path = copy.name
        self._scanner = stack.enter_context(DuckDbScanner(path, progress))
        execute, file = self._scanner.connection.execute, self._scanner.build_parquet_scan()
        with self._translate_errors():
            schema = execute(f"DESCRIBE FROM {file}").fetchall()
            ((self._row_count,),) = execute(f"SELECT count(*) FROM {file}").fetchall()
        self.header = [name for name, *_ in schema]
        # Converting timestamps with a time zone to Python objects would need pytz.
        cells = ", ".join(
            f"#{c + 1}{_build_cast(sql_type)} AS c{c}" for c, (_, sql_type, *_) in enumerate(schema)
        )
        self._scan = f"(SELECT {cells} FROM {file})"
        self._numeric_columns = {c for c, f in enumerate(schema) if _NUMERIC.fullmatch(f[1])}
        self._nested_columns = {c for c, field in enumerate(schema) if field[1][-1] in "])"}

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, DuckDbScanError) as error:
            cause = str(error).partition("\n")[0]
            raise StreamrankError(f"cannot read {self.name} as Parquet: {cause}") from None

    def read_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        names, start = ", ".join(f"c{column}" for column in columns), 0
        with self._translate_errors(), self._scanner.connection.cursor() as cursor:
            cursor.execute(f"SELECT {names} FROM {self._scan}")
            while rows := cursor.fetchmany(CHUNK_ROWS):
                cells = dict(zip(columns, zip(*rows, strict=True), strict=True))
                yield RowChunk.from_values(cells, np.arange(len(rows)) + start + 1)
                start += len(rows)
                self._progress.set_fraction(start / self._row_count)

    def read_grouped_rows(self, columns: Sequence[int], part: Part) -> Iterator[RowChunk]:
        if self._row_count <= CHUNK_ROWS or self._nested_columns.intersection(columns):
            return self.read_rows(columns)
        numbers = self._numeric_columns.intersection(self.number_columns)
        grouped = self._scanner.start_grouping(self._scan, columns, part[1] > 1, None, numbers)

        def iterate_chunks() -> Iterator[RowChunk]:
            with self._translate_errors():
                yield from grouped

        return iterate_chunks()
