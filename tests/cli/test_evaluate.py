import json
import math

import numpy as np
import pytest

from tests import choice_simulation


def generate_drifting_events(seed=0, days=200):
    rng, events = np.random.default_rng(seed), []
    true_scores = rng.normal(size=20)
    for day in range(days):
        true_scores = 0.98 * true_scores + 0.2 * rng.normal(size=20)
        pairs = choice_simulation.sample_sets(rng, 20, 40, 2)
        for winner, loser in choice_simulation.sample_rankings(rng, true_scores, pairs).tolist():
            events.append({"winner": winner, "loser": loser, "ts": day * 86400})
    return events


def test_drifting_scores_select_a_half_life(cli, write_events):
    output = cli("evaluate", write_events(generate_drifting_events()), "--batch", 200).stdout
    assert "half_life=none" in output and "k=32" in output
    assert "Best on the tuning part: --estimator asr" in output and " --half-life " in output


def test_elo_log_loss_matches_the_standard_update_with_ratings_frozen_per_batch(cli, write_events):
    events, ratings, losses = generate_drifting_events(days=20), np.zeros(20), []
    for index, event in enumerate(events):
        if index % 50 == 0:
            frozen = ratings.copy()
        pair = [event["winner"], event["loser"]]
        losses.append(math.log(1 + 10 ** (np.diff(frozen[pair])[0] / 400)))
        ratings[pair] += 32 * np.array([1, -1]) / (1 + 10 ** (-np.diff(ratings[pair])[0] / 400))
    result = json.loads(cli("evaluate", write_events(events), "--batch=50", "--format=json").stdout)
    (elo,) = (row for row in result["elo"] if row["k"] == 32)
    assert elo["tuning_log_loss"] == pytest.approx(np.mean(losses[400:600]))
    assert elo["test_log_loss"] == pytest.approx(np.mean(losses[600:]))
    priors = [row["prior"] for row in result["streamrank"] if row["half_life"] != "auto"]
    assert [priors.count(prior) for prior in (0.25, 1, 4, "auto")] == [8] * 4


def test_half_life_has_lower_log_loss_than_elo_on_football(cli, data):
    path = data / "football.jsonl.gz"
    result = json.loads(cli("evaluate", path, "--prior=0.25,1", "--format=json").stdout)
    chosen = result["streamrank"][0]
    assert chosen["estimator"] == "asr-mle" and chosen["half_life"]
    assert chosen["test_log_loss"] < min(row["test_log_loss"] for row in result["elo"])


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        ([{"winner": 1, "loser": 2}] * 9, ["--half-life=1d"], 'every event has a "ts"'),
        ([{"winner": 1, "loser": 2}] * 9, ["--prior=0"], "prior=0"),
        ([{"winner": 1, "loser": 2}] * 2, [], "too few"),
        ([{"winner": 1, "loser": 2}, "{"], [], "line 2"),
        ([{"items": [1, 2], "winner": None}] * 9, [], "no_choice"),
    ],
)
def test_invalid_evaluation_input_is_rejected(cli, write_events, lines, flags, message):
    result = cli("evaluate", write_events(lines), *flags)
    assert result.exit_code == 1 and message in result.stderr


def test_skip_invalid_skips_the_same_events_as_fit(cli, write_events):
    events = generate_drifting_events(days=1)
    path = write_events([*events[:7], {"items": [1, 2], "winner": None}, *events[7:]])
    assert "events.jsonl, line 8: " in cli("evaluate", path).stderr
    result = cli("evaluate", path, "--skip-invalid", "--format=json")
    assert json.loads(result.stdout)["events"] == len(events)
    assert "Skipped 1 invalid event" in result.stderr
    cli("fit", path, "--skip-invalid")  # on a cold cache, the first run also reports compilation
    assert result.stderr == cli("fit", path, "--skip-invalid").stderr


def test_elo_learns_the_home_advantage_under_position_bias(cli, write_events):
    home_win_probability, rng = 0.7, np.random.default_rng(0)
    events = [
        {"items": pair, "winner": pair[int(rng.random() > home_win_probability)]}
        for pair in choice_simulation.sample_sets(rng, 20, 4000, 2).tolist()
    ]
    arguments = "evaluate", write_events(events), "--prior=4", "--batch=200", "--format=json"
    result = json.loads(cli(*arguments, "--position-bias").stdout)
    entropy = -(0.7 * math.log(0.7) + 0.3 * math.log(0.3))
    assert result["elo"][0]["test_log_loss"] == pytest.approx(entropy, abs=0.025)
    assert result["flags"] == "--estimator asr-mle --prior 4 --position-bias"
    assert result["glicko2"][0]["test_log_loss"] == pytest.approx(entropy, abs=0.025)
    assert json.loads(cli(*arguments).stdout)["flags"] == result["flags"]
    without_bias = json.loads(cli(*arguments, "--no-position-bias").stdout)
    assert without_bias["elo"][0]["test_log_loss"] == pytest.approx(math.log(2), abs=0.01)


def test_grid_extends_until_the_best_prior_and_k_are_interior(cli, write_events):
    rng = np.random.default_rng(0)
    pairs = choice_simulation.sample_sets(rng, 400, 6000, 2)
    rankings = choice_simulation.sample_rankings(rng, 0.35 * rng.normal(size=400), pairs)
    path = write_events([{"ranking": ranking} for ranking in rankings.tolist()])
    result = json.loads(cli("evaluate", path, "--batch=750", "--format=json").stdout)
    priors = [row["prior"] for row in result["streamrank"] if row["prior"] != "auto"]
    assert 4 < priors[0] < max(priors)  # the prior of a score variance of 0.35² is about 16
    ks = [row["k"] for row in result["elo"]]
    assert min(ks) < ks[0] < max(ks)
