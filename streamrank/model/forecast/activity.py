"""Updates what depends on who met whom and when: the pace, activities and opponents' means."""

from typing import Any

from numpy import uint64

from streamrank.common.jit import jit_inline
from streamrank.model.forecast.levels import compute_relevance
from streamrank.model.forecast.state import (
    ACTIVITIES,
    ACTIVITY_COUNT,
    CONTEXT_TERMS,
    FAST_LEVEL,
    INDIRECT_STRENGTH,
    ITEM_COLUMN_COUNT,
    LOG_ACTIVITY_TERMS,
    MIDDLE_LEVEL,
    OPPONENT_ACTIVITY,
    OPPONENT_STRENGTH,
    OPPONENT_TERM,
    VARIANCES,
    ForecastArrays,
    Workspace,
)
from streamrank.model.forecast.terms import compute_activity_decay

_MIN_PACE_MEMORY = 10_000.0  # intervals; the memory is also at least an eighth of all of them
_MAX_GAP_PACES = 1000.0  # limits the effect of an outage, or of one wrong time, on the pace
_SLOW_ACTIVITY = 1  # the index of the longest of ACTIVITY_PACES
_MIN_OPPONENT_RATE = 0.02
_MAX_ACTIVITY = 1e15
_CANCELLED_FRACTION = 1e-9  # of an event's weight; a smaller remainder is rounding error


@jit_inline
def update_pace(arrays: ForecastArrays, board: Any, item: Any, time: float) -> None:
    gap = time - arrays.clocks[item].time
    if arrays.items[item, VARIANCES] == 0 or gap < 0:
        return
    if board.gap_sum > 0 and gap * board.gap_weight > _MAX_GAP_PACES * board.gap_sum:
        gap = _MAX_GAP_PACES * board.gap_sum / board.gap_weight
    board.gap_count += 1
    retained = 1 - 8 / max(board.gap_count, 8 * _MIN_PACE_MEMORY)
    board.gap_sum = retained * board.gap_sum + gap
    board.gap_weight = retained * board.gap_weight + 1


@jit_inline
def update_activity(work: Workspace, size: Any, weight: float) -> None:
    """Add an event of signed `weight` to its members' activities and opponents' means."""
    states, terms = work.members, work.member_terms
    totals = _sum_opponent_values(work, uint64(0), size)
    start = uint64(0)
    while start < size:
        end = start + uint64(1)
        while end < size and work.member_rows[end] == work.member_rows[start]:
            end += uint64(1)
        own, opponent_count = _sum_opponent_values(work, start, end), size - (end - start)
        for index in range(start, end):
            count = states[index, ACTIVITIES + _SLOW_ACTIVITY] + abs(weight)
            rate = min(abs(weight) * max(1 / (count + 1), _MIN_OPPONENT_RATE), 0.5)
            if work.lags[index]:
                rate *= compute_relevance(work, index, MIDDLE_LEVEL)
            if opponent_count and weight > 0:
                reciprocal = 1 / opponent_count
                own_activity = terms[index, LOG_ACTIVITY_TERMS + _SLOW_ACTIVITY]
                for column, value in (
                    (OPPONENT_STRENGTH, (totals[0] - own[0]) * reciprocal),
                    (INDIRECT_STRENGTH, (totals[1] - own[1]) * reciprocal),
                    (OPPONENT_ACTIVITY, (totals[2] - own[2]) * reciprocal - own_activity),
                ):
                    states[index, column] += rate * (value - states[index, column])
            for scale in range(ACTIVITY_COUNT):
                lag = work.lags[index]
                added = weight * compute_activity_decay(lag, scale) if lag else weight
                activity = states[index, ACTIVITIES + scale] + added
                states[index, ACTIVITIES + scale] = min(max(activity, 0.0), _MAX_ACTIVITY)
        start = end


@jit_inline
def _sum_opponent_values(work: Workspace, start: Any, end: Any) -> tuple[float, float, float]:
    strength = indirect_strength = activity = 0.0
    for index in range(start, end):
        strength += work.members[index, FAST_LEVEL]
        indirect_strength += work.member_terms[index, OPPONENT_TERM]
        activity += work.member_terms[index, LOG_ACTIVITY_TERMS + _SLOW_ACTIVITY]
    return strength, indirect_strength, activity


@jit_inline
def store_member(
    arrays: ForecastArrays, item: Any, work: Workspace, index: Any, time: float, weight: float
) -> None:
    """Store participant `index` as the state of `item`, or reset it if its events cancel."""
    clock, row = arrays.clocks[item], uint64(work.member_rows[index])
    gain = work.members[index, VARIANCES + MIDDLE_LEVEL] * work.curvatures[row, MIDDLE_LEVEL]
    if weight > 0:
        activity = work.member_terms[index, CONTEXT_TERMS]
        clock.absorbed_activity += gain * (activity - clock.absorbed_activity)
    clock.time = time if arrays.items[item, VARIANCES] == 0 else max(clock.time, time)
    clock.weight += weight
    is_cancelled = abs(clock.weight) <= _CANCELLED_FRACTION * abs(weight)
    if is_cancelled:
        clock.weight = clock.absorbed_activity = 0.0
    for column in range(ITEM_COLUMN_COUNT):
        arrays.items[item, column] = 0.0 if is_cancelled else work.members[index, column]
