"""Claims that hold on average, checked by simulation."""

import gzip
import json

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

import streamrank
from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_events
from streamrank.model.uncertainty import estimate_standard_errors
from tests import choice_simulation as simulation
from tests import covariance_oracle, graphs
from tests.support import make_wins, solve_events

ESTIMATORS = ["asr-mle", "asr"]
MULTIPLIERS = np.array([1, 0.7, 0.5, 0.4, 0.3])


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("shape", ["pairs", "slates", "rankings"])
def test_intervals_have_95_percent_coverage(shape, estimator):
    covered = []
    for rng in map(np.random.default_rng, range(60)):
        true_scores = rng.normal(size=50)
        events = simulation.generate_events(rng, true_scores, shape, events_per_item=200)
        snapshot = solve_events(events, with_se=True, estimator=estimator)
        covered.append(abs(simulation.compute_errors(snapshot, true_scores)) < 1.96 * snapshot.se)
    assert 0.93 <= np.mean(covered) <= 0.97


def compute_sampling_errors(events, estimator):
    boards = LocalBoardSet(ModelOptions(estimator=estimator))
    boards.apply_events(decode_events(events, 2e9), strict=True)
    boards.solve_boards(boards.names)
    inputs = boards["default"].build_covariance_input()[1]
    sampled, exact = (estimate_standard_errors(inputs, size) for size in (0, 10**4))
    return abs(sampled / exact - 1)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("graph", [*graphs.HARD_GRAPHS, graphs.generate_mixed_events])
def test_sampled_se_is_near_the_exact_one_on_weakly_connected_graphs(graph, estimator):
    events = graph(np.random.default_rng(3))
    assert np.percentile(compute_sampling_errors(events, estimator), 95) < 0.1


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_sampled_se_is_near_the_exact_one_on_tennis(data, estimator):
    events, players = [], set()
    with gzip.open(data / "tennis.jsonl.gz") as lines:
        while len(players) < 5000:
            events.append(json.loads(next(lines)))
            players |= {events[-1]["winner"], events[-1]["loser"]}
    assert np.percentile(compute_sampling_errors(events, estimator), 95) < 0.1


def test_se_without_draws_matches_the_reference(data, reference):
    events = reference.read(data / "f1.jsonl.gz")
    snapshot = solve_events(events, True)
    expected = reference.fit(events, with_se=True)
    assert snapshot.se == pytest.approx([expected[item][1] for item in snapshot.items], rel=1e-6)


def test_se_with_decayed_draws_matches_a_dense_sandwich(data, reference):
    events = reference.read(data / "football.jsonl.gz")
    snapshot = solve_events(events, True, half_life=1e8)
    times = np.array([event["ts"][:10] for event in events], "datetime64[s]").astype(float)
    weights = 2 ** ((times - times.max()) / 1e8)
    decayed = [e | {"weight": w} for e, w in zip(events, weights, strict=True) if w > 1e-12]
    expected = covariance_oracle.compute_errors(decayed, snapshot)
    assert snapshot.se == pytest.approx(expected.se, rel=1e-6)


def test_se_is_none_until_requested():
    assert solve_events(make_wins("a", "b"))["a"].se is None
    assert streamrank.fit(make_wins("a", "b"))["a"].se > 0


def test_rank_intervals_count_the_intervals_that_do_not_overlap():
    rng = np.random.default_rng(0)
    events = simulation.generate_events(rng, rng.normal(size=40), "pairs", 100)
    snapshot = solve_events(events, with_se=True)
    lower, upper = (snapshot.scores + z * snapshot.se for z in (-1.959964, 1.959964))
    is_below = upper[:, None] < lower
    expected = np.c_[1 + is_below.sum(axis=1), 40 - is_below.sum(axis=0)]
    assert (snapshot.rank_intervals() == expected).all()
    indices = snapshot.find_top_indices(3)
    assert (snapshot.rank_intervals(indices) == expected[indices]).all()


def test_ordering_by_lower_bound_demotes_an_item_with_few_comparisons():
    events = [e for i in "cdef" for e in make_wins("steady", i, 70) + make_wins(i, "steady", 30)]
    snapshot = solve_events(events + make_wins("lucky", "c", 3), with_se=True)
    assert (snapshot.top(1)[0].item, snapshot.top(1, by="lower")[0].item) == ("lucky", "steady")


def test_position_bias_maximises_the_likelihood():
    rng = np.random.default_rng(0)
    shown = simulation.sample_sets(rng, 8, 2000, 3)
    utility = rng.normal(size=8)[shown] + np.log(MULTIPLIERS[:3]) + rng.gumbel(size=shown.shape)
    slot = utility.argmax(axis=1)

    def compute_loss(parameters):
        scores, bias = parameters[:8], np.r_[0, parameters[8:]]
        logits = scores[shown] + bias
        fit = logits[np.arange(len(shown)), slot] - logsumexp(logits, axis=1)
        return -fit.sum() + (np.logaddexp(0, scores) + np.logaddexp(0, -scores)).sum()

    expected = minimize(compute_loss, np.zeros(10), jac="3-point", tol=1e-9).x
    events = [{"items": s, "winner": s[i]} for s, i in zip(shown.tolist(), slot, strict=True)]
    snapshot = solve_events(events, position_bias=True)
    assert [snapshot[item].score for item in range(8)] == pytest.approx(expected[:8], abs=1e-5)
    assert snapshot.positions == pytest.approx(np.exp(np.r_[0, expected[8:]]), abs=1e-5)


def test_two_slots_fit_home_advantage_including_draws():
    events = []
    for pair in (["a", "b"], ["b", "a"]):
        events += [{"items": pair, "winner": pair[0]}] * 50
        events += [{"items": pair, "winner": pair[1]}] * 10
        events += [{"items": pair, "tie": True}] * 20
    snapshot = solve_events(events + make_wins("a", "b") + make_wins("b", "a"), position_bias=True)
    assert snapshot.positions == pytest.approx((1, 20 / 60), abs=1e-4)
    assert snapshot.scores == pytest.approx([0, 0], abs=1e-7)


def test_long_tail_clicks_recover_the_multipliers_and_a_near_optimal_prior():
    rng = np.random.default_rng(0)
    true_scores = rng.normal(size=4000)
    options = {"no_choice": True, "position_bias": True}
    boards = LocalBoardSet(ModelOptions(**options))
    events = simulation.generate_clicks(rng, true_scores, MULTIPLIERS, 200_000)
    boards.apply_events(decode_events(events, 2e9), strict=True)
    state, errors = boards.export_state(), {}
    for prior in (0.5, 1, 1.5, 2, 3, 5, "auto"):
        boards = LocalBoardSet.from_state(state, ModelOptions(**options, prior=prior))
        boards.solve_boards(boards.names, tol=1e-3)
        snapshot = boards.build_snapshot("default")
        errors[prior] = simulation.compute_errors(snapshot, true_scores).std()
    assert snapshot.positions == pytest.approx(MULTIPLIERS, rel=0.05)
    assert errors.pop("auto") <= 1.05 * min(errors.values())


def test_the_automatic_prior_is_strong_when_scores_have_low_variance():
    rng = np.random.default_rng(0)
    priors = []
    for deviation in (0.3, 2):
        events = simulation.generate_events(rng, rng.normal(0, deviation, 500), "pairs", 40)
        priors.append(solve_events(events, prior="auto").prior)
    assert priors[0] > 10 and priors[1] < 1


def count_top_ten_found(seed, comparisons, suggested):
    rng = np.random.default_rng(seed)
    true_scores, ranker = rng.normal(size=200), streamrank.Ranker()
    pairs = simulation.sample_sets(rng, 200, 600 if suggested else comparisons, 2)
    while True:
        ranker.update_pairs(*simulation.sample_rankings(rng, true_scores, pairs).T)
        snapshot = ranker.solve(tol=1e-3, with_se=suggested)
        if snapshot.events >= comparisons:
            top_ten = {int(row.item) for row in snapshot.top(10)}
            return len(top_ten & {*np.argsort(-true_scores)[:10]})
        pairs = np.array(snapshot.suggest(100, top=10), int)


def test_suggestions_find_the_top_ten_with_a_quarter_of_the_comparisons():
    suggested = sum(count_top_ten_found(seed, 3000, True) for seed in range(12))
    assert suggested >= sum(count_top_ten_found(seed, 12_000, False) for seed in range(12))


def test_suggestions_are_distinct_pairs_that_start_with_the_largest_variance():
    events = [e for a, b in ("ab", "bc", "ca") for e in make_wins(a, b, 50) + make_wins(b, a, 50)]
    for with_se in (False, True):
        snapshot = solve_events(events + make_wins("new", "a"), with_se)
        pairs = snapshot.suggest(100)
        assert len(pairs) == len(set(map(frozenset, pairs))) == 6
        assert all("new" in pair for pair in pairs[:3])
