"""Linear systems in the information matrix: dense on a small board, otherwise iterative."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Flags, Floats
from streamrank.common.jit import jit_fastmath
from streamrank.model.likelihood import Derivatives, Likelihood

_RIDGE = 1e-14  # of the diagonal, so that rounding never makes the matrix singular
_BLOCK_RIDGE = 1e-12  # the same for the preconditioner


class Iterate(NamedTuple):
    """An approximate solution. The next iterate overwrites its arrays."""

    solution: Floats
    residual: Floats
    relative_residual: float  # in the preconditioner's norm; 0 if the solution is exact


class InformationSystem:
    """The information plus `extra_diagonal`, restricted to the parameters in `is_free`.

    `derivatives` must be the last result of `likelihood`.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        derivatives: Derivatives,
        extra_diagonal: Floats,
        is_free: Flags,
    ) -> None:
        self._likelihood, self._derivatives = likelihood, derivatives
        diagonal = get_diagonal(derivatives)
        self._extra_diagonal = extra_diagonal + _RIDGE * diagonal
        diagonal += self._extra_diagonal
        self._is_free = is_free = is_free & (diagonal > 0)
        self._scales = np.where(is_free, diagonal, np.inf) ** -0.5

    def multiply_vector(self, vector: Floats) -> Floats:
        """Multiply `vector` by the information alone, with no restriction."""
        derivatives, split = self._derivatives, len(self._derivatives.diagonal)
        sparse, dense, matrix = vector[:split], vector[split:], derivatives.matrix
        product = self._likelihood.multiply_vector(sparse) if matrix is None else matrix @ sparse
        product += derivatives.border @ dense
        return np.append(product, sparse @ derivatives.border + derivatives.block @ dense)

    def solve_system(self, right_side: Floats, tolerance: float) -> Iterate:
        """Iterate until the relative residual is at most `tolerance`, or the limit is reached."""
        for iterate in self.iterate_solutions(right_side):
            if iterate.relative_residual <= tolerance:
                break
        return iterate

    def iterate_solutions(self, right_side: Floats) -> Iterator[Iterate]:
        """Yield one or more improving solutions. Each costs at most one pass over the rows."""
        residual, derivatives = np.where(self._is_free, right_side, 0.0), self._derivatives
        if derivatives.matrix is None:
            yield from self._run_conjugate_gradients(residual)
            return
        border = derivatives.border
        matrix = np.block([[derivatives.matrix, border], [border.T, derivatives.block]])
        scaled = self._scale_matrix(matrix, slice(None))
        solution = self._scales * residual
        _solve_symmetric(scaled, solution)
        solution *= self._scales
        yield Iterate(solution, np.zeros(len(solution)), 0.0)

    def _scale_matrix(self, matrix: Floats, span: slice) -> Floats:
        """Add the extra diagonal and equilibrate. A fixed parameter gets a row of the identity."""
        scales = self._scales[span]
        scaled: Floats = (matrix + np.diag(self._extra_diagonal[span])) * scales * scales[:, None]
        return scaled + np.diag(~self._is_free[span])

    def _run_conjugate_gradients(self, residual: Floats) -> Iterator[Iterate]:
        """Precondition with the sparse parameters' diagonal and the dense parameters' block."""
        dense, scales = slice(len(self._derivatives.diagonal), None), self._scales
        block = self._scale_matrix(self._derivatives.block, dense)
        block_inverse = np.linalg.inv(block + _BLOCK_RIDGE * np.eye(len(block)))

        def precondition_vector(vector: Floats) -> Floats:
            scaled = scales * vector
            scaled[dense] = block_inverse @ scaled[dense]
            return scales * scaled

        solution, direction = np.zeros(len(residual)), precondition_vector(residual)
        norm = initial_norm = _dot_vectors(residual, direction)
        for _ in range(10 * len(residual) + 100):
            image = self.multiply_vector(direction) + self._extra_diagonal * direction
            image *= self._is_free
            curvature = _dot_vectors(direction, image)
            if not (curvature > 0 and norm > 0):
                yield Iterate(solution, residual, 0.0)
                return
            solution += norm / curvature * direction
            residual -= norm / curvature * image
            preconditioned = precondition_vector(residual)
            previous_norm, norm = norm, max(_dot_vectors(residual, preconditioned), 0.0)
            yield Iterate(solution, residual, (norm / initial_norm) ** 0.5)
            direction = preconditioned + norm / previous_norm * direction


def get_diagonal(derivatives: Derivatives) -> Floats:
    """Return a copy of the information's diagonal, for all parameters."""
    return np.append(derivatives.diagonal, derivatives.block.diagonal())


@jit_fastmath
def _solve_symmetric(matrix: Floats, vector: Floats) -> None:
    """Overwrite `vector` with the solution, and the equilibrated `matrix` with its Cholesky factor.

    LAPACK starts threads even for a small matrix, and is a hundred times slower on a busy machine.
    """
    size = len(vector)
    for row in range(size):
        values = matrix[row]
        for column in range(row + 1):
            other_values, total = matrix[column], 0.0
            for index in range(np.uint64(column)):
                total += values[index] * other_values[index]
            if column < row:
                values[column] = (values[column] - total) / other_values[column]
                vector[row] -= values[column] * vector[column]
            else:
                values[row] = np.sqrt(max(values[row] - total, _RIDGE))
        vector[row] /= values[row]
    for row in range(size - 1, -1, -1):
        vector[row] /= matrix[row, row]
        for column in range(np.uint64(row)):
            vector[column] -= matrix[row, column] * vector[row]


def _dot_vectors(left: Floats, right: Floats) -> float:
    return float(np.einsum("i,i->", left, right))  # BLAS would start threads that spin
