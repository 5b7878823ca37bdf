"""The flows of the stored rankings, in time linear in their length.

A backward pass sums the strengths of each member's lower-ranked opponents. A forward pass sums the
rates to the higher-ranked members.
"""

from typing import Any

from numpy import uint64

from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_inline, jit_internal, jit_no_alloc
from streamrank.model.rates import compute_choice_probability, compute_set_rate
from streamrank.storage.set_updates import get_member_range
from streamrank.storage.store import SLOT_COUNT, StoreArrays


@jit_no_alloc
def update_ranking_flows(arrays: StoreArrays, boards: Ints, nodes: Ints, mle: bool) -> None:
    """Recompute `arrays.ranking_flows` from the weights. `nodes` are those of `boards`."""
    if not len(arrays.ranking_flows):
        return
    for item in nodes:
        flows = arrays.ranking_flows[item]
        flows.inflow = flows.outflow = flows.information = 0.0
    no_slots = arrays.weights[:0]
    for board_index in boards:
        _sum_rankings(arrays, arrays.boards[board_index], mle, no_slots, no_slots)


@jit_internal
def add_ranking_slot_derivatives(
    arrays: StoreArrays, board_index: int, gradient: Floats, information: Floats
) -> None:
    """Add each slot's Σ (wins − n · p) to `gradient` and Σ n · p · (1 − p) to `information`.

    The no-choice item uses cell SLOT_COUNT. Rankings that do not depend on the slots are skipped.
    """
    _sum_rankings(arrays, arrays.boards[board_index], True, gradient, information)


@jit_internal
def _sum_rankings(
    arrays: StoreArrays, board: Any, mle: bool, slot_gradient: Floats, slot_information: Floats
) -> None:
    """Add the terms of the rankings to the slot arrays, or by item if those are empty."""
    index, is_by_slot = board.last_ranking, len(slot_gradient) > 0
    while index >= 0:
        record = arrays.sets[index]
        index = record.previous_set
        if not record.win_total or (is_by_slot and not _depends_on_slots(arrays, board, record)):
            continue
        # The higher ranks' choices have n wins and set strength D. With `suffix` the strength of
        # this rank and all lower ones, the moments are Σ n · (suffix / D) and Σ n · (suffix / D)².
        suffix = _sum_opponent_strengths(arrays, board, record)
        loss_rate = first_moment = second_moment = 0.0
        rank_rate = rank_first_moment = rank_second_moment = 0.0  # the terms of the current rank
        for i in get_member_range(record):
            member = arrays.members[i]
            flows = arrays.ranking_flows[member.item]
            multiplier = arrays.multipliers[board.multipliers, member.slot]
            strength, opponents = arrays.weights[member.item] * multiplier, flows.opponent_strength
            wins, set_size = max(member.wins, 0.0), record.size - member.offset + 1.0
            rate = compute_set_rate(wins, strength + opponents, set_size, mle)
            loss_probability = compute_choice_probability(opponents, strength + opponents)
            share = compute_choice_probability(strength, suffix)
            information = wins * loss_probability * (1 - loss_probability)
            information += share * max(first_moment - share * second_moment, 0.0)
            if is_by_slot:
                cell = SLOT_COUNT if member.item == board.no_choice_index else int(member.slot)
                slot_gradient[cell] += rate * opponents - loss_rate * strength
                slot_information[cell] += information
            else:
                flows.inflow += rate * opponents
                flows.outflow += loss_rate * multiplier
                flows.information += information
            rank_rate += rate
            rank_first_moment += wins * loss_probability
            rank_second_moment += wins * loss_probability**2
            if record.start + member.offset == i + uint64(1):  # the last member of its rank
                ratio, suffix, loss_rate = opponents / suffix, opponents, loss_rate + rank_rate
                first_moment = first_moment * ratio + rank_first_moment
                second_moment = second_moment * ratio**2 + rank_second_moment
                rank_rate = rank_first_moment = rank_second_moment = 0.0


@jit_inline
def _sum_opponent_strengths(arrays: StoreArrays, board: Any, record: Any) -> float:
    """Set each member's `opponent_strength`, and return the strength of the whole ranking."""
    total = opponents = 0.0
    for offset in range(record.size, 0, -1):
        member = arrays.members[record.start + uint64(offset - 1)]
        if member.offset == offset:
            opponents = total
        arrays.ranking_flows[member.item].opponent_strength = opponents
        total += arrays.weights[member.item] * arrays.multipliers[board.multipliers, member.slot]
    return total


@jit_inline
def _depends_on_slots(arrays: StoreArrays, board: Any, record: Any) -> bool:
    depends_on_slots = False
    for i in get_member_range(record):
        member = arrays.members[i]
        depends_on_slots |= member.slot > 0 or member.item == board.no_choice_index
    return depends_on_slots
