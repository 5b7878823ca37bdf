"""Accumulates the log loss and the hits of the scores' predictions of incoming choices."""

import numpy as np

from streamrank.common.array_types import Floats
from streamrank.common.jit import jit_inline

# SET_GUESS_LOSS is the log loss of uniform guessing beyond the ln 2 of a pair.
LOSS, HITS, PREDICTED, LIKELIHOOD, SET_GUESS_LOSS = range(5)
# A set's total strength, its largest strength, the number of members that have it, and its size.
SetSummary = tuple[float, float, int, int]
EMPTY_SUMMARY = (0.0, 0.0, 0, 0)


@jit_inline
def add_strength(summary: SetSummary, strength: float) -> SetSummary:
    total, best, best_count, size = summary
    best_count = 1 if strength > best else best_count + (strength == best)
    return total + strength, max(best, strength), best_count, size + 1


@jit_inline
def score_choice(metrics: Floats, weight: float, strength: float, summary: SetSummary) -> None:
    total, best, best_count, size = summary
    if size > 2:
        metrics[SET_GUESS_LOSS] += weight * np.log(size / 2)
    score_prediction(metrics, weight, strength / total, (strength == best) / best_count)


@jit_inline
def score_prediction(metrics: Floats, weight: float, probability: float, hit: float) -> None:
    if weight == 1 and probability > 1e-100:  # multiply, to take one logarithm per many choices
        metrics[LIKELIHOOD] *= probability
        if metrics[LIKELIHOOD] < 1e-200:
            metrics[LOSS], metrics[LIKELIHOOD] = metrics[LOSS] - np.log(metrics[LIKELIHOOD]), 1
    elif weight:
        metrics[LOSS] -= weight * np.log(max(probability, 1e-300))
    metrics[HITS] += weight * hit
    metrics[PREDICTED] += weight
