"""Layouts with one row per event: a winner and a loser, two sides and an outcome, or lists."""

from collections.abc import Sequence
from contextlib import suppress
from operator import eq
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.common.columns import DictionaryColumn, ListColumn
from streamrank.formats.tables import optional_columns as optional
from streamrank.formats.tables.batch import BYE, NO_RESULT, NOT_PLAYED, SELF_MATCH
from streamrank.formats.tables.cells import CellReader, ColumnMap, EventColumns
from streamrank.formats.tables.feature_columns import (
    build_features_field,
    parse_container,
    read_event_features,
    read_side_features,
)
from streamrank.formats.tables.headings import HEADINGS
from streamrank.formats.tables.normalization import match_cells
from streamrank.formats.tables.outcomes import FIRST, SECOND, SKIP, TIE, UNKNOWN, read_outcomes
from streamrank.formats.tables.teams import WideTeams


def read_games(cells: CellReader) -> EventColumns:
    """Convert rows that compare two items. Rows without a result are skipped and counted."""
    layout, roles, requirements = cells.layout, cells.layout.item_roles, cells.state.requirements
    first, second = map(cells.read_ids, roles)
    named = ~(match_cells(first, None) | match_cells(second, None))
    teams = WideTeams(cells) if layout.has_member_columns else None
    self_match = named & (teams.find_self_matches() if teams else _compare_cells(first, second))
    bye = cells.state.options.bye
    bye_names = [bye, f"({bye})"] if bye else []
    byes = np.array([_match_words(side, bye_names) for side in (first, second)])
    if roles[0] not in layout.explicit:
        names = HEADINGS["summary"]
        headers = _match_words(first, names) & _match_words(second, names)
        detail = "which suggests the header of a second table. Remove it, or give "
        cells.require_option(headers, roles[0], detail + layout.format_role_flags(*roles))
    unplayed = optional.read_unplayed_mask(cells)
    ignored = unplayed | self_match | byes.any(axis=0)
    counts = _read_counts(cells) if "first_wins" in cells else None
    if counts is None:
        outcomes = read_outcomes(cells, ignored)
    else:
        outcomes = np.where(counts.any(axis=1), UNKNOWN, SKIP)
    outcomes[~named] = UNKNOWN
    for side in (FIRST, SECOND):
        won = byes[side] & (outcomes == side) & ~unplayed & ~self_match
        cells.require_option(
            won, roles[side], "but a bye cannot win. If it is an item, give --bye ''"
        )
    skipped = np.zeros(len(cells), np.bool_)
    reasons = {NOT_PLAYED: unplayed, BYE: byes.any(axis=0), SELF_MATCH: self_match}
    common, zero_weight = optional.read_common_fields(cells)
    features = read_side_features(cells)
    for note, rows in (*reasons.items(), (NO_RESULT, outcomes == SKIP)):
        cells.add_note(rows & ~skipped, note)
        skipped |= rows
    # An unplayed game may lack a date or trailing cells.
    cells.errors = {row: error for row, error in cells.errors.items() if not skipped[row]}
    kept = _select_rows(cells, zero_weight, skipped)
    if counts is not None:  # one event per positive count, and one per invalid row
        counts[list(cells.errors)] = (1, 0, 0)
        indices, outcomes = np.nonzero(counts[kept])
        kept = kept[indices]
        common = optional.select_events(common, kept)
        common["weight"] = counts[kept, outcomes] * np.asarray(common.get("weight", 1.0))
    elif len(kept) < len(cells):
        common, outcomes = optional.select_events(common, kept), outcomes[kept]
    has_slots = requirements.slots and layout.kind == "sides"
    shown = ~cells.read_flags("neutral") & has_slots
    sides = np.column_stack([first.codes, second.codes + len(first.values)])
    scores = _read_scores(cells) if "first_score" in cells else None
    if counts is not None or len(kept) < len(cells):
        sides, shown = sides[kept], shown[kept]
        scores = None if scores is None else scores[kept]
        features = {name: values.take(kept, axis=0) for name, values in features.items()}
    if teams:
        fields = teams.build_fields(kept, outcomes, shown if requirements.slots else None)
    else:
        fields = _build_games([*first.values, *second.values, None], sides, outcomes, shown)
        if features or scores is not None:  # without `items`, the winner is listed first
            order = np.arange(2 * len(kept)) ^ np.repeat((outcomes == SECOND) & ~shown, 2)
            features = {name: _reorder_sides(values, order) for name, values in features.items()}
            scores = None if scores is None else _reorder_sides(scores, order)
    if scores is not None:
        has_scores = np.isfinite(scores[:, 0]) & np.isfinite(scores[:, 1])
        fields["scores"] = ListColumn(scores[has_scores].ravel(), np.where(has_scores, 2, -1))
    return _build_events(cells, fields | common | build_features_field(features, len(kept)), kept)


def _read_scores(cells: CellReader) -> Floats:
    return np.column_stack([cells.parse_numbers(role) for role in ("first_score", "second_score")])


def _reorder_sides(values: Floats, order: Ints) -> Floats:
    return values.ravel().take(order).reshape(-1, 2)


def _compare_cells(first: DictionaryColumn, second: DictionaryColumn) -> Flags:
    """Return a mask of equal cells. Comparing hashes avoids a dictionary of every name."""
    equal = np.zeros(len(first), np.bool_)
    with suppress(TypeError):  # a list is unhashable
        hashes = [column.map_to_array(hash, np.int64) for column in (first, second)]
        rows = np.flatnonzero(hashes[0] == hashes[1])
        equal[rows] = list(map(eq, *(side.take_cells(rows).tolist() for side in (first, second))))
    return equal


def _match_words(column: DictionaryColumn, words: Sequence[str]) -> Flags:
    """Return a mask of the cells that equal one of `words`, or its lower, upper or title case."""
    return match_cells(column, *(v for w in words for v in (w, w.lower(), w.upper(), w.title())))


def _read_counts(cells: CellReader) -> Floats:
    """Return an (n, 3) array of each row's game counts for FIRST, SECOND and TIE."""
    counts = np.zeros((len(cells), 3))
    for outcome, role in enumerate(("first_wins", "second_wins", "ties")):
        if role in cells:
            counts[:, outcome] = np.nan_to_num(cells.read_numbers(role))
            cells.reject_rows(counts[:, outcome] < 0, role, "but a count cannot be negative")
    if cells.layout.unknown:
        cells.require_explicit(counts[:, 0] > 1, "first_wins", "a head-to-head win count")
    return counts


def _build_games(values: list[Any], sides: Ints, outcomes: Ints, shown: Flags) -> ColumnMap:
    """Build the event fields of games. Rows in the mask `shown` keep their order in `items`.

    Those become rankings and not choices, so that the no-choice item is never added to them.
    """
    swapped, tied = outcomes == SECOND, outcomes == TIE
    ordered = np.where(swapped[:, None], sides[:, ::-1], sides) if swapped.any() else sides
    ranked = tied | shown
    columns: ColumnMap = {}
    if not ranked.all():
        for role, codes in zip(("winner", "loser"), ordered.T, strict=True):
            codes = np.where(ranked, len(values) - 1, codes)  # the last value is None
            columns[role] = DictionaryColumn(values, codes).take_cells(slice(None))
    if ranked.any():
        ranked_codes = ordered[np.column_stack([ranked, tied])]
        levels = ListColumn(DictionaryColumn(values, ranked_codes), 1 + tied[ranked])
        columns["ranking"] = ListColumn(levels, np.where(ranked, 1, -1))
    if shown.any():
        items = DictionaryColumn(values, sides[shown].ravel())
        columns["items"] = ListColumn(items, np.where(shown, 2, -1))
    return columns


def read_events(cells: CellReader) -> EventColumns:
    """Convert columns that are event fields. In text, a list is in JSON or Python syntax."""
    common, zero_weight = optional.read_common_fields(cells)
    common |= {"tie": optional.mark_flags(cells.read_flags("tie"))} if "tie" in cells else {}
    kept = _select_rows(cells, zero_weight, np.zeros(len(cells), np.bool_))
    columns = optional.select_events(common, kept) | read_event_features(cells, kept)
    for role in (
        "items",
        "ranking",
        "winner",
        "loser",
        "item",
        "slots",
        "teams",
        "ranks",
        "scores",
    ):
        if role in cells:
            column = cells.read_ids(role, required=False).take_cells(kept)
            column = column if role in ("loser", "item") else column.map_values(parse_container)
            columns[role] = column.tolist()
    if "hidden" in cells:
        codes = np.where(match_cells(cells["hidden"], None), 2, cells.read_flags("hidden"))
        columns["hidden"] = DictionaryColumn([False, True, None], codes[kept])
    return _build_events(cells, columns, kept)


def _select_rows(cells: CellReader, zero_weight: Flags, skipped: Flags) -> Ints:
    """Return the indices of the rows that become events, including invalid rows to report."""
    zero_weight[list(cells.errors)] = False
    cells.add_note(zero_weight & ~skipped, NO_RESULT)
    return np.flatnonzero(~(zero_weight | skipped))


def _build_events(cells: CellReader, columns: ColumnMap, kept: Ints) -> EventColumns:
    events = kept.searchsorted(list(cells.errors)).tolist()
    errors = dict(zip(events, cells.errors.values(), strict=True))
    return EventColumns(columns, cells.rows, kept, errors, cells.note_counts)
