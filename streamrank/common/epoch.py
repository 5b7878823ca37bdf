"""The unit of an epoch time, inferred from its magnitude."""

from typing import Any

_MIN_MILLISECONDS, _MIN_MICROSECONDS = 1e11, 1e14  # both are in March 1973


def convert_epoch(number: Any) -> Any:
    """Convert epoch seconds, milliseconds or microseconds (a number or an array) to seconds."""
    size = abs(number)
    return number / (1 + 999 * (size >= _MIN_MILLISECONDS) + 999_000 * (size >= _MIN_MICROSECONDS))
