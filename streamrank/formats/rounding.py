"""Rounds the numbers of intermediate versions, whose last digits are below the solver's error."""

import math

import numpy as np

from streamrank.common.array_types import Floats, Ints

_MIN_DECIMALS, _MAX_DECIMALS = 3, 15


def count_decimals(min_change: float) -> int | None:
    """Return the decimal places whose unit is at most `min_change` / 10; None for no rounding."""
    if min_change < 10.0 ** (1 - _MAX_DECIMALS):
        return None
    return max(_MIN_DECIMALS, 1 - math.floor(math.log10(min_change)))


def round_scores(scores: Floats, decimals: int | None) -> Floats:
    return scores if decimals is None else scores.round(decimals)


def round_magnitudes(values: Floats, decimals: int | None) -> Floats:
    """Round `values` to `decimals` places, or as many significant digits if finer."""
    if decimals is None:
        return values
    exponents = np.floor(np.log10(np.fmin(np.fmax(np.abs(values), 1e-280), 0.1)))
    scales = 10.0 ** (decimals - 1 - exponents)
    rounded: Floats = np.rint(values * scales) / scales
    return rounded


def shorten_counts(counts: Floats) -> Floats | Ints:
    """Return `counts` as integers if that is exact, since JSON then omits each ".0"."""
    integers = np.fmin(counts, 2.0**53).astype(np.int64)
    return integers if np.array_equal(integers, counts) else counts
