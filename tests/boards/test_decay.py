import pickle
import time

import numpy as np
import pytest

import streamrank
from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_columns, decode_events
from streamrank.state import State
from tests import graphs, oracle
from tests.support import apply_events, make_wins, restore_boards, solve_board, solve_events


def make_mark(item, hidden, **fields):
    return [{"item": item, "hidden": hidden, **fields}]


@pytest.mark.parametrize("estimator", ["asr", "asr-mle"])
def test_decay_equals_weighting_by_age_in_any_arrival_order(estimator):
    rng = np.random.default_rng(0)
    events = [
        {**e, "ts": int(rng.integers(-3000, 0))} for e in graphs.generate_mixed_events(rng, 1000)
    ]
    newest = max(event["ts"] for event in events)
    decayed = [
        {**e, "weight": e.get("weight", 1) * 2 ** ((e["ts"] - newest) / 100)} for e in events
    ]
    expected = oracle.fit_scores(decayed, estimator)
    for direction in (1, -1):
        ranker = streamrank.Ranker(estimator=estimator, half_life=100)
        for event in sorted(events, key=lambda event: direction * event["ts"]):
            ranker.update([event])
        assert oracle.compute_max_error(ranker.solve(), expected) < 1e-5


def test_only_events_after_a_gap_of_a_million_half_lives_count():
    old, new = make_wins("a", "b", 9, ts="1900-01-01"), make_wins("b", "c", ts="2020-01-01")
    for first, second in ((old, new), (new, old)):
        ranker = streamrank.Ranker(half_life="1h")
        ranker.update(first)
        ranker.solve()
        ranker.update(second)
        assert oracle.compute_max_error(ranker.solve(), oracle.fit_scores(new)) < 1e-5


def test_half_life_requires_event_times():
    with pytest.raises(streamrank.EventError, match='needs a "ts"'):
        solve_events(make_wins("a", "b"), half_life="1d")
    boards = LocalBoardSet(ModelOptions(half_life="1d"))
    events = make_wins("a", "b") + make_wins("a", "b", retract=True)
    applied = boards.apply_events(decode_events(events, 1e9, has_record_times=True))
    assert applied.event_count == 1
    assert 'must repeat the event\'s "ts"' in applied.rejections[0].message


def test_item_churn_keeps_memory_bounded_and_scores_correct():
    rng, boards = np.random.default_rng(0), LocalBoardSet(ModelOptions(half_life=1))
    sizes, recent = [], []
    for second in range(1000):
        winners = 5 * second + rng.integers(0, 10, 200)
        losers = winners + rng.integers(1, 10, 200)
        slate = [{"items": [5 * second + i for i in (0, 3, 7)], "winner": 5 * second, "ts": second}]
        columns = {"winner": winners, "loser": losers, "ts": np.full(200, second)}
        boards.apply_events(decode_columns(columns, 1e9), strict=True)
        boards.apply_events(decode_events(slate, 1e9), strict=True)
        sizes.append(boards.get_sizes())
        if second > 965:
            weight = {"weight": 2.0 ** (second - 999)}
            recent += [
                make_wins(str(w), str(x), **weight)[0] for w, x in zip(winners, losers, strict=True)
            ]
            recent.append(
                {**weight, "items": list(map(str, slate[0]["items"])), "winner": str(5 * second)}
            )
    for field in ("bytes", "items", "sets", "edges"):
        series = [getattr(size, field) for size in sizes]
        assert max(series[500:]) <= 1.1 * max(series[:500])
    boards.solve_boards(["default"], tol=1e-8)
    actual = oracle.get_scores_by_item(boards.build_snapshot("default"))
    assert len(actual) < 250
    for item, score in oracle.fit_scores(recent).items():
        assert abs(actual[item] - score) < 1e-6


def test_a_hidden_item_is_omitted_but_affects_the_scores():
    events = make_wins("a", "b", 2) + make_wins("b", "c")
    all_items, visible = solve_events(events), solve_events(make_mark("b", True) + events)
    assert visible.items == ["a", "c"]
    assert visible.scores == pytest.approx(all_items.scores[[0, 2]])
    assert visible.weights.sum() == pytest.approx(1)
    assert "b" in solve_events(events + make_mark("b", True) + make_mark("b", False))


def test_an_item_stays_hidden_after_full_decay_and_a_restore():
    ranker = streamrank.Ranker(half_life=1)
    ranker.update(make_wins("a", "b", ts=0) + make_mark("a", True, ts=0))
    ranker.update(make_wins("b", "c", ts=1000))
    ranker = pickle.loads(pickle.dumps(ranker))
    ranker.update(make_wins("a", "b", ts=1001))
    assert sorted(ranker.solve().items) == ["b", "c"]


@pytest.mark.parametrize("half_lives", [(70, 30, 110), (None, 30, None), (70, None, 30)], ids=str)
def test_a_changed_half_life_keeps_the_counts_and_applies_from_then_on(half_lives):
    rng, boards, counted = np.random.default_rng(0), None, []

    def compute_weight(event):
        elapsed = [np.clip(100 * (n + 1) - event["ts"], 0, 100) for n in range(3)]
        age = sum(t / (rate or np.inf) for t, rate in zip(elapsed, half_lives, strict=True))
        return event.get("weight", 1) * 2**-age

    for period, half_life in enumerate(half_lives):
        options, end = ModelOptions(half_life=half_life), 100 * (period + 1)
        boards = restore_boards(boards, options) if boards else LocalBoardSet(options)
        # Some events, and all the retractions, predate the change.
        events = [{**e, "ts": rng.uniform(0, end)} for e in graphs.generate_mixed_events(rng, 60)]
        events += make_wins("x", "y", ts=end)
        retractions = [{**event, "retract": True} for event in counted[:20]]
        apply_events(boards, events + retractions)
        counted = counted[20:] + events
    expected = oracle.fit_scores([{**e, "weight": compute_weight(e)} for e in counted])
    assert oracle.compute_max_error(solve_board(boards), expected) < 1e-7


def test_counts_stored_without_a_clock_start_to_decay_when_they_are_restored():
    boards = LocalBoardSet(ModelOptions())
    apply_events(boards, make_wins("a", "b", 8))
    state = boards.export_state()
    state = State(state.meta, state.arrays | {"board_newest": np.array([-np.inf])})  # format 1
    boards = LocalBoardSet.from_state(state, ModelOptions(half_life=100), now=1e9)
    apply_events(boards, make_wins("b", "a", ts=1e9 + 200))
    expected = oracle.fit_scores(make_wins("a", "b", 2) + make_wins("b", "a"))
    assert oracle.compute_max_error(solve_board(boards), expected) < 1e-7


@pytest.mark.parametrize("future", [1.8e9 + 3000, 1.8e12], ids=["50 minutes", "microseconds"])
def test_a_stored_clock_in_the_future_is_reset_on_restore(future):
    options, now = ModelOptions(half_life=600), 1.8e9
    boards = LocalBoardSet(options)
    apply_events(boards, make_wins("b", "a", 2) + make_mark("a", True), cap=future)
    boards = restore_boards(boards, options, now=now)
    apply_events(boards, make_wins("a", "b", 30) + make_mark("a", False), cap=now + 600)
    expected = oracle.fit_scores(make_wins("b", "a") + make_wins("a", "b", 30))
    assert oracle.compute_max_error(solve_board(boards), expected) < 1e-7


def test_a_ranker_pickled_under_a_clock_in_the_future_recovers(monkeypatch):
    ranker, now = streamrank.Ranker(half_life="1d"), time.time()
    with monkeypatch.context() as patch:
        patch.setattr("streamrank.ranker.time.time", lambda: now + 1e9)
        ranker.update(make_wins("b", "a", ts=now + 1e9))
    ranker = pickle.loads(pickle.dumps(ranker))
    ranker.update(make_wins("a", "b", 30, ts=now))
    expected = oracle.fit_scores(make_wins("b", "a") + make_wins("a", "b", 30))
    assert oracle.compute_max_error(ranker.solve(), expected) < 1e-2


def test_the_library_caps_or_rejects_a_future_ts():
    ranker, now = streamrank.Ranker(half_life="10m"), time.time()
    ranker.update(make_wins("a", "b", 30, ts=now))
    for ts in (now * 10, now * 1e9, now + 2 * 86400):
        with pytest.raises(streamrank.EventError, match="in the future"):
            ranker.update_pairs(["b"], ["a"], ts=np.array([ts]))
    ranker.update(make_wins("b", "a", ts=now + 3000))
    assert ranker.solve().top(1)[0].item == "a"
