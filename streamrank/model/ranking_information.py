"""The information matrix of rankings, in space linear in their length.

Let m(j) be the strength-weighted mean of a vector x over member j and all later members. The
quadratic form of a ranking is a sum of squares, with two terms for each member j:

    choice_value(j) · (x(j) − m(first opponent of j))² + suffix_value(j) · (x(j) − m(j + 1))²

The first is from the choice that j won, and the second from the choices in which it is an opponent.
Since m(j) = share(j) · x(j) + remainder(j) · m(j + 1), a product takes one backward and one forward
pass.
"""

from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Bytes, Floats, Ints
from streamrank.common.jit import jit_internal, jit_kernel, jit_no_alloc
from streamrank.model.information import (
    MAX_UPDATES_PER_CALL,
    SIGNS,
    MatrixLayout,
    add_to_member,
    apply_signs,
    load_member,
)
from streamrank.model.lanes import LANES, load_row, store_row
from streamrank.model.rates import compute_choice_probability
from streamrank.model.segments import accumulate_rows
from streamrank.storage.counts import Counts


class RankingTerms(NamedTuple):
    """The terms of rankings. The arrays other than `starts` have one value per member."""

    starts: Ints
    members: Ints
    opponent_offsets: Ints
    shares: Floats  # the member's fraction of the strength of itself and all later members
    remainders: Floats  # 1 − share, computed without subtraction
    choice_values: Floats
    suffix_values: Floats
    mean_values: Floats  # the coefficient of m(j)² in the terms of the members before j
    slots: Bytes
    slot_offset: int  # as in `SparseTerms`


def build_terms(
    counts: Counts, weights: Floats, multipliers: Floats, power: int, layout: MatrixLayout
) -> RankingTerms:
    """Build the terms, with each choice's multiplied by its mean weight raised to `power`.

    Every row of `counts` must be a ranking.
    """
    strengths = weights[counts.members] * multipliers[counts.slots]
    values = (np.zeros(len(strengths)) for _ in range(5))
    slot_terms = layout.select_slots(counts.slots), layout.slot_offset
    terms = RankingTerms._make(
        (counts.starts, counts.members, counts.opponent_offsets, *values, *slot_terms)
    )
    suffixes = accumulate_rows(counts.starts, strengths, True)
    _fill_terms(terms, counts.set_wins, strengths, suffixes, power)
    return terms


@jit_no_alloc
def _fill_terms(
    terms: RankingTerms, wins: Floats, strengths: Floats, suffixes: Floats, power: int
) -> None:
    for row in range(len(terms.starts) - 1):
        start, end = terms.starts[row], terms.starts[row + 1]
        # `suffix_count` is the coefficient of the variance of x over the members from j on.
        suffix_count = mean_value = rank_count = rank_value = 0.0
        for j in range(start, end):
            share = compute_choice_probability(strengths[j], suffixes[j])
            remainder = suffixes[j + 1] / suffixes[j] if j + 1 < end else 0.0
            terms.shares[j], terms.remainders[j], terms.mean_values[j] = (
                share,
                remainder,
                mean_value,
            )
            terms.suffix_values[j] = suffix_count * share * remainder
            first_opponent = start + terms.opponent_offsets[j]
            if first_opponent < end:
                total = strengths[j] + suffixes[first_opponent]
                count = wins[j] * (total / (end - first_opponent + 1)) ** power
                losses = count * compute_choice_probability(suffixes[first_opponent], total)
                terms.choice_values[j] = losses * compute_choice_probability(strengths[j], total)
                rank_count, rank_value = rank_count + losses, rank_value + terms.choice_values[j]
            suffix_count *= remainder
            mean_value = mean_value * remainder**2 + terms.suffix_values[j]
            if first_opponent == j + 1:
                suffix_count, mean_value = suffix_count + rank_count, mean_value + rank_value
                rank_count = rank_value = 0.0


def compute_diagonal(terms: RankingTerms, size: int) -> Floats:
    values = terms.choice_values + terms.suffix_values + terms.shares**2 * terms.mean_values
    diagonal = np.bincount(terms.members, values, size).astype(float)
    slot_values = np.bincount(terms.slots, values)[1:]
    diagonal[terms.slot_offset + 1 :][: len(slot_values)] += slot_values
    return diagonal


@jit_no_alloc
def add_off_diagonal(terms: RankingTerms, dense: Floats, first_row: int) -> int:
    """Add a bounded number of rankings' terms to `dense`. Return the next ranking's index."""
    members, update_count = terms.members, 0
    for row in range(first_row, len(terms.starts) - 1):
        if update_count > MAX_UPDATES_PER_CALL:
            return row
        start, end = terms.starts[row], terms.starts[row + 1]
        for j in range(start, end):
            value = terms.mean_values[j] * terms.shares[j] * terms.remainders[j]
            value -= terms.suffix_values[j]  # now the coefficient of x(j) · m(j + 1)
            for k in range(j + 1, end):
                if k == start + terms.opponent_offsets[j]:
                    value -= terms.choice_values[j]
                dense[members[j], members[k]] += value * terms.shares[k]
                dense[members[k], members[j]] += value * terms.shares[k]
                value *= terms.remainders[k]
        update_count += (end - start) ** 2
    return len(terms.starts) - 1


def add_product(terms: RankingTerms, vectors: Floats, result: Floats) -> None:
    """Add the matrix times `vectors` to `result`. Both arrays have LANES columns."""
    _add_product(terms, vectors, _allocate_factors(terms), result)


def add_noise(terms: RankingTerms, rng: np.random.Generator, result: Floats) -> None:
    """Add LANES random vectors whose covariance is the matrix to `result`."""
    random_bits = rng.integers(0, 1 << LANES, (len(terms.members), 2), np.uint16)
    _add_signed_terms(terms, random_bits, SIGNS, _allocate_factors(terms), result)


def _allocate_factors(terms: RankingTerms) -> Floats:
    """Allocate two rows, for the two terms, for each member of the longest ranking."""
    return np.empty((2 * np.diff(terms.starts).max(initial=0), LANES))


@jit_no_alloc
def _add_product(terms: RankingTerms, vectors: Floats, factors: Floats, result: Floats) -> None:
    for row in range(len(terms.starts) - 1):
        start, end = terms.starts[row], terms.starts[row + 1]
        mean = opponent_mean = load_member(terms, vectors, end - 1)
        for j in range(end - 1, start - 1, -1):
            if start + terms.opponent_offsets[j] == j + 1:
                opponent_mean = mean
            x = load_member(terms, vectors, j)
            store_row(factors, 2 * (j - start), terms.choice_values[j] * (x - opponent_mean))
            store_row(factors, 2 * (j - start) + 1, terms.suffix_values[j] * (x - mean))
            mean = terms.shares[j] * x + terms.remainders[j] * mean
        _add_gradients(terms, start, end, factors, result)


@jit_kernel
def _add_signed_terms(
    terms: RankingTerms, random_bits: Ints, signs: Floats, factors: Floats, result: Floats
) -> None:
    for row in range(len(terms.starts) - 1):
        start, end = terms.starts[row], terms.starts[row + 1]
        for j in range(start, end):
            for term, value in enumerate((terms.choice_values[j], terms.suffix_values[j])):
                factor = apply_signs(np.sqrt(value), random_bits[j, term], signs)
                store_row(factors, 2 * (j - start) + term, factor)
        _add_gradients(terms, start, end, factors, result)


@jit_internal
def _add_gradients(
    terms: RankingTerms, start: int, end: int, factors: Floats, result: Floats
) -> None:
    """Add the gradient of each term's difference, times its row of `factors`, to `result`."""
    mean_factor = rank_factor = 0.0 * load_row(factors, 0)  # `mean_factor` multiplies m(j)
    for j in range(start, end):
        choice, suffix = load_row(factors, 2 * (j - start)), load_row(factors, 2 * (j - start) + 1)
        add_to_member(terms, result, j, choice + suffix - terms.shares[j] * mean_factor)
        mean_factor, rank_factor = terms.remainders[j] * mean_factor + suffix, rank_factor + choice
        if start + terms.opponent_offsets[j] == j + 1:
            mean_factor, rank_factor = mean_factor + rank_factor, 0.0 * rank_factor
