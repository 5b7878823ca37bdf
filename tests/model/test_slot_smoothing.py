"""Slot multipliers are smoothed by an amount that is learned from the counts."""

import csv

import numpy as np
import pytest

from streamrank.model import slot_smoothing
from tests import choice_simulation as simulation
from tests.support import solve_events


def generate_slates(rng, multipliers, count, min_size=None):
    """Generate slates of equal items with one winner, whose lengths are geometric."""
    sizes = np.full(count, len(multipliers))
    if min_size:
        sizes = np.minimum(min_size - 1 + rng.geometric(0.12, count), sizes)
    events = []
    for size in sizes:
        items = rng.permutation(len(multipliers))[:size].tolist()
        winner = (np.log(multipliers[:size]) + rng.gumbel(size=size)).argmax()
        events.append({"items": items, "winner": items[winner]})
    return events


def compute_max_log_error(events, multipliers):
    positions = solve_events(events, position_bias=True, prior="auto").positions
    return abs(np.log(positions / multipliers[: len(positions)])).max()


def test_the_smoother_matches_dense_gaussian_model_averaging():
    rng = np.random.default_rng(0)
    estimates, precisions = rng.normal(size=9) / 2, rng.uniform(1, 30, 9)
    precisions[[0, 4, 8]] = 0
    log_slots, observed = np.log(np.arange(1, 10)), np.flatnonzero(precisions)
    means, log_evidences = [], []
    for walk in slot_smoothing._WALK_VARIANCES:
        for drift in slot_smoothing._DRIFT_VARIANCES:
            covariance = 1e6 + walk * np.minimum.outer(log_slots, log_slots)
            covariance += drift * np.outer(log_slots, log_slots)
            marginal = covariance[np.ix_(observed, observed)] + np.diag(1 / precisions[observed])
            solution = np.linalg.solve(marginal, estimates[observed])
            means.append(covariance[:, observed] @ solution)
            log_evidences.append(-estimates[observed] @ solution - np.linalg.slogdet(marginal)[1])
    expected = np.average(means, axis=0, weights=np.exp(np.array(log_evidences) / 2))
    actual = slot_smoothing.smooth_estimates(estimates, precisions)
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("exponent", [0, -1])
def test_rarely_shown_slots_follow_their_neighbours(exponent):
    multipliers = np.arange(1.0, 61) ** exponent
    events = generate_slates(np.random.default_rng(0), multipliers, 1000, min_size=4)
    assert compute_max_log_error(events, multipliers) < 0.5


def test_an_irregular_layout_is_not_smoothed_away():
    multipliers = np.tile([1, 0.2, 0.2, 1], 3)
    events = generate_slates(np.random.default_rng(0), multipliers, 1500)
    assert compute_max_log_error(events, multipliers) < 0.4


def test_home_advantage_matches_the_published_baseball_fit(data):
    with (data / "baseball.csv").open() as file:
        events = [
            {"items": [r["home"], r["away"]], "winner": r[r["winner"]], "weight": int(r["weight"])}
            for r in csv.DictReader(file)
        ]
    snapshot = solve_events(events, position_bias=True, prior=0)
    teams = "Boston", "Cleveland", "Detroit", "Milwaukee", "New York", "Toronto"
    actual = [snapshot[team].score - snapshot["Baltimore"].score for team in teams]
    # From BradleyTerry2 1.0-7, tests/baseball.Rout.save.
    assert actual == pytest.approx([1.1438, 0.7047, 1.4754, 1.6196, 1.2813, 1.3271], abs=1e-4)
    assert -np.log(snapshot.positions[1]) == pytest.approx(0.3023, abs=1e-4)


def test_the_pairwise_likelihood_gives_the_same_multipliers_and_prior():
    rng, multipliers = np.random.default_rng(0), np.array([1, 0.7, 0.5, 0.4, 0.3])
    events = simulation.generate_clicks(rng, rng.normal(size=200), multipliers, 30_000)
    options = {"no_choice": True, "position_bias": True, "prior": "auto"}
    full = solve_events(events, **options)
    pairwise = solve_events(events, max_set_members=10_000, **options)
    assert (full.likelihood, pairwise.likelihood) == ("full", "pairwise")
    assert pairwise.positions == pytest.approx(multipliers, rel=0.15)
    assert pairwise.positions == pytest.approx(full.positions, rel=0.03)
    assert pairwise.prior == pytest.approx(full.prior, rel=0.05)


def test_one_click_does_not_give_extreme_multipliers():
    events = [{"items": list("abcde"), "winner": winner} for winner in ["c", *[None] * 20]]
    positions = solve_events(events, no_choice=True, position_bias=True).positions
    assert max(positions) / min(positions) < 2


@pytest.mark.parametrize("weight", [1e-3, 1, 1e6])
@pytest.mark.parametrize("winner_index", [0, 2, None])
def test_multipliers_converge_if_one_slot_always_wins(winner_index, weight):
    events = [
        {"items": s, "winner": None if winner_index is None else s[winner_index], "weight": weight}
        for s in simulation.sample_sets(np.random.default_rng(0), 10, 100, 3).tolist()
    ]
    snapshot = solve_events(events, position_bias=True, no_choice=winner_index is None)
    assert np.isfinite(np.log(snapshot.positions)).all()
    assert winner_index in (None, np.argmax(snapshot.positions))


def test_decayed_counts_are_smoothed_as_their_weights_would_be():
    events = generate_slates(np.random.default_rng(0), np.array([1, 0.3, 0.6, 0.2]), 200)
    timed = [event | {"ts": index} for index, event in enumerate(events)]
    weighted = [event | {"weight": 2 ** ((event["ts"] - 199) / 40)} for event in timed]
    actual = solve_events(timed, position_bias=True, half_life=40).positions
    assert actual == pytest.approx(solve_events(weighted, position_bias=True).positions, rel=1e-6)
