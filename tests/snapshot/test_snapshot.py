import pickle

import numpy as np
import pytest

import streamrank
from tests import graphs
from tests.published import make_snapshot
from tests.support import make_wins, solve_events


def test_a_snapshot_is_immutable():
    ranker = streamrank.Ranker()
    ranker.update(make_wins("a", "b", 3))
    snapshot = ranker.solve()
    scores = snapshot.scores.tolist()
    ranker.update(make_wins("b", "a", 9) + make_wins("c", "a"))
    ranker.solve()
    assert (snapshot.items, snapshot.scores.tolist()) == (["a", "b"], scores)
    assert "c" not in snapshot
    with pytest.raises(ValueError, match="read-only"):
        snapshot.scores[0] = 0


def test_rows_agree_with_the_arrays():
    snapshot = solve_events(graphs.generate_mixed_events(np.random.default_rng(0)))
    rows = snapshot.top(None)
    assert [row.score for row in rows] == sorted(snapshot.scores, reverse=True)
    assert [row.rank for row in rows] == list(range(1, 26))
    assert sum(row.weight for row in rows) == pytest.approx(1)
    assert snapshot.top(3) == rows[:3] == [snapshot[row.item] for row in rows[:3]]
    assert pickle.loads(pickle.dumps(snapshot)).top(None) == rows


def test_probabilities_follow_the_win_ratio_and_an_unseen_item_is_average():
    snapshot = solve_events(make_wins("a", "b", 3) + make_wins("b", "a"), prior=0)
    assert snapshot.probabilities(["b", "a"]) == pytest.approx([0.25, 0.75])
    assert snapshot.probabilities(["a", "new"])[0] == pytest.approx(3**0.5 / (3**0.5 + 1))
    with pytest.raises(ValueError, match="different items"):
        snapshot.probabilities(["a", "a"])


def test_displayed_probabilities_apply_the_slot_multipliers():
    scores = {"a": np.log(2), "b": 0}
    snapshot = make_snapshot(scores, positions=(1, 0.5), no_choice_score=np.log(7))
    items = ["a", "b", "unseen"]  # the last multiplier also applies to later slots
    assert snapshot.probabilities(items, displayed=True) == pytest.approx([4 / 6, 1 / 6, 1 / 6])
    assert snapshot.compute_no_choice_probability(items, displayed=True) == pytest.approx(0.7)
    with pytest.raises(ValueError, match="needs position_bias"):
        make_snapshot(scores).probabilities(items, displayed=True)


def test_components_merge_on_a_comparison_and_split_on_its_retraction():
    bridge = make_wins("b", "c")
    events = make_wins("a", "b") + make_wins("c", "d")
    assert solve_events(events).component.tolist() == [0, 0, 1, 1]
    assert solve_events(events + bridge).components == 1
    assert solve_events(events + bridge + make_wins("b", "c", retract=True)).components == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prioor": 1}, "did you mean 'prior'"),
        ({"prior": -1}, "prior"),
        ({"estimator": "elo"}, "asr-mle"),
        ({"half_life": "soon"}, "not a duration"),
        ({"half_life": "1d", "set_prior": 1}, "set_prior cannot be used with half_life"),
        ({"position_bias": True, "estimator": "asr"}, "asr-mle"),
    ],
)
def test_an_invalid_option_is_named_in_the_error(options, message):
    with pytest.raises(ValueError, match=message):
        streamrank.Ranker(**options)
