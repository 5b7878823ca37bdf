"""The information matrix of a board's counts, stored as sparse terms.

A set with n comparisons and choice probabilities p adds n · (diag p − p pᵀ), and the anchor adds to
the diagonal. A member's utility is its score plus the log multiplier of its slot. Slot 0 is the
reference, and slot s > 0 is parameter `slot_offset` + s.
"""

from typing import Any, NamedTuple

import numpy as np

from streamrank.common.array_types import Bytes, Floats, Ints
from streamrank.common.jit import jit_inline, jit_kernel, jit_no_alloc, prefetch_element
from streamrank.model.lanes import LANES, load_row, store_row
from streamrank.model.rates import compute_anchor_information, compute_choice_probability
from streamrank.storage.counts import Counts

_PREFETCH_DISTANCE = np.uint64(12)  # in terms
MAX_UPDATES_PER_CALL = 20_000_000  # bounds the time between two checks for cancellation
# Row b has the bits of byte b as signs in its first eight lanes, and row 256 + b in its last.
SIGNS = np.kron(np.eye(2), 2.0 * (np.arange(256)[:, None] >> np.arange(8) & 1) - 1)


class SparseTerms(NamedTuple):
    """The terms of the pairs, of the other sets (laid out as in `Counts`), and of the anchor."""

    winners: Ints
    losers: Ints
    pair_values: Floats  # n · p · (1 − p) of each pair
    starts: Ints
    members: Ints
    probabilities: Floats
    # The index of each set's largest probability. That may be so close to 1 that subtracting it
    # loses all precision, so the kernels express its terms through the other members'.
    max_indices: Ints
    set_totals: Floats
    anchor: Floats  # each parameter's information from the prior
    slots: Bytes
    slot_offset: int


class MatrixLayout(NamedTuple):
    """The order of the parameters: scores, coefficients, the tie intercept, log multipliers."""

    node_count: int
    feature_count: int
    tie_count: int  # 1 under "davidson", otherwise 0
    slot_count: int  # excluding slot 0

    @property
    def size(self) -> int:
        return sum(self)

    @property
    def features(self) -> slice:
        return slice(self.node_count, self.tie_index)

    @property
    def tie_index(self) -> int:
        return self.node_count + self.feature_count

    @property
    def slot_offset(self) -> int:
        return self.tie_index + self.tie_count - 1

    def select_slots(self, slots: Bytes) -> Bytes:
        """Return `slots`, or zeros if the multipliers are constants."""
        return slots if self.slot_count else np.zeros(len(slots), np.uint8)


def build_terms(
    counts: Counts,
    weights: Floats,
    multipliers: Floats,
    priors: Floats,
    power: int,
    layout: MatrixLayout,
) -> SparseTerms:
    """Build the terms, with each set's term multiplied by its mean weight raised to `power`."""
    pair_values = _compute_pair_values(counts, weights, power)
    strengths, sizes = weights[counts.members] * multipliers[counts.slots], np.diff(counts.starts)
    totals = np.add.reduceat(strengths, counts.starts[:-1])
    set_totals = np.add.reduceat(counts.set_wins, counts.starts[:-1])
    anchor = compute_anchor_information(weights, priors)
    if power:
        set_totals *= (totals / sizes) ** power
        anchor *= ((1 + weights) / 2) ** power
    probabilities = compute_choice_probability(strengths, np.repeat(totals, sizes))
    max_indices = _find_max_indices(counts.starts, probabilities)
    set_terms = counts.starts, counts.members, probabilities, max_indices, set_totals
    anchor = np.pad(anchor, (0, layout.size - len(anchor)))
    slot_terms = layout.select_slots(counts.slots), layout.slot_offset
    return SparseTerms(counts.winners, counts.losers, pair_values, *set_terms, anchor, *slot_terms)


@jit_kernel
def _find_max_indices(starts: Ints, probabilities: Floats) -> Ints:
    max_indices = starts[:-1].copy()
    for set_index in range(len(max_indices)):
        for i in range(starts[set_index] + 1, starts[set_index + 1]):
            if probabilities[i] > probabilities[max_indices[set_index]]:
                max_indices[set_index] = i
    return max_indices


@jit_kernel
def _compute_pair_values(counts: Counts, weights: Floats, power: int) -> Floats:
    pair_values = np.empty(len(counts.winners))
    for pair in range(len(pair_values)):
        winner_weight, loser_weight = weights[counts.winners[pair]], weights[counts.losers[pair]]
        total = winner_weight + loser_weight
        value = counts.pair_wins[pair] * compute_choice_probability(winner_weight, total)
        value *= compute_choice_probability(loser_weight, total)
        pair_values[pair] = value * (total / 2) ** power
    return pair_values


@jit_kernel
def compute_diagonal(terms: SparseTerms) -> Floats:
    result = terms.anchor.copy()
    for pair in range(len(terms.pair_values)):
        result[terms.winners[pair]] += terms.pair_values[pair]
        result[terms.losers[pair]] += terms.pair_values[pair]
    for set_index in range(len(terms.set_totals)):
        n, max_index, other_sum = terms.set_totals[set_index], terms.max_indices[set_index], 0.0
        for i in range(terms.starts[set_index], terms.starts[set_index + 1]):
            if i != max_index:
                p = terms.probabilities[i]
                _add_to_diagonal(terms, result, i, n * p * (1 - p))
                other_sum += p
        _add_to_diagonal(terms, result, max_index, n * terms.probabilities[max_index] * other_sum)
    return result


@jit_inline
def _add_to_diagonal(terms: SparseTerms, diagonal: Floats, i: Any, value: float) -> None:
    diagonal[terms.members[i]] += value
    if terms.slots[i]:
        diagonal[terms.slot_offset + terms.slots[i]] += value


@jit_no_alloc
def subtract_set_terms(terms: SparseTerms, dense: Floats, first_set: int) -> int:
    """Subtract a bounded number of sets' terms from `dense`. Return the next set's index."""
    members, probabilities, update_count = terms.members, terms.probabilities, 0
    for set_index in range(first_set, len(terms.set_totals)):
        if update_count > MAX_UPDATES_PER_CALL:
            return set_index
        start, end = terms.starts[set_index], terms.starts[set_index + 1]
        for i in range(start, end):
            for j in range(start, end):
                value = terms.set_totals[set_index] * probabilities[i] * probabilities[j]
                dense[members[i], members[j]] -= value
        update_count += (end - start) ** 2
    return len(terms.set_totals)


@jit_no_alloc
def complete_dense(terms: SparseTerms, dense: Floats) -> None:
    """Add the pairs' terms and the diagonal to `dense`, which holds every set's terms."""
    size = len(terms.anchor)
    for pair in range(len(terms.pair_values)):
        dense[terms.winners[pair], terms.losers[pair]] -= terms.pair_values[pair]
        dense[terms.losers[pair], terms.winners[pair]] -= terms.pair_values[pair]
    for node in range(size):
        total = dense[node, node] = 0.0
        for j in range(size):
            total -= dense[node, j]
        dense[node, node] = total + terms.anchor[node]


@jit_inline
def add_to_row(array: Floats, node: Any, row: Any) -> None:
    store_row(array, node, load_row(array, node) + row)


@jit_inline
def load_member(terms: Any, vectors: Floats, i: Any) -> Any:
    """Return the utility of member `i` of a set or ranking, for each column of `vectors`."""
    row = load_row(vectors, terms.members[i])
    if terms.slots[i]:
        row = row + load_row(vectors, terms.slot_offset + terms.slots[i])
    return row


@jit_inline
def add_to_member(terms: Any, result: Floats, i: Any, row: Any) -> None:
    """Add `row` to the parameters in the utility of member `i`: the transpose of `load_member`."""
    add_to_row(result, terms.members[i], row)
    if terms.slots[i]:
        add_to_row(result, terms.slot_offset + terms.slots[i], row)


@jit_inline
def _prefetch_row(array: Floats, nodes: Ints, i: Any) -> None:
    node = nodes[min(np.uint64(i) + _PREFETCH_DISTANCE, np.uint64(len(nodes) - 1))]
    prefetch_element(array, node)
    prefetch_element(array[:, LANES // 2 :], node)


@jit_no_alloc
def multiply_vectors(terms: SparseTerms, vectors: Floats, result: Floats) -> None:
    """Write the matrix times `vectors` to `result`. Both arrays have LANES columns."""
    members, probabilities = terms.members, terms.probabilities
    for node in range(len(vectors)):
        store_row(result, node, terms.anchor[node] * load_row(vectors, node))
    pair, pair_count = np.uint64(0), np.uint64(len(terms.pair_values))
    while pair < pair_count:  # a run of pairs with one winner
        winner = terms.winners[pair]
        winner_row, total = load_row(vectors, winner), load_row(result, winner)
        while pair < pair_count and terms.winners[pair] == winner:
            _prefetch_row(vectors, terms.losers, pair)
            _prefetch_row(result, terms.losers, pair)
            product = terms.pair_values[pair] * (load_row(vectors, terms.losers[pair]) - winner_row)
            add_to_row(result, terms.losers[pair], product)
            total, pair = total - product, pair + np.uint64(1)
        store_row(result, winner, total)
    for set_index in range(len(terms.set_totals)):
        start, end = terms.starts[set_index], terms.starts[set_index + 1]
        origin = load_member(terms, vectors, terms.max_indices[set_index])
        mean = probabilities[start] * (load_member(terms, vectors, start) - origin)
        for i in range(start + 1, end):
            mean = mean + probabilities[i] * (load_member(terms, vectors, i) - origin)
        for i in range(start, end):
            _prefetch_row(vectors, members, i)
            _prefetch_row(result, members, i)
            value = terms.set_totals[set_index] * probabilities[i]
            add_to_member(
                terms, result, i, value * (load_member(terms, vectors, i) - origin - mean)
            )


def sample_noise(terms: SparseTerms, rng: np.random.Generator) -> Floats:
    """Sample LANES random vectors whose covariance is the matrix."""
    term_count = len(terms.pair_values) + len(terms.members) + len(terms.anchor)
    return _sum_signed_terms(terms, rng.integers(0, 1 << LANES, term_count, np.uint16), SIGNS)


@jit_inline
def apply_signs(magnitude: float, sign_bits: Any, signs: Floats) -> Any:
    """Return a vector of ±`magnitude`, with the sign of each lane from one bit of `sign_bits`."""
    return magnitude * (load_row(signs, sign_bits & 255) + load_row(signs, 256 + (sign_bits >> 8)))


@jit_kernel
def _sum_signed_terms(terms: SparseTerms, random_bits: Ints, signs: Floats) -> Floats:
    """Sum the square roots of the terms, each with a random sign per lane from `random_bits`."""
    result = np.empty((len(terms.anchor), LANES))
    for node in range(len(result)):
        store_row(result, node, apply_signs(np.sqrt(terms.anchor[node]), random_bits[node], signs))
    random_bits = random_bits[len(result) :]
    for pair in range(len(terms.pair_values)):
        _prefetch_row(result, terms.losers, pair)
        value = apply_signs(np.sqrt(terms.pair_values[pair]), random_bits[pair], signs)
        add_to_row(result, terms.winners[pair], value)
        add_to_row(result, terms.losers[pair], -1.0 * value)
    random_bits = random_bits[len(terms.pair_values) :]
    for set_index in range(len(terms.set_totals)):
        total = 0.0 * load_row(signs, 0)
        for i in range(terms.starts[set_index], terms.starts[set_index + 1]):
            magnitude = np.sqrt(terms.set_totals[set_index] * terms.probabilities[i])
            value = apply_signs(magnitude, random_bits[i], signs)
            add_to_member(terms, result, i, value)
            total = total + value
        for i in range(terms.starts[set_index], terms.starts[set_index + 1]):
            add_to_member(terms, result, i, -terms.probabilities[i] * total)
    return result
