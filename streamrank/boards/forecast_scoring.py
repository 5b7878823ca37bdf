"""Scores the forecasts that boards with `half_life = "auto"` gave before a batch."""

from typing import Any

import numpy as np
from numpy import uint64

from streamrank.boards.forecast_events import (
    ForecastEvents,
    add_context_utilities,
    add_no_choice,
    calibrate_sides,
    write_sides,
)
from streamrank.boards.prediction import EMPTY_SUMMARY, add_strength, score_choice
from streamrank.common.array_types import Floats
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.model.forecast.choices import UNRANKED, compute_strengths
from streamrank.model.forecast.state import (
    ITEM_TERM_COUNT,
    LEVEL_COUNT,
    VARIANCE_LEVEL,
    VARIANCES,
    ForecastArrays,
    Workspace,
)
from streamrank.model.forecast.terms import project_item, sum_terms

_ITEM, _UTILITY, _VARIANCE = range(3)
_MAX_CACHE_BITS = 13


def create_item_cache(member_count: int) -> Floats:
    """Return an empty direct-mapped cache of (item, score + offset, variance)."""
    return np.full((1 << min(member_count.bit_length(), _MAX_CACHE_BITS), 3), -1.0)


@jit_no_alloc
def score_events(
    arrays: ForecastArrays, source: ForecastEvents, work: Workspace, cache: Floats, metrics: Floats
) -> None:
    """Add the predictions of `source` to `metrics`. They equal `Snapshot.probabilities`."""
    for event in source.events:
        if event.weight <= 0:
            continue
        settings, time = arrays.settings[event.board], arrays.boards[event.board].time
        side_count = write_sides(settings, source, event, work)
        for index in range(uint64(event.size)):
            member = source.members[uint64(event.first_member) + index]
            entry, row = uint64(member.item & (len(cache) - 1)), uint64(work.member_rows[index])
            if cache[entry, _ITEM] != member.item:
                project_item(arrays, member.item, event.board, time, work, 0)
                utility = sum_terms(arrays, event.board, work.member_terms, 0, 0, ITEM_TERM_COUNT)
                cache[entry, _ITEM], cache[entry, _UTILITY] = member.item, utility
                cache[entry, _VARIANCE] = work.members[0, VARIANCES + VARIANCE_LEVEL]
            if not member.is_teammate:
                work.terms[row, 0] = work.variances[row, VARIANCE_LEVEL] = 0.0
            work.terms[row, 0] += cache[entry, _UTILITY]
            work.variances[row, VARIANCE_LEVEL] += cache[entry, _VARIANCE]
        calibrate_sides(work, side_count, 1)
        for side in range(1, side_count + 1):
            work.utilities[side, LEVEL_COUNT] = work.terms[side, 0]
        rows = add_no_choice(settings, event, work, side_count)
        start, end = add_context_utilities(arrays, event, work, side_count, rows)
        compute_strengths(work, start, end, LEVEL_COUNT)
        _score_choices(work, np.int64(start), np.int64(end), event.weight, metrics)


@jit_inline
def _score_choices(work: Workspace, start: Any, end: Any, weight: float, metrics: Floats) -> None:
    """Score each choice of the rows `start` to `end`, from the lowest rank up."""
    suffix, last_end = EMPTY_SUMMARY, end
    while end > start:
        group_start, rank = end, work.ranks[end - 1]
        opponents, group = suffix, EMPTY_SUMMARY
        while group_start > start and work.ranks[group_start - 1] == rank:
            group_start -= 1
            strength = work.strengths[group_start, 0]
            group, suffix = add_strength(group, strength), add_strength(suffix, strength)
            if end < last_end:
                score_choice(metrics, weight, strength, add_strength(opponents, strength))
        if rank != UNRANKED and end - group_start > 1:
            for row in range(group_start, end):
                score_choice(metrics, weight / (end - group_start), work.strengths[row, 0], group)
        end = group_start
