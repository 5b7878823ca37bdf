"""Spectral gaps of the paper's chains, for a connected design and given true weights.

In the model's chain, P_ij = (1/d_i) Σ w_j / w(S) over the sets that hold both. It is reversible,
so I − P is similar to a symmetric matrix, whose product with a vector is one pass over the sets.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, eigsh, lobpcg

from streamrank.common.array_types import Floats
from streamrank.model.paper.design import ComparisonDesign

_MAX_DENSE_SIZE = 20  # iterative eigensolvers need more nodes than this
_TOLERANCE = 1e-3  # of the residual, relative to the eigenvalue
_RESOLUTION = 1e-13  # a smaller gap is lost in rounding
_ITERATION_LIMITS = (20, 40, 80, 160, 320, 640, 1280)  # each run tightens the tolerance


class SpectralGap(NamedTuple):
    value: float
    converged: bool  # if not, the gap is at most `value`
    mode: Floats  # the slowest eigenvector, with a value per node


def compute_asr_gap(design: ComparisonDesign, weights: Floats) -> SpectralGap:
    """Compute μ(P). No eigenvalue of P is negative."""
    return _Laplacian(design, weights, lambda _: design.degrees).compute_gap()


def compute_rc_gap(design: ComparisonDesign, weights: Floats) -> SpectralGap:
    """Compute μ(P_RC). Its self-loops are at least those of P, so no eigenvalue is negative."""
    return _Laplacian(design, weights, lambda _: design.degrees.max()).compute_gap()


def compute_lsr_gap(design: ComparisonDesign, weights: Floats) -> SpectralGap:
    """Compute the gap of LSR's undamped chain: 0 if that is periodic."""
    laplacian = _Laplacian(design, weights, np.max)
    gap = laplacian.compute_gap()
    return gap._replace(value=min(gap.value, max(2 - laplacian.compute_max_eigenvalue(), 0.0)))


class _Laplacian:
    """I − P in its symmetric form. `get_divisors` maps the rows' outflows to their divisors."""

    def __init__(
        self,
        design: ComparisonDesign,
        weights: Floats,
        get_divisors: Callable[[Floats], Floats | float],
    ) -> None:
        members, size, weights = design.members, design.size, weights / weights.max()
        set_rates = design.comparisons / design.set_sizes / (members @ weights)
        outflows = design.degrees - weights * (set_rates @ members)
        outflows = np.maximum(outflows, _RESOLUTION * design.degrees)
        divisor = get_divisors(outflows)
        factor = sp.diags_array(np.sqrt(set_rates)) @ members
        factor = factor @ sp.diags_array(np.sqrt(weights / divisor))
        transposed, diagonal = factor.T, (design.degrees / divisor)[:, None]

        def multiply_vectors(vectors: Floats) -> Floats:
            vectors = vectors.reshape(size, -1)
            return np.asarray(diagonal * vectors - transposed @ (factor @ vectors))

        self._size, self._multiply_vectors = size, multiply_vectors
        self._operator = LinearOperator(
            (size, size), multiply_vectors, matmat=multiply_vectors, dtype=float
        )
        self._preconditioner = sp.diags_array(divisor / outflows)
        self._stationary = np.sqrt(weights * divisor)

    def compute_gap(self) -> SpectralGap:
        """Compute the smallest eigenvalue other than the stationary distribution's 0."""
        if self._size <= _MAX_DENSE_SIZE:
            values, vectors = np.linalg.eigh(self._multiply_vectors(np.eye(self._size)))
            value, vector, converged = values[1], vectors[:, 1], True
        else:
            value, vector, converged = self._run_lobpcg()
        converged = bool(converged and value > _RESOLUTION)
        return SpectralGap(max(float(value), _RESOLUTION), converged, vector / self._stationary)

    def _run_lobpcg(self) -> tuple[float, Floats, bool]:
        vectors, value = np.random.default_rng(0).standard_normal((self._size, 1)), 0.01
        for max_iterations in _ITERATION_LIMITS:
            with warnings.catch_warnings(action="ignore"):  # lobpcg warns on reaching maxiter
                (value,), vectors = lobpcg(
                    self._operator,
                    vectors,
                    M=self._preconditioner,
                    Y=self._stationary[:, None],
                    tol=max(_TOLERANCE * value / 10, _RESOLUTION / 100),
                    maxiter=max_iterations,
                    largest=False,
                )
            residual = np.linalg.norm(self._multiply_vectors(vectors) - value * vectors)
            if converged := bool(residual <= _TOLERANCE * value):
                break
        return value, vectors[:, 0], converged

    def compute_max_eigenvalue(self) -> float:
        start = np.random.default_rng(0).standard_normal(self._size)
        return float(eigsh(self._operator, k=1, which="LA", v0=start, tol=_TOLERANCE / 10)[0][0])
