"""A list in `board`: the event counts on each board, or on none if one rejects it."""

import numpy as np
import pytest

from streamrank.boards import LocalBoardSet
from streamrank.common.errors import EventError
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.events import decode_events


def create_win(winner, loser, board, **fields):
    return {"winner": winner, "loser": loser, "board": board, **fields}


def apply_events(boards, *events, strict=False):
    return boards.apply_events(decode_events(events, 2e9), strict)


def get_scores(boards):
    boards.solve_boards(boards.names, 1e-10)
    snapshots = map(boards.build_snapshot, boards.names)
    return {(s.board, i): x for s in snapshots for i, x in zip(s.items, s.scores, strict=True)}


def list_rejections(result):
    return [(rejection.index, rejection.reason) for rejection in result.rejections]


def test_a_list_equals_one_event_per_distinct_board():
    random = np.random.default_rng(0)
    events = [
        {"ranking": random.permutation(6)[: random.integers(2, 5)].tolist(), "id": index}
        | {"board": random.choice(["x", "y", "z"], random.integers(1, 5)).tolist()}
        for index in range(200)
    ]
    listed, separate = LocalBoardSet(ModelOptions()), LocalBoardSet(ModelOptions())
    result = apply_events(listed, *events, *events[:7])
    apply_events(separate, *(e | {"board": name} for e in events for name in set(e["board"])))
    assert (result.event_count, result.duplicate_count, result.rejections) == (200, 7, [])
    assert get_scores(listed) == pytest.approx(get_scores(separate), abs=1e-8)


def test_a_retraction_subtracts_from_each_board():
    boards, expected = LocalBoardSet(ModelOptions()), LocalBoardSet(ModelOptions())
    kept, retracted = create_win("a", "b", ["x", 7]), create_win("b", "a", ["x", 7], id=1)
    apply_events(boards, kept, retracted, retracted | {"retract": True, "board": ["7", "x"]})
    apply_events(expected, kept)
    assert get_scores(boards) == pytest.approx(get_scores(expected), abs=1e-8)


@pytest.mark.parametrize(
    ("options", "reason"), [({"half_life": "1d"}, "ts"), ({"features": "length"}, "feature")]
)
def test_one_board_rejects_the_event_for_all(options, reason):
    boards = LocalBoardSet(ModelOptions(), {"y": ModelOptions(**options)})
    events = create_win("a", "b", ["v", "w"]), create_win("c", "d", ["w", "x", "y"]), {"id": 1}
    result = apply_events(boards, *events)
    assert list_rejections(result) == [(1, reason), (2, "shape")]
    assert set(get_scores(boards)) == {(board, item) for board in "vw" for item in "ab"}
    with pytest.raises(EventError) as raised:
        apply_events(boards, *events, strict=True)
    assert raised.value.index == 1


def test_a_conflict_on_one_board_stores_the_id_on_none():
    boards = LocalBoardSet(ModelOptions())
    apply_events(boards, create_win("a", "b", "y", id=1))
    result = apply_events(boards, create_win("c", "d", ["x", "y", "z"], id=1))
    assert (result.event_count, list_rejections(result)) == (0, [(0, "conflict")])
    assert boards.names == ["y"]
    assert apply_events(boards, create_win("e", "f", ["x", "z"], id=1)).event_count == 1


def test_an_event_over_max_boards_creates_no_board():
    boards = LocalBoardSet(ModelOptions(), store=StoreOptions(max_boards=3))
    lists = ["u", "v"], ["u", "w", "x"], ["y", "v"], ["u", "z"]
    result = apply_events(boards, *(create_win("a", "b", names) for names in lists))
    assert list_rejections(result) == [(1, "limit"), (3, "limit")]
    assert {name: boards.build_snapshot(name).events for name in boards.names} == {
        "u": 1,
        "v": 2,
        "y": 1,
    }


@pytest.mark.parametrize("is_one_batch", [False, True])
def test_an_event_over_max_items_counts_on_no_board(is_one_batch):
    boards = LocalBoardSet(ModelOptions(), store=StoreOptions(max_items=7))
    events = [create_win(*pair, ["x", "y"]) for pair in ("ab", "cd", "ac", "ae")]
    batches = [events] if is_one_batch else [events[:1], events[1:]]
    results = [apply_events(boards, *batch) for batch in batches]
    assert sum(result.event_count for result in results) == 2
    assert [r.reason for r in results[-1].rejections] == ["limit", "limit"]
    assert set(get_scores(boards)) == {(board, item) for board in "xy" for item in "abc"}


@pytest.mark.parametrize(
    ("board", "reason"),
    [([], "id"), (["x", ""], "id"), (["x", ["y"]], "id"), (list(range(65)), "limit")],
)
def test_an_invalid_list_is_rejected(board, reason):
    boards = LocalBoardSet(ModelOptions())
    result = apply_events(boards, create_win("a", "b", ["v", "w"]), create_win("a", "b", board))
    assert (list_rejections(result), boards.names) == ([(1, reason)], ["v", "w"])
