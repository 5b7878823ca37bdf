"""Combinations of the click model, the pairwise likelihood, long rankings and retraction."""

import pickle
import random

import pytest

import streamrank


def get_scores(snapshot):
    return dict(zip(snapshot.items, snapshot.scores, strict=True))


@pytest.mark.parametrize("options", [{}, {"estimator": "asr"}, {"max_set_members": 0}])
def test_retracting_every_slate_resets_the_no_choice_score(options):
    slates = [{"items": ["a"], "winner": "a"}, {"items": ["a"], "winner": None, "weight": 19}]
    ranker = streamrank.Ranker(no_choice=True, **options)
    ranker.update([*slates, {"winner": "b", "loser": "c"}])
    assert ranker.solve().no_choice_score > 0.5
    ranker.update([slate | {"retract": True} for slate in slates])
    assert ranker.solve().no_choice_score == 0


def test_pairwise_clicks_equal_slates_of_one_item_in_the_same_slots():
    rng, slates, single_item_slates = random.Random(0), [], []
    for _ in range(300):
        items, slots = rng.sample("abcdefgh", 3), rng.sample([1, 2, 4, 7, 9], 3)
        winner = rng.choice([None, items[0], items[slots.index(min(slots))]])
        slates.append({"items": items, "slots": slots, "winner": winner})
        single_item_slates += [
            {"items": [item], "slots": [slot], "winner": winner}
            for item, slot in zip(items, slots, strict=True)
            if winner in (None, item)
        ]
    options = {"no_choice": True, "position_bias": True, "tol": 1e-8}
    actual = streamrank.fit(slates, max_set_members=100, **options)
    expected = streamrank.fit(single_item_slates, **options)
    assert (actual.likelihood, expected.likelihood) == ("pairwise", "full")
    assert get_scores(actual) == pytest.approx(get_scores(expected), abs=1e-6)
    assert actual.positions == pytest.approx(expected.positions, abs=1e-6)


def test_decayed_long_rankings_are_retracted_after_conversion_and_pickling():
    rng = random.Random(0)
    events = [{"ranking": rng.sample(range(40), 30), "ts": 1.7e9 + 100 * i} for i in range(20)]
    ranker = streamrank.Ranker(half_life=200, max_set_members=400)
    ranker.update(events[:10])
    assert ranker.solve().likelihood == "full"
    ranker.update(events[10:])
    ranker = pickle.loads(pickle.dumps(ranker))
    ranker.update([event | {"retract": True} for event in events[::2]])
    expected = streamrank.fit(events[1::2], half_life=200, max_set_members=0, tol=1e-8)
    assert get_scores(ranker.solve(tol=1e-8)) == pytest.approx(get_scores(expected), abs=1e-6)
