"""The shapes that order sides by number: `teams` or `items`, with `ranks` or `scores`.

They apply only to an event that has no other shape, so they are parsed in a second pass.
"""

from typing import Any

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Floats, Ints, RecordArray
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.events import grammar
from streamrank.events.flattening import LIST, NULL, TRUE
from streamrank.events.grammar import ITEMS, TEAMS, TIE, ParseBuffers, get_kind, reject_event
from streamrank.events.number_lists import ABSENT_SIZE, NumberLists
from streamrank.events.rejection import ErrorCode


def parse_sides(
    buffers: ParseBuffers, ranks: NumberLists | None, scores: NumberLists | None
) -> int:
    """Parse the events that `parse_events` found no shape in. Return the participant count."""
    headers = buffers.headers
    absent = NumberLists.create_absent(len(headers))
    parsed = buffers.participants[: int(headers["size"].sum())].copy()
    buffers.item_table["event"] = 0
    order = np.empty(int(buffers.cells.sizes.max(initial=0)), np.int64)
    return _merge_events(buffers, parsed, ranks or absent, scores or absent, order)


def compute_margins(headers: RecordArray, scores: NumberLists) -> Floats:
    """Return the absolute difference of the `scores` of each event with two sides, or NaN."""
    margins = np.full(len(headers), np.nan)
    has_margin = (scores.sizes == 2) & (headers["side_count"] == 2)
    starts = scores.starts[has_margin]
    with np.errstate(invalid="ignore", over="ignore"):
        margins[has_margin] = np.abs(scores.values[starts] - scores.values[starts + 1])
    margins[np.isinf(margins)] = np.nan
    return margins


@jit_no_alloc
def _merge_events(
    buffers: ParseBuffers, parsed: RecordArray, ranks: NumberLists, scores: NumberLists, order: Ints
) -> int:
    """Write all events' participants in event order. `parsed` holds those of the first pass."""
    participant_count = 0
    for event in range(len(buffers.headers)):
        header = buffers.headers[event]
        for offset in range(header.size):
            participant = parsed[header.first_participant + offset]
            buffers.participants[participant_count + offset] = participant
        header.first_participant = participant_count
        if header.error_code == ErrorCode.NO_SHAPE.value:
            has_ranks = ranks.sizes[event] != ABSENT_SIZE
            numbers, sign = (ranks, 1.0) if has_ranks else (scores, -1.0)
            if _parse_event(buffers, event, numbers, sign, order):
                header.shape, header.error_code = grammar.ORDER, 0
            else:
                header.shape, header.size = grammar.INVALID, 0
        participant_count += header.size
    return participant_count


@jit_inline
def _parse_event(
    buffers: ParseBuffers, event: int, numbers: NumberLists, sign: float, order: Ints
) -> bool:
    """Add the event's sides in increasing order of `sign` × their number."""
    header, cells = buffers.headers[event], buffers.cells
    has_teams, has_items = get_kind(buffers, event, TEAMS) > NULL, header.is_listed
    has_numbers, is_tie = numbers.sizes[event] != ABSENT_SIZE, get_kind(buffers, event, TIE) == TRUE
    if not ((has_teams or has_items) and (has_numbers or is_tie)):
        return False
    if (has_teams and has_items) or (has_numbers and is_tie):
        return reject_event(buffers, event, ErrorCode.TWO_SHAPES, TEAMS, -1)
    field = TEAMS if has_teams else ITEMS
    list_cell = grammar.get_cell(buffers, event, field)
    if cells.kinds[list_cell] != LIST:
        return reject_event(buffers, event, ErrorCode.NOT_TEAM, field, -1)
    side_count, start = cells.sizes[list_cell], numbers.starts[event]
    for side in range(side_count):
        order[side] = side
    keys = numbers.values[start : start + max(numbers.sizes[event], 0)]
    if has_numbers and (numbers.sizes[event] != side_count or not _sort_sides(keys, sign, order)):
        return reject_event(buffers, event, ErrorCode.SIDE_NUMBERS, field, -1)

    header.shape, header.is_listed = grammar.ORDER, True
    for index in range(side_count):
        side = order[index]
        header.rank_count += has_numbers and index > 0 and keys[side] != keys[order[index - 1]]
        if not _add_side(buffers, event, field, uint64(cells.references[list_cell] + side), side):
            return False
    header.rank_count += 1
    header.has_teams = header.size > header.side_count
    return grammar.validate_size(buffers, event)


@jit_inline
def _sort_sides(keys: Floats, sign: float, order: Ints) -> bool:
    """Shell-sort `order` by `sign` × key, then by index. Return False if a key is not finite."""
    for key in keys:
        if not np.isfinite(key):
            return False
    gap = 1
    while 3 * gap + 1 < len(keys):
        gap = 3 * gap + 1
    while gap:
        for end in range(gap, len(keys)):
            side, index = order[end], end
            while index >= gap:
                other = order[index - gap]
                if (sign * keys[other], other) < (sign * keys[side], side):
                    break
                order[index], index = other, index - gap
            order[index] = side
        gap //= 3
    return True


@jit_inline
def _add_side(buffers: ParseBuffers, event: int, field: int, cell: Any, side: Any) -> bool:
    """Add the item, or the members of the team, in `cell`."""
    cells, first, end = buffers.cells, cell, cell + uint64(1)
    if field == TEAMS:
        if cells.kinds[cell] != LIST or cells.sizes[cell] == 0:
            return reject_event(buffers, event, ErrorCode.NOT_TEAM, field, -1)
        first = uint64(cells.references[cell])
        end = first + uint64(cells.sizes[cell])
    for member in range(first, end):
        if not grammar.validate_id(buffers, event, field, member):
            return False
        token = uint64(cells.references[member])
        entry = grammar.find_entry(buffers, event, token)
        if entry.event == event + 1:
            code = ErrorCode.DUPLICATE_ITEM if entry.side == side else ErrorCode.TWO_SIDES
            return reject_event(buffers, event, code, field, member)
        entry.event, entry.token, entry.side = event + 1, token, side
        grammar.add_participant(buffers, event, entry, member > first)
    return True
