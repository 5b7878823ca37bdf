"""The output's volume and delays under a light load, on the driver's fake clock."""

import json

import numpy as np
import pytest

from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.pipeline.task import LocalTask, TaskOptions
from tests.pipeline.driver import WIN, TaskDriver, generate_games


def create_converged_driver(item_count=3000, **options):
    driver = TaskDriver(tick=1e-5, **options)
    driver.ingest_values(generate_games(10 * item_count, item_count))
    driver.run_until_idle()
    driver.time += 100
    driver.log.clear()
    return driver


def run_until(driver, end_time, arrivals):
    """Publish until `end_time`, and append (time, events) for each version to its stream's list."""
    while driver.time + (wait_seconds := driver.task.get_wait_seconds()) < end_time:
        driver.time += wait_seconds
        first_index = len(driver.log)
        driver.publish_slice(idle=True)
        for message in driver.log[first_index:]:
            if message.value and (event_count := json.loads(message.value).get("events")):
                arrivals[message.stream].append((driver.time, event_count))
    driver.time = max(driver.time, end_time)


@pytest.mark.parametrize(("rate", "seconds"), [(25, 15), (2, 15), (0.3, 60), (0.18, 60)])
def test_a_light_load_has_bounded_output_and_delays(rate, seconds):
    driver, arrivals = create_converged_driver(se_share=0), {"weights": [], "snapshots": []}
    start = driver.time
    send_times = start + np.arange(int(rate * seconds)) / rate
    for send_time, event in zip(send_times, generate_games(len(send_times), 3000, 1), strict=True):
        run_until(driver, send_time, arrivals)
        driver.ingest_values([event])
    run_until(driver, start + seconds, arrivals)
    assert sum(message.size for message in driver.log) / seconds < 150_000
    run_until(driver, send_times[-1] + 5.5, arrivals)
    assert driver.task.is_finished and driver.read_weights().convergence.converged
    for stream, max_delay in (("weights", 0.19), ("snapshots", 2.56)):
        times, counts = np.array(arrivals[stream]).T
        indices = counts.searchsorted(30_001 + np.arange(len(send_times)))
        assert (times[indices] - send_times).max() < max_delay


@pytest.mark.parametrize(
    ("options", "event_count", "expected_count"),
    [({}, 100, 1), ({}, 5000, 4), ({"snapshot_interval": "1ms"}, 100, 4), ({"top_k": 10}, 100, 4)],
)
def test_only_large_snapshot_messages_for_few_events_are_deferred(
    options, event_count, expected_count
):
    driver, snapshots = create_converged_driver(1000, se_share=0, **options), []
    for seed in range(4):
        driver.ingest_values(generate_games(event_count, 1000, seed + 1))
        driver.time += 0.1
        snapshots += driver.publish_slice()
    assert len(snapshots) == expected_count


def test_the_exit_sends_a_small_board_whose_snapshot_message_is_deferred():
    driver = create_converged_driver(200, iterations=1000)
    for seed in (1, 2):
        driver.ingest_values(generate_games(1, 200, seed))
        driver.time += 0.1
        snapshots = driver.publish_slice()
    assert snapshots == []
    (last,) = driver.publish_final()
    assert last["events"] == 2002 and last["convergence"]["converged"]
    assert driver.task.is_finished


@pytest.mark.parametrize("is_replayed", [False, True])
def test_a_new_event_is_published_ahead_of_restored_or_replayed_boards(is_replayed):
    driver, events = TaskDriver(tick=1e-3), [WIN | {"board": str(board)} for board in range(500)]
    driver.ingest_values(events)
    if not is_replayed:
        state, options = driver.task.export_state(), (ModelOptions(), {}, StoreOptions())
        driver.task = LocalTask.from_state(state, *options, TaskOptions())
    driver.task.republish_boards()
    driver.ingest_values(events[-1:])
    first, *others = driver.publish_slice()
    assert (first["board"], first["events"]) == ("499", 2) and others
    driver.publish_final()
    snapshots = driver.task.view.snapshots.values()
    assert len(snapshots) == 500 and all(each.convergence.converged for each in snapshots)
