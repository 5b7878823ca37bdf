"""Boards that are solved in one batch must not affect each other."""

import numpy as np
import pytest

from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_events
from tests import graphs, oracle
from tests.cluster.shards import InProcessShardGroup
from tests.pipeline.driver import TaskDriver, generate_games

# Its scores would exceed the floating-point range.
UNSOLVABLE = {"ranking": list(range(150)), "weight": 1e6, "board": "unsolvable"}
HEALTHY = {f"b{seed}": generate_games(200, 20, seed, board=f"b{seed}") for seed in range(50)}
EVENTS = [UNSOLVABLE, *(event for events in HEALTHY.values() for event in events)]


def load_boards(events, **options):
    boards = LocalBoardSet(ModelOptions.from_values(**options))
    boards.apply_events(decode_events(events, 1e9), strict=True)
    return boards


def load_shards(events):
    shards = InProcessShardGroup(2)
    for name in dict.fromkeys(event["board"] for event in events):
        shards.scatter_events(np.random.default_rng(0), [e for e in events if e["board"] == name])
    return shards.boards


def assert_same_solution(actual, expected):
    assert actual.convergence.converged == expected.convergence.converged
    assert len(actual.trace) == len(expected.trace) > 0
    assert actual.scores == pytest.approx(expected.scores, abs=1e-10)
    assert actual.prior == pytest.approx(expected.prior, abs=1e-10)
    assert actual.positions == pytest.approx(expected.positions, abs=1e-10)


@pytest.mark.parametrize("max_iterations", [4, None])
@pytest.mark.parametrize("load_events", [load_boards, load_shards])
def test_a_board_is_solved_independently_of_the_others_in_its_batch(load_events, max_iterations):
    batched = load_events(EVENTS)
    batched.solve_boards(batched.names, max_iterations=max_iterations)
    assert not batched.build_snapshot("unsolvable").convergence.converged
    for name in list(HEALTHY)[::7]:
        isolated = load_events(HEALTHY[name])
        isolated.solve_boards([name], max_iterations=max_iterations)
        batched[name].compute_standard_errors()
        isolated[name].compute_standard_errors()
        assert_same_solution(batched.build_snapshot(name), isolated.build_snapshot(name))
        assert batched.build_snapshot(name).se == pytest.approx(
            isolated.build_snapshot(name).se, rel=1e-9
        )


@pytest.mark.parametrize("options", [{}, {"prior": "auto", "position_bias": True}], ids=str)
def test_a_paused_board_resumes_unaffected_by_events_on_another(options):
    streams = {
        name: [
            {**event, "board": name}
            for event in graphs.generate_mixed_events(np.random.default_rng(seed))
        ]
        for seed, name in enumerate(["busy", "paused"])
    }
    more_events = generate_games(50, 5, board="busy")
    batched = load_boards([UNSOLVABLE, *streams["busy"], *streams["paused"]], **options)
    batched.solve_boards(batched.names, max_iterations=3)
    batched.apply_events(decode_events(more_events, 1e9))
    for name in ("busy", "paused"):
        batched.solve_boards([name])
    for name, events in streams.items():
        isolated = load_boards(events, **options)
        isolated.solve_boards([name], max_iterations=3)
        if name == "busy":
            isolated.apply_events(decode_events(more_events, 1e9))
        isolated.solve_boards([name])
        assert_same_solution(batched.build_snapshot(name), isolated.build_snapshot(name))


def test_an_unsolvable_board_is_not_solved_again_until_it_has_new_events():
    driver = TaskDriver()
    driver.ingest_values(EVENTS)
    for _ in range(100):
        driver.time += 1
        driver.publish_slice(idle=True)
    driver.run_until_idle()
    snapshots = driver.task.view.snapshots
    assert [name for name, s in snapshots.items() if not s.convergence.converged] == ["unsolvable"]
    assert oracle.compute_max_error(snapshots["b0"], oracle.fit_scores(HEALTHY["b0"])) < 1e-5
    trace = driver.boards["unsolvable"].trace
    assert trace[-1].iterations < 1000

    driver.task.republish_boards()
    driver.publish_final()
    assert driver.boards["unsolvable"].trace is trace

    driver.ingest_values(
        [{**UNSOLVABLE, "retract": True}, *generate_games(200, 20, board="unsolvable")]
    )
    driver.publish_final()
    assert driver.read_weights("unsolvable").convergence.converged


@pytest.mark.parametrize("load_events", [load_boards, load_shards])
def test_a_tolerance_below_rounding_error_stalls_the_solver(load_events):
    boards = load_events(generate_games(3000, 300))
    boards.solve_boards(boards.names, tol=1e-30, max_iterations=100_000)
    assert not boards["default"].needs_solving
    assert boards["default"].convergence.iterations < 20_000
