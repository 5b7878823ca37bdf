"""A long ranking is stored once, and gives the estimate of its expansion to sets."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import streamrank
from streamrank.boards import LocalBoardSet
from streamrank.boards.state_validation import InvalidStateError
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_events
from streamrank.model.compact_chain import CompactChain
from streamrank.model.lanes import LANES
from streamrank.model.uncertainty import estimate_standard_errors
from tests import oracle
from tests.cluster.shards import NOW, InProcessShardGroup

ESTIMATORS = ["asr", "asr-mle"]


def generate_rankings(seed, count=24, item_count=45, size=30, **fields):
    """Generate full rankings, rankings with ties, partial rankings and multi-click slates."""
    rng, events = np.random.default_rng(seed), []
    for index in range(count):
        items = rng.choice(item_count, size, replace=False)
        order = list(map(str, items[np.argsort(items / 15 - rng.gumbel(size=size))]))
        items = list(map(str, items))
        shapes = [
            {"ranking": order},
            {"ranking": [order[0], order[1:4], *order[4:-4], order[-4:-1], order[-1]]},
            {"ranking": [order[:2], *order[2:14]], "items": items},
            {"winner": order[:16], "items": items, "weight": 0.5},
        ]
        events.append({"weight": 1 + index % 3, "ts": 1e9 + index} | shapes[index % 4] | fields)
    return events


def retract(events):
    return [event | {"retract": True} for event in events]


def create_boards(events, **options):
    boards = LocalBoardSet(ModelOptions.from_values(**options))
    assert not boards.apply_events(decode_events(events, NOW)).rejections
    return boards


def create_expanded_boards(events, **options):
    """Create boards that store every ranking as sets, as checkpoint format 1 does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelOptions, "requires_sets", True)
        boards = create_boards(events, **options)
    assert boards["default"].record["last_ranking"] < 0
    return boards


def solve_board(boards):
    boards.solve_boards(["default"], 1e-9)
    boards["default"].compute_standard_errors()
    snapshot = boards.build_snapshot("default")
    assert snapshot.convergence.converged
    return snapshot


@pytest.mark.parametrize("prior", [0, 0.01, 1])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_scores_match_the_dense_estimate(estimator, prior):
    events = [*generate_rankings(0), {"items": list(map(str, range(80))), "tie": True}]
    snapshot = solve_board(create_boards(events, estimator=estimator, prior=prior))
    assert oracle.compute_max_error(snapshot, oracle.fit_scores(events, estimator, prior)) < 1e-7


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"estimator": "asr", "no_choice": True},
        {"half_life": 2},
        {"prior": "auto"},
        {"position_bias": True},
        {"position_bias": True, "no_choice": True, "prior": "auto", "half_life": 20},
    ],
    ids=str,
)
def test_every_output_equals_that_of_the_expanded_sets(options):
    events = [*generate_rankings(1), {"item": "3", "hidden": True}]
    events += retract(generate_rankings(2, 2))  # unmatched
    boards, expanded = create_boards(events, **options), create_expanded_boards(events, **options)
    assert 4 * boards["default"].entry_count < expanded["default"].entry_count
    boards = LocalBoardSet.from_state(boards.export_state(), ModelOptions.from_values(**options))
    actual, expected = solve_board(boards), solve_board(expanded)
    assert actual.items == expected.items
    for field in ("scores", "se", "comparisons", "prior", "positions", "no_choice_score"):
        assert getattr(actual, field) == pytest.approx(getattr(expected, field), abs=1e-6), field
    batch = decode_events(generate_rankings(3, 8), NOW)
    actual, expected = boards.apply_events(batch), expanded.apply_events(batch)
    for field in ("log_loss", "hit_weight", "predicted_weight"):
        assert getattr(actual, field) == pytest.approx(getattr(expected, field)), field


@pytest.mark.parametrize("power", [0, 1, 2])
def test_matrix_operations_agree_with_the_expanded_matrix(power):
    events, rng = generate_rankings(4), np.random.default_rng(0)
    weights = np.exp(rng.normal(size=45))
    matrix, expanded = (
        replace(boards["default"].build_covariance_input()[1], weights=weights).build_matrix(power)
        for boards in (create_boards(events), create_expanded_boards(events))
    )
    expected, vectors = expanded.to_dense(), rng.normal(size=(45, LANES))
    matrix.multiply_vectors(vectors, product := np.empty_like(vectors))
    assert matrix.to_dense() == pytest.approx(expected)
    assert matrix.compute_diagonal() == pytest.approx(expected.diagonal())
    assert product == pytest.approx(expected @ vectors)
    noise = np.hstack([matrix.sample_noise(rng) for _ in range(1000)])
    whitened = np.linalg.solve(np.linalg.cholesky(expected), noise)
    assert abs(np.cov(whitened) - np.eye(45)).max() < 0.05


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_race_of_50000_is_solved_in_linear_memory(estimator):
    size = 50_000
    boards = create_boards([{"ranking": list(range(size))}], estimator=estimator)
    snapshot = solve_board(boards)
    assert boards["default"].entry_count == size + 1 and boards["default"].store.nbytes < 500 * size
    assert (snapshot.se > 0).all()
    weights = np.exp(snapshot.scores)
    suffixes = weights[::-1].cumsum()[::-1]
    is_mle = estimator == "asr-mle"
    totals, anchor_totals = (suffixes, 1 + weights) if is_mle else (np.arange(size, 0, -1), 2)
    inflow = suffixes / totals + 1 / anchor_totals
    assert weights * ((1 / totals).cumsum() + 1 / anchor_totals) == pytest.approx(inflow, rel=1e-6)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_sampled_standard_errors_of_a_race_match_the_exact_ones(estimator):
    boards = create_boards([{"ranking": list(range(500))}], estimator=estimator)
    expected = solve_board(boards).se
    actual = estimate_standard_errors(boards["default"].build_covariance_input()[1], exact_size=0)
    assert np.quantile(abs(actual / expected - 1), 0.95) < 0.07


@pytest.mark.parametrize(("size", "weight", "prior"), [(50, 1e3, 1), (30, 1e4, 1), (700, 1, 0.01)])
def test_a_nearly_deterministic_order_converges(size, weight, prior):
    boards = create_boards([{"ranking": list(range(size)), "weight": weight}], prior=prior)
    boards.solve_boards(["default"], max_iterations=600)
    assert boards["default"].convergence.converged


def test_a_large_tie_has_a_chain_of_linear_size_and_can_be_retracted_in_any_order():
    items = list(range(20_000))
    boards = create_boards([{"items": items, "tie": True, "weight": 2}], prior=0)
    boards.apply_events(decode_events(retract([{"items": items[::-1], "tie": True}]), NOW))
    counts = boards["default"].copy_effective_counts(boards["default"].get_counted_nodes())
    assert counts.set_wins == pytest.approx(1 / len(items))
    assert len(CompactChain(counts, len(items)).winners) == 2 * len(items)
    assert abs(solve_board(boards).scores).max() < 1e-9


def test_without_a_prior_the_items_that_only_win_or_only_lose_are_reported():
    middle = list(range(30))
    events = [{"ranking": ["first", *order, "last"]} for order in (middle, middle[::-1])]
    with pytest.raises(streamrank.DisconnectedError, match="items and 'first', 'last'"):
        solve_board(create_boards(events, prior=0))


def test_retraction_cancels_a_ranking_and_compaction_frees_it():
    kept, removed = generate_rankings(5, 8), generate_rankings(6, 200, weight=1e12)
    reordered = [e | {"items": e["items"][::-1]} if "items" in e else e for e in removed]
    boards = create_boards([*retract(reordered[:50]), *kept, *removed, *retract(reordered[50:])])
    assert oracle.compute_max_error(solve_board(boards), oracle.fit_scores(kept)) < 1e-7
    boards.apply_events(decode_events([], NOW))
    assert boards["default"].entry_count == create_boards(kept)["default"].entry_count


@pytest.mark.parametrize("is_retraction_first", [False, True])
@pytest.mark.parametrize("weight", [0.3, 1e13])
def test_a_ranking_cancels_its_opposite_that_a_checkpoint_stores_as_sets(
    weight, is_retraction_first
):
    kept, removed = generate_rankings(7), generate_rankings(7, 8, weight=weight)
    stored, later = (retract(removed), removed)[:: 1 if is_retraction_first else -1]
    state = create_expanded_boards([*kept[4:], *stored]).export_state()
    del state.arrays["opponent_offsets"]
    boards = LocalBoardSet.from_state(state, ModelOptions.from_values())
    for events in (kept[:4], later):
        solve_board(boards)
        boards.apply_events(decode_events(events, NOW))
    assert oracle.compute_max_error(solve_board(boards), oracle.fit_scores(kept)) < 1e-7


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_shards_settle_retractions_of_rankings_that_share_choices(estimator):
    items = list(map(str, range(25)))
    kept = [*generate_rankings(8), {"ranking": items}, {"items": items, "winner": "0"}]
    removed = generate_rankings(9, 8)
    removed += [{"ranking": ["0", *items[n:], *items[1:n]], "weight": 1e9} for n in range(1, 9)]
    shards = InProcessShardGroup(3, estimator=estimator)
    for events in (kept, removed, retract(removed[::2]), retract(removed[1::2])):
        shards.scatter_events(np.random.default_rng(len(events)), events)
        shards.solve_and_snapshot(max_iterations=1)
    shards = shards.restart_shards()
    shards.solve_and_snapshot(tol=1e-8)
    shards.boards["default"].compute_standard_errors()
    actual = shards.boards.build_snapshot("default")
    expected = solve_board(create_boards(kept, estimator=estimator))
    assert oracle.compute_max_error(actual, oracle.fit_scores(kept, estimator)) < 1e-6
    assert actual.se[actual.find_all(expected.items)] == pytest.approx(expected.se, rel=1e-4)


def test_the_paper_solver_expands_stored_rankings_up_to_a_limit():
    events, options = generate_rankings(10), ModelOptions.from_values(solver="power")
    boards = LocalBoardSet.from_state(create_boards(events).export_state(), options)
    assert oracle.compute_max_error(solve_board(boards), oracle.fit_scores(events, "asr")) < 1e-7
    with pytest.raises(streamrank.StreamrankError, match=r"12,497,499 .* at most 10,000,000"):
        streamrank.diagnose([{"ranking": list(range(5000))}])


@pytest.mark.parametrize("options", [{"set_prior": 0.1}, {"solver": "power"}], ids=str)
def test_options_that_require_sets_limit_the_implied_pairs(options):
    ranker = streamrank.Ranker(**options)
    for event in ({"ranking": list(range(708))}, {"items": list(range(501)), "tie": True}):
        with pytest.raises(streamrank.EventError, match="250,000"):
            ranker.update([event])
    ranker.update([{"ranking": list(range(707))}, {"items": list(range(500)), "tie": True}])
    assert len(pickle.loads(pickle.dumps(ranker)).solve(max_iterations=1)) == 707


@pytest.mark.parametrize(("index", "offset"), [(1, 0), (1, 1), (1, 21), (1, 5), (17, 20)])
def test_a_state_with_inconsistent_opponent_offsets_is_refused(index, offset):
    state = create_boards([{"ranking": list(range(20))}]).export_state()
    state.arrays["opponent_offsets"][index] = offset
    with pytest.raises(InvalidStateError, match="opponent_offsets"):
        LocalBoardSet.from_state(state, ModelOptions.from_values())
