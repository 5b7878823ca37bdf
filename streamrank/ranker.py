"""The library's incremental interface: one board that takes events and returns snapshots."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streamrank.boards import LocalBoardSet
from streamrank.boards.ingest import BoardLimitError
from streamrank.boards.registry import DEFAULT_BOARD, get_board_names
from streamrank.common.array_types import Ints
from streamrank.common.errors import EventError
from streamrank.config.model_options import ModelOptions, StoreOptions, describe_unknown_key
from streamrank.events import EventBatch, decode_columns, decode_events
from streamrank.events.array_input import (
    convert_column,
    convert_features,
    convert_flags,
    convert_team_pairs,
    mark_draws,
    nest_array,
    validate_lengths,
)
from streamrank.events.board_lists import list_board_rows
from streamrank.events.grammar import FIELDS, VALUE_FIELDS
from streamrank.events.grouping import group_pairs
from streamrank.events.numeric_fields import Column
from streamrank.snapshot import Snapshot
from streamrank.state import State


class _RankerOptions(ModelOptions, StoreOptions):
    pass


class Ranker:
    """An incrementally updated ranking of one board, which its first events name.

    `options` are the model options (such as `estimator`, `prior` and `half_life`) and the store
    options (such as `max_items` and `dedupe_window`). An unknown or invalid option raises
    OptionError. A ranker can be pickled. It is not thread-safe, but its snapshots are.
    """

    def __init__(self, **options: Any) -> None:
        self.options = _RankerOptions.from_values(**{**options, "max_boards": 1})
        self._boards = LocalBoardSet(self.options, store=self.options)

    def update(self, events: Iterable[Mapping[str, Any]]) -> None:
        """Count `events`, an iterable of mappings in the event format.

        Raises EventError, and counts none, if an event is invalid, exceeds a limit or names a
        second board. Raises TypeError if `events` is a single event or a string.
        """
        if isinstance(events, Mapping | str | bytes):
            raise TypeError("update takes a list of events; wrap a single event in a list")
        event_list = events if isinstance(events, list) else list(events)
        self._apply_events(decode_events(event_list, time.time()))

    def update_pairs(
        self,
        winners: Iterable[Any],
        losers: Iterable[Any],
        weights: Iterable[float] | None = None,
        ts: Iterable[Any] | None = None,
        *,
        ties: Iterable[bool] | None = None,
        features: Mapping[str, Any] | None = None,
    ) -> None:
        """Count pairwise results given as columns of equal length (lists, NumPy or pandas).

        `winners` and `losers` hold item ids. `weights` holds positive event weights, by default 1.
        `ts` holds event times, which `half_life` requires. `ties` is true for a draw. `features`
        maps each name to an (n, 2) array or to a tuple of two columns, the winner's values first.
        For teams, `winners` and `losers` are arrays with one column per member.
        Raises EventError, and counts none, if a row is invalid or the lengths differ.
        """
        arguments = {"winner": winners, "loser": losers, "weight": weights, "ts": ts}
        columns: dict[str, Any] = {
            field: convert_column(v) for field, v in arguments.items() if v is not None
        }
        if ties is not None:
            columns["tie"] = convert_column(ties)
        if features:
            columns["features"] = convert_features(features)
        validate_lengths(columns)
        if all(getattr(columns[field], "ndim", 1) == 2 for field in ("winner", "loser")):
            return self._apply_events(self._decode_columns(convert_team_pairs(columns)))
        rows = repeats = None
        if len(columns) == 2 and (groups := group_pairs(*columns.values())):
            rows, repeats = groups
            columns = {field: _select_rows(column, rows) for field, column in columns.items()}
        is_tie = convert_flags("ties", columns.pop("tie")) if ties is not None else None
        events = self._decode_columns(columns)
        if is_tie is not None:
            mark_draws(events, is_tie)
        self._apply_events(replace(events, repeat_counts=repeats), rows)

    def update_columns(self, **fields: Any) -> None:
        """Count events given as one column per event field, with no Python object per event.

        A column is a list, a NumPy array or a pandas series. A field that holds lists may be an
        array with one more axis per level: `items` (n, size), `teams` (n, sides, members), `ranks`
        or `scores` (n, sides). `features` maps each name to such a column, or to a tuple of one
        column per side. Raises EventError, and counts none, if a row is invalid or the lengths
        differ, and TypeError for an unknown field.
        """
        known_fields = [*FIELDS, *VALUE_FIELDS]
        for field in fields.keys() - known_fields:
            raise TypeError(describe_unknown_key(field, known_fields, "field"))
        columns = {
            field: convert_features(v) if field == "features" else convert_column(v)
            for field, v in fields.items()
            if v is not None
        }
        validate_lengths(columns)
        nested = {f: nest_array(c, FIELDS[f]) if f in FIELDS else c for f, c in columns.items()}
        if nested:
            self._apply_events(self._decode_columns(nested))

    def solve(
        self, tol: float = 1e-6, max_iterations: int | None = None, with_se: bool = False
    ) -> Snapshot:
        """Iterate from the previous scores, and return a snapshot of the ranking.

        Iteration stops when the estimated error of the scores is at most `tol`, or after
        `max_iterations`; `Snapshot.convergence` reports which. If `with_se` is true the standard
        errors are recomputed, and otherwise `se` keeps its previous values.

        Raises OptionError for an invalid `tol` or `max_iterations`, and DisconnectedError if
        `prior=0` and the comparison graph is not strongly connected.
        """
        names = self._boards.names
        self._boards.solve_boards(names, tol, max_iterations)
        if not names:
            return replace(
                Snapshot.create_empty(self.options.estimator),
                half_life=self.options.half_life,
                positions=(1.0,) if self.options.position_bias else None,
                no_choice_score=0.0 if self.options.no_choice else None,
            )
        if with_se:
            self._boards[names[0]].compute_standard_errors()
        return self._boards.build_snapshot(names[0])

    def __getstate__(self) -> tuple[dict[str, Any], State]:
        return self.options.model_dump(), self._boards.export_state()

    def __setstate__(self, saved: tuple[dict[str, Any], State]) -> None:
        self.options = _RankerOptions.from_values(**saved[0])
        self._boards = LocalBoardSet.from_state(
            saved[1], self.options, store=self.options, now=time.time()
        )

    def _decode_columns(self, columns: dict[str, Any]) -> EventBatch:
        if "board" not in columns and (names := self._boards.names) not in ([], [DEFAULT_BOARD]):
            columns["board"] = names * len(next(iter(columns.values())))
        return decode_columns(columns, time.time())

    def _apply_events(self, events: EventBatch, rows: Ints | None = None) -> None:
        try:
            with self._boards.sort_by_time():
                self._boards.apply_events(events, strict=True)
        except EventError as error:
            message = str(error)
            if isinstance(error, BoardLimitError):
                board_rows, sources = list_board_rows(events)
                names = get_board_names(board_rows, np.flatnonzero(sources <= error.index))
                board = list(dict.fromkeys([*self._boards.names, *names]))[:2][-1]
                message = f"a Ranker holds one board, and {board!r} would be a second"
            index = error.index if rows is None else int(rows[error.index])
            raise EventError(f"event {index}: {message}", index, error.reason) from None


def _select_rows(column: Column, rows: Ints) -> Column:
    return column[rows] if isinstance(column, np.ndarray) else [column[i] for i in rows.tolist()]
