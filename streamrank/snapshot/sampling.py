"""The posterior variances for Thompson sampling, and the predicted click rate."""

import numpy as np

from streamrank.common.array_types import Floats

_MIN_PRIOR = 0.01  # keeps the variance of an unseen item finite when `prior` is 0


def compute_prior_variance(prior: float) -> float:
    """Compute the variance of a score under the prior alone, in the approximation of `se`."""
    return 2 / max(prior, _MIN_PRIOR)


def compute_click_rates(scores: Floats, no_choice_score: float) -> Floats:
    """Compute the probability of a click on each item, when it is shown alone in the first slot."""
    return np.exp(scores - np.logaddexp(scores, no_choice_score))


def estimate_variances(
    se: Floats, comparisons: Floats, click_rates: Floats | None, prior: float
) -> Floats:
    """Estimate each score's variance, for sampling the scores independently.

    `se` is relative to the mean score, whose variance comes mostly from rarely compared items. That
    part is common to all items and does not affect their order, so it is subtracted. It is
    estimated as the excess of `se`² over the lower bound, for the item with the lowest bound.

    The bound is the inverse of the item's maximum information, and is the result where `se` is NaN.
    `click_rates` are those in the best slot, or None without `no_choice`.
    """
    if click_rates is None:
        # A comparison has an information of at most 1/4, and it also locates the other items.
        information = comparisons / 4 / (1 - 1 / max(len(se), 2))
    else:
        probabilities = click_rates.clip(max=0.5)
        information = comparisons * probabilities * (1 - probabilities)
    bounds = 1 / (information + 1 / compute_prior_variance(prior))
    if not (has_se := ~np.isnan(se)).any():
        return bounds
    reference = np.where(has_se, bounds, np.inf).argmin()
    common_variance = max(se[reference] ** 2 - bounds[reference], 0.0)
    return np.asarray(np.fmax(se**2 - common_variance, bounds))
