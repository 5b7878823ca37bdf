"""Projects an item's state to a later time, and computes its terms and published values."""

import math
from typing import Any

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.model.forecast.state import (
    ACTIVITIES,
    ACTIVITY_COUNT,
    ACTIVITY_PACES,
    DRIFT_RATES,
    FAST_LEVEL,
    INDIRECT_STRENGTH,
    INDIRECT_TERM,
    INFORMATION_FRACTION,
    ITEM_COLUMN_COUNT,
    ITEM_TERM_COUNT,
    LEVEL_COUNT,
    LOG_ACTIVITY_TERMS,
    MIDDLE_LEVEL,
    OFFSET_TERMS,
    OPPONENT_ACTIVITY,
    OPPONENT_ACTIVITY_TERM,
    OPPONENT_STRENGTH,
    OPPONENT_TERM,
    REVERSION_RATES,
    SATURATION_TERMS,
    SHRINKAGE_TERM,
    VALUE,
    VARIANCE_LEVEL,
    VARIANCES,
    WEIGHTS,
    ForecastArrays,
    Workspace,
)

MAX_VARIANCE = 4.0
MAX_PACES = 1e9
_SHRINKAGE_VARIANCE = 0.3  # the variance at which SHRINKAGE_TERM has half its full size


@jit_inline
def compute_pace_rate(board: Any) -> Any:
    """Return the paces per second, or 0 until an item has had events at two times."""
    return min(board.gap_weight / board.gap_sum, 1e100) if board.gap_sum > 0 else 0.0


@jit_inline
def project_item(
    arrays: ForecastArrays, item: Any, board_index: Any, time: float, work: Workspace, index: Any
) -> None:
    """Write the state, terms and lag of `item` at `time` to participant `index` of `work`."""
    states, terms = work.members, work.member_terms
    for column in range(ITEM_COLUMN_COUNT):
        states[index, column] = arrays.items[item, column]
    paces = (time - arrays.clocks[item].time) * compute_pace_rate(arrays.boards[board_index])
    if states[index, VARIANCES] == 0:
        paces = 0.0
        for level in range(LEVEL_COUNT):
            states[index, VARIANCES + level] = arrays.settings[board_index].initial_variance
    work.lags[index], paces = min(max(-paces, 0.0), MAX_PACES), min(max(paces, 0.0), MAX_PACES)
    for level in range(LEVEL_COUNT):
        variance = states[index, VARIANCES + level] + DRIFT_RATES[level] * paces
        states[index, VARIANCES + level] = min(variance, MAX_VARIANCE)
        if REVERSION_RATES[level]:
            states[index, level] /= 1 + REVERSION_RATES[level] * paces
        terms[index, level] = states[index, level]
    for scale in range(ACTIVITY_COUNT):
        activity = states[index, ACTIVITIES + scale] * compute_activity_decay(paces, scale)
        states[index, ACTIVITIES + scale] = activity
        terms[index, SATURATION_TERMS + scale] = activity / (1 + activity)
        terms[index, LOG_ACTIVITY_TERMS + scale] = np.log(np.float32(1 + activity))
    terms[index, OPPONENT_TERM] = opponent_strength = states[index, OPPONENT_STRENGTH]
    terms[index, INDIRECT_TERM] = states[index, INDIRECT_STRENGTH]
    terms[index, OPPONENT_ACTIVITY_TERM] = states[index, OPPONENT_ACTIVITY]
    variance = states[index, VARIANCES + FAST_LEVEL]
    shrinkage = variance / (variance + _SHRINKAGE_VARIANCE)
    terms[index, SHRINKAGE_TERM] = shrinkage * (opponent_strength - states[index, MIDDLE_LEVEL])


@jit_inline
def compute_activity_decay(paces: float, scale: int) -> Any:
    """Return exp(−paces / ACTIVITY_PACES[scale]), to the third order of its reciprocal."""
    x = paces * (1 / ACTIVITY_PACES[scale])
    return 1 / (1 + x * (1 + x * (0.5 + x * (1 / 6))))


@jit_inline
def sum_terms(
    arrays: ForecastArrays, board_index: Any, terms: Floats, row: Any, start: int, end: int
) -> Any:
    """Return the sum of the terms from `start` to `end` in `row`, times their blend weights."""
    total = 0.0
    for term in range(np.uint64(start), np.uint64(end)):
        total += arrays.blends[board_index, WEIGHTS, term] * terms[row, term]
    return total


@jit_no_alloc
def fill_forecast_columns(
    arrays: ForecastArrays, board_index: int, items: Ints, work: Workspace, columns: Floats
) -> None:
    """Write the score, se, variance and offset of `items` to the four rows of `columns`."""
    time, terms = arrays.boards[board_index].time, work.member_terms
    weights, shares = arrays.blends[board_index, WEIGHTS], work.vectors[0]
    activity_coefficient = share_sum = 0.0
    for level in range(LEVEL_COUNT):
        activity_coefficient += weights[level] * arrays.contexts[board_index, 0, level, VALUE]
        shares[level] = max(weights[level], 1e-9)
        share_sum += shares[level]
    for index in range(len(items)):
        project_item(arrays, items[index], board_index, time, work, 0)
        log_variance = 0.0
        for level in range(LEVEL_COUNT):
            log_variance += shares[level] * np.log(np.float32(work.members[0, VARIANCES + level]))
        precision = math.exp(-log_variance / share_sum)
        # A drifting level's precision from events is proportional to √INFORMATION_FRACTION.
        prior_precision = min(1 / arrays.settings[board_index].initial_variance, precision)
        precision = prior_precision + (precision - prior_precision) / INFORMATION_FRACTION**0.5
        absorbed = activity_coefficient * arrays.clocks[items[index]].absorbed_activity
        offset = sum_terms(arrays, board_index, terms, 0, OFFSET_TERMS, ITEM_TERM_COUNT)
        columns[0, index] = sum_terms(arrays, board_index, terms, 0, 0, OFFSET_TERMS) + absorbed
        columns[1, index] = 1 / math.sqrt(precision)
        columns[2, index] = work.members[0, VARIANCES + VARIANCE_LEVEL]
        columns[3, index] = offset - absorbed
