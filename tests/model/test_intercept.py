"""The no-choice intercept has a fixed, weak prior under "asr-mle"."""

import pickle

import numpy as np
import pytest

import streamrank
from tests import choice_simulation as simulation
from tests import oracle
from tests.support import solve_events


def generate_slates(item_count, slate_count, seed=0):
    rng = np.random.default_rng(seed)
    return simulation.generate_clicks(rng, rng.normal(size=item_count), np.ones(4), slate_count)


def assert_matches_dense_fit(events, prior):
    snapshot = solve_events(events, with_se=True, no_choice=True, prior=prior)
    scores, se = oracle.fit_no_choice_model(events, prior)
    assert snapshot.no_choice_score == pytest.approx(scores.pop(oracle.NO_CHOICE), abs=1e-5)
    assert oracle.compute_max_error(snapshot, scores) < 1e-5
    assert snapshot.se == pytest.approx([se[item] for item in snapshot.items], rel=1e-5)
    return snapshot


@pytest.mark.parametrize("prior", [0.01, 1, 100])
def test_the_predicted_click_rate_does_not_depend_on_the_prior(prior):
    events = [
        {"items": [item], "winner": winner, "weight": weight}
        for item in range(30)
        for winner, weight in ((item, 2), (None, 398))
    ]
    snapshot = solve_events(events, no_choice=True, prior=prior)
    assert 1 - snapshot.compute_no_choice_probability(["0"]) == pytest.approx(0.005, rel=1e-4)


@pytest.mark.parametrize("prior", [0.1, 1, 100])
def test_scores_and_standard_errors_match_a_dense_fit(prior):
    snapshot = assert_matches_dense_fit(generate_slates(60, 2000), prior)
    assert snapshot.convergence.iterations <= 40


@pytest.mark.parametrize("is_clicked", [True, False])
def test_the_intercept_is_finite_if_every_slate_has_the_same_outcome(is_clicked):
    events = [
        {"items": event["items"], "winner": event["items"][0] if is_clicked else None}
        for event in generate_slates(20, 200)
    ]
    assert_matches_dense_fit(events, 1)


def test_a_path_that_needs_the_multilevel_correction_matches_a_dense_fit():
    events = [{"items": [0], "winner": 0}, {"items": [0], "winner": None, "weight": 50}]
    for item in range(150):
        events.append({"winner": item, "loser": item + 1, "weight": 1e4})
        events.append({"winner": item + 1, "loser": item, "weight": 1.01e4})
    assert_matches_dense_fit(events, 0.1)


def test_incremental_solves_match_a_full_solve():
    events = generate_slates(300, 30_100)
    ranker = streamrank.Ranker(no_choice=True, prior=50)
    ranker.update(events[:30_000])
    ranker.solve()
    for start in range(30_000, len(events), 20):
        ranker.update(events[start : start + 20])
        snapshot, expected = ranker.solve(1e-3), pickle.loads(pickle.dumps(ranker)).solve()
        assert snapshot.scores == pytest.approx(expected.scores, abs=1e-2)
        assert snapshot.no_choice_score == pytest.approx(expected.no_choice_score, abs=1e-2)
