"""Counting of events with features, teams and draws: rows, retraction, decay and checkpoints."""

import math
import random

import numpy as np
import pytest

from streamrank.boards import LocalBoardSet
from streamrank.common.errors import OptionError
from streamrank.config.model_options import ModelOptions
from tests.boards.general_events import (
    NO_CHOICE,
    count_expected_outcomes,
    count_stored_outcomes,
    create_event,
    list_choices,
)
from tests.support import apply_events, restore_boards

ALL_TERMS = {
    "features": ("x", "y"),
    "tie_model": "davidson",
    "no_choice": True,
    "position_bias": True,
}
OPTION_VALUES = [
    {},
    {"tie_model": "davidson"},
    {"features": ("x",)},
    {"no_choice": True},
    ALL_TERMS,
]
with_options = pytest.mark.parametrize("values", OPTION_VALUES, ids=lambda v: "-".join(v))


def create_boards(events, values, **options):
    boards = LocalBoardSet(ModelOptions.from_values(**values, **options))
    apply_events(boards, events)
    return boards


def create_events(values, count, seed=0, item_count=8):
    rng = random.Random(seed)
    return [create_event(rng, values, item_count) for _ in range(count)]


def retract_events(events):
    return [event | {"retract": True} for event in events]


def assert_counts(board, events, values):
    expected = count_expected_outcomes(events, values)
    assert count_stored_outcomes(board) == pytest.approx(expected, rel=1e-9)


@with_options
def test_rows_match_the_definition_before_and_after_a_checkpoint(values):
    events = create_events(values, 6000)  # more than one chunk
    boards = create_boards(events, values)
    assert_counts(boards["default"], events, values)
    assert_counts(restore_boards(boards, boards["default"].options)["default"], events, values)


def test_boards_with_different_features_share_the_store():
    by_name = dict(zip("abcde", OPTION_VALUES, strict=True))
    overrides = {name: ModelOptions.from_values(**values) for name, values in by_name.items()}
    boards = LocalBoardSet(overrides["a"], overrides)
    events = {name: create_events(values, 100) for name, values in by_name.items()}
    for name in by_name:  # each board is created after the earlier ones have rows
        apply_events(boards, [event | {"board": name} for event in events[name][:50]])
    boards = restore_boards(boards, overrides["a"], overrides=overrides)
    apply_events(boards, [events[n][i] | {"board": n} for i in range(50, 100) for n in by_name])
    for name, values in by_name.items():
        assert_counts(boards[name], events[name], values)


def test_equal_events_share_one_row():
    first = {"teams": [["a", "b"], ["c", "d"]], "ranks": [1, 2], "features": {"x": [3, 4]}}
    second = {"teams": [["d", "c"], ["b", "a"]], "scores": [1, 1], "features": {"x": [4, 3]}}
    boards = create_boards([first, second] * 50, {"features": ["x"], "tie_model": "davidson"})
    rows = boards["default"].get_general_rows()
    assert (rows.wins.tolist(), rows.draws.tolist()) == ([50, 0], [50])
    assert boards.get_sizes().sets == 1


def test_one_event_may_exceed_a_chunk():
    values, items = {"features": ("x",)}, [f"item{i}" for i in range(250)]
    ranks = list(range(250))
    event = {"items": items, "ranks": ranks, "features": {"x": ranks}, "weight": 1}
    assert_counts(create_boards([event], values)["default"], [event], values)


@with_options
@pytest.mark.parametrize("is_retraction_first", [False, True])
def test_retraction_of_large_weights_is_exact_across_a_checkpoint(values, is_retraction_first):
    events = create_events(values, 200)
    large = [event | {"weight": 1e12 / 3} for event in events[:100]]
    first, last = (retract_events(large), large) if is_retraction_first else (large, None)
    boards = create_boards(events + first, values)
    boards = restore_boards(boards, boards["default"].options)
    apply_events(boards, last or retract_events(large))
    assert_counts(boards["default"], events, values)


@with_options
def test_counts_decay_and_a_changed_half_life_keeps_them(values):
    events = [e | {"ts": 1e9 + 10 * i} for i, e in enumerate(create_events(values, 200))]
    boards = create_boards([], values, half_life=100)
    for start in range(0, 200, 20):
        apply_events(boards, events[start : start + 20])
    apply_events(boards, retract_events(events[:-1:2]))
    decayed = [
        event | {"weight": event["weight"] * 2 ** ((event["ts"] - events[-1]["ts"]) / 100)}
        for event in events[1::2]
    ]
    restored = restore_boards(boards, ModelOptions.from_values(**values, half_life=7))
    for board in (boards["default"], restored["default"]):
        expected = count_expected_outcomes(decayed, values)
        assert count_stored_outcomes(board) == pytest.approx(expected, rel=1e-6)


def test_compaction_frees_retracted_rows_and_keeps_the_parameters():
    events = create_events(ALL_TERMS, 3000, item_count=1000)
    boards = create_boards(events, ALL_TERMS)
    boards["default"].coefficients[:], boards["default"].record["tie_score"] = [0.5, -2], 0.25
    row_count = boards.get_sizes().sets
    apply_events(boards, retract_events(events[100:]))
    boards.build_snapshot("default")
    apply_events(boards, events[:1])
    assert boards.get_sizes().sets < row_count / 10
    assert_counts(board := boards["default"], events[:100] + events[:1], ALL_TERMS)
    assert (board.coefficients.tolist(), board.record["tie_score"]) == ([0.5, -2], 0.25)


def test_components_and_comparisons_cover_all_members():
    link = {"teams": [["a", "x"], ["c"]], "ranks": [1, 1]}
    events = [{"teams": [["a", "b"], ["c", "d"]], "ranks": [1, 2]}, {"winner": "x", "loser": "y"}]
    boards = create_boards([*events, link], {"tie_model": "davidson"})
    snapshot = boards.build_snapshot("default")
    comparisons = dict(zip(snapshot.items, snapshot.comparisons.tolist(), strict=True))
    assert comparisons == {"a": 2, "b": 1, "c": 2, "d": 1, "x": 2, "y": 1}
    assert snapshot.components == 1
    apply_events(boards, retract_events([link]))
    assert boards.build_snapshot("default").components == 2


def test_prediction_metrics_use_every_term():
    events, rng = create_events(ALL_TERMS, 300), np.random.default_rng(0)
    boards = create_boards(events, ALL_TERMS)
    board, arrays = boards["default"], boards["default"].store.arrays
    names, coefficients, tie_score = [*board.catalogue.names, NO_CHOICE], [0.4, -0.7], -0.3
    scores, slot_scores = dict(zip(names, rng.normal(size=9), strict=True)), rng.normal(size=5)
    arrays.weights[board.get_all_nodes()] = np.exp(list(scores.values()))
    arrays.multipliers[board.record["multipliers"], :5] = np.exp(slot_scores)
    board.coefficients[:], board.record["tie_score"] = coefficients, tie_score
    expected = np.zeros(3)
    for event in events:
        for sides, has_draw, outcome, share in list_choices(event, ALL_TERMS):
            utilities = {
                side: sum(map(scores.get, side[0]))
                + slot_scores[side[1]]
                + np.dot(side[2], coefficients)
                for side in sides
            }
            if has_draw:
                utilities["draw"] = tie_score + sum(utilities.values()) / 2
            loss = math.log(sum(map(math.exp, utilities.values()))) - utilities[outcome]
            is_hit = utilities[outcome] == max(utilities.values())
            expected += share * event["weight"] * np.array([loss, is_hit, 1])
    result = apply_events(boards, events + retract_events(events[:50]))
    assert [result.log_loss, result.hit_weight, result.predicted_weight] == pytest.approx(expected)


def test_pair_draws_are_counted_retracted_and_stored():
    draw = {"items": ["a", "b"], "tie": True}
    boards = create_boards([{"winner": "a", "loser": "b"}, {"items": [1, 2, 3], "tie": True}], {})
    assert boards["default"].store.pair_draws.nbytes == 0
    assert not any(name.startswith(("draw_", "general_")) for name in boards.export_state().arrays)
    apply_events(boards, [draw] * 3 + [{"ranking": [["b", "a"]], "weight": 2}])
    apply_events(boards, retract_events([draw]))
    board = restore_boards(boards, ModelOptions.from_values())["default"]
    draws = board.get_pair_draws(board.get_counted_nodes())
    assert (draws.members.tolist(), draws.draws.tolist()) == ([0, 1], [4])
    assert not board.has_general_rows


@pytest.mark.parametrize(
    ("stored", "current"),
    [
        ({}, {"features": ["x"]}),
        ({"features": ["x"]}, {}),
        ({"features": ["x"]}, {"features": ["x:relative"]}),
        ({"features": ["x", "y"]}, {"features": ["y", "x"]}),
        ({}, {"tie_model": "davidson"}),
        ({"tie_model": "davidson"}, {}),
    ],
)
def test_a_changed_term_is_an_error(stored, current):
    boards = create_boards(create_events(stored, 5), stored)
    (name,) = stored | current
    with pytest.raises(OptionError, match=f"board 'default' were made with {name}="):
        restore_boards(boards, ModelOptions.from_values(**current))


def test_max_set_members_leaves_general_rows_whole():
    events = [event for event in create_events({}, 300) if len(event.get("teams", [[0]])[0]) > 1]
    boards = create_boards(events, {}, max_set_members=0)
    assert boards.build_snapshot("default").likelihood == "full"
    apply_events(boards, [{"ranking": ["item0", "item1", "item2"]}])
    assert boards.build_snapshot("default").likelihood == "pairwise"
    expected = create_boards(events, {})["default"].get_general_rows()
    for actual_array, array in zip(boards["default"].get_general_rows(), expected, strict=True):
        np.testing.assert_array_equal(actual_array, array)


@pytest.mark.parametrize("values", [{}, {"features": ["x"]}])
def test_retracted_slates_leave_no_trailing_positions(values):
    short = {"items": ["a", "b"], "winner": "a", "features": {"x": [0, 1]}}
    long = {"items": list("abcde"), "winner": "d", "features": {"x": [0, 1, 2, 3, 4]}}
    boards = create_boards([short, long], values, position_bias=True)
    for event, expected in ((None, 5), (long, 2), (short, 1)):
        apply_events(boards, retract_events([event] if event else []))
        assert len(boards.build_snapshot("default").positions) == expected


@pytest.mark.parametrize("values", [{"max_set_members": 0}, {"tie_model": "davidson"}])
def test_retracting_forty_half_lives_leaves_no_item(values):
    rng, items = random.Random(0), list("abcd")
    events = [
        {"ranking": rng.sample(items, rng.randint(2, 4)), "ts": 1e9 + i / 3, "weight": 5000}
        for i in range(1500)
    ]
    boards = create_boards(events, values, half_life=10)
    for end in range(1500, 0, -100):  # newest first, so the last counts are the smallest
        apply_events(boards, retract_events(events[end - 100 : end][::-1]))
        boards.build_snapshot("default")
        boards = restore_boards(boards, boards["default"].options)
    assert list(boards.build_snapshot("default").items) == []
