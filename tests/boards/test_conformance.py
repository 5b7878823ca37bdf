"""The behaviour that every `BoardSet` implementation must have."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from streamrank.boards import BoardSet, LocalBoardSet
from streamrank.boards.hidden_marks import read_marks
from streamrank.common.errors import OptionError
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_events
from tests import graphs, oracle
from tests.cluster.shards import NOW, InProcessShardGroup
from tests.model.term_support import compute_error, simulate_events
from tests.support import make_wins


class BoardSetHarness(NamedTuple):
    boards: BoardSet
    send_events: Callable


@pytest.fixture
def options():
    return {}


@pytest.fixture(params=["local", "sharded"])
def harness(request, options):
    """An empty board set. The sharded one applies consecutive batches on different shards."""
    if request.param == "local":
        boards = LocalBoardSet(ModelOptions.from_values(**options))
        return BoardSetHarness(
            boards, lambda events: boards.apply_events(decode_events(events, NOW))
        )
    shards, indices = InProcessShardGroup(3, **options), iter([0, 1, 2] * 10)
    return BoardSetHarness(shards.boards, lambda events: shards.send_events(next(indices), events))


def test_a_paused_solve_includes_later_events_and_converges_to_the_estimate(harness):
    boards, send_events = harness
    events = graphs.generate_mixed_events(np.random.default_rng(0))
    later = make_wins("new", "i1", 5)
    send_events(events + make_wins(1, 2, board="other"))
    boards.solve_boards(boards.names, max_iterations=1)
    assert boards["default"].needs_solving and not boards["default"].is_exact
    send_events(later)
    boards.solve_boards(["other"])
    boards.solve_boards(["default"])
    expected = oracle.fit_scores(events + later)
    assert boards["default"].is_exact and not boards["default"].needs_solving
    assert oracle.compute_max_error(boards.build_snapshot("default"), expected) < 1e-5
    assert len(boards["default"]) == boards.get_sizes().items - 2 == len(expected)


def test_changed_boards_are_listed_in_order_of_first_change_until_solved(harness):
    boards, send_events = harness
    for name in "abc":
        send_events(make_wins(1, 2, board=name))
    boards.solve_boards(["a", "b"])
    for name in "bcb":
        send_events(make_wins(1, 2, board=name))
    assert boards.build_snapshot("a").convergence.converged
    assert not boards.build_snapshot("b").convergence.converged
    assert boards.get_changed_names() == ["c", "b"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("hide_ts", "is_hidden"), [(10, False), (20, True), (30, True)])
def test_the_latest_mark_wins_and_hidden_wins_a_tie(harness, hide_ts, is_hidden, order):
    boards, send_events = harness
    send_events(make_wins("a", "b") + make_wins("c", "d"))
    for hidden, ts in [(True, hide_ts), (False, 20)][::order]:
        send_events([{"item": "a", "hidden": hidden, "ts": ts}])
    snapshot = boards.build_snapshot("default")
    assert snapshot.items == ["a", "b", "c", "d"][is_hidden:]
    assert snapshot.component.tolist() == [0, 0, 1, 1][is_hidden:]
    assert read_marks(boards.export_state()) == {("default", "a"): (max(hide_ts, 20), is_hidden)}


def test_a_duplicate_is_ignored_and_a_retraction_cancels_its_event(harness):
    boards, send_events = harness
    send_events(make_wins("a", "b", id=1) + make_wins("c", "d"))
    assert send_events(make_wins("a", "b", id=1)).duplicate_count == 1
    send_events(make_wins("a", "b", id=1, retract=True))
    snapshot = boards.build_snapshot("default")
    assert (snapshot.items, snapshot.events) == (["c", "d"], 3)


def test_standard_errors_are_nan_until_computed(harness):
    boards, send_events = harness
    send_events(make_wins("a", "b", 5000))
    send_events(make_wins("b", "a", 5000))
    boards.solve_boards(["default"])
    assert np.isnan(boards.build_snapshot("default").se).all()
    boards["default"].compute_standard_errors()
    # The score difference has variance 4 / n, and a centred score is half of that difference.
    assert boards.build_snapshot("default").se == pytest.approx([0.01, 0.01], rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"features": ["x", "y"]},
        {"tie_model": "davidson", "no_choice": True},
        {"features": ["x", "y"], "tie_model": "davidson", "position_bias": True},
    ],
    ids=str,
)
def test_teams_features_and_draws_converge_to_the_estimate_after_a_retraction(harness, options):
    boards, send_events = harness
    events = simulate_events(0, 300, 12, ["x", "y"], team_size=3, max_sides=3)
    events = [event | {"weight": 20} for event in events]  # enough for unsmoothed multipliers
    send_events(events[:200])
    boards.solve_boards(["default"], max_iterations=1)
    assert boards["default"].needs_solving and not boards["default"].is_exact
    send_events(events[200:])
    send_events([event | {"retract": True} for event in events[150:250]])
    boards.solve_boards(["default"])
    expected = oracle.fit_term_model(events[:150] + events[250:], **options)
    assert compute_error(boards.build_snapshot("default"), expected) < 1e-5


@pytest.mark.parametrize("options", [{"prior": "auto", "tie_model": "davidson"}], ids=str)
def test_the_automatic_prior_is_the_prior_of_the_published_scores(harness):
    boards, send_events = harness
    events = simulate_events(1, team_size=2)
    send_events(events[:200])
    send_events(events[200:])
    boards.solve_boards(["default"])
    snapshot = boards.build_snapshot("default")
    assert 2 < snapshot.prior < 30  # scores with a deviation of 0.5 correspond to about 8
    expected = oracle.fit_term_model(events, snapshot.prior, tie_model="davidson")
    assert compute_error(snapshot, expected) < 1e-5


@pytest.mark.parametrize("options", [{"features": ["home"]}], ids=str)
def test_a_coefficient_has_a_standard_error_once_computed(harness):
    boards, send_events = harness
    for home, away in ("ab", "ba"):
        send_events(make_wins(home, away, 3000, features={"home": [1, 0]}))
        send_events(make_wins(away, home, 1000, features={"home": [0, 1]}))
    boards.solve_boards(["default"])
    assert boards.build_snapshot("default").coefficients["home"].se is None
    boards["default"].compute_standard_errors()
    coefficient = boards.build_snapshot("default").coefficients["home"]
    # The log odds of p = 3/4 in n = 8000 games, whose variance is 1 / (n · p · (1 − p)).
    assert (coefficient.value, coefficient.se) == pytest.approx((np.log(3), 1500**-0.5), rel=1e-4)


def test_an_event_counts_once_on_each_listed_board(harness):
    boards, send_events = harness
    send_events(make_wins("a", "b", id=1, board=["all", "code"]))
    assert send_events(make_wins("a", "b", id=1, board=["code", "all"])).duplicate_count == 1
    assert send_events(make_wins("b", "a", id=1, board=["math", "all"])).rejections
    send_events(make_wins("c", "d", board="all"))
    assert {name: boards.build_snapshot(name).events for name in boards.names} == {
        "all": 2,
        "code": 1,
    }


@pytest.mark.parametrize("limits", [{"tol": 0}, {"max_iterations": 0}], ids=str)
def test_invalid_solve_limits_are_rejected(harness, limits):
    with pytest.raises(OptionError, match=next(iter(limits))):
        harness.boards.solve_boards([], **limits)
