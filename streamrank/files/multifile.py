"""Several files as one input: globs, directories, and tables split into part files."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from streamrank.common.columns import DictionaryColumn
from streamrank.common.errors import StreamrankError
from streamrank.files.lines import PathName, get_display_name
from streamrank.formats.tables.batch import Part
from streamrank.formats.tables.rows import ROW_ERROR, RowChunk, SourceTable

FILE_STRIDE = 1 << 40  # row number = file index * FILE_STRIDE + row number within the file


def expand_paths(patterns: Iterable[PathName]) -> list[str]:
    """Expand paths, globs and directories to files. An existing path is not treated as a glob."""
    paths: dict[str, str] = {}
    for pattern in [os.fspath(pattern) for pattern in patterns]:
        literal = pattern == "-" or os.path.lexists(pattern)
        matches = [pattern] if literal else sorted(glob.glob(pattern, recursive=True))
        files = [path for match in matches for path in _list_files(match, literal)]
        if not files:
            cause = "contains no data files" if matches else "does not exist"
            raise StreamrankError(f"cannot read {pattern}: it {cause}")
        for path in files:  # a file that is listed twice is read once
            paths.setdefault(os.path.realpath(path), path)
    for path in paths.values():
        if len(paths) > 1 and (path == "-" or not os.path.isfile(path)):
            raise StreamrankError(f"{get_display_name(path)} is not a regular file: give it alone")
    return list(paths.values())


def _list_files(path: str, literal: bool) -> list[str]:
    # Spark and Hive write their metadata under such names: _SUCCESS, .part-0.crc.
    if not literal and os.path.basename(path).startswith((".", "_")):
        return []
    if path == "-" or not os.path.isdir(path):
        return [path]
    children = (os.path.join(path, name) for name in sorted(os.listdir(path)))
    return [file for child in children for file in _list_files(child, literal=False)]


def parse_partitions(paths: Sequence[str]) -> list[dict[str, str]]:
    """Return, for each path, the KEY=VALUE directories below the common parent directory."""
    directories = [Path(os.path.abspath(path)).parent for path in paths]
    root = os.path.commonpath(directories)
    return [
        {key: unquote(value) for key, sign, value in (n.partition("=") for n in names) if sign}
        for names in (directory.relative_to(root).parts for directory in directories)
    ]


class MultiFileTable(SourceTable):
    """Files with the same headings, in any column order. Only one is open at a time."""

    def __init__(
        self,
        files: Sequence[tuple[SourceTable, dict[str, str]]],
        open_table: Callable[[int], AbstractContextManager[object]],
    ) -> None:
        """Combine `files`: (closed table, partition) pairs. `open_table(index)` reopens one."""
        self._files, self._open_table = files, open_table
        first, partition = files[0]
        self.name = first.name + (f" and {len(files) - 1} more" if len(files) > 1 else "")
        self.header = [*first.header, *(key for key in partition if key not in first.header)]
        self.unit, self.is_text = first.unit, first.is_text
        self.resolves_paths = first.resolves_paths
        self.decimal_point, self.implied_columns = first.decimal_point, first.implied_columns

    def format_location(self, number: int) -> str:
        index, number = divmod(number, FILE_STRIDE)
        return self._files[index][0].format_location(number)

    def read_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        return self._read_files(columns, None)

    def read_grouped_rows(self, columns: Sequence[int], part: Part) -> Iterator[RowChunk]:
        return self._read_files(columns, part)

    def _read_files(self, columns: Sequence[int], part: Part | None) -> Iterator[RowChunk]:
        for index, (_, partition) in enumerate(self._files):
            with self._open_table(index) as table:
                assert isinstance(table, SourceTable)
                indices = {name: c for c, name in reversed(list(enumerate(table.header)))}
                file_columns = {c: indices[n] for c in columns if (n := self.header[c]) in indices}
                selected = sorted({*file_columns.values()}) or [0]
                table.request_numbers({file_columns.get(c, -1) for c in self.number_columns})
                read = partial(table.read_grouped_rows, part=part) if part else table.read_rows
                for rows in read(selected):
                    zeros = np.zeros(len(rows), np.int64)
                    cells = {c: rows.cells[file_column] for c, file_column in file_columns.items()}
                    for column in set(columns) - cells.keys():
                        cells[column] = DictionaryColumn([partition[self.header[column]]], zeros)
                    if rows.repeats is None:
                        no_errors = DictionaryColumn([None], zeros)
                        cells[ROW_ERROR] = rows.cells.get(ROW_ERROR, no_errors)
                        rows = replace(rows, numbers=rows.numbers + index * FILE_STRIDE)
                    yield replace(rows, cells=cells)
