"""Extracts the events of boards with `half_life = "auto"`, and arranges each as alternatives."""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from streamrank.boards.admission import IngestBatch
from streamrank.common.array_types import Floats, Ints, RecordArray, create_record_dtype
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.events.grammar import HIDE, NO_CHOICE, ORDER
from streamrank.model.forecast.choices import UNRANKED
from streamrank.model.forecast.state import (
    FEATURE_TERMS,
    ITEM_TERM_COUNT,
    LEVEL_COUNT,
    NO_CHOICE_TERM,
    TIE_TERM,
    VALUE,
    VARIANCE_LEVEL,
    WEIGHTS,
    ForecastArrays,
    Workspace,
)
from streamrank.model.forecast.terms import sum_terms
from streamrank.snapshot.calibration import compute_calibration_factor

_compute_calibration_factor = jit_inline(compute_calibration_factor)
_MAX_MAGNITUDE = 1e60  # of a feature value or a margin; products of four are finite

FORECAST_EVENT = create_record_dtype(
    time="f8",
    weight="f8",  # negative for a retraction
    margin="f8",  # NaN if the event has none, or its board does not use it
    first_member="i8",
    board="u4",
    size="u4",
    shape="u1",
)
FORECAST_MEMBER = create_record_dtype(
    item="u4",
    rank="i4",  # −1 if it was shown but not ranked
    slot="u1",
    is_teammate="?",
)


class ForecastEvents(NamedTuple):
    events: RecordArray  # FORECAST_EVENT
    members: RecordArray  # FORECAST_MEMBER, in rank order within an event
    features: Floats  # (member, feature)


def collect_events(
    settings: RecordArray, batch: IngestBatch, margins: Floats | None
) -> ForecastEvents:
    """Copy the counted comparisons of the boards whose `settings` have terms."""
    member_count = int(batch.headers["size"].sum())
    events, members, features = output = ForecastEvents(
        np.empty(len(batch.headers), FORECAST_EVENT),
        np.empty(member_count, FORECAST_MEMBER),
        np.empty((member_count, batch.features.shape[1])),
    )
    margins = np.zeros(0) if margins is None else np.ascontiguousarray(margins)
    event_count, member_count = _copy_events(settings, batch, margins, output)
    if event_count == len(events):
        return output
    used = events[:event_count], members[:member_count], features[:member_count]
    return ForecastEvents._make(array.copy() for array in used)  # the journal retains them


def concatenate_events(parts: list[ForecastEvents]) -> ForecastEvents:
    """Join `parts`, whose `first_member` fields are modified."""
    if len(parts) == 1:
        return parts[0]
    member_count = 0
    for part in parts:
        part.events["first_member"] += member_count
        member_count += len(part.members)
    # As bytes, since NumPy copies records one field at a time.
    events, members = (
        np.concatenate([part[field].view(np.uint8) for part in parts]).view(parts[0][field].dtype)
        for field in range(2)
    )
    return ForecastEvents(events, members, np.concatenate([part.features for part in parts]))


def take_events(source: ForecastEvents, indices: Ints) -> ForecastEvents:
    """Copy the events at `indices`, with only their members."""
    events = source.events.take(indices)
    member_count = int(events["size"].sum())
    features = np.empty((member_count, source.features.shape[1]))
    output = ForecastEvents(events, np.empty(member_count, FORECAST_MEMBER), features)
    _copy_members(source, output)
    return output


@jit_no_alloc
def _copy_members(source: ForecastEvents, output: ForecastEvents) -> None:
    """Copy the members of `output.events` from `source`, and update each `first_member`."""
    row = uint64(0)
    for event in output.events:
        first, event.first_member = uint64(event.first_member), row
        for source_row in range(first, first + uint64(event.size)):
            output.members[row] = source.members[source_row]
            for feature in range(source.features.shape[1]):
                output.features[row, feature] = source.features[source_row, feature]
            row += uint64(1)


@jit_no_alloc
def _copy_events(
    settings: RecordArray, batch: IngestBatch, margins: Floats, output: ForecastEvents
) -> tuple[int, int]:
    event_count = member_count = 0
    for index in range(len(batch.headers)):
        header, board = batch.headers[index], batch.boards[index]
        if board < 0 or header.shape >= HIDE or not settings[board].term_count:
            continue
        event = output.events[event_count]
        event.time, event.board, event.shape = batch.times[index], board, header.shape
        event.weight = -batch.weights[index] if header.retract else batch.weights[index]
        event.first_member, event.size, event.margin = member_count, header.size, np.nan
        if len(margins) and settings[board].uses_margin and margins[index] >= 0:
            event.margin = min(margins[index], _MAX_MAGNITUDE)
        for source in range(header.first_participant, header.first_participant + header.size):
            member, participant = output.members[member_count], batch.participants[source]
            member.item, member.slot = batch.items[source], participant.slot
            member.is_teammate = participant.is_teammate
            is_ranked = header.shape != NO_CHOICE and participant.rank < header.rank_count
            member.rank = participant.rank if is_ranked else -1
            for feature in range(output.features.shape[1]):
                value = min(max(batch.features[source, feature], -_MAX_MAGNITUDE), _MAX_MAGNITUDE)
                output.features[member_count, feature] = value
            member_count += 1
        event_count += 1
    return event_count, member_count


@jit_inline
def write_sides(settings: Any, source: ForecastEvents, event: Any, work: Workspace) -> int:
    """Write each side's rank, slot and features, and each member's row. Return the side count."""
    row = uint64(0)
    for index in range(uint64(event.size)):
        source_index = uint64(event.first_member) + index
        member = source.members[source_index]
        if not member.is_teammate:
            row += uint64(1)
            work.ranks[row] = member.rank if member.rank >= 0 else UNRANKED
            work.slots[row] = member.slot if settings.slot_row >= 0 else -1
            work.terms[row, NO_CHOICE_TERM] = work.terms[row, TIE_TERM] = 0.0
            for feature in range(settings.term_count - FEATURE_TERMS):
                work.terms[row, FEATURE_TERMS + feature] = source.features[source_index, feature]
        work.member_rows[index] = row
    return np.int64(row)  # type: ignore[return-value]


@jit_inline
def add_no_choice(settings: Any, event: Any, work: Workspace, side_count: int) -> tuple[Any, Any]:
    """Add the no-choice alternative, if the event has one. Return the range of rows."""
    if not settings.has_no_choice or event.shape == ORDER:
        return uint64(1), uint64(side_count + 1)
    return _add_alternative(settings, work, side_count, NO_CHOICE_TERM, event.shape == NO_CHOICE)


@jit_inline
def _add_alternative(
    settings: Any, work: Workspace, side_count: int, intercept_term: int, is_chosen: Any
) -> tuple[Any, Any]:
    row = 0 if is_chosen else side_count + 1
    for term in range(settings.term_count):
        work.terms[row, term] = term == intercept_term
    work.ranks[row], work.slots[row] = 0 if is_chosen else UNRANKED, -1
    return uint64(not is_chosen), uint64(side_count + 2 - is_chosen)


@jit_inline
def calibrate_sides(work: Workspace, side_count: int, term_count: int) -> None:
    """Shrink the first `term_count` terms of each side for the sides' variances."""
    variance_sum = 0.0
    for row in range(uint64(1), uint64(side_count + 1)):
        variance_sum += work.variances[row, VARIANCE_LEVEL]
    factor = _compute_calibration_factor(variance_sum / side_count)
    for row in range(uint64(1), uint64(side_count + 1)):
        for term in range(term_count):
            work.terms[row, term] *= factor


@jit_inline
def add_context_utilities(
    arrays: ForecastArrays, event: Any, work: Workspace, side_count: int, rows: tuple[Any, Any]
) -> tuple[Any, Any]:
    """Add the blend's intercepts, features and slots to the utilities of the sides' items.

    Return the range `rows`, extended by the draw outcome if the event has one.
    """
    settings, (start, end) = arrays.settings[event.board], rows
    for row in range(start, end):
        utility = sum_terms(
            arrays, event.board, work.terms, row, ITEM_TERM_COUNT, settings.term_count
        )
        if row > 0 and row <= side_count:
            utility += work.utilities[row, LEVEL_COUNT]
        if work.slots[row] >= 0:
            utility += arrays.slots[settings.slot_row, work.slots[row], LEVEL_COUNT, VALUE]
        work.utilities[row, LEVEL_COUNT] = utility
    if settings.is_davidson and side_count == 2 and end - start == 2:
        return _add_draw(arrays, event, work)
    return start, end


@jit_inline
def _add_draw(arrays: ForecastArrays, event: Any, work: Workspace) -> tuple[Any, Any]:
    """Add Davidson's draw outcome to two sides. Return the range of rows."""
    settings, is_draw = arrays.settings[event.board], work.ranks[1] == work.ranks[2]
    rows, row = _add_alternative(settings, work, 2, TIE_TERM, is_draw), 0 if is_draw else 3
    work.ranks[1], work.ranks[2] = UNRANKED if is_draw else 0, UNRANKED
    mean_utility = (work.utilities[1, LEVEL_COUNT] + work.utilities[2, LEVEL_COUNT]) / 2
    work.utilities[row, LEVEL_COUNT] = mean_utility + arrays.blends[event.board, WEIGHTS, TIE_TERM]
    for term in range(settings.term_count):
        work.terms[row, term] += (work.terms[1, term] + work.terms[2, term]) / 2
    return rows
