"""Excel and OpenDocument workbooks. A sheet is converted to CSV, so the same rules apply to it."""

import csv
import io
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import python_calamine as calamine

from streamrank.common.errors import EventError, OptionError, StreamrankError
from streamrank.config.read_options import FileOptions
from streamrank.files.delimited import CsvTable
from streamrank.files.lines import InputFile, open_file, translate_read_errors
from streamrank.formats.tables.batch import ReadProgress
from streamrank.formats.tables.layout_detection import NoLayoutError


def open_sheet(
    opened: InputFile, options: FileOptions, stack: ExitStack, progress: ReadProgress
) -> CsvTable:
    """Open the sheet `options.sheet`, or else the only visible sheet with a known layout."""
    tables, errors = {}, list[StreamrankError]()
    try:
        with translate_read_errors(opened.name):
            workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(opened.stream.read()))
        for name in _list_sheets(workbook, opened.name, options.sheet):
            rows = _load_rows(workbook, name)
            converted = _convert_to_csv(rows, f"{opened.name}, sheet {name!r}", stack)
            try:
                tables[name] = CsvTable(converted, options, stack, progress)
            except (NoLayoutError, EventError) as error:
                errors.append(error)
    except calamine.CalamineError as error:
        raise StreamrankError(
            f"cannot read {opened.name} as a workbook: {error}. If it is a zip archive, unpack it"
        ) from None
    if len(tables) > 1:
        raise OptionError(
            f"{opened.name} has results on the sheets {', '.join(map(repr, tables))}: "
            "select one with --sheet NAME"
        )
    if not tables:
        raise OptionError("\n".join(map(str, errors)) or f"{opened.name} has no visible sheet")
    (table,) = tables.values()
    table.unit = "row"
    return table


def _list_sheets(workbook: calamine.CalamineWorkbook, name: str, selected: str | None) -> list[str]:
    if selected is None:
        visible = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
        return [s.name for s in workbook.sheets_metadata if (s.typ, s.visible) == visible]
    if selected not in workbook.sheet_names:
        names = ", ".join(map(repr, workbook.sheet_names))
        raise OptionError(f"{name} has no sheet {selected!r}: its sheets are {names}")
    return [selected]


def _convert_to_csv(rows: list[list[Any]], name: str, stack: ExitStack) -> InputFile:
    """Write and open a temporary CSV file whose line numbers are the sheet's row numbers."""
    path = stack.enter_context(tempfile.TemporaryDirectory(prefix="streamrank-")) + "/sheet.csv"
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(_format_cell, row) for row in rows)
    return replace(stack.enter_context(open_file(path)), name=name)


def _load_rows(workbook: calamine.CalamineWorkbook, name: str) -> list[list[Any]]:
    """Return the sheet's cells from A1. A merged cell is repeated in every row that it spans."""
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except calamine.MergedCellsNotSupported:  # raised for OpenDocument files
        sheet, merged_ranges = workbook.get_sheet_by_name(name, load_merged_cells=False), []
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, _) in merged_ranges:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return rows


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):  # a workbook stores the id 7 as 7.0
        return repr(cell).removesuffix(".0")
    return cell.value if isinstance(cell, calamine.CellError) else " ".join(str(cell).splitlines())
