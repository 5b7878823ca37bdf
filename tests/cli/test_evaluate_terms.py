"""`evaluate` and the output of `fit` on logs with teams, features, draws and long rankings."""

import csv
import io
import json
import math

import numpy as np
import pytest

from streamrank.batch.evaluation.elo import EloBaseline
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.events import decode_events

FLAGS = "--features", "ping", "--tie-model", "davidson"
STEP = 1e-6  # so small that the order of one event's updates does not matter


def simulate_games(count):
    """Return games of two against two, and each outcome's log-loss under the true model."""
    rng, events, losses = np.random.default_rng(0), [], []
    scores = rng.normal(0, 0.5, 8)
    for _ in range(count):
        teams, ping = rng.permutation(8)[:4].reshape(2, 2), rng.uniform(0, 200, 2)
        first, second = np.exp(scores[teams].sum(axis=1) - 0.02 * ping)
        strengths = np.array([first, math.sqrt(first * second), second])
        outcome = rng.choice(3, p=strengths / strengths.sum())
        sides = {"teams": teams.tolist(), "ranks": [int(outcome) + 1, 2]}
        events.append(sides | {"features": {"ping": ping.tolist()}})
        losses.append(-math.log(strengths[outcome] / strengths.sum()))
    return events, losses


def test_the_model_and_elo_approach_the_true_log_loss(cli, write_events):
    events, losses = simulate_games(2000)
    arguments = *FLAGS, "--prior", 1, "--batch", 100, "--format", "json"
    report = json.loads(cli("evaluate", write_events(events), *arguments).stdout)
    for method in ("streamrank", "elo"):
        assert report[method][0]["test_log_loss"] == pytest.approx(np.mean(losses[1500:]), abs=0.02)
    assert "--features ping" in report["flags"] and "--tie-model davidson" in report["flags"]


def compute_elo_ratings(event):
    elo = EloBaseline(STEP * 400 / math.log(10), ModelOptions(), {}, StoreOptions())
    elo.boards.apply_events(decode_events([event], 0.0), strict=True)
    elo.update_weights()
    board = elo.boards["default"]
    ratings = np.log(board.store.arrays.weights[board.get_item_nodes()]) / STEP
    return dict(zip(board.catalogue.names, ratings, strict=True))


def test_elo_gives_each_member_the_update_of_its_team():
    ratings = compute_elo_ratings({"teams": [["a", "b"], ["c"]], "ranks": [1, 2]})
    assert ratings == pytest.approx({"a": 0.5, "b": 0.5, "c": -0.5})


def test_elo_takes_a_ranking_of_5000_items():
    ratings = compute_elo_ratings({"ranking": list(range(5000))})
    expected = 1 - np.cumsum(1 / np.arange(5000, 0, -1))  # one win, minus each choice's 1 / size
    assert [ratings[str(item)] for item in range(5000)] == pytest.approx(expected, abs=1e-5)


def test_fit_anchors_on_the_elo_scale_and_reports_the_terms(cli, write_events):
    arguments = "fit", write_events(simulate_games(2000)[0]), *FLAGS, "--scale", "elo"
    output = cli(*arguments, "--anchor", "3=1200", "--format", "csv").stdout
    row = next(row for row in csv.DictReader(io.StringIO(output)) if row["item"] == "3")
    assert [float(row[name]) for name in ("elo", "lower", "upper")] == pytest.approx([1200] * 3)
    assert float(row["coefficient_ping"]) == pytest.approx(-0.02, abs=3 * float(row["se_ping"]))
    assert float(row["even_draw_probability"]) == pytest.approx(1 / 3, abs=0.04)
    table = cli(*arguments, "--anchor", "3=1200").stdout
    assert "relative to 3, at 1200" in table and "Equal sides draw" in table
    assert "no item 'x'" in cli(*arguments, "--anchor", "x=1").stderr


def test_evaluate_takes_long_rankings(cli, write_events):
    path = write_events([{"ranking": list(range(5000))}] * 4)
    report = json.loads(cli("evaluate", path, "--prior", 1, "--format", "json").stdout)
    uniform_log_loss = math.lgamma(5001) / 4999  # per choice
    for method in ("streamrank", "elo"):
        assert report[method][0]["test_log_loss"] < uniform_log_loss
