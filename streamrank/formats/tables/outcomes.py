"""Reads the outcome of a game from a winner column or two scores, and cross-checks them."""

import re
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags, Ints
from streamrank.common.columns import DictionaryColumn
from streamrank.formats.tables.cells import CellReader
from streamrank.formats.tables.headings import HEADINGS
from streamrank.formats.tables.layouts import match_sides, normalize_name
from streamrank.formats.tables.normalization import match_cells, match_folded
from streamrank.formats.tables.optional_columns import UNPLAYED, read_ties
from streamrank.formats.tables.value_parsing import ABSENT, fold_case

FIRST, SECOND, TIE, SKIP, UNKNOWN = range(5)
_OUTCOMES = {"first": FIRST, "second": SECOND, "tie": TIE, "skip": SKIP}
TIE_WORDS = frozenset(
    ["tie", "tied", "draw", "drawn", "equal", "tiebothbad", "bothbad", "bothgood", "tiebothgood"]
)
_POINTS = r"([0-9]{1,9}(?:[.,]5)?|1[/⁄]2)"
_SCORE_PAIR = re.compile(rf"{_POINTS} ?[-:–] ?{_POINTS}")
_CHESS_UNPLAYED = re.compile(
    r"\*|[-+0] ?[-:/–] ?[-+0]|\+-|-\+|--|[01]f? ?[-:–] ?[01] ?(f|ff|\(f\))"
)
_SCORES = ("first_score", "second_score")


def read_outcomes(cells: CellReader, ignored: Flags) -> Ints:
    """Return each row's outcome. Raise OptionError if columns disagree outside `ignored`."""
    layout, row_count = cells.layout, len(cells)
    scored, tied = "first_score" in cells, read_ties(cells)
    scores_decide = layout.kind == "pairs" and "first_score" in layout.explicit
    declared = "winner" in cells and not scores_decide
    outcomes = np.full(row_count, FIRST if declared else UNKNOWN)
    empty = np.full(row_count, not declared)
    if declared and layout.kind == "sides":
        outcomes = _read_winners(cells)
        empty = outcomes == UNKNOWN
        empty[empty] = match_folded(cells["winner"].take_cells(empty), ABSENT)
    for column in layout.status_columns if layout.kind == "pairs" else ():
        if layout.names[column] in HEADINGS["pair_result"]:
            tied |= match_folded(cells.rows.cells[column], TIE_WORDS)
    alternates = list(cells.read_alternates(_read_alternate))
    if scored:
        by_scores = _compare_scores(cells, empty & ~tied)
        decisive = (by_scores <= SECOND) & ~ignored
        cells.require_explicit(tied & decisive, "tie", "a tie flag, since the scores differ")
        outcomes[empty] = by_scores[empty]
        if declared and "winner" not in layout.explicit:
            state = cells.state.fork_state({role: layout.roles[role] for role in _SCORES})
            by_scores[~decisive] = UNKNOWN
            alternates.append((CellReader(cells.rows, state), by_scores))
    outcomes[tied] = TIE
    for _, other in alternates:
        adopted = (other == SKIP) | (empty & (outcomes == UNKNOWN))
        outcomes[adopted] = other[adopted]
    for alternate, other in alternates:
        conflicts = (other <= TIE) & (other != outcomes) & (outcomes <= TIE) & ~ignored
        if declared and layout.kind == "sides":  # a tie-break may decide a game with equal scores
            conflicts &= other != TIE
        if "tie" in layout.explicit:
            conflicts &= ~tied
        cells.check_agreement(conflicts, ("winner",) if declared else _SCORES, alternate)
    if declared and layout.get_name("winner") in HEADINGS["result"]:
        outcomes[empty & (outcomes == UNKNOWN)] = SKIP  # an empty `winner` may instead be a draw
    if declared and (unknown := (outcomes == UNKNOWN) & ~ignored).any():
        values = cells["winner"].take_cells(unknown).values
        cells.state.unknown_outcomes.update(str(value) for value in values if value is not None)
        detail = "Map it with --outcome TEXT=first|second|tie|skip"
        detail += ", or use the scores with --column winner=" if scored else ""
        cells.reject_rows(unknown, "winner", f"which is neither side nor a tie. {detail}")
    return outcomes


def _read_alternate(cells: CellReader) -> Ints:
    if "winner" in cells:
        return _read_winners(cells)
    outcomes = _compare_scores(cells, np.zeros(len(cells), np.bool_))
    return np.where(outcomes == SKIP, UNKNOWN, outcomes)


def _compare_scores(cells: CellReader, required: Flags) -> Ints:
    """Return outcomes from the scores. An invalid score is an error only in `required` rows."""
    earlier_errors = set(cells.errors)
    first, second = cells.read_numbers("first_score"), cells.read_numbers("second_score")
    for role, score, opposite in (("first_score", first, second), ("second_score", second, first)):
        missing = np.isnan(score) & ~np.isnan(opposite)
        cells.reject_rows(missing, role, "but the other side has a score")
    cells.errors = {r: e for r, e in cells.errors.items() if required[r] or r in earlier_errors}
    unplayed, finite = np.isnan(first) & np.isnan(second), np.isfinite(first) & np.isfinite(second)
    conditions = [unplayed, ~finite, first > second, first < second]
    return np.select(conditions, [SKIP, UNKNOWN, FIRST, SECOND], TIE)


def _read_winners(cells: CellReader) -> Ints:
    """Return outcomes from the winner column: an item id, a side label or a tie label."""
    state, winners = cells.state, cells["winner"]
    ids = [cells[role].map_values(_format_id) for role in ("first", "second", "winner")]
    first, second, winner = DictionaryColumn.concatenate_columns(ids).codes.reshape(3, -1)
    by_name = np.select([winner == first, winner == second], [FIRST, SECOND], UNKNOWN)
    by_name[match_cells(winners, None) | (first == second)] = UNKNOWN
    overrides = {fold_case(text): _OUTCOMES[side] for text, side in state.options.outcomes.items()}
    by_label = _read_labels(cells, overrides)
    by_label[(by_label == SKIP) & (by_name != UNKNOWN)] = UNKNOWN  # an item may be named "live"
    by_option = winners.map_to_array(lambda v: overrides.get(fold_case(v), UNKNOWN), np.int64)

    named, labelled = by_name != UNKNOWN, by_label != UNKNOWN
    if (named & ~labelled & (by_option == UNKNOWN)).any():
        state.winner_kinds.add("name")
    if (~named & (np.minimum(by_label, by_option) <= SECOND)).any():
        state.winner_kinds.add("side")
    by_label = np.where(by_option == UNKNOWN, by_label, by_option)
    kinds = {state.options.winner_is} if state.options.winner_is else state.winner_kinds
    kinds = set() if state.has_independent_rows else kinds
    if state.options.winner_is == "side":
        return by_label
    if state.options.winner_is == "name":
        return np.where(named, by_name, np.where(by_label <= SECOND, by_option, by_label))
    conflicts = named & labelled & (by_name != by_label) & (by_option == UNKNOWN)
    # In a column of names, "tie" may mean a draw even if an item has that name.
    ambiguous = conflicts & (len(kinds) != 1 or (kinds == {"name"}) & (by_label == TIE))
    detail = "which is both an item's name and an outcome. Give --winner-is name or side"
    cells.require_option(ambiguous, "winner", detail)
    use_name = named & (by_option == UNKNOWN) & (~conflicts | (kinds == {"name"}))
    if "name" in kinds:  # "b" does not mean the second side if an item has that name
        is_item = (by_label <= SECOND) & np.isin(winner, [first, second])
        by_label[is_item] = by_option[is_item]
    return np.where(use_name, by_name, by_label)


def _format_id(value: Any) -> str | None:
    return None if value is None else str(value)


def _read_labels(cells: CellReader, overrides: dict[str, int]) -> Ints:
    """Parse the winner column as side labels or score pairs. `overrides` is --outcome."""
    layout, winners = cells.layout, cells["winner"]
    headings = [layout.get_name(role) for role in ("first", "second")]
    pairs = match_sides(headings)
    labels = dict.fromkeys(TIE_WORDS, TIE)
    for pair in (headings, *pairs):
        for side, word in enumerate(pair):
            suffixes = ("", "win", "wins", "won", "team", "teamwin") if word else ()
            labels |= dict.fromkeys((word + suffix for suffix in suffixes), side)
    if "home" in labels and labels.keys() & {"away", "visitor"}:
        labels |= {"h": labels["home"], "d": TIE} | dict.fromkeys("av", 1 - labels["home"])
    if cells.state.is_alternate:
        labels |= {"w": FIRST, "win": FIRST, "l": SECOND, "loss": SECOND}
    if any(text.isdigit() and labels.get(text, side) != side for text, side in overrides.items()):
        labels = {word: side for word, side in labels.items() if not word.isdigit()}
    elif overrides.get("0") == FIRST and labels.pop("2", None) == SECOND:  # the sides count from 0
        labels["1"] = UNKNOWN if "2" in overrides else SECOND
    is_chess = any("white" in pair for pair in pairs)
    outcomes: Ints = winners.map_to_array(lambda v: _parse_label(v, labels, is_chess), np.int64)
    first, second = layout.roles["first"], layout.roles["second"]
    if first > second and not is_chess and "first" not in layout.explicit:
        texts = winners.map_values(fold_case)
        is_score = texts.map_to_array(lambda text: bool(_SCORE_PAIR.fullmatch(text)))
        ambiguous = is_score & ~match_cells(texts, *overrides) & (outcomes != TIE)
        if not cells.state.is_alternate:
            orders = ({"first": second, "second": first}, {"first": first, "second": second})
            flags = ", or ".join(map(layout.format_flags, orders))
            detail = f"but the order of the two scores is ambiguous. Give {flags}"
            cells.require_option(ambiguous, "winner", detail)
        outcomes[ambiguous] = UNKNOWN
    return outcomes


def _parse_label(value: Any, labels: dict[str, int], is_chess: bool) -> int:
    text = fold_case(value)
    word = normalize_name(text)
    if UNPLAYED.fullmatch(word) or text == "*" or (is_chess and _CHESS_UNPLAYED.fullmatch(text)):
        return SKIP
    if match := _SCORE_PAIR.fullmatch(text):
        first, second = (float(re.sub("1[/⁄]2", ".5", s).replace(",", ".")) for s in match.groups())
        return TIE if first == second else FIRST if first > second else SECOND
    numeric = re.fullmatch(r"[-+−.,0-9]*", text)  # "-1" is not "1"
    return labels.get(text if numeric else word, UNKNOWN)
