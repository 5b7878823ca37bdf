"""Incremental solves of a large board, which update only the items near the new events."""

import pickle

import numpy as np
import pytest

import streamrank
from streamrank.boards import LocalBoardSet, incremental_solver
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_columns, decode_events
from streamrank.model.solvers import incremental
from tests import choice_simulation

ITEMS, TOL = 12_000, 1e-3
pytestmark = pytest.mark.parametrize("estimator", ["asr", "asr-mle"])


def sample_pairs(rng, count, first=0, size=ITEMS):
    true_scores = np.sin(np.arange(first + size) * 1e3) * 1.5
    pairs = first + choice_simulation.sample_sets(rng, size, count, 2)
    return choice_simulation.sample_rankings(rng, true_scores, pairs).T


def check_solves(ranker, batches):
    """Compare each solve with a full solve. Return how many differ by more than TOL."""
    ranker.solve()
    errors = []
    for batch in batches:
        ranker.update(batch) if isinstance(batch, list) else ranker.update_pairs(*batch)
        snapshot = ranker.solve(TOL)
        exact = pickle.loads(pickle.dumps(ranker)).solve()
        errors.append(abs(snapshot.scores - exact.scores).max())
        assert snapshot.convergence.converged and errors[-1] <= 10 * TOL
    return sum(error > TOL for error in errors)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def ranker(rng, estimator):
    ranker = streamrank.Ranker(estimator=estimator)
    ranker.update_pairs(*sample_pairs(rng, 200_000))
    return ranker


def test_errors_do_not_accumulate_over_many_batches(ranker, rng):
    assert (
        check_solves(ranker, (sample_pairs(rng, 300, size=ITEMS + 50 * n) for n in range(16))) >= 8
    )


def test_slates_and_rankings_are_solved_incrementally(rng, estimator):
    true_scores, ranker = rng.normal(size=ITEMS), streamrank.Ranker(estimator=estimator)
    ranker.update(choice_simulation.generate_events(rng, true_scores, "slates", 20))
    more = choice_simulation.generate_events(rng, true_scores, "rankings", 1)
    assert check_solves(ranker, (more[n : n + 20] for n in range(0, 160, 20))) > 4


@pytest.mark.parametrize("is_preexisting", [True, False])
def test_a_weakly_connected_subgraph_stays_within_tolerance(ranker, rng, is_preexisting):
    subgraph = sample_pairs(rng, 1000, ITEMS, 40), sample_pairs(rng, 1000, ITEMS, 40)
    subgraph = [np.array(part) for part in subgraph]
    bridge = [np.array([[ITEMS + n], [n]]) for n in range(6)]
    if is_preexisting:
        for part in [*subgraph * 10, bridge[0]]:
            ranker.update_pairs(*part)
    subgraph *= 1 if is_preexisting else 4
    check_solves(ranker, [sample_pairs(rng, 10), sample_pairs(rng, 10), *subgraph, *bridge])


def test_a_global_shift_between_two_halves_stays_within_tolerance(ranker, rng):
    half = ITEMS // 2
    check_solves(
        ranker, ((rng.integers(0, half, 300), rng.integers(half, ITEMS, 300)) for _ in range(10))
    )


def test_retractions_and_decay_stay_within_tolerance(rng, estimator):
    ranker = streamrank.Ranker(estimator=estimator, half_life=1000)
    winners, losers = sample_pairs(rng, 200_000)
    ranker.update_pairs(winners, losers, ts=np.zeros(len(winners)))
    events = [{"winner": w, "loser": x} for w, x in zip(winners[:9], losers[:9], strict=True)]
    times = [0, 0, 1, 2, 100, 101, 3000, 9000, 9001]
    batches = [[{**event, "ts": ts}] for event, ts in zip(events, times, strict=True)]
    batches.insert(3, [{**events[0], "ts": 0, "retract": True, "weight": 2}])
    check_solves(ranker, batches)


def test_a_rough_solve_is_approximate_and_not_reported_as_converged(rng, estimator):
    boards = LocalBoardSet(ModelOptions(estimator=estimator))
    winners, losers = sample_pairs(rng, 200_000)
    boards.apply_events(decode_columns({"winner": winners, "loser": losers}, 0.0))
    for _ in range(2):
        boards.solve_boards(["default"], rough_tol=1e-3)
    before = boards.build_snapshot("default")
    boards.apply_events(decode_events([{"winner": 1, "loser": 2}] * 5, 0.0))
    boards.solve_boards(["default"], max_iterations=5, rough_tol=1e-3)
    rough = boards.build_snapshot("default")
    boards.solve_boards(["default"])
    assert not rough.convergence.converged and boards["default"].is_exact
    assert abs(rough.scores - boards.build_snapshot("default").scores).max() < 5e-3
    assert np.count_nonzero(rough.scores != before.scores) < ITEMS / 10


def test_medium_batches_are_solved_incrementally(ranker, rng, monkeypatch):
    monkeypatch.setattr(incremental_solver, "_SWEEP_INTERVAL", 3)
    batches = (sample_pairs(rng, 5000, size=ITEMS + 100 * n) for n in range(6))
    assert check_solves(ranker, batches) >= 3


def test_a_weakly_connected_subgraph_in_a_large_batch_stays_within_tolerance(ranker, rng):
    subgraph, bridge = sample_pairs(rng, 4000, ITEMS, 40), [[ITEMS] * 5, list(range(5))]
    before, middle, after = (sample_pairs(rng, 5000) for _ in range(3))
    check_solves(ranker, [before, subgraph, np.hstack([middle, bridge]), after])


def test_a_pass_over_large_slates_is_replaced_by_full_iterations(rng, estimator, monkeypatch):
    def sample_slates(count):
        slates = (rng.choice(2000, 400, replace=False).tolist() for _ in range(count))
        return decode_events([{"items": s, "winner": s[0], "weight": 5} for s in slates], 0.0)

    def record_pass(arrays, problem, queue):
        update_counts.append(400 * int(arrays.memberships.spans["size"][queue].sum()))
        return balance_items(arrays, problem, queue)

    boards = LocalBoardSet(ModelOptions(estimator=estimator))
    update_counts, balance_items = [], incremental.balance_items
    monkeypatch.setattr(incremental, "balance_items", record_pass)
    for count in (400, 0, 20):
        boards.apply_events(sample_slates(count))
        boards.solve_boards(["default"], rough_tol=1e-3)
    assert sum(update_counts) <= 4 * boards["default"].entry_count
    assert boards["default"].convergence.converged


def test_a_long_ranking_on_a_tracked_board_stays_within_tolerance(ranker, rng):
    ranking = [{"ranking": list(range(100))}]
    check_solves(ranker, [sample_pairs(rng, 10), ranking, sample_pairs(rng, 10)])


def test_a_transient_large_weight_leaves_no_error_in_the_residuals(ranker, rng):
    check_solves(ranker, [sample_pairs(rng, 100) for _ in range(2)])
    for weight in (1e4, 1e7):
        first, second = rng.choice(ITEMS, 2, replace=False)
        ranker.update_pairs([first], [second], weights=[weight])
        check_solves(ranker, [sample_pairs(rng, 100) for _ in range(2)])
