"""Builds events with `teams` from the member columns of a wide table, or from a team column."""

from itertools import product

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.common.columns import DictionaryColumn, ListColumn
from streamrank.formats.tables.batch import TEAMS
from streamrank.formats.tables.cells import CellReader, ColumnMap
from streamrank.formats.tables.feature_columns import build_features_field
from streamrank.formats.tables.normalization import match_cells
from streamrank.formats.tables.outcomes import FIRST, SECOND


class WideTeams:
    """The members of each row's two sides. An empty cell makes a team smaller."""

    def __init__(self, cells: CellReader) -> None:
        sides = [cells.layout.list_numbered_roles(role) for role in cells.layout.item_roles]
        columns = [cells.read_ids(role, required=False) for side in sides for role in side]
        merged = DictionaryColumn.concatenate_columns(columns)
        self._values, self._first_size = merged.values, len(sides[0])
        self._codes = merged.codes.reshape(len(columns), -1).T
        self._is_present = ~match_cells(merged, None).reshape(len(columns), -1).T

    def find_self_matches(self) -> Flags:
        """Return a mask of the rows that have an item on both sides."""
        matches, codes = np.zeros(len(self._codes), np.bool_), self._codes
        for a, b in product(range(self._first_size), range(self._first_size, codes.shape[1])):
            matches |= (codes[:, a] == codes[:, b]) & self._is_present[:, a]
        return matches

    def build_fields(self, kept: Ints, outcomes: Ints, shown: Flags | None) -> ColumnMap:
        """Build the games of the rows `kept`. Unless it is `shown`, a game has no side order."""
        is_present = self._is_present[kept]
        sizes = np.add.reduceat(is_present.astype(np.int64), [0, self._first_size], axis=1)
        members = DictionaryColumn(self._values, self._codes[kept][is_present])
        fields: ColumnMap = {
            "teams": ListColumn(ListColumn(members, sizes.ravel()), np.full(len(kept), 2)),
            "ranks": 1.0 + np.column_stack([outcomes == SECOND, outcomes == FIRST]),
        }
        if shown is not None and not shown.all():
            fields["slots"] = ListColumn([1] * (2 * int((~shown).sum())), np.where(shown, -1, 2))
        return fields


def find_team_leaders(
    cells: CellReader, events: Ints, ranks: Floats, present: Flags
) -> Ints | None:
    """Return the first row of each row's team, in long form, or None if the rows are individuals.

    A team column may only describe an item, such as a driver's constructor. It forms sides if it
    is explicit, or if most of the winning teams with several members have one result.
    """
    state, layout = cells.state, cells.layout
    column = next((r["team"] for r in (layout.roles, *layout.alternates) if "team" in r), None)
    if column is None or state.has_teams is False:
        return None
    teams = DictionaryColumn.concatenate_columns([cells.rows.cells[column]])
    is_single = match_cells(teams, None) | ~present
    keys = np.where(is_single, -1 - np.arange(len(cells)), events * len(teams.values) + teams.codes)
    _, first_rows, sides = np.unique(keys, return_index=True, return_inverse=True)
    leaders, results = first_rows[sides], np.nan_to_num(ranks, nan=np.inf)
    differs = results != results[leaders]
    if state.has_teams is None and "team" not in cells:
        best = np.full(len(cells), np.inf)
        np.minimum.at(best, events, results)
        winners = np.unique(sides[(results == best[events]) & np.isfinite(results)])
        if not len(winners := winners[np.bincount(sides)[winners] > 1]):
            return None
        has_rivals = np.bincount(events[first_rows])[events[first_rows[winners]]] > 1
        is_side = (np.bincount(sides, differs)[winners] == 0) & has_rivals
        state.has_teams = bool(is_side.mean() > 0.5)
        if not state.has_teams:
            return None
    if "team" not in cells:
        cells.add_note(present, TEAMS)
    role = next(role for role in ("chosen", "rank", "score") if role in cells)
    detail = "which differs from the team's first row. To rank individuals, give --column team="
    cells.reject_rows(differs, role, detail)
    return leaders


def build_long_teams(
    cells: CellReader,
    items: DictionaryColumn,
    rows: Ints,
    leaders: Ints,
    side_counts: Ints,
    ranks: Floats,
    features: dict[str, Floats],
) -> ColumnMap:
    """Build team events from `rows`, sorted by event and side. Unranked sides share last place."""
    starts = np.flatnonzero(np.diff(leaders[rows], prepend=-1))
    side_rows, sizes = leaders[rows[starts]], np.diff(starts, append=len(rows))
    side_ranks = ranks[side_rows]
    fields: ColumnMap = {
        "teams": ListColumn(ListColumn(items.take_cells(rows), sizes), side_counts)
    }
    if "score" in cells and not np.isnan(side_ranks).any():
        fields["scores"] = ListColumn(-side_ranks, side_counts)
    else:
        last_rank = np.nanmax(side_ranks, initial=1.0) + 1
        fields["ranks"] = ListColumn(np.nan_to_num(side_ranks, nan=last_rank), side_counts)
    lists = {name: ListColumn(values[side_rows], side_counts) for name, values in features.items()}
    return fields | build_features_field(lists, len(side_counts))
