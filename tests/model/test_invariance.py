"""Scores depend on the counts alone."""

import pickle

import numpy as np
import pytest

import streamrank
from tests import graphs, oracle
from tests.support import solve_events

OPTIONS = [
    {},
    {"estimator": "asr"},
    {"prior": 0.1, "set_prior": 0.2},
    {"estimator": "asr", "set_prior": 0.2, "no_choice": True},
    {"half_life": "1h"},
    {"half_life": "10m", "position_bias": True, "no_choice": True},
    {"prior": "auto"},
]


@pytest.mark.parametrize("estimator", ["asr", "asr-mle"])
@pytest.mark.parametrize("prior", [0, 0.3, 1])
def test_every_shape_matches_the_definition(estimator, prior):
    events = graphs.generate_mixed_events(np.random.default_rng(1))
    snapshot = solve_events(events, estimator=estimator, prior=prior)
    assert oracle.compute_max_error(snapshot, oracle.fit_scores(events, estimator, prior)) < 1e-7


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_order_batches_repeats_retractions_and_restores_change_nothing(options, seed):
    rng = np.random.default_rng(seed)
    events = graphs.generate_mixed_events(rng, 600, 60)
    for index, event in enumerate(events):
        event |= {"id": index, "ts": int(rng.integers(-30_000, 10_000))}
    kept, retracted = events[:400], events[400:]
    expected = solve_events(kept, **options)

    stream = events + kept[:50] + [{**event, "retract": True} for event in retracted * 2]
    stream = [stream[i] for i in rng.permutation(len(stream))]
    ranker = streamrank.Ranker(**options)
    while stream:
        size = rng.choice([1, 7, 200])
        batch, stream = stream[:size], stream[size:]
        ranker.update(batch)
        if rng.random() < 0.5:
            ranker.solve(max_iterations=2)
        if rng.random() < 0.2:
            ranker = pickle.loads(pickle.dumps(ranker))
    snapshot = ranker.solve(tol=1e-8)
    if "half_life" in options:  # a retracted event still advances the board's clock
        latest_event = {"winner": "x", "loser": "y", "ts": max(event["ts"] for event in events)}
        expected = solve_events([*kept, latest_event, {**latest_event, "retract": True}], **options)
    assert oracle.compute_max_error(snapshot, expected) < 1e-6
    assert snapshot.events == 800
    assert snapshot.components == expected.components
    for row in expected.top(None):
        assert snapshot[row.item].comparisons == pytest.approx(row.comparisons, abs=1e-9)


def test_rows_keep_their_counts_while_they_grow():
    """Grow a hub's row until it is reallocated many times and the arenas are repacked."""
    rng = np.random.default_rng(0)
    leaves = rng.integers(1, 30_000, 150_000)
    hub_won = rng.random(len(leaves)) < 0.5
    ranker = streamrank.Ranker(estimator="asr", prior=0)
    for batch in np.array_split(np.arange(len(leaves)), 40):
        ranker.update_pairs(leaves[batch] * ~hub_won[batch], leaves[batch] * hub_won[batch])
    all_leaves = np.arange(1, 30_000)
    ranker.update_pairs(np.r_[all_leaves, 0 * all_leaves], np.r_[0 * all_leaves, all_leaves])
    snapshot = ranker.solve()
    # On a tree, each weight ratio is the ratio of wins.
    wins, losses = (np.bincount(leaves[w], minlength=30_000) + 1 for w in (~hub_won, hub_won))
    ids = np.array(snapshot.items, int)
    expected = np.log(wins / losses)[ids]
    assert snapshot.scores - snapshot[0].score == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("options", [{"prior": "auto"}, {"position_bias": True}], ids=str)
def test_a_board_with_parameter_blocks_and_no_counts_converges(options):
    event = {"items": ["a", "b", "c"], "winner": "a"}
    snapshot = solve_events([event, {**event, "retract": True}], **options)
    assert (len(snapshot), snapshot.convergence.iterations) == (0, 0)
