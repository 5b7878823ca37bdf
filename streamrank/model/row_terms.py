"""The outcome probabilities and curvature of a general row: features, teams and Davidson draws.

An alternative's utility is the sum of its members' scores plus its features times the coefficients.
A row of two alternatives depends only on their gap, the difference of the two utilities. Features
are subtracted before they are multiplied, so an offset that all alternatives share costs no
precision.
"""

from typing import Any

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Floats
from streamrank.common.jit import jit_inline, jit_inline_fastmath
from streamrank.storage.general_rows import GeneralRows


@jit_inline
def get_members(rows: GeneralRows, alternative: Any) -> Any:
    """Return the range of the indices in `rows.members` of one alternative."""
    starts = rows.member_starts
    return range(uint64(starts[alternative]), uint64(starts[alternative + uint64(1)]))


@jit_inline_fastmath
def sum_members(rows: GeneralRows, alternative: Any, values: Floats) -> float:
    total = 0.0
    for index in get_members(rows, alternative):
        total += values[rows.members[index]]
    return total


@jit_inline
def compute_gap_probabilities(gap: float, tie_weight: float) -> tuple[float, float, float]:
    """Compute the probabilities of a win of the first side, of the second side, and of a draw.

    `tie_weight` is the exponential of the tie intercept, or 0 if a draw is not an outcome.
    """
    root = np.exp(-0.5 * abs(gap))
    larger = 1 / (1 + root * (root + tie_weight))
    smaller, draw = root * root * larger, root * tie_weight * larger
    return (larger if gap >= 0 else smaller), (smaller if gap >= 0 else larger), draw


@jit_inline
def compute_gap_curvatures(first: float, second: float, draw: float) -> tuple[float, float, float]:
    """Compute one comparison's information: gap by gap, gap by tie intercept, and tie by tie."""
    tie_curvature = draw * (first + second)
    return first * second + tie_curvature / 4, draw * (second - first) / 2, tie_curvature


@jit_inline_fastmath
def compute_utility(
    rows: GeneralRows, alternative: Any, origin: Any, scores: Floats, coefficients: Floats
) -> float:
    """Compute the utility of `alternative`, with features relative to those of `origin`."""
    utility = sum_members(rows, alternative, scores)
    for feature in range(uint64(rows.features.shape[1])):
        difference = rows.features[alternative, feature] - rows.features[origin, feature]
        utility += difference * coefficients[feature]
    return utility


@jit_inline
def normalize_utilities(values: Floats, start: Any, end: Any) -> Any:
    """Replace the utilities `values[start:end]` by probabilities. Return the largest's index."""
    max_index, total = start, 0.0
    for index in range(start, end):
        if values[index] > values[max_index]:
            max_index = index
    max_utility = values[max_index]
    for index in range(start, end):
        values[index] = np.exp(values[index] - max_utility)
        total += values[index]
    for index in range(start, end):
        values[index] /= total
    return max_index
