"""The meaning of `converged`, and the naming of what is unidentified, on ill-conditioned terms."""

import numpy as np
import pytest

from streamrank import DisconnectedError, Ranker, fit
from streamrank.boards import solving
from streamrank.common.errors import OptionError
from streamrank.config.model_options import ModelOptions
from tests import oracle
from tests.model.term_support import compute_error, get_parameters, simulate_events, solve_events
from tests.pipeline.driver import TaskDriver

pytestmark = pytest.mark.usefixtures("linear_solver")


def get_sides(event):
    return event.get("teams") or [[item] for item in event["items"]]


def add_feature(events, name, compute_values):
    return [e | {"features": e["features"] | {name: list(compute_values(e))}} for e in events]


def compute_prices(event):
    return [sum(int(item[1:]) ** 2 / 70 for item in side) for side in get_sides(event)]


def create_game(winners, losers, weight=1):
    return {"teams": [list(winners), list(losers)], "ranks": [1, 2], "weight": weight}


def get_unidentified_names(snapshot):
    return [name for name, value in snapshot.coefficients.items() if not value.identified]


@pytest.mark.parametrize("tol", [1e-2, 1e-4, 1e-6])
def test_teammates_who_always_play_together_converge_from_unequal_scores(tol):
    teams = [[f"{team}{member}" for member in "abc"[: 2 + team % 2]] for team in range(30)]
    events = [create_game(teams[i], teams[i + 1], 3e5) for i in range(29)]
    events += [create_game(teams[i + 1], teams[i], 2e5) for i in range(29)]
    singles, ranker = [create_game(team[:1], team[1:2], 50) for team in teams], Ranker()
    ranker.update(events + singles)
    ranker.solve()
    ranker.update([event | {"retract": True} for event in singles])
    assert compute_error(ranker.solve(tol), oracle.fit_term_model(events)) < 10 * tol


@pytest.mark.parametrize("tol", [1e-2, 1e-6])
@pytest.mark.parametrize("source", ["feature", "items", "slots"])
def test_a_nearly_dependent_feature_converges(source, tol):
    rng, events = np.random.default_rng(0), simulate_events(0, features=["x"], team_size=2)
    get_values = {
        "feature": lambda event: event["features"]["x"],
        "items": compute_prices,
        "slots": lambda event: [1.0, 0.0],
    }[source]
    events = add_feature(events, "y", lambda e: get_values(e) + rng.normal(0, 3e-3, 2))
    events = [event | {"weight": 1000} for event in events]
    options = {"features": ["x", "y"], "position_bias": source == "slots"}
    snapshot = solve_events(events, tol, **options)
    assert compute_error(snapshot, oracle.fit_term_model(events, **options)) < 10 * tol
    assert get_unidentified_names(snapshot) == []


def test_the_scale_and_offset_of_a_feature_change_only_its_coefficient():
    events = simulate_events(1, features=["x", "y", "z"], max_sides=3)
    expected = oracle.fit_term_model(events, features=["x", "y", "z"])
    for name, scale, offset in [("x", 1e-6, 0), ("y", 1e6, 0), ("z", 1, 1e8)]:
        values = [np.array(event["features"][name]) * scale + offset for event in events]
        for event, row in zip(events, values, strict=True):
            event["features"][name] = row.tolist()
    snapshot = solve_events(events, features=["x", "y", "z"])
    actual = get_parameters(snapshot)
    actual["feature", "x"] *= 1e-6
    actual["feature", "y"] *= 1e6
    assert snapshot.convergence.converged
    assert actual == pytest.approx(expected, abs=1e-6)


def test_a_separating_feature_converges_and_is_named():
    events = [e for e in simulate_events(2, features=["x"]) if "winner" in e]
    events = add_feature(events, "leak", lambda e: [float(i == e["winner"]) for i in e["items"]])
    events += add_feature(simulate_events(3, features=["x"]), "leak", lambda event: [0, 0])
    with pytest.warns(RuntimeWarning, match="'leak' predicts outcomes perfectly"):
        snapshot = fit(events, features=["x", "leak"], with_se=False)
    assert get_unidentified_names(snapshot) == ["leak"]
    # Its prior's precision is 4e-6 times its mean square, which is near the oracle's 1e-6.
    expected = oracle.fit_term_model(events, features=["x", "leak"])
    actual = get_parameters(snapshot)
    assert actual.pop(("feature", "leak")) == pytest.approx(
        expected.pop(("feature", "leak")), abs=1
    )
    assert snapshot.convergence.converged
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("compute_values", "options", "names", "cause"),
    [
        (lambda e: [e["weight"]] * 2, {}, ["bad"], "the same value"),
        (lambda e: np.array(e["features"]["y"]) * 0.3 + 5, {}, ["y", "bad"], "linear combination"),
        (lambda e: [1, 0], {"position_bias": True}, ["bad"], "display slots"),
        (compute_prices, {"prior": 0}, ["bad"], "by the items"),
    ],
)
def test_a_redundant_feature_is_named_and_changes_no_score(compute_values, options, names, cause):
    events = add_feature(simulate_events(4, features=["x", "y"]), "bad", compute_values)
    with pytest.raises(OptionError, match=f"feature 'bad' [^;]*{cause}"):
        fit(events, features=["x", "y", "bad"], **options)
    snapshot = solve_events(events, features=["x", "y", "bad"], **options)
    assert get_unidentified_names(snapshot) == names
    expected = get_parameters(solve_events(events, features=["x", "y"], **options))
    assert compute_error(snapshot, expected | {("feature", "bad"): 0}) < 1e-5


def test_a_feature_that_only_the_prior_separates_from_the_items_is_fitted_and_named():
    events = add_feature(simulate_events(5, features=["x"]), "price", compute_prices)
    with pytest.warns(RuntimeWarning, match="'price' is determined by the items"):
        snapshot = fit(events, features=["x", "price"], with_se=False)
    assert get_unidentified_names(snapshot) == ["price"]
    assert compute_error(snapshot, oracle.fit_term_model(events, features=["x", "price"])) < 1e-5


def test_the_service_flags_an_unidentified_feature_and_logs_it_once(caplog):
    events = add_feature(simulate_events(6, features=["x"]), "bad", lambda event: [1, 1])
    driver = TaskDriver(model=ModelOptions.from_values(features=["x", "bad"]))
    for batch in (events[:200], events[200:]):
        driver.ingest_values(batch)
        driver.run_until_idle()
    assert get_unidentified_names(driver.read_weights()) == ["bad"]
    (message,) = caplog.messages
    assert "feature 'bad' has the same value" in message


def test_a_feature_becomes_identified_when_it_varies():
    events, ranker = simulate_events(6, features=["x"]), Ranker(features=["x"])
    ranker.update(add_feature(events, "x", lambda event: [1, 1]))
    assert get_unidentified_names(ranker.solve()) == ["x"]
    ranker.update(events)
    assert get_unidentified_names(ranker.solve()) == []


@pytest.mark.parametrize(
    ("games", "message"),
    [
        ([("xy", "ab"), ("ab", "xy")], "not unique.*[xy].*[xy]"),
        ([("xa", "bc")], "not finite.* and .x.\\."),
        ([("x", "y"), ("y", "x"), ("x", "a")], "not finite.* and .x., .y.\\."),
    ],
)
def test_undetermined_scores_without_a_prior_are_an_error_on_every_solve(games, message):
    base = [(a, b) for a in "abcd" for b in "abcd" if a != b] + [("ab", "cd")]
    ranker = Ranker(prior=0)
    ranker.update([create_game(*game) for game in base])
    assert ranker.solve().convergence.converged
    ranker.update([create_game(*game) for game in games])
    for _ in range(2):
        with pytest.raises(DisconnectedError, match=message):
            ranker.solve()


def test_an_extreme_but_finite_gap_without_a_prior_is_no_error():
    games = [create_game("a", "b", 1e11), create_game("b", "a")]
    snapshot = solve_events(
        [
            *games,
            create_game("ab", "c"),
            create_game("c", "ab", 2),
            create_game("c", "a"),
            create_game("a", "c"),
        ],
        prior=0,
    )
    scores = oracle.get_scores_by_item(snapshot)
    assert snapshot.convergence.converged
    assert scores["a"] - scores["b"] == pytest.approx(np.log(1e11), abs=1e-5)


def test_a_team_event_stops_the_incremental_solver(monkeypatch):
    monkeypatch.setattr(solving, "MIN_INCREMENTAL_ENTRIES", 100)
    events, ranker = simulate_events(7, 3000, 40), Ranker()
    ranker.update(events[:-3])
    for event in [*events[-3:], game := create_game(["p0", "p1"], ["p2", "p3"], 100)]:
        ranker.solve(1e-3)
        ranker.update([event])
    assert compute_error(ranker.solve(1e-3), oracle.fit_term_model([*events, game])) < 1e-2
    ranker.update([game | {"retract": True}])
    assert compute_error(ranker.solve(1e-3), oracle.fit_term_model(events)) < 1e-2
