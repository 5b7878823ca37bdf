"""The kernels that sum the log-likelihood of general rows and its derivatives in one pass.

Sparse parameters are those that rows list as members. Dense parameters, the coefficients and then
the tie intercept, occur in every row. No kernel subtracts a probability from 1, so a nearly certain
outcome keeps its relative precision.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Floats
from streamrank.common.jit import jit_fastmath, jit_inline_fastmath
from streamrank.model.row_terms import (
    compute_gap_curvatures,
    compute_gap_probabilities,
    compute_utility,
    get_members,
    normalize_utilities,
    sum_members,
)
from streamrank.storage.general_rows import GeneralRows

CHUNK_SIZE = 256  # rows whose dense terms are buffered, so that their products are vectorized
_MIN_COUNT = 1e-300
_MIN_PRODUCT = 1e-200


class RowSums(NamedTuple):
    """The output of the kernels. The information is the negated Hessian."""

    gradient: Floats  # of the sparse parameters, then the dense ones
    diagonal: Floats  # of the sparse parameters' information
    border: Floats  # sparse by dense
    block: Floats  # dense by dense; only the lower triangle is written
    matrix: Floats  # sparse by sparse, to which its transpose must be added; empty to skip it
    # By alternative. With two, the first has the gap's information. With more, each has n · p.
    curvatures: Floats


@jit_fastmath
def add_two_sided_rows(
    rows: GeneralRows, parameters: Floats, sums: RowSums, scratch: Floats
) -> float:
    """Add the rows of two alternatives to `sums`, and return their log-likelihood.

    `scratch` has shape (features + 5, CHUNK_SIZE).
    """
    sparse_count, feature_count = uint64(len(sums.diagonal)), uint64(rows.features.shape[1])
    has_tie = len(sums.block) > feature_count
    tie_score = parameters[-1] if has_tie else 0.0
    coefficients, tie_weight = parameters[sparse_count:], np.exp(tie_score)
    gaps, flows, curvatures = scratch[-1], scratch[-2], scratch[-3]
    tie_terms, row_indices = scratch[-4], scratch[-5]
    has_teams = len(rows.members) > len(rows.wins)
    log_likelihood, row, row_count = 0.0, uint64(0), uint64(len(rows.draws))
    while row < row_count:
        size = uint64(0)
        while row < row_count and size < CHUNK_SIZE:
            first = uint64(rows.starts[row])
            if rows.starts[row + uint64(1)] - first == 2:
                second = first + uint64(1)
                if has_teams:
                    gap = sum_members(rows, first, parameters)
                    gap -= sum_members(rows, second, parameters)
                else:
                    gap = parameters[rows.members[first]] - parameters[rows.members[second]]
                for feature in range(feature_count):
                    value = rows.features[first, feature] - rows.features[second, feature]
                    scratch[feature, size] = value
                    gap += value * coefficients[feature]
                gaps[size], row_indices[size] = gap, row
                size += uint64(1)
            row += uint64(1)
        product, tie_flow, tie_information = 1.0, 0.0, 0.0
        for i in range(size):
            index, gap = uint64(row_indices[i]), gaps[i]
            first, has_draw = uint64(rows.starts[index]), rows.has_draw[index]
            wins, losses = rows.wins[first], rows.wins[first + uint64(1)]
            draws = rows.draws[index] if has_draw else 0.0
            win, loss, draw = compute_gap_probabilities(gap, tie_weight * has_draw)
            count, larger = wins + losses + draws, max(win, loss)
            log_likelihood += wins * min(gap, 0.0) - losses * max(gap, 0.0)
            log_likelihood += draws * (tie_score - abs(gap) / 2)
            if count == 1 and product > _MIN_PRODUCT:  # one logarithm serves many rows
                product *= larger
            else:
                log_likelihood += count * np.log(larger)
            gap_curvature, cross_curvature, tie_curvature = compute_gap_curvatures(win, loss, draw)
            flows[i] = wins * (loss + draw / 2) - losses * (win + draw / 2)
            flows[i] += draws * (loss - win) / 2
            curvatures[i] = sums.curvatures[first] = count * gap_curvature
            tie_terms[i] = count * cross_curvature
            tie_flow += draws * (win + loss) - (wins + losses) * draw
            tie_information += count * tie_curvature
        log_likelihood += np.log(product)
        if has_tie:
            sums.gradient[-1] += tie_flow
            sums.block[-1, -1] += tie_information
        _add_dense_terms(sums, scratch, size, feature_count)
        # With a constant flag, the loops over the members of a pair are unrolled.
        if has_teams:
            _add_sparse_terms(rows, sums, scratch, size, True)
        else:
            _add_sparse_terms(rows, sums, scratch, size, False)
    return log_likelihood


@jit_inline_fastmath
def _add_dense_terms(sums: RowSums, scratch: Floats, size: Any, feature_count: Any) -> None:
    flows, curvatures, tie_terms = scratch[-2], scratch[-3], scratch[-4]
    for feature in range(feature_count):
        values, flow, tie_term = scratch[feature], 0.0, 0.0
        for i in range(size):
            flow += flows[i] * values[i]
            tie_term += tie_terms[i] * values[i]
        sums.gradient[uint64(len(sums.diagonal)) + feature] += flow
        if len(sums.block) > feature_count:
            sums.block[feature_count, feature] += tie_term
        for other in range(feature + uint64(1)):
            other_values, total = scratch[other], 0.0
            for i in range(size):
                total += curvatures[i] * values[i] * other_values[i]
            sums.block[feature, other] += total


@jit_inline_fastmath
def _add_sparse_terms(
    rows: GeneralRows, sums: RowSums, scratch: Floats, size: Any, has_teams: bool
) -> None:
    flows, curvatures, tie_terms, row_indices = scratch[-2], scratch[-3], scratch[-4], scratch[-5]
    feature_count, members = uint64(rows.features.shape[1]), rows.members
    has_tie, has_matrix = len(sums.block) > feature_count, len(sums.matrix) > 0
    for i in range(size):
        first = uint64(rows.starts[uint64(row_indices[i])])
        start, first_size, row_size, curvature = first, uint64(1), uint64(2), curvatures[i]
        if has_teams:
            start = uint64(rows.member_starts[first])
            first_size = rows.member_starts[first + uint64(1)] - start
            row_size = rows.member_starts[first + uint64(2)] - start
        for index in range(row_size):
            member, sign = members[start + index], 1.0 if index < first_size else -1.0
            sums.gradient[member] += sign * flows[i]
            sums.diagonal[member] += curvature
            for feature in range(feature_count):
                sums.border[member, feature] += sign * curvature * scratch[feature, i]
            if has_tie:
                sums.border[member, feature_count] += sign * tie_terms[i]
            if has_matrix:
                sums.matrix[member, member] += curvature / 2
                for other in range(index):
                    other_sign = sign if other < first_size else -sign
                    sums.matrix[member, members[start + other]] += other_sign * curvature


@jit_fastmath
def add_larger_rows(rows: GeneralRows, parameters: Floats, sums: RowSums, scratch: Floats) -> float:
    """Add the rows of three or more alternatives to `sums`, and return their log-likelihood.

    `scratch` has shape (2, features).
    """
    sparse_count, feature_count = uint64(len(sums.diagonal)), uint64(rows.features.shape[1])
    coefficients, feature_gradient = parameters[sparse_count:], sums.gradient[sparse_count:]
    values, features, means, centred = sums.curvatures, rows.features, scratch[0], scratch[1]
    log_likelihood = 0.0
    for row in range(len(rows.draws)):
        start, end = uint64(rows.starts[row]), uint64(rows.starts[row + 1])
        if end - start == 2:
            continue
        count, max_utility = 0.0, -np.inf
        for side in range(start, end):
            values[side] = compute_utility(rows, side, start, parameters, coefficients)
            count, max_utility = count + rows.wins[side], max(max_utility, values[side])
        for side in range(start, end):
            log_likelihood += rows.wins[side] * (values[side] - max_utility)
        top = normalize_utilities(values, start, end)
        log_likelihood += count * np.log(values[top])
        top_flow = top_complement = 0.0
        for feature in range(feature_count):
            means[feature] = 0.0
        for side in range(start, end):
            if side != top:
                flow = rows.wins[side] - count * values[side]
                top_flow, top_complement = top_flow - flow, top_complement + values[side]
                for feature in range(feature_count):
                    difference = features[side, feature] - features[top, feature]
                    means[feature] += values[side] * difference
                    feature_gradient[feature] += flow * difference
        for side in range(start, end):
            expected = count * values[side]
            flow = top_flow if side == top else rows.wins[side] - expected
            curvature = expected * (top_complement if side == top else 1 - values[side])
            for feature in range(feature_count):
                centred[feature] = features[side, feature] - features[top, feature]
                centred[feature] -= means[feature]
                for other in range(feature + uint64(1)):
                    sums.block[feature, other] += expected * centred[feature] * centred[other]
            for index in get_members(rows, side):
                member = rows.members[index]
                sums.gradient[member] += flow
                sums.diagonal[member] += curvature
                for feature in range(feature_count):
                    sums.border[member, feature] += expected * centred[feature]
            if len(sums.matrix):
                _add_matrix_rows(rows, sums, (start, side), expected, curvature)
        for side in range(start, end):
            values[side] *= count
    return log_likelihood


@jit_inline_fastmath
def _add_matrix_rows(
    rows: GeneralRows, sums: RowSums, sides: tuple[Any, Any], expected: float, curvature: float
) -> None:
    """Add the terms of the alternative `sides[1]` with itself and those from `sides[0]` on."""
    start, side = sides
    for index in get_members(rows, side):
        matrix_row = sums.matrix[rows.members[index]]
        for other in get_members(rows, side):
            matrix_row[rows.members[other]] += curvature / 2
        for other_side in range(start, side):
            for other in get_members(rows, other_side):
                matrix_row[rows.members[other]] -= expected * sums.curvatures[other_side]


@jit_fastmath
def add_row_products(rows: GeneralRows, curvatures: Floats, vector: Floats, result: Floats) -> None:
    """Add the sparse parameters' information times `vector` to `result`."""
    for row in range(len(rows.draws)):
        start, end = uint64(rows.starts[row]), uint64(rows.starts[row + 1])
        origin, second = sum_members(rows, start, vector), start + uint64(1)
        if end - start == 2:
            product = curvatures[start] * (origin - sum_members(rows, second, vector))
            for index in get_members(rows, start):
                result[rows.members[index]] += product
            for index in get_members(rows, second):
                result[rows.members[index]] -= product
            continue
        total, count = 0.0, curvatures[start]
        for side in range(second, end):
            total += curvatures[side] * (sum_members(rows, side, vector) - origin)
            count += curvatures[side]
        mean = total / max(count, _MIN_COUNT)
        for side in range(start, end):
            product = curvatures[side] * (sum_members(rows, side, vector) - origin - mean)
            for index in get_members(rows, side):
                result[rows.members[index]] += product
