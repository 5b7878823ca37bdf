"""Compresses samples of the scores' errors to a low-rank covariance, in bounded memory.

The factor has two halves. The first holds the principal components of the samples, which are the
modes that move many items together. The second is a random projection of all other components, so
the factor is unbiased even where the correlations are local and of high rank.
"""

import numpy as np

from streamrank.common.array_types import Flags, Floats
from streamrank.model.lanes import LANES
from streamrank.snapshot.covariance import ScoreCovariance

SKETCH_ITEM_BYTES = 4 * LANES + 8  # at most
# The samples of n uncorrelated items have singular values within a ratio of about 1 + 8 / √n.
_MIN_EIGENVALUE_RATIO = 1.25
_MIN_FACTOR_FRACTION = 0.05  # of an item's variance; below it the item is taken as uncorrelated


class CovarianceSketch:
    def __init__(self) -> None:
        self._rng, self._sample_count = np.random.default_rng(1), 0
        self._factor: Floats | None = None  # in units of `_scales`; None if there is no correlation
        self._scales, self._conditional_variances = np.zeros((2, 0))

    def add_samples(self, samples: Floats, conditional_variances: Floats) -> None:
        """Add LANES samples of each node's mean conditional on all the other parameters."""
        if not self._sample_count:
            self._initialize_factor(samples, conditional_variances)
        elif self._factor is not None and np.isfinite(samples).all():
            if self._factor.shape[1] == LANES:
                self._factor = np.pad(self._factor, ((0, 0), (0, LANES)))
            columns = np.hstack([self._factor[:, :LANES], samples / self._scales[:, None]])
            _, basis = np.linalg.eigh(columns.T @ columns)
            rotation, _ = np.linalg.qr(self._rng.normal(size=(LANES, LANES)))
            rotation *= self._rng.choice([-1, 1], (LANES, 1))  # QR alone has a non-zero mean
            self._factor[:, :LANES] = columns @ basis[:, LANES:]
            self._factor[:, LANES:] += columns @ (basis[:, :LANES] @ rotation)
        self._sample_count += LANES

    def _initialize_factor(self, samples: Floats, conditional_variances: Floats) -> None:
        scales = np.sqrt(conditional_variances + np.einsum("ij,ij->i", samples, samples) / LANES)
        scales[scales == 0] = 1.0
        factor = samples / scales[:, None]
        if np.isfinite(gram := factor.T @ factor).all():
            eigenvalues = np.linalg.eigvalsh(gram)
            if eigenvalues[-1] > _MIN_EIGENVALUE_RATIO * eigenvalues[0]:
                self._factor, self._scales = factor.astype(np.float32), scales
                self._conditional_variances = conditional_variances

    def build_covariance(self, is_item: Flags, scale: float) -> ScoreCovariance:
        """Build the covariance by node index. `scale` is the number of comparisons per count."""
        if self._factor is None:
            return ScoreCovariance(np.zeros(0, np.int32))
        multipliers = self._scales / np.sqrt(self._sample_count * scale)
        residuals = self._conditional_variances / scale
        shared = np.einsum("ij,ij->i", self._factor, self._factor) * multipliers**2
        is_stored = is_item & (shared > _MIN_FACTOR_FRACTION * (shared + residuals))
        nodes = np.flatnonzero(is_stored & (shared < float(np.finfo(np.float16).max) ** 2))
        return ScoreCovariance(
            nodes.astype(np.int32),
            factor=(self._factor[nodes] * multipliers[nodes, None]).astype(np.float16),
            residual_variances=residuals[nodes].astype(np.float32),
        )
