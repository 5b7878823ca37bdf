import math
import re
import time
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from streamrank.events.rejection import REASONS
from streamrank.monitoring.metrics import MAX_LABELLED_BOARDS, Metrics
from streamrank.monitoring.status import ServiceStatus
from streamrank.pipeline.roles import Role
from streamrank.pipeline.view import TaskView
from streamrank.snapshot import Convergence, Snapshot
from tests.pipeline.driver import TaskDriver

WIN = {"winner": "a", "loser": "b"}


def scrape_samples(metrics):
    """Return the samples, keyed by name without the prefix, followed by their label values."""
    return {
        " ".join([sample.name.removeprefix("streamrank_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(metrics.render_metrics().decode())
        for sample in family.samples
        if sample.name.startswith("streamrank_")
    }


def test_every_counter_exists_at_zero_before_there_is_a_task():
    samples = scrape_samples(Metrics(ServiceStatus()))
    counters = {name: value for name, value in samples.items() if "_total" in name}
    assert {f"rejected_events_total {reason}" for reason in REASONS} < counters.keys()
    assert counters["rejected_events_total conflict"] == 0
    assert set(counters.values()) == {0}
    assert samples["ready"] == samples["leader"] == samples["items"] == 0
    assert [value for name, value in samples.items() if name.startswith("build_info ")] == [1]


def test_the_task_is_read_at_scrape_time():
    driver = TaskDriver()
    metrics = Metrics(ServiceStatus(lambda: driver.task.view))
    slate = {"items": ["c", "d", "e"], "winner": "c"}
    driver.ingest_values([WIN | {"id": 1}, WIN | {"id": 1}, slate, b"{"], age=2)
    assert scrape_samples(metrics)["snapshots_total"] == 0
    driver.publish_final()
    samples = scrape_samples(metrics)
    expected = {
        "records_total": 4,
        "events_total": 2,
        "duplicate_events_total": 1,
        "rejected_events_total json": 1,
        "boards": 1,
        "items": 5,
        "sets": 1,
        "components": 2,
        "converged": 1,
        "board_events default": 2,
        "snapshots_total": 1,
        "published_bytes_total": sum(len(m.key) + len(m.value) for m in driver.log),
        "snapshot_delay_seconds_bucket 1.0": 0,
        "snapshot_delay_seconds_bucket 2.5": 1,
        "snapshot_delay_seconds_count": 1,
    }
    assert {name: samples[name] for name in expected} == expected
    assert samples["batch_log_loss"] == pytest.approx(math.log(2 * 3) / 2)
    assert samples["estimated_error"] < 1e-5
    assert samples["last_snapshot_timestamp_seconds"] == pytest.approx(1.8e9, abs=1)
    assert all(samples[f"stage_seconds_total {s}"] for s in ("decode", "fold", "solve", "encode"))


def test_the_relative_log_loss_is_over_one_after_an_upset():
    driver = TaskDriver()
    metrics = Metrics(ServiceStatus(lambda: driver.task.view))
    assert math.isnan(scrape_samples(metrics)["relative_log_loss"])
    driver.ingest_values([WIN | {"weight": 9}, {"ranking": list("vwxyz")}])
    guess = 9 * math.log(2) + math.log(math.factorial(5))
    assert scrape_samples(metrics)["guess_log_loss_total"] == pytest.approx(guess)
    scores = {row["item"]: row["score"] for row in driver.publish_final()[0]["items"]}
    driver.ingest_values([{"winner": "b", "loser": "a"}])
    expected = (guess + math.log1p(math.exp(scores["a"] - scores["b"]))) / (guess + math.log(2))
    assert scrape_samples(metrics)["relative_log_loss"] == pytest.approx(expected) and expected > 1


def test_the_service_status_is_exported():
    status, start_time = ServiceStatus(role=Role.LEADING, lag={"T": {0: 5, 1: 0}}), time.time()
    counters = status.counters
    counters.stage_seconds["read"] += 0.75
    with pytest.raises(OSError), counters.time_stage("checkpoint"):
        raise OSError
    counters.checkpoint_failures += 1
    counters.checkpoints = counters.checkpoints.add_write(4096)
    samples = scrape_samples(Metrics(status))
    assert samples["ready"] == samples["leader"] == 1
    assert (samples["lag_records 0 T"], samples["lag_records 1 T"]) == (5, 0)
    assert samples["stage_seconds_total read"] == 0.75
    assert samples["stage_seconds_total checkpoint"] > 0
    assert samples["checkpoints_total"] == samples["checkpoint_failures_total"] == 1
    assert start_time <= samples["last_checkpoint_timestamp_seconds"] <= time.time()
    assert scrape_samples(Metrics(ServiceStatus()))["checkpoints_total"] == 0


def test_board_labels_are_bounded_and_escaped():
    driver, special_name = TaskDriver(), 'a"} 1\nstreamrank_ready 7\\'
    metrics = Metrics(ServiceStatus(lambda: driver.task.view))

    def get_labelled_boards():
        driver.publish_final()
        return {name for name in scrape_samples(metrics) if name.startswith("board_items ")}

    driver.ingest_values(
        [WIN | {"board": str(n)} for n in range(50)] + [WIN | {"board": special_name}] * 2
    )
    first = get_labelled_boards()
    assert len(first) == MAX_LABELLED_BOARDS and f"board_items {special_name}" in first
    driver.ingest_values([WIN | {"board": "late"}] * 9)
    assert get_labelled_boards() == first
    assert (scrape_samples(metrics)["boards"], scrape_samples(metrics)["ready"]) == (52, 0)


def test_the_manual_lists_every_metric():
    page = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text()
    text = Metrics(ServiceStatus()).render_metrics().decode()
    names = re.findall(r"# TYPE streamrank_(\w+)", text)
    assert names and [name for name in names if f"`{name}`" not in page] == []


def test_the_convergence_rate_is_the_ratio_of_successive_residuals():
    def create_snapshot(ratio):
        trace = tuple(Convergence(False, k, ratio**k, 1.0) for k in range(30))
        return replace(Snapshot.create_empty(), trace=trace)

    boards = {"fast": create_snapshot(0.5), "slow": create_snapshot(0.9)}
    boards["new"] = Snapshot.create_empty()
    samples = scrape_samples(Metrics(ServiceStatus(lambda: TaskView(boards))))
    rates = [samples[f"board_convergence_rate {name}"] for name in boards]
    assert [*rates, samples["convergence_rate"]] == pytest.approx([0.5, 0.9, 0, 0.9])
