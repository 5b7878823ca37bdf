"""`evaluate` with half_life auto, home advantage and margins."""

import json

import numpy as np
import pytest

import streamrank
from tests import choice_simulation

COUNT, BATCH = 1200, 100


def generate_matches(count=COUNT):
    rng = np.random.default_rng(0)
    scores, events = rng.normal(size=16), []
    for day, pair in enumerate(choice_simulation.sample_sets(rng, 16, count, 2)):
        scores = 0.9995 * scores + 0.03 * rng.normal(size=16)
        points = scores[pair] + [1.0, 0] + rng.normal(size=2)
        events.append({"items": pair.tolist(), "scores": points.tolist(), "ts": day * 86400})
    return events


def evaluate(cli, path, *flags):
    return json.loads(cli("evaluate", path, f"--batch={BATCH}", "--format=json", *flags).stdout)


def compute_test_loss(events, compute_probability, **options):
    losses = []
    for start in range(COUNT * 3 // 4, COUNT, BATCH):
        snapshot = streamrank.fit(events[:start], half_life="auto", **options)
        losses += [-np.log(compute_probability(snapshot, e)) for e in events[start : start + BATCH]]
    return np.mean(losses)


def test_auto_home_advantage_and_margins_are_found_without_flags(cli, write_events):
    path = write_events(generate_matches(8000))
    flags = json.loads(cli("evaluate", path, "--batch=250", "--format=json").stdout)[
        "flags"
    ].split()
    assert {"auto", "--margin", "--position-bias"} <= set(flags)
    result = cli("fit", path, *flags)
    assert result.exit_code == 0 and "span" not in result.stderr


def test_auto_is_scored_by_its_forecast_from_before_a_batch_that_invalid_lines_split(
    cli, write_events
):
    def compute_probability(snapshot, event):
        return snapshot.probabilities(event["items"])[np.argmax(event["scores"])]

    events = generate_matches()
    path = write_events(
        [line for i, e in enumerate(events) for line in [e, "{"][: 2 - (i % 9 > 0)]]
    )
    report = evaluate(cli, path, "--skip-invalid", "--margin", "--no-position-bias")
    (row,) = report["streamrank"]
    expected = compute_test_loss(events, compute_probability, margin=True)
    assert row["test_log_loss"] == pytest.approx(expected, abs=1e-5)


def test_auto_is_scored_on_slates_by_the_published_probabilities(cli, write_events):
    def compute_probability(snapshot, event):
        no_choice = snapshot.compute_no_choice_probability(event["items"], displayed=True)
        if event["winner"] is None:
            return no_choice
        probabilities = snapshot.probabilities(event["items"], displayed=True)
        return (1 - no_choice) * probabilities[event["items"].index(event["winner"])]

    rng, events = np.random.default_rng(0), []
    for day, items in enumerate(choice_simulation.sample_sets(rng, 30, COUNT, 3).tolist()):
        index = np.argmax(np.append(np.array(items) / 10 - [0, 1, 2], 1) + rng.gumbel(size=4))
        events.append({"items": items, "winner": [*items, None][index], "ts": day * 3600})
    (row,) = evaluate(cli, write_events(events), "--half-life=auto", "--position-bias")[
        "streamrank"
    ]
    expected = compute_test_loss(events, compute_probability, no_choice=True, position_bias=True)
    assert row["test_log_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "fields, flags, message",
    [
        ({"winner": 1, "loser": 2}, ["--margin"], 'only if games have "scores"'),
        ({"items": [1, 2], "scores": [1, 0]}, ["--margin", "--half-life=1d"], "no combination"),
    ],
)
def test_margin_is_rejected_where_it_cannot_apply(cli, write_events, fields, flags, message):
    result = cli("evaluate", write_events([fields | {"ts": ts} for ts in range(9)]), *flags)
    assert result.exit_code == 1 and message in result.stderr
