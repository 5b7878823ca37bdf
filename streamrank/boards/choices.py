"""Decomposes events into Plackett-Luce choices, and scores the prediction of each choice.

Each item wins one choice among itself and all lower-ranked items. Items with equal rank also tie
with each other. The choices of a long ranking are written as one row; see `Counts`. Events that
need general rows are only listed here, for `boards.general_choices`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from streamrank.boards.admission import IngestBatch, is_event_scored
from streamrank.boards.prediction import EMPTY_SUMMARY, add_strength, score_choice, score_prediction
from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_inline, jit_internal, jit_no_alloc, prefetch_element
from streamrank.events.grammar import HIDE, NO_CHOICE, ORDER
from streamrank.storage.counts import Counts
from streamrank.storage.store import MIN_ALIGNED_HALF_LIFE, StoreArrays
from streamrank.storage.summation import LARGE_COMPARISONS, add_compensated

_PREFETCH_DISTANCE = 16  # participants
_MAX_SUMMED_WEIGHT = 1e6  # bounds the rounding error that a retraction leaves in `decay_sum`
PAIRS, SETS = range(2)
GENERAL_EVENTS, PAIR_DRAWS = range(2)


class ChoiceBuffer(NamedTuple):
    """The output buffer of `write_choices`."""

    counts: Counts
    lengths: Ints  # PAIRS, SETS
    metrics: Floats  # see `boards.prediction`; LIKELIHOOD is that of the choices not yet in LOSS
    # The lists GENERAL_EVENTS and PAIR_DRAWS, which span the whole batch.
    list_lengths: Ints
    listed_events: Ints  # by list and index
    listed_counts: Floats  # the events' signed counts, in stored units


@jit_no_alloc
def write_choices(
    arrays: StoreArrays, batch: IngestBatch, buffer: ChoiceBuffer, first_event: int
) -> int:
    """Refill `buffer` with choices from event `first_event` on. Return the next event index."""
    buffer.lengths[PAIRS] = buffer.lengths[SETS] = 0
    for event in range(first_event, len(batch.headers)):
        header = batch.headers[event]
        if batch.boards[event] < 0 or header.shape >= HIDE:
            continue
        written = max(buffer.lengths[PAIRS], buffer.counts.starts[buffer.lengths[SETS]])
        board = arrays.boards[uint64(batch.boards[event])]
        if written + _get_max_members(header, board) > len(buffer.counts.members):
            return event
        count = -batch.weights[event] if header.retract else batch.weights[event]
        if board.half_life:
            decay_factor = _compute_decay_factor(batch.times[event], board)
            decayed_weight = min(max(count, -_MAX_SUMMED_WEIGHT), _MAX_SUMMED_WEIGHT) * decay_factor
            board.decay_sum += decayed_weight
            board.squared_decay_sum += decayed_weight * decay_factor
            count *= decay_factor
        start = uint64(header.first_participant)
        end = uint64(header.first_participant + header.size)
        for index in range(start, end):
            if index + uint64(_PREFETCH_DISTANCE) < len(batch.items):
                prefetch_element(arrays.items, batch.items[index + uint64(_PREFETCH_DISTANCE)])
                prefetch_element(arrays.weights, batch.items[index + uint64(_PREFETCH_DISTANCE)])
            item, residuals = batch.items[index], arrays.comparison_residuals
            arrays.items[item].comparisons = add_compensated(
                arrays.items[item].comparisons, count, residuals, item, LARGE_COMPARISONS
            )

        # The prediction metrics use the event's weight without decay.
        weight = batch.weights[event] if is_event_scored(batch, event) else 0.0
        no_choice = board.no_choice_index if header.shape != ORDER else -1
        amounts = count, weight
        if _needs_general_rows(header, board):
            _append_event(buffer, GENERAL_EVENTS, event, count)
            continue
        if header.size == 2 and no_choice < 0 and batch.participants[end - uint64(1)].rank == 0:
            _append_event(buffer, PAIR_DRAWS, event, count)
        if header.shape == NO_CHOICE:
            spans: Any = (start, start), (start, end)
            _write_choice(arrays, batch, buffer, board, spans, no_choice, amounts)
        is_one_row = header.is_long_ranking and not board.requires_sets
        if is_one_row:
            _write_ranking(arrays, batch, buffer, board, header, no_choice, amounts)
        while start < end and batch.participants[start].rank < header.rank_count:
            group_end, rank = start + uint64(1), batch.participants[start].rank
            while group_end < end and batch.participants[group_end].rank == rank:
                group_end += uint64(1)
            opponent_count = np.int64(end - group_end) + (no_choice >= 0)
            if opponent_count == 1 or (opponent_count and not is_one_row):
                for index in range(start, group_end):
                    spans = (index, index + uint64(1)), (group_end, end)
                    _write_choice(arrays, batch, buffer, board, spans, no_choice, amounts)
            if group_end - start > 1:
                spans = (start, group_end), (end, end)
                _write_choice(arrays, batch, buffer, board, spans, -1, amounts)
            start = group_end
    return len(batch.headers)


@jit_no_alloc
def count_max_members(arrays: StoreArrays, batch: IngestBatch, event: int) -> int:
    """Return the buffer capacity that `event` needs."""
    if batch.boards[event] < 0:
        return 0
    return _get_max_members(batch.headers[event], arrays.boards[batch.boards[event]])


@jit_inline
def _needs_general_rows(header: Any, board: Any) -> Any:
    has_no_choice = header.shape != ORDER and board.no_choice_index >= 0
    has_draw = board.is_davidson and header.side_count == 2 and not has_no_choice
    return header.has_teams or board.feature_count > 0 or has_draw


@jit_inline
def _append_event(buffer: ChoiceBuffer, list_index: int, event: int, count: float) -> None:
    index = buffer.list_lengths[list_index]
    buffer.listed_events[list_index, index], buffer.listed_counts[list_index, index] = event, count
    buffer.list_lengths[list_index] += 1


@jit_inline
def _get_max_members(header: Any, board: Any) -> int:
    if _needs_general_rows(header, board):
        return 0
    is_expanded = header.is_long_ranking and board.requires_sets
    # The operands are signed, since numba unifies uint64 with the 0 above to float64.
    return int(np.int64(header.max_members) + np.int64(header.implied_pairs) * is_expanded)


@jit_internal
def _write_ranking(
    arrays: StoreArrays,
    batch: IngestBatch,
    buffer: ChoiceBuffer,
    board: Any,
    header: Any,
    no_choice_node: int,
    amounts: tuple[float, float],
) -> None:
    """Write an event's choices with two or more opponents as one ranking, and score each choice.

    The other arguments are as for `_write_choice`.
    """
    counts, (count, weight) = buffer.counts, amounts
    start, size = counts.starts[buffer.lengths[SETS]], int(header.size) + (no_choice_node >= 0)
    buffer.lengths[SETS] += 1
    counts.starts[buffer.lengths[SETS]] = start + size
    suffix = opponents = EMPTY_SUMMARY
    lower_rank, opponent_offset = -1, size
    for offset in range(size - 1, -1, -1):
        item, slot, rank = no_choice_node, 0, header.rank_count
        if offset < header.size:
            index = header.first_participant + offset
            item, rank = int(batch.items[index]), batch.participants[index].rank
            slot = int(batch.participants[index].slot) * (board.multipliers > 0)
        if rank != lower_rank:
            lower_rank, opponent_offset, opponents = rank, offset + 1, suffix
        has_choice, cell = size - opponent_offset >= 2, start + offset
        counts.members[cell], counts.slots[cell] = item, slot
        counts.set_wins[cell] = count if has_choice else 0.0
        counts.opponent_offsets[cell] = opponent_offset
        strength = arrays.weights[item] * arrays.multipliers[board.multipliers, slot]
        if has_choice:
            score_choice(buffer.metrics, weight, strength, add_strength(opponents, strength))
        suffix = add_strength(suffix, strength)


@jit_inline
def _compute_decay_factor(time: float, board: Any) -> Any:
    """Return 2 ** ((time − landmark) / half_life), with a landmark-independent mantissa."""
    half_life = board.half_life
    if half_life < MIN_ALIGNED_HALF_LIFE:
        return 2.0 ** ((time - board.landmark) / half_life)
    periods = np.floor(time / half_life)
    exponent = periods - np.rint(board.landmark / half_life)
    if exponent < -1022:
        return 0.0
    power_of_two = np.int64((np.int64(exponent) + 1023) << 52).view(np.float64)
    return 2.0 ** ((time - periods * half_life) / half_life) * power_of_two


@jit_inline
def _write_choice(
    arrays: StoreArrays,
    batch: IngestBatch,
    buffer: ChoiceBuffer,
    board: Any,
    spans: tuple[Any, Any],
    no_choice_node: int,
    amounts: tuple[float, float],
) -> None:
    """Write one choice set: two participant ranges, and `no_choice_node` unless it is −1.

    `spans` is (winners, others), and `amounts` is (count, weight in the prediction metrics). The
    count is divided between the winners. If there are none, the no-choice item wins.
    """
    winners, others = spans
    count, weight = amounts
    counts, is_biased = buffer.counts, board.multipliers > 0
    winner_count: Any = np.int64(winners[1] - winners[0])
    first, second = winners[0], others[0] if winner_count == 1 else winners[0] + uint64(1)
    if (
        winner_count + np.int64(others[1] - others[0]) == 2
        and no_choice_node < 0
        and not board.set_prior
        and not (is_biased and (batch.participants[first].slot or batch.participants[second].slot))
    ):
        winner, loser = batch.items[first], batch.items[second]
        for _ in range(winner_count):
            index = uint64(buffer.lengths[PAIRS])
            counts.winners[index], counts.losers[index] = winner, loser
            counts.pair_wins[index] = count / winner_count
            buffer.lengths[PAIRS] += 1
            winner_weight, loser_weight = arrays.weights[winner], arrays.weights[loser]
            hit = ((winner_weight > loser_weight) + (winner_weight >= loser_weight)) / 2
            probability = winner_weight / (winner_weight + loser_weight)
            score_prediction(buffer.metrics, weight / winner_count, probability, hit)
            winner, loser = loser, winner
        return

    start = end = counts.starts[buffer.lengths[SETS]]
    for span, wins in ((winners, count / max(winner_count, 1)), (others, 0.0)):
        for participant in range(span[0], span[1]):
            counts.members[end], counts.set_wins[end] = batch.items[participant], wins
            counts.slots[end] = batch.participants[participant].slot * is_biased
            end += 1
    if no_choice_node >= 0:
        counts.members[end], counts.slots[end] = no_choice_node, 0
        counts.set_wins[end] = 0.0 if winner_count else count
        end += 1
    buffer.lengths[SETS] += 1
    counts.starts[buffer.lengths[SETS]] = end
    chosen = (start, start + winner_count) if winner_count else (end - 1, end)
    _score_set(arrays, buffer, board.multipliers, start, end, chosen, weight)


@jit_inline
def _score_set(
    arrays: StoreArrays,
    buffer: ChoiceBuffer,
    row: int,
    start: int,
    end: int,
    chosen: Any,
    weight: float,
) -> None:
    members, slots = buffer.counts.members, buffer.counts.slots
    summary = EMPTY_SUMMARY
    for index in range(start, end):
        strength = arrays.weights[members[index]] * arrays.multipliers[row, slots[index]]
        summary = add_strength(summary, strength)
    for index in range(chosen[0], chosen[1]):
        strength = arrays.weights[members[index]] * arrays.multipliers[row, slots[index]]
        score_choice(buffer.metrics, weight / (chosen[1] - chosen[0]), strength, summary)
