"""Reads Parquet and groups equal rows with DuckDB, in bounded memory.

No SQL statement contains user text. The file is named by its descriptor, so its path is never
interpreted as a glob or a URL, and columns are named by index.
"""

import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import Any, Self

import duckdb
import numpy as np

from streamrank.common.columns import DictionaryColumn
from streamrank.common.errors import StreamrankError
from streamrank.files.lines import PathName, get_display_name, translate_read_errors
from streamrank.formats.tables.batch import ReadProgress
from streamrank.formats.tables.rows import NumberColumn, RowChunk

MEMORY_LIMIT = "2GB"  # above this, DuckDB spills to the temporary directory
_FETCH_ROWS = 1 << 21
_SETTINGS = "SET enable_progress_bar = true; SET enable_progress_bar_print = false"


class DuckDbScanError(StreamrankError):
    """DuckDB failed on the file, or would parse it differently from the csv module."""


class DuckDbScanner:
    """A DuckDB connection for one file. On exit it interrupts queries and removes spill files."""

    def __init__(self, path: PathName, progress: ReadProgress) -> None:
        self._path, self._name, self._progress = path, get_display_name(path), progress
        self._pool = ThreadPoolExecutor(1, "group")
        self._future: Future[RowChunk] | None = None
        self._number_columns: list[int] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            with translate_read_errors(self._name):
                descriptor = os.open(self._path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            self._file = f"'/dev/fd/{descriptor}'"
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="streamrank-"))
            config: dict[str, Any] = {
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "temp_directory": directory,
                "memory_limit": MEMORY_LIMIT,
            }
            self.connection = stack.enter_context(duckdb.connect(config=config))
            self.connection.execute(_SETTINGS)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.set_fraction(None)
        while self._future and not self._future.done():
            self.connection.interrupt()
            wait([self._future], 0.05)
        self._pool.shutdown()
        self._stack.close()

    def build_csv_scan(self, separator: str, skip: int, width: int) -> str:
        """Return SQL that reads text columns c0, c1, …. Auto-detection would drop bad rows."""
        columns = ", ".join(f"c{column}: 'VARCHAR'" for column in range(width))
        return (
            f"read_csv({self._file}, auto_detect = false, header = false, skip = {skip:d}, "
            f"""delim = chr({ord(separator)}), quote = '"', escape = '"', strict_mode = true, """
            f"compression = 'none', columns = {{{columns}}})"
        )

    def build_parquet_scan(self) -> str:
        return f"read_parquet({self._file})"

    def start_grouping(
        self,
        scan: str,
        columns: Sequence[int],
        ordered: bool,
        header: Sequence[str] | None = None,
        number_columns: Collection[int] = (),
    ) -> Iterator[RowChunk]:
        """Start counting equal rows of `scan` in a background thread, and return their chunks.

        `ordered` makes the chunks deterministic. The scan of a text file must include `header`.
        `number_columns` are fetched as arrays. Few rows are then equal, so none are merged.
        """
        self._number_columns = [column for column in columns if column in number_columns]
        self._progress.get_fraction = self._get_progress
        self._future = self._pool.submit(self._group_rows, scan, columns, ordered, header)
        return self._iterate_chunks(columns)

    def _get_progress(self) -> float | None:
        with suppress(duckdb.Error):
            if (percent := self.connection.query_progress()) >= 0:
                return percent / 100
        return None

    def _group_rows(
        self, scan: str, columns: Sequence[int], ordered: bool, header: Sequence[str] | None
    ) -> RowChunk:
        execute, names = self.connection.execute, ", ".join(f"c{column}" for column in columns)
        try:
            if self._number_columns:
                self._copy_rows(scan, columns, header)
            else:
                execute(
                    f"CREATE TEMP TABLE counted AS SELECT {names}, count(*) AS repeats FROM {scan} "
                    f"GROUP BY ALL {'ORDER BY ALL' if ordered else ''}"
                )
            ((self._distinct_count,),) = execute("SELECT count(*) FROM counted").fetchall()
            if header is not None and not self._is_regular(self._drop_numbers(columns), header):
                raise DuckDbScanError("DuckDB parses the quotes or the header differently")
            return self._fetch_chunk(columns, 0)
        except duckdb.Error as error:
            raise DuckDbScanError(str(error).partition("\n")[0]) from None

    def _drop_numbers(self, columns: Sequence[int]) -> list[int]:
        return [column for column in columns if column not in self._number_columns]

    def _copy_rows(self, scan: str, columns: Sequence[int], header: Sequence[str] | None) -> None:
        """Store the rows of `scan` with their numbers cast. Only a heading may fail its cast."""
        cells = [f"c{column}" for column in self._drop_numbers(columns)]
        for number, c in enumerate(self._number_columns, 1):
            text = f"nullif(trim(c{c}), ${number})" if header else f"c{c}"
            cells.append(f"coalesce(TRY_CAST(c{c} AS DOUBLE), {text}::DOUBLE, 'nan') AS c{c}")
        headings = [header[column].strip() for column in self._number_columns] if header else []
        query = f"CREATE TEMP TABLE counted AS SELECT {', '.join(cells)} FROM {scan}"
        self.connection.execute(query, headings)

    def _is_regular(self, columns: Sequence[int], header: Sequence[str]) -> bool:
        """Check that the scan has `header` and no quote after spaces, which DuckDB may misparse."""
        # A range predicate lets the table's statistics exclude most row groups.
        execute, first = self.connection.execute, f"c{columns[0]}"
        for c in columns:
            spaced_quote = f"""c{c} >= ' ' AND c{c} < '!' AND contains(c{c}, '"')"""
            if execute(f"FROM counted WHERE {spaced_quote} LIMIT 1").fetchall():
                return False
        heading = header[columns[0]].encode(errors="replace").decode()
        query = f"FROM counted WHERE {first} = $1 OR {first} = ' ' || $1 LIMIT 1"
        return bool(execute(query, [heading]).fetchall())

    def _iterate_chunks(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        """Yield the chunks, prefetching the next while the caller processes the current one."""
        start = 0
        while self._future:
            try:
                rows = self._future.result()
            except duckdb.Error as error:
                raise StreamrankError(f"cannot read {self._name}: {error}") from None
            self._progress.set_fraction(start / max(self._distinct_count, 1))
            start += _FETCH_ROWS
            self._future = None
            if start < self._distinct_count:
                self._future = self._pool.submit(self._fetch_chunk, columns, start)
            yield rows

    def _fetch_chunk(self, columns: Sequence[int], start: int) -> RowChunk:
        """Fetch dictionary-encoded rows from index `start`, sorted for deterministic results."""
        run_sql = self.connection.execute
        rows = f"FROM counted WHERE rowid >= {start} AND rowid < {start + _FETCH_ROWS}"
        chunk = f"({rows})"
        values, numbers, columns = {}, self._number_columns, self._drop_numbers(columns)
        for c in columns:
            distinct = f"SELECT DISTINCT c{c} FROM {chunk} ORDER BY 1"
            run_sql(f"CREATE OR REPLACE TEMP TABLE v{c} AS {distinct}")
            values[c] = [value for (value,) in run_sql(f"FROM v{c}").fetchall()]
        codes = ", ".join(f"v{c}.rowid::INTEGER AS k{c}" for c in columns)
        joins = " ".join(f"JOIN v{c} ON t.c{c} IS NOT DISTINCT FROM v{c}.c{c}" for c in columns)
        keys = ", ".join(f"k{c}" for c in columns)
        query = f"SELECT {codes}, repeats FROM {chunk} t {joins} ORDER BY {keys}"
        if numbers:
            query = (
                f"SELECT {codes}, row_index FROM (SELECT rowid AS row_index, * {rows}) t {joins}"
            )
        result: dict[str, Any] = run_sql(query).fetchnumpy()
        cells: dict[int, DictionaryColumn] = {}
        if numbers:  # a join may reorder the rows
            order = np.empty(len(result["row_index"]), np.intp)
            order[result["row_index"] - start] = np.arange(len(order))
            result = {name: array[order] for name, array in result.items()}
            result["repeats"] = np.ones(len(order), np.int64)
            arrays = run_sql(f"SELECT {', '.join(f'c{c}' for c in numbers)} {rows}").fetchnumpy()
            cells = {c: NumberColumn.from_array(arrays[f"c{c}"]) for c in numbers}
        if start + _FETCH_ROWS >= self._distinct_count:
            run_sql("DROP TABLE counted")  # free its memory for the comparison counts
        cells |= {c: DictionaryColumn(values[c], result[f"k{c}"].astype(np.intp)) for c in columns}
        repeats = np.asarray(result["repeats"])
        return RowChunk(cells, np.full(len(repeats), -1), repeats, self._distinct_count)
