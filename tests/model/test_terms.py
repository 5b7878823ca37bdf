"""Features, teams and Davidson draws, alone and with the other options."""

import numpy as np
import pytest

from streamrank import Ranker
from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_events
from tests import oracle
from tests.model.term_support import (
    centre_scores,
    compute_error,
    get_parameters,
    simulate_events,
    solve_events,
)

pytestmark = pytest.mark.usefixtures("linear_solver")

ALL_TERMS = {"features": ["x", "y"], "tie_model": "davidson"}


def simulate_all_terms(seed, count=300):
    return simulate_events(seed, count, features=["x", "y"], team_size=3, max_sides=3)


@pytest.mark.parametrize("seed", range(16))
def test_random_mixtures_of_terms_match_the_oracle(seed):
    rng = np.random.default_rng(seed)
    features, team_size = ["x", "y", "z"][: rng.integers(4)], int(rng.integers(1, 4))
    options = {
        "features": features,
        "tie_model": ["davidson", "half"][seed % 2],
        "no_choice": seed % 4 > 1,
        "prior": [1.0, 0.0, 0.05][seed % 3],
    }
    events = simulate_events(seed, 300, 12, features, team_size, int(rng.integers(2, 5)))
    if options["no_choice"]:
        events = [
            e | {"winner": None} if "winner" in e and i % 2 else e for i, e in enumerate(events)
        ]
    expected = oracle.fit_term_model(events, **options)
    if not options["prior"] and team_size == 1:
        expected = centre_scores(expected)
    assert compute_error(solve_events(events, **options), expected) < 1e-5


@pytest.mark.parametrize("features", [[], ["x"]])
def test_long_rankings_combine_with_teams_and_draws(features):
    events = simulate_events(0, 150, 30, features, team_size=2)
    events += simulate_events(1, 20, 30, features, max_sides=30)
    options = {"features": features, "tie_model": "davidson"}
    expected = oracle.fit_term_model(events, **options)
    assert compute_error(solve_events(events, **options), expected) < 1e-5


def test_position_bias_with_terms_is_the_maximum_likelihood_fit_given_enough_counts():
    events = [event | {"weight": 20} for event in simulate_all_terms(2)]
    options = ALL_TERMS | {"position_bias": True}
    expected = oracle.fit_term_model(events, **options)
    assert compute_error(solve_events(events, **options), expected) < 1e-5


@pytest.mark.parametrize("no_choice", [False, True])
def test_smoothed_slots_and_the_automatic_prior_equal_those_of_the_sweeps(no_choice):
    """A feature that is always 0 selects the Newton solver and leaves the model unchanged."""
    events = [e for e in simulate_events(3, 900, 40, max_sides=8) if "winner" in e]
    if no_choice:
        events[::2] = [event | {"winner": None} for event in events[::2]]
    options = {"position_bias": True, "prior": "auto", "no_choice": no_choice}
    expected = solve_events(events, 1e-9, **options)
    events = [event | {"features": {"x": [0] * len(event["items"])}} for event in events]
    actual = solve_events(events, features=["x"], **options)
    assert compute_error(actual, get_parameters(expected) | {("feature", "x"): 0}) < 1e-5
    assert actual.prior == pytest.approx(expected.prior, rel=1e-5)


def test_the_automatic_prior_is_the_prior_of_the_fit():
    events = simulate_all_terms(4)
    snapshot = solve_events(events, prior="auto", **ALL_TERMS)
    assert 2 < snapshot.prior < 30  # scores with a deviation of 0.5 correspond to about 8
    assert (
        compute_error(snapshot, oracle.fit_term_model(events, snapshot.prior, **ALL_TERMS)) < 1e-5
    )


def test_decay_equals_weighting_by_age():
    events = [event | {"ts": 1e9 + 10 * i} for i, event in enumerate(simulate_all_terms(5))]
    newest = events[-1]["ts"]
    weighted = [e | {"weight": e["weight"] * 2 ** ((e["ts"] - newest) / 700)} for e in events]
    snapshot = solve_events(events, half_life=700, **ALL_TERMS)
    assert compute_error(snapshot, oracle.fit_term_model(weighted, **ALL_TERMS)) < 1e-5


def test_a_warm_start_after_retractions_reaches_the_fit_of_the_remaining_events():
    events, ranker = simulate_all_terms(6), Ranker(**ALL_TERMS)
    outliers = [
        {"items": ["p0", "new"], "ranks": [1, 2], "weight": 1e6, "features": {"x": x, "y": [0, 0]}}
        for x in ([1e-3, 0], [0, -1e5])
    ]
    for batch in (outliers[:1], outliers[1:], events, [e | {"retract": True} for e in outliers]):
        ranker.update(batch)
        snapshot = ranker.solve()
        assert snapshot.convergence.converged
    assert compute_error(snapshot, oracle.fit_term_model(events, **ALL_TERMS)) < 1e-5
    ranker.update([event | {"retract": True} for event in events])
    assert get_parameters(ranker.solve()) == dict.fromkeys(
        [("feature", "x"), ("feature", "y"), ("intercept", "tie")], 0.0
    )


def test_a_solve_resumes_one_iteration_at_a_time():
    events, ranker = simulate_all_terms(7), Ranker(**ALL_TERMS)
    ranker.update(events)
    snapshots = [ranker.solve(max_iterations=1) for _ in range(15)]
    assert not snapshots[0].convergence.converged
    expected = oracle.fit_term_model(events, **ALL_TERMS)
    first_converged = next(s for s in snapshots if s.convergence.converged)
    assert compute_error(first_converged, expected) < 1e-5


def test_boards_with_different_terms_are_independent():
    options = {"plain": {}, "teams": {}, "draws": {"tie_model": "davidson"}, "all": ALL_TERMS}
    events = {name: simulate_all_terms(seed, 100) for seed, name in enumerate(options)}
    events["plain"] = simulate_events(9, 100)
    overrides = {name: ModelOptions.from_values(**values) for name, values in options.items()}
    boards = LocalBoardSet(overrides["plain"], overrides)
    mixed = [events[name][i] | {"board": name} for i in range(100) for name in options]
    boards.apply_events(decode_events(mixed, 0.0), strict=True)
    boards.solve_boards(boards.names)
    for name, values in options.items():
        expected = oracle.fit_term_model(events[name], **values)
        assert compute_error(boards.build_snapshot(name), expected) < 1e-5
