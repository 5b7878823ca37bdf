import time
from datetime import UTC, date, datetime
from functools import partial

import numpy as np
import pandas as pd
import pytest

import streamrank
from streamrank.events import decode_events
from tests import oracle
from tests.support import make_wins, solve_events

PAIR = {"winner": "a", "loser": "b"}
REINDEXED_SERIES = partial(pd.Series, index=[9, 5, 7])
COLUMN_TYPES = [list, tuple, iter, np.array, pd.Series, pd.Categorical, REINDEXED_SERIES]
INVALID = [
    ("a>b", "must be an object"),
    (None, "must be an object"),
    ({}, "no recognisable shape"),
    ({"winner": "a"}, "no recognisable shape"),
    ({"winner": None, "loser": "b"}, "no recognisable shape"),
    ({"items": ["a", "b"]}, "no recognisable shape"),
    ({"items": ["a", "b"], "tie": False}, "no recognisable shape"),
    ({"item": "a"}, "no recognisable shape"),
    ({**PAIR, "ranking": ["a", "b"]}, 'two shapes at once: .*"loser" and "ranking"'),
    ({**PAIR, "items": ["a", "b"]}, "two shapes"),
    ({"items": ["a", "b"], "winner": "a", "tie": True}, "two shapes"),
    ({**PAIR, "item": "a", "hidden": True}, "two shapes"),
    ({"items": ["a", "b"], "winner": "model_c"}, "'model_c', which is not in \"items\""),
    ({"items": ["a", "b"], "ranking": ["a", "c"]}, "'c', which is not in"),
    ({"winner": 7, "loser": "7"}, "'7' appears twice"),
    ({"items": ["a", "b", "a"], "winner": "b"}, "'a' appears twice"),
    ({"ranking": ["a", ["b", "a"]]}, "'a' appears twice"),
    ({"items": ["a", "b"], "winner": ["a", "a"]}, "'a' appears twice"),
    ({"items": ["a"], "winner": "a"}, "fewer than two"),
    ({"items": [], "tie": True}, "fewer than two"),
    ({"ranking": ["a"]}, "fewer than two"),
    ({"ranking": []}, "has an empty list"),
    ({"ranking": ["a", [], "b"]}, "has an empty list"),
    ({"ranking": ["a", ["b", ["c"]]]}, "an id is a non-empty string or an integer"),
    ({"ranking": "ab"}, "must be a list"),
    ({"items": "ab", "winner": "a"}, "must be a list"),
    ({"items": ["a", "b"], "winner": None}, "no_choice"),
    *(
        ({"winner": value, "loser": "b"}, "an id is")
        for value in ("", 1.5, True, {}, ["a"], "\ud800")
    ),
    ({"winner": "é" * 513, "loser": "b"}, "1,024 bytes"),
    *(
        ({**PAIR, "weight": value}, '"weight" must be')
        for value in (0, -1, "2", True, [1], float("nan"), float("inf"), 1e300, 10**400)
    ),
    *(({**PAIR, "ts": value}, '"ts" must be') for value in ("soon", "01/02/2024", True, [], -1e30)),
    ({**PAIR, "ts": time.time() + 2 * 86400}, "over a day in the future"),
    ({**PAIR, "retract": "yes"}, "true or false"),
    ({"item": "a", "hidden": 1}, "true or false"),
    ({"item": "a", "hidden": True, "retract": True}, "cannot be retracted"),
    ({**PAIR, "id": 1.5}, '"id" holds 1.5'),
    ({**PAIR, "board": ""}, '"board" holds'),
    ({**PAIR, "board": "second"}, "holds one board"),
]


@pytest.mark.parametrize("padding_count", [0, 2])
@pytest.mark.parametrize(("event", "message"), INVALID, ids=lambda value: ascii(value)[:40])
def test_invalid_event_reports_its_cause_and_leaves_state_unchanged(event, message, padding_count):
    ranker = streamrank.Ranker()
    ranker.update(make_wins("x", "y"))
    before = ranker.solve()
    with pytest.raises(streamrank.EventError, match=message) as raised:
        ranker.update(
            [*make_wins("new", "x", padding_count), event, *make_wins("y", "x", padding_count)]
        )
    assert raised.value.index == padding_count
    after = ranker.solve()
    assert (after.events, after.catalogue.names) == (1, ["x", "y"])
    assert oracle.compute_max_error(after, before) < 1e-6


def test_string_ids_are_preserved_and_integer_ids_become_strings():
    ids = ["007", "NA", "7", " a", "a", "a\0", "a\0b", "\0", "é", "e\u0301", "😀", "x" * 1024]
    snapshot = solve_events([{"ranking": ids}, *make_wins(7, np.int64(8))])
    assert snapshot.items == [*ids, "8"]
    assert snapshot[7].comparisons == 2


def test_unknown_fields_and_null_optional_fields_are_ignored():
    nulls = dict.fromkeys(["items", "ranking", "tie", "weight", "ts", "id", "retract", "board"])
    snapshot = solve_events([{**PAIR, **nulls, "user": {"x": []}}])
    assert oracle.compute_max_error(snapshot, solve_events([PAIR])) == 0


def test_events_at_the_pair_limit_are_accepted():
    snapshot = solve_events([{"ranking": list(range(707))}])
    assert (np.diff(snapshot.scores) < 0).all()
    assert solve_events([{"items": list(range(250_001)), "winner": 5}]).top(1)[0].item == "5"


@pytest.mark.parametrize(
    ("ts", "seconds"),
    [
        ("2001-09-09T01:46:40Z", 1e9),
        ("2001-09-09 01:46:40", 1e9),
        ("2001-09-09T03:46:40.5+02:00", 1e9 + 0.5),
        ("1969-12-31", -86400),
        (10**9, 1e9),
        (10**12, 1e9),
        ("1000000000000", 1e9),
        (-3e12, -3e9),
        (datetime(2001, 9, 9, 1, 46, 40, tzinfo=UTC), 1e9),
        (date(1970, 1, 2), 86400),
        (np.datetime64("1970-01-02"), 86400),
        (1.5e9 + 3600, 1.5e9),  # a future `ts` is capped
        (None, 1.5e9),
    ],
)
def test_every_timestamp_format_is_parsed(ts, seconds):
    for others in ([], [PAIR]):
        events = decode_events([{**PAIR, "ts": ts}, *others], 1.5e9, has_record_times=True)
        assert (events.rejections, events.times[0]) == ([], seconds)


@pytest.mark.parametrize("column", COLUMN_TYPES)
@pytest.mark.parametrize("ids", [(1, 2, 3), ("1", "2", "3")])
def test_column_input_matches_event_input(column, ids):
    a, b, c = ids
    ranker = streamrank.Ranker()
    ranker.update_pairs(column([a, b, c]), column([b, c, b]), column([2.0, 1.0, 0.5]))
    events = make_wins("1", "2", 2) + make_wins("2", "3") + make_wins("3", "2", weight=0.5)
    assert oracle.compute_max_error(ranker.solve(), oracle.fit_scores(events)) < 1e-5


def test_ragged_or_incomplete_columns_are_rejected():
    ranker = streamrank.Ranker()
    with pytest.raises(streamrank.EventError, match="one length"):
        ranker.update_pairs(["a", "b"], ["c"])
    with pytest.raises(streamrank.EventError, match=r"event 1: .*nan"):
        ranker.update_pairs(pd.Series(["a", np.nan]), ["c", "d"])
    ranker.update_pairs([], [])
    ranker.update([])
    assert ranker.solve().top() == []


@pytest.mark.parametrize("kind", ["integers", "strings", "objects", "copies"])
def test_grouped_column_input_matches_event_input(kind):
    pairs = np.random.default_rng(0).integers(5, 60, (2, 70_000)) * 2 + [[0], [1]]
    names = np.array([str(number) for number in range(120)], object)
    columns = {
        "integers": pairs,
        "strings": names[pairs].tolist(),
        "objects": names[pairs],
        "copies": pairs.astype(str).tolist(),
    }[kind]
    ranker = streamrank.Ranker()
    ranker.update_pairs(*columns)
    actual = ranker.solve(tol=1e-8)
    events = [{"winner": winner, "loser": loser} for winner, loser in pairs.T.tolist()]
    expected = solve_events(events)
    assert (actual.items, actual.events) == (expected.items, 70_000)
    assert actual.comparisons.tolist() == expected.comparisons.tolist()
    assert oracle.compute_max_error(actual, expected) < 1e-7
    columns[0][69_000] = columns[1][69_000]
    with pytest.raises(streamrank.EventError, match=r"event 69000: .* twice"):
        ranker.update_pairs(*columns)


def test_integer_ids_of_every_size_are_formatted_like_str():
    ids = [0, 9, 10, -1, -10, 10**18, 2**63 - 1, -(2**63)]
    assert solve_events([{"ranking": ids}]).items == list(map(str, ids))
    assert solve_events([{"ranking": [2**64, 5]}]).items == [str(2**64), "5"]


def test_mixed_shape_batch_matches_incremental_updates():
    factories = [
        lambda a, b, c: {"winner": f"{a}", "loser": f"{b}"},
        lambda a, b, c: {"winner": a, "loser": f"{b}\0", "weight": 2},
        lambda a, b, c: {"items": [f"{a}", f"{b}", f"{c}"], "winner": f"{b}"},
        lambda a, b, c: {"items": [a, b, c], "winner": [a, c]},
        lambda a, b, c: {"ranking": [[f"{a}"], [f"{b}", f"{c}"]]},
        lambda a, b, c: {"ranking": [f"{a}", [b, c]]},
    ]
    events = [factory(n % 5, 5 + n % 7, 12 + n % 3) for factory in factories for n in range(1100)]
    incremental = streamrank.Ranker()
    for start in range(0, len(events), 100):
        incremental.update(events[start : start + 100])
    expected, single_batch = incremental.solve(), streamrank.fit(events)
    assert single_batch.items == expected.items
    assert single_batch.scores == pytest.approx(expected.scores, abs=1e-5)
    events[3000] = {"items": ["a", "b", "a"], "winner": "b"}
    with pytest.raises(streamrank.EventError, match=r"event 3000: .*'a'"):
        incremental.update(events)
