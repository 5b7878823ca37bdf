import threading

import numpy as np
import pytest

import streamrank
from streamrank.config.model_options import ModelOptions
from streamrank.pipeline import standard_errors as refresher
from tests.pipeline.driver import EPOCH, TaskDriver, generate_games


@pytest.mark.parametrize("end_stream", [TaskDriver.run_until_idle, TaskDriver.publish_final])
@pytest.mark.parametrize("item_count", [20, 1000])
def test_the_last_version_has_the_se_of_a_batch_fit(item_count, end_stream):
    driver, events = TaskDriver(), generate_games(6000, item_count)
    for part in (events[:3000], events[3000:]):
        driver.ingest_values(part)
        driver.time += 1
        driver.publish_slice()
    last = end_stream(driver)[-1]
    expected = streamrank.fit(events)
    assert driver.read_weights().se == pytest.approx(expected.se, rel=1e-4)
    assert last["items"][0]["worst_rank"] == expected.top(1)[0].worst_rank


def test_ingest_and_publishing_continue_while_se_is_computed(monkeypatch):
    release, compute_se = threading.Event(), refresher.estimate_uncertainty
    monkeypatch.setattr(refresher, compute_se.__name__, lambda x: release.wait() and compute_se(x))
    driver = TaskDriver()
    for seed in range(3):
        driver.ingest_values(generate_games(3000, 1000, seed))
        driver.time += 1
        (snapshot,) = driver.publish_slice()
        assert (snapshot["events"], snapshot["items"][0]["se"]) == (3000 * (seed + 1), None)
    release.set()
    assert driver.run_until_idle()[-1]["items"][0]["se"] > 0


def test_se_from_before_a_compaction_is_not_assigned_to_the_wrong_items():
    driver = TaskDriver(model=ModelOptions(half_life=1))
    driver.ingest_values([{**event, "ts": EPOCH - 1000} for event in generate_games(9000, 900)])
    driver.publish_slice()
    board = driver.boards["default"]
    driver.ingest_values([{**event, "ts": EPOCH} for event in generate_games(2000, 500, 1)])
    assert driver.boards["default"] is not board
    driver.run_until_idle()
    actual, expected = driver.read_weights(), streamrank.fit(generate_games(2000, 500, 1))
    assert [actual[item].se for item in expected.items] == pytest.approx(expected.se, rel=1e-4)


def test_a_share_of_zero_disables_se():
    driver = TaskDriver(se_share=0)
    driver.ingest_values(generate_games(100, 10))
    driver.publish_final()
    assert np.isnan(driver.read_weights().se).all()


def test_the_service_keeps_exact_covariances_only_within_its_memory_limit(monkeypatch):
    monkeypatch.setattr("streamrank.model.covariance_budget.TOTAL_COVARIANCE_BYTES", 200_000)
    driver, sizes = TaskDriver(), {"small": 100, "large": 390}
    events = {name: generate_games(3000, size, board=name) for name, size in sizes.items()}
    driver.ingest_values(events["small"] + events["large"])
    driver.run_until_idle()
    for name, tolerance in (("small", 1e-4), ("large", 0.15)):
        actual, expected = driver.task.view.snapshots[name], streamrank.fit(events[name])
        pair = expected.items[:2]
        assert actual.covariance.nbytes < 100_000
        assert actual.se == pytest.approx(expected.se[expected.find_all(actual.items)], rel=1e-4)
        assert actual.compare(*pair).se == pytest.approx(expected.compare(*pair).se, rel=tolerance)
