"""The derivatives of one event's log-likelihood, in time linear in its alternatives.

The decomposition is that of `boards.choices`: each ranked alternative wins one choice among itself
and the lower-ranked ones, and alternatives of equal rank share one choice.
"""

from typing import Any

import numpy as np
from numpy import uint64

from streamrank.common.jit import jit_inline, jit_internal
from streamrank.model.forecast.state import Workspace

UNRANKED = 1 << 40
_MIN_LOG_STRENGTH = -200.0  # relative to the strongest; the square of its reciprocal is finite


@jit_inline
def compute_derivatives(work: Workspace, start: Any, end: Any, column: int) -> None:
    """Fill `column` of the gradients, curvatures and expected wins, for rows `start` to `end`."""
    if end - start != 2:
        _compute_set_derivatives(work, start, end, column)
        return
    second = start + uint64(1)
    gap = min(work.utilities[second, column] - work.utilities[start, column], 80.0)
    probability = 1 / (1 + np.float64(np.exp(np.float32(gap))))
    gradient = (0.5 if work.ranks[start] == work.ranks[second] else 1.0) - probability
    work.gradients[start, column], work.gradients[second, column] = gradient, -gradient
    work.expected_wins[start, column] = probability
    work.expected_wins[second, column] = 1 - probability
    curvature = probability * (1 - probability)
    work.curvatures[start, column] = work.curvatures[second, column] = curvature


@jit_inline
def compute_strengths(work: Workspace, start: Any, end: Any, column: int) -> None:
    """Fill `work.strengths` from `column` of the utilities."""
    max_utility, total = -np.inf, 0.0
    for row in range(start, end):
        max_utility = max(max_utility, work.utilities[row, column])
    for row in range(np.int64(end) - 1, np.int64(start) - 1, -1):
        strength = np.exp(max(work.utilities[row, column] - max_utility, _MIN_LOG_STRENGTH))
        total += strength
        work.strengths[row, 0], work.strengths[row, 1] = strength, total


@jit_internal
def _compute_set_derivatives(work: Workspace, start: Any, end: Any, column: int) -> None:
    compute_strengths(work, start, end, column)
    # Sums of 1 / total and 1 / total² over the choices that higher-ranked alternatives won.
    reciprocal_sum = squared_sum = 0.0
    while start < end:
        group_end, group_total = start, 0.0
        while group_end < end and work.ranks[group_end] == work.ranks[start]:
            group_total += work.strengths[group_end, 0]
            group_end += uint64(1)
        is_tie = work.ranks[start] != UNRANKED and group_end - start > 1
        earlier_sum, earlier_squared_sum = reciprocal_sum, squared_sum
        for row in range(start, group_end):
            strength, wins = work.strengths[row, 0], 0.0
            expected, squares = strength * earlier_sum, strength**2 * earlier_squared_sum
            if group_end < end:
                reciprocal = 1 / (strength + work.strengths[group_end, 1])
                reciprocal_sum += reciprocal
                squared_sum += reciprocal**2
                wins, expected = 1.0, expected + strength * reciprocal
                squares += (strength * reciprocal) ** 2
            if is_tie:
                wins += 1 / (group_end - start)
                expected += strength / group_total
                squares += (strength / group_total) ** 2
            work.gradients[row, column], work.expected_wins[row, column] = wins - expected, expected
            work.curvatures[row, column] = max(expected - squares, 0.0)
        start = group_end
