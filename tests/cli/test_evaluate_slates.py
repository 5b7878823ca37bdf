import json
import math
from collections import Counter
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from benchmarks.slate_evaluation import generate_slates
from streamrank.batch.evaluation.results import CandidateResult, PredictionScore
from streamrank.batch.evaluation.slates import SlateEncoder, score_slates
from streamrank.events import decode_events

RECOMMENDER_CONFIG = Path(__file__).parents[2] / "configs" / "recommender.toml"
BASELINES = ("uniform", "popularity", "ctr", "position_ctr")


@pytest.fixture
def evaluate_log(cli):
    def run_evaluate(path, *flags):
        result = cli("evaluate", path, "--format=json", *flags)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run_evaluate


@pytest.mark.parametrize("clicked", [[0], [2], [1, 3], [2, 3, 11], [9], [0, 10], [11]])
def test_metrics_equal_the_mean_over_all_orders_of_tied_items(clicked):
    strengths = np.array([9, 8, 8, 8, 7, 6, 5, 4, 3, 2, 2, 1.0])
    events = decode_events([{"items": list(range(12)), "winner": clicked}], 0.0)
    batch = SlateEncoder().encode_events([events])
    score = score_slates(batch, strengths[batch.slots], np.array([0.25]))

    orders = [
        [0, *upper, 4, 5, 6, 7, 8, *lower, 11]
        for upper in permutations([1, 2, 3])
        for lower in permutations([9, 10])
    ]
    relevance, discounts = np.isin(orders, clicked), 1 / np.log2(np.arange(2, 12))
    assert score.mrr == pytest.approx(np.mean(1 / (1 + relevance.argmax(axis=1))))
    expected_ndcg = np.mean(relevance[:, :10] @ discounts) / discounts[: len(clicked)].sum()
    assert score.ndcg == pytest.approx(expected_ndcg)
    assert score.log_loss == pytest.approx(-np.log(0.75 * strengths[clicked] / 63).mean())


def test_baselines_and_paired_error_match_their_formulas(evaluate_log, write_events):
    events = generate_slates(400, 25)
    result = evaluate_log(write_events(events), "--batch=1", "--prior=1", "--position-bias")
    clicks, impressions, losses = Counter(), Counter(), {"uniform": [], "popularity": [], "ctr": []}
    for count, event in enumerate(events):
        items, winner, click_count = event["items"], event["winner"], clicks.total()
        click_probability, mean_rate = (click_count + 0.5) / (np.array([1, 5]) * count + 1)
        for method, strengths in {
            "uniform": [1] * 5,
            "popularity": [clicks[item] + 4 for item in items],
            "ctr": [(clicks[item] + 4) / (impressions[item] + 4 / mean_rate) for item in items],
        }.items():
            probabilities = click_probability * np.array(strengths) / sum(strengths)
            outcomes = dict(
                zip([*items, None], [*probabilities, 1 - click_probability], strict=True)
            )
            losses[method].append(-math.log(outcomes[winner]))
        impressions.update(items)
        clicks.update([] if winner is None else [winner])
    for method, expected in losses.items():
        (row,) = (
            row
            for row in result[method]
            if row.get("smoothing", 4) == 4 and row.get("no_click") != "scaled"
        )
        assert row["tuning_log_loss"] == pytest.approx(np.mean(expected[200:300]))
        assert row["test_log_loss"] == pytest.approx(np.mean(expected[300:]))

    def create_result(method):
        return CandidateResult(method, {}, [], [PredictionScore(x, 0, 1) for x in losses[method]])

    differences = np.subtract(losses["ctr"], losses["uniform"])
    expected = differences.mean(), differences.std(ddof=1) / math.sqrt(400)
    assert create_result("ctr").compare_test_loss(create_result("uniform")) == pytest.approx(
        expected
    )


def test_model_beats_ctr_when_strong_items_are_shown_together(evaluate_log, write_events, cli):
    path = write_events(generate_slates(12_000, 50))
    result = evaluate_log(path, "--batch=500")
    for method in BASELINES:
        assert (
            result[method][0]["test_difference"] > 3 * result[method][0]["test_difference_se"] > 0
        )
    assert result["position_ctr"][0]["test_log_loss"] < result["ctr"][0]["test_log_loss"]
    assert result["streamrank"][0]["test_mrr"] > result["ctr"][0]["test_mrr"]
    assert result["uniform"][0]["test_mrr"] == pytest.approx(np.mean(1 / np.arange(1, 6)))
    assert result["flags"].endswith(" --no-choice --position-bias")
    fitted = json.loads(cli("fit", path, "--format=json", *result["flags"].split()).stdout)
    assert {"positions", "no_choice_score"} <= fitted.keys()


def test_grid_tries_only_the_switches_that_are_not_given(evaluate_log, write_events, cli):
    path = write_events([event for event in generate_slates(200, 25) if event["winner"]])
    rows = evaluate_log(path, "--batch=50", "--prior=1")["streamrank"]
    assert len({(row["no_choice"], row["position_bias"]) for row in rows}) == 4
    flags = "--batch=50", "--prior=1", "--estimator=asr", "--choice", "--no-position-bias"
    output = cli("evaluate", path, *flags, "--set-prior=0.5").stdout
    assert "Best on the tuning part: --estimator asr --prior 1 --set-prior 0.5\n" in output
    assert all(text in output for text in (*BASELINES, "MRR", "NDCG@10", "paired standard error"))


def test_duplicates_and_other_boards_do_not_affect_a_board(evaluate_log, write_events):
    events = [event | {"id": index} for index, event in enumerate(generate_slates(200, 25))]
    flags = "--prior=1", "--position-bias"
    expected = evaluate_log(write_events(events), "--batch=10", *flags)
    copies = [event | {"board": board} for event in events for board in ("a", "b", "a")]
    result = evaluate_log(write_events(copies), "--batch=20", *flags)
    for method in ("streamrank", "elo", *BASELINES):
        assert result[method][0] == pytest.approx(expected[method][0], abs=2e-3)


def test_configured_half_life_is_disabled_for_a_log_without_ts(evaluate_log, write_events):
    path = write_events(generate_slates(200, 25))
    result = evaluate_log(path, "--config", RECOMMENDER_CONFIG, "--batch=50", "--prior=auto")
    assert result["flags"].startswith("--estimator asr-mle --half-life none --prior auto")


OPEN_BANDIT_COLUMNS = "-c group=timestamp -c ts=timestamp -c slot=position"


@pytest.mark.parametrize(
    ("name", "flags", "baselines"),
    [
        ("graphcm.jsonl.gz", "--skip-invalid --batch=50", BASELINES),
        # Popularity with a half-life is better on this log: see docs/evaluation.md.
        ("ebnerd.jsonl.gz", "--half-life=14d --batch=10", ("uniform", "ctr", "position_ctr")),
        ("open_bandit.parquet", f"--half-life=14d --batch=125 {OPEN_BANDIT_COLUMNS}", BASELINES),
    ],
)
def test_recommender_config_is_within_one_standard_error_of_the_baselines(
    evaluate_log, data, name, flags, baselines
):
    result = evaluate_log(
        data / name, "--config", RECOMMENDER_CONFIG, "--prior=auto", *flags.split()
    )
    for method in baselines:
        assert result[method][0]["test_difference"] >= -result[method][0]["test_difference_se"]
    if name != "open_bandit.parquet":  # with its 46 clicks, the difference is noise of either sign
        assert result["uniform"][0]["test_difference"] > 0


@pytest.mark.parametrize("table", ["", "[boards.default]\n"], ids=["global", "per_board"])
@pytest.mark.parametrize("option", ["max_set_members = 50", "position_bias = true"])
def test_grid_omits_asr_if_a_configured_option_needs_asr_mle(
    evaluate_log, write_events, tmp_path, table, option
):
    (config := tmp_path / "config.toml").write_text(table + option)
    path = write_events(generate_slates(200, 25))
    result = evaluate_log(path, "--config", config, "--batch=50", "--prior=1")
    assert {row["estimator"] for row in result["streamrank"]} == {"asr-mle"}


def test_a_tuning_part_with_only_retractions_is_an_error(cli, write_events):
    events = generate_slates(40, 25)
    result = cli("evaluate", write_events(events + [event | {"retract": True} for event in events]))
    assert result.exit_code == 1
    assert "the third quarter of the log has no outcome to predict" in result.stderr
