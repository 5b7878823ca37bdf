import json
import math
from itertools import pairwise

import pytest

from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.pipeline.task import LocalTask, TaskOptions
from streamrank.state import State
from tests import oracle
from tests.pipeline.driver import EPOCH, WIN, TaskDriver, generate_games


def create_one_win_per_board(board_count):
    return [WIN | {"board": str(board)} for board in range(board_count)]


def parse_weights_parts(messages):
    return [json.loads(m.value) for m in messages if m.stream == "weights" and m.value]


@pytest.mark.parametrize("end_stream", [TaskDriver.run_until_idle, TaskDriver.publish_final])
def test_a_stream_ends_in_one_converged_snapshot_and_an_exact_full_copy(end_stream):
    driver, events = TaskDriver(iterations=1, top_k=3), generate_games(3000, 300)
    snapshots = []
    for start in range(0, 3000, 500):
        driver.ingest_values(events[start : start + 500])
        driver.time += 0.06
        snapshots += driver.publish_slice()
    assert [s["events"] for s in snapshots] == [500, 1000, 1500, 2000, 2500, 3000]
    assert not any(s["convergence"]["converged"] for s in snapshots)
    (last,) = end_stream(driver)
    assert last["convergence"]["converged"] and len(last["items"]) == 3
    assert all(a["version"] < b["version"] for a, b in pairwise([*snapshots, last]))
    assembled = driver.read_weights()
    assert (assembled.version, assembled.convergence.converged) == (last["version"], True)
    assert oracle.compute_max_error(assembled, oracle.fit_scores(events)) < 1e-5
    assert driver.task.is_finished and driver.task.get_wait_seconds() == math.inf
    assert driver.publish_slice(idle=True) == driver.publish_final() == []


def test_a_new_event_is_published_within_the_interval():
    driver = TaskDriver()
    driver.ingest_values([WIN])
    assert len(driver.publish_slice()) == 1
    driver.ingest_values([WIN])
    assert driver.publish_slice() == []
    assert 0 < driver.task.get_wait_seconds() <= 0.05
    driver.time += 0.05
    assert [snapshot["events"] for snapshot in driver.publish_slice()] == [2]


def test_only_boards_that_changed_are_published():
    driver = TaskDriver()
    driver.ingest_values(create_one_win_per_board(5))
    driver.run_until_idle()
    driver.ingest_values([WIN | {"board": "3"}])
    assert {snapshot["board"] for snapshot in driver.run_until_idle()} == {"3"}
    assert [m.key for m in driver.log[-2:]] == [b"3", b"3/0"]


def test_time_slices_are_bounded_and_boards_are_published_in_fifo_order():
    driver, slices = TaskDriver(tick=1e-3), []
    driver.ingest_values([WIN | {"board": "busy"}])
    driver.ingest_values(create_one_win_per_board(500))
    for _ in range(8):
        driver.ingest_values([WIN | {"board": "busy"}], age=60)
        driver.time += 10
        slices.append([snapshot["board"] for snapshot in driver.publish_slice()])
    assert max(map(len, slices)) <= 100
    order = [board for boards in slices for board in boards]
    assert order[:502] == ["busy", *map(str, range(500)), "busy"]


def test_an_idle_board_converges_while_another_stays_busy():
    driver, events = TaskDriver(iterations=1), generate_games(2000, 300, board="idle")
    driver.ingest_values(events)
    for _ in range(100):
        driver.ingest_values([WIN])
        driver.time += 0.06
        driver.publish_slice(idle=False)
    assert oracle.compute_max_error(driver.read_weights("idle"), oracle.fit_scores(events)) < 1e-5


@pytest.mark.parametrize(("age", "min_share", "max_share"), [(60, 0.05, 0.11), (0, 0.55, 0.82)])
def test_publishing_takes_a_small_share_of_a_backlog_and_more_when_caught_up(
    age, min_share, max_share
):
    driver, publish_seconds = TaskDriver(tick=1e-3), 0.0
    for _ in range(250):
        driver.ingest_values(create_one_win_per_board(60), age)
        start = driver.time = driver.time + 0.03
        if driver.publish_slice():
            publish_seconds += driver.time - start
    assert min_share < publish_seconds / driver.time < max_share


def test_a_large_busy_board_sends_deltas_with_few_full_copies_and_the_keys_stay_bounded():
    driver = TaskDriver(min_change=0.05)
    driver.ingest_values(generate_games(20_000, 1000))
    driver.run_until_idle()
    driver.log.clear()
    for seed in range(60):
        driver.ingest_values(generate_games(50, 1000, seed + 1))
        driver.time += 0.06
        driver.publish_slice()
    sent = parse_weights_parts(driver.log)
    copies = [part for part in sent if part["part"] == 0]
    assert len(sent) == 60 and 1 <= len(copies) <= 10
    assert all(len(part["items"]) < 300 for part in sent if part["part"])
    driver.run_until_idle()
    latest = {m.key: m.value for m in driver.log if m.stream == "weights"}
    assert [key for key, value in latest.items() if value] == [b"default/0"]


def test_full_copies_take_at_most_a_tenth_of_the_time_however_often_the_input_pauses():
    # A full copy takes at least one tick.
    driver = TaskDriver(tick=0.01, idle_after="1ms", iterations=1000)
    driver.ingest_values(generate_games(3000, 300) + generate_games(3000, 300, board="other"))
    driver.run_until_idle()
    start, before = driver.time, driver.task.view.publish_stats.full_copies
    for seed in range(10):
        driver.ingest_values(generate_games(5, 300, seed) + generate_games(5, 300, seed, "other"))
        driver.run_until_idle()
        assert driver.read_weights().convergence.converged
        assert driver.read_weights("other").convergence.converged
    assert driver.task.view.publish_stats.full_copies - before == 20
    assert 19 * driver.tick < 0.1 * (driver.time - start)


def test_a_hidden_item_is_removed_from_both_topics():
    driver = TaskDriver()
    driver.ingest_values(generate_games(3000, 300))
    driver.run_until_idle()
    driver.ingest_values([{"item": "7", "hidden": True}])
    driver.time += 0.1
    (snapshot,) = driver.publish_slice()
    assert snapshot["item_count"] == len(driver.read_weights()) == 299
    assert "7" not in driver.read_weights()
    assert "7" not in [row["item"] for row in snapshot["items"]]


def test_every_message_fits_the_limit_for_the_longest_ids():
    driver, board = TaskDriver(max_message_bytes=65_536), "\x02" * 1024
    names = [f"{number:03}" + "\x01" * 1021 for number in range(100)]
    driver.ingest_values([{"winner": a, "loser": b, "board": board} for a, b in pairwise(names)])
    (snapshot,) = driver.publish_final()
    assert max(message.size for message in driver.log) <= 65_536
    assert 0 < len(snapshot["items"]) < 100 and set(driver.read_weights(board).items) == set(names)


def test_without_weights_only_snapshots_are_sent():
    driver = TaskDriver(weights=False, iterations=1)
    driver.ingest_values(generate_games(3000, 300))
    assert driver.run_until_idle()[-1]["convergence"]["converged"]
    assert {message.stream for message in driver.log} == {"snapshots"}


def test_republishing_sends_every_board_in_full_under_a_raised_version():
    driver = TaskDriver()
    driver.ingest_values(generate_games(3000, 300) + create_one_win_per_board(3))
    driver.run_until_idle()
    driver.log.clear()
    driver.task.version = 1000
    driver.task.version = 5
    driver.task.republish_boards()
    versions = sorted(snapshot["version"] for snapshot in driver.run_until_idle())
    assert versions == [1001, 1002, 1003, 1004]
    sizes = [len(driver.read_weights(board)) for board in ("default", "0", "1", "2")]
    assert sizes == [300, 2, 2, 2]


def test_a_restored_task_resumes_and_deletes_the_keys_that_it_used_before():
    # With `se` enabled, the number of keys would depend on thread timing.
    driver, events = TaskDriver(se_share=0), generate_games(3000, 300)
    for chunk in (events[:2000], events[2000:2001], events[2001:2002]):
        driver.ingest_values(chunk)
        driver.time += 0.1
        driver.publish_slice()
    state, version = driver.task.export_state(), driver.task.version
    state = State(json.loads(json.dumps(state.meta)), state.arrays)
    driver.task = LocalTask.from_state(state, ModelOptions(), {}, StoreOptions(), TaskOptions())
    assert driver.task.offsets == {"T": {0: 2002}} and not driver.task.is_finished
    driver.ingest_values(events[2002:])
    (snapshot,) = driver.publish_final()
    assert (snapshot["version"], snapshot["events"]) == (version + 1, 3000)
    assert oracle.compute_max_error(driver.read_weights(), oracle.fit_scores(events)) < 1e-5
    assert [m.key for m in driver.log if m.value is None] == [b"default/1", b"default/2"]


def test_a_view_is_immutable():
    driver = TaskDriver()
    driver.ingest_values([WIN])
    driver.run_until_idle()
    view = driver.task.view
    driver.ingest_values([WIN, WIN | {"board": "new"}, b"?"])
    driver.run_until_idle()
    assert list(view.snapshots) == ["default"]
    assert (view.ingest_stats.events, view.ingest_stats.rejected) == (1, {})
    assert view.snapshots["default"].offsets == {"T": {0: 1}}
    assert view.snapshots["default"].time.timestamp() == pytest.approx(EPOCH, abs=1)
    assert driver.task.view.sizes.boards == 2


def test_a_board_that_waits_for_its_full_copy_does_not_block_a_small_one():
    driver = TaskDriver(tick=0.5, iterations=1, se_share=0)
    driver.ingest_values(generate_games(3000, 300))
    driver.publish_slice()  # its first copy takes 0.5 s, so the next may start 5 s later
    driver.tick = 1e-4
    for step in range(6):
        if step == 2:
            driver.ingest_values(generate_games(200, 20, board="small"))
        driver.time += 0.3
        driver.publish_slice(idle=True)
    assert driver.read_weights("small").convergence.converged
    assert not driver.read_weights().convergence.converged and driver.task.get_wait_seconds() > 0
    assert [snapshot["board"] for snapshot in driver.run_until_idle()] == ["default"]


def test_one_long_stall_does_not_delay_publishing_in_proportion():
    driver = TaskDriver(tick=5)
    driver.ingest_values([WIN], age=60)
    driver.publish_slice()
    driver.tick = 1e-4
    driver.ingest_values([WIN], age=60)
    assert len(driver.publish_slice()) == 1
