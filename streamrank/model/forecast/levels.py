"""Updates the levels: one extended Kalman filter for each item and drift rate.

A negative weight is a retraction whose event is not in the journal, and is approximate.
"""

import math
from typing import Any

from numpy import uint64

from streamrank.common.jit import jit_inline
from streamrank.model.forecast.blend import compute_forgetting_rate
from streamrank.model.forecast.state import (
    CONTEXT_TERMS,
    DRIFT_RATES,
    FEATURE_TERMS,
    INFORMATION,
    INFORMATION_FRACTION,
    LEVEL_COUNT,
    SQUARED_RANGES,
    TIE_TERM,
    VALUE,
    VARIANCES,
    ForecastArrays,
    Workspace,
)

_MAX_STEP, _MAX_RESIDUAL = 3.0, 10.0
_MIN_VARIANCE = 1e-12
_CONTEXT_DAMPING, _SLOT_DAMPING = 10.0, 4.0
_MARGIN_SCALE, _MARGIN_INFORMATION = 1.5, 0.3
_MAX_MARGIN_RATIO = 10.0  # to the root mean square; limits the effect of one mistyped score


@jit_inline
def compute_level_utilities(
    arrays: ForecastArrays, board_index: Any, work: Workspace, start: Any, end: Any
) -> None:
    settings = arrays.settings[board_index]
    for row in range(start, end):
        for level in range(LEVEL_COUNT):
            work.utilities[row, level] = work.terms[row, level]
        for context in range(uint64(settings.term_count - CONTEXT_TERMS)):
            value = work.terms[row, context + uint64(CONTEXT_TERMS)]
            for level in range(LEVEL_COUNT):
                coefficient = arrays.contexts[board_index, context, level, VALUE]
                work.utilities[row, level] += coefficient * value
        slot = work.slots[row]
        if slot >= 0:
            for level in range(LEVEL_COUNT):
                work.utilities[row, level] += arrays.slots[settings.slot_row, slot, level, VALUE]


@jit_inline
def compute_margin_derivatives(board: Any, work: Workspace, margin: float, weight: float) -> None:
    """Treat the first side's `margin` as a Gaussian measurement of the gap between rows 1 and 2."""
    if board.squared_margin_sum > 0:
        typical = math.sqrt(board.squared_margin_sum / board.margin_weight)
        margin = min(margin, _MAX_MARGIN_RATIO * typical)
    if weight > 0:
        retained = 1 - compute_forgetting_rate(board)
        board.squared_margin_sum = retained * board.squared_margin_sum + weight * margin**2
        board.margin_weight = retained * board.margin_weight + weight
    target = 0.0
    if board.squared_margin_sum > 0:
        ratio = margin / math.sqrt(board.squared_margin_sum / board.margin_weight)
        target = math.asinh(_MARGIN_SCALE * ratio)
    for level in range(LEVEL_COUNT):
        residual = target - work.utilities[1, level] + work.utilities[2, level]
        residual = min(max(residual, -_MAX_RESIDUAL), _MAX_RESIDUAL)
        for row in range(1, 3):
            work.gradients[row, level] = (3 - 2 * row) * _MARGIN_INFORMATION * residual
            work.curvatures[row, level] = _MARGIN_INFORMATION
            work.expected_wins[row, level] = 2 * _MARGIN_INFORMATION


@jit_inline
def damp_derivatives(work: Workspace, side_count: Any, weight: float) -> None:
    """Scale the sides' derivatives by `weight`, and for the uncertainty of both strengths."""
    reciprocal = 1 / max(side_count - 1, 1)
    for level in range(LEVEL_COUNT):
        total = 0.0
        for row in range(uint64(1), uint64(side_count + 1)):
            total += work.variances[row, level]
        for row in range(uint64(1), uint64(side_count + 1)):
            variance = work.variances[row, level]
            variance += (total - variance) * reciprocal
            damped = weight / (1 + abs(weight) * work.curvatures[row, level] * variance)
            work.curvatures[row, level] *= abs(damped)
            work.gradients[row, level] *= damped


@jit_inline
def compute_relevance(work: Workspace, index: Any, level: int) -> Any:
    """Return the effect of a late event on participant `index`, relative to a current one."""
    variance = work.members[index, VARIANCES + level]
    return (variance / (variance + DRIFT_RATES[level] * work.lags[index])) ** 2


@jit_inline
def update_member(work: Workspace, index: Any, is_retraction: bool) -> None:
    """Apply the damped derivatives of its side to the levels of participant `index`."""
    states, row = work.members, uint64(work.member_rows[index])
    # A fast level has forgotten an old event, so inverting its own update would diverge.
    static_step = INFORMATION_FRACTION * states[index, VARIANCES] * work.gradients[row, 0]
    for level in range(LEVEL_COUNT):
        relevance = compute_relevance(work, index, level) if work.lags[index] else 1.0
        variance = states[index, VARIANCES + level]
        step = static_step if is_retraction else variance * work.gradients[row, level]
        states[index, level] += min(max(relevance * step, -_MAX_STEP), _MAX_STEP)
        if not is_retraction:
            gain = relevance * variance * work.curvatures[row, level]
            variance *= 1 - INFORMATION_FRACTION * gain
            states[index, VARIANCES + level] = max(variance, _MIN_VARIANCE)


@jit_inline
def update_contexts(
    arrays: ForecastArrays, board_index: Any, work: Workspace, start: Any, end: Any, weight: float
) -> None:
    """Apply one diagonal Newton step to each level's coefficients of the context terms."""
    retained = 1 - compute_forgetting_rate(arrays.boards[board_index])
    for context in range(uint64(arrays.settings[board_index].term_count - CONTEXT_TERMS)):
        term, squared_range = context + uint64(CONTEXT_TERMS), 0.0
        origin = work.terms[start, term]
        for row in range(start + uint64(1), end):
            squared_range = max(squared_range, (work.terms[row, term] - origin) ** 2)
        if squared_range == 0:
            continue
        damping = _CONTEXT_DAMPING
        if term >= FEATURE_TERMS:
            squared_range = max(squared_range, arrays.blends[board_index, SQUARED_RANGES, term])
            arrays.blends[board_index, SQUARED_RANGES, term] = squared_range
            damping *= squared_range
        for level in range(LEVEL_COUNT):
            gradient = first_moment = second_moment = 0.0
            total = work.expected_wins[start, level]
            for row in range(start + uint64(1), end):
                value, expected = work.terms[row, term] - origin, work.expected_wins[row, level]
                gradient += work.gradients[row, level] * value
                total, first_moment = total + expected, first_moment + expected * value
                second_moment += expected * value * value
            curvature = max(second_moment - first_moment**2 / total, 0.0)
            cell = arrays.contexts[board_index, context, level]
            _apply_step(cell, gradient, curvature, weight, retained, damping)


@jit_inline
def update_slots(
    arrays: ForecastArrays,
    board_index: Any,
    work: Workspace,
    rows: tuple[Any, Any],
    weight: float,
    first_level: int,
    level_count: int,
) -> None:
    """Apply one diagonal Newton step to the slots' values in some levels, or in the blend."""
    board, slot_row = arrays.boards[board_index], arrays.settings[board_index].slot_row
    retained, (start, end) = 1 - compute_forgetting_rate(board), rows
    for row in range(start, end):
        slot = work.slots[row]
        if slot < 0:
            continue
        board.slot_count = max(board.slot_count, slot + 1)
        for level in range(first_level, first_level + level_count):
            gradient, curvature = work.gradients[row, level], work.curvatures[row, level]
            if work.slots[start] < 0 and work.terms[start, TIE_TERM]:
                gradient += work.gradients[start, level] / 2  # a draw has the sides' mean utility
            elif work.slots[end - uint64(1)] < 0 and work.terms[end - uint64(1), TIE_TERM]:
                gradient += work.gradients[end - uint64(1), level] / 2
            cell = arrays.slots[slot_row, slot, level]
            _apply_step(cell, gradient, curvature, weight, retained, _SLOT_DAMPING)


@jit_inline
def _apply_step(
    cell: Any, gradient: float, curvature: float, weight: float, retained: float, damping: float
) -> None:
    if weight > 0:
        cell[INFORMATION] = retained * cell[INFORMATION] + weight * curvature
    cell[VALUE] += weight * gradient / (cell[INFORMATION] + damping)
