"""Features, teams and Davidson draws on shards match the reference and one process."""

import numpy as np
import pytest

from streamrank.cluster import boards as sharded_boards
from streamrank.config.model_options import ModelOptions
from streamrank.model import likelihood
from tests import oracle
from tests.cluster.shards import InProcessShardGroup
from tests.cluster.term_mixtures import fit_reference, generate_mixture
from tests.cluster.test_shards import DAY, assert_matches_local, make_win
from tests.model.term_support import compute_error, get_parameters, simulate_events

ALL_TERMS = {"features": ["x", "y"], "tie_model": "davidson"}


@pytest.mark.parametrize("seed", range(12))
def test_random_mixtures_match_the_reference(reference_model, monkeypatch, seed):
    if seed >= 6:  # use conjugate gradients, as a large board does
        monkeypatch.setattr(likelihood, "MAX_MATRIX_SIZE", 0)
    events, options = generate_mixture(seed)
    shards = InProcessShardGroup([2, 3, 40][seed % 3], **options)
    shards.scatter_events(np.random.default_rng(seed), events)
    expected = fit_reference(reference_model, events, **options)
    assert compute_error(shards.solve_and_snapshot(), expected) < 1e-5


@pytest.mark.parametrize("tol", [1e-2, 1e-6])
def test_converged_means_within_ten_times_tol_after_pauses(monkeypatch, tol):
    monkeypatch.setattr(likelihood, "MAX_MATRIX_SIZE", 0)
    rng, (events, options) = np.random.default_rng(0), generate_mixture(10)
    shards = InProcessShardGroup(3, **options)
    for start, end in ((0, 290), (290, 300)):
        shards.scatter_events(rng, events[start:end])
        for _ in range(300):
            snapshot = shards.solve_and_snapshot(tol=tol, max_iterations=1)
            if snapshot.convergence.converged:
                break
        assert compute_error(snapshot, oracle.fit_term_model(events[:end], **options)) <= 10 * tol


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_model": "davidson", "half_life": "30d"},
        {"features": ["x", "y"], "no_choice": True},
        {"position_bias": True, "prior": "auto"},
        ALL_TERMS | {"position_bias": True, "prior": "auto", "half_life": "30d"},
    ],
    ids=str,
)
def test_retractions_duplicates_board_lists_and_restarts_match_one_process(monkeypatch, options):
    monkeypatch.setattr(sharded_boards, "CHUNK_ROWS", 500)
    rng, board_lists = np.random.default_rng(0), ["all", ["all", "code"], ["code", "plain"]]
    events = simulate_events(0, 200, 7, ["x", "y"], team_size=2, max_sides=3)
    events = [
        event | {"id": index, "ts": 1e9 + rng.integers(90) * DAY, "board": board_lists[index % 3]}
        for index, event in enumerate(events + events[:100])  # equal rows reach several shards
    ]
    events += [events[index] | {"retract": True} for index in rng.permutation(300)[:100]]
    events += [events[index] for index in rng.permutation(400)[:50]]
    events = [events[index] for index in rng.permutation(450)]
    shards = InProcessShardGroup(2, {"plain": ModelOptions.from_values(prior=2)}, **options)
    for end in (150, 300, 450):
        if end == 300:
            shards = shards.restart_shards(added=1)
        shards.scatter_events(rng, events[end - 150 : end])
        assert_matches_local(shards, events[:end])


def test_a_shard_with_only_pairs_and_rankings_joins_a_board_with_teams():
    pairs = [make_win(f"p{item}", f"p{(3 * item + 1) % 20}") for item in range(20)]
    rankings = [{"ranking": [f"p{item}" for item in range(20)][::step]} for step in (1, -1, 1)]
    teams = simulate_events(1, 40, 10, team_size=2)
    shards = InProcessShardGroup(4, prior="auto")
    shards.send_events(0, pairs + rankings)
    shards.send_events(1, pairs[:9])
    assert_matches_local(shards, pairs + rankings + pairs[:9])
    shards.send_events(2, teams)
    assert_matches_local(shards, pairs + rankings + pairs[:9] + teams)


def test_a_huge_team_game_is_retracted_exactly_from_another_shard():
    games = [
        {"teams": [["a", "b"], ["c", "d"]], "ranks": ranks, "weight": 300.1}
        for ranks in ([1, 2], [1, 1], [2, 1], [1, 2])
    ]
    huge = [game | {"weight": 1e15 / 7} for game in games[:2]]
    swapped = [{**g, "teams": [["d", "c"], ["b", "a"]], "ranks": g["ranks"][::-1]} for g in huge]
    shards = InProcessShardGroup(2, tie_model="davidson")
    shards.send_events(0, games + huge)
    shards.send_events(1, [game | {"retract": True} for game in swapped])
    expected = oracle.fit_term_model(games, tie_model="davidson")
    assert compute_error(shards.solve_and_snapshot(tol=1e-9), expected) < 1e-7


@pytest.mark.parametrize("teams", [[["a"], ["b"]], [["a", "b"], ["c", "d"]]])
def test_draws_count_in_se_when_their_half_wins_move_to_another_shard(teams):
    draw, win, loss = ({"teams": teams, "ranks": ranks} for ranks in ([1, 1], [1, 2], [2, 1]))
    batches = [draw] * 4, [win, loss] * 3, [draw | {"retract": True}]
    shards = InProcessShardGroup(3)
    for shard, events in enumerate(batches):
        shards.send_events(shard, events)
    assert_matches_local(shards, [event for events in batches for event in events])


def test_every_parameter_survives_a_restart():
    events, options = generate_mixture(0)
    shards = InProcessShardGroup(2, **options | {"position_bias": True, "prior": "auto"})
    shards.scatter_events(np.random.default_rng(0), events)
    expected = shards.solve_and_snapshot()
    restored = shards.restart_shards(added=1).boards.build_snapshot("default")
    assert get_parameters(restored) == pytest.approx(get_parameters(expected), abs=1e-12)
    assert restored.prior == expected.prior


def test_identification_uses_the_events_of_all_shards():
    """`x` is constant on the first shard only, and `y` on both."""
    events = simulate_events(2, 200, 8, ["x"])
    for index, event in enumerate(events):
        values = [value * (index >= 100) for value in event["features"]["x"]]
        event["features"] = {"x": values, "y": [2] * len(values)}
    shards = InProcessShardGroup(2, features=["x", "y"])
    shards.send_events(0, events[:100])
    shards.send_events(1, events[100:])
    assert_matches_local(shards, events)
    coefficients = shards.boards.build_snapshot("default").coefficients
    assert (coefficients["x"].identified, coefficients["y"].identified) == (True, False)


def test_a_board_is_empty_after_every_event_is_retracted():
    events, options = generate_mixture(0, 30)
    shards = InProcessShardGroup(2, **options)
    shards.send_events(0, events)
    shards.solve_and_snapshot()
    shards.send_events(1, [event | {"retract": True} for event in events])
    snapshot = shards.solve_and_snapshot()
    assert snapshot.convergence.converged and not snapshot.items
    assert set(get_parameters(snapshot).values()) == {0}
