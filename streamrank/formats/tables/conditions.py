"""The `where` filter: a row is selected if each path has one of its accepted values."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags

_LITERALS: dict[str, Any] = {"true": True, "false": False, "null": None, "": None}


def parse_accepted_values(texts: Iterable[str], missing: Any = None) -> frozenset[Any]:
    """Return `texts` and the numbers, booleans and nulls that they denote. Null adds `missing`."""
    values: set[Any] = set()
    for text in texts:
        values |= {text, _LITERALS.get(text, text)}
        with suppress(ValueError):
            values.add(int(text) if text.lstrip("-").isdigit() else float(text))
    return frozenset(values | {missing} if None in values else values)


def match_values(cells: Sequence[Any], accepted: frozenset[Any]) -> Flags:
    """Return a mask of the `cells` that are accepted, or are lists with an accepted element."""

    def is_accepted(cell: Any) -> bool:
        if isinstance(cell, list):
            return any(not isinstance(e, list | dict) and e in accepted for e in cell)
        return not isinstance(cell, dict) and cell in accepted

    try:
        return np.frombuffer(bytearray(map(accepted.__contains__, cells)), np.bool_)
    except TypeError:  # lists and dicts are unhashable
        return np.fromiter(map(is_accepted, cells), np.bool_, len(cells))
