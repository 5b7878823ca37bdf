"""Converts the library's column arguments (lists, NumPy arrays, series) to event columns."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags
from streamrank.common.columns import ListColumn
from streamrank.common.errors import EventError
from streamrank.common.text import format_value
from streamrank.events import grammar
from streamrank.events.decoding import EventBatch
from streamrank.events.features import FeatureColumns
from streamrank.events.numeric_fields import Column


def convert_column(values: Iterable[Any]) -> Column:
    if isinstance(values, str | bytes):
        raise TypeError(f"a column must hold one value per event, but is the string {values!r}")
    if isinstance(values, list | tuple):
        return values
    return np.asarray(values) if hasattr(values, "__array__") else list(values)


def convert_features(features: Mapping[str, Any]) -> FeatureColumns:
    """Convert each feature: a column of one list per event, or a tuple of one column per side."""
    if not isinstance(features, Mapping):
        raise TypeError(f"features must map each name to its values, not {type(features).__name__}")
    columns: dict[str, Column] = {}
    for name, values in features.items():
        if isinstance(values, tuple):
            sides = dict(enumerate(map(convert_column, values)))
            validate_lengths(sides)
            values = np.column_stack([*sides.values()])
        columns[name] = convert_column(values)
    validate_lengths(columns)
    return FeatureColumns(columns, max(map(len, columns.values()), default=0))


def convert_flags(name: str, column: Column) -> Flags:
    """Convert the argument `name`, whose cells must be booleans, 0 or 1."""
    cells = np.asarray(column)
    flags: Flags = cells == 1
    if cells.ndim != 1:
        raise EventError(f"{name} must have one boolean per event, not the shape {cells.shape}")
    for index in np.flatnonzero(~flags & (cells != 0))[:1].tolist():
        value = format_value(cells.tolist()[index])
        raise EventError(f"event {index}: {name} must be true or false, not {value}", index)
    return flags


def validate_lengths(columns: Mapping[Any, Sized]) -> None:
    if len(sizes := {len(column) for column in columns.values()}) > 1:
        raise EventError(f"the columns must have one length, not {sorted(sizes)}")


def nest_array(column: Any, depth: int) -> Any:
    """Convert an array with up to `depth` extra axes to a ListColumn. Return others unchanged."""
    if not isinstance(column, np.ndarray) or not 1 < column.ndim <= depth + 1:
        return column
    elements = column.reshape(column.shape[0] * column.shape[1], *column.shape[2:])
    return ListColumn(nest_array(elements, depth - 1), np.full(len(column), column.shape[1]))


def convert_team_pairs(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Replace `winner` and `loser`, with a column per member, and `tie` by `teams` and `ranks`."""
    fields = dict(columns)
    sides = fields.pop("winner"), fields.pop("loser")
    ranks = np.tile([1.0, 2.0], (size := len(sides[0]), 1))
    if "tie" in fields:
        ranks[convert_flags("ties", fields.pop("tie"))] = 1.0
    team_sizes = np.tile([side.shape[1] for side in sides], size)
    members: Any = np.hstack(sides).ravel()
    teams = ListColumn(ListColumn(members, team_sizes), np.full(size, 2))
    # A pair has no display order, so both sides take the first slot.
    return fields | {"teams": teams, "ranks": ranks, "slots": np.ones((size, 2))}


def mark_draws(events: EventBatch, is_draw: Flags) -> None:
    """Change the pair events in the mask `is_draw` to draws, in place."""
    headers = events.event_headers
    rows = np.flatnonzero(is_draw & (headers["shape"] == grammar.ORDER))
    events.participants["rank"][headers["first_participant"][rows] + 1] = 0
    # These are the values that `validate_size` gives a draw of two.
    for field, value in (("rank_count", 1), ("implied_pairs", 2), ("max_members", 6)):
        headers[field][rows] = value
