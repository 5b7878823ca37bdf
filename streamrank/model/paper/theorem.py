"""Theorem 1: a bound on the total-variation error of the paper's estimate."""

import math
from dataclasses import dataclass

from streamrank.common.array_types import Floats
from streamrank.model.paper.design import ComparisonDesign

CONFIDENCE = 0.95


@dataclass(frozen=True)
class ErrorBound:
    """The value of Theorem 1's bound, and whether it applies."""

    value: float  # holds with probability CONFIDENCE, if no assumption is broken
    vacuous: bool  # `value` is 1 or more, which total variation never exceeds
    plays_needed: float  # comparisons per set at which `value` would fall to 1
    broken: tuple[str, ...]  # descriptions of the violated assumptions


def compute_error_bound(
    design: ComparisonDesign, weights: Floats, gap: float, broken: list[str]
) -> ErrorBound:
    """Compute C · κ · d_avg / (μ · d_min) · √(max(m, log n) / L), with max m and min L.

    `broken` lists the violated assumptions that the caller has found.
    """
    sizes, comparisons, log_n = design.set_sizes, design.comparisons, math.log(design.size)
    weights = weights / weights.sum()
    # The probability of failure is 3 · n^(−(C² − 50) / 25).
    constant = math.sqrt(50 + 25 * math.log(3 / (1 - CONFIDENCE)) / log_n)
    skew = float(weights @ design.degrees / design.degrees.min())
    kappa = math.log(skew) - math.log(max(weights.min(), math.ulp(0)))
    unit_bound = constant * kappa * skew / gap * math.sqrt(max(sizes.max(), log_n))
    value = unit_bound / math.sqrt(comparisons.min())

    broken = list(broken)
    if sizes.min() < sizes.max():
        broken.append(f"sets differ in size ({sizes.min()} to {sizes.max():,})")
    if not math.isclose(comparisons.min(), comparisons.max(), rel_tol=1e-9):
        count_range = f"{format_number(comparisons.min())} to {format_number(comparisons.max())}"
        broken.append(f"sets were not compared equally often ({count_range} times)")
    return ErrorBound(value, value >= 1, unit_bound * unit_bound, tuple(broken))


def format_number(number: float) -> str:
    """Format `number` as an integer from 100 up to 1e9, and otherwise to three digits."""
    return f"{number:,.0f}" if 100 <= number < 1e9 else f"{number:.3g}"
