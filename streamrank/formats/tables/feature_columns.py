"""Reads the values of features from a table. A feature's role is `features.NAME`."""

import ast
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.config.input_options import FEATURE_PREFIX, get_numbered_role
from streamrank.formats.tables.cells import CellReader, ColumnMap
from streamrank.formats.tables.value_parsing import fold_case

_BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


def read_row_features(cells: CellReader, required: Flags) -> dict[str, Floats]:
    """Return each feature's value by row, in long form. The rows in `required` need one."""
    names = cells.layout.feature_names
    return {name: _read_values(cells, name, FEATURE_PREFIX + name, required) for name in names}


def read_side_features(cells: CellReader) -> dict[str, Floats]:
    """Return an (n, 2) array of each feature: the values of the first and of the second side."""
    features, required = {}, np.ones(len(cells), np.bool_)
    for name in cells.layout.feature_names:
        roles = [get_numbered_role(FEATURE_PREFIX + name, number) for number in (1, 2)]
        if roles[1] in cells:
            sides = [_read_values(cells, name, role, required) for role in roles]
            features[name] = np.column_stack(sides)
        else:
            features[name] = _read_pairs(cells, name, roles[0])
    for name in (name for name in cells.state.requirements.features if name not in features):
        if (side := cells.layout.find_side(name)) is not None:  # an indicator, such as `home`
            features[name] = np.zeros((len(cells), 2))
            features[name][:, side] = ~cells.read_flags("neutral")
        elif "features" in cells:
            features[name] = _read_pairs(cells, name, "features")
    return features


def read_event_features(cells: CellReader, kept: Ints) -> ColumnMap:
    """Return the field `features` of the rows `kept`, whose cells hold an object or lists."""
    columns = {
        name: cells[FEATURE_PREFIX + name].take_cells(kept).map_values(parse_container).tolist()
        for name in cells.layout.feature_names
    }
    if "features" in cells:
        objects = cells["features"].take_cells(kept).map_values(parse_container).tolist()
        return build_features_field(columns, len(kept), objects) or {"features": objects}
    return build_features_field(columns, len(kept))


def build_features_field(columns: Mapping[str, Any], size: int, objects: Any = None) -> ColumnMap:
    from streamrank.events.features import FeatureColumns

    return {"features": FeatureColumns(columns, size, objects)} if columns else {}


def parse_container(value: Any) -> Any:
    """Parse the text of a list or an object, in JSON or Python syntax. Return other cells as is."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        from streamrank.events.exact_json import parse_exact_json

        with suppress(ValueError):
            return parse_exact_json(value.encode())
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # The round trip rejects NumPy's "['a' 'b']", which Python reads as ['ab'].
            if repr(parsed := ast.literal_eval(value)).replace(" ", "") == value.replace(" ", ""):
                return parsed
    return value


def _read_values(cells: CellReader, name: str, role: str, required: Flags) -> Floats:
    values = cells.parse_numbers(role, lambda cell: _BOOLEANS.get(fold_case(cell), math.inf))
    if name in cells.state.requirements.required_features:
        detail = f"but the feature {name!r} needs a finite number"
        cells.reject_rows(~np.isfinite(values) & required, role, detail)
    return values


def _read_pairs(cells: CellReader, name: str, role: str) -> Floats:
    """Read the feature `name` from a column of lists, or of objects if `role` is "features"."""
    from streamrank.events.number_lists import NumberLists

    column = cells[role].map_values(parse_container)
    if role == "features":
        column = column.map_values(lambda cell: _get_member(cell, name))
    lists, pairs = NumberLists.from_column(column.values), np.full((len(column.values), 2), np.nan)
    starts = lists.starts[is_pair := lists.sizes == 2]
    pairs[is_pair] = np.column_stack([lists.values[starts], lists.values[starts + 1]])
    if name in cells.state.requirements.required_features:
        detail = f"but the feature {name!r} needs a finite number for each side"
        cells.reject_rows(~np.isfinite(pairs).all(axis=1)[column.codes], role, detail)
    return pairs[column.codes]


def _get_member(cell: Any, name: str) -> Any:
    return cell.get(name) if isinstance(cell, Mapping) else None
