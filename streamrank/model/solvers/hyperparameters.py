"""The outer iteration of the Newton solver: slot multipliers and the prior's strength.

Neither maximizes the objective. Each is the fixed point of its block's update, so they are held
constant during Newton steps, and the sequence of their updates is accelerated. The exception is a
board with no smoothed slot: its multipliers maximize the objective, so Newton steps fit them.
"""

import numpy as np

from streamrank.common.array_types import Floats
from streamrank.model.likelihood import Likelihood, ParameterLayout
from streamrank.model.parameter_blocks import (
    MAX_AUTO_PRIOR,
    MIN_AUTO_PRIOR,
    PriorNodes,
    update_priors,
)
from streamrank.model.posterior import Point
from streamrank.model.problem import compute_node_priors
from streamrank.model.slot_smoothing import compute_full_fit_information, update_multipliers
from streamrank.model.solvers import anderson

_MIN_RELIABLE_UPDATES = 3  # before that, the ratio of error to step is unknown
_UNKNOWN_AMPLIFICATION = 1e6


class HyperparameterIteration:
    def __init__(
        self, likelihood: Likelihood, layout: ParameterLayout, variance_ratio: float | None
    ) -> None:
        """Create the iteration. `variance_ratio` is None unless the prior is automatic."""
        self._likelihood, self._layout, self._variance_ratio = likelihood, layout, variance_ratio
        starts = np.array([0, layout.slot_count + 1])
        self._anderson = anderson.create_anderson(starts, np.ones(1))
        self._anderson.segments["is_nonconvex"] = True
        self._update_count = 0
        self.updates_slots = layout.slot_count > 1  # otherwise Newton steps do
        self.step = self.error = 1.0  # of the last update, in log units

    def select_slot_method(self, point: Point) -> bool:
        """Set `updates_slots` to whether a slot is smoothed at `point`. Return if it changed."""
        information = point.derivatives.diagonal[self._layout.slots]
        is_smoothed = bool((information < compute_full_fit_information(information)).any())
        if is_smoothed == self.updates_slots:
            return False
        self.updates_slots, self._update_count, self.error = is_smoothed, 0, 1.0
        anderson.restart_segments(self._anderson, 0, 1.0)
        return True

    def compute_next_values(self, point: Point, prior: float) -> tuple[Floats, float]:
        """Return the next log multipliers and prior. `point` is the likelihood's last."""
        log_multipliers = point.parameters[self._layout.slots]
        values = np.append(np.exp(log_multipliers * self.updates_slots), prior or 1.0)
        image = values.copy()
        if self.updates_slots:
            update_multipliers(image[:-1], *self._get_slot_statistics(point))
        if self._variance_ratio is not None:
            image[-1] = self._compute_prior(point, prior, self._variance_ratio)
        anderson.advance_segments(self._anderson, np.zeros(1, np.int64), values, image)
        self._update_count += 1
        self.step = float(abs(self._anderson.step).max())
        self.error = float(self._anderson.segments["error"][0])
        if self._update_count < _MIN_RELIABLE_UPDATES:
            self.error = min(self.error * _UNKNOWN_AMPLIFICATION, max(self.error, 1.0))
        if self._variance_ratio is not None:
            prior = float(values[-1].clip(MIN_AUTO_PRIOR, MAX_AUTO_PRIOR))
        return np.log(values[:-1] / values[0]) if self.updates_slots else log_multipliers, prior

    def _get_slot_statistics(self, point: Point) -> tuple[Floats, Floats]:
        layout, derivatives = self._layout, point.derivatives
        no_choice = derivatives.diagonal[layout.no_choice_node] * (layout.no_choice_node >= 0)
        gradient, information = derivatives.gradient, derivatives.diagonal
        return gradient[layout.slots], np.append(information[layout.slots], no_choice)

    def _sum_opponent_scores(self, point: Point) -> Floats:
        """Compute the result of `sum_opponent_scores`: the off-diagonal information's product."""
        layout = self._layout
        if layout.no_choice_node >= 0:
            return np.zeros(layout.node_count)
        scores = np.append(point.parameters[layout.nodes], np.zeros(layout.slot_count))
        sums = point.derivatives.diagonal * scores - self._likelihood.multiply_vector(scores)
        return np.asarray(sums[layout.nodes])

    def _compute_prior(self, point: Point, prior: float, variance_ratio: float) -> float:
        layout, squares = self._layout, self._likelihood.sum_squared_curvatures()
        statistics = np.stack(
            [point.derivatives.diagonal[layout.nodes], squares, self._sum_opponent_scores(point)]
        )
        is_no_choice = np.arange(layout.node_count) == layout.no_choice_node
        nodes = PriorNodes(
            np.exp(point.parameters[layout.nodes]),
            compute_node_priors(prior, is_no_choice, True),
            ~is_no_choice,
            np.zeros(layout.node_count, np.int64),
        )
        priors = update_priors(statistics, nodes, np.array([prior]), np.array([variance_ratio]))
        return float(priors[0])
