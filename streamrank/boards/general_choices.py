"""Decomposes events with features, teams or a draw outcome into general rows, and scores them.

The decomposition is that of `boards.choices`, with sides in the role of items: each side wins one
choice among itself and all lower-ranked sides, and sides of equal rank tie with each other.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from streamrank.boards.admission import IngestBatch, is_event_scored
from streamrank.boards.prediction import EMPTY_SUMMARY, add_strength, score_choice
from streamrank.common.array_types import Floats, Ints, RecordArray
from streamrank.common.jit import jit_inline, jit_internal, jit_no_alloc
from streamrank.events.grammar import NO_CHOICE, ORDER
from streamrank.storage.general_rows import (
    GeneralRows,
    allocate_general_rows,
    get_alternative_range,
    get_side_range,
    slice_general_rows,
)
from streamrank.storage.general_table import GeneralTable
from streamrank.storage.general_updates import add_general_rows
from streamrank.storage.store import CountStore

RowUpdater = Callable[[CountStore, GeneralTable, GeneralRows], None]

CHUNK_MEMBERS = 1 << 14
_MIN_PROJECTED_FRACTION = 0.95  # of new rows in a chunk, to reserve for the rest of the batch


class EventCounts(NamedTuple):
    """Events of a batch, with their signed counts in stored units."""

    events: Ints
    counts: Floats


class _RowBuffer(NamedTuple):
    rows: GeneralRows  # with each outcome's share of its event's count
    sources: Ints  # by row: its index in `EventCounts`


def add_general_events(
    store: CountStore,
    batch: IngestBatch,
    source: EventCounts,
    metrics: Floats,
    update_rows: RowUpdater,
) -> None:
    """Count the events of `source` as general rows, and add their predictions to `metrics`."""
    table, arrays = store.general, store.arrays
    utilities, old_sizes, is_first_chunk = np.empty(0), table.sizes, True
    for buffer, end in _write_chunks(store, table, batch, source):
        if len(utilities) <= len(buffer.rows.wins):
            utilities = np.empty(2 * len(buffer.rows.wins))
        model = arrays.boards, arrays.weights, arrays.multipliers, store.coefficients
        _score_rows(*model, batch, source, buffer, utilities, metrics)
        _scale_shares(buffer, source.counts)
        update_rows(store, table, buffer.rows)
        # Growing the table once is cheaper than copying it repeatedly.
        if is_first_chunk and len(table) - old_sizes[0] > _MIN_PROJECTED_FRACTION * end:
            _reserve_remaining_rows(store, batch, source.events[end:])
        is_first_chunk = False


def add_pair_draws(store: CountStore, batch: IngestBatch, source: EventCounts) -> None:
    """Record the draws in `source`, which pairs or sets have already counted as half wins."""
    for buffer, _ in _write_chunks(store, store.pair_draws, batch, source):
        _scale_shares(buffer, source.counts)
        buffer.rows.wins[:] = 0
        add_general_rows(store, store.pair_draws, buffer.rows)


def _reserve_remaining_rows(store: CountStore, batch: IngestBatch, events: Ints) -> None:
    """Reserve one row for each of `events`, which is the least that they need if all are new."""
    if len(events):
        counts = (int(batch.headers[name][events].sum()) for name in ("side_count", "size"))
        sizes = len(events), next(counts), next(counts)
        store.general.reserve_rows(sizes, store.get_count("boards"))


def _write_chunks(
    store: CountStore, table: GeneralTable, batch: IngestBatch, source: EventCounts
) -> Iterator[tuple[_RowBuffer, int]]:
    """Yield the rows of `source` in chunks, each with the index of its last event plus 1.

    A chunk is valid until the next one is requested.
    """
    capacity, start = min(2 * len(batch.items) + 2, CHUNK_MEMBERS), 0
    buffer = _allocate_buffer(capacity, table.feature_count)
    while start < len(source.events):
        end, row_count = _write_events(store.arrays.boards, batch, source.events, start, buffer)
        if end == start:  # one event exceeds the buffer
            buffer = _allocate_buffer(capacity := 2 * capacity, table.feature_count)
            continue
        yield _RowBuffer(slice_general_rows(buffer.rows, row_count), buffer.sources), end
        start = end


def _allocate_buffer(capacity: int, feature_count: int) -> _RowBuffer:
    rows = allocate_general_rows((capacity // 2, capacity, capacity), feature_count)
    return _RowBuffer(rows, np.empty(capacity // 2, np.int64))


@jit_no_alloc
def _write_events(
    boards: RecordArray, batch: IngestBatch, events: Ints, first: int, buffer: _RowBuffer
) -> tuple[int, int]:
    """Write the `events` from index `first` on that fit. Return the next index and row count."""
    row_count = 0
    for index in range(first, len(events)):
        event = events[index]
        board = boards[batch.boards[event]]
        row_end = _write_event(batch, batch.headers[event], board, buffer.rows, row_count)
        if row_end < 0:
            return index, row_count
        for row in range(row_count, row_end):
            buffer.sources[row] = index
        row_count = row_end
    return len(events), row_count


@jit_inline
def _write_event(batch: IngestBatch, header: Any, board: Any, rows: GeneralRows, row: int) -> int:
    """Write one event from `row` on. Return the new row count, or −1 if `rows` is too small."""
    participants, no_choice = batch.participants, -1
    if header.shape != ORDER:
        no_choice = board.no_choice_index
    start = np.int64(header.first_participant)
    end = start + np.int64(header.size)
    if header.shape == NO_CHOICE:
        return _write_row(batch, board, rows, row, (start, start), (start, end), no_choice)
    while start < end and participants[start].rank < header.rank_count:
        group_end, side_count = start + 1, 1
        while group_end < end and participants[group_end].rank == participants[start].rank:
            side_count += not participants[group_end].is_teammate
            group_end += 1
        side_start = start if group_end < end or no_choice >= 0 else group_end
        while side_start < group_end and row >= 0:
            side_end = side_start + 1
            while side_end < group_end and participants[side_end].is_teammate:
                side_end += 1
            side = side_start, side_end
            row = _write_row(batch, board, rows, row, side, (group_end, end), no_choice)
            side_start = side_end
        if side_count > 1 and row >= 0:
            row = _write_row(batch, board, rows, row, (start, group_end), (end, end), -1)
        if row < 0:
            return row
        start = group_end
    if header.side_count == 2 and no_choice < 0:  # the event is one row
        last, first_alternative = row - 1, rows.starts[row - 1]
        rows.has_draw[last] = board.is_davidson
        if rows.wins[first_alternative] < 1:
            rows.draws[last] = 1.0
            if board.is_davidson:
                rows.wins[first_alternative] = rows.wins[first_alternative + 1] = 0.0
    return row


@jit_internal
def _write_row(
    batch: IngestBatch,
    board: Any,
    rows: GeneralRows,
    row: int,
    winners: tuple[Any, Any],
    others: tuple[Any, Any],
    no_choice_node: int,
) -> int:
    """Write the sides in two participant ranges, and `no_choice_node` unless it is −1.

    The `winners` share one win. If there are none, no-choice wins. Return `row` + 1, or −1 if
    `rows` is too small.
    """
    one, first = uint64(1), uint64(rows.starts[row])
    alternative, member = first, uint64(rows.member_starts[first])
    member_count = winners[1] - winners[0] + others[1] - others[0] + 1
    if np.int64(member) + member_count > len(rows.members):
        return -1
    feature_count, winner_end = min(board.feature_count, rows.features.shape[1]), first
    for is_winner in (True, False):
        span = winners if is_winner else others
        for index in range(uint64(span[0]), uint64(span[1])):
            participant = batch.participants[index]
            if not participant.is_teammate:
                rows.slots[alternative] = participant.slot * (board.multipliers > 0)
                for feature in range(rows.features.shape[1]):
                    value = batch.features[index, feature] if feature < feature_count else 0.0
                    rows.features[alternative, feature] = value
                rows.wins[alternative] = 0.0
                alternative += one
            rows.members[member] = batch.items[index]
            member += one
            rows.member_starts[alternative] = member
        if is_winner:
            winner_end = alternative
    for winner in range(first, winner_end):
        rows.wins[winner] = 1 / (winner_end - first)
    if no_choice_node >= 0:
        for feature in range(rows.features.shape[1]):
            rows.features[alternative, feature] = 0.0
        rows.members[member], rows.slots[alternative] = no_choice_node, 0
        rows.wins[alternative] = winner_end == first
        alternative += one
        rows.member_starts[alternative] = member + one
    rows.starts[row + 1], rows.has_draw[row], rows.draws[row] = alternative, False, 0.0
    return row + 1


@jit_no_alloc
def _scale_shares(buffer: _RowBuffer, counts: Floats) -> None:
    rows = buffer.rows
    for row in range(len(rows.draws)):
        count = counts[buffer.sources[row]]
        rows.draws[row] *= count
        for alternative in get_alternative_range(rows, row):
            rows.wins[alternative] *= count


@jit_no_alloc
def _score_rows(
    boards: RecordArray,
    weights: Floats,
    multipliers: Floats,
    coefficients: Floats,
    batch: IngestBatch,
    source: EventCounts,
    buffer: _RowBuffer,
    utilities: Floats,
    metrics: Floats,
) -> None:
    """Add each outcome's prediction to `metrics`. `utilities` is scratch space for one row."""
    rows = buffer.rows
    for row in range(len(rows.draws)):
        event = source.events[buffer.sources[row]]
        if not is_event_scored(batch, event):
            continue
        board_index, size, max_utility = batch.boards[event], 0, -np.inf
        board = boards[board_index]
        for alternative in get_alternative_range(rows, row):
            utility, product = 0.0, multipliers[board.multipliers, rows.slots[alternative]]
            for member in get_side_range(rows, alternative):
                weight = weights[rows.members[member]]
                if not 1e-300 < product * weight < 1e300:
                    utility, product = utility + np.log(product), 1.0
                product *= weight
            for feature in range(board.feature_count):
                utility += coefficients[board_index, feature] * rows.features[alternative, feature]
            utilities[size] = utility + np.log(product)
            size += 1
        if rows.has_draw[row]:
            utilities[size] = board.tie_score + (utilities[0] + utilities[1]) / 2
            size += 1
        for outcome in range(size):
            max_utility = max(max_utility, utilities[outcome])
        summary = EMPTY_SUMMARY
        for outcome in range(size):
            gap = utilities[outcome] - max_utility
            utilities[outcome] = np.exp(gap) if gap < 0 else 1.0
            summary = add_strength(summary, utilities[outcome])
        for outcome in range(size):
            is_draw = rows.has_draw[row] and outcome == 2
            share = rows.draws[row] if is_draw else rows.wins[rows.starts[row] + outcome]
            if share != 0:
                score_choice(metrics, share * batch.weights[event], utilities[outcome], summary)
