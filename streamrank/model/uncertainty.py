"""Standard errors of each score minus the mean score, and of the other fitted parameters.

The covariance is A⁻¹ V A⁻¹, where A is the Jacobian of the balance equations and V their variance.
Under "asr-mle" both are the information matrix. Under "asr" each set's term is multiplied by its
mean weight in A, and by the square of that in V. Draws that count as half wins reduce V. The prior
counts as data.

The mean excludes items whose scores the data leave almost undetermined, since their variance would
otherwise be added to that of every other item.
"""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Flags, Floats
from streamrank.model.covariance_sketch import SKETCH_ITEM_BYTES, CovarianceSketch
from streamrank.model.information_matrix import CovarianceInput, InformationMatrix
from streamrank.model.problem import INTERCEPT_PRIOR
from streamrank.model.rates import compute_anchor_information
from streamrank.model.sampled_variances import VarianceSampler, dot_rows
from streamrank.snapshot.covariance import ScoreCovariance

__all__ = ["CovarianceInput", "Uncertainty", "estimate_standard_errors", "estimate_uncertainty"]

MAX_EXACT_SIZE = 1500
# Fractions of the diagonal that are added to it, so that rounding never makes A singular.
_RIDGE, _SHARED_RIDGE = 1e-14, 1e-10
# Smoothing keeps the log multiplier of a rarely shown slot within about 2 of its neighbours'.
_MIN_SLOT_INFORMATION = 0.25
_MAX_VARIANCE_RATIO = 100.0  # see _compute_mean_weights


class Uncertainty(NamedTuple):
    """Standard errors are NaN where they are undefined or outside the floating-point range."""

    se: Floats  # of each node
    coefficient_se: Floats
    tie_se: float | None  # None unless "davidson", and in place of NaN
    slot_se: Floats  # of each log multiplier, so the first is 0; empty without position bias
    covariance: ScoreCovariance | None  # its slots are indices into the nodes

    def get_position_se(self, positions: tuple[float, ...] | None) -> tuple[float, ...] | None:
        """Return `slot_se`, or None unless it has a value for each of `positions`."""
        is_complete = positions and len(self.slot_se) == len(positions)
        return tuple(self.slot_se.tolist()) if is_complete and self.slot_se.max() >= 0 else None


def estimate_standard_errors(board: CovarianceInput, exact_size: int = MAX_EXACT_SIZE) -> Floats:
    """Compute each node's standard error, as `estimate_uncertainty` does."""
    return estimate_uncertainty(board, exact_size).se


def estimate_uncertainty(board: CovarianceInput, exact_size: int = MAX_EXACT_SIZE) -> Uncertainty:
    """Compute the standard errors of all parameters, and the covariance of the scores.

    The result is exact for up to `exact_size` nodes, and sampled beyond that.
    """
    layout = board.layout
    variances, covariance = np.full(layout.size, np.nan), None
    with np.errstate(all="ignore"):
        if board.in_mean.any():
            with suppress(np.linalg.LinAlgError):
                variances, covariance = _compute_variances(board, exact_size)
        errors = np.sqrt(variances / board.scale)
    errors[~np.isfinite(errors)] = np.nan
    se, coefficient_se, tie_se, slot_se = np.split(errors, np.cumsum(layout[:3]))
    coefficient_se[list(board.fixed_features)] = np.nan
    slot_se = np.append(0.0, slot_se)[: board.slot_count]
    tie_error = float(tie_se[0]) if layout.tie_count and tie_se[0] >= 0 else None
    return Uncertainty(se, coefficient_se.copy(), tie_error, slot_se, covariance)


def _compute_variances(board: CovarianceInput, exact_size: int) -> tuple[Floats, ScoreCovariance]:
    """Compute the variances in stored units, and the covariance in true units."""
    jacobian, variance_matrix = _build_matrices(board)
    node_count, exact_variances = len(board.weights), None
    if node_count <= exact_size:
        dense = jacobian.to_dense()
        diagonal = dense.diagonal().copy()
    else:
        diagonal = jacobian.compute_diagonal()
    is_unidentified = _find_constant_features(board, diagonal)
    diagonal += _add_regularization(board, jacobian, variance_matrix, diagonal)
    if node_count <= exact_size:
        np.fill_diagonal(dense, diagonal)
        matrix = _compute_covariance_matrix(dense, jacobian, variance_matrix, board)
        del dense
        exact_variances = np.where(is_unidentified, np.nan, matrix.diagonal())
        if 2 * node_count**2 <= max(board.max_covariance_bytes, SKETCH_ITEM_BYTES * node_count):
            return exact_variances, _condense_covariance(matrix, board)
    sampler = VarianceSampler(jacobian, variance_matrix, diagonal, board.layout)
    sketch = CovarianceSketch()
    variances = sampler.sample_variances(partial(_compute_mean_weights, board), sketch)
    covariance = sketch.build_covariance(~board.is_no_choice, board.scale)
    if exact_variances is not None:
        return exact_variances, covariance
    shared_variances = sampler.solve_shared_variances()
    variances[node_count:][: len(shared_variances)] = shared_variances
    return np.where(is_unidentified, np.nan, variances), covariance


def _build_matrices(board: CovarianceInput) -> tuple[InformationMatrix, InformationMatrix]:
    """Build A and V. If only draws occurred and there is no prior, V is that of decisive results.

    The sandwich would otherwise be 0, and claim certainty after a single draw.
    """
    jacobian, variance_matrix = board.build_matrices()
    if board.prior or variance_matrix is jacobian:
        return jacobian, variance_matrix
    if (variance_matrix.compute_diagonal() > _RIDGE * jacobian.compute_diagonal()).any():
        return jacobian, variance_matrix
    return board.build_matrices(discounts_draws=False)


def _find_constant_features(board: CovarianceInput, diagonal: Floats) -> Flags:
    """Return whether each parameter is the coefficient of a feature that never differs in a row."""
    is_constant, features = np.zeros(len(diagonal), np.bool_), board.layout.features
    is_constant[features] = ~(diagonal[features] > 0)
    return is_constant


def _add_regularization(
    board: CovarianceInput,
    jacobian: InformationMatrix,
    variance_matrix: InformationMatrix,
    diagonal: Floats,
) -> Floats:
    """Add the other parameters' priors to both matrices, and make `jacobian` non-singular.

    Return what was added to `diagonal`, which is that of `jacobian`.
    """
    layout, priors = board.layout, np.zeros(len(diagonal))
    nodes, shared = slice(layout.node_count), slice(layout.node_count, None)
    slots = slice(layout.slot_offset + 1, None)
    priors[_find_constant_features(board, diagonal)] = 1.0
    if board.tie_score is not None:
        tie_weight = float(np.exp(board.tie_score))
        priors[layout.tie_index] = compute_anchor_information(tie_weight, INTERCEPT_PRIOR)
    priors[slots] = np.maximum(_MIN_SLOT_INFORMATION - diagonal[slots] * board.scale, 1e-6)
    priors /= board.scale
    priors[shared] += _SHARED_RIDGE * diagonal[shared]
    if variance_matrix is not jacobian:
        variance_matrix.anchor[:] += priors
    priors[nodes] += _RIDGE * diagonal[nodes]
    if not (board.prior or jacobian.has_unequal_teams()):
        # Fix the arbitrary offset of the scores. Subtracting the mean removes it.
        priors[diagonal[nodes].argmax()] += diagonal[nodes].max()
    jacobian.anchor[:] += priors
    return priors


def _compute_mean_weights(board: CovarianceInput, variances: Floats) -> Floats:
    """Compute each node's weight in the mean score, given its variance relative to the anchor.

    The limit is a multiple of the largest of: 1; 0.1 / prior, since under a weak prior an item
    with one comparison has a variance of about 3 / prior; and the smallest variance, which bounds
    the part that all items share. With no prior, scores are centred on the mean of all items, so
    none is excluded.
    """
    included = board.in_mean
    if board.prior:
        variances = np.abs(variances) / board.scale  # rounding can negate a huge variance
        baseline = max(1.0, 0.1 / board.prior, variances[included].min())
        included = included & ~(variances > _MAX_VARIANCE_RATIO * baseline)
    return included / np.count_nonzero(included)


def _compute_covariance_matrix(
    dense: Floats,
    jacobian: InformationMatrix,
    variance_matrix: InformationMatrix,
    board: CovarianceInput,
) -> Floats:
    """Compute the covariance of all parameters, with centred scores. Overwrites `dense`, or A."""
    scaling, nodes = dense.diagonal() ** -0.5, slice(len(board.weights))
    dense *= scaling
    dense *= scaling[:, None]
    inverse: Floats = np.asarray(np.linalg.inv(dense), float)  # SciPy's holds the GIL
    inverse *= scaling
    inverse *= scaling[:, None]
    if variance_matrix is jacobian:
        mean_weights = _compute_mean_weights(board, inverse.diagonal()[nodes])
        inverse[nodes] -= mean_weights @ inverse[nodes]
        inverse[:, nodes] -= (inverse[:, nodes] @ mean_weights)[:, None]
        return inverse
    product = inverse @ variance_matrix.to_dense()
    mean_weights = _compute_mean_weights(board, dot_rows(product, inverse)[nodes])
    product[nodes] -= mean_weights @ product[nodes]
    inverse[nodes] -= mean_weights @ inverse[nodes]
    covariance: Floats = np.matmul(product, inverse.T, out=dense)
    np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), 0.0))  # V may be singular
    return covariance


def _condense_covariance(matrix: Floats, board: CovarianceInput) -> ScoreCovariance:
    """Compute the variance of the gap between every two items. Overwrites `matrix`."""
    items = np.flatnonzero(~board.is_no_choice)
    is_item = np.pad(~board.is_no_choice, (0, len(matrix) - len(board.weights)))
    is_stored = np.tri(len(matrix), k=-1, dtype=np.bool_) & is_item & is_item[:, None]
    # Each half is a difference within one column of the inverse, so rounding errors cancel.
    np.subtract(matrix.diagonal().copy(), matrix, out=matrix)
    gaps = matrix[is_stored]
    gaps += matrix.T[is_stored]
    gaps = np.maximum(gaps, 0.0, out=gaps) / board.scale
    return ScoreCovariance(items.astype(np.int32), gaps.astype(np.float32))
