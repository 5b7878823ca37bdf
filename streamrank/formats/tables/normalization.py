"""Normalises cell values, so that they do not depend on the input format or the reader."""

import math
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from streamrank.common.array_types import Flags, Ints
from streamrank.common.columns import DictionaryColumn
from streamrank.common.errors import EventError
from streamrank.formats.tables.rows import ROW_ERROR, NumberColumn, RowChunk, SourceTable
from streamrank.formats.tables.value_parsing import fold_case


def normalize_chunks(chunks: Iterable[RowChunk], table: SourceTable) -> Iterator[RowChunk]:
    """Convert empty cells to None and integral floats to int, and drop empty rows."""
    normalize = _normalize_text if table.is_text else normalize_typed
    for rows in chunks:
        cells = dict(rows.cells)
        for column in cells.keys() - {ROW_ERROR}:
            if not isinstance(coded := cells[column], NumberColumn):
                cells[column] = DictionaryColumn(normalize(coded.values), coded.codes)
        for chunk in replace(rows, cells=cells).split_chunks():
            yield _drop_empty_rows(chunk, table)


def _drop_empty_rows(rows: RowChunk, table: SourceTable) -> RowChunk:
    cells, columns = rows.cells, sorted(rows.cells.keys() - {ROW_ERROR})
    is_empty = _match_rows(rows, dict.fromkeys(columns))
    if table.is_text:  # concatenated files repeat their header
        headings = _normalize_text([table.header[column] for column in columns])
        is_empty |= _match_rows(rows, dict(zip(columns, headings, strict=True)))
    elif ROW_ERROR in cells:
        is_empty &= ~cells[ROW_ERROR].map_to_array(bool)
    return rows.select_rows(~is_empty) if is_empty.any() else rows


def _match_rows(rows: RowChunk, expected: dict[int, str | None]) -> Flags:
    matches = np.ones(len(rows), np.bool_)
    for column, cell in expected.items():
        if matches.any():
            coded = rows.cells[column]
            is_numeric = isinstance(coded, NumberColumn)  # its heading is read as NaN
            matches &= np.isnan(coded.values) if is_numeric else match_cells(coded, cell)
    return matches


def match_cells(column: DictionaryColumn, *texts: str | None) -> Flags:
    """Return a mask of the cells of `column` that equal one of `texts`, which may be None."""
    expected = frozenset(texts)
    with suppress(TypeError):  # a list is unhashable
        if expected.isdisjoint(column.values):
            return np.zeros(len(column), np.bool_)
        return column.map_to_array(expected.__contains__)
    return column.map_to_array(lambda value: isinstance(value, str | None) and value in expected)


def match_folded(column: DictionaryColumn, words: Container[str]) -> Flags:
    """Return a mask of the cells of `column` whose case-folded text is in `words`."""
    return column.map_to_array(lambda value: fold_case(value) in words)


def _normalize_text(values: Sequence[str | None]) -> list[str | None]:
    """Strip outer spaces and byte-order marks, replace no-break spaces, and apply NFC."""
    texts = [(value or "").strip() or None for value in values]
    if "".join(filter(None, texts)).isascii():
        return texts
    cleaned = (text and text.replace("\xa0", " ").lstrip("\ufeff") for text in texts)
    return [text and unicodedata.normalize("NFC", text) for text in cleaned]


def normalize_typed(values: Sequence[Any]) -> list[Any]:
    if {int, type(None)}.issuperset(map(type, values)):
        return list(values)
    return [(value or None) if type(value) is str else normalize_value(value) for value in values]


def normalize_value(value: Any) -> Any:
    if isinstance(value, list):
        return [v if type(v) in (str, int) else normalize_value(v) for v in value]
    if isinstance(value, bytes):  # text without a string annotation, or a binary id
        text = value.decode(errors="surrogateescape")
        return (text if text.isprintable() else value.hex()) or None
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):
        return int(value)
    # A data frame converts an integer column to floats if a value is missing.
    if isinstance(value, float | Decimal):
        if math.isnan(value):
            return None
        return int(value) if -(2**53) < value < 2**53 and value == int(value) else value
    return str(value) if isinstance(value, UUID) else value


def locate_first_row(table: SourceTable, rows: RowChunk, indices: Ints) -> tuple[int, int]:
    """Return the index into `indices` of the table's earliest such row, and its number."""
    if rows.repeats is None:
        first = int(rows.numbers[indices].argmin())
        return first, int(rows.numbers[indices[first]])
    # Grouping discards row numbers, so reread the table and match by cell values.
    columns = sorted(rows.cells)
    expected = {key: i for i, key in enumerate(_get_row_keys(rows.select_rows(indices), columns))}
    numeric = [column for column in columns if isinstance(rows.cells[column], NumberColumn)]
    for chunk in normalize_chunks(table.reread_rows(columns), table):
        numbers = {column: chunk.cells[column].map_values(_parse_float) for column in numeric}
        chunk = replace(chunk, cells={**chunk.cells, **numbers})
        for number, key in zip(chunk.numbers.tolist(), _get_row_keys(chunk, columns), strict=True):
            if key in expected:
                return expected[key], number
    raise EventError(f"{table.name} changed while it was being read")


def _parse_float(value: Any) -> float | None:
    with suppress(TypeError, ValueError):
        return None if math.isnan(number := float(value)) else number
    return None


def _get_row_keys(rows: RowChunk, columns: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    return zip(*(rows.cells[column].tolist() for column in columns), strict=True)
