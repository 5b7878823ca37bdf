import numpy as np
import pytest

import streamrank
from streamrank.boards import LocalBoardSet
from streamrank.common.errors import OptionError
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.events import decode_events
from tests import graphs, oracle
from tests.support import make_wins, solve_events

OVERRIDES = {
    "paper": {"estimator": "asr", "set_prior": 0.2},
    "feed": {"no_choice": True, "position_bias": True},
    "ladder": {"half_life": 50, "prior": 3},
    "tuned": {"prior": "auto", "half_life": 500},
    "raw": {"prior": 0},
}


def apply_batch(boards, events):
    return boards.apply_events(decode_events(events, 1e9))


def test_boards_are_independent_and_keep_their_own_options_through_a_restore():
    rng, overrides = np.random.default_rng(0), {n: ModelOptions(**o) for n, o in OVERRIDES.items()}
    streams = {
        name: [
            {**e, "board": name, "id": i, "ts": i}
            for i, e in enumerate(graphs.generate_mixed_events(rng))
        ]
        for name in [*OVERRIDES, "default", "7"]
    }
    events = rng.permutation([event for stream in streams.values() for event in stream]).tolist()
    boards = LocalBoardSet(ModelOptions(), overrides)
    apply_batch(boards, events[:1000])
    boards = LocalBoardSet.from_state(boards.export_state(), ModelOptions(), overrides)
    assert apply_batch(boards, events[900:]).duplicate_count == 100
    boards.solve_boards(boards.get_changed_names(), tol=1e-8)
    assert all(boards[name].is_exact for name in streams)
    for name, stream in streams.items():
        expected = solve_events(stream, **OVERRIDES.get(name, {}))
        assert oracle.compute_max_error(boards.build_snapshot(name), expected) < 1e-6


def test_limits_reject_only_the_events_that_exceed_them():
    boards = LocalBoardSet(ModelOptions(), store=StoreOptions(max_boards=2, max_items=5))
    unchosen = [{"items": [1, 2], "winner": None, "board": "never opened"}]
    events = unchosen + make_wins(1, 2) + make_wins(1, 2, board="b") + make_wins(1, 2, board="c")
    applied = apply_batch(boards, events + make_wins(3, 4) + make_wins(3, 1) + make_wins(2, 1))
    options = [(r.index, r.message.split()[-1]) for r in applied.rejections]
    assert options == [(0, "no_choice"), (3, "max_boards"), (4, "max_items")]
    assert (boards.names, boards.get_sizes().items, applied.event_count) == (["default", "b"], 5, 4)


def test_no_board_is_created_for_an_event_over_the_item_limit():
    boards = LocalBoardSet(ModelOptions(), store=StoreOptions(max_items=2))
    applied = apply_batch(boards, make_wins(1, 2) + make_wins(1, 2, board="x") + make_wins(2, 1))
    assert (boards.names, [r.index for r in applied.rejections]) == (["default"], [1])


def test_exceeding_the_item_limit_in_a_ranker_counts_no_event():
    ranker = streamrank.Ranker(max_items=3)
    ranker.update(make_wins("a", "b", 5))
    with pytest.raises(streamrank.EventError, match=r"event 1: .*max_items"):
        ranker.update(make_wins("a", "c") + make_wins("a", "d"))
    assert ranker.solve().events == 5
    ranker.update(make_wins("a", "c", 3))  # a repeated new item is counted against the limit once


@pytest.mark.parametrize("change", [{"no_choice": True}, {"position_bias": True}, {"set_prior": 1}])
def test_options_that_affect_stored_counts_cannot_change(change):
    boards = LocalBoardSet(ModelOptions())
    apply_batch(boards, make_wins("a", "b"))
    with pytest.raises(OptionError, match=f"made with {next(iter(change))}="):
        LocalBoardSet.from_state(boards.export_state(), ModelOptions(**change))


def test_the_estimator_and_the_prior_can_change():
    boards = LocalBoardSet(ModelOptions())
    events = graphs.generate_mixed_events(np.random.default_rng(0))
    apply_batch(boards, events)
    boards = LocalBoardSet.from_state(boards.export_state(), ModelOptions(estimator="asr", prior=2))
    assert boards["default"].needs_solving and not boards.get_changed_names()
    boards.solve_boards(boards.names)
    expected = oracle.fit_scores(events, "asr", 2)
    assert oracle.compute_max_error(boards.build_snapshot("default"), expected) < 1e-5


def test_an_id_is_retained_for_exactly_dedupe_window_ids():
    rng, store = np.random.default_rng(0), StoreOptions(dedupe_window=50)
    boards = LocalBoardSet(ModelOptions(), store=store)
    window = []
    for _ in range(40):
        ids, new_count = rng.integers(0, 120, 30).tolist(), 0
        for event_id in ids:
            if event_id not in window[-50:]:
                window.append(event_id)
                new_count += 1
        events = [make_wins("a", "b", id=i)[0] for i in ids]
        assert apply_batch(boards, events).event_count == new_count
        boards = LocalBoardSet.from_state(boards.export_state(), ModelOptions(), store=store)


def test_an_unmatched_retraction_counts_as_zero():
    early = [*make_wins("a", "b", retract=True), {"ranking": ["a", "c", "b"], "retract": True}]
    win = make_wins("b", "a")
    assert oracle.compute_max_error(solve_events(early + win), solve_events(win)) < 1e-7


def test_log_loss_uses_the_scores_from_before_the_batch():
    boards = LocalBoardSet(ModelOptions(prior=0))
    applied = apply_batch(boards, make_wins("a", "b", 3) + make_wins("b", "a"))
    assert applied.log_loss == pytest.approx(4 * np.log(2))
    boards.solve_boards(["default"])
    applied = apply_batch(
        boards, [*make_wins("a", "b", weight=2), {"items": ["a", "b"], "tie": True}]
    )
    assert applied.log_loss == pytest.approx(-2.5 * np.log(0.75) - 0.5 * np.log(0.25))
    assert (applied.predicted_weight, applied.hit_weight) == (3, 2.5)
