"""A retraction restores the counts exactly, and an id can carry a correction."""

import pickle
from pathlib import Path

import numpy as np
import orjson
import pytest

import streamrank
from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.events import decode_events
from streamrank.formats.checkpoint import read_state
from streamrank.formats.json_events import decode_records
from streamrank.state import State
from tests import oracle
from tests.support import apply_events, make_wins, restore_boards, solve_board, solve_events

START = 1_700_000_000.123
SHAPES = {
    "pair": {"winner": "a", "loser": "b"},
    "tie": {"items": ["a", "b"], "tie": True},
    "slate": {"items": ["a", "b", "c"], "winner": "a"},
    "ranking": {"ranking": ["a", ["b", "c", "d"]]},
}
ORIGINAL = {"winner": "a", "loser": "b", "id": "vote"}
RETRACTION = ORIGINAL | {"retract": True}
CORRECTION = {"winner": "b", "loser": "a", "id": "vote", "weight": 2}


def make_retraction(event):
    return event | {"retract": True}


def assert_same_board(actual, expected):
    assert oracle.compute_max_error(actual, expected) < 1e-7
    for row in expected.top(None):
        assert actual[row.item].comparisons == pytest.approx(row.comparisons, rel=1e-8)


@pytest.mark.parametrize("estimator", ["asr", "asr-mle"])
@pytest.mark.parametrize("half_life", [None, 77.7])
@pytest.mark.parametrize("weight", [1.8e12, 1e15])
@pytest.mark.parametrize("shape", SHAPES)
def test_retracting_a_huge_weight_restores_the_counts(shape, weight, half_life, estimator):
    options = ModelOptions(half_life=half_life, estimator=estimator)
    before = [
        SHAPES[shape] | {"weight": 900.3, "ts": START},
        *make_wins("b", "a", weight=100.7, ts=START + 1),
    ]
    huge = [SHAPES[shape] | {"weight": weight / n, "ts": START + n} for n in (1, 3)]
    # These move the landmark, and make the row of `a` move in its arena.
    after = [make_wins("a", f"x{n}", ts=START + 20 * n)[0] for n in range(40)]
    after += [SHAPES[shape] | {"weight": 0.37, "ts": START + 700}]
    for first, second in ((huge, map(make_retraction, huge)), (map(make_retraction, huge), huge)):
        boards, control = LocalBoardSet(options), LocalBoardSet(options)
        apply_events(boards, [*before, *first])
        boards.solve_boards(boards.names, max_iterations=3)
        for event in after:
            apply_events(boards, [event])
        if weight == 1e15:
            boards = restore_boards(boards, options)
        apply_events(boards, list(second))
        apply_events(control, before + after)
        assert_same_board(solve_board(boards), solve_board(control))


@pytest.mark.parametrize("options", [{}, {"prior": "auto"}, {"prior": 0}], ids=str)
def test_retracting_a_huge_weight_after_a_solve_restores_the_scores(options):
    events = make_wins("a", "b", weight=900) + make_wins("b", "a", weight=100)
    ranker, huge = streamrank.Ranker(**options), make_wins("a", "b", weight=1.8e12)
    ranker.update(events + huge)
    ranker.solve()
    ranker.update(map(make_retraction, huge))
    assert_same_board(ranker.solve(tol=1e-9), solve_events(events, **options))


def test_a_huge_count_on_another_pair_does_not_erase_a_partly_retracted_one():
    ranker = streamrank.Ranker(estimator="asr", prior=0)
    ranker.update(make_wins("a", "z", weight=1e15) + make_wins("z", "a", weight=1e15))
    ranker.update(make_wins("a", "b", 9) + make_wins("b", "a", 2))
    ranker.update(
        make_wins("a", "b", weight=1.8e12) + make_wins("a", "b", weight=1.8e12, retract=True)
    )
    ranker.update(make_wins("a", "b", retract=True))
    snapshot = ranker.solve(tol=1e-8)
    assert snapshot["a"].score - snapshot["b"].score == pytest.approx(np.log(8 / 2), abs=1e-6)


@pytest.mark.parametrize("half_life", [None, "1h"])
def test_retracting_every_event_removes_the_items(half_life):
    rng, boards = np.random.default_rng(0), LocalBoardSet(ModelOptions(half_life=half_life))
    events = [
        SHAPES[rng.choice(list(SHAPES))]
        | {"weight": 10 ** rng.uniform(-2, 15), "ts": START + 99 * n}
        for n in range(500)
    ]
    for start in range(0, 500, 50):
        apply_events(boards, events[start : start + 50])
    apply_events(boards, [make_retraction(events[n]) for n in rng.permutation(500)])
    assert solve_board(boards).items == []


@pytest.mark.parametrize("fields", [{}, {"id": 1}], ids=["without id", "with id"])
@pytest.mark.parametrize("second_cap", [START + 100, START + 5000], ids=["capped", "uncapped"])
@pytest.mark.parametrize("is_retraction_first", [False, True])
def test_a_retraction_cancels_an_event_whose_ts_was_capped(is_retraction_first, second_cap, fields):
    options = ModelOptions(half_life=600)
    others = make_wins("a", "b", 9, ts=START) + make_wins("b", "a", ts=START)
    event = {"winner": "a", "loser": "b", "weight": 1.8e12, "ts": START + 3000, **fields}
    steps = [([event], START), ([make_retraction(event)], second_cap)]
    (first, first_cap), (second, last_cap) = steps[::-1] if is_retraction_first else steps
    boards, control = LocalBoardSet(options), LocalBoardSet(options)
    apply_events(boards, others + first, first_cap)
    boards = restore_boards(boards, options)
    apply_events(boards, second, last_cap)
    apply_events(control, others)
    for board_set in (boards, control):
        apply_events(board_set, make_wins("b", "c", ts=START + 5000))
    assert_same_board(solve_board(boards), solve_board(control))


def test_equal_events_that_were_capped_at_different_times_are_each_retracted():
    boards = LocalBoardSet(ModelOptions(half_life=600))
    event = {"winner": "a", "loser": "b", "ts": START + 3000}
    for delay in (0, 100, 200):
        apply_events(boards, [event], START + delay)
    apply_events(boards, [make_retraction(event)] * 3 + make_wins("a", "b"), START + 300)
    expected = oracle.fit_scores(make_wins("a", "b"))
    assert oracle.compute_max_error(solve_board(boards), expected) < 1e-7


@pytest.mark.parametrize(
    "order", [(ORIGINAL, RETRACTION), (RETRACTION, ORIGINAL)], ids=["in order", "retraction first"]
)
def test_a_correction_counts_and_no_redelivery_changes_it(order):
    ranker, delivered = streamrank.Ranker(), []
    for event in (*order, CORRECTION):
        delivered.append(event)
        ranker.update([event, *delivered])
        ranker = pickle.loads(pickle.dumps(ranker))
        ranker.update([previous | {"ts": 5} for previous in reversed(delivered)])
    snapshot = ranker.solve()
    assert snapshot.events == 3
    assert oracle.compute_max_error(snapshot, oracle.fit_scores([CORRECTION])) < 1e-5
    ranker.update([make_retraction(CORRECTION), CORRECTION, ORIGINAL])
    assert ranker.solve().items == []


@pytest.mark.parametrize(
    "other",
    [
        CORRECTION,
        make_retraction(CORRECTION),
        ORIGINAL | {"weight": 2},
        ORIGINAL | {"loser": "c"},
        {"items": ["a", "b"], "tie": True, "id": "vote"},
        {"item": "a", "hidden": True, "id": "vote"},
    ],
    ids=str,
)
def test_a_second_live_payload_is_a_conflict(other):
    boards = LocalBoardSet(ModelOptions())
    applied = boards.apply_events(decode_events([ORIGINAL, other, ORIGINAL], START))
    assert (applied.event_count, applied.duplicate_count) == (1, 1)
    [rejection] = applied.rejections
    assert (rejection.index, rejection.reason) == (1, "conflict")
    assert "'vote'" in rejection.message
    assert boards.get_sizes().items == 2
    assert oracle.compute_max_error(solve_board(boards), oracle.fit_scores([ORIGINAL])) < 1e-6


def test_an_equivalent_payload_in_another_shape_is_a_duplicate():
    equivalents = [
        {"items": ["b", "a"], "winner": "a", "id": "vote", "judge": 2},
        {"ranking": ["a", "b"], "id": "vote", "weight": 1.0},
    ]
    applied = apply_events(LocalBoardSet(ModelOptions()), [ORIGINAL, *equivalents])
    assert (applied.event_count, applied.duplicate_count) == (1, 2)


def test_a_conflict_in_the_library_counts_nothing_and_stores_no_id():
    ranker = streamrank.Ranker(dedupe_window=4)
    with pytest.raises(streamrank.EventError, match=r"event 1: .*'vote'") as exc_info:
        ranker.update([ORIGINAL | {"board": "x"}, CORRECTION | {"board": "x"}])
    assert (exc_info.value.index, exc_info.value.reason) == (1, "conflict")
    ranker.update([ORIGINAL])
    evicting = [make_wins("c", "d", id=n)[0] for n in range(6)]
    with pytest.raises(streamrank.EventError, match="event 7"):
        ranker.update([RETRACTION, *evicting, *make_wins("d", "c", id=5)])
    ranker.update([ORIGINAL])
    assert ranker.solve().events == 1
    ranker.update([RETRACTION, *evicting])
    snapshot = ranker.solve()
    assert (snapshot.events, snapshot.items) == (8, ["c", "d"])


def test_ids_from_a_format_1_checkpoint_deduplicate_and_accept_a_correction():
    with (Path(__file__).parents[1] / "released/checkpoint-format-1.npz").open("rb") as file:
        stored = read_state(file, "the fixture")
    meta = stored.meta["boards"]
    overrides = {n: ModelOptions(**o) for n, o in zip(meta["boards"], meta["options"], strict=True)}
    boards = LocalBoardSet.from_state(State(meta, stored.arrays), ModelOptions(), overrides)
    live, early = make_wins("a", "b", id="first")[0], make_wins("late", "a", id="early")[0]
    retracted = make_wins("a", "gone", id="undone")[0]
    events = [live, retracted, make_retraction(retracted), make_retraction(early)]
    applied = apply_events(boards, events)
    assert (applied.event_count, applied.duplicate_count) == (0, 4)
    events = [make_retraction(live), live | {"weight": 2}, early, early | {"weight": 2}]
    assert apply_events(boards, events).event_count == 4
    assert apply_events(boards, [*events, live, make_retraction(early)]).duplicate_count == 6


def test_an_event_rejected_by_max_items_does_not_store_its_id():
    boards = LocalBoardSet(ModelOptions(), store=StoreOptions(max_items=3))
    apply_events(boards, make_wins("a", "b"))
    events = make_wins("c", "d", id=1) + make_wins("a", "c", id=1) * 2 + make_wins("a", "d", id=2)
    applied = boards.apply_events(decode_events(events + make_wins("c", "b", id=2), START))
    assert (applied.event_count, applied.duplicate_count) == (2, 1)
    assert [(r.index, r.reason) for r in applied.rejections] == [(0, "limit"), (3, "limit")]


def test_integer_ids_over_64_bits_are_exact_in_json():
    big, boards = 2**64, LocalBoardSet(ModelOptions())
    values = [
        b'{"winner": %d, "loser": %d, "id": %d}' % (big, -big - 1, big + 1),
        b'[{"ranking":[%d,"%d"],"id":%d},{"winner":%d}]' % (big + 1, big, big + 2, big + 3),
        orjson.dumps({"winner": 1e20, "loser": "a"}),
    ]
    [decoded] = decode_records(values, np.full(3, START), True)
    applied = boards.apply_events(decoded.events)
    assert [(r.index, r.reason) for r in applied.rejections] == [(2, "shape"), (3, "id")]
    assert decoded.find_source_record(applied.rejections[0]) == (1, b'{"winner":%d}' % (big + 3))
    assert solve_board(boards).items == [str(big), str(-big - 1), str(big + 1)]
