"""Any partitioning of the events must match the local boards and the reference implementation."""

import numpy as np
import pytest

from streamrank.boards import LocalBoardSet
from streamrank.cluster.shard import ShardConfig
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.events import decode_events
from streamrank.model.uncertainty import MAX_EXACT_SIZE
from tests import graphs, oracle
from tests.cluster.shards import NOW, InProcessShardGroup

ESTIMATORS = ["asr", "asr-mle"]
DAY = 86_400


def solve_locally(config: ShardConfig, events):
    boards = LocalBoardSet(*config)
    boards.apply_events(decode_events(events, NOW))
    boards.solve_boards(boards.names, 1e-8)
    return boards


def get_column(snapshot, name):
    return dict(zip(snapshot.items, getattr(snapshot, name).tolist(), strict=True))


def get_components(snapshot):
    labels = get_column(snapshot, "component")
    return {frozenset(i for i in labels if labels[i] == n) for n in range(snapshot.components)}


def assert_matches_local(shards, events):
    boards = solve_locally(shards.model, events)
    assert sorted(shards.boards.names) == sorted(boards.names)
    for name in boards.names:
        shards.solve_and_snapshot(name)
        shards.boards[name].compute_standard_errors()
        boards[name].compute_standard_errors()
        actual, expected = shards.boards.build_snapshot(name), boards.build_snapshot(name)
        assert actual.convergence.converged
        assert actual.events == expected.events
        assert get_components(actual) == get_components(expected)
        for field in ("scores", "comparisons"):
            assert get_column(actual, field) == pytest.approx(get_column(expected, field), abs=1e-5)
        precision = 1e-4 if len(actual) <= MAX_EXACT_SIZE else 0.3  # beyond that, both are sampled
        assert get_column(actual, "se") == pytest.approx(get_column(expected, "se"), rel=precision)
        assert actual.no_choice_score == pytest.approx(expected.no_choice_score, abs=1e-5)
        assert (actual.positions or ()) == pytest.approx(expected.positions or (), rel=1e-5)
        assert actual.prior == pytest.approx(expected.prior, rel=1e-5)
        assert actual.likelihood == expected.likelihood
        assert_same_terms(actual, expected)


def assert_same_terms(actual, expected):
    assert (actual.coefficients or {}).keys() == (expected.coefficients or {}).keys()
    for name, coefficient in (expected.coefficients or {}).items():
        assert vars(actual.coefficients[name]) == pytest.approx(vars(coefficient), abs=1e-5)
    for field in ("tie_score", "tie_se", "position_se"):
        assert getattr(actual, field) == pytest.approx(getattr(expected, field), abs=1e-4)
    if 1 < len(expected) <= MAX_EXACT_SIZE:
        pair = expected.items[0], expected.items[-1]
        assert actual.compare(*pair).se == pytest.approx(expected.compare(*pair).se, rel=1e-4)


def make_win(winner, loser, **fields):
    return {"winner": winner, "loser": loser, **fields}


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("shard_count", [1, 2, 5])
def test_every_event_shape_gives_the_estimate_under_random_partitioning(shard_count, estimator):
    rng = np.random.default_rng(shard_count)
    events = graphs.generate_mixed_events(rng)
    shards = InProcessShardGroup(shard_count, estimator=estimator, prior=0.5)
    shards.scatter_events(rng, events)
    expected = oracle.fit_scores(events, estimator, 0.5)
    assert oracle.compute_max_error(shards.solve_and_snapshot(), expected) < 1e-5


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("seed", [100, 103])
@pytest.mark.parametrize("graph", graphs.HARD_GRAPHS)
def test_converged_means_within_ten_times_tol(graph, seed, estimator):
    """Check cold and warm starts, pausing after random numbers of iterations."""
    rng = np.random.default_rng(seed)
    events, prior = graph(rng), 0.01 if seed % 2 else 1.0
    perturbation = [events[-1], {**events[0], "weight": events[0]["weight"] / 100}]
    expected_scores = [
        oracle.fit_scores(seen, estimator, prior) for seen in (events, events + perturbation)
    ]
    for tol in (1e-2, 1e-6):
        shards = InProcessShardGroup(3, estimator=estimator, prior=prior)
        for batch, expected in zip((events, perturbation), expected_scores, strict=True):
            shards.scatter_events(rng, batch)
            for _ in range(300):
                snapshot = shards.solve_and_snapshot(
                    tol=tol, max_iterations=int(rng.integers(1, 8))
                )
                if snapshot.convergence.converged:
                    break
            assert snapshot.convergence.converged
            assert oracle.compute_max_error(snapshot, expected) <= 10 * tol


@pytest.mark.parametrize("options", [{}, {"half_life": "30d"}, {"no_choice": True}], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_duplicates_retractions_and_marks_match_local_boards(seed, options):
    rng = np.random.default_rng(seed)
    events = [
        {**event, "id": n, "ts": 1e9 + rng.integers(400) * DAY, "board": "xyz"[rng.integers(3)]}
        for n, event in enumerate(graphs.generate_mixed_events(rng, 240, 150))
    ]
    events += [{**events[n], "retract": True} for n in rng.choice(240, 120)]
    events += [events[n] for n in rng.choice(len(events), 100)]
    events += [
        {"item": f"i{n % 20}", "hidden": bool(hidden), "ts": 1e9 + int(ts), "board": "x"}
        for n, (hidden, ts) in enumerate(rng.integers(2, size=(80, 2)))
    ]
    events = [events[n] for n in rng.permutation(len(events))]
    shards = InProcessShardGroup(
        3, {"y": ModelOptions.from_values(estimator="asr", prior=2)}, **options
    )
    for end in range(90, len(events) + 1, 90):
        shards.scatter_events(rng, events[end - 90 : end])
        if end % 180:
            shards = shards.restart_shards()
        assert_matches_local(shards, events[:end])


def test_an_early_retraction_cancels_later_events_on_other_shards():
    shards = InProcessShardGroup(3)
    shards.send_events(0, [make_win("a", "b", retract=True), make_win("c", "d")])
    assert shards.solve_and_snapshot().items == ["c", "d"]
    shards.send_events(1, [make_win("a", "b", weight=0.25)])
    assert shards.solve_and_snapshot().items == ["c", "d"]
    shards.send_events(2, [make_win("a", "b", weight=1.75)])
    expected = oracle.fit_scores([make_win("a", "b"), make_win("c", "d")], "asr-mle", 1)
    assert oracle.compute_max_error(shards.solve_and_snapshot(), expected) < 1e-5


def test_a_rejected_event_does_not_store_its_id():
    shards = InProcessShardGroup(2, half_life="1d")
    assert shards.send_events(0, [make_win("a", "b", id=7)]).rejections
    assert shards.send_events(1, [make_win("a", "b", id=7, ts=1e9)]).event_count == 1
    result = shards.send_events(
        0, [make_win("a", "b", id=7, ts=1e9), make_win("a", "b", id=7, ts=1e9, board="b")]
    )
    assert (result.event_count, result.duplicate_count, result.rejections) == (1, 1, [])


def test_an_event_rejected_by_max_items_does_not_store_its_id():
    shards = InProcessShardGroup(2, store=StoreOptions(max_items=3))
    shards.send_events(0, [make_win("a", "b")])
    events = [
        make_win("a", "c", id=1),
        make_win("a", "d", id=2),
        make_win("e", "f", id=3, board="new"),
    ]
    assert [rejection.index for rejection in shards.send_events(0, events).rejections] == [1, 2]
    applied = shards.send_events(1, events[:2])
    assert (applied.event_count, applied.duplicate_count) == (1, 1)
    assert shards.send_events(0, [make_win("b", "c", id=3, board="default")]).event_count == 1


def test_a_correction_and_a_conflict_are_recognised_on_any_shard():
    shards, correction = InProcessShardGroup(3), make_win("b", "a", id=1)
    events = [make_win("a", "b", id=1), make_win("a", "b", id=1, retract=True), correction]
    shards.send_events(0, events[:1])
    assert [r.reason for r in shards.send_events(1, [correction]).rejections] == ["conflict"]
    shards.send_events(2, events[1:2])
    shards = shards.restart_shards()
    assert shards.send_events(1, [correction]).event_count == 1
    assert [shards.send_events(shard, events).duplicate_count for shard in range(3)] == [3, 3, 3]
    expected = oracle.fit_scores([correction])
    assert oracle.compute_max_error(shards.solve_and_snapshot(), expected) < 1e-5


@pytest.mark.parametrize("options", [{}, {"half_life": 777.7}], ids=str)
@pytest.mark.parametrize(
    "shape", [{"winner": "a", "loser": "b"}, {"ranking": ["a", "b", "c"]}], ids=["pair", "sets"]
)
def test_a_huge_capped_event_is_retracted_exactly_from_another_shard(shape, options):
    shards, huge = InProcessShardGroup(3, **options), shape | {"weight": 1e15 / 7, "ts": 1e9 + 9000}
    events = [shape | {"weight": 300.1, "ts": 1e9 - n} for n in range(3)]
    events += [make_win("b", "a", weight=100.3, ts=1e9 + 7000)]
    shards.send_events(0, [events[0], huge], cap=1e9)
    shards.send_events(1, events[1:2])
    shards.solve_and_snapshot(max_iterations=2)
    shards.send_events(2, [*events[2:], huge | {"retract": True}], cap=1e9 + 8000)
    actual = shards.restart_shards().solve_and_snapshot(tol=1e-9)
    expected = solve_locally(shards.model, events).build_snapshot("default")
    for name in ("scores", "comparisons"):
        assert get_column(actual, name) == pytest.approx(get_column(expected, name))


def test_every_shard_changes_half_life_at_the_newest_time_of_any():
    shards = InProcessShardGroup(2, half_life="1d")
    shards.send_events(0, [make_win("a", "b", ts=1e9, weight=16)])
    shards.send_events(1, [make_win("b", "a", ts=1e9 + 2 * DAY, weight=2)])
    shards = shards.restart_shards(half_life="10d")
    shards.send_events(1, [make_win("b", "c", ts=1e9 + 12 * DAY)])
    expected = oracle.fit_scores(
        [make_win("a", "b", weight=2), make_win("b", "a"), make_win("b", "c")]
    )
    assert oracle.compute_max_error(shards.solve_and_snapshot(), expected) < 1e-5


@pytest.mark.parametrize("half_life", ["10d", None])
def test_a_shard_without_the_board_retracts_at_the_earlier_half_life(half_life):
    shards = InProcessShardGroup(2, half_life="1d")
    events = [make_win("a", "b", ts=1e9), make_win("a", "c", ts=1e9)]
    shards.send_events(0, [*events, make_win("x", "y", ts=1e9 + 2 * DAY)])
    shards = shards.restart_shards(half_life=half_life).restart_shards(added=1)
    for shard, event in enumerate(events, 1):
        shards.send_events(shard, [event | {"retract": True}])
    shards.send_events(
        1, [make_win("a", "b", ts=1e9 + 2 * DAY), make_win("a", "c", ts=1e9 + 2 * DAY)]
    )
    expected = oracle.fit_scores([make_win("a", "b"), make_win("a", "c"), make_win("x", "y")])
    assert oracle.compute_max_error(shards.restart_shards().solve_and_snapshot(), expected) < 1e-5


def test_counts_on_an_idle_shard_decay_with_the_clock_of_another():
    shards = InProcessShardGroup(2, half_life="1d")
    shards.send_events(0, [make_win("old", "older", ts=1e9, weight=8)])
    shards.send_events(1, [make_win("a", "b", ts=1e9 + 3 * DAY)])
    scores = get_column(shards.solve_and_snapshot(), "scores")
    assert scores["old"] == pytest.approx(scores["a"], abs=1e-6)
    shards.send_events(1, [make_win("a", "b", ts=1e9 + 5000 * DAY)])
    assert shards.solve_and_snapshot().items == ["a", "b"]


def test_the_coordinator_evicts_items_that_have_decayed_on_every_shard():
    rng, shards, events = np.random.default_rng(0), InProcessShardGroup(2, half_life="1d"), []
    for period in range(4):
        batch = [
            make_win(f"{period}.{n}", f"{period}.{n + 1}", ts=1e9 + period * 99 * DAY)
            for n in range(9000)
        ]
        shards.scatter_events(rng, batch[:-100])
        shards.solve_and_snapshot(max_iterations=1)
        shards.scatter_events(rng, batch[-100:])
        events += batch
    assert_matches_local(shards, events)
    assert shards.boards.get_sizes().items <= 2 * 9001


def test_a_board_with_only_marks_is_empty():
    shards = InProcessShardGroup(2)
    shards.send_events(1, [{"item": "a", "hidden": True}])
    snapshot = shards.solve_and_snapshot()
    assert (snapshot.items, snapshot.events, snapshot.convergence.converged) == ([], 1, True)
