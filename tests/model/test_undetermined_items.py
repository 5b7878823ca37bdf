"""Items with a huge variance must not inflate the `se` of the others."""

import numpy as np
import pytest

from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_events
from streamrank.model.uncertainty import estimate_standard_errors
from tests.cluster.shards import InProcessShardGroup
from tests.pipeline.driver import generate_games


def make_ranking(item_count, weight):
    return {"ranking": [f"r{index}" for index in range(item_count)], "weight": weight}


def compute_se(events, exact_size, shard_count=0, **options):
    if shard_count:
        shards = InProcessShardGroup(shard_count, **options)
        shards.scatter_events(np.random.default_rng(0), events)
        boards = shards.boards
    else:
        boards = LocalBoardSet(ModelOptions.from_values(**options))
        boards.apply_events(decode_events(events, 1e9), strict=True)
    boards.solve_boards(boards.names)
    nodes, inputs = boards["default"].build_covariance_input()
    boards["default"].set_standard_errors(nodes, estimate_standard_errors(inputs, exact_size))
    snapshot = boards.build_snapshot("default")
    return dict(zip(snapshot.items, snapshot.se.tolist(), strict=True))


@pytest.mark.parametrize("shard_count", [0, 2])
@pytest.mark.parametrize(("exact_size", "tolerance"), [(1500, 1e-4), (0, 0.1)])
@pytest.mark.parametrize("item_count", [2, 4])
def test_undetermined_items_leave_the_others_se_unchanged(
    item_count, exact_size, tolerance, shard_count
):
    events = generate_games(2400, 300)
    expected = compute_se(events, 1500)
    actual = compute_se([*events, make_ranking(item_count, 1e12)], exact_size, shard_count)
    assert {item: actual[item] for item in expected} == pytest.approx(expected, rel=tolerance)
    assert actual["r0"] > 100


@pytest.mark.parametrize(("exact_size", "shard_count"), [(2000, 0), (0, 0), (0, 2)])
def test_a_high_weight_ranking_among_2000_items_keeps_the_median_se(exact_size, shard_count):
    """Separate one item's opponents so far that its comparisons carry no information."""
    events = generate_games(16_000, 2000, seed=1)
    items = np.random.default_rng(1).choice(2000, 100, replace=False).tolist()
    expected = list(compute_se(events, 0).values())
    events.append({"ranking": items, "weight": 1000})
    actual = list(compute_se(events, exact_size, shard_count).values())
    assert max(actual) > 1000
    assert np.median(actual) == pytest.approx(np.median(expected), rel=0.05)


@pytest.mark.parametrize("exact_size", [1500, 0])
def test_an_item_with_almost_no_information_leaves_the_others_se_unchanged(exact_size):
    """Add an item whose wins cancel its loss and the prior, so any score up to r0's fits."""
    events = [*generate_games(2400, 300), make_ranking(100, 1000)]
    expected = compute_se(events, 1500)
    events += [{"winner": "x", "loser": "r0", "weight": 2}, {"winner": "r99", "loser": "x"}]
    actual = compute_se(events, exact_size)
    assert actual["x"] > 100
    assert [actual[str(item)] for item in range(300)] == pytest.approx(
        [expected[str(item)] for item in range(300)], rel=0.15
    )


@pytest.mark.parametrize("prior", [1, 0.01])
def test_items_with_one_comparison_are_included_in_the_mean(reference, prior):
    events = [{**event, "weight": 1e4} for event in generate_games(300, 10)]
    events += [{"winner": "newcomer", "loser": "0"}, {"winner": "a", "loser": "b"}]
    fit = reference.fit(events, with_se=True, prior=prior)
    expected = {item: se for item, (_, se) in fit.items()}
    assert compute_se(events, 1500, prior=prior) == pytest.approx(expected, rel=1e-4)


def test_a_board_of_only_undetermined_items_has_the_se_of_their_difference():
    # With n wins and loss probability q, the difference has variance 1 / (n·q) = 1 / prior.
    se = compute_se([make_ranking(2, 1e9)], 1500)
    assert se == pytest.approx({"r0": 0.5, "r1": 0.5}, rel=1e-3)
