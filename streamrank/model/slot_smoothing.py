"""Smoothing of the slots' log multipliers, by an amount that is learned from the counts.

The log multipliers are modelled as a random walk with drift over log(slot), so the drift alone is
a power law. The posterior mean is averaged over a grid of the walk's and the drift's standard
deviations, weighted by marginal likelihood. That is a continuous function of the counts, with no
hyperparameter to store.
"""

import numpy as np

from streamrank.common.array_types import Floats
from streamrank.common.jit import jit_internal, jit_kernel

_WALK_VARIANCES = np.geomspace(0.01, 5.0, 12) ** 2  # per unit of log(slot)
_DRIFT_VARIANCES = np.geomspace(0.02, 3.0, 8) ** 2
# A slot is not smoothed once its information reaches 1, plus this for each slot after the second.
_FULL_FIT_INFORMATION = 50.0
_OBSERVED_INFORMATION = 1e-6  # a slot with less counts as a fraction of an observed slot
_MAX_NEWTON_STEP = 2.0
_MAX_LOG_MULTIPLIER = 50.0


@jit_kernel
def update_multipliers(multipliers: Floats, gradient: Floats, information: Floats) -> None:
    """Take one smoothed Newton step on `multipliers` in place, and normalize the first to 1.

    `gradient` and `information` are the log-likelihood's first and negated second derivative by
    each log multiplier, in comparisons. Their last cell is that of the no-choice item.
    """
    slot_count, total_information = len(multipliers), information.sum()
    estimates, precisions = np.log(multipliers), np.zeros(slot_count)
    for slot in range(slot_count):
        if information[slot] > 0:
            # The slots of a set compete, so the diagonal understates the information of a
            # contrast: by half for two slots.
            share = min(information[slot] / total_information, 0.5)
            precisions[slot] = information[slot] / (1 - share)
        precisions[slot] = max(precisions[slot], abs(gradient[slot]) / _MAX_NEWTON_STEP)
        if precisions[slot] > 0:
            estimates[slot] += gradient[slot] / precisions[slot]
    if not information[:slot_count].sum() > 0:
        multipliers[:] = 1.0
        return
    smoothed = smooth_estimates(estimates, precisions)
    full_fit_information = compute_full_fit_information(information[:slot_count])
    for slot in range(slot_count):
        fraction = min(information[slot] / full_fit_information, 1.0) ** 2
        smoothed[slot] += fraction * (estimates[slot] - smoothed[slot])
        log_multiplier = smoothed[slot] - smoothed[0]
        log_multiplier = min(max(log_multiplier, -_MAX_LOG_MULTIPLIER), _MAX_LOG_MULTIPLIER)
        multipliers[slot] = np.exp(log_multiplier)


@jit_kernel
def compute_full_fit_information(information: Floats) -> float:
    """Compute the information from which a slot is not smoothed, given that of each slot."""
    observed_count = 0.0
    for value in information:
        observed_count += min(value / _OBSERVED_INFORMATION, 1.0)
    return 1 + _FULL_FIT_INFORMATION * max(observed_count - 2, 0.0)


@jit_kernel
def smooth_estimates(estimates: Floats, precisions: Floats) -> Floats:
    """Compute the posterior mean, given independent Gaussian `estimates` with `precisions`."""
    slot_count = len(estimates)
    log_slots = np.log(np.arange(1.0, slot_count + 1))
    means, gains = np.empty((2, slot_count)), np.empty(slot_count)
    total, total_weight, max_log_evidence = np.zeros(slot_count), 0.0, -np.inf
    for walk_variance in _WALK_VARIANCES:
        walk_log_evidence, drift_gradient, drift_information = _run_kalman_smoother(
            estimates, precisions, log_slots, walk_variance, means, gains
        )
        for drift_variance in _DRIFT_VARIANCES:
            drift = drift_gradient / (drift_information + 1 / drift_variance)
            log_evidence = walk_log_evidence + drift * drift_gradient / 2
            log_evidence -= np.log1p(drift_information * drift_variance) / 2
            rescale = np.exp(min(max_log_evidence - log_evidence, 0.0))
            max_log_evidence = max(max_log_evidence, log_evidence)
            weight = np.exp(log_evidence - max_log_evidence)
            total_weight = rescale * total_weight + weight
            for slot in range(slot_count):
                mean = means[0, slot] + drift * (log_slots[slot] - means[1, slot])
                total[slot] = rescale * total[slot] + weight * mean
    return total / total_weight


@jit_internal
def _run_kalman_smoother(
    estimates: Floats,
    precisions: Floats,
    log_slots: Floats,
    walk_variance: float,
    means: Floats,
    gains: Floats,
) -> tuple[float, float, float]:
    """Smooth `estimates` and `log_slots` into the two rows of `means`, under a walk with no drift.

    Return the log marginal likelihood, up to a constant, and its first and negated second
    derivative by the drift. The walk's level has a flat prior. `gains` is scratch space.
    """
    precision = estimate_mean = log_slot_mean = 0.0
    log_evidence = drift_gradient = drift_information = 0.0
    for slot in range(len(estimates)):
        if slot:
            step_variance = walk_variance * (log_slots[slot] - log_slots[slot - 1])
            gains[slot] = 1 / (1 + precision * step_variance)
            precision *= gains[slot]
            log_evidence += np.log(gains[slot]) / 2
        if precisions[slot] > 0:
            gain = precisions[slot] / (precision + precisions[slot])
            estimate_error = estimates[slot] - estimate_mean
            log_slot_error = log_slots[slot] - log_slot_mean
            log_evidence -= gain * precision * estimate_error**2 / 2
            drift_gradient += gain * precision * estimate_error * log_slot_error
            drift_information += gain * precision * log_slot_error**2
            estimate_mean += gain * estimate_error
            log_slot_mean += gain * log_slot_error
            precision += precisions[slot]
        means[0, slot], means[1, slot] = estimate_mean, log_slot_mean
    for slot in range(len(estimates) - 1, 0, -1):
        for row in range(2):
            means[row, slot - 1] += gains[slot] * (means[row, slot] - means[row, slot - 1])
    return log_evidence - np.log(precision) / 2, drift_gradient, drift_information
