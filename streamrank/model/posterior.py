"""The objective of a board with terms: its log-likelihood plus the log density of its priors."""

from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Floats
from streamrank.model.likelihood import Derivatives, Likelihood, ParameterLayout
from streamrank.model.problem import INTERCEPT_PRIOR, compute_node_priors
from streamrank.model.rates import compute_anchor_information


class Point(NamedTuple):
    """The objective and its derivatives at `parameters`."""

    parameters: Floats
    value: float
    gradient: Floats
    prior_information: Floats  # diagonal
    derivatives: Derivatives  # of the likelihood alone


class Posterior:
    """Scores and intercepts have pseudo-counts against the anchor, and coefficients a Gaussian."""

    def __init__(self, likelihood: Likelihood, layout: ParameterLayout, prior: float) -> None:
        self._likelihood, self._layout = likelihood, layout
        self.pseudo_counts, self.precisions = np.zeros((2, layout.size))
        self.pseudo_counts[layout.features.stop :] = INTERCEPT_PRIOR
        self.set_prior(prior)

    def set_prior(self, prior: float) -> None:
        is_no_choice = np.arange(self._layout.node_count) == self._layout.no_choice_node
        self.pseudo_counts[self._layout.nodes] = compute_node_priors(prior, is_no_choice, True)

    def evaluate_point(self, parameters: Floats) -> Point:
        return self.add_priors(parameters, self._likelihood.compute_derivatives(parameters))

    def add_priors(self, parameters: Floats, derivatives: Derivatives) -> Point:
        """Build the point from the likelihood's `derivatives` at `parameters`."""
        counts, magnitudes = self.pseudo_counts, abs(parameters)
        odds, shrinkage = np.exp(-magnitudes), self.precisions * parameters
        penalties = counts * (magnitudes + 2 * np.log1p(odds)) + shrinkage * parameters / 2
        return Point(
            parameters,
            derivatives.log_likelihood - float(penalties.sum()),
            derivatives.gradient - counts * np.tanh(parameters / 2) - shrinkage,
            compute_anchor_information(odds, counts) + self.precisions,
            derivatives,
        )
