"""Applies events to the forecast model one at a time, so batch boundaries have no effect."""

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
from streamrank.common.array_types import Ints
from streamrank.common.jit import jit_fastmath, jit_inline, prefetch_element
from streamrank.events.grammar import NO_CHOICE
from streamrank.model.forecast import blend, levels
from streamrank.model.forecast.activity import store_member, update_activity, update_pace
from streamrank.model.forecast.choices import compute_derivatives
from streamrank.model.forecast.state import (
    ITEM_TERM_COUNT,
    LEVEL_COUNT,
    VARIANCES,
    ForecastArrays,
    Workspace,
)
from streamrank.model.forecast.terms import project_item, sum_terms

_MAX_SHARED_WEIGHT = 16.0  # of one event, in the parameters that a board's items share
_PREFETCH_DISTANCE = 8  # members


@jit_fastmath
def learn_events(
    arrays: ForecastArrays, source: ForecastEvents, order: Ints, work: Workspace
) -> None:
    """Apply the events of `source` at the indices `order`."""
    for event_index in order:
        event = source.events[event_index]
        board = arrays.boards[event.board]
        first, size, is_retraction = (
            uint64(event.first_member),
            uint64(event.size),
            event.weight < 0,
        )
        for index in range(first, first + size):
            ahead = index + uint64(_PREFETCH_DISTANCE)
            if ahead < len(source.members):
                prefetch_element(arrays.items, source.members[ahead].item)
                # A row may span two cache lines.
                prefetch_element(arrays.items, source.members[ahead].item + 1)
                prefetch_element(arrays.clocks, source.members[ahead].item)
            if not is_retraction:
                update_pace(arrays, board, source.members[index].item, event.time)
        settings = arrays.settings[event.board]
        side_count = write_sides(settings, source, event, work)
        if size == side_count == 2 and not settings.has_no_choice:
            # The constant arguments let the compiler unroll the loops for a pair.
            _apply_event(arrays, source, event, work, (2, 2, False))
        else:
            _apply_event(arrays, source, event, work, (np.int64(size), side_count, True))
        if not is_retraction:
            board.time, board.event_count = max(board.time, event.time), board.event_count + 1
            if blend.is_blend_due(board):
                blend.update_blend(arrays, event.board, work)


@jit_inline
def _apply_event(
    arrays: ForecastArrays,
    source: ForecastEvents,
    event: Any,
    work: Workspace,
    shape: tuple[Any, int, bool],
) -> None:
    """Apply an event whose sides are in `work`. `shape` is (members, sides, may have no-choice)."""
    size, side_count, may_have_no_choice = shape
    board_index, settings = event.board, arrays.settings[event.board]
    weight = min(max(event.weight, -_MAX_SHARED_WEIGHT), _MAX_SHARED_WEIGHT)
    # The shared parameters have forgotten an event that has left the journal. But a join's clicks
    # retract impressions at a steady rate, and ignoring those would bias the click rates.
    if weight < 0 and event.shape != NO_CHOICE:
        weight = 0.0
    _sum_members(arrays, source, event, work, size)
    rows = uint64(1), uint64(side_count + 1)
    if may_have_no_choice:
        rows = add_no_choice(settings, event, work, side_count)
    start, end = rows

    levels.compute_level_utilities(arrays, board_index, work, start, end)
    if event.margin >= 0 and end - start == side_count == 2:
        levels.compute_margin_derivatives(arrays.boards[board_index], work, event.margin, weight)
    else:
        for level in range(LEVEL_COUNT):
            compute_derivatives(work, start, end, level)
    levels.update_contexts(arrays, board_index, work, start, end, weight)
    if settings.slot_row >= 0:
        levels.update_slots(arrays, board_index, work, rows, weight, 0, LEVEL_COUNT)
    levels.damp_derivatives(work, side_count, event.weight)
    for index in range(uint64(size)):
        levels.update_member(work, index, event.weight < 0)
    update_activity(work, uint64(size), event.weight)
    for index in range(uint64(size)):
        item = source.members[uint64(event.first_member) + index].item
        store_member(arrays, item, work, index, event.time, event.weight)

    # `work.terms` still has the values from before the event.
    calibrate_sides(work, side_count, ITEM_TERM_COUNT)
    for row in range(uint64(1), uint64(side_count + 1)):
        utility = sum_terms(arrays, board_index, work.terms, row, 0, ITEM_TERM_COUNT)
        work.utilities[row, LEVEL_COUNT] = utility
    start, end = outcomes = add_context_utilities(arrays, event, work, side_count, rows)
    compute_derivatives(work, start, end, LEVEL_COUNT)
    blend.accumulate_blend(arrays, board_index, work, start, end, weight)
    if settings.slot_row >= 0:
        levels.update_slots(arrays, board_index, work, outcomes, weight, LEVEL_COUNT, 1)


@jit_inline
def _sum_members(
    arrays: ForecastArrays, source: ForecastEvents, event: Any, work: Workspace, size: Any
) -> None:
    """Project the members to the event's time, and sum their terms and variances by side."""
    for index in range(uint64(size)):
        member = source.members[uint64(event.first_member) + index]
        project_item(arrays, member.item, event.board, event.time, work, index)
        row, is_teammate = uint64(work.member_rows[index]), member.is_teammate
        for term in range(ITEM_TERM_COUNT):
            earlier = work.terms[row, term] if is_teammate else 0.0
            work.terms[row, term] = earlier + work.member_terms[index, term]
        for level in range(LEVEL_COUNT):
            earlier = work.variances[row, level] if is_teammate else 0.0
            work.variances[row, level] = earlier + work.members[index, VARIANCES + level]
