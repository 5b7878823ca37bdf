"""The solver of a board with features, teams or Davidson draws: damped Newton steps.

These terms couple parameters that no chain of wins links, such as two teammates, or a coefficient
and the items that it correlates with. Sweeps hardly move along such directions, so their step says
little about the error. A Newton step is the error, to second order.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.common.errors import DisconnectedError
from streamrank.model import identification
from streamrank.model.identification import Identification
from streamrank.model.likelihood import Derivatives, Likelihood, ParameterLayout
from streamrank.model.linear_system import InformationSystem, get_diagonal
from streamrank.model.posterior import Point, Posterior
from streamrank.model.problem import INTERCEPT_PRIOR
from streamrank.model.rates import MAX_ITEM_WEIGHT
from streamrank.model.solvers.hyperparameters import HyperparameterIteration
from streamrank.model.solvers.iteration import BatchSolver

_PASSES_PER_ITERATION = 25  # of conjugate gradients, between two checks of the deadline
_MIN_FORCING, _MAX_FORCING = 1e-3, 0.03  # the relative residual at which a step is taken
_MAX_DIAGONAL_STEP = 2.0  # a parameter whose own Newton step is larger is damped
_MIN_BOUND_FRACTION = 1e-9  # of the diagonal; the least curvature assumed in any direction
_MAX_BACKTRACKS = 40
_MAX_SCORE = np.log(MAX_ITEM_WEIGHT)
_ROUNDING_ERROR = 1e-11  # relative, of the objective
_STALL_STEPS = 150  # without a reduction of the error by a tenth
_FIRST_DIVERGENCE_TEST, _DIVERGENCE_DISTANCE = 12, 50.0  # in Newton steps, and in log units


class TermProblem(NamedTuple):
    layout: ParameterLayout
    prior: float  # in comparisons; the starting value if it is automatic
    variance_ratio: float | None = None  # κ of `AutoPriorBlock`, if the prior is automatic


class UndeterminedScoresError(DisconnectedError):
    """With no prior, the scores of `nodes` are not unique or, if `is_unbounded`, not finite."""

    def __init__(self, nodes: Ints, is_unbounded: bool) -> None:
        super().__init__(f"with prior=0 the counts do not determine {len(nodes)} scores")
        self.nodes, self.is_unbounded = nodes, is_unbounded


class NewtonSolver(BatchSolver):
    """Solves one board from the starting point `parameters`. It can resume at any iteration."""

    iteration_limit = 2000

    def __init__(self, likelihood: Likelihood, problem: TermProblem, parameters: Floats) -> None:
        layout = self._layout = problem.layout
        super().__init__(np.array([layout.node_count > 0]))
        self.parameters, self.prior = parameters.copy(), problem.prior
        self.identification = Identification({}, {})
        self._likelihood, self._posterior = likelihood, Posterior(likelihood, layout, problem.prior)
        self._is_free = np.ones(layout.size, np.bool_)
        self._is_free[layout.slots] = False
        self._units = np.ones(layout.size)  # converts each parameter's error to log units
        self._bound_fractions = np.full(layout.size, _MIN_BOUND_FRACTION)
        self._may_free_slots = layout.slot_count > 1
        self._hyperparameters = None
        if layout.slot_count > 1 or problem.variance_ratio is not None:
            variance_ratio = problem.variance_ratio
            self._hyperparameters = HyperparameterIteration(likelihood, layout, variance_ratio)
        self._tol, self._step_count = 0.0, 0
        self._iterations: Iterator[float] | None = None

    def _run_iteration(self, active: Ints, tol: float) -> None:
        self._tol, progress, previous = tol, self._progress[0], self.parameters
        self._iterations = self._iterations or self._iterate_errors()
        with np.errstate(over="ignore", invalid="ignore"):  # the line search rejects such points
            error = next(self._iterations, None)
        progress["iterations"] += 1
        if error is not None:
            progress["error"], progress["converged"] = error, error <= tol
        if progress["error"] < 0.9 * progress["progress_error"]:
            progress["progress_error"] = progress["error"]
            progress["progress_iteration"] = self._step_count
        is_stalled = self._step_count - progress["progress_iteration"] > _STALL_STEPS
        progress["stalled"] = (is_stalled or error is None) and not progress["converged"]
        progress["residual"] = abs(self.parameters - previous)[self._layout.nodes].mean() / 2
        if progress["converged"] or progress["stalled"]:
            self._iterations = None  # the generator refers to this object, and so to the rows

    def _iterate_errors(self) -> Iterator[float]:
        """Yield the estimated error after each iteration. Return if no step is an improvement."""
        point, error, outer = self._find_starting_point(), 1.0, self._hyperparameters
        self._progress["error"], outer_start = error, point.parameters
        while True:
            tol = min(max(self._tol / 10, outer.step / 100), 0.01) if outer else self._tol
            step, error = yield from self._compute_step(point, error, tol)
            self._step_count += 1
            if error <= tol and not outer:
                self.parameters = point.parameters + step
                self._add_weak_features(point)
                yield error
                return
            if not self.prior and self._step_count >= _FIRST_DIVERGENCE_TEST:
                self._require_bounded(point, step)
            if (next_point := self._search_line(point, step)) is None:
                return
            point, self.parameters = next_point, next_point.parameters
            if not outer or error > tol:
                yield max(error, outer.error if outer else 0.0, 2 * self._tol)
            elif self._may_free_slots and outer.select_slot_method(point):
                self._is_free[self._layout.slots][1:] = not outer.updates_slots
                yield max(outer.error, 2 * self._tol)
            else:
                log_multipliers, prior = outer.compute_next_values(point, self.prior)
                distance = self._measure_step(point.parameters - outer_start)
                if max(outer.error, distance) <= self._tol:
                    self._add_weak_features(point)
                yield max(outer.error, distance)
                outer_start = point.parameters
                point = self._set_hyperparameters(point, log_multipliers, prior)

    def _find_starting_point(self) -> Point:
        """Find the free parameters, and return the better of the given point and the origin."""
        layout, posterior, origin = self._layout, self._posterior, None
        zeros = np.zeros(layout.size)
        if layout.feature_count or not self.prior:
            derivatives = self._likelihood.compute_derivatives(zeros)
            if layout.feature_count:
                self._select_features(derivatives)
            if not self.prior:
                self._select_nodes(derivatives)
            origin = posterior.add_priors(zeros, derivatives)
        if origin and not self.parameters.any():
            return origin
        point = posterior.evaluate_point(self.parameters)
        if origin and not point.value >= origin.value:
            self.parameters = zeros
            return posterior.evaluate_point(zeros)
        return point

    def _select_features(self, origin: Derivatives) -> None:
        layout, span, has_prior = self._layout, self._layout.features, self.prior > 0
        analysis = identification.analyze_features(self._likelihood, origin, layout, has_prior)
        self.identification, self._is_free[span] = analysis.identification, analysis.is_free
        self.parameters[span] *= analysis.is_free
        precisions = identification.compute_feature_precisions(analysis.squared_scales)
        self._posterior.precisions[span] = precisions
        # The error of a coefficient counts in its own units, as far as precision allows, and in
        # those of the utility.
        scales = np.sqrt(analysis.squared_scales)
        self._units[span] = np.clip(1.0, scales, 100 * scales)
        self._bound_fractions[span] = max(analysis.independent_fraction / 10, _MIN_BOUND_FRACTION)

    def _select_nodes(self, origin: Derivatives) -> None:
        """With no prior, fix the level if it is arbitrary, and require the rest to be unique."""
        likelihood, count = self._likelihood, self._layout.node_count
        is_identified = identification.is_level_identified(likelihood, origin, count)
        self.identification = self.identification._replace(is_level_identified=is_identified)
        self._is_free[origin.diagonal[:count].argmax()] = is_identified
        if is_identified and self._layout.no_choice_node >= 0:  # otherwise it is only the level
            self._posterior.pseudo_counts[self._layout.no_choice_node] = INTERCEPT_PRIOR
        is_free_node = self._is_free & (np.arange(self._layout.size) < count)
        if len(nodes := identification.find_undetermined_nodes(likelihood, origin, is_free_node)):
            raise UndeterminedScoresError(nodes, False)
        if self._may_free_slots:  # not if items keep their slots, which makes the system singular
            is_free_node[self._layout.slots][1:] = True
            undetermined = identification.find_undetermined_nodes(likelihood, origin, is_free_node)
            self._may_free_slots = not len(undetermined)

    def _compute_step(
        self, point: Point, previous_error: float, tol: float
    ) -> Generator[float, None, tuple[Floats, float]]:
        """Return the Newton step and the error of `point`. Yield during a long computation.

        A small step may omit a direction of low curvature. So it counts as the error only when the
        residual is small relative to the prior, which bounds the curvature from below.
        """
        diagonal = get_diagonal(point.derivatives) + point.prior_information
        damping = np.maximum(abs(point.gradient) / _MAX_DIAGONAL_STEP - diagonal, 0.0)
        damping[self._layout.features] = 0.0
        extra_diagonal = point.prior_information + damping
        system = InformationSystem(
            self._likelihood, point.derivatives, extra_diagonal, self._is_free
        )
        bounds = np.maximum(point.prior_information, self._bound_fractions * diagonal) + 1e-300
        forcing = min(max(previous_error, _MIN_FORCING), _MAX_FORCING)
        for pass_count, iterate in enumerate(system.iterate_solutions(point.gradient), 1):
            error = self._measure_step(iterate.solution)
            is_unresolved = False
            if error <= tol:
                error = max(error, self._measure_step(iterate.residual / bounds))
                is_unresolved = error > tol
            if iterate.relative_residual <= forcing and not is_unresolved:
                break
            if not pass_count % _PASSES_PER_ITERATION:
                if not self._step_count:  # a solve of one iteration must also improve the point
                    break
                yield max(previous_error, error, 2 * self._tol)
        return iterate.solution, error

    def _measure_step(self, step: Floats) -> float:
        return float(abs(step * self._units).max())

    def _search_line(self, point: Point, step: Floats) -> Point | None:
        """Shorten `step` until the objective increases. Return None if it never does."""
        slope, length = float((point.gradient * step)[self._is_free].sum()), 1.0
        noise = _ROUNDING_ERROR * abs(point.value)
        for _ in range(_MAX_BACKTRACKS):
            parameters = point.parameters + length * step
            if not abs(parameters[self._layout.nodes]).max() < _MAX_SCORE:
                length /= 4
                continue
            candidate = self._posterior.evaluate_point(parameters)
            gain = candidate.value - point.value
            if gain >= 0.1 * length * slope - noise:
                return candidate
            ratio = length * slope / (2 * (length * slope - gain))  # the maximum of a parabola
            length *= min(ratio, 0.5) if ratio > 0.1 else 0.1
        return None

    def _require_bounded(self, point: Point, step: Floats) -> None:
        """Raise if the likelihood does not fall along the scores' `step`, even at a distance."""
        nodes = self._layout.nodes
        if (size := abs(step[nodes]).max()) < 0.1:
            return
        parameters = point.parameters.copy()
        parameters[nodes] += _DIVERGENCE_DISTANCE / size * step[nodes]
        gradient = self._likelihood.compute_derivatives(parameters).gradient
        if gradient[nodes] @ step[nodes] / size >= -_ROUNDING_ERROR * abs(point.value):
            offsets = abs(step[nodes] - np.quantile(step[nodes], 0.5, method="lower"))
            raise UndeterminedScoresError(np.flatnonzero(offsets >= offsets.max() / 10), True)

    def _set_hyperparameters(self, point: Point, log_multipliers: Floats, prior: float) -> Point:
        if prior != self.prior:
            self._posterior.set_prior(prior)
        self.prior = prior
        if np.array_equal(log_multipliers, point.parameters[self._layout.slots]):
            return self._posterior.add_priors(point.parameters, point.derivatives)
        self.parameters = point.parameters.copy()
        self.parameters[self._layout.slots] = log_multipliers
        return self._posterior.evaluate_point(self.parameters)

    def _add_weak_features(self, point: Point) -> None:
        span, current = self._layout.features, self.identification
        precisions, is_free = self._posterior.precisions[span], self._is_free[span]
        weak = identification.find_weak_features(point.derivatives.block, precisions, is_free)
        self.identification = current._replace(prior_determined=weak | current.prior_determined)
