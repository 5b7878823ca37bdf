"""Features, teams, draws, anchors and board lists, from a file or a topic to the output."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import streamrank
from streamrank.kafka.client import Connection, create_topics
from tests.cli.events import COMMAND, parse_messages
from tests.kafka import peer

CONFIGS = Path(__file__).parents[2] / "configs"


def simulate_games(count=200):
    """Return doubles as the rows of a table, and as events. `ping` is a feature."""
    rng, rows, events = np.random.default_rng(0), [], []
    for _ in range(count):
        players = [f"p{player}" for player in rng.permutation(8)[:4]]
        scores, pings = rng.integers(3, size=2).tolist(), rng.integers(90, size=2).tolist()
        names = ["home1", "home2", "away1", "away2", "home_score", "away_score"]
        row = dict(zip([*names, "home_ping", "away_ping"], players + scores + pings, strict=True))
        teams = [players[:2], players[2:]]
        rows.append(row)
        events.append({"teams": teams, "scores": scores, "features": {"ping": pings}})
    return rows, events


def get_values(message, field="score"):
    return {row["item"]: row[field] for row in message["items"]}


def assert_matches_fit(message, expected):
    scores = dict(zip(expected.items, expected.scores, strict=True))
    assert get_values(message) == pytest.approx(scores, abs=1e-5)
    assert message.get("tie_score") == pytest.approx(expected.tie_score, abs=1e-5)
    for name, coefficient in (expected.coefficients or {}).items():
        assert message["coefficients"][name]["value"] == pytest.approx(coefficient.value, abs=1e-5)


def run_to_end(*flags):
    subprocess.run([*COMMAND, "run", *map(str, flags), "--http=off", "--exit-at-end"], check=True)


@pytest.mark.parametrize("anchor", ["Baltimore=0", ("Baltimore", 0)], ids=str)
def test_fit_with_an_anchor_matches_the_published_baseball_fit(data, anchor):
    snapshot = streamrank.fit(data / "baseball.csv", prior=0, features="home", anchor=anchor)
    assert (snapshot["Baltimore"].score, snapshot["Baltimore"].se) == (0, 0)
    assert snapshot["Boston"].score == pytest.approx(1.1438, abs=1e-4)
    assert snapshot["Milwaukee"].score == pytest.approx(1.6196, abs=1e-4)
    free = streamrank.fit(data / "baseball.csv", prior=0, features="home")
    assert snapshot["Boston"].se == pytest.approx(free.compare("Boston", "Baltimore").se)


def test_send_passes_features_and_top_anchors_the_result(cli, write_events, broker, topic):
    rows, events = simulate_games()
    lines = [",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)]
    kafka_flags = ["-b", broker, "-t", topic]
    cli("send", write_events(lines, "games.csv"), *kafka_flags, "--features=ping")
    run_to_end(*kafka_flags, "--features=ping", "--tie-model=davidson")
    (published,) = parse_messages(cli("top", *kafka_flags, "--format=json").stdout)
    assert_matches_fit(published, streamrank.fit(events, features="ping", tie_model="davidson"))

    result = cli("top", *kafka_flags, "--format=json", "--anchor=p3=10")
    scores, errors = get_values(published), get_values(published, "se")
    (anchored,) = parse_messages(result.stdout)
    expected = {item: score - scores["p3"] + 10 for item, score in scores.items()}
    assert get_values(anchored) == pytest.approx(expected, abs=1e-5)
    assert get_values(anchored, "se")["p0"] == pytest.approx(errors["p0"] + errors["p3"], abs=1e-5)


@pytest.mark.parametrize("layout", ["columns", "paths", "members"])
def test_a_mapped_topic_has_teams_and_features(cli, broker, topic, layout):
    rows, events = simulate_games()
    nested = [{"game": event} for event in events]
    sides = [
        {
            "sides": [
                {"ids": e["teams"][i], "goals": e["scores"][i], "ms": e["features"]["ping"][i]}
                for i in (0, 1)
            ]
        }
        for e in events
    ]
    records, columns = {
        "columns": (rows, []),
        "paths": (nested, ["teams=game.teams", "scores=game.scores", "features=game.features"]),
        "members": (
            sides,
            ["teams=sides[].ids", "scores=sides[].goals", "features.ping=sides[].ms"],
        ),
    }[layout]
    create_topics(Connection(broker), {topic: {}})
    peer.produce_values(broker, topic, [json.dumps(record).encode() for record in records])
    flags = ["-b", broker, "-t", topic]
    run_to_end(*flags, "--features=ping", *(f"--column={column}" for column in columns))
    (published,) = parse_messages(cli("top", *flags, "--format=json").stdout)
    assert_matches_fit(published, streamrank.fit(events, features="ping"))


def test_the_arena_config_counts_a_vote_on_each_listed_board(cli, write_events, broker, topic):
    votes = [
        {
            "items": [team[0] for team in game["teams"]],
            "scores": game["scores"],
            "features": {"length": game["features"]["ping"]},
            "board": ["all", ["coding", "maths"][index % 2]],
            "id": index,
        }
        for index, game in enumerate(simulate_games()[1])
    ]
    flags = ["--config", CONFIGS / "arena.toml", "-b", broker, "-t", topic]
    cli("send", write_events(votes + votes[:9]), *flags)
    run_to_end(*flags)
    published = parse_messages(cli("top", *flags, "--format=json").stdout)
    for message, selected in zip(published, (votes, votes[::2], votes[1::2]), strict=True):
        unlisted = [vote | {"board": None} for vote in selected]
        expected = streamrank.fit(unlisted, features="length:relative", tie_model="davidson")
        assert message["events"] == len(selected)
        assert_matches_fit(message, expected)
