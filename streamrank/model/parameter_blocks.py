"""Parameters fitted with the weights: the display slots' multipliers, and the prior's strength."""

from typing import NamedTuple, Protocol

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints, RecordArray
from streamrank.common.jit import jit_fastmath, jit_internal, jit_kernel
from streamrank.model.assortativity import NodeEvidence, measure_assortativity, sum_opponent_scores
from streamrank.model.problem import RankingProblem
from streamrank.model.ranking_flows import add_ranking_slot_derivatives
from streamrank.model.rates import compute_anchor_information, compute_choice_probability
from streamrank.model.slot_smoothing import update_multipliers
from streamrank.storage.rows import get_entry_range
from streamrank.storage.store import SLOT_COUNT, CountStore, StoreArrays, get_multiplier, get_set

MIN_AUTO_PRIOR, INITIAL_AUTO_PRIOR, MAX_AUTO_PRIOR = 0.01, 1.0, 100.0
_STEADY_VARIANCE_RATIO = 0.5  # of a long stream with a constant event rate; see AutoPriorBlock
_HALF_DISCOUNT_PRECISION = 4.0  # that of 16 even games


class ParameterBlock(Protocol):
    """Parameters that a solver appends to its vector, to accelerate and test with the weights.

    Values are positive and converge on a log scale, like weights. A real-valued parameter, such as
    an intercept or a feature coefficient, is represented by its exponential. `board_positions` and
    `active` are indices into the problem's boards.
    """

    @property
    def board_positions(self) -> Ints:
        """The board of each value."""

    def get_values(self) -> Floats:
        """Return the stored values, aligned with `board_positions`."""

    def compute_image(self, active: Ints) -> Floats:
        """Compute the next values of the `active` boards from the weights of the last sweep."""

    def set_values(self, values: Floats, active: Ints) -> None:
        """Store the values of the `active` boards."""


def _select_active(board_positions: Ints, active: Ints, board_count: int) -> Flags:
    is_active = np.zeros(board_count, np.bool_)
    is_active[active] = True
    return is_active[board_positions]


class SlotMultiplierBlock:
    """The multiplier of each display slot after slot 0, on boards with position bias."""

    def __init__(self, store: CountStore, problem: RankingProblem) -> None:
        self._store, boards = store, store.arrays.boards
        self._boards, self._is_biased = problem.boards, boards["multipliers"][problem.boards] > 0
        slot_counts = boards["slots"][problem.boards] * self._is_biased
        self.board_positions, slots = np.nonzero(np.arange(1, SLOT_COUNT) < slot_counts[:, None])
        self._indices = boards["multipliers"][problem.boards[self.board_positions]], slots + 1

    def get_values(self) -> Floats:
        return np.asarray(self._store.arrays.multipliers[self._indices])

    def compute_image(self, active: Ints) -> Floats:
        for board in self._boards[active[self._is_biased[active]]]:
            _update_slots(self._store.arrays, board)
        return self.get_values()

    def set_values(self, values: Floats, active: Ints) -> None:
        selected = _select_active(self.board_positions, active, len(self._boards))
        rows, slots = self._indices
        self._store.arrays.multipliers[rows[selected], slots[selected]] = values[selected]


class AutoPriorBlock:
    """Empirical Bayes by MacKay's rule: the prior strength of maximum marginal likelihood.

    A prior of strength λ has log density −2λ · log cosh(score / 2), so the rule is λ = Σ γ / Σ 4 ·
    log cosh(score / 2), where γ is the fraction of an item's precision that comes from its counts.

    A decayed count varies less than an undecayed count of the same size, by the variance ratio
    κ = Σ d² / Σ d over the events' decay factors d. The rule would attribute that to similar items,
    so γ is replaced by the expected squared score times the prior's precision: γ · (γ + κ − κ · γ).

    On an assortative board (see `model.assortativity`) an item with many counts is no evidence for
    a strong prior, and does not need one, so its γ is discounted.
    """

    def __init__(
        self, store: CountStore, problem: RankingProblem, is_automatic: Flags, scales: Floats
    ) -> None:
        """Create the block. `is_automatic` and `scales` align with the problem's boards."""
        self._store, self._problem = store, problem
        self._is_automatic, self._scales = is_automatic, scales
        self.board_positions = np.flatnonzero(is_automatic)
        self._node_boards = problem.boards.searchsorted(store.arrays.items["board"][problem.nodes])
        is_empty = np.bincount(self._node_boards, minlength=len(scales)) == 0
        store.arrays.boards["prior"][problem.boards[is_automatic & is_empty]] = INITIAL_AUTO_PRIOR
        no_choice_nodes = store.arrays.boards["no_choice_index"][problem.boards]
        self._is_item = (problem.nodes != no_choice_nodes[self._node_boards]) | (not problem.mle)
        self._variance_ratios = compute_variance_ratios(store.arrays.boards[problem.boards], scales)

    def get_values(self) -> Floats:
        return self._store.arrays.boards["prior"][self._problem.boards[self._is_automatic]]

    def compute_image(self, active: Ints) -> Floats:
        problem, arrays = self._problem, self._store.arrays
        statistics = sum_prior_statistics(arrays, problem.nodes)
        weights, priors = arrays.weights[problem.nodes], arrays.boards["prior"][problem.boards]
        nodes = PriorNodes(weights, problem.priors, self._is_item, self._node_boards)
        return update_priors(statistics, nodes, priors, self._variance_ratios)[self._is_automatic]

    def set_values(self, values: Floats, active: Ints) -> None:
        priors, boards = self._store.arrays.boards["prior"], self._problem.boards
        selected = _select_active(self.board_positions, active, len(boards))
        priors[boards[self.board_positions[selected]]] = values[selected]
        node_priors = (priors[boards] / self._scales)[self._node_boards]
        np.copyto(self._problem.priors, node_priors, where=self._is_item)


class PriorNodes(NamedTuple):
    """The per-node inputs of `update_priors`."""

    weights: Floats
    priors: Floats  # in the units of the stored counts
    is_item: Flags  # false for an intercept
    board_positions: Ints


def compute_variance_ratios(records: RecordArray, scales: Floats) -> Floats:
    """Compute κ (see `AutoPriorBlock`) for the BOARD `records`, whose count units are `scales`."""
    ratios, has_decay = np.ones(len(records)), records["decay_sum"] * records["half_life"] > 0
    np.divide(scales * records["squared_decay_sum"], records["decay_sum"], ratios, where=has_decay)
    return ratios.clip(_STEADY_VARIANCE_RATIO, 1.0)


def update_priors(
    statistics: Floats, nodes: PriorNodes, priors: Floats, variance_ratios: Floats
) -> Floats:
    """Compute each board's next prior strength from the result of `sum_prior_statistics`."""
    (precisions, square_sums, _), boards = statistics, nodes.board_positions
    curvature = compute_anchor_information(nodes.weights, 0.5)  # p · (1 − p)
    prior_precisions = 2 * nodes.priors * curvature
    # Discount for the opponents' uncertainty, assuming that their precision equals this node's.
    precisions = np.maximum(precisions - square_sums / (precisions + prior_precisions), 0.0)
    data_fractions = precisions / (precisions + prior_precisions)
    data_fractions *= data_fractions + variance_ratios[boards] * (1 - data_fractions)
    penalties = -2 * np.log(4 * curvature) * nodes.is_item
    # Pseudo-items with strength 1 regularize the estimate on a board with few counts. Their
    # count decreases with λ, as the items' γ do, so that they never outweigh the items.
    pseudo_counts = 2 / (1 + (priors / 2) ** 2)
    data_fractions *= _compute_discounts(statistics, prior_precisions, nodes, priors)
    numerators = np.bincount(boards, data_fractions * nodes.is_item, len(priors)) + pseudo_counts
    strengths: Floats = numerators / (np.bincount(boards, penalties, len(priors)) + pseudo_counts)
    return strengths.clip(MIN_AUTO_PRIOR, MAX_AUTO_PRIOR)


def _compute_discounts(
    statistics: Floats, prior_precisions: Floats, nodes: PriorNodes, priors: Floats
) -> Floats | float:
    """Compute the factor of each node's γ, which is 1 unless its board is assortative."""
    (precisions, _, opponent_sums), boards = statistics, nodes.board_positions
    if not opponent_sums.any():
        return 1.0
    scores = np.log(nodes.weights)
    evidence = NodeEvidence(scores, precisions, prior_precisions, opponent_sums, boards)
    levels = measure_assortativity(evidence, priors)
    levels *= np.bincount(boards, opponent_sums != 0, len(priors)) > 0  # as if solved alone
    if not levels.any():
        return 1.0
    ratios = precisions * (priors[boards] / nodes.priors) / _HALF_DISCOUNT_PRECISION
    discounts: Floats = 1 - levels[boards] * (1 - 1 / (1 + ratios**2))
    return discounts


def sum_prior_statistics(arrays: StoreArrays, nodes: Ints) -> Floats:
    """Return three rows by node: Σ n · p · (1 − p), its pairs' squares, and its opponents' scores.

    All are sums over rows, in stored units. Set strengths and ranking flows must be current.
    """
    statistics = np.empty((3, len(nodes)))
    _sum_precisions(arrays, nodes, statistics)
    sum_opponent_scores(arrays, nodes, statistics[2])
    return statistics


@jit_fastmath
def _sum_precisions(arrays: StoreArrays, nodes: Ints, statistics: Floats) -> None:
    for node in range(len(nodes)):
        item, precision, square_sum = nodes[node], 0.0, 0.0
        weight = arrays.weights[item]
        for rows in (arrays.won, arrays.lost):
            for entry in get_entry_range(rows, item):
                pair_strength = weight + arrays.weights[rows.indices[entry]]
                probability = compute_choice_probability(weight, pair_strength)
                information = max(rows.counts[entry], 0.0) * probability * (1 - probability)
                precision += information
                square_sum += information * information
        multiplier_row = arrays.boards[arrays.items[item].board].multipliers
        for entry in get_entry_range(arrays.memberships, item):
            set_record = get_set(arrays, entry)
            strength = weight * get_multiplier(arrays, multiplier_row, entry)
            probability = compute_choice_probability(strength, set_record.total_weight)
            precision += set_record.win_total * probability * max(1 - probability, 0.0)
        if len(arrays.ranking_flows):
            precision += arrays.ranking_flows[item].information
        statistics[0, node], statistics[1, node] = precision, square_sum


@jit_kernel
def sum_slot_statistics(arrays: StoreArrays, index: int) -> Floats:
    """Return the gradient and information of `update_multipliers` as two rows, in stored units.

    Both are sums over the rows of the board at `index`, whose set strengths must be current.
    """
    statistics = np.zeros((2, SLOT_COUNT + 1))
    _sum_slot_derivatives(arrays, index, statistics[0], statistics[1])
    add_ranking_slot_derivatives(arrays, index, statistics[0], statistics[1])
    return statistics


@jit_kernel
def _update_slots(arrays: StoreArrays, index: int) -> None:
    """Update the multipliers of the board at `index` from the current set strengths."""
    board, statistics = arrays.boards[index], sum_slot_statistics(arrays, index)
    if board.half_life:
        statistics *= 2.0 ** ((board.landmark - board.newest_time) / board.half_life)
    multipliers = arrays.multipliers[board.multipliers, : board.slots]
    update_multipliers(multipliers, statistics[0], statistics[1])


@jit_internal
def _sum_slot_derivatives(
    arrays: StoreArrays, index: int, gradient: Floats, information: Floats
) -> None:
    """Add each slot's Σ (wins − n · p) to `gradient` and Σ n · p · (1 − p) to `information`.

    Both are in stored units. The no-choice item has no slot, and uses cell SLOT_COUNT.
    """
    board = arrays.boards[index]
    multipliers = arrays.multipliers[board.multipliers]
    set_index = board.last_set
    while set_index >= 0:
        set_record = arrays.sets[set_index]
        depends_on_slots = False
        for entry in range(set_record.start, set_record.start + set_record.size):
            member = arrays.members[entry]
            depends_on_slots |= member.slot > 0 or member.item == board.no_choice_index
        for entry in range(set_record.start, set_record.start + set_record.size * depends_on_slots):
            member = arrays.members[entry]
            wins = max(member.wins, 0.0) + (board.set_prior if set_record.win_total else 0.0)
            strength = arrays.weights[member.item] * multipliers[member.slot]
            probability = min(compute_choice_probability(strength, set_record.total_weight), 1)
            cell = SLOT_COUNT if member.item == board.no_choice_index else np.int64(member.slot)
            gradient[cell] += wins * (1 - probability) - (set_record.win_total - wins) * probability
            information[cell] += set_record.win_total * probability * (1 - probability)
        set_index = set_record.previous_set
