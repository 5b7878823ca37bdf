"""Variances on a large board, from matrix products alone.

A parameter's error conditional on all the others is known exactly, so only the remainder is sampled
(Sidén, Lindgren, Bolin and Villani, 2018). The seed is fixed, so the result is deterministic.
"""

from collections.abc import Callable

import numpy as np

from streamrank.common.array_types import Floats
from streamrank.common.jit import jit_fastmath
from streamrank.model.covariance_sketch import CovarianceSketch
from streamrank.model.information import MatrixLayout
from streamrank.model.information_matrix import InformationMatrix
from streamrank.model.lanes import LANES, allocate_aligned_rows

_TARGET_PRECISION = 0.035  # relative standard deviation of a sampled `se`, for 98% of items
_MAX_SAMPLES = 512
_ENERGY_TOLERANCE = 0.02 * LANES  # the error, in the energy norm, at which conjugate gradients stop
_COLUMN_SCALE = 30.0  # of a unit right-hand side, so that its variance is correct to 0.1%
# Lower bounds on the prior's fraction of the diagonal, for the stopping rule.
_MIN_NODE_ANCHOR, _MIN_SHARED_ANCHOR = 1e-9, 1e-4


class VarianceSampler:
    def __init__(
        self,
        jacobian: InformationMatrix,
        variance_matrix: InformationMatrix,
        diagonal: Floats,
        layout: MatrixLayout,
    ) -> None:
        """`diagonal` is that of `jacobian`."""
        self._jacobian, self._variance_matrix, self._layout = jacobian, variance_matrix, layout
        self._diagonal, self._is_sandwich = diagonal, variance_matrix is not jacobian
        self._variances = variance_matrix.compute_diagonal() if self._is_sandwich else diagonal
        # Each mode of a sample has energy 1, and a residual r bounds its error by Σ r² / anchor.
        is_node = np.arange(layout.size) < layout.node_count
        min_anchor = np.where(is_node, _MIN_NODE_ANCHOR, _MIN_SHARED_ANCHOR) * diagonal
        ratios = np.where(self._variances > 0, diagonal / self._variances, 1.0)
        self._residual_weights = ratios / np.maximum(jacobian.anchor, min_anchor)

    def sample_variances(
        self, compute_mean_weights: Callable[[Floats], Floats], sketch: CovarianceSketch
    ) -> Floats:
        """Estimate every variance from solutions for random right-hand sides with covariance V.

        `compute_mean_weights` maps the nodes' variances to their weights in the mean score. The
        samples are added to `sketch`.
        """
        rng, diagonal, nodes = (
            np.random.default_rng(0),
            self._diagonal,
            slice(self._layout.node_count),
        )
        sums, squares, sample_count = np.zeros(len(diagonal)), np.zeros(len(diagonal)), 0
        conditional_variances = self._variances / diagonal**2
        exact_part = conditional_variances.copy()
        while True:
            noise = self._variance_matrix.sample_noise(rng)
            conditional = noise / diagonal[:, None]
            errors = self._solve_columns(noise)
            if not sample_count:
                mean_weights = compute_mean_weights(dot_rows(errors, errors)[nodes] / LANES)
                exact_part[nodes] *= 1 if self._is_sandwich else 1 - 2 * mean_weights
            errors[nodes] -= mean_weights @ errors[nodes]
            errors -= conditional
            sketch.add_samples(errors[nodes], conditional_variances[nodes])
            remainders = errors * (errors + 2 * conditional) if self._is_sandwich else errors**2
            sums += remainders.sum(axis=1)
            squares += dot_rows(remainders, remainders)
            sample_count += LANES
            estimate = exact_part + sums / sample_count
            deviations = np.sqrt(np.maximum(squares - sums**2 / sample_count, 0)) / sample_count
            is_imprecise = deviations / (2 * abs(estimate)) > _TARGET_PRECISION
            if is_imprecise[nodes].mean() <= 0.02 or sample_count >= _MAX_SAMPLES:
                return np.maximum(estimate, exact_part / 4)

    def solve_shared_variances(self) -> Floats:
        """Compute the variances of the first parameters after the nodes, without sampling.

        Those are all coefficients, the tie intercept, and the slots that fill the last LANES.
        """
        layout, results = self._layout, [np.zeros(0)]
        end = min(max(layout.slot_offset + 1, layout.node_count + 1), layout.size)
        for start in range(layout.node_count, end, LANES):
            scales = _COLUMN_SCALE * np.sqrt(self._diagonal[start : start + LANES])
            columns = np.zeros((layout.size, LANES))
            np.fill_diagonal(columns[start:, : len(scales)], scales)
            solution = self._solve_columns(columns)
            self._variance_matrix.multiply_vectors(solution, columns)
            results.append(np.einsum("ij,ij->j", solution, columns)[: len(scales)] / scales**2)
        return np.concatenate(results)

    def _solve_columns(self, residual: Floats) -> Floats:
        """Solve by conjugate gradients, preconditioned by the diagonal. Overwrites `residual`."""
        diagonal = self._diagonal
        solution, image, direction = (allocate_aligned_rows(len(diagonal)) for _ in range(3))
        np.divide(residual, diagonal[:, None], out=direction)
        lane_state = np.zeros((3, LANES))
        lane_state[0] = np.einsum("ij,ij->j", residual, direction)
        vectors = solution, residual, direction, image
        for _ in range(4 * len(diagonal)):
            self._jacobian.multiply_vectors(direction, image)
            error_energy = _take_step(vectors, diagonal, self._residual_weights, lane_state)
            if not error_energy > _ENERGY_TOLERANCE:
                break
        return solution


def dot_rows(left: Floats, right: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", left, right))


@jit_fastmath
def _take_step(
    vectors: tuple[Floats, ...], diagonal: Floats, residual_weights: Floats, lane_state: Floats
) -> float:
    """Take one conjugate gradient step in every lane. Return a bound on the error's energy."""
    solution, residual, direction, image = vectors
    norms, steps, new_norms = lane_state[0], lane_state[1], lane_state[2]
    lane_count = lane_state.shape[1]
    for lane in range(lane_count):
        steps[lane] = new_norms[lane] = 0.0
    for node in range(len(diagonal)):
        for lane in range(lane_count):
            steps[lane] += direction[node, lane] * image[node, lane]
    for lane in range(lane_count):
        steps[lane] = norms[lane] / steps[lane] if norms[lane] else 0.0
    error_energy = 0.0
    for node in range(len(diagonal)):
        inverse, weight = 1 / diagonal[node], residual_weights[node]
        for lane in range(lane_count):
            solution[node, lane] += steps[lane] * direction[node, lane]
        for lane in range(lane_count):
            residual[node, lane] -= steps[lane] * image[node, lane]
            new_norms[lane] += residual[node, lane] ** 2 * inverse
            error_energy += residual[node, lane] ** 2 * weight
    for lane in range(lane_count):
        steps[lane] = new_norms[lane] / norms[lane] if norms[lane] else 0.0
        norms[lane] = new_norms[lane]
    for node in range(len(diagonal)):
        inverse = 1 / diagonal[node]
        for lane in range(lane_count):
            previous = steps[lane] * direction[node, lane]
            direction[node, lane] = residual[node, lane] * inverse + previous
    return error_energy
