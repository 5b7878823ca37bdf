"""Fits of real data with terms, against published figures and the reference model."""

import csv
import importlib.util

import pytest

from tests import oracle
from tests.model.term_support import get_parameters, simulate_events, solve_events


@pytest.fixture(scope="module")
def reference_model(data):
    spec = importlib.util.spec_from_file_location("model", data.parent / "reference_model.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_equals_reference(reference_model, events, **options):
    expected, snapshot = (
        reference_model.fit_model(events, **options),
        solve_events(events, **options),
    )
    coefficients = {
        name: v for (kind, name), v in get_parameters(snapshot).items() if kind != "item"
    }
    if oracle.NO_CHOICE in coefficients:
        coefficients["no_choice"] = coefficients.pop(oracle.NO_CHOICE)
    assert snapshot.convergence.converged
    assert oracle.compute_max_error(snapshot, expected.scores) < 1e-5
    assert coefficients == pytest.approx(expected.coefficients, abs=1e-5)


def test_atp_doubles_matches_the_reference_model(data, reference_model):
    with open(data / "atp_doubles.csv", newline="") as file:
        events = [
            {"teams": [[row[f"{side}{i}"] for i in "12"] for side in ("winner", "loser")]}
            | {"ranks": [1, 2]}
            for row in csv.DictReader(file)
        ]
    assert_equals_reference(reference_model, events)


@pytest.mark.parametrize("seed", range(4))
def test_mixtures_of_all_terms_match_the_reference_model(reference_model, seed):
    events = simulate_events(seed, 200, 16, ["x", "y"], team_size=3, max_sides=4)
    options = {"tie_model": ["half", "davidson"][seed % 2], "no_choice": seed > 1}
    assert_equals_reference(reference_model, events, features=["x", "y"], **options)


@pytest.mark.parametrize("no_choice", [False, True])
def test_unequal_teams_with_no_prior_match_the_reference_model_but_keep_their_level(
    reference_model, no_choice
):
    events = simulate_events(5, 400, 10, ["x"], team_size=3, max_sides=3)
    if no_choice:
        events[::2] = [e | {"winner": None} if "winner" in e else e for e in events[::2]]
    options = {"prior": 0, "features": ["x"], "tie_model": "davidson", "no_choice": no_choice}
    expected, snapshot = (
        reference_model.fit_model(events, **options),
        solve_events(events, **options),
    )
    level = snapshot.scores.mean()  # the reference subtracts it, which changes its predictions
    scores = {item: score + level for item, score in expected.scores.items()}
    assert abs(level) > 1e-4 and oracle.compute_max_error(snapshot, scores) < 1e-5
    actual = {"x": snapshot.coefficients["x"].value, "tie": snapshot.tie_score}
    actual |= {"no_choice": snapshot.no_choice_score} if no_choice else {}
    assert actual == pytest.approx(expected.coefficients, abs=1e-5)


def test_pudding_matches_the_published_davidson_fit(reference_model):
    snapshot = solve_events(reference_model.read_pudding(), prior=0, tie_model="davidson")
    scores = oracle.get_scores_by_item(snapshot)
    actual = [scores[f"p{i}"] - scores["p1"] for i in range(2, 7)] + [snapshot.tie_score]
    assert actual == pytest.approx([0.2202, 0.1530, 0.1753, 0.1339, 0.3771, -0.2919], abs=3e-4)


def test_swissmetro_matches_the_published_logit_fit(reference_model):
    snapshot = solve_events(reference_model.read_swissmetro(), prior=0, features=["time", "cost"])
    scores = oracle.get_scores_by_item(snapshot)
    actual = [scores[item] - scores["sm"] for item in ("car", "train")]
    actual += [snapshot.coefficients[name].value for name in ("time", "cost")]
    assert actual == pytest.approx([-0.1546, -0.7012, -1.2779, -1.0838], abs=1e-4)
