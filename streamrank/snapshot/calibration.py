"""The shrinkage of a forecast for the uncertainty of the strengths, under `half_life = "auto"`."""

from typing import Any

import numpy as np


def compute_calibration_factor(mean_variance: Any) -> Any:
    """Return the factor of each side's Σ (score + offset), given the mean of the sides' variances.

    For two sides this is MacKay's approximation of a logistic function's mean under a Gaussian.
    """
    return 1 / np.sqrt(1 + np.pi / 4 * mean_variance)
