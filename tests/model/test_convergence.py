import numpy as np
import pytest

import streamrank
from tests import graphs, oracle
from tests.support import make_wins

ESTIMATORS = ["asr", "asr-mle"]


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("seed", range(100, 104))
@pytest.mark.parametrize("graph", graphs.HARD_GRAPHS)
def test_converged_means_within_ten_times_tol(graph, seed, estimator):
    """Check cold and warm starts, with solves interrupted after random iteration counts."""
    rng = np.random.default_rng(seed)
    events = graph(rng)
    prior = [1.0, 5.0 if graph is graphs.generate_disconnected else 0.0, 0.01, 1.0][seed % 4]
    small_batch = [events[-1], {**events[0], "weight": events[0]["weight"] / 100}]
    expected_scores = [
        oracle.fit_scores(e, estimator, prior) for e in (events, events + small_batch)
    ]
    for tol in (1e-2, 1e-4, 1e-6):
        ranker = streamrank.Ranker(estimator=estimator, prior=prior)
        for batch, expected in zip((events, small_batch), expected_scores, strict=True):
            ranker.update(batch)
            for _ in range(200):
                snapshot = ranker.solve(tol, max_iterations=int(rng.integers(1, 8)))
                if snapshot.convergence.converged:
                    break
            assert snapshot.convergence.converged
            assert oracle.compute_max_error(snapshot, expected) <= 10 * tol


def test_a_warm_start_needs_fewer_iterations():
    events = graphs.generate_mixed_events(np.random.default_rng(0), 3000, 300)
    ranker = streamrank.Ranker()
    ranker.update(events)
    cold = ranker.solve().convergence
    ranker.update(make_wins("i1", "i2", weight=0.001))
    assert ranker.solve().convergence.iterations < cold.iterations


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_long_path_has_equal_score_differences(estimator):
    ranker = streamrank.Ranker(estimator=estimator, prior=0)
    ranker.update(
        [e for i in range(3000) for e in make_wins(i, i + 1, 1, weight=1.1) + make_wins(i + 1, i)]
    )
    snapshot = ranker.solve()
    assert snapshot.convergence.converged
    assert snapshot.scores == pytest.approx((1500 - np.arange(3001)) * np.log(1.1), abs=1e-5)


def test_scores_beyond_the_floating_point_range_are_not_reported_as_converged():
    ranker = streamrank.Ranker(prior=0)
    ranker.update(
        [e for i in range(100) for e in make_wins(i, i + 1, weight=1e9) + make_wins(i + 1, i)]
    )
    snapshot = ranker.solve(max_iterations=300)
    assert not snapshot.convergence.converged
    assert np.isfinite(snapshot.scores).all()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_choice_probability_near_1_keeps_its_precision(estimator):
    events = [{"items": list("abc"), "winner": "a", "weight": 1e13}, {"ranking": list("bcd")}]
    ranker = streamrank.Ranker(estimator=estimator)
    ranker.update(events)
    assert oracle.compute_max_error(ranker.solve(), oracle.fit_scores(events, estimator)) < 1e-5
