"""The information matrix of general rows: alternatives with teams, features and draws.

Let z be the gradient of an alternative's utility by the parameters. A row with n choices adds n
times the covariance of z under the choice probabilities. For two sides that is a single square,

    value · (z(first) − z(second) + tie_slope · tie)²

and under "davidson" a term on the diagonal of the tie intercept. Features are always taken relative
to another alternative of the row, so that a large common offset costs no precision.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.model.information import SIGNS, MatrixLayout, add_to_row, apply_signs
from streamrank.model.lanes import LANES, load_row
from streamrank.model.row_terms import (
    compute_gap_curvatures,
    compute_gap_probabilities,
    compute_utility,
    normalize_utilities,
)
from streamrank.storage.general_rows import GeneralRows, get_side_range

ONE, TWO = uint64(1), uint64(2)


class Parameters(NamedTuple):
    scores: Floats
    coefficients: Floats
    log_multipliers: Floats
    tie_weight: float  # the exponential of the tie intercept


class GeneralTerms(NamedTuple):
    rows: GeneralRows
    values: Floats  # of each row: the coefficient of the square for two sides, otherwise n
    tie_slopes: Floats  # of each row with a draw outcome
    probabilities: Floats  # of each alternative, in rows of three or more
    origins: Ints  # the most probable alternative of each such row; see `SparseTerms.max_indices`
    feature_offset: int
    tie_index: int
    slot_offset: int


def build_terms(
    rows: GeneralRows, parameters: Parameters, layout: MatrixLayout
) -> tuple[GeneralTerms, float]:
    """Return the terms, and the information that only the tie intercept has."""
    row_count = len(rows.draws)
    values, tie_slopes, probabilities = map(np.zeros, (row_count, row_count, len(rows.wins)))
    arrays = values, tie_slopes, probabilities, np.zeros(row_count, np.uint32)
    terms = GeneralTerms(rows, *arrays, layout.node_count, layout.tie_index, layout.slot_offset)
    tie_information = _fill_terms(terms, parameters)
    rows = rows._replace(slots=layout.select_slots(rows.slots))
    return terms._replace(rows=rows), tie_information


@jit_inline
def _compute_slot_utility(
    rows: GeneralRows, parameters: Parameters, alternative: Any, origin: Any
) -> float:
    utility = compute_utility(rows, alternative, origin, parameters.scores, parameters.coefficients)
    return float(utility + parameters.log_multipliers[rows.slots[alternative]])


@jit_no_alloc
def _fill_terms(terms: GeneralTerms, parameters: Parameters) -> float:
    rows, tie_information = terms.rows, 0.0
    for row in range(uint64(len(terms.values))):
        start, end = uint64(rows.starts[row]), uint64(rows.starts[row + ONE])
        if end - start > TWO:
            for i in range(start, end):
                terms.probabilities[i] = _compute_slot_utility(rows, parameters, i, start)
                terms.values[row] += rows.wins[i]
            terms.origins[row] = normalize_utilities(terms.probabilities, start, end)
            continue
        gap = _compute_slot_utility(rows, parameters, start, start)
        gap -= _compute_slot_utility(rows, parameters, start + ONE, start)
        has_draw = rows.has_draw[row]
        first, second, draw = compute_gap_probabilities(gap, parameters.tie_weight * has_draw)
        curvature, cross_curvature, _ = compute_gap_curvatures(first, second, draw)
        count = rows.wins[start] + rows.wins[start + ONE] + rows.draws[row] * has_draw
        terms.values[row] = count * curvature
        if has_draw and curvature > 0:
            terms.tie_slopes[row] = cross_curvature / curvature
            tie_information += count * first * second * draw / curvature  # the Schur complement
    return tie_information


@jit_inline
def _load_alternative(terms: GeneralTerms, vectors: Floats, alternative: Any, origin: Any) -> Any:
    """Return the utility of `alternative`, for each column of `vectors`."""
    rows, first = terms.rows, uint64(terms.rows.member_starts[alternative])
    utility = load_row(vectors, rows.members[first])
    for index in range(first + ONE, uint64(rows.member_starts[alternative + ONE])):
        utility = utility + load_row(vectors, rows.members[index])
    if rows.slots[alternative]:
        utility = utility + load_row(vectors, terms.slot_offset + rows.slots[alternative])
    if alternative != origin:
        for k in range(rows.features.shape[1]):
            difference = rows.features[alternative, k] - rows.features[origin, k]
            utility = utility + difference * load_row(vectors, terms.feature_offset + k)
    return utility


@jit_inline
def _add_to_alternative(
    terms: GeneralTerms, result: Floats, alternative: Any, origin: Any, value: Any
) -> None:
    """Apply the transpose of `_load_alternative` to `value`, and add it to `result`."""
    rows = terms.rows
    for index in get_side_range(rows, alternative):
        add_to_row(result, rows.members[index], value)
    if rows.slots[alternative]:
        add_to_row(result, terms.slot_offset + rows.slots[alternative], value)
    if alternative != origin:
        for k in range(rows.features.shape[1]):
            difference = rows.features[alternative, k] - rows.features[origin, k]
            add_to_row(result, terms.feature_offset + k, difference * value)


@jit_inline
def _add_to_sides(terms: GeneralTerms, result: Floats, row: Any, value: Any) -> None:
    first = uint64(terms.rows.starts[row])
    _add_to_alternative(terms, result, first, first + ONE, value)
    _add_to_alternative(terms, result, first + ONE, first + ONE, -1.0 * value)
    if terms.rows.has_draw[row]:
        add_to_row(result, terms.tie_index, terms.tie_slopes[row] * value)


@jit_no_alloc
def add_product(terms: GeneralTerms, vectors: Floats, result: Floats) -> None:
    """Add the matrix times `vectors` to `result`. Both arrays have LANES columns."""
    rows, probabilities = terms.rows, terms.probabilities
    for row in range(uint64(len(terms.values))):
        start, end = uint64(rows.starts[row]), uint64(rows.starts[row + ONE])
        if end - start == TWO:
            gap = _load_alternative(terms, vectors, start, start + ONE)
            gap = gap - _load_alternative(terms, vectors, start + ONE, start + ONE)
            if rows.has_draw[row]:
                gap = gap + terms.tie_slopes[row] * load_row(vectors, terms.tie_index)
            _add_to_sides(terms, result, row, terms.values[row] * gap)
            continue
        origin = uint64(terms.origins[row])
        base = _load_alternative(terms, vectors, origin, origin)
        mean = 0.0 * base
        for i in range(start, end):
            mean = mean + probabilities[i] * (_load_alternative(terms, vectors, i, origin) - base)
        for i in range(start, end):
            deviation = _load_alternative(terms, vectors, i, origin) - base - mean
            value = terms.values[row] * probabilities[i] * deviation
            _add_to_alternative(terms, result, i, origin, value)


def add_noise(terms: GeneralTerms, rng: np.random.Generator, result: Floats) -> None:
    """Add LANES random vectors whose covariance is the matrix to `result`."""
    random_bits = rng.integers(0, 1 << LANES, len(terms.probabilities), np.uint16)
    _add_signed_terms(terms, random_bits, SIGNS, result)


@jit_no_alloc
def _add_signed_terms(
    terms: GeneralTerms, random_bits: Ints, signs: Floats, result: Floats
) -> None:
    rows, probabilities = terms.rows, terms.probabilities
    for row in range(uint64(len(terms.values))):
        start, end = uint64(rows.starts[row]), uint64(rows.starts[row + ONE])
        count = terms.values[row]
        if end - start == TWO:
            _add_to_sides(
                terms, result, row, apply_signs(np.sqrt(count), random_bits[start], signs)
            )
            continue
        total = 0.0 * load_row(signs, 0)
        for i in range(start, end):
            total = total + apply_signs(np.sqrt(count * probabilities[i]), random_bits[i], signs)
        for i in range(start, end):
            value = apply_signs(np.sqrt(count * probabilities[i]), random_bits[i], signs)
            origin = uint64(terms.origins[row])
            _add_to_alternative(terms, result, i, origin, value - probabilities[i] * total)
