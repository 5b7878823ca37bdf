"""Detects boards on which items meet only opponents of similar strength.

The marginal likelihood assumes that scores are independent of who meets whom. On such a board it
sees only small gaps, and selects a prior that removes the large ones, which only long chains of
comparisons determine. Even then the fitted scores correlate with those of the opponents, which
they would not under the assumption.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_inline_fastmath, jit_kernel
from streamrank.model.rates import compute_choice_probability
from streamrank.storage.rows import get_entry_range
from streamrank.storage.set_updates import get_member_range
from streamrank.storage.store import StoreArrays

# Each test's result rises linearly from 0 to 1 over its range. A strong prior hides most of the
# evidence, so the ranges move down as it grows past _MASKING_PRIOR. If that weakens the prior
# wrongly, the stricter ranges soon apply again.
_CORRELATION_RANGE, _PERSISTENCE_RANGE = (0.04, 0.08), (0.83, 0.93)
_MASKING_PRIOR, _MASKED_PERSISTENCE = 15.0, 0.3
_SIGNIFICANCE_DEVIATIONS = 2.5
_MIN_SUM = 1e-100


class NodeEvidence(NamedTuple):
    """The per-node inputs of `measure_assortativity`."""

    scores: Floats
    precisions: Floats  # Σ n · p · (1 − p)
    prior_precisions: Floats
    opponent_sums: Floats  # see `sum_opponent_scores`
    board_positions: Ints


def measure_assortativity(nodes: NodeEvidence, priors: Floats) -> Floats:
    """Return a value for each board of `priors`, from 0 (no evidence) to 1.

    Replacing each centred score by the mean of its opponents' multiplies the component along an
    eigenvector of the schedule by its eigenvalue. The correlation is the share of the scores that
    this keeps. The persistence estimates the eigenvalue of that share: near 1, the counts hardly
    determine it.
    """
    boards, precisions = nodes.board_positions, nodes.precisions

    def sum_by_board(values: Floats) -> Floats:
        return np.asarray(np.bincount(boards, values, len(priors)), np.float64)

    shares = precisions / np.maximum(sum_by_board(precisions), _MIN_SUM)[boards]
    means = sum_by_board(shares * nodes.scores)[boards]
    scores = nodes.scores - means
    opponents = nodes.opponent_sums / np.maximum(precisions, _MIN_SUM) - means
    products, squares = shares * scores * opponents, shares * opponents**2
    covariances, variances = sum_by_board(products), sum_by_board(shares * scores**2)
    # Without assortativity the covariance is negative, since an item's win is an opponent's loss.
    shrinkages = nodes.prior_precisions / (precisions + nodes.prior_precisions)
    excesses = covariances + sum_by_board(shrinkages * squares)
    excesses -= _SIGNIFICANCE_DEVIATIONS * np.sqrt(2 * sum_by_board(products**2))
    masking = priors / (priors + _MASKING_PRIOR)
    correlations = excesses / np.maximum(variances * (1 - masking), _MIN_SUM)
    persistences = sum_by_board(squares) / np.maximum(covariances, _MIN_SUM)
    persistences += _MASKED_PERSISTENCE * masking
    levels: Floats = np.interp(correlations, _CORRELATION_RANGE, (0.0, 1.0))
    return levels * np.interp(persistences, _PERSISTENCE_RANGE, (0.0, 1.0))


@jit_kernel
def sum_opponent_scores(arrays: StoreArrays, nodes: Ints, sums: Floats) -> None:
    """Write Σ n · p · p(opponent) · score(opponent) over each node's pairs and sets to `sums`.

    `nodes` are grouped by board. Set strengths must be current. The result is in stored units.
    """
    scores, totals = np.empty(len(arrays.weights)), np.empty(len(arrays.weights))
    for item in nodes:
        scores[item], totals[item] = np.log(arrays.weights[item]), 0.0
    previous_board: Any = -1
    for item in nodes:
        weight, board = arrays.weights[item], np.int64(arrays.items[item].board)
        if arrays.boards[board].no_choice_index >= 0:  # every item meets this one alternative
            continue
        for entry in get_entry_range(arrays.won, item):
            if arrays.won.counts[entry] > 0:
                opponent = arrays.won.indices[entry]
                probability = compute_choice_probability(weight, weight + arrays.weights[opponent])
                information = arrays.won.counts[entry] * probability * (1 - probability)
                totals[item] += information * scores[opponent]
                totals[opponent] += information * scores[item]
        if board != previous_board:
            _add_set_terms(arrays, board, scores, totals)
        previous_board = board
    for node in range(len(nodes)):
        sums[node] = totals[nodes[node]]


@jit_inline_fastmath
def _add_set_terms(arrays: StoreArrays, board: Any, scores: Floats, totals: Floats) -> None:
    index, multipliers = arrays.boards[board].last_set, uint64(arrays.boards[board].multipliers)
    while index >= 0:
        record, mean = arrays.sets[index], 0.0
        index = record.previous_set
        if not record.win_total > 0:
            continue
        for is_summed in (False, True):
            for entry in get_member_range(record):
                item, slot = arrays.members[entry].item, arrays.members[entry].slot
                strength = arrays.weights[item] * arrays.multipliers[multipliers, slot]
                probability = compute_choice_probability(strength, record.total_weight)
                if is_summed:
                    opponent_sum = mean - probability * scores[item]
                    totals[item] += record.win_total * probability * opponent_sum
                else:
                    mean += probability * scores[item]
