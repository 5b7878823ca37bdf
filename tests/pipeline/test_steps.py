"""Ingestion in bounded steps, and the limits on one record."""

import json
import math
import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from streamrank.config.model_options import ModelOptions
from streamrank.formats.deserializer import MAX_INVALID_EVENTS
from streamrank.formats.json_events import JsonDeserializer
from streamrank.pipeline.decode import DecodeStage
from streamrank.pipeline.steps import MAX_STEP_PAIRS, add_pending_lag, split_batch
from streamrank.pipeline.task import TaskOptions
from tests.pipeline.driver import (
    EPOCH,
    WIN,
    TaskDriver,
    create_records,
    encode_json,
    generate_games,
    get_error_message,
)

SET_OPTIONS = ModelOptions(set_prior=0.1)  # stores a ranking as one set per choice


def create_ranking(item_count):
    return {"ranking": list(range(item_count))}


def create_decode_stage():
    return DecodeStage({"T": JsonDeserializer(1024)}, TaskOptions(), time.perf_counter)


def run_steps(task, batch, free_bytes):
    steps = []
    while batch:
        steps.append(task.ingest_step(batch, EPOCH, free_bytes))
        assert steps[-1].ingested
        batch = steps[-1].remaining
    return steps


@pytest.mark.parametrize(
    ("array", "expected_message"),
    [
        ([0] * 490_000, "over 50,000"),
        ([WIN, *[{}] * (MAX_INVALID_EVENTS + 1)], "over 50,000"),
        ([create_ranking(700)] * 350, "85,627,500 loser→winner pairs, over max_record_pairs"),
    ],
    ids=["zeros", "empty objects", "rankings"],
)
def test_a_record_over_a_limit_is_one_dead_letter_and_its_neighbours_count(array, expected_message):
    driver = TaskDriver(model=SET_OPTIONS)
    malformed, dead_letter = driver.ingest_values([WIN, b"?", array, [WIN, WIN]])
    assert (malformed.value, dead_letter.value[:1000]) == (b"?", encode_json(array)[:1000])
    assert expected_message in get_error_message(dead_letter)
    stats = driver.task.view.ingest_stats
    assert (stats.records, stats.events, stats.rejected) == (4, 3, {"json": 1, "limit": 1})


def test_max_record_pairs_counts_the_pairs_of_valid_events():
    # 6 + 2 + 1 pairs, and none for the invalid event.
    array = [
        create_ranking(4),
        {"items": [1, 2, 3], "winner": 1},
        WIN,
        {"ranking": [*range(800), 0]},
    ]
    for limit, expected_events in ((9, 3), (8, 0)):
        driver = TaskDriver(max_record_pairs=limit)
        assert len(driver.ingest_values([[], array, []])) == 1
        assert driver.task.view.ingest_stats.events == expected_events


def test_a_large_array_of_valid_events_counts():
    driver, array = TaskDriver(), [{"winner": 10**20, "loser": 1}] * (MAX_INVALID_EVENTS + 1)
    (dead_letter,) = driver.ingest_values([WIN, [*array, 0], WIN])
    assert dead_letter.value == b"0"
    assert driver.task.view.ingest_stats.events == len(array) + 2


def test_excess_events_that_their_board_rejects_share_dead_letters():
    driver = TaskDriver(model=ModelOptions(half_life=60))
    undated = [{"winner": n, "loser": "b"} for n in range(MAX_INVALID_EVENTS + 20_000)]
    dead_letters = driver.task.ingest_batch(
        [create_records([[WIN | {"ts": EPOCH}, *undated]])], EPOCH
    )
    values = [json.loads(dead_letter.value) for dead_letter in dead_letters]
    single, shared = values[:MAX_INVALID_EVENTS], values[MAX_INVALID_EVENTS:]
    assert len(shared) <= 4
    assert single + [event for array in shared for event in array] == undated
    assert driver.task.view.ingest_stats.events == 1


def test_a_step_is_bounded_in_pairs():
    task = TaskDriver(model=SET_OPTIONS).task
    steps = run_steps(task, [create_records([create_ranking(200)] * 120)], 1 << 40)
    per_step = MAX_STEP_PAIRS // (200 * 199 // 2)
    assert [step.ingested[0].next_offset for step in steps] == [per_step, 2 * per_step, 120]


def test_long_rankings_are_within_the_default_limits():
    driver = TaskDriver()
    assert not driver.ingest_values([create_ranking(50_000), [create_ranking(700)] * 350])
    assert driver.task.view.ingest_stats.events == 351


def test_a_step_is_bounded_in_dead_letters():
    batch = [create_records([[0] * 10_000] * 50)]
    step = TaskDriver().task.ingest_step(batch, EPOCH)
    assert len(step.dead_letters) == MAX_INVALID_EVENTS
    assert add_pending_lag({"T": {0: 7}}, step.remaining) == {"T": {0: 7 + 45}}


@pytest.mark.parametrize(("values", "is_kept"), [([WIN, b"?"], True), ([[0] * 1000], False)])
def test_decode_ahead_keeps_no_result_that_is_large_for_its_input(values, is_kept):
    stage, part = create_decode_stage(), create_records(values, timestamp=1.0)
    stage.decode_ahead([part])
    # Without free memory, only a result that was decoded ahead can be returned.
    assert isinstance(stage.decode_step([part], EPOCH, 0), int) != is_kept


def test_a_part_that_was_split_after_decode_ahead_counts_each_record_once():
    task, part = TaskDriver().task, create_records([WIN] * 5, timestamp=1.0)
    task.decode_ahead([part])
    head, tail = split_batch([part], 2)
    task.ingest_batch(head + tail, EPOCH)
    assert (task.view.ingest_stats.events, task.offsets) == (5, {"T": {0: 5}})


@pytest.mark.parametrize("predecoded", [False, True], ids=["inline", "predecoded"])
def test_free_memory_changes_the_steps_but_not_the_result(predecoded):
    values = generate_games(900, 20)
    for index in range(0, 900, 70):
        values[index : index + 3] = [b"?%d" % index, [WIN, index], b" " * 200]
    batch = [
        create_records([], 3, partition=2),
        create_records(values[:500], 10, timestamp=1.0),
        create_records([], 4, partition=2),
        replace(create_records(values[500:], 20, partition=1, timestamp=1.0), next_offset=999),
    ]
    unsplit, stepped = TaskDriver(max_record_bytes=100), TaskDriver(max_record_bytes=100)
    expected_dead_letters = unsplit.task.ingest_batch(batch, EPOCH)
    if predecoded:
        stepped.task.decode_ahead([batch[1], batch[3]])
    steps = run_steps(stepped.task, batch, 600_000)
    assert len(steps) > 4
    assert [message for step in steps for message in step.dead_letters] == expected_dead_letters
    assert [m.value for m in expected_dead_letters[-3:]] == [b"?840", b"840", b" " * 200]
    assert stepped.task.offsets == {"T": {0: 510, 1: 999, 2: 4}}
    expected, actual = (
        {row["item"]: row["score"] for row in driver.publish_final()[0]["items"]}
        for driver in (unsplit, stepped)
    )
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("value", [create_ranking(700), WIN | {"extra": [[]] * 100_000}])
def test_a_record_that_does_not_fit_changes_nothing_until_it_does(value):
    task, batch = TaskDriver().task, [create_records([value])]
    step = task.ingest_step(batch, EPOCH, 1 << 20)
    assert (step.ingested, step.dead_letters, task.offsets) == ((), (), {})
    assert step.remaining == batch
    assert step.required_bytes > 1 << 20
    task.ingest_step(batch, EPOCH, step.required_bytes)
    assert task.view.ingest_stats.events == 1


@pytest.mark.parametrize("element", [WIN, create_ranking(9), WIN | {"extra": [[[[{}]]]] * 9}])
def test_the_decode_estimate_covers_the_allocations(element):
    batch = [create_records([[element] * 5000])]
    stage = create_decode_stage()
    stage.decode_step([create_records([element])], EPOCH, math.inf)  # loads the kernels
    tracemalloc.start()
    try:
        decoded = stage.decode_step(batch, EPOCH, math.inf)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.all(decoded.pair_counts >= 5000)
    assert peak_bytes <= JsonDeserializer(1024).estimate_decode_bytes(batch[0].values[0])
