"""The pairwise likelihood against the true scores of simulated slates."""

import numpy as np
import pytest

from tests.slate_simulation import compare_likelihoods


@pytest.mark.parametrize("is_similar", [False, True])
@pytest.mark.parametrize(
    ("size", "click_rate", "max_ratio"),
    [(10, 0.15, 1.05), (10, 0.65, 1.05), (10, 1, 1.05), (30, 1, 1.12)],
)
def test_the_error_is_near_that_of_the_full_likelihood(size, click_rate, max_ratio, is_similar):
    full, pairwise = compare_likelihoods(0, 1000, 600_000 // size, size, click_rate, is_similar)
    assert full.error != pairwise.error <= max_ratio * full.error
    if click_rate < 1 or not is_similar:
        assert 0.92 <= pairwise.coverage <= 0.98


def test_intervals_cover_on_similar_slates_under_a_weak_prior():
    runs = [compare_likelihoods(seed, 300, 30_000, 10, 1, True, prior=0.01) for seed in range(5)]
    assert 0.92 <= np.mean([pairwise.coverage for _, pairwise in runs]) <= 0.98
