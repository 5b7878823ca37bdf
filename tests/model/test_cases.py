"""Bugs that users of other rating libraries have reported."""

import itertools
import pickle

import numpy as np
import pytest

import streamrank
from tests import oracle
from tests.support import make_wins, solve_events

pytestmark = pytest.mark.parametrize("estimator", ["asr-mle", "asr"])
TIE = {"items": ["a", "b"], "tie": True}
DAY = 86400


def compute_weight_ratio(snapshot, numerator, denominator):
    return snapshot[numerator].weight / snapshot[denominator].weight


def format_order(snapshot):
    return "".join(row.item for row in snapshot.top(None))


def test_an_item_without_wins_is_last_finite_and_has_the_largest_se(estimator):
    events = make_wins("a", "b", 6) + make_wins("b", "a", 4)
    events += make_wins("a", "z", 2) + make_wins("b", "z", 2)
    snapshot = solve_events(events, with_se=True, estimator=estimator)
    assert np.isfinite(snapshot.scores).all()
    assert format_order(snapshot) == "abz"
    assert snapshot["z"].se == snapshot.se.max()


def test_a_path_converges_to_its_full_range_or_reports_non_convergence(estimator):
    events = [e for i in range(39) for e in make_wins(i, i + 1, 3) + make_wins(i + 1, i)]
    snapshot = solve_events(events, estimator=estimator, prior=0)
    assert np.diff(snapshot.scores) == pytest.approx(-np.log(3))
    assert np.ptp(snapshot.scores) == pytest.approx(42.85, abs=0.005)

    ranker = streamrank.Ranker(estimator=estimator, prior=0)
    ranker.update(events)
    truncated = ranker.solve(max_iterations=2)
    assert np.ptp(truncated.scores) < 40
    assert (truncated.convergence.converged, truncated.convergence.iterations) == (False, 2)


def test_a_one_way_chain_is_finite_with_a_prior_and_an_error_without(estimator):
    events = [{"winner": a, "loser": b} for a, b in itertools.pairwise("abcdef")]
    snapshot = solve_events(events, estimator=estimator)
    assert format_order(snapshot) == "abcdef"
    if estimator == "asr-mle":  # the paper's estimate treats wins and losses differently
        assert snapshot.scores == pytest.approx(-snapshot.scores[::-1])
    with pytest.raises(streamrank.DisconnectedError, match=r"'[a-f]', '[a-f]'"):
        solve_events(events, estimator=estimator, prior=0)


def test_arrival_order_does_not_matter(estimator):
    for seed in range(5):
        ranker = streamrank.Ranker(estimator=estimator)
        for event in np.random.default_rng(seed).permutation(
            make_wins("a", "b", 5) + make_wins("b", "a", 5)
        ):
            ranker.update([event])
            snapshot = ranker.solve()
        assert snapshot.scores == pytest.approx([0, 0], abs=1e-6)


def test_disconnected_items_do_not_change_scores(estimator):
    events = make_wins("a", "b", 3) + make_wins("b", "a")
    others = [{"winner": i, "loser": (i * i + 1) % 500} for i in range(500)]
    isolated, combined = (solve_events(e, estimator=estimator) for e in (events, events + others))
    assert combined.scores[:2] == pytest.approx(isolated.scores, abs=1e-7)


def test_losers_of_a_slate_are_equal(estimator):
    scores = solve_events([{"items": list("abcd"), "winner": "a"}], estimator=estimator).scores
    assert scores[0] > scores[1]
    assert scores[1:] == pytest.approx(scores[1])


def test_a_draw_is_half_a_win_each(estimator):
    events = make_wins("a", "b", 3) + make_wins("b", "a") + [TIE] * 4
    snapshot = solve_events(events, estimator=estimator, prior=0)
    assert compute_weight_ratio(snapshot, "a", "b") == pytest.approx(5 / 3)


@pytest.mark.parametrize("prior", [0, 1])
def test_only_draws_give_equal_scores_and_positive_se(estimator, prior):
    snapshot = solve_events([TIE] * 4, with_se=True, estimator=estimator, prior=prior)
    assert snapshot.scores == pytest.approx([0, 0])
    assert (snapshot.se > 0.1).all()


def test_tied_winners_score_above_the_third_rank(estimator):
    scores = solve_events([{"ranking": [["a", "b"], *"cdef"]}], estimator=estimator).scores
    assert scores[0] == pytest.approx(scores[1])
    assert (np.diff(scores[1:]) < 0).all()


def test_rankings_are_successive_choices(estimator):
    events = [{"ranking": list(r)} for r in ["abcd"] * 3 + ["badc"] * 2 + ["dcba"]]
    snapshot = solve_events(events, with_se=True, estimator=estimator, prior=0)
    assert oracle.compute_max_error(snapshot, oracle.fit_scores(events, estimator, 0)) < 1e-7
    if estimator == "asr-mle":
        assert snapshot.scores == pytest.approx([0.927, 0.985, -0.822, -1.090], abs=5e-4)
        _, choices = oracle.count_choices(events, 0)
        _, information = oracle.compute_derivatives(choices, snapshot.scores)
        assert snapshot.se == pytest.approx(np.linalg.pinv(information, 1e-9).diagonal() ** 0.5)


def test_an_event_weight_multiplies_its_count(estimator):
    events = make_wins("a", "b", weight=3) + make_wins("b", "a")
    snapshot = solve_events(events, estimator=estimator, prior=0)
    assert compute_weight_ratio(snapshot, "a", "b") == pytest.approx(3)


def test_an_id_counts_once_across_a_restart(estimator):
    ranker = streamrank.Ranker(estimator=estimator)
    ranker.update(make_wins("a", "b", 3, id="vote"))
    ranker = pickle.loads(pickle.dumps(ranker))
    ranker.update(make_wins("a", "b", 2, id="vote"))
    snapshot = ranker.solve()
    assert (snapshot.events, snapshot["a"].comparisons) == (1, 1)
    expected = oracle.fit_scores(make_wins("a", "b"), estimator)
    assert oracle.compute_max_error(snapshot, expected) < 1e-5


def test_old_wins_decay_by_the_half_life(estimator):
    events = make_wins("a", "b", 20, ts=0) + make_wins("b", "a", 5, ts=0)
    events += make_wins("a", "b", ts=4 * DAY) + make_wins("b", "a", 4, ts=4 * DAY)
    snapshot = solve_events(events, estimator=estimator, prior=0, half_life="1d")
    assert compute_weight_ratio(snapshot, "b", "a") == pytest.approx(4.3125 / 2.25)


def test_slates_with_no_click_count(estimator):
    clicks = {"ab": ["a", "a", "b", *[None] * 8], "bc": ["b", "c", *[None] * 18]}
    events = [{"items": list(s), "winner": w} for s, winners in clicks.items() for w in winners]
    snapshot = solve_events(events, estimator=estimator, no_choice=True)
    assert format_order(snapshot) == "abc"
    assert snapshot.weights.sum() == pytest.approx(1)


def test_retractions_cancel_events_in_any_order(estimator):
    other_events = make_wins("b", "c")
    expected = solve_events(other_events, estimator=estimator)
    changes = [
        make_wins("a", "b", weight=w, retract=r)[0] for w in (0.3, 0.6) for r in (False, True)
    ]
    for events in itertools.permutations(changes):
        actual = solve_events([*events, *other_events], estimator=estimator)
        assert oracle.compute_max_error(actual, expected) < 1e-7


def test_an_unknown_winner_is_not_a_draw(estimator):
    with pytest.raises(streamrank.EventError, match=r"'model_c'.* not in \"items\""):
        solve_events([{"items": ["a", "b"], "winner": "model_c"}], estimator=estimator)
