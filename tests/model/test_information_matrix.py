"""Every operation of the information matrix of general rows, against its definition."""

from dataclasses import replace

import numpy as np
import pytest

from streamrank.model.lanes import LANES
from streamrank.model.uncertainty import CovarianceInput
from streamrank.storage.counts import allocate_counts
from streamrank.storage.general_rows import GeneralRows

NODE_COUNT, FEATURE_COUNT, SLOT_COUNT = 14, 2, 4
TIE_INDEX = NODE_COUNT + FEATURE_COUNT
SIZE = TIE_INDEX + SLOT_COUNT


def create_input(rng, max_sides, max_team_size, row_count=300):
    sizes = rng.integers(2, max_sides + 1, row_count)
    team_sizes = rng.integers(1, max_team_size + 1, sizes.sum())
    starts, member_starts = (
        np.append(0, s.cumsum()).astype(np.uint32) for s in (sizes, team_sizes)
    )
    members = [rng.permutation(NODE_COUNT)[:count] for count in np.diff(member_starts[starts])]
    has_draw = (sizes == 2) & (rng.random(row_count) < 0.7)
    rows = GeneralRows(
        starts=starts,
        has_draw=has_draw,
        draws=has_draw * rng.random(row_count),
        member_starts=member_starts,
        slots=np.concatenate([rng.permutation(SLOT_COUNT)[:n] for n in sizes]).astype(np.uint8),
        features=rng.integers(-8, 8, (sizes.sum(), FEATURE_COUNT)) / 8,
        wins=rng.random(sizes.sum()),
        members=np.concatenate(members).astype(np.uint32),
    )
    weights, multipliers = (np.exp(rng.normal(size=n)) for n in (NODE_COUNT, SLOT_COUNT))
    is_item = np.ones(NODE_COUNT, bool)
    return CovarianceInput(
        *(allocate_counts(0, 0, 0), 1.0, weights, multipliers, is_item, 0.0, True, ~is_item),
        general_rows=rows,
        coefficients=rng.normal(size=FEATURE_COUNT),
        tie_score=-0.4,
        slot_count=SLOT_COUNT,
    )


def compute_expected_matrix(board):
    rows, expected = board.general_rows, np.zeros((SIZE, SIZE))
    log_multipliers = np.log(board.multipliers[1:] / board.multipliers[0])
    parameters = np.r_[np.log(board.weights), board.coefficients, board.tie_score, log_multipliers]
    design = np.zeros((len(rows.wins), SIZE))
    for index, members in enumerate(np.split(rows.members, rows.member_starts[1:-1])):
        design[index, members], design[index, NODE_COUNT:TIE_INDEX] = 1, rows.features[index]
        design[index, TIE_INDEX + rows.slots[index]] = rows.slots[index] > 0
    for row, indices in enumerate(np.split(np.arange(len(design)), rows.starts[1:-1])):
        outcomes = design[indices]
        if rows.has_draw[row]:
            outcomes = np.vstack([outcomes, outcomes.mean(axis=0) + np.eye(SIZE)[TIE_INDEX]])
        covariance = np.cov(outcomes.T, aweights=np.exp(outcomes @ parameters), bias=True)
        expected += (rows.wins[indices].sum() + rows.draws[row]) * covariance
    return expected


@pytest.mark.parametrize("feature_offset", [0, 2.0**40])
def test_matrix_operations_agree_with_the_covariance_of_the_design(feature_offset):
    rng = np.random.default_rng(0)
    board = create_input(rng, SLOT_COUNT, 3)
    expected, vectors = compute_expected_matrix(board), rng.normal(size=(SIZE, LANES))
    rows = board.general_rows._replace(features=board.general_rows.features + feature_offset)
    matrix = replace(board, general_rows=rows).build_matrix(0)
    matrix.multiply_vectors(vectors, product := np.empty_like(vectors))
    assert matrix.to_dense() == pytest.approx(expected)
    assert matrix.compute_diagonal() == pytest.approx(expected.diagonal())
    assert product == pytest.approx(expected @ vectors)
    noise = np.hstack([matrix.sample_noise(rng) for _ in range(1000)])
    whitened = np.linalg.solve(np.linalg.cholesky(expected), noise)
    assert abs(np.cov(whitened) - np.eye(SIZE)).max() < 0.05


def test_the_dense_matrix_of_single_items_agrees_with_the_covariance_of_the_design():
    board = create_input(np.random.default_rng(1), 2, 1)
    board.general_rows.slots[:] = 0
    assert board.build_matrix(0).to_dense() == pytest.approx(compute_expected_matrix(board))
