"""Compensated summation, so that retracting a large weight restores the smaller ones exactly.

A sum whose magnitude is at least a threshold is a double-double: its rounding error is kept in a
parallel array of residuals. The residual of a smaller sum is undefined and is never read, so the
pages of that array normally stay untouched.
"""

from typing import Any

from streamrank.common.array_types import Floats
from streamrank.common.jit import jit_inline

LARGE_COUNT = 2.0**16  # below this, one addition has a rounding error under 4e-12
LARGE_COMPARISONS = 2.0**26  # `comparisons` is only displayed, and is a sum of many counts


@jit_inline
def add_compensated(
    value: float, change: float, residuals: Floats, index: Any, threshold: float
) -> float:
    """Return `value + change`, and update `residuals[index]` (Knuth's TwoSum)."""
    total = value + change
    if max(abs(value), abs(total)) < threshold:
        return total
    rounded_change = total - value
    error = (value - (total - rounded_change)) + (change - rounded_change)
    if abs(value) >= threshold:
        error += residuals[index]
    corrected = total + error
    residuals[index] = error - (corrected - total)
    return corrected


@jit_inline
def add_count(
    count: float, change: float, residuals: Floats, index: Any, max_count: float
) -> float:
    """Add like `add_compensated`, but return 0 if cancellation leaves only rounding error.

    `max_count` is the largest count that the cell may have had. Only additions below LARGE_COUNT
    were rounded, so the tolerance does not grow past it.
    """
    total = add_compensated(count, change, residuals, index, LARGE_COUNT)
    if (count < 0) == (change < 0):
        return total
    magnitude = min(max(max_count, abs(change)), LARGE_COUNT)
    tolerance = 1e-9 * min(abs(change), 64.0) + 1e-14 * magnitude
    return 0.0 if abs(total) <= tolerance else total


@jit_inline
def scale_compensated(
    value: float, factor: float, residuals: Floats, index: Any, threshold: float
) -> float:
    """Return `value * factor`, and scale `residuals[index]`. Exact for a power of two."""
    if abs(value * factor) >= threshold:
        residuals[index] = residuals[index] * factor if abs(value) >= threshold else 0.0
    return value * factor
