"""SciPy implementations of the estimators at prior 1. `wins[i, j]` counts wins of i over j.

Each solver takes initial scores (or None) and a tolerance, and returns scores.
"""

from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator, bicgstab, cg
from scipy.special import expit


def count_wins(winners, losers, size):
    indices = winners.astype(np.int32), losers.astype(np.int32)
    return sp.csr_array((np.ones(len(winners)), indices), shape=(size, size))


def solve_power_method(wins, losses, start, tolerance):
    """Run the paper's Algorithm 1, with the anchor as an additional item."""
    size, win_totals = len(losses), wins.sum(axis=1)
    degrees = win_totals + losses + 2
    weights, anchor = np.ones(size), 1.0
    while True:
        updated = (wins @ weights + (win_totals + 1) * weights + anchor) / degrees
        anchor = (anchor + weights.mean()) / 2
        step, weights = np.abs(updated / weights - 1).max(), updated
        if step < tolerance:
            return np.log(weights / anchor)


def solve_bicgstab(wins, losses, start, tolerance):
    """Solve (I − D⁻¹ W) w = D⁻¹ 1 with D = diag(`losses` + 1), applying the scaling matrix-free."""
    scale = 1 / (losses + 1)
    system = LinearOperator(wins.shape, lambda w: w - scale * (wins @ w), dtype=float)
    initial = np.ones(len(scale)) if start is None else np.exp(start)
    weights, _ = bicgstab(system, scale, initial, rtol=tolerance, maxiter=5000)
    return np.log(np.maximum(weights, 1e-300))


class _PairLikelihood:
    def __init__(self, wins):
        self.wins, self.size = wins, wins.shape[0]
        self.lengths = np.diff(wins.indptr)

    def compute_margins(self, scores):
        return np.repeat(scores, self.lengths) - scores[self.wins.indices]

    def build_matrix(self, values):
        return sp.csr_array((values, self.wins.indices, self.wins.indptr), shape=self.wins.shape)

    def compute_gradient(self, scores, p_loss):
        residuals, ones = self.build_matrix(self.wins.data * p_loss), np.ones(self.size)
        return residuals.T @ ones - residuals @ ones + np.tanh(scores / 2)


def solve_lbfgs(wins, losses, start, tolerance):
    """Run L-BFGS in variables scaled by each item's game count, which halves its iterations."""
    model = _PairLikelihood(wins)
    units = 2 / np.sqrt(wins.sum(axis=1) + losses + 2)

    def compute_loss(scaled):
        scores = scaled * units
        odds = np.exp(-model.compute_margins(scores))
        value = wins.data @ np.log1p(odds) + 2 * np.logaddexp(scores / 2, -scores / 2).sum()
        return value, model.compute_gradient(scores, odds / (1 + odds)) * units

    initial = np.zeros(model.size) if start is None else start / units
    options = {"gtol": tolerance, "ftol": 0, "maxiter": 5000}
    return minimize(compute_loss, initial, jac=True, method="L-BFGS-B", options=options).x * units


def _multiply_hessian(diagonal, curvature, vector):
    return diagonal * vector - curvature @ vector - curvature.T @ vector


def solve_newton_cg(wins, losses, start, tolerance):
    """Run inexact Newton steps, each by Jacobi-preconditioned conjugate gradients."""
    model, ones = _PairLikelihood(wins), np.ones(len(losses))
    scores = np.zeros(model.size) if start is None else start.copy()
    while True:
        p_loss = expit(-model.compute_margins(scores))
        curvature = model.build_matrix(wins.data * p_loss * (1 - p_loss))
        diagonal = curvature @ ones + curvature.T @ ones + 0.5 / np.cosh(scores / 2) ** 2
        multiply = partial(_multiply_hessian, diagonal, curvature)
        hessian = LinearOperator(wins.shape, multiply, dtype=float)
        gradient = model.compute_gradient(scores, p_loss)
        forcing = np.clip(np.abs(gradient / diagonal).max(), 1e-3, 0.1)
        step, _ = cg(hessian, -gradient, rtol=forcing, M=sp.diags_array(1 / diagonal))
        scores += step.clip(-2, 2)
        if np.abs(step).max() < tolerance:
            return scores


PEERS = {
    "asr": {"SciPy bicgstab, scaled": solve_bicgstab},
    "asr-mle": {"SciPy L-BFGS, scaled": solve_lbfgs, "SciPy Newton-CG": solve_newton_cg},
}


def solve_reference(estimator, wins, start=None):
    if estimator == "asr":
        return solve_bicgstab(wins, wins.sum(axis=0), start, 1e-12)
    return solve_newton_cg(wins, wins.sum(axis=0), start, 1e-8)
