"""Residual-driven updates: after a small batch, balance only the items with a large residual.

While a board is tracked, the store holds each item's residual: its inflow minus its outflow. New
counts and each change of a neighbour's weight update it. Flow is conserved, so it stays exact.
"""

from typing import Any, NamedTuple

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_fastmath, jit_inline, jit_no_alloc, prefetch_element
from streamrank.model import rates
from streamrank.model.problem import INTERCEPT_PRIOR
from streamrank.model.solvers import sweep
from streamrank.storage.counts import Counts
from streamrank.storage.rows import SparseRows, get_entry_range, prefetch_neighbors, prefetch_row
from streamrank.storage.store import StoreArrays, get_multiplier, get_set

UNTRACKED, TRACKED_ASR, TRACKED_MLE = range(3)
_PREFETCH_DISTANCE = 4  # items
_CACHED_NODES = 100_000  # the residuals of fewer stay in the CPU cache
_MIN_RELATIVE_FLOW = 1e-4  # gives a relative error under 6e-4 with 32-bit residuals
_MIN_SET_COST = 8  # row entries: the cache misses of reading one set


class IncrementalProblem(NamedTuple):
    """The nodes and parameters of one board for the incremental kernels."""

    nodes: Ints
    limits: Floats  # by item: the residual that corresponds to a score error of about 1
    prior: float
    mle: bool


@jit_inline
def _get_item_prior(arrays: StoreArrays, problem: IncrementalProblem, item: Any) -> Any:
    """Return the prior strength of `item` in stored units, as `compute_node_priors` defines it."""
    board = arrays.boards[arrays.items[problem.nodes[0]].board]
    if problem.mle and item == board.no_choice_index:
        return problem.prior * INTERCEPT_PRIOR / board.prior
    return problem.prior


@jit_inline
def compute_min_limit(weight: float, prior: float, mle: bool) -> float:
    """Compute the smallest residual that can change a score by 1: the anchor's term alone."""
    if mle:
        return rates.compute_anchor_information(weight, prior)
    return rates.compute_asr_rate(prior * min(weight, 1.0), 2.0)


@jit_fastmath
def recompute_residuals(
    arrays: StoreArrays, boards: Ints, problem: IncrementalProblem, trusted: Ints
) -> float:
    """Recompute every residual, and return the sum of the trusted nodes' minimum limits.

    `trusted` selects each node's limit: 1 for its total outflow, 0 for its minimum limit, and −1 to
    keep the current one.
    """
    sweep.update_set_strengths(arrays, boards)
    total, has_sets = 0.0, arrays.totals[0].sets > 0
    for node in range(len(problem.nodes)):
        item = problem.nodes[node]
        weight, prior = arrays.weights[item], _get_item_prior(arrays, problem, item)
        inflow, outflow = sweep.compute_flows(arrays, item, prior, problem.mle, has_sets)
        arrays.residuals[item] = inflow - weight * outflow
        min_limit = compute_min_limit(weight, prior, problem.mle)
        if trusted[node] >= 0:
            problem.limits[item] = weight * outflow if trusted[node] else min_limit
        total += min_limit if trusted[node] > 0 else 0.0
    return total


@jit_no_alloc
def update_residuals(arrays: StoreArrays, counts: Counts) -> None:
    """Add the flows of the new `counts` to their items' residuals."""
    weights, residuals = arrays.weights, arrays.residuals
    members, slots = counts.members, counts.slots
    for pair in range(len(counts.winners)):
        winner, loser = counts.winners[pair], counts.losers[pair]
        mle = arrays.boards[arrays.items[winner].board].residual_mode == TRACKED_MLE
        strength = weights[winner] + weights[loser]
        flow = rates.compute_pair_rate(counts.pair_wins[pair] * weights[loser], strength, mle)
        residuals[winner] += flow
        residuals[loser] -= flow
    for row in range(len(counts.starts) - 1):
        start, end = counts.starts[row], counts.starts[row + 1]
        board = arrays.boards[arrays.items[members[start]].board]
        strength = total_wins = 0.0
        for i in range(start, end):
            strength += sweep.get_strength(arrays, members[i], board.multipliers, slots[i])
            total_wins += counts.set_wins[i]
        mle = board.residual_mode == TRACKED_MLE
        for i in range(start, end):
            member_strength = sweep.get_strength(arrays, members[i], board.multipliers, slots[i])
            net_wins = counts.set_wins[i] * strength - total_wins * member_strength
            residuals[members[i]] += rates.compute_set_rate(net_wins, strength, end - start, mle)


@jit_no_alloc
def find_active_items(
    arrays: StoreArrays, problem: IncrementalProblem, threshold: float, queue: Ints
) -> int:
    """Write the items with |residual| > `threshold` · limit to `queue`, and return their count."""
    queue_length, relative_limit = 0, np.float32(threshold)
    for item in problem.nodes:
        if abs(arrays.residuals[item]) > relative_limit * problem.limits[item]:
            queue[queue_length] = item
            queue_length += 1
    return queue_length


@jit_fastmath
def summarize_residuals(arrays: StoreArrays, problem: IncrementalProblem) -> tuple[float, float]:
    """Return the largest ratio of |residual| to limit, and the sum of all residuals."""
    max_ratio = total = 0.0
    for item in problem.nodes:
        if abs(arrays.residuals[item]) > max_ratio * problem.limits[item]:
            max_ratio = abs(arrays.residuals[item]) / problem.limits[item]
        total += arrays.residuals[item]
    return max_ratio, total


@jit_no_alloc
def count_set_updates(arrays: StoreArrays, queue: Ints, limit: int) -> int:
    """Count the cost of the sets in `balance_items`, in row entries. Stop once it exceeds `limit`.

    Balancing an item updates every member of each of its sets, so one pass can be quadratic in the
    sets' size.
    """
    entry_count = 0
    for item in queue:
        if entry_count > limit or not arrays.totals[0].sets:
            break
        for entry in get_entry_range(arrays.memberships, item):
            entry_count += max(int(get_set(arrays, entry).size), _MIN_SET_COST)
    return entry_count


@jit_fastmath
def balance_items(arrays: StoreArrays, problem: IncrementalProblem, queue: Ints) -> int:
    """Balance each item in `queue`, and return the cost in row entries, excluding the sets'."""
    entry_count, mle, has_sets = 0, problem.mle, arrays.totals[0].sets > 0
    for index in range(len(queue)):
        if index + 2 * _PREFETCH_DISTANCE < len(queue):
            _prefetch_items(arrays, queue, index, mle)
        item = queue[index]
        old_weight, prior = arrays.weights[item], _get_item_prior(arrays, problem, item)
        inflow, outflow = sweep.compute_flows(arrays, item, prior, mle, has_sets)
        new_weight = sweep.balance_weight(inflow, outflow)
        pushed_flow = _push_pair_flows(arrays, arrays.lost, item, old_weight, new_weight, mle)
        if mle:
            pushed_flow += _push_pair_flows(arrays, arrays.won, item, old_weight, new_weight, mle)
        if has_sets:
            pushed_flow += _push_set_flows(arrays, item, new_weight - old_weight, mle)
            sweep.set_weight(arrays, item, new_weight)
        arrays.weights[item] = new_weight
        anchor_change = (1 - new_weight) * rates.compute_anchor_rate(new_weight, prior, mle)
        anchor_change -= (1 - old_weight) * rates.compute_anchor_rate(old_weight, prior, mle)
        arrays.residuals[item] = inflow - old_weight * outflow - pushed_flow + anchor_change
        problem.limits[item] = max(problem.limits[item], compute_min_limit(new_weight, prior, mle))
        entry_count += arrays.won.spans[item].size + arrays.lost.spans[item].size + 16
    return entry_count


@jit_fastmath
def push_residuals(
    arrays: StoreArrays, problem: IncrementalProblem, queue: Ints, peak_flow: float
) -> tuple[int, float]:
    """Do `balance_items` for plain pairs under "asr", taking each inflow from its residual.

    That skips the row of wins. `peak_flow` is the largest flow through an item since the residuals
    were computed, which bounds their rounding errors: the row is read for an item whose own flow is
    far smaller. Return the cost in row entries, and the new `peak_flow`.
    """
    entry_count, anchor_rate = 0, rates.compute_anchor_rate(1.0, problem.prior, False)
    for index in range(len(queue)):
        if index + 2 * _PREFETCH_DISTANCE < len(queue):
            span_item = queue[index + 2 * _PREFETCH_DISTANCE]
            prefetch_element(arrays.items, span_item)
            prefetch_element(arrays.weights, span_item)
            prefetch_row(arrays.lost, span_item, queue[index + _PREFETCH_DISTANCE])
            if len(problem.nodes) > _CACHED_NODES:
                prefetch_neighbors(arrays.lost, queue[index + 1], arrays.residuals)
        item = queue[index]
        old_weight = arrays.weights[item]
        outflow = rates.compute_asr_rate(arrays.items[item].loss_total, 2.0) + anchor_rate
        inflow = old_weight * outflow + arrays.residuals[item]
        peak_flow = max(peak_flow, inflow, old_weight * outflow)
        if not inflow > _MIN_RELATIVE_FLOW * peak_flow:
            inflow = sweep.compute_pair_flows(arrays, item, False)[0] + anchor_rate
        arrays.weights[item] = new_weight = sweep.balance_weight(inflow, outflow)
        _push_pair_flows(arrays, arrays.lost, item, old_weight, new_weight, False)
        arrays.residuals[item] = inflow - new_weight * outflow
        min_limit = compute_min_limit(new_weight, problem.prior, False)
        problem.limits[item] = max(problem.limits[item], min_limit)
        entry_count += arrays.lost.spans[item].size + 8
    return entry_count, peak_flow


@jit_fastmath
def balance_scale(arrays: StoreArrays, problem: IncrementalProblem) -> None:
    """Scale the weights of plain pairs under "asr" to a mean of 1, and update the residuals."""
    total_weight = 0.0
    for item in problem.nodes:
        total_weight += arrays.weights[item]
    factor = len(problem.nodes) / total_weight
    # The flow from the anchor is the only one that is not proportional to a weight.
    offset = (1 - factor) * rates.compute_anchor_rate(1.0, problem.prior, False)
    for item in problem.nodes:
        arrays.weights[item] *= factor
        arrays.residuals[item] = factor * arrays.residuals[item] + offset


@jit_inline
def _prefetch_items(arrays: StoreArrays, queue: Ints, index: int, mle: bool) -> None:
    span_item = queue[index + 2 * _PREFETCH_DISTANCE]
    row_item, next_item = queue[index + _PREFETCH_DISTANCE], queue[index + 1]
    prefetch_element(arrays.items, span_item)
    prefetch_row(arrays.won, span_item, row_item)
    prefetch_row(arrays.lost, span_item, row_item)
    prefetch_neighbors(arrays.won, next_item, arrays.weights)
    prefetch_neighbors(arrays.lost, next_item, arrays.residuals)
    if mle:
        prefetch_neighbors(arrays.lost, next_item, arrays.weights)
        prefetch_neighbors(arrays.won, next_item, arrays.residuals)


@jit_inline
def _push_pair_flows(
    arrays: StoreArrays, rows: SparseRows, item: Any, old: float, new: float, mle: bool
) -> float:
    """Add the flow changes along one row to the opponents' residuals, and return their sum.

    `old` and `new` are the weights of `item` before and after its update.
    """
    pushed_flow = 0.0
    for index in get_entry_range(rows, item):
        other, flow = rows.indices[index], max(rows.counts[index], 0.0) * (new - old)
        if mle:
            other_weight = arrays.weights[other]
            p = rates.compute_choice_probability(other_weight, old + other_weight)
            flow *= rates.compute_pair_rate(p, new + other_weight, True)
        else:
            flow = rates.compute_asr_rate(flow, 2.0)
        arrays.residuals[other] += flow
        pushed_flow += flow
    return pushed_flow


@jit_inline
def _push_set_flows(arrays: StoreArrays, item: Any, change: float, mle: bool) -> float:
    """Add the flow changes in the sets of `item` to the members' residuals; return their sum."""
    rows, pushed_flow = arrays.memberships, 0.0
    multiplier_row = arrays.boards[arrays.items[item].board].multipliers
    for entry in get_entry_range(rows, item):
        record = get_set(arrays, entry)
        delta = change * get_multiplier(arrays, multiplier_row, entry)
        wins = record.win_total * delta / record.total_weight
        rate = rates.compute_set_rate(wins, record.total_weight + delta, record.size, True)
        for index in range(record.start, record.start + record.size):
            member = arrays.members[index]
            if member.item != item:
                if mle:
                    strength = sweep.get_strength(arrays, member.item, multiplier_row, member.slot)
                    flow = rate * strength
                else:
                    flow = rates.compute_asr_rate(max(member.wins, 0.0) * delta, record.size)
                arrays.residuals[member.item] += flow
                pushed_flow += flow
    return pushed_flow
