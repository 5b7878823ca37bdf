"""Anderson acceleration of fixed-point maps on positive vectors, with an estimate of the error.

Changes are measured as 2(a − b)/(a + b). That is log(a/b) to second order, so the method works on
scores, yet it is bounded and needs no logarithm.

The vector is divided into segments, one for each board. Each is accelerated independently.
"""

from typing import Any, NamedTuple

import numpy as np

from streamrank.common.array_types import Floats, Ints, RecordArray, create_record_dtype
from streamrank.common.jit import jit_fastmath, jit_inline, jit_internal, jit_no_alloc

DEPTH = 8
_MIN_REVERSED_OFFSET = 0.05  # in log units; over a smaller distance the map is nearly linear
_BLOCK_SIZE = 1024  # elements per pass, so that each vector's block stays in the L1 cache
_SEGMENT = create_record_dtype(
    history_size="i8",  # differences recorded since the last restart
    min_norm="f8",  # the smallest squared step since then
    amplification="f8",  # the largest observed ratio of error to step
    error="f8",  # estimated largest error of the last point, in log units
    residual="f8",  # total-variation size of the last step
    is_nonconvex="?",  # whether the map may have no convex objective
)


class AndersonState(NamedTuple):
    """The history and scratch arrays of all segments."""

    starts: Ints  # segment s has the elements from starts[s] up to starts[s + 1]
    segments: RecordArray
    image: Floats  # the map's last result
    step: Floats  # the change from its argument to that result
    image_changes: Floats  # float32 ring buffers of the last DEPTH differences of each
    step_changes: Floats
    gram: Floats  # of each segment: step_changes · step_changes
    overlap: Floats  # of each segment: step_changes · step
    factor: Floats  # scratch space for elimination
    coefficients: Floats


def create_anderson(starts: Ints, amplifications: Floats) -> AndersonState:
    size, segment_count = starts[-1], len(amplifications)
    anderson = AndersonState(
        starts,
        np.zeros(segment_count, _SEGMENT),
        np.ones(size),
        np.zeros(size),
        np.empty((DEPTH, size), np.float32),
        np.empty((DEPTH, size), np.float32),
        np.zeros((segment_count, DEPTH, DEPTH)),
        np.zeros((segment_count, DEPTH)),
        np.empty((DEPTH, DEPTH)),
        np.empty(DEPTH),
    )
    restart_segments(anderson, slice(None), amplifications)
    return anderson


def restart_segments(
    anderson: AndersonState, indices: int | slice, amplifications: float | Floats
) -> None:
    """Discard the history of the segments at `indices`, and set their `amplifications`."""
    segments = anderson.segments
    segments["history_size"][indices], segments["min_norm"][indices] = -1, np.inf
    segments["amplification"][indices] = amplifications


@jit_no_alloc
def advance_segments(anderson: AndersonState, active: Ints, point: Floats, image: Floats) -> None:
    """Overwrite the `active` segments of `point` with the next point, given its `image`."""
    for index in active:
        segment = anderson.segments[index]
        size = anderson.starts[index + 1] - anderson.starts[index]
        segment.history_size += 1
        history_size, row = min(segment.history_size, DEPTH), (segment.history_size - 1) % DEPTH
        norm, max_step, point_change, segment.residual = _record_step(
            anderson, index, point, image, row, history_size
        )
        if history_size and anderson.gram[index, row, row] > 1e-26 * size:  # above rounding noise
            ratio = np.sqrt(point_change / anderson.gram[index, row, row])
            segment.amplification = max(segment.amplification, ratio)
        if norm > 9 * segment.min_norm:  # the extrapolation diverged, so discard the history
            segment.history_size = history_size = 0
            segment.min_norm = norm
        segment.min_norm = min(segment.min_norm, norm)
        _solve_coefficients(anderson, index, history_size)
        max_extrapolation, alignment = _extrapolate_point(anderson, index, history_size, point)
        if (
            segment.is_nonconvex
            and norm + alignment < 0
            and max_extrapolation > _MIN_REVERSED_OFFSET
        ):
            # A large move that opposes the step leads to a minimum of the residual that is not a
            # root, so the extrapolation is reversed.
            for column in range(history_size):
                anderson.coefficients[column] *= -1
            _extrapolate_point(anderson, index, history_size, point)
        segment.error = max(segment.amplification * max_step, max_extrapolation)


@jit_internal
def _solve_coefficients(anderson: AndersonState, index: Any, history_size: int) -> None:
    """Find the linear combination of past changes that best cancels the current step.

    The ridge makes the Gram matrix positive definite, so elimination needs no pivoting.
    """
    factor, coefficients = anderson.factor, anderson.coefficients
    for row in range(history_size):
        for column in range(history_size):
            factor[row, column] = anderson.gram[index, row, column]
        factor[row, row] += 1e-10 * factor[row, row] + 1e-60
        coefficients[row] = anderson.overlap[index, row]
    for pivot in range(history_size):
        for row in range(pivot + 1, history_size):
            ratio = factor[row, pivot] / factor[pivot, pivot]
            for column in range(pivot + 1, history_size):
                factor[row, column] -= ratio * factor[pivot, column]
            coefficients[row] -= ratio * coefficients[pivot]
    for row in range(history_size - 1, -1, -1):
        for column in range(row + 1, history_size):
            coefficients[row] -= factor[row, column] * coefficients[column]
        coefficients[row] /= factor[row, row]


@jit_inline
def _compute_relative_change(new: float, old: float) -> float:
    return 2 * (new - old) / (new + old)


@jit_fastmath
def _record_step(
    anderson: AndersonState, index: Any, point: Floats, image: Floats, row: int, history_size: int
) -> tuple[float, float, float, float]:
    """Record the step in `row` of the history.

    Return the step's squared norm and maximum norm, the squared norm of the point's change, and the
    residual.
    """
    gram, overlaps, end = anderson.gram[index], anderson.overlap[index], anderson.starts[index + 1]
    norm = max_step = point_change = distance = image_sum = 0.0
    for column in range(history_size):
        gram[row, column] = overlaps[column] = 0.0
    for start in range(anderson.starts[index], end, _BLOCK_SIZE):
        block = range(np.uint64(start), np.uint64(min(start + _BLOCK_SIZE, end)))
        image_changes, step_changes = anderson.image_changes[row], anderson.step_changes[row]
        for i in block:
            step = _compute_relative_change(image[i], point[i])
            step_changes[i], anderson.step[i] = step - anderson.step[i], step
            norm += step * step
            distance += abs(image[i] - point[i])
        for i in block:
            image_changes[i] = _compute_relative_change(image[i], anderson.image[i])
            anderson.image[i] = image[i]
            point_change += (np.float64(image_changes[i]) - step_changes[i]) ** 2
            image_sum += image[i]
        for i in block:
            max_step = max(max_step, abs(anderson.step[i]))
        for column in range(history_size):
            changes, product, overlap = anderson.step_changes[column], 0.0, 0.0
            for i in block:
                product += np.float64(changes[i]) * step_changes[i]
                overlap += changes[i] * anderson.step[i]
            gram[row, column] += product
            overlaps[column] += overlap
    for column in range(history_size):
        gram[column, row] = gram[row, column]
    return norm, max_step, point_change, distance / (2 * image_sum)


@jit_fastmath
def _extrapolate_point(
    anderson: AndersonState, index: Any, history_size: int, point: Floats
) -> tuple[float, float]:
    """Write the next point.

    Return the maximum norm of its offset from the image, and that offset's product with the step.
    """
    max_extrapolation, alignment, end = 0.0, 0.0, anderson.starts[index + 1]
    for start in range(anderson.starts[index], end, _BLOCK_SIZE):
        block = range(np.uint64(start), np.uint64(min(start + _BLOCK_SIZE, end)))
        for i in block:
            point[i] = 0.0
        for row in range(history_size):
            changes, coefficient = anderson.image_changes[row], anderson.coefficients[row]
            for i in block:
                point[i] -= coefficient * changes[i]
        for i in block:
            max_extrapolation = max(max_extrapolation, abs(point[i]))
            alignment += point[i] * anderson.step[i]
        for i in block:
            change = min(max(point[i], -1.0), 1.0)
            point[i] = anderson.image[i] * (2 + change) / (2 - change)
    return max_extrapolation, alignment
