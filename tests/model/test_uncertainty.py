"""Standard errors and comparisons against a dense sandwich, published fits and simulation."""

import csv
import gzip
import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import streamrank
from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.model.uncertainty import estimate_uncertainty
from tests import choice_simulation, covariance_oracle, graphs
from tests.slate_simulation import sample_slates
from tests.support import apply_events, make_wins, solve_board, solve_events
from tests.term_simulation import Scenario, generate_games, measure_coverage

SCENARIOS = [
    Scenario(draws="half"),
    Scenario(draws="half", position_bias=True),
    Scenario(draws="davidson"),
    Scenario(feature_count=3, draws="half"),
    Scenario(2, 2, "davidson", position_bias=True),
    Scenario(2, 0, "half"),
    Scenario(2, 3, position_bias=True, side_count=3),
    Scenario(position_bias=True, side_count=5),
]


def generate_scenario(scenario, item_count=20, event_count=1500):
    rng = np.random.default_rng(0)
    return generate_games(rng, rng.normal(size=item_count) * 0.6, scenario, event_count)


def get_gap_errors(snapshot):
    indices = np.arange(len(snapshot))
    return np.array([snapshot.compute_gap_errors(indices, index) for index in indices])


def get_other_errors(snapshot):
    errors = {("feature", name): value.se for name, value in snapshot.coefficients.items()}
    errors |= {("slot", i): se for i, se in enumerate(snapshot.position_se or ()) if i}
    return errors | ({} if snapshot.tie_score is None else {covariance_oracle.TIE: snapshot.tie_se})


def assert_matches_sandwich(snapshot, events, tolerance=1e-5):
    expected = covariance_oracle.compute_errors(events, snapshot)
    expected.other_se.pop(covariance_oracle.NO_CHOICE, None)
    assert snapshot.se == pytest.approx(expected.se, rel=tolerance)
    assert get_other_errors(snapshot) == pytest.approx(expected.other_se, rel=tolerance)
    np.testing.assert_allclose(get_gap_errors(snapshot), expected.gap_se, tolerance, 1e-7)


def create_solved_board(events, **options):
    boards = LocalBoardSet(ModelOptions.from_values(**options))
    apply_events(boards, events)
    solve_board(boards)
    return boards["default"]


def build_snapshot(board, exact_size, **changes):
    nodes, inputs = board.build_covariance_input()
    board.set_uncertainty(nodes, estimate_uncertainty(replace(inputs, **changes), exact_size))
    return board.build_snapshot()


@pytest.mark.parametrize("prior", [0, 1])
@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_errors_match_a_dense_sandwich(scenario, prior):
    events = generate_scenario(scenario, event_count=600)
    assert_matches_sandwich(solve_events(events, True, prior=prior, **scenario.options), events)


@pytest.mark.parametrize("prior", [0, 1])
def test_errors_of_unequal_teams_and_plain_pairs_match_a_dense_sandwich(prior):
    events = generate_scenario(Scenario(2, draws="half"), event_count=400)
    events = [event | {"teams": [event["teams"][0], event["teams"][1][:1]]} for event in events]
    events += generate_scenario(Scenario(draws="half"), event_count=400)
    assert_matches_sandwich(solve_events(events, True, prior=prior), events)


def test_errors_of_slates_account_for_more_slots_than_one_product_has_lanes():
    rng = np.random.default_rng(0)
    events = choice_simulation.generate_clicks(rng, rng.normal(size=400), np.ones(18), 3000)
    events += [event | {"winner": event["items"][i % 18]} for i, event in enumerate(events)]
    assert_matches_sandwich(
        solve_events(events, True, no_choice=True, position_bias=True), events, 1e-4
    )


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_sampled_errors_are_near_the_exact_ones(scenario):
    board = create_solved_board(generate_scenario(scenario, 150, 3000), **scenario.options)
    sampled, exact = build_snapshot(board, 0), build_snapshot(board, 150)
    assert np.percentile(abs(sampled.se / exact.se - 1), 95) < 0.1
    assert get_other_errors(sampled) == pytest.approx(get_other_errors(exact), rel=2e-3)
    is_pair = ~np.eye(150, dtype=bool)
    ratios = get_gap_errors(sampled)[is_pair] / get_gap_errors(exact)[is_pair]
    assert np.percentile(abs(ratios - 1), 95) < 0.1


def generate_banded_games(rng, item_count, width):
    first = rng.integers(item_count - width, size=40 * item_count)
    pairs = rng.permuted(np.c_[first, first + rng.integers(1, width + 1, len(first))], axis=1)
    return [{"winner": winner, "loser": loser, "weight": 5} for winner, loser in pairs.tolist()]


@pytest.mark.parametrize("exact_size", [0, 1500])
def test_the_low_rank_covariance_has_the_correlations_of_a_ladder(exact_size):
    board = create_solved_board(
        generate_banded_games(np.random.default_rng(0), 1000, 20), prior=0.01
    )
    sampled = build_snapshot(board, exact_size, max_covariance_bytes=0)
    exact = build_snapshot(board, 1000)
    assert sampled.covariance.nbytes <= 72 * 1000 < exact.covariance.nbytes
    for distance in (1, 100, 900):
        pairs = [(item, item + distance) for item in range(30, 970 - distance, 3)]
        ratios = np.array([sampled.compare(*pair).se / exact.compare(*pair).se for pair in pairs])
        assert np.percentile(abs(ratios - 1), 95) < 0.15, distance
    assert np.hypot(exact[100].se, exact[101].se) > 1.5 * exact.compare(100, 101).se


def test_a_large_board_without_correlations_keeps_no_covariance_arrays():
    winners, offsets = np.random.default_rng(0).integers(1, 20_000, (2, 200_000))
    ranker = streamrank.Ranker()
    ranker.update_pairs(winners, (winners + offsets) % 20_000)
    snapshot = ranker.solve(with_se=True)
    assert snapshot.covariance.nbytes == 0
    assert snapshot.compare(1, 2).se == pytest.approx(np.hypot(snapshot[1].se, snapshot[2].se))


def test_the_covariance_follows_its_items_when_others_are_hidden_or_added():
    events = graphs.generate_mixed_events(np.random.default_rng(0))
    ranker = streamrank.Ranker()
    ranker.update(events)
    before = ranker.solve(with_se=True)
    hidden, first, second = before.items[0], *before.items[-2:]
    ranker.update([{"item": hidden, "hidden": True}, *make_wins("new", first)])
    after = ranker.solve(with_se=False)
    assert after.compare(first, second).se == before.compare(first, second).se
    assert after.compare(first, "new").se is None


@pytest.mark.parametrize(("exact_size", "tolerance"), [(20, 1e-5), (0, 0.15)])
def test_redundant_features_have_no_errors_and_leave_the_others_unchanged(exact_size, tolerance):
    scenario = Scenario(feature_count=2, draws="half")
    events = generate_scenario(scenario)
    expected = solve_events(events, True, **scenario.options)
    for event in events:
        event["features"] |= {"copy": event["features"]["f0"], "constant": [3, 3]}
    board = create_solved_board(events, features=["f0", "f1", "copy", "constant"])
    snapshot = build_snapshot(board, exact_size)
    assert snapshot.se == pytest.approx(expected.se, rel=tolerance)
    expected_se = pytest.approx(expected.coefficients["f1"].se, rel=2e-3)
    assert [value.se for value in snapshot.coefficients.values()] == [None, expected_se, None, None]


@pytest.mark.parametrize("estimator", ["asr-mle", "asr"])
def test_draws_reduce_the_variance_of_two_items_to_that_of_their_results(estimator):
    events = [*make_wins("a", "b", 40), *make_wins("b", "a", 25)]
    events += [{"items": ["a", "b"], "tie": True}] * 35
    results = np.repeat([1, 0, 0.5], [40, 25, 35])
    expected = results.std() / 10 / (results.mean() * (1 - results.mean()))  # the delta method
    snapshot = solve_events(events, True, prior=0, estimator=estimator)
    assert snapshot.compare("a", "b").se == pytest.approx(expected, rel=1e-6)


def read_matches(path, first, second):
    with open(path, newline="") as file:
        return [
            {"items": [row[first], row[second]], "weight": int(row["weight"])}
            | ({"tie": True} if row["winner"] == "tie" else {"winner": row[row["winner"]]})
            for row in csv.DictReader(file)
        ]


def test_errors_match_the_published_ones(data):
    events = read_matches(data / "pudding.csv", "first", "second")
    assert solve_events(events, True, prior=0, tie_model="davidson").tie_se == pytest.approx(
        0.0825, abs=5e-5
    )
    events = read_matches(data / "baseball.csv", "home", "away")
    snapshot = solve_events(events, True, prior=0, position_bias=True)
    assert snapshot.position_se == pytest.approx((0, 0.1309), abs=5e-5)


def test_compare_separates_22_adjacent_pairs_of_the_arena(data):
    with gzip.open(data / "arena.jsonl.gz") as lines:
        events = list(map(json.loads, lines))
    snapshot = solve_events(events, True)
    assert_matches_sandwich(snapshot, events)
    comparisons = [snapshot.compare(a.item, b.item) for a, b in pairwise(snapshot.top(None))]
    assert sum(comparison.probability > 0.975 for comparison in comparisons) == 22


@pytest.mark.parametrize(
    "scenario",
    [Scenario(1, 3), Scenario(1, 3, "half"), Scenario(2, 2, "davidson", position_bias=True)],
    ids=str,
)
def test_intervals_have_95_percent_coverage(scenario):
    coverages = measure_coverage(scenario, range(200), item_count=10, event_count=600)
    assert all(0.93 <= coverage <= 0.97 for coverage in coverages.values()), coverages


def test_slates_from_a_narrow_range_of_items_have_95_percent_coverage_under_the_prior():
    """The scores are independent of the slates, as the prior assumes. See docs/uncertainty.md."""
    is_covered = []
    for rng in map(np.random.default_rng, range(4)):
        scores, slates = rng.normal(size=300), sample_slates(rng, 300, 15_000, 10, True)
        orders = choice_simulation.sample_rankings(rng, scores, slates).tolist()
        snapshot = solve_events([{"items": order, "winner": order[0]} for order in orders], True)
        is_covered += list(
            abs(choice_simulation.compute_errors(snapshot, scores)) < 1.96 * snapshot.se
        )
    assert 0.93 <= np.mean(is_covered) <= 0.97
