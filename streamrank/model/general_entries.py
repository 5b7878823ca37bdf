"""The diagonal and the dense form of the information matrix of general rows.

The parameters of a row are sparse (members and slots, with coefficient 1) or shared by all rows
(coefficients, then the tie intercept). `deviations` is scratch space for the shared ones.
"""

from typing import Any

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Floats
from streamrank.common.jit import jit_fastmath, jit_inline, jit_no_alloc, prefetch_element
from streamrank.model.general_information import ONE, TWO, GeneralTerms
from streamrank.model.information import MAX_UPDATES_PER_CALL
from streamrank.storage.general_rows import get_side_range

_BLOCK_ROWS = 256


def allocate_deviations(terms: GeneralTerms) -> Floats:
    """Allocate two rows: an alternative's deviations, and the row's mean features."""
    return np.zeros((2, terms.slot_offset + 1 - terms.feature_offset))


@jit_inline
def _fill_side_deviations(terms: GeneralTerms, row: Any, deviations: Floats) -> None:
    """Write the shared part of z(first) − z(second) for a row of two sides."""
    features, first = terms.rows.features, uint64(terms.rows.starts[row])
    for k in range(uint64(features.shape[1])):
        deviations[0, k] = features[first, k] - features[first + ONE, k]
    if deviations.shape[1] > features.shape[1]:
        deviations[0, features.shape[1]] = terms.tie_slopes[row]


@jit_inline
def _fill_means(terms: GeneralTerms, row: Any, deviations: Floats) -> float:
    """Write a row's mean features, relative to its origin. Return 1 − the origin's probability."""
    features, origin, other_sum = terms.rows.features, terms.origins[row], 0.0
    for k in range(deviations.shape[1]):
        deviations[0, k] = deviations[1, k] = 0.0
    for i in range(terms.rows.starts[row], terms.rows.starts[row + ONE]):
        other_sum += terms.probabilities[i] if i != origin else 0.0
        for k in range(uint64(features.shape[1])):
            deviations[1, k] += terms.probabilities[i] * (features[i, k] - features[origin, k])
    return other_sum


@jit_inline
def _fill_deviations(
    terms: GeneralTerms, alternative: Any, origin: Any, deviations: Floats
) -> None:
    features = terms.rows.features
    for k in range(uint64(features.shape[1])):
        deviations[0, k] = features[alternative, k] - features[origin, k] - deviations[1, k]


@jit_no_alloc
def add_diagonal(terms: GeneralTerms, deviations: Floats, diagonal: Floats) -> None:
    """Add the diagonal. That of a slot is an upper bound if a row has the slot twice."""
    rows = terms.rows
    for row in range(uint64(len(terms.values))):
        start, end = uint64(rows.starts[row]), uint64(rows.starts[row + ONE])
        other_sum, is_two_sided = 0.0, end - start == TWO
        if is_two_sided:
            _fill_side_deviations(terms, row, deviations)
        else:
            other_sum = _fill_means(terms, row, deviations)
        for i in range(start, end):
            value, shared_value = terms.values[row], terms.values[row] / 2
            if not is_two_sided:
                origin, shared_value = uint64(terms.origins[row]), value * terms.probabilities[i]
                value = shared_value * (other_sum if i == origin else 1 - terms.probabilities[i])
                _fill_deviations(terms, i, origin, deviations)
            for index in get_side_range(rows, i):
                diagonal[rows.members[index]] += value
            if rows.slots[i]:
                diagonal[terms.slot_offset + rows.slots[i]] += value
            for k in range(deviations.shape[1]):
                diagonal[terms.feature_offset + k] += shared_value * deviations[0, k] ** 2


@jit_inline
def _add_to_dense_row(
    terms: GeneralTerms, half: Floats, index: Any, alternative: Any, value: float
) -> None:
    rows = terms.rows
    for other in get_side_range(rows, alternative):
        half[index, rows.members[other]] += value
    if rows.slots[alternative]:
        half[index, terms.slot_offset + rows.slots[alternative]] += value


@jit_inline
def _add_sparse_block(
    terms: GeneralTerms, half: Floats, first: Any, second: Any, value: float
) -> None:
    """Add `value` for each sparse parameter of `first` with each of `second`."""
    rows = terms.rows
    for index in get_side_range(rows, first):
        _add_to_dense_row(terms, half, uint64(rows.members[index]), second, value)
    if rows.slots[first]:
        _add_to_dense_row(terms, half, uint64(terms.slot_offset + rows.slots[first]), second, value)


@jit_inline
def _add_deviations(
    terms: GeneralTerms, half: Floats, index: Any, deviations: Floats, value: float
) -> None:
    for k in range(uint64(deviations.shape[1])):
        half[index, uint64(terms.feature_offset) + k] += value * deviations[0, k]


@jit_inline
def _add_border(
    terms: GeneralTerms, half: Floats, alternative: Any, deviations: Floats, value: float
) -> None:
    """Add `value` times the deviations for each sparse parameter of `alternative`."""
    rows = terms.rows
    for index in get_side_range(rows, alternative):
        _add_deviations(terms, half, rows.members[index], deviations, value)
    if rows.slots[alternative]:
        _add_deviations(terms, half, terms.slot_offset + rows.slots[alternative], deviations, value)


@jit_inline
def _add_shared_block(terms: GeneralTerms, half: Floats, deviations: Floats, value: float) -> None:
    for k in range(uint64(deviations.shape[1])):
        index = uint64(terms.feature_offset) + k
        _add_deviations(terms, half, index, deviations, value / 2 * deviations[0, k])


@jit_no_alloc
def add_dense_half(terms: GeneralTerms, deviations: Floats, half: Floats, first_row: int) -> int:
    """Add a bounded number of rows to `half`, of which the matrix is `half` + `half`ᵀ.

    Return the next row's index.
    """
    rows, probabilities, update_count = terms.rows, terms.probabilities, 0
    for row in range(uint64(first_row), uint64(len(terms.values))):
        if update_count > MAX_UPDATES_PER_CALL:
            return int(np.int64(row))
        start, end = uint64(rows.starts[row]), uint64(rows.starts[row + ONE])
        count, member_count = terms.values[row], rows.member_starts[end] - rows.member_starts[start]
        update_count += (np.int64(member_count) + deviations.shape[1]) ** 2
        if end - start == TWO:
            second = start + ONE
            _fill_side_deviations(terms, row, deviations)
            _add_sparse_block(terms, half, start, start, count / 2)
            _add_sparse_block(terms, half, second, second, count / 2)
            _add_sparse_block(terms, half, start, second, -count)
            _add_border(terms, half, start, deviations, count)
            _add_border(terms, half, second, deviations, -count)
            _add_shared_block(terms, half, deviations, count)
            continue
        origin, other_sum = uint64(terms.origins[row]), _fill_means(terms, row, deviations)
        for i in range(start, end):
            value = count * probabilities[i]
            complement = other_sum if i == origin else 1 - probabilities[i]
            _add_sparse_block(terms, half, i, i, value * complement / 2)
            for j in range(start, i):
                _add_sparse_block(terms, half, i, j, -value * probabilities[j])
            _fill_deviations(terms, i, origin, deviations)
            _add_border(terms, half, i, deviations, value)
            _add_shared_block(terms, half, deviations, value)
    return len(terms.values)


def has_only_pairs(terms: GeneralTerms) -> bool:
    """Return whether every row has two single items without slots, as an arena's votes do."""
    return len(terms.rows.members) == 2 * len(terms.values) and not terms.rows.slots.any()


def add_dense_pairs(terms: GeneralTerms, half: Floats) -> None:
    """Do as `add_dense_half` for all rows, if `has_only_pairs`.

    Rows are transposed in blocks, so that the inner loops are over rows and not over features.
    """
    _add_pair_blocks(terms, np.empty((allocate_deviations(terms).shape[1], _BLOCK_ROWS)), half)


@jit_fastmath
def _add_pair_blocks(terms: GeneralTerms, deviations: Floats, half: Floats) -> None:
    offset = uint64(terms.feature_offset)
    for start in range(0, len(terms.values), _BLOCK_ROWS):
        values = terms.values[start : start + _BLOCK_ROWS]
        members, features = terms.rows.members[2 * start :], terms.rows.features[2 * start :]
        tie_slopes, row_count = terms.tie_slopes[start:], uint64(len(values))
        for row in range(row_count):
            prefetch_element(features, TWO * (row + row_count))
            first, second = members[TWO * row], members[TWO * row + ONE]
            half[first, first] += values[row] / 2
            half[second, second] += values[row] / 2
            half[first, second] -= values[row]
        for k in range(uint64(len(deviations))):
            column, border, is_tie = deviations[k], half[offset + k], k == features.shape[1]
            for row in range(row_count):
                first, second = TWO * row, TWO * row + ONE
                value = tie_slopes[row] if is_tie else features[first, k] - features[second, k]
                column[row] = value
                border[members[first]] += values[row] * value
                border[members[second]] -= values[row] * value
            for j in range(k + ONE):
                total, other_column = 0.0, deviations[j]
                for row in range(row_count):
                    total += values[row] * column[row] * other_column[row]
                border[offset + j] += total / 2 if j == k else total
