"""Layouts with one row per shown item or finisher."""

import math
import re
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.common.columns import DictionaryColumn, ListColumn
from streamrank.config.input_options import FEATURE_PREFIX
from streamrank.formats.tables import optional_columns as optional
from streamrank.formats.tables.batch import NO_RANK, NO_RESULT, UNAVAILABLE
from streamrank.formats.tables.cells import CellReader, ColumnMap, EventColumns
from streamrank.formats.tables.event_grouping import get_event_numbers
from streamrank.formats.tables.feature_columns import build_features_field, read_row_features
from streamrank.formats.tables.normalization import match_cells, match_folded
from streamrank.formats.tables.teams import build_long_teams, find_team_leaders
from streamrank.formats.tables.value_parsing import fold_case

_UNRANKED = frozenset(
    ["dnf", "dnq", "dsq", "dq", "nc", "ret", "retired", "disqualified", "cut", "mc", "mdf"]
)
_RESULT_RANKS = {"win": 1, "won": 1, "draw": 2, "tie": 2, "loss": 3, "lose": 3, "lost": 3}
# Headings of measured values, as opposed to ranks.
_MEASURE = re.compile("score|points|pts|time|strokes|par$|total")
_ORDINAL = re.compile(r"[=t#]?([0-9]{1,9})(?:st|nd|rd|th|=)?")
_NOT_STARTED = frozenset(["dns", "wd", "withdrawn", "scratched"])


def read_long_form(cells: CellReader) -> EventColumns:
    """Convert each group of rows to a choice from a slate, or to a ranking."""
    rows, layout = cells.rows, cells.layout
    event_numbers = get_event_numbers(rows)
    _, first_rows, events = np.unique(event_numbers, return_index=True, return_inverse=True)
    for column in layout.groups:
        message = f'"{layout.header[column].strip()}" is empty, but should name the event'
        for row in np.flatnonzero(match_cells(rows.cells[column], None)).tolist():
            cells.errors.setdefault(row, message)
    items = cells.read_ids("item")
    common, zero_weight = optional.read_common_fields(cells, first_rows[events])
    if "weight" in cells:
        weights = np.asarray(common["weight"])
        differs = weights != weights[first_rows][events]
        cells.reject_rows(differs, "weight", "which differs from the event's first row")
        if not differs.any():
            optional.check_body_weights(cells, weights)
    ranks, present = _read_ranks(cells)
    present &= ~optional.read_unplayed_mask(cells)
    unavailable = np.zeros(len(cells), np.bool_)
    if "available" in cells:
        unavailable = ~cells.read_flags("available") & ~match_cells(cells["available"], None)
        detail = "but the item was chosen. If it is not availability, give --column available="
        cells.reject_rows(unavailable & (ranks == 1), "available", detail)
        cells.add_note(unavailable, UNAVAILABLE)
        present &= ~unavailable
    ranks[~present] = np.nan
    features = read_row_features(cells, present)
    leaders = find_team_leaders(cells, events, ranks, present)
    if "rank" in cells and not _MEASURE.search(layout.get_name("rank")):
        _check_zero_ranks(cells, events, ranks)
        if leaders is None:
            _check_shared_ranks(cells, events, ranks)
    if leaders is None:
        _check_alternates(cells, events, ranks)
    else:  # other columns, such as `points`, may hold each member's own result
        for name, values in features.items():
            differs = np.abs(values - values[leaders]) > 0
            cells.reject_rows(differs, FEATURE_PREFIX + name, "which differs within the team")
    slots = _read_slots(cells, present) if "slot" in cells else np.zeros(len(cells))
    _check_items(cells, events, DictionaryColumn.concatenate_columns([items]).codes)

    def count_by_event(mask: Flags) -> Ints:
        return np.bincount(events[mask], minlength=len(first_rows))

    ranked = present & ~np.isnan(ranks)
    kept = ~zero_weight[first_rows] & ((count_by_event(ranked) > 0) | ("chosen" in cells))
    if cells.state.requirements.no_choice:
        kept &= count_by_event(present) > 0
    else:  # the only available item is not a choice
        kept &= (count_by_event(unavailable) == 0) | (count_by_event(present) > 1)
    row_indices = first_rows.copy()
    invalid_rows = {events[row]: row for row in sorted(cells.errors, reverse=True)}
    for event, row in invalid_rows.items():
        row_indices[event], kept[event] = row, True
    present, ranked = present & kept[events], ranked & kept[events]
    sizes, ranked_counts = count_by_event(present), count_by_event(ranked)

    columns: ColumnMap = {}
    if "chosen" not in cells:
        cells.add_note(present & ~ranked, NO_RANK)
    if leaders is not None:
        shown = _sort_rows(present, [leaders, slots[leaders], events])
        side_rows = shown[leaders[shown] == shown]
        side_counts = np.bincount(events[side_rows], minlength=len(first_rows))[kept]
        columns = build_long_teams(cells, items, shown, leaders, side_counts, ranks, features)
        if "slot" in cells:
            columns |= _build_slots_column(slots[side_rows], side_counts)
    else:
        # A ranking needs `items` only to list unranked items, or to align slots or features.
        listed = (ranked_counts < sizes) | ("slot" in cells or "chosen" in cells or bool(features))
        if listed.any():
            shown = _sort_rows(present & listed[events], [slots, events])
            listed_sizes = np.where(listed, sizes, -1)[kept]
            columns["items"] = ListColumn(items.take_cells(shown), listed_sizes)
            if "slot" in cells:
                columns |= _build_slots_column(slots[shown], listed_sizes)
            lists = {name: ListColumn(v[shown], listed_sizes) for name, v in features.items()}
            columns |= build_features_field(lists, len(listed_sizes))
        order = _sort_rows(ranked, [ranks, events])
        if "chosen" in cells:
            columns["winner"] = ListColumn(items.take_cells(order), ranked_counts[kept])
        else:
            columns["ranking"] = _build_rankings(items, order, events, ranks, kept)
        if "score" in cells and (has_scores := (sizes == 2) & (ranked_counts == 2)).any():
            side_rows = _sort_rows(
                present & has_scores[events], [np.where(listed[events], slots, ranks), events]
            )
            columns["scores"] = ListColumn(-ranks[side_rows], np.where(has_scores, 2, -1)[kept])
    cells.add_note(~present & ~unavailable, NO_RESULT)
    event_indices = np.cumsum(kept) - 1
    errors = {int(event_indices[event]): cells.errors[row] for event, row in invalid_rows.items()}
    columns |= optional.select_events(common, first_rows[kept])
    return EventColumns(columns, rows, row_indices[kept], errors, cells.note_counts)


def _build_rankings(
    items: DictionaryColumn, order: Ints, events: Ints, ranks: Floats, kept: Flags
) -> ListColumn:
    """Build the field `ranking` of the events `kept`. `order` sorts the rows by event and rank."""
    starts_level = np.ones(len(order), np.bool_)
    starts_level[1:] = (np.diff(events[order]) != 0) | (ranks[order][1:] != ranks[order][:-1])
    level_sizes = np.diff(np.flatnonzero(starts_level), append=len(order))
    levels = np.bincount(events[order][starts_level], minlength=len(kept))
    return ListColumn(ListColumn(items.take_cells(order), level_sizes), levels[kept])


def _read_slots(cells: CellReader, present: Flags) -> Floats:
    """Return each row's display slot, from 1. The first chunk decides if the file counts from 0."""
    slots, state = cells.read_numbers("slot"), cells.state
    cells.reject_rows(np.isnan(slots) & present, "slot", "but should be a display slot")
    if state.first_slot is None:
        state.first_slot = int(state.has_independent_rows or not (slots[present] == 0).any())
    if state.requirements.slots_required:
        is_invalid = (slots < state.first_slot) | (slots != np.floor(slots))
        detail = f"but a display slot is an integer from {state.first_slot}"
        cells.reject_rows(is_invalid & present, "slot", detail)
    return slots + (1 - state.first_slot)


def _build_slots_column(slots: Floats, sizes: Ints) -> ColumnMap:
    """Build the field `slots` for events of `sizes`, unless all have the default, 1, 2, 3, …"""
    if np.array_equal(slots, np.arange(len(slots)) - np.repeat(sizes.cumsum() - sizes, sizes) + 1):
        return {}
    values, codes = np.unique(slots, return_inverse=True)
    numbers = [int(value) if value.is_integer() else value for value in values.tolist()]
    return {"slots": ListColumn(DictionaryColumn(numbers, codes), sizes)}


def _read_ranks(cells: CellReader) -> tuple[Floats, Flags]:
    """Return each row's rank (lower is better; NaN if unranked) and whether it took part."""
    if "chosen" in cells:
        return np.where(cells.read_flags("chosen"), 1.0, np.nan), np.ones(len(cells), np.bool_)
    layout, role = cells.layout, "rank" if "rank" in cells else "score"
    present = ~match_folded(cells[role], _NOT_STARTED)
    has_par = role == "rank" and _MEASURE.search(layout.get_name(role))
    numbers = cells.read_numbers(role, lambda v: 0 if has_par and v == "E" else _parse_rank(v))
    if role == "score" and role not in layout.explicit and not cells.state.is_alternate:
        signed = cells[role].map_to_array(lambda value: str(value).startswith("+"))
        high, low = (layout.format_flags({r: layout.roles[role]}) for r in ("score", "rank"))
        detail = f"which may be relative to par. Give {low} if the lowest wins, or else {high}"
        cells.require_option(signed, role, detail)
    if role == "rank" and cells.state.options.places_from == 1:
        numbers[numbers < 1] = np.nan
    return (numbers if role == "rank" else -numbers), present


def _check_zero_ranks(cells: CellReader, events: Ints, ranks: Floats) -> None:
    """Check ranks below 1: a 0 is either the best rank or the code for a non-finisher."""
    if cells.state.options.places_from is not None or not (ranks <= 0).any():
        return
    detail = (
        "but places usually count from 1. Give --places-from 0 if the lowest number is the best "
        "place, or --places-from 1 if it marks a non-finisher"
    )
    zeros = np.flatnonzero(ranks == 0)
    if not np.isin(events[ranks > 0], events[zeros]).all():
        return cells.reject_rows(ranks <= 0, "rank", detail)
    cells.reject_rows(ranks < 0, "rank", detail)
    # Zero-based ranks are usual in programs. Non-finishers repeat, or are listed last.
    last_rows = np.zeros(len(cells), np.int64)
    np.maximum.at(last_rows, events[ranks > 0], np.flatnonzero(ranks > 0))
    listed_last = (zeros > last_rows[events[zeros]])[last_rows[events[zeros]] > 0]
    zero_based = "rank" in cells.layout.get_name("rank")
    if not zero_based or (len(listed_last) == len(zeros) and listed_last.all()):
        cells.require_option(ranks == 0, "rank", detail)


def _check_shared_ranks(cells: CellReader, events: Ints, ranks: Floats) -> None:
    """Raise OptionError for ranks such as 1, 1, 2, 2: two events may share a group key."""
    layout = cells.layout
    if "rank" in layout.explicit:
        return
    counts = {rank: np.bincount(events[ranks == rank], minlength=len(cells)) for rank in (1, 2)}
    merged = (counts[1] > 1) & (counts[2] > (0 if layout.unknown else 1))
    detail = (
        "as does another row of its event, yet place 2 is not skipped. If several columns name "
        "the event, give each with --column group=NAME. If the places are shared, give "
    ) + layout.format_role_flags("rank")
    cells.require_option(merged[events] & (ranks == 1), "rank", detail)


def _check_alternates(cells: CellReader, events: Ints, ranks: Floats) -> None:
    """Raise OptionError if another column puts two items of one event in the opposite order."""
    roles = [role for role in ("chosen", "rank", "score") if role in cells]
    if "chosen" in cells:
        ranks = np.nan_to_num(ranks, nan=2.0)
    for alternate, (other, _) in cells.read_alternates(_read_ranks):
        if "chosen" in alternate and not alternate.errors:
            cells.check_agreement((ranks == 1) != (other == 1), roles, alternate)
        (role,) = alternate.layout.roles.keys() - {"item"}
        name = alternate.layout.get_name(role)
        comparable = np.isfinite(ranks) & np.isfinite(other) & ((role == "score") | (other > 0))
        if name in ("result", "outcome") and role == "rank":
            # A numeric `result` is a time or a distance, whose direction varies by event.
            comparable &= match_folded(alternate["rank"], _RESULT_RANKS)
        # `score` may count strokes or penalties, but then it does so in every event.
        reversible = role == name == "score"
        inversions = {}
        for sign in (1, -1) if reversible else (1,):
            order = _sort_rows(comparable, [sign * other, ranks, events])
            inverted = (np.diff(events[order]) == 0) & (np.diff(sign * other[order]) < 0)
            if inverted.any():
                inversions[sign] = order[1:][inverted]
        alternate.state.excluded_signs.update(inversions)
        if len(alternate.state.excluded_signs) > reversible:
            conflicts = np.isin(np.arange(len(cells)), next(iter(inversions.values())))
            cells.check_agreement(conflicts, roles, alternate)


def _parse_rank(value: Any) -> float:
    """Parse a rank such as "2nd", "=2" or "T2"; NaN if unranked, infinity if invalid."""
    if match := _ORDINAL.fullmatch(text := fold_case(value)):
        return int(match[1])
    return math.nan if text in _UNRANKED | _NOT_STARTED else _RESULT_RANKS.get(text, math.inf)


def _find_repeats(*codes: Ints) -> Flags:
    """Return a mask of the rows whose `codes` equal those of an earlier row."""
    keys = np.ravel_multi_index(codes, [int(column.max()) + 1 for column in codes])
    repeated = np.ones(len(keys), np.bool_)
    repeated[np.unique(keys, return_index=True)[1]] = False
    return repeated


def _check_items(cells: CellReader, events: Ints, codes: Ints) -> None:
    """Check that the item `codes` are unique in each event and match any alternate column."""
    detail = "for the second time in one event. If several columns name the event, give each"
    cells.reject_rows(_find_repeats(events, codes), "item", f"{detail} with --column group=NAME")
    for alternate, column in cells.read_alternates(itemgetter("item"), ["item"]):
        other = DictionaryColumn.concatenate_columns([column]).codes
        alternate.state.repeats_in_event |= bool(_find_repeats(events, other).any())
        if alternate.state.repeats_in_event:
            continue
        conflicts = ~_find_repeats(codes, other) & (_find_repeats(codes) | _find_repeats(other))
        flags = ", or ".join(c.layout.format_role_flags("item") for c in (cells, alternate))
        detail = f"but several columns could name the items, and they disagree. Give {flags}"
        cells.require_option(conflicts, "item", detail)


def _sort_rows(mask: Flags, keys: Sequence[Any]) -> Ints:
    """Return the indices of `mask`, stably sorted by `keys`; the last key is the primary one."""
    rows = np.flatnonzero(mask)
    return rows[np.lexsort([key[rows] for key in keys])]
