"""`position_bias` and prior="auto" on shards give the estimate of one process."""

from collections import Counter

import numpy as np
import pytest

from streamrank.cluster import boards as sharded_boards
from streamrank.config.model_options import ModelOptions
from tests import graphs
from tests.cluster.shards import InProcessShardGroup
from tests.cluster.test_shards import DAY, assert_matches_local, make_win, solve_locally
from tests.pairwise_support import assert_same_fit, generate_events
from tests.slate_simulation import sample_slates

RECOMMENDER_OPTIONS = {"no_choice": True, "position_bias": True, "prior": "auto"}


def generate_impressions(rng, count=1500, item_count=40, slot_count=6, order_noise=np.inf):
    """Generate slates with position bias. A small `order_noise` sorts them by score."""
    scores, events = rng.normal(size=item_count), []
    for _ in range(count):
        shown = rng.choice(item_count, slot_count, replace=False)
        if order_noise < np.inf:
            shown = shown[np.argsort(rng.normal(-scores[shown], order_noise))]
        strengths = np.append(np.exp(scores[shown]) / np.arange(1, slot_count + 1), 8.0)
        items = [f"sku-{item}" for item in shown]
        winner = [*items, None][rng.choice(slot_count + 1, p=strengths / strengths.sum())]
        events.append({"items": items, "winner": winner, "ts": 1e9 + rng.uniform(0, 40 * DAY)})
    return events


@pytest.mark.parametrize("max_set_members", [None, 0])
@pytest.mark.parametrize("order_noise", [np.inf, 0.1])
def test_the_recommender_options_match_one_process(order_noise, max_set_members):
    rng = np.random.default_rng(0)
    events = generate_impressions(rng, order_noise=order_noise)
    options = RECOMMENDER_OPTIONS | {"half_life": "14d", "max_set_members": max_set_members}
    shards = InProcessShardGroup(3, **options)
    shards.scatter_events(rng, events)
    assert_matches_local(shards, events)


@pytest.mark.parametrize(
    "options",
    [
        {"position_bias": True},
        {"prior": "auto"},
        {"prior": "auto", "estimator": "asr"},
        RECOMMENDER_OPTIONS | {"half_life": "30d"},
    ],
    ids=str,
)
def test_boards_with_and_without_blocks_match_after_retractions_and_restarts(options):
    rng = np.random.default_rng(1)
    events = graphs.generate_mixed_events(rng, 400) + generate_events(1, count=40)
    events = [
        event | {"ts": 1e9 + rng.integers(90) * DAY, "board": "xyz"[rng.integers(3)]}
        for event in events
    ]
    events += [events[index] | {"retract": True} for index in rng.permutation(440)[:100]]
    shards = InProcessShardGroup(2, {"y": ModelOptions.from_values(prior=2)}, **options)
    for end in (270, 540):
        shards = shards.restart_shards(added=1)
        shards.scatter_events(rng, events[end - 270 : end])
        assert_matches_local(shards, events[:end])


@pytest.mark.parametrize("chunk_pairs", [7, 10**6])
def test_the_prior_is_exact_when_every_shard_has_a_part_of_each_pair(monkeypatch, chunk_pairs):
    monkeypatch.setattr(sharded_boards, "CHUNK_ROWS", chunk_pairs)
    rng = np.random.default_rng(2)
    events = [
        make_win(*[item, item + 1][:: rng.choice([1, -1], p=[0.7, 0.3])])
        for item in rng.integers(30, size=400).tolist()
    ]
    shards = InProcessShardGroup(4, prior="auto")
    shards.scatter_events(rng, events)
    assert_matches_local(shards, events)


@pytest.mark.parametrize("tie_model", ["half", "davidson"])
def test_the_prior_under_matchmaking_matches_one_process(tie_model):
    rng = np.random.default_rng(4)
    pairs = sample_slates(rng, 100, 60_000, 2, is_similar=True)
    is_upset = (pairs / 25 + rng.gumbel(size=pairs.shape)).argmax(axis=1) == 0
    counts = Counter(map(tuple, np.where(is_upset[:, None], pairs, pairs[:, ::-1]).tolist()))
    events = [make_win(*pair) | {"weight": count} for pair, count in counts.items()]
    shards = InProcessShardGroup(3, prior="auto", tie_model=tie_model)
    shards.scatter_events(rng, events)
    assert_matches_local(shards, events)
    assert shards.boards.build_snapshot("default").prior < 0.2


@pytest.mark.parametrize("tol", [1e-2, 1e-4])
def test_converged_bounds_the_error_of_the_scores_and_of_the_blocks(tol):
    rng = np.random.default_rng(3)
    events = generate_impressions(rng, order_noise=0.1)
    shards = InProcessShardGroup(3, **RECOMMENDER_OPTIONS)
    shards.scatter_events(rng, events)
    for _ in range(300):
        if (actual := shards.solve_and_snapshot(tol=tol, max_iterations=3)).convergence.converged:
            break
    expected = solve_locally(shards.model, events).build_snapshot("default")
    assert actual.convergence.converged
    assert_same_fit(actual, expected, 10 * tol)
    assert actual.prior == pytest.approx(expected.prior, rel=10 * tol)


def test_the_multipliers_and_the_prior_survive_a_restart():
    rng, shards = np.random.default_rng(4), InProcessShardGroup(2, **RECOMMENDER_OPTIONS)
    shards.scatter_events(rng, generate_impressions(rng))
    expected = shards.solve_and_snapshot(tol=1e-8)
    restored = shards.restart_shards(added=1).boards.build_snapshot("default")
    assert_same_fit(restored, expected)
    assert restored.prior == pytest.approx(expected.prior, rel=1e-6)


def test_the_multipliers_and_the_prior_are_reset_after_every_event_is_retracted():
    events = generate_impressions(np.random.default_rng(5), 100)
    shards = InProcessShardGroup(2, **RECOMMENDER_OPTIONS)
    shards.send_events(0, events)
    assert shards.solve_and_snapshot().prior != 1
    shards.send_events(1, [event | {"retract": True} for event in events])
    snapshot = shards.solve_and_snapshot()
    assert (snapshot.prior, set(snapshot.positions), snapshot.no_choice_score) == (1, {1}, 0)


def test_no_choice_score_is_reset_after_every_slate_is_retracted():
    slates = [{"items": ["a", "b"], "winner": winner} for winner in ("a", None, None, None)]
    events = [*slates, make_win("a", "b")]
    shards = InProcessShardGroup(2, no_choice=True)
    shards.send_events(0, events)
    assert shards.solve_and_snapshot().no_choice_score > 1
    retractions = [slate | {"retract": True} for slate in slates]
    shards.send_events(1, retractions)
    assert_matches_local(shards, events + retractions)
    assert shards.boards.build_snapshot("default").no_choice_score == 0
