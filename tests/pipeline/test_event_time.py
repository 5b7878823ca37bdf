"""Event time is capped by the record timestamp and by the service's clock."""

import math
from dataclasses import replace

import pytest

from streamrank.config.model_options import ModelOptions
from streamrank.formats.records import Record
from tests.pipeline.driver import (
    EPOCH,
    WIN,
    TaskDriver,
    create_records,
    encode_json,
    get_error_message,
)

LOSS = {"winner": "b", "loser": "a"}
HALF_LIFE, DAY = 600, 86400


def create_driver():
    """Create a board with 30 wins for a at EPOCH."""
    driver = TaskDriver(model=ModelOptions(half_life=HALF_LIFE))
    driver.task.ingest_batch([create_records([WIN] * 30, timestamp=EPOCH)], EPOCH)
    return driver


def get_comparison_count(driver):
    return driver.publish_final()[0]["items"][0]["comparisons"]


@pytest.mark.parametrize("event", [LOSS, LOSS | {"ts": EPOCH + 3000}], ids=["no ts", "ts"])
@pytest.mark.parametrize("skew", [3000, DAY])
def test_a_future_record_timestamp_does_not_decay_the_board(event, skew):
    driver = create_driver()
    records = create_records([event], 30, timestamp=EPOCH + skew)
    assert driver.task.ingest_batch([records], EPOCH) == []
    first = driver.publish_final()[0]["items"][0]
    assert (first["item"], first["comparisons"]) == ("a", pytest.approx(31))


@pytest.mark.parametrize("timestamp", [EPOCH + DAY + 1, EPOCH * 1000], ids=["day", "microseconds"])
def test_a_record_over_a_day_ahead_is_one_dead_letter(timestamp):
    driver = create_driver()
    batch = [
        create_records([[LOSS, LOSS]], 30, timestamp=timestamp),
        create_records([WIN], 0, 1, EPOCH),
    ]
    (dead_letter,) = driver.task.ingest_batch(batch, EPOCH)
    assert dead_letter.value == encode_json([LOSS, LOSS])
    assert "milliseconds" in get_error_message(dead_letter)
    assert driver.task.view.ingest_stats.rejected == {"ts": 1}
    assert get_comparison_count(driver) == pytest.approx(31)


@pytest.mark.parametrize("predecoded", [False, True], ids=["inline", "predecoded"])
@pytest.mark.parametrize("timestamp", [EPOCH + 3000, math.nan, -0.001])
def test_a_replay_caps_event_time_at_the_recorded_read_time(timestamp, predecoded):
    driver, batch = create_driver(), create_records([LOSS], 30, timestamp=timestamp)
    if predecoded:
        driver.task.decode_ahead([replace(batch, read_time=EPOCH + 9 * DAY)])
    batch = replace(batch, read_time=EPOCH + HALF_LIFE)
    assert driver.task.ingest_batch([batch], EPOCH + 9 * DAY) == []
    assert get_comparison_count(driver) == pytest.approx(30 / 2 + 1)


def test_a_replay_does_not_reuse_a_substituted_timestamp_from_decode_ahead():
    driver = create_driver()
    first_read, replay = (
        replace(create_records([LOSS], 30, timestamp=read_time), read_time=read_time)
        for read_time in (EPOCH + 9 * DAY, EPOCH + HALF_LIFE)
    )
    driver.task.decode_ahead([first_read])
    driver.task.ingest_batch([replay], EPOCH + 9 * DAY)
    assert get_comparison_count(driver) == pytest.approx(30 / 2 + 1)


def test_a_replay_rejects_a_future_record_after_its_time_has_passed():
    batch = replace(create_records([LOSS], 30, timestamp=EPOCH + 2 * DAY), read_time=EPOCH)
    assert len(create_driver().task.ingest_batch([batch], EPOCH + 9 * DAY)) == 1


@pytest.mark.parametrize(
    ("timestamp_ms", "expected"), [(1234, 1234), (0, 0), (-1, None), (None, None)]
)
@pytest.mark.parametrize("value", [b"?", b"?" * 70_000], ids=["whole", "truncated"])
def test_a_dead_letter_keeps_the_record_timestamp(value, timestamp_ms, expected):
    (dead_letter,) = TaskDriver(max_message_bytes=65_536).ingest_values(
        [Record(None, value, (), timestamp_ms)]
    )
    assert dead_letter.timestamp_ms == expected
    header = dict(dead_letter.headers).get("streamrank.timestamp")
    assert header == (None if expected is None else b"%d" % expected)


def test_an_event_with_a_capped_record_timestamp_is_retracted_at_its_capped_time():
    driver, event, timestamp = create_driver(), LOSS | {"weight": 1.8e12}, EPOCH + 3000
    retraction = event | {"retract": True, "ts": timestamp}
    for values, now in (([[], [event]], EPOCH), ([retraction], EPOCH + HALF_LIFE)):
        assert driver.task.ingest_batch([create_records(values, 30, 0, timestamp)], now) == []
    first = driver.publish_final()[0]["items"][0]
    assert (first["item"], first["comparisons"]) == ("a", pytest.approx(30))
