"""Reads the columns that any layout may have: weight, time, board, id, tie and status."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.common.columns import DictionaryColumn
from streamrank.config.read_options import FileOptions
from streamrank.formats.tables.batch import NO_WEIGHT
from streamrank.formats.tables.cells import CellReader, ColumnMap
from streamrank.formats.tables.dates import INVALID_DATE, convert_to_epoch
from streamrank.formats.tables.headings import HEADINGS
from streamrank.formats.tables.layouts import normalize_name
from streamrank.formats.tables.normalization import match_cells
from streamrank.formats.tables.value_parsing import (
    ABSENT,
    AmbiguousValueError,
    fold_case,
    parse_flag,
)

UNPLAYED = re.compile(
    "scheduled|timed|upcoming|notstarted|ns|tbd|tba|pending|unplayed|notplayed|postponed|pst|ppd|pp|"
    "cancell?ed|canc|abandoned|suspended|void|noresult|live|inplay|inprogress|unfinished|"
    "forfeit(ed)?|walkover|wo|awarded|bye"
)
_WEIGHT = "the row's multiplicity"
_MIN_BODY_WEIGHT, _MAX_BODY_WEIGHT = 40, 400  # in kilograms or pounds
_TIME_TOLERANCE_SECONDS = 2 * 86400  # allows for a local date compared with a UTC time


def read_common_fields(
    cells: CellReader, first_rows: Ints | None = None
) -> tuple[ColumnMap, Flags]:
    """Return the optional event fields by row, and a mask of the rows with weight 0.

    In long form, `first_rows` is the index of the first row of each row's event.
    """
    _check_count_column(cells, slice(None) if first_rows is None else first_rows)
    columns: ColumnMap = {r: cells.read_ids(r, False) for r in ("board", "id") if r in cells}
    zero_weight, has_unknown = np.zeros(len(cells), np.bool_), bool(cells.layout.unknown)
    if "board" in cells and (has_unknown or cells.layout.kind == "sides"):
        # In a team match, the games between two sides are played on numbered boards.
        boards = cells["board"]
        mask = boards.map_to_array(lambda v: v is not None and (has_unknown or str(v).isdigit()))
        cells.require_explicit(mask, "board", "the name of a separate ranking")
    if "weight" in cells:
        weights = cells.read_numbers("weight")
        empty = match_cells(cells["weight"], None)
        if has_unknown:
            cells.require_explicit(~empty & (weights != 1), "weight", _WEIGHT)
        # Weights of undated pairs and events are totals. Long form checks them separately.
        dates = set(cells.layout.names).intersection(HEADINGS["ts"])
        if cells.layout.kind == "sides" or (dates and cells.layout.kind == "pairs"):
            check_body_weights(cells, weights)
        cells.add_note(empty, NO_WEIGHT)
        unknown = np.isnan(weights) & ~empty
        cells.reject_rows(unknown | (weights < 0), "weight", "which is not a number above 0")
        columns["weight"], zero_weight = np.nan_to_num(weights, nan=1.0), weights == 0
    if "ts" in cells:
        times = _read_times(cells)
        for alternate, other in cells.read_alternates(_read_times, ["ts"]):
            first, second = (t.map_to_array(convert_to_epoch, np.float64) for t in (times, other))
            cells.check_agreement(abs(first - second) > _TIME_TOLERANCE_SECONDS, ["ts"], alternate)
        invalid = match_cells(times, INVALID_DATE)
        cells.reject_rows(invalid, "ts", "which is not a date, such as 2024-01-31")
        columns["ts"] = times
    if "retract" in cells:
        columns["retract"] = mark_flags(cells.read_flags("retract"))
    return columns, zero_weight


def _read_times(cells: CellReader) -> DictionaryColumn:
    times = cells.parse_column("ts", cells.state.dates.parse_values)
    return DictionaryColumn(times, cells["ts"].codes)


def check_body_weights(cells: CellReader, weights: Floats) -> None:
    """Raise OptionError if the heading is `weight` and all `weights` could be body weights."""
    outside = (weights < _MIN_BODY_WEIGHT) | (weights > _MAX_BODY_WEIGHT)
    if cells.layout.get_name("weight") == "weight" and not outside.any():
        cells.require_explicit(np.isfinite(weights), "weight", _WEIGHT)


def _check_count_column(cells: CellReader, first_rows: Ints | slice) -> None:
    """Raise OptionError if an unused column such as `n` has one integer for every event."""

    def check_values(values: Sequence[Any]) -> None:
        present = [value for value in values if fold_case(value) not in {*ABSENT, "1"}]
        state.may_have_count &= all(str(v).removesuffix(".0").isdigit() for v in present)
        if state.may_have_count and present:
            raise AmbiguousValueError(present[0], column.format_ambiguity("weight", _WEIGHT))

    state = cells.state
    for roles in cells.layout.alternates:
        if "weight" in roles and state.may_have_count:
            codes = (column := CellReader(cells.rows, state.fork_state(roles)))["weight"].codes
            state.may_have_count = np.array_equal(codes, codes[first_rows])
            column.parse_column("weight", check_values)


def read_ties(cells: CellReader) -> Flags:
    """Parse the tie column. A column named `draw` may instead contain odds or round numbers."""
    if "tie" not in cells or "tie" in cells.layout.explicit or cells.state.has_independent_rows:
        return cells.read_flags("tie")
    flags: Ints = cells["tie"].map_to_array(parse_flag, np.int8)
    if "first_score" in cells:  # the caller checks each tie against the scores
        return flags > 0
    suspect = cells["tie"].map_to_array(lambda v: str(v)[:1].isdigit()) | bool(cells.layout.unknown)
    cells.require_explicit(suspect & (flags < 0), "tie", "a tie flag")

    def check_values(values: Sequence[Any]) -> None:
        cells.state.tie_is_flag |= any(str(value) != "1" for value in values)
        if cells.layout.unknown and not cells.state.tie_is_flag:
            raise AmbiguousValueError(values[0], cells.format_ambiguity("tie", "a tie flag"))

    cells.parse_column("tie", check_values)
    return cells.read_flags("tie")


def read_unplayed_mask(cells: CellReader) -> Flags:
    """Return a mask of the rows that a status or comment column marks as unplayed."""
    layout, unplayed = cells.layout, np.zeros(len(cells), np.bool_)
    for column in layout.status_columns:
        predicate = partial(is_unplayed, layout.names[column], cells.state.options)
        unplayed |= cells.rows.cells[column].map_to_array(predicate)
    return unplayed


def is_unplayed(heading: str, options: FileOptions, value: Any) -> bool:
    """Return whether `value`, under the normalised `heading`, marks a row as unplayed."""
    text = fold_case(value)
    if text in ABSENT:
        return False
    # `forfeit` marks a row with true, and `played` with false. A numeric `status` is a code.
    is_flag = bool(options.columns.get("status")) or heading in HEADINGS["status"]
    marker = bool(UNPLAYED.fullmatch(heading))
    if is_flag and "status" not in heading and parse_flag(text) == marker:
        return True
    skipped = (fold_case(key) for key, meaning in options.outcomes.items() if meaning == "skip")
    word = normalize_name(text).removeprefix("status").removeprefix("match")
    return text in skipped or bool(UNPLAYED.fullmatch(word))


def mark_flags(flags: Flags) -> DictionaryColumn:
    """Return a column that is True where `flags` is set, and otherwise None."""
    return DictionaryColumn([None, True], flags.astype(np.int8))


def select_events(columns: ColumnMap, indices: Ints) -> ColumnMap:
    """Return the cells at `indices` of each of the flat `columns`."""
    return {
        name: c.take_cells(indices) if isinstance(c, DictionaryColumn) else np.asarray(c)[indices]
        for name, c in columns.items()
    }
