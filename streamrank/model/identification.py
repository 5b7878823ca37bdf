"""Which parameters the counts determine.

The rank of the information does not depend on the parameters, so it is tested where they are all
0. There no outcome is nearly certain, and a small eigenvalue means a linear dependence.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.model.likelihood import Derivatives, Likelihood, ParameterLayout
from streamrank.model.linear_system import InformationSystem

FEATURE_PRECISION = 1e-6  # of the Gaussian prior that keeps a separating coefficient finite
_MIN_RELATIVE_PRECISION, _MAX_RELATIVE_PRECISION = 1e-10, 4e-6
_MIN_INDEPENDENT_FRACTION = 1e-10  # of a feature's information; less is rounding error
_CLEARLY_INDEPENDENT_FRACTION = 0.05  # a rough solution suffices to confirm this much
_MIN_INFORMATION = 1e-280  # the inverse of less could overflow
_MAX_PRIOR_FRACTION = 0.01  # of a coefficient's precision


class Cause(Enum):
    """Why a feature is not identified. Each value completes a sentence about the feature."""

    CONSTANT = "has the same value on all sides of every event"
    COLLINEAR = "is a linear combination of other features"
    SLOTS = "is determined by the display slots, alone or with other features"
    ITEMS = "is determined by the items, alone or with other features"
    WEAK = "predicts outcomes perfectly, or is almost a linear combination of other features"


class Identification(NamedTuple):
    """The features that the counts do not determine, by index, and the state of the level."""

    redundant: dict[int, Cause]  # no estimate exists
    prior_determined: dict[int, Cause]  # an estimate exists only because of a prior
    # With no prior: sides differ in size, so adding a constant to all scores changes the fit.
    is_level_identified: bool = False

    @property
    def causes(self) -> dict[int, Cause]:
        return self.prior_determined | self.redundant


class FeatureAnalysis(NamedTuple):
    identification: Identification
    is_free: Flags  # false for the redundant features whose coefficients are held at 0
    squared_scales: Floats  # of each feature's differences between sides; 1 if it is not free
    independent_fraction: float  # the smallest eigenvalue of the features' scaled information


def compute_feature_precisions(squared_scales: Floats) -> Floats:
    """Compute each coefficient's prior precision, which is negligible at any feature scale."""
    limits = _MIN_RELATIVE_PRECISION * squared_scales, _MAX_RELATIVE_PRECISION * squared_scales
    return np.asarray(np.clip(FEATURE_PRECISION, *limits))


def analyze_features(
    likelihood: Likelihood, origin: Derivatives, layout: ParameterLayout, has_prior: bool
) -> FeatureAnalysis:
    """Find the dependent features. `origin` is the last result of `likelihood`, at 0."""
    count = layout.feature_count
    block = origin.block[:count, :count]
    diagonal = block.diagonal()
    is_free = diagonal > _MIN_INFORMATION
    redundant = dict.fromkeys(np.flatnonzero(~is_free).tolist(), Cause.CONSTANT)
    prior_determined: dict[int, Cause] = {}
    _remove_dependent(block, diagonal, is_free, Cause.COLLINEAR, redundant)
    if layout.slot_count:
        remainder = _eliminate_parameters(likelihood, origin, layout.slots, is_free, False)
        _remove_dependent(remainder, diagonal, is_free, Cause.SLOTS, redundant)
    sparse = slice(layout.sparse_count)
    remainder = _eliminate_parameters(likelihood, origin, sparse, is_free, has_prior)
    if has_prior:
        _remove_dependent(remainder, diagonal, is_free.copy(), Cause.ITEMS, prior_determined)
    else:
        _remove_dependent(remainder, diagonal, is_free, Cause.ITEMS, redundant)
    # A row of two equally likely sides gives a quarter of the squared difference.
    squared_scales = np.where(is_free, 4 * diagonal / max(origin.comparison_count, 1e-300), 1.0)
    fraction = _compute_min_eigenvalue(remainder, diagonal, is_free)
    identification = Identification(redundant, prior_determined)
    return FeatureAnalysis(identification, is_free, squared_scales, fraction)


def find_weak_features(block: Floats, precisions: Floats, is_free: Flags) -> dict[int, Cause]:
    """Find the coefficients that their prior shrinks, given the fitted information `block`."""
    indices = np.flatnonzero(is_free)
    matrix = block[np.ix_(indices, indices)] + np.diag(precisions[indices])
    scales = matrix.diagonal() ** -0.5
    variances = np.linalg.pinv(matrix * scales * scales[:, None]).diagonal() * scales**2
    is_weak = variances * precisions[indices] > _MAX_PRIOR_FRACTION
    return dict.fromkeys(indices[is_weak].tolist(), Cause.WEAK)


def is_level_identified(likelihood: Likelihood, origin: Derivatives, node_count: int) -> bool:
    """Return whether adding a constant to all scores changes the likelihood."""
    is_node = np.arange(len(origin.diagonal)) < node_count
    product = likelihood.multiply_vector(is_node.astype(float))
    return bool((abs(product) > 1e-10 * origin.diagonal)[is_node].any())


def find_undetermined_nodes(likelihood: Likelihood, origin: Derivatives, is_free: Flags) -> Ints:
    """Find the scores in `is_free` that can change with no effect on the likelihood.

    A random vector is recovered from its product with the information, except in the null space.
    """
    system = InformationSystem(likelihood, origin, np.zeros(len(is_free)), is_free)
    vector = np.random.default_rng(0).normal(size=len(is_free)) * is_free
    for _ in range(2):  # the second round reduces rounding errors, and keeps a null vector
        size = abs(vector).max()
        solution, _, relative_residual = system.solve_system(system.multiply_vector(vector), 1e-12)
        vector = vector - solution
        if relative_residual > 1e-12 or abs(vector).max() < 1e-6:
            return np.zeros(0, np.int64)
    return np.flatnonzero((abs(vector) > 1e-3 * size) & (abs(vector).max() > size / 2))


def _eliminate_parameters(
    likelihood: Likelihood, origin: Derivatives, span: slice, is_free: Flags, may_be_rough: bool
) -> Floats:
    """Compute the features' information that remains when the parameters in `span` are fitted."""
    count, sparse_count = len(is_free), len(origin.diagonal)
    is_eliminated = np.zeros(len(origin.gradient), np.bool_)
    is_eliminated[span] = True
    system = InformationSystem(likelihood, origin, np.zeros(len(is_eliminated)), is_eliminated)
    # Each direction changes one coefficient, and the other parameters so as to cancel its effect.
    directions, images = np.zeros((2, count, len(is_eliminated)))
    right_side = np.zeros(len(is_eliminated))
    for tolerance in (1e-3, 1e-8) if may_be_rough and origin.matrix is None else (1e-8,):
        for feature in np.flatnonzero(is_free):
            right_side[:sparse_count] = -origin.border[:, feature]
            directions[feature] = system.solve_system(right_side, tolerance).solution
            directions[feature, sparse_count + feature] = 1.0
            images[feature] = system.multiply_vector(directions[feature])
        remainder: Floats = directions @ images.T
        fraction = _compute_min_eigenvalue(remainder, origin.block.diagonal(), is_free)
        if fraction > _CLEARLY_INDEPENDENT_FRACTION:
            break
    return remainder


def _compute_min_eigenvalue(matrix: Floats, diagonal: Floats, is_free: Flags) -> float:
    indices = np.flatnonzero(is_free)
    scales = diagonal[indices] ** -0.5
    scaled = matrix[np.ix_(indices, indices)] * scales * scales[:, None]
    return float(np.linalg.eigvalsh(scaled).min(initial=1.0))


def _remove_dependent(
    matrix: Floats, diagonal: Floats, is_free: Flags, cause: Cause, causes: dict[int, Cause]
) -> None:
    """Clear `is_free` for each feature that depends on earlier ones in `matrix`.

    Add it to `causes`, with the earlier features that it depends on.
    """
    indices = np.flatnonzero(is_free)
    scales = diagonal[indices] ** -0.5
    scaled = matrix[np.ix_(indices, indices)] * scales * scales[:, None]
    basis: list[int] = []
    for position, index in enumerate(indices.tolist()):
        weights = np.linalg.solve(scaled[np.ix_(basis, basis)], scaled[basis, position])
        fraction = scaled[position, position] - weights @ scaled[basis, position]
        if fraction > _MIN_INDEPENDENT_FRACTION:
            basis.append(position)
            continue
        is_free[index] = False
        for involved in [*indices[basis][abs(weights) > 1e-5].tolist(), index]:
            causes.setdefault(involved, cause)
