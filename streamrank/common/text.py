"""Formats values and suggests spellings for error messages."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches

_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 120


def format_value(value: object) -> str:
    """Return `repr(value)`, with long strings and containers truncated."""
    return _REPR.repr(value)


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 item" or "1,200 items"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def find_closest_name(name: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the candidate most similar to `name`, or None if no similarity reaches `cutoff`."""
    return next(iter(get_close_matches(name, list(candidates), 1, cutoff)), None)
