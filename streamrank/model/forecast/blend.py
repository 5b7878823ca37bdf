"""Learns the weights of the terms by online Newton steps, at fixed counts of a board's events."""

import math
from typing import Any

from numpy import uint64

from streamrank.common.jit import jit_fastmath, jit_inline, jit_inline_fastmath, jit_internal
from streamrank.model.forecast.state import (
    FEATURE_TERMS,
    GRADIENT,
    ITEM_TERM_COUNT,
    LEVEL_COUNT,
    SQUARED_RANGES,
    WEIGHTS,
    ForecastArrays,
    Workspace,
)

_MIN_MEMORY, _MAX_MEMORY = 64.0, 7200.0  # in events; the latter is a half-life of 5,000
_PRIOR_PRECISION = 8.0  # of the weights of item terms, around their initial values
_INTERCEPT_DAMPING = 0.5
_MAX_STEP = 2.0
_SAMPLED_EVENT_COUNT = 4096  # from here on, the Hessian is estimated from a sample of the events
_SAMPLE_BITS = 3


@jit_inline
def compute_forgetting_rate(board: Any) -> Any:
    """Return the fraction of information lost per event.

    A young board forgets faster, because its early information was computed at poor estimates.
    """
    return 1 / min(max(board.event_count / 2, _MIN_MEMORY), _MAX_MEMORY)


@jit_inline_fastmath
def accumulate_blend(
    arrays: ForecastArrays, board_index: Any, work: Workspace, start: Any, end: Any, weight: float
) -> None:
    """Add the derivatives of rows `start` to `end`. A negative `weight` adds no information."""
    term_count = uint64(arrays.settings[board_index].term_count)
    for row in range(start, end):
        gradient = weight * work.gradients[row, LEVEL_COUNT]
        for term in range(term_count):
            arrays.blends[board_index, GRADIENT, term] += gradient * work.terms[row, term]
    count = arrays.boards[board_index].event_count
    if count >= _SAMPLED_EVENT_COUNT:
        is_sampled = (uint64(count) * uint64(0x9E3779B97F4A7C15)) >> uint64(64 - _SAMPLE_BITS) == 0
        weight *= is_sampled * (1 << _SAMPLE_BITS)
    if weight > 0:
        _add_information(arrays, board_index, work, start, end, weight)


@jit_internal
def _add_information(
    arrays: ForecastArrays, board_index: Any, work: Workspace, start: Any, end: Any, weight: float
) -> None:
    """Add the scatter of the rows' terms, weighted by expected wins, by Welford's recurrence."""
    term_count, vectors = uint64(arrays.settings[board_index].term_count), work.vectors
    total = work.expected_wins[start, LEVEL_COUNT] + 1e-300
    for term in range(term_count):
        vectors[0, term] = work.terms[start, term]
    for row in range(start + uint64(1), end):
        expected = work.expected_wins[row, LEVEL_COUNT]
        share = expected / (total + expected)
        for term in range(term_count):
            vectors[1, term] = work.terms[row, term] - vectors[0, term]
            vectors[0, term] += share * vectors[1, term]
        entry = uint64(0)
        for term in range(term_count):
            factor = weight * total * share * vectors[1, term]
            for other in range(term + uint64(1)):
                arrays.hessians[board_index, entry + other] += factor * vectors[1, other]
            entry += term + uint64(1)
        total += expected


@jit_inline
def is_blend_due(board: Any) -> Any:
    interval = min(max(board.event_count >> 6, 8), 128)
    return board.event_count - board.blended_count >= interval


@jit_internal
def update_blend(arrays: ForecastArrays, board_index: Any, work: Workspace) -> None:
    """Forget part of the information, and apply the accumulated gradient in one Newton step."""
    board, term_count = arrays.boards[board_index], arrays.settings[board_index].term_count
    blend, step = arrays.blends[board_index], work.vectors[0]
    retained = math.exp((board.blended_count - board.event_count) * compute_forgetting_rate(board))
    board.blended_count = board.event_count
    factorize_information(arrays, board_index, work)
    for term in range(term_count):
        value = blend[GRADIENT, term]
        if term < ITEM_TERM_COUNT:
            deviation = blend[WEIGHTS, term] - (term < LEVEL_COUNT) / LEVEL_COUNT
            value -= (1 - retained) * _PRIOR_PRECISION * deviation
        for other in range(term):
            value -= work.factor[term, other] * step[other]
        step[term] = value / work.factor[term, term]
    max_step = _MAX_STEP
    for term in range(term_count - 1, -1, -1):
        for other in range(term + 1, term_count):
            step[term] -= work.factor[other, term] * step[other]
        step[term] /= work.factor[term, term]
        unit = math.sqrt(blend[SQUARED_RANGES, term]) / 4 if term >= FEATURE_TERMS else 1.0
        max_step = max(max_step, abs(step[term]) * unit)
    for term in range(term_count):
        blend[WEIGHTS, term] += step[term] * (_MAX_STEP / max_step)
        blend[GRADIENT, term] = 0.0
        blend[SQUARED_RANGES, term] *= retained
    for entry in range(term_count * (term_count + 1) // 2):
        arrays.hessians[board_index, entry] *= retained


@jit_fastmath
def factorize_information(arrays: ForecastArrays, board_index: Any, work: Workspace) -> None:
    """Write the lower Cholesky factor of the blend's damped information to `work.factor`."""
    factor, entry = work.factor, uint64(0)
    for term in range(uint64(arrays.settings[board_index].term_count)):
        for other in range(term + uint64(1)):
            value = arrays.hessians[board_index, entry + other]
            for inner in range(other):
                value -= factor[term, inner] * factor[other, inner]
            if other < term:
                factor[term, other] = value / factor[other, other]
                continue
            damping = _PRIOR_PRECISION if term < ITEM_TERM_COUNT else _INTERCEPT_DAMPING
            if term >= FEATURE_TERMS:  # proportional to the feature's squared unit
                damping = arrays.blends[board_index, SQUARED_RANGES, term] + 1e-200
            damping += 1e-12 * arrays.hessians[board_index, entry + other]
            factor[term, term] = math.sqrt(max(value, 0.0) + damping)
        entry += term + uint64(1)
