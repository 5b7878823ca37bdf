"""Paths into nested records, such as `properties.products[].id`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np

FieldPath = tuple[str, ...]  # () is the whole record

EACH = "[]"  # the segment that selects every element of a list
_MAX_SEGMENTS = 32
_NAME = r'"([^"]+)"|([^."\[\]]+)'
_PATH = re.compile(rf"(?:{_NAME})(?:\.(?:{_NAME})|\[[0-9]*\])*")
_SEGMENT = re.compile(rf"\[([0-9]+)\]|(\[\])|{_NAME}")


def parse_path(text: str) -> FieldPath:
    """Split `text` into segments. Raises ValueError."""
    if not _PATH.fullmatch(text):
        raise ValueError(
            f"{text!r} is not a path: expected keys joined by dots, with [] or [0] after a list, "
            "such as shown[].sku"
        )
    path = tuple("".join(groups) for groups in _SEGMENT.findall(text))
    if len(path) > _MAX_SEGMENTS:
        raise ValueError(f"a path has at most {_MAX_SEGMENTS} segments, not {len(path)}")
    return path


def format_path(path: FieldPath) -> str:
    """Return the text that `parse_path` converts to `path`."""
    names = (s if s == EACH else f'."{s}"' if re.search(r"[.\[\]]", s) else f".{s}" for s in path)
    return "".join(names).removeprefix(".")


def is_list_index(segment: str) -> bool:
    return segment.isascii() and segment.isdigit() and len(segment) < 10


def extract_column(rows: Sequence[Any], path: FieldPath, missing: Any = None) -> list[Any]:
    """Return the value at `path` in each of `rows`, or `missing` where there is none."""
    if EACH not in path:
        with suppress(TypeError):  # a value on the path is not a dict
            cells = list(rows)
            for key in path:
                cells = list(map(dict.get, cells, repeat(key), repeat(missing)))
            return cells
    return list(map(_extract_value, rows, repeat(path), repeat(missing)))


def _extract_value(value: Any, path: FieldPath, missing: Any) -> Any:
    for depth, key in enumerate(path):
        if isinstance(value, list | tuple | np.ndarray):  # pandas holds lists as arrays
            if key == EACH:
                return extract_column(list(value), path[depth + 1 :], missing)
            if not is_list_index(key) or int(key) >= len(value):
                return missing
            value = value[int(key)]
        elif isinstance(value, Mapping) and key in value:
            value = value[key]
        else:
            return missing
    return value


def list_paths(value: Any, prefix: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Yield the path and value of each scalar in `value`. List elements share a path."""
    if not isinstance(value, Mapping | list):
        yield prefix, value
    elif len(prefix) < _MAX_SEGMENTS:
        members = value.items() if isinstance(value, Mapping) else zip(repeat(EACH), value)
        for key, member in members:
            yield from list_paths(member, (*prefix, str(key)))
