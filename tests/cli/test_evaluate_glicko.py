import json
import math

import numpy as np
import pytest

from streamrank.batch.evaluation.games import GameEncoder
from streamrank.batch.evaluation.glicko import PLAYER, GlickoBaseline
from streamrank.events import decode_events
from tests.cli.test_evaluate import generate_drifting_events

POINTS = 400 / math.log(10)


def replay_events(glicko, events):
    return glicko.replay_batch([decode_events(events, 1e9)], None, True)


def test_glicko_reproduces_the_example_in_glickmans_paper():
    glicko = GlickoBaseline(GameEncoder(has_times=True), 10, 350, 0.06)
    glicko.players = np.zeros(4, PLAYER)
    glicko.players["rating"] = (np.array([1500, 1400, 1550, 1700]) - 1500) / POINTS
    glicko.players["variance"] = (np.array([200, 30, 100, 300]) / POINTS) ** 2
    glicko.players["volatility"] = 0.06
    games = [
        ("p", "a", 1),
        ("b", "p", 2),
        ("c", "p", 3),
        ("p", "d", 10),
    ]  # the last ends the period
    replay_events(glicko, [{"winner": w, "loser": loser, "ts": ts} for w, loser, ts in games])
    player = glicko.players[0]
    assert 1500 + POINTS * player["rating"] == pytest.approx(1464.06, abs=0.011)
    assert POINTS * math.sqrt(player["variance"]) == pytest.approx(151.52, abs=0.005)
    assert 0.05999 <= player["volatility"] < 0.06


def test_glicko_predicts_from_the_variance_of_both_teams_and_scores_a_draw_as_half():
    glicko = GlickoBaseline(GameEncoder(has_times=False), 100, POINTS, 1e-9)  # variance 1
    teams = {"teams": [["c"], ["a", "b"]]}
    assert replay_events(glicko, [teams | {"ranks": [2, 1]}]).log_loss == pytest.approx(math.log(2))
    attenuation = (1 + 3 * 2 / math.pi**2) ** -0.5
    variance = 1 / (1 + attenuation**2 / 4)
    gap = 3 * variance * attenuation / 2 / math.sqrt(1 + 3 * 3 * variance / math.pi**2)
    draw_loss = (math.log1p(math.exp(gap)) + math.log1p(math.exp(-gap))) / 2
    assert replay_events(glicko, [teams | {"ranks": [1, 1]}]).log_loss == pytest.approx(draw_loss)


def test_glicko_is_tuned_on_games_and_omitted_on_rankings(cli, write_events):
    def evaluate(events):
        flags = "--prior=1", "--half-life=none", "--batch=40", "--format=json"
        return json.loads(cli("evaluate", write_events(events), *flags).stdout)

    report = evaluate(events := generate_drifting_events(days=60))
    volatilities = [row["volatility"] for row in report["glicko2"]]
    assert min(volatilities) < volatilities[0] < max(volatilities)
    assert report["glicko2"][0]["test_log_loss"] < report["streamrank"][0]["test_log_loss"]
    assert "glicko2" not in evaluate([*events[:80], {"ranking": [1, 2, 3], "ts": 1e6}])
