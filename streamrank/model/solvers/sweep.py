"""One in-place ASR iteration: each item in order takes the weight that balances its flows."""

from typing import Any

import numpy as np
from numpy import uint64

from streamrank.common import jit
from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_fastmath, jit_inline, jit_inline_fastmath, jit_no_alloc
from streamrank.model import rates
from streamrank.model.problem import RankingProblem
from streamrank.model.ranking_flows import update_ranking_flows
from streamrank.storage.rows import get_entry_range, prefetch_row
from streamrank.storage.store import SLOT_BITS, StoreArrays, get_multiplier, get_set


@jit_inline
def get_strength(arrays: StoreArrays, item: Any, multiplier_row: int, slot: Any) -> Any:
    """Return the weight of `item` times its board's multiplier for `slot`."""
    return arrays.weights[item] * arrays.multipliers[multiplier_row, slot]


@jit_inline_fastmath
def compute_pair_flows(arrays: StoreArrays, item: Any, mle: bool) -> tuple[float, float]:
    """Compute Σ w_j · rate(j→item) and Σ rate(item→j) over the plain pairs of `item`."""
    won, lost, weights = arrays.won, arrays.lost, arrays.weights
    inflow = outflow = 0.0
    if not mle:
        for entry in get_entry_range(won, item):
            inflow += max(won.counts[entry], 0.0) * weights[won.indices[entry]]
        outflow = arrays.items[item].loss_total
        return rates.compute_asr_rate(inflow, 2.0), rates.compute_asr_rate(outflow, 2.0)
    weight = weights[item]
    for entry in get_entry_range(won, item):
        wins, loser_weight = max(won.counts[entry], 0.0), weights[won.indices[entry]]
        inflow += rates.compute_pair_rate(wins * loser_weight, weight + loser_weight, True)
    for entry in get_entry_range(lost, item):
        losses, winner_weight = max(lost.counts[entry], 0.0), weights[lost.indices[entry]]
        outflow += rates.compute_pair_rate(losses, weight + winner_weight, True)
    return inflow, outflow


@jit_inline
def compute_set_flows(arrays: StoreArrays, item: Any, mle: bool) -> tuple[float, float]:
    """Compute the same sums over the other sets and the rankings of `item`.

    The sets' strengths and `arrays.ranking_flows` must be current.
    """
    rows = arrays.memberships
    multiplier_row = arrays.boards[arrays.items[item].board].multipliers
    inflow = outflow = 0.0
    if len(arrays.ranking_flows):
        inflow, outflow = arrays.ranking_flows[item].inflow, arrays.ranking_flows[item].outflow
    for entry in get_entry_range(rows, item):
        prefetch_entry = min(entry + uint64(12), uint64(len(rows.indices) - 1))
        jit.prefetch_element(arrays.sets, rows.indices[prefetch_entry] >> uint64(SLOT_BITS))
        record, multiplier = get_set(arrays, entry), get_multiplier(arrays, multiplier_row, entry)
        strength = arrays.weights[item] * multiplier
        other_strength = record.total_weight - strength
        losses = record.win_total - rows.counts[entry]
        if other_strength < 1e-6 * strength:  # the subtraction has lost most significant digits
            other_strength, losses = _sum_opponents(arrays, record, item, multiplier_row)
        unit_rate = rates.compute_set_rate(1.0, strength + other_strength, record.size, mle)
        inflow += rows.counts[entry] * other_strength * unit_rate
        outflow += losses * multiplier * unit_rate
    return inflow, outflow


@jit_inline
def _sum_opponents(
    arrays: StoreArrays, record: Any, item: Any, multiplier_row: int
) -> tuple[float, float]:
    """Sum the strengths and the wins of the members of the set `record` other than `item`."""
    rows, strength, wins = arrays.memberships, 0.0, 0.0
    for entry in range(record.start, record.start + record.size):
        member = arrays.members[entry]
        if member.item != item:
            strength += get_strength(arrays, member.item, multiplier_row, member.slot)
            wins += rows.counts[rows.spans[member.item].start + member.offset]
    return strength, wins


@jit_inline
def compute_flows(
    arrays: StoreArrays, item: Any, prior: float, mle: bool, has_sets: bool
) -> tuple[float, float]:
    """Compute the total flow into `item` and the total rate out of it, anchor included."""
    inflow, outflow = compute_pair_flows(arrays, item, mle)
    if has_sets:
        set_inflow, set_outflow = compute_set_flows(arrays, item, mle)
        inflow, outflow = inflow + set_inflow, outflow + set_outflow
    anchor_rate = rates.compute_anchor_rate(arrays.weights[item], prior, mle)
    return inflow + anchor_rate, outflow + anchor_rate


@jit_inline
def balance_weight(inflow: float, outflow: float) -> float:
    return min(max(inflow / outflow, rates.MIN_ITEM_WEIGHT), rates.MAX_ITEM_WEIGHT)


@jit_inline
def set_weight(arrays: StoreArrays, item: Any, weight: float) -> None:
    """Set the weight of `item`, and update the strengths of its sets."""
    rows, change = arrays.memberships, weight - arrays.weights[item]
    multiplier_row = arrays.boards[arrays.items[item].board].multipliers
    for entry in get_entry_range(rows, item):
        multiplier = get_multiplier(arrays, multiplier_row, entry)
        get_set(arrays, entry).total_weight += change * multiplier
    arrays.weights[item] = weight


@jit_no_alloc
def update_set_strengths(arrays: StoreArrays, boards: Ints) -> None:
    """Recompute the strength of every set of `boards` from the weights."""
    for board in boards:
        multiplier_row, index = arrays.boards[board].multipliers, arrays.boards[board].last_set
        while index >= 0:
            record, strength = arrays.sets[index], 0.0
            for entry in range(record.start, record.start + record.size):
                member = arrays.members[entry]
                strength += get_strength(arrays, member.item, multiplier_row, member.slot)
            record.total_weight, index = strength, record.previous_set


@jit_fastmath
def run_sweep(arrays: StoreArrays, problem: RankingProblem, image: Floats) -> float:
    """Balance each node of one board once, and copy the new weights to `image`.

    Return the largest imbalance before an update, in units of the items' prior.
    """
    # With constant flags each call compiles to a specialized loop, which runs a third faster.
    if arrays.totals[0].sets:
        update_set_strengths(arrays, problem.boards)
        update_ranking_flows(arrays, problem.boards, problem.nodes, problem.mle)
        return _sweep_nodes(arrays, problem, image, problem.mle, True)
    if problem.mle:
        return _sweep_nodes(arrays, problem, image, True, False)
    return _sweep_nodes(arrays, problem, image, False, False)


@jit_inline_fastmath
def _sweep_nodes(
    arrays: StoreArrays, problem: RankingProblem, image: Floats, mle: bool, has_sets: bool
) -> float:
    nodes, max_imbalance = problem.nodes, 0.0
    for node in range(len(nodes)):
        span_item = nodes[min(node + 8, len(nodes) - 1)]
        row_item = nodes[min(node + 4, len(nodes) - 1)]
        prefetch_row(arrays.won, span_item, row_item)
        if mle:
            prefetch_row(arrays.lost, span_item, row_item)
        item, prior = nodes[node], problem.priors[node]
        weight = arrays.weights[item]
        inflow, outflow = compute_flows(arrays, item, prior, mle, has_sets)
        image[node] = new_weight = balance_weight(inflow, outflow)
        imbalance = abs(inflow - weight * outflow) / (problem.priors[0] if mle else prior * weight)
        max_imbalance = imbalance if imbalance > max_imbalance else max_imbalance
        if has_sets:
            set_weight(arrays, item, new_weight)
        else:
            arrays.weights[item] = new_weight
    return max_imbalance


@jit_no_alloc
def scatter_weights(weights: Floats, nodes: Ints, values: Floats) -> None:
    for node in range(len(nodes)):
        weights[nodes[node]] = values[node]


@jit.jit_kernel
def balance_components(weights: Floats, components: Ints, priors: Floats, mle: bool) -> None:
    """Scale each component so that its flow to the anchor equals the flow from it.

    That scale is the chain's slowest mode. Under "asr" the mean weight must be 1; under "asr-mle"
    this takes one Newton step. With no prior the scale is arbitrary, and the mean is set to 1.
    `components` and `priors` align with `weights`.
    """
    if not len(weights):
        return
    component_count = components.max() + 1
    excess, slope = np.zeros(component_count), np.zeros(component_count)
    use_newton = mle and priors[0] > 0
    component, partial_excess, partial_slope = components[0], 0.0, 0.0
    for node in range(len(weights) + 1):
        # The partial sums stay in registers while consecutive nodes share a component.
        if node == len(weights) or components[node] != component:
            excess[component] += partial_excess
            slope[component] += partial_slope
            if node == len(weights):
                break
            component, partial_excess, partial_slope = components[node], 0.0, 0.0
        if use_newton:
            loss_probability = 1 / (1 + weights[node])
            anchor_rate = priors[node] * loss_probability
            partial_excess += (1 - weights[node]) * anchor_rate
            partial_slope += 2 * weights[node] * loss_probability * anchor_rate
        else:
            partial_excess, partial_slope = partial_excess + 1, partial_slope + weights[node]
    for component in range(component_count):
        ratio = excess[component] / slope[component]
        excess[component] = np.exp(min(max(ratio, -1.0), 1.0)) if use_newton else ratio
    for node in range(len(weights)):
        weights[node] *= excess[uint64(components[node])]
