"""`prior = "auto"` is near the maximum of the marginal likelihood."""

import pickle
from itertools import permutations

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

import streamrank
from tests import oracle
from tests.choice_simulation import compute_errors
from tests.slate_simulation import sample_slates
from tests.support import solve_events

OPTIONS = {"no_choice": True, "prior": "auto"}


def build_events(clicks, impressions, **fields):
    """Build slates of one item, from each item's click count."""
    return [
        {"items": [item], "winner": winner, "weight": int(weight), **fields}
        for item, count in enumerate(clicks)
        for winner, weight in ((item, count), (None, impressions - count))
        if weight
    ]


def sample_click_rates(rng, prior, item_count, mean_odds):
    """Sample click rates whose scores follow the prior of strength `prior`."""
    odds = mean_odds * rng.gamma(prior, size=item_count) / rng.gamma(prior, size=item_count)
    return odds / (1 + odds)


def compute_log_evidence(clicks, impressions, prior):
    """Integrate each score out by quadrature, and maximize over the intercept."""
    scores = np.linspace(-1, 1, 401) * (6 * np.sqrt(2 / prior) + 8 / prior)
    log_prior = -prior * (np.logaddexp(0, scores) + np.logaddexp(0, -scores))
    log_prior -= logsumexp(log_prior)
    values, counts = np.unique(clicks, return_counts=True)

    def compute_loss(intercept):
        logits = scores - intercept
        log_likelihood = values[:, None] * logits - impressions * np.logaddexp(0, logits)
        return -counts @ logsumexp(log_prior + log_likelihood, axis=1)

    return -minimize_scalar(compute_loss, bounds=(0, 12), method="bounded").fun


def generate_stream(rng, prior, day_count):
    rates = sample_click_rates(rng, prior, 1000, 0.01)
    days = (build_events(rng.binomial(50, rates), 50, ts=86400 * day) for day in range(day_count))
    return [event for day in days for event in day]


def test_identical_items_get_the_strongest_prior():
    assert solve_events(build_events([2] * 30, 400), **OPTIONS).prior == pytest.approx(100)


def test_one_game_gets_a_moderate_prior():
    assert 0.5 < solve_events([{"winner": "a", "loser": "b"}], prior="auto").prior < 2


@pytest.mark.parametrize(("item_count", "true_prior"), [(34, 30), (100, 8), (300, 2), (300, 20)])
def test_the_prior_is_within_one_nat_of_the_maximum(item_count, true_prior):
    rng = np.random.default_rng(0)
    clicks = rng.binomial(300, sample_click_rates(rng, true_prior, item_count, 0.005))
    prior = solve_events(build_events(clicks, 300), **OPTIONS).prior
    maximum = max(compute_log_evidence(clicks, 300, p) for p in np.geomspace(0.5, 100, 25))
    assert compute_log_evidence(clicks, 300, prior) > maximum - 1


@pytest.mark.parametrize("day_count", [3, 30])
def test_decay_does_not_bias_the_prior(day_count):
    events = generate_stream(np.random.default_rng(0), 6, day_count)
    assert 4 < solve_events(events, half_life="3d", **OPTIONS).prior < 9


def test_order_retractions_and_restarts_do_not_change_the_prior_under_decay():
    events = generate_stream(np.random.default_rng(0), 2, 4)
    events += [event | {"ts": event["ts"] + 86400 * 3000} for event in events]
    expected = solve_events(events, half_life="3d", **OPTIONS)
    ranker = streamrank.Ranker(half_life="3d", **OPTIONS)
    retracted = events[-1] | {"weight": 1e15}
    for batch in (events[::3], [retracted], events[1::3][::-1], [retracted | {"retract": True}]):
        ranker.update(batch)
        ranker = pickle.loads(pickle.dumps(ranker))
    ranker.update(events[2::3])
    snapshot = ranker.solve(1e-8)
    assert snapshot.prior == pytest.approx(expected.prior, rel=1e-5)
    assert oracle.compute_max_error(snapshot, expected) < 1e-5


@pytest.mark.parametrize("clicks", [(106, 52, 42), (120, 60), (150, 30), (40, 90, 200)], ids=str)
def test_a_slate_that_never_changes_converges_to_its_click_shares(clicks):
    items = list(range(len(clicks)))
    events = [{"items": items, "winner": item, "weight": clicks[item]} for item in items]
    snapshot = solve_events(events, position_bias=True, prior="auto")
    strengths = np.exp([snapshot[item].score for item in items]) * snapshot.positions
    assert strengths / strengths.sum() == pytest.approx(np.divide(clicks, sum(clicks)), abs=0.01)
    assert abs(snapshot.scores).max() < 2


def simulate_matched_choices(size, count, item_count=400):
    """Return the true scores, and slates of similar items with their winners."""
    rng = np.random.default_rng(0)
    scores = np.sort(rng.normal(size=item_count))
    slates = sample_slates(rng, item_count, count, size, is_similar=True)
    chosen = (scores[slates] + rng.gumbel(size=slates.shape)).argmax(axis=1)
    return scores, {"items": slates, "winner": slates[np.arange(count), chosen]}


@pytest.mark.parametrize(("size", "options"), [(2, {}), (10, {}), (10, {"max_set_members": 0})])
def test_matchmaking_does_not_compress_the_scores(size, options):
    true_scores, columns = simulate_matched_choices(size, 120_000)
    ranker = streamrank.Ranker(prior="auto", **options)
    ranker.update_columns(**columns)
    snapshot = ranker.solve(1e-4, with_se=True)
    errors = compute_errors(snapshot, true_scores)
    assert snapshot.convergence.converged and snapshot.prior < 0.2
    assert errors.std() < 0.25  # the true scores have a deviation of 1
    assert (abs(errors) < 1.96 * snapshot.se).mean() > 0.9


def test_the_prior_under_matchmaking_is_equal_in_every_solver():
    _, columns = simulate_matched_choices(4, 50_000, 200)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    events = [
        {"items": items, "winner": winner, "features": {"x": [0] * 4}} for items, winner in rows
    ]
    expected = solve_events(events, prior="auto").prior
    ranker = streamrank.Ranker(prior="auto")
    for start, end in ((0, 300), (300, 3000), (3000, None)):
        ranker.update(events[start:end])
        streamed = ranker.solve(1e-8)
    newton = solve_events(events, prior="auto", features=["x"])
    assert expected < 0.2
    assert [streamed.prior, newton.prior] == pytest.approx([expected] * 2, rel=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_identical_items_with_random_opponents_keep_a_strong_prior(seed):
    pairs = np.random.default_rng(seed).integers(200, size=(20_000, 2))
    ranker = streamrank.Ranker(prior="auto")
    ranker.update_pairs(*pairs[pairs[:, 0] != pairs[:, 1]].T)
    assert ranker.solve().prior == pytest.approx(100, rel=1e-3)


@pytest.mark.parametrize("tie_model", ["half", "davidson"])
def test_an_emptied_board_has_the_prior_of_a_new_one(tie_model):
    events = [{"winner": a, "loser": b, "weight": 50} for a, b in permutations("abcdef", 2)]
    ranker = streamrank.Ranker(prior="auto", tie_model=tie_model)
    ranker.update(events)
    assert ranker.solve().prior > 2
    ranker.update([event | {"retract": True} for event in events])
    assert ranker.solve().prior == 1
