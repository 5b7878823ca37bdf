"""The fields `teams`, `ranks`, `scores` and `features`."""

import numpy as np
import pytest

import streamrank
from streamrank.events import decode_events

PAIR = {"winner": "a", "loser": "b"}
DRAW = {"teams": [["a", "b"], ["c", "d"]], "ranks": [1, 1], "features": {"size": [1, 1]}, "id": 1}


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ({"winner": "a", "loser": ["b", "c"]}, 'use "teams"'),
        ({"teams": [["a", "b"], ["b"]], "ranks": [1, 2]}, "'b' is on two sides"),
        ({"teams": [["a"], []], "ranks": [1, 2]}, "non-empty lists"),
        ({"items": ["a", "b"], "scores": [1]}, '"scores" must be a list of one finite number'),
        (PAIR, 'names "size", but the event lacks it'),
        (PAIR | {"features": {"size": [1, np.nan]}}, 'feature "size" must be'),
    ],
)
def test_an_invalid_event_names_its_cause(event, message):
    with pytest.raises(streamrank.EventError, match=message):
        streamrank.Ranker(features="size").update([event])


def test_sides_are_sorted_by_score():
    scores = np.random.default_rng(0).integers(0, 20, 100)
    events = decode_events([{"items": list(range(100)), "scores": scores.tolist()}], 0.0)
    assert events.participants["side"].tolist() == np.argsort(-scores, kind="stable").tolist()
    ranks = np.unique(-scores, return_inverse=True)[1]
    assert events.participants["rank"].tolist() == sorted(ranks)


def test_new_fields_do_not_change_another_shape():
    event = PAIR | {"teams": [["c"], ["d"]], "ranks": [2, 1], "scores": [1, 4], "features": 7}
    assert list(streamrank.fit([event]).items) == ["a", "b"]
    assert decode_events([event], 0.0).margins.tolist() == [3]


@pytest.mark.parametrize(
    "change", [{"teams": [["a", "c"], ["b", "d"]]}, {"features": {"size": [1, 2]}}]
)
def test_a_payload_covers_teams_and_the_features_that_are_read(change):
    ranker = streamrank.Ranker(features="size")
    unread = {"size": [1, 1], "bold": [0, 1]}
    ranker.update([DRAW, DRAW | {"teams": [["d", "c"], ["a", "b"]], "features": unread}])
    with pytest.raises(streamrank.EventError, match="different content"):
        ranker.update([DRAW | change])
