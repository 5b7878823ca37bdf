"""pandas, polars and Arrow data frames, read without importing those libraries."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from streamrank.common.columns import DictionaryColumn
from streamrank.formats.tables.rows import CHUNK_ROWS, NumberColumn, RowChunk, SourceTable

_FRAME_ROWS = 4 * CHUNK_ROWS


def get_frame_library(source: object) -> str | None:
    """Return the name of the library if `source` is a data frame, otherwise None."""
    for cls in type(source).__mro__:
        library = cls.__module__.partition(".")[0]
        is_frame = cls.__name__ in ("DataFrame", "LazyFrame", "Table", "RecordBatch")
        if is_frame and library in ("pandas", "polars", "pyarrow"):
            return library
    return None


class FrameTable(SourceTable):
    name, first_number = "the frame", 0

    def __init__(self, frame: Any) -> None:
        self._library = get_frame_library(frame)
        if self._library == "pandas":
            if levels := [n for n in frame.index.names if n and n not in frame.columns]:
                frame = frame.reset_index(levels)
        elif hasattr(type(frame), "collect"):
            frame = frame.collect()
        self._frame = frame
        names = frame.column_names if self._library == "pyarrow" else frame.columns
        self.header = list(map(str, names))

    def read_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        for start in range(0, len(self._frame), _FRAME_ROWS):
            end = min(start + _FRAME_ROWS, len(self._frame))
            cells = {column: self._read_column(column, slice(start, end)) for column in columns}
            yield RowChunk(cells, np.arange(start, end))

    def _read_column(self, column: int, row_slice: slice) -> DictionaryColumn:
        if self._library == "polars":
            series, encode = self._frame.to_series(column)[row_slice], _encode_polars
        elif self._library == "pyarrow":
            series, encode = self._frame.column(column)[row_slice], _encode_arrow
        else:
            series, encode = self._frame.iloc[row_slice, column], _encode_pandas
        if column in self.number_columns:
            numbers = np.asarray(series)
            if numbers.ndim == 1 and numbers.dtype.kind in "biuf":
                return NumberColumn.from_array(numbers)
        return encode(series)


def _encode_pandas(series: Any) -> DictionaryColumn:
    with suppress(TypeError, NotImplementedError):  # lists cannot be hashed
        codes, values = series.factorize()
        if codes.min(initial=0) < 0:
            return DictionaryColumn([None, *values.tolist()], codes + 1)
        return DictionaryColumn(values.tolist(), codes)
    return DictionaryColumn.from_cells(series.astype(object).where(series.notna(), None).tolist())


def _encode_arrow(series: Any) -> DictionaryColumn:
    if str(series.type).removeprefix("large_").startswith(("string", "int", "uint")):
        encoded = series.combine_chunks().dictionary_encode(null_encoding="encode")
        codes = encoded.indices.to_numpy().astype(np.int64)
        return DictionaryColumn(encoded.dictionary.to_pylist(), codes)
    return DictionaryColumn.from_cells(series.to_pylist())


def _encode_polars(series: Any) -> DictionaryColumn:
    is_encodable = str(series.dtype) == "String" or series.dtype.is_integer()
    if is_encodable and not series.null_count():
        values = series.unique(maintain_order=True)
        codes = series.replace_strict(values, np.arange(len(values))).to_numpy()
        return DictionaryColumn(values.to_list(), codes.astype(np.int64))
    return DictionaryColumn.from_cells(series.to_list())
