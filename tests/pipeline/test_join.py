"""The join of impressions and clicks, against a batch join of the same records."""

import io
import random
import tracemalloc
from dataclasses import replace

import orjson
import pytest

import streamrank
from streamrank.boards.state_validation import InvalidStateError
from streamrank.config.settings import Settings
from streamrank.formats.checkpoint import read_state, write_state
from streamrank.formats.records import Record, create_activity_marker
from streamrank.monitoring.metrics import Metrics
from streamrank.monitoring.status import ServiceStatus
from streamrank.pipeline.join import click_records, store
from streamrank.service.tasks import build_local_task
from tests.pipeline.driver import EPOCH, assemble_snapshot, create_records, get_error_message
from tests.pipeline.join_log import START_TIME, create_inputs, generate_log, join_in_batch

WINDOW = 100.0
VIEWS, CLICKS = ("views", 0), ("clicks", 0)


class JoinDriver:
    def __init__(self, **flags):
        flags = {"inputs": create_inputs("views", "clicks"), "join_window": WINDOW, **flags}
        self.settings = Settings.from_sources(flags, {})
        self.task = build_local_task(self.settings, True, None, {})
        self.dead_letters = []

    @property
    def stats(self):
        return self.task.view.join_stats

    def create_part(self, key, rows, timestamp=EPOCH - 1):
        offset = self.task.offsets.get(key[0], {}).get(key[1], 0)
        return replace(create_records(rows, offset, key[1], timestamp), topic=key[0])

    def ingest_rows(self, key, *rows, **options):
        self.dead_letters += self.task.ingest_batch([self.create_part(key, rows, **options)], EPOCH)

    def set_activity(self, is_active, *keys):
        offsets = [self.task.offsets.get(topic, {}).get(index, 0) for topic, index in keys]
        markers = map(create_activity_marker, keys, offsets, [is_active] * len(keys))
        self.dead_letters += self.task.ingest_batch(list(markers), EPOCH)

    def restart_from_checkpoint(self):
        write_state(file := io.BytesIO(), self.task.export_state())
        self.task = build_local_task(self.settings, True, read_state(file, "checkpoint"), {})

    def solve_boards(self, *names):
        self.task.republish_boards()
        messages = [m for m in self.task.publish_final_snapshots(EPOCH) if m.stream == "weights"]
        return [assemble_snapshot(messages, name) for name in names]


def create_impression(seconds, items="ab", **fields):
    return {"items": list(items), "ts": START_TIME + seconds, **fields}


def create_click(seconds, item="a", **fields):
    return {"item": item, "ts": START_TIME + seconds, **fields}


def assert_matches_fit(snapshot, events, **options):
    expected = streamrank.fit(events, board=snapshot.board, no_choice=True, tol=1e-9, **options)
    assert snapshot.events == expected.events
    scores = dict(zip(snapshot.items, snapshot.scores, strict=True))
    assert scores == pytest.approx(
        dict(zip(expected.items, expected.scores, strict=True)), abs=1e-5
    )


@pytest.fixture
def frequent_compaction(monkeypatch):
    monkeypatch.setattr(store, "_MIN_CAPACITY", 4)
    monkeypatch.setattr(click_records, "_MAX_RETAINED_BYTES", 20_000)
    monkeypatch.setattr(click_records, "_SCAN_INTERVAL_BYTES", 8000)


@pytest.mark.usefixtures("frequent_compaction")
@pytest.mark.parametrize("options", [{}, {"half_life": 900, "position_bias": True}], ids=str)
@pytest.mark.parametrize("click_speed", [0, 0.1, 1, 10, 1e9, "paused"])
def test_the_join_equals_a_batch_join_at_any_read_speed(click_speed, options):
    impressions, clicks = generate_log(1500, WINDOW, seed=len(str(click_speed)))
    queues = {("views", n): impressions[n::2] for n in range(2)}
    queues |= {("clicks", n): clicks[n::3] for n in range(3)}
    driver, rng, max_open = JoinDriver(**options), random.Random(1), 0
    driver.set_activity(True, *queues)
    speed = 0.1 if click_speed == "paused" else click_speed + 1e-9
    while queues:
        paused = driver.task.get_paused_partitions() if click_speed == "paused" else ()
        keys = [key for key in queues if key not in paused]
        (key,) = rng.choices(keys, [speed if topic == "clicks" else 1 for topic, _ in keys])
        count = rng.choice([1, 5, 40])
        driver.ingest_rows(key, *queues[key][:count])
        del queues[key][:count]
        max_open = max(max_open, driver.stats.open_impressions)
        if not queues[key]:
            del queues[key]
            driver.set_activity(False, key)
        if rng.random() < 0.03:
            driver.restart_from_checkpoint()
    driver.ingest_rows(VIEWS, create_impression(1e5, id="last", board="last"))

    events, unmatched = join_in_batch(impressions, clicks, WINDOW)
    for snapshot in driver.solve_boards("default", "other"):
        assert_matches_fit(snapshot, events, **options)
    dead_clicks = [orjson.loads(letter.value) for letter in driver.dead_letters]
    assert sorted(dead_clicks, key=lambda click: click["ts"]) == unmatched != []
    assert driver.stats.open_impressions == 1
    assert click_speed != "paused" or max_open < 200


@pytest.mark.usefixtures("frequent_compaction")
def test_a_replay_with_other_steps_gives_the_same_counts_and_dead_letters():
    """The input is out of order and partitions go idle, so many results depend on expiry."""
    impressions, clicks = generate_log(600, WINDOW, seed=3)
    rng, runs = random.Random(2), []
    queues = {VIEWS: impressions, CLICKS: [*clicks, *[{}] * 200]}
    for rows in queues.values():
        rows.sort(
            key=lambda row: row.get("ts", START_TIME + rng.random() * 1500) + rng.gauss(0, 60)
        )
    while keys := [key for key in queues if queues[key]]:
        key, count = rng.choice(keys), rng.randint(1, 60)
        runs.append((key, queues[key][:count], rng.random() < 0.3))
        del queues[key][:count]

    leader, standby = JoinDriver(), JoinDriver()
    for key, rows, is_idle in runs:
        leader.ingest_rows(key, *rows)
        for start in range(0, len(rows), 3):
            standby.ingest_rows(key, *rows[start : start + 3])
        if is_idle:
            leader.set_activity(False, key)
            standby.set_activity(False, key)
        standby.restart_from_checkpoint()
        assert leader.stats.open_impressions == standby.stats.open_impressions
        assert len(leader.dead_letters) == len(standby.dead_letters)
    assert set(leader.dead_letters) == set(standby.dead_letters)
    (first,), (second,) = leader.solve_boards("default"), standby.solve_boards("default")
    assert first.events == second.events
    assert dict(zip(first.items, first.scores, strict=True)) == pytest.approx(
        dict(zip(second.items, second.scores, strict=True)), abs=1e-5
    )


def test_amendments_are_exact_across_the_conversion_to_pair_counts():
    impressions, clicks = generate_log(300, WINDOW, seed=4)
    driver = JoinDriver(max_set_members=400)
    driver.set_activity(True, VIEWS, CLICKS)
    driver.ingest_rows(VIEWS, *impressions[:40])
    driver.ingest_rows(CLICKS, *clicks[:20])
    driver.ingest_rows(VIEWS, *impressions[40:])
    driver.ingest_rows(CLICKS, *clicks[20:])
    (snapshot,) = driver.solve_boards("default")
    assert snapshot.likelihood == "pairwise"
    assert_matches_fit(snapshot, join_in_batch(impressions, clicks, WINDOW)[0], max_set_members=400)


def test_an_impression_counts_at_once_and_each_click_amends_it():
    driver = JoinDriver()
    driver.ingest_rows(VIEWS, *[create_impression(0, "abc", id="v")] * 2)
    for item, winners in [(None, []), ("b", ["b"]), ("b", ["b"]), ("a", ["a", "b"])]:
        if item:
            driver.ingest_rows(CLICKS, create_click(1, item, impression="v"))
        assert_matches_fit(
            *driver.solve_boards("default"), [{"items": list("abc"), "winner": winners}]
        )
    driver.ingest_rows(CLICKS, create_click(2, "unlisted", impression="v"))

    status = ServiceStatus()
    status.view = lambda: driver.task.view
    get_value = Metrics(status).registry.get_sample_value
    results = ("matched", "repeated", "unmatched")
    assert [get_value("streamrank_clicks_total", {"result": r}) for r in results] == [2, 1, 1]
    assert get_value("streamrank_rejected_events_total", {"reason": "unmatched"}) == 1
    for name in ("open_impressions", "events_total", "duplicate_events_total"):
        assert get_value(f"streamrank_{name}") == 1


def test_an_unmatched_click_keeps_its_record_through_a_checkpoint():
    driver, value = JoinDriver(), orjson.dumps(create_click(0, impression="missing"))
    driver.ingest_rows(CLICKS, Record(b"key", value, (("trace", b"7"), ("empty", None)), 1234))
    driver.restart_from_checkpoint()
    driver.ingest_rows(VIEWS, create_impression(WINDOW + 1, id="v"))
    assert driver.dead_letters == []  # the click partition is active, and holds the watermark
    driver.set_activity(False, CLICKS)
    (letter,) = driver.dead_letters
    assert (letter.key, letter.value, letter.timestamp_ms) == (b"key", value, 1234)
    expected_headers = {"trace": b"7", "empty": None, "streamrank.reason": b"unmatched"}
    expected_headers |= {"__connect.errors.topic": b"clicks", "__connect.errors.offset": b"0"}
    assert expected_headers.items() <= dict(letter.headers).items()


def test_only_an_active_partition_with_lag_pauses_the_others():
    driver = JoinDriver()
    driver.set_activity(True, VIEWS, CLICKS)
    driver.ingest_rows(VIEWS, create_impression(0, id="v"), create_impression(1000, id="w"))
    assert driver.stats.open_impressions == 2
    assert driver.task.get_paused_partitions({"clicks": {0: 5}, "views": {0: 5}}) == [VIEWS]
    assert driver.task.get_paused_partitions({"clicks": {0: 0}, "views": {0: 5}}) == []
    driver.set_activity(False, CLICKS)
    assert (driver.task.get_paused_partitions(), driver.stats.open_impressions) == ([], 1)


def test_excluded_records_advance_their_partition():
    inputs = create_inputs("views", "clicks")
    inputs[1]["where"] = {"type": "tap"}
    driver = JoinDriver(inputs=inputs)
    driver.set_activity(True, VIEWS, CLICKS)
    for seconds in (0, 1000):
        timestamp = START_TIME + seconds
        driver.ingest_rows(VIEWS, create_impression(seconds, id=seconds), timestamp=timestamp)
        driver.ingest_rows(CLICKS, {"type": "scroll"}, timestamp=timestamp)
    assert (driver.stats.open_impressions, driver.task.view.ingest_stats.excluded) == (1, 2)


def test_one_wrong_time_does_not_close_later_impressions():
    driver = JoinDriver()
    driver.ingest_rows(VIEWS, create_impression(1e6, id="wrong"), create_impression(0, id="v"))
    driver.ingest_rows(CLICKS, create_click(1, impression="v"))
    assert driver.stats.matched_clicks == 1


def test_a_rejected_impression_is_one_dead_letter_and_its_clicks_change_nothing():
    driver = JoinDriver(max_items=4)
    too_large = create_impression(0, map(str, range(501)), id="large")
    driver.ingest_rows(
        VIEWS, create_impression(0, id="v"), create_impression(0, "axyz", id="w"), too_large
    )
    driver.ingest_rows(CLICKS, create_click(1, impression="w"), create_click(1, impression="v"))
    over_limit, large = map(get_error_message, driver.dead_letters)
    assert "max_items" in over_limit and "more than 500 items" in large
    assert_matches_fit(*driver.solve_boards("default"), [{"items": ["a", "b"], "winner": "a"}])


def test_open_impressions_take_under_400_bytes_and_count_against_the_memory_limit():
    driver, items = JoinDriver(), [f"item-{n}" for n in range(10)]
    rows = [create_impression(0, items, id=f"view-{n}", user=f"user-{n}") for n in range(24_000)]
    rows = list(map(orjson.dumps, rows))
    tracemalloc.start(2)  # NumPy's own functions take one frame
    for start in range(0, len(rows), 4000):
        driver.ingest_rows(VIEWS, *rows[start : start + 4000])
        assert driver.stats.state_bytes < 400 * driver.stats.open_impressions
    join_filter = tracemalloc.Filter(True, "*/pipeline/join/*", all_frames=True)
    traces = tracemalloc.take_snapshot().filter_traces([join_filter]).traces
    tracemalloc.stop()
    traced_bytes = sum(trace.size for trace in traces)
    assert driver.stats.state_bytes == pytest.approx(traced_bytes, rel=0.1)

    batch = [driver.create_part(VIEWS, [create_impression(1, id="next")])]
    assert JoinDriver().task.ingest_step(batch, EPOCH, traced_bytes).ingested
    assert not driver.task.ingest_step(batch, EPOCH, traced_bytes).ingested
    driver.ingest_rows(VIEWS, create_impression(1000, id="later"))
    driver.ingest_rows(VIEWS, create_impression(1001, id="last"))
    assert driver.stats.state_bytes < 400_000


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("impressions", "size", 3),
        ("members", "item_index", 99),
        ("clicks", "impression", 1),
        ("clicks", "record", 9),
    ],
)
def test_an_inconsistent_checkpoint_is_rejected(name, field, value):
    driver = JoinDriver()
    driver.ingest_rows(VIEWS, create_impression(0, id="v"))
    driver.ingest_rows(CLICKS, create_click(0, impression="missing"))
    state = driver.task.export_state()
    state.arrays[f"join_{name}"][field] = value
    with pytest.raises(InvalidStateError, match="the stored join is invalid"):
        build_local_task(driver.settings, True, state, {})
