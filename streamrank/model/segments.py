"""Cumulative sums within the rows of an array, with no subtraction and so no cancellation."""

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_kernel


@jit_kernel
def accumulate_rows(starts: Ints, values: Floats, reverse: bool) -> Floats:
    """Compute inclusive prefix sums within each row, or suffix sums if `reverse`."""
    sums = np.empty(len(values))
    for row in range(len(starts) - 1):
        start, end, total = starts[row], starts[row + 1], 0.0
        for offset in range(end - start):
            index = end - 1 - offset if reverse else start + offset
            total += values[index]
            sums[index] = total
    return sums
