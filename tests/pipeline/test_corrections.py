"""Corrections and conflicts in the service."""

from streamrank.config.model_options import ModelOptions
from tests.pipeline.driver import EPOCH, TaskDriver, encode_json

ORIGINAL = {"winner": "a", "loser": "b", "id": "vote"}
CORRECTION = {"winner": "b", "loser": "a", "id": "vote"}


def test_a_conflict_is_a_dead_letter_until_the_original_is_retracted():
    driver, events = TaskDriver(), [ORIGINAL, ORIGINAL | {"retract": True}, CORRECTION]
    [dead_letter] = driver.ingest_values([ORIGINAL, CORRECTION])
    assert (dead_letter.stream, dead_letter.value) == ("dead", encode_json(CORRECTION))
    assert driver.ingest_values(events * 2) == []
    stats = driver.task.view.ingest_stats
    assert (stats.events, stats.duplicates, stats.rejected) == (3, 4, {"conflict": 1})
    driver.publish_final()
    assert [row.item for row in driver.read_weights().top(None)] == ["b", "a"]


def test_an_event_with_a_future_ts_is_retracted_at_its_capped_time():
    driver = TaskDriver(model=ModelOptions(half_life=600))
    event = {"winner": "c", "loser": "d", "ts": EPOCH + 3000}
    driver.ingest_values([event, event, ORIGINAL])
    driver.time += 600
    driver.ingest_values([event | {"retract": True}, CORRECTION | {"id": None}])
    driver.publish_final()
    assert round(driver.read_weights()["c"].comparisons, 3) == 0.5
