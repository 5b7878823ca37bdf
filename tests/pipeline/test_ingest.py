import math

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

MAX_BYTES = 65_536


def test_an_invalid_record_becomes_a_dead_letter_and_its_neighbours_count():
    driver = TaskDriver()
    headers = (("trace", b"1"), ("trace", None))
    batch = [
        create_records([WIN], first_offset=5, timestamp=EPOCH),
        create_records(
            [WIN, Record(b"\xff", b"{oops", headers), WIN], 40, partition=3, timestamp=EPOCH
        ),
    ]
    (dead_letter,) = driver.task.ingest_batch(batch, EPOCH)
    assert (dead_letter.stream, dead_letter.key, dead_letter.value) == ("dead", b"\xff", b"{oops")
    assert dead_letter.headers[:-1] == (
        *headers,
        ("streamrank.reason", b"json"),
        ("__connect.errors.topic", b"T"),
        ("__connect.errors.partition", b"3"),
        ("__connect.errors.offset", b"41"),
    )
    assert get_error_message(dead_letter).startswith("broken JSON")
    (snapshot,) = driver.publish_final()
    assert (snapshot["events"], snapshot["offsets"]) == (3, {"T": {"0": 6, "3": 43}})
    stats = driver.task.view.ingest_stats
    assert (stats.records, stats.events, stats.rejected) == (4, 3, {"json": 1})


def test_only_the_invalid_events_of_an_array_are_dead_letters():
    driver, invalid = TaskDriver(), {"winner": "a", "loser": "a"}
    dead_letters = driver.ingest_values([WIN, [WIN, invalid, WIN, 7]])
    assert [dead_letter.value for dead_letter in dead_letters] == [encode_json(invalid), b"7"]
    assert {dict(m.headers)["__connect.errors.offset"] for m in dead_letters} == {b"1"}
    assert driver.publish_final()[0]["events"] == 3


def test_a_null_value_stays_null_and_an_empty_one_empty():
    dead_letters = TaskDriver().ingest_values([Record(b"k", None), Record(b"k", b"")])
    assert [dead_letter.value for dead_letter in dead_letters] == [None, b""]


def test_input_that_changes_no_board_advances_the_offsets_and_publishes_nothing():
    driver = TaskDriver()
    driver.ingest_values([WIN | {"id": 1}])
    driver.run_until_idle()
    driver.ingest_values([WIN | {"id": 1}, b"?"])
    markers = create_records([], first_offset=9, partition=1)
    assert driver.task.ingest_batch([markers], EPOCH) == []
    assert driver.task.offsets == {"T": {0: 3, 1: 9}}
    assert driver.task.is_finished and driver.task.view.ingest_stats.duplicates == 1
    assert driver.publish_final() == []


@pytest.mark.parametrize(
    ("record", "keeps_key"),
    [
        (Record(b"k", b"x" * MAX_BYTES, (("h", b"v"),)), True),
        (Record(b"k" * MAX_BYTES, b"x" * MAX_BYTES), False),
        (Record(b"k", b"x", (("h", b""),) * MAX_BYTES), False),
    ],
    ids=["value", "key", "headers"],
)
def test_an_oversized_dead_letter_is_truncated_and_has_a_size_header(record, keeps_key):
    (dead_letter,) = TaskDriver(max_message_bytes=MAX_BYTES).ingest_values([record])
    assert dead_letter.size <= MAX_BYTES
    assert dead_letter.value and record.value.startswith(dead_letter.value)
    assert dead_letter.key == (record.key if keeps_key else None)
    headers = dict(dead_letter.headers)
    assert int(headers["streamrank.truncated"]) > MAX_BYTES
    assert headers["__connect.errors.offset"] == b"0"


def test_one_array_cannot_multiply_its_key_without_bound():
    dead_letters = TaskDriver(max_message_bytes=MAX_BYTES).ingest_values(
        [Record(b"k" * 50_000, encode_json([1] * 2000))]
    )
    assert [dead_letter.value for dead_letter in dead_letters] == [b"1"] * 2000
    assert sum(dead_letter.size for dead_letter in dead_letters) < 17 * MAX_BYTES + 2000 * 300


def test_the_record_timestamp_is_the_default_time_of_an_event():
    driver = TaskDriver(model=ModelOptions(half_life=100))
    driver.ingest_values([WIN], age=200)
    driver.ingest_values([WIN])
    assert driver.publish_final()[0]["items"][0]["comparisons"] == pytest.approx(1.25, abs=1e-3)
    (dead_letter,) = driver.task.ingest_batch([create_records([WIN], timestamp=None)], EPOCH)
    assert "ts" in get_error_message(dead_letter)


def test_log_loss_uses_the_scores_from_before_the_batch():
    driver = TaskDriver(model=ModelOptions(prior=1e-6))
    reverse_win = {"winner": "b", "loser": "a"}
    driver.ingest_values([WIN, WIN, WIN, reverse_win])
    driver.run_until_idle()
    driver.ingest_values([reverse_win, reverse_win])
    assert driver.task.view.ingest_stats.batch_log_loss == pytest.approx(math.log(4), abs=1e-4)


def test_a_long_integer_id_in_an_array_is_exact():
    driver = TaskDriver()
    assert driver.ingest_values([WIN, [WIN, {"winner": 10**20 + 1, "loser": "a"}]]) == []
    assert str(10**20 + 1) in {row["item"] for row in driver.publish_final()[0]["items"]}


def test_each_mark_change_is_drained_once():
    driver = TaskDriver()
    driver.ingest_values([WIN, {"item": "a", "hidden": True, "ts": EPOCH - 5}])
    assert driver.task.drain_mark_changes() == {("default", "a"): (EPOCH - 5, True)}
    assert driver.task.drain_mark_changes() == {}
