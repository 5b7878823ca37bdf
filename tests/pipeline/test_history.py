import io
import math
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from streamrank.boards.sharded_state import join_states, split_state
from streamrank.boards.state_validation import InvalidStateError
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.formats.checkpoint import read_state, write_state
from streamrank.pipeline.history import HistoryRecorder
from streamrank.pipeline.task import LocalTask, TaskOptions
from streamrank.snapshot import Snapshot
from streamrank.snapshot.catalogue import Catalogue
from streamrank.state import State
from tests.pipeline.driver import EPOCH, WIN, TaskDriver

EMPTY = State({}, {})
ITEMS = [f"item {index}" for index in range(150)]
TEMPLATE = replace(
    Snapshot.create_empty(),
    catalogue=Catalogue(ITEMS),
    slots=np.arange(150),
    scores=-np.arange(150.0),
    se=np.ones(150),
)


def add_snapshot(recorder, time, board="default", events=1):
    date = datetime.fromtimestamp(time, UTC)
    recorder.add_snapshots([replace(TEMPLATE, time=date, board=board, events=events)], time)


def test_a_restored_task_continues_the_published_history():
    driver, expected = TaskDriver(), []
    for _ in range(3):
        driver.time += 60
        driver.ingest_values([WIN])
        expected.append(driver.publish_final()[0]["items"][0]["score"])
    write_state(file := io.BytesIO(), driver.task.export_state())
    options = ModelOptions(), {}, StoreOptions(), TaskOptions()
    driver.task = LocalTask.from_state(read_state(file, "checkpoint"), *options, now=EPOCH + 200)
    driver.time += 60
    driver.ingest_values([{"winner": "b", "loser": "a"}] * 10)
    expected.append(driver.publish_final()[0]["items"][1]["score"])
    driver.task.export_state()
    times, ranks, scores, _ = driver.task.view.histories["default"].find_series(["a"])
    assert times - EPOCH == pytest.approx([60, 120, 180, 240], abs=0.1)
    assert ranks.tolist() == [[1, 1, 1, 2]]
    assert scores[0] == pytest.approx(expected, abs=1e-6)


def test_only_the_last_snapshot_of_a_second_and_only_the_leading_items_are_recorded():
    recorder = HistoryRecorder("score")
    for offset in (0, 0.25, 0.5, 10):
        add_snapshot(recorder, EPOCH + offset)
    times, ranks, scores, _ = recorder.boards["default"].find_series(ITEMS[99:101])
    assert (times.tolist(), ranks.tolist()) == ([EPOCH + 0.5], [[100], [0]])
    assert scores[0, 0] == -99 and math.isnan(scores[1, 0])


def test_thinning_keeps_both_ends_and_is_densest_in_the_recent_past():
    recorder = HistoryRecorder("score")
    for hour in range(3000):
        add_snapshot(recorder, EPOCH + 3600 * hour)
    recorder.add_section(EMPTY)
    hours = (recorder.boards["default"].find_series([])[0] - EPOCH) / 3600
    assert (len(hours), hours[0], hours[-1]) == (128, 0, 2999)
    gaps = np.diff(hours)
    # Uniform in the root of the age, the oldest gap is 2/128 of the span. Removals can double it.
    assert gaps[-1] == 1 and gaps.max() <= 3000 * 4 / 128


def test_points_after_a_clock_that_was_set_back_are_replaced():
    recorder = HistoryRecorder("score")
    for offset in (0, 10, 9000, 20, 30):
        add_snapshot(recorder, EPOCH + offset)
    assert (recorder.boards["default"].find_series([])[0] - EPOCH).tolist() == [0, 10, 20]


@pytest.mark.parametrize("board_count, has_all_boards", [(200, True), (2000, False)])
def test_the_total_size_is_bounded_and_the_busiest_board_keeps_its_detail(
    board_count, has_all_boards
):
    recorder = HistoryRecorder("score", max_bytes=65_536)
    for step in range(6):
        add_snapshot(recorder, EPOCH + 100 * step, "busy", events=1_000_000)
        for board in range(board_count):
            add_snapshot(recorder, EPOCH + 100 * step, str(board))
            assert recorder.byte_count <= 65_536
    state = recorder.add_section(EMPTY)
    assert state.arrays["history/points"].nbytes == recorder.byte_count
    assert (len(recorder.boards) == board_count + 1) == has_all_boards
    assert recorder.boards["busy"].find_series([ITEMS[99]])[1].tolist() == [[100] * 6]
    (restored := HistoryRecorder("score")).load_section(state)
    assert restored.boards == recorder.boards


def test_the_section_is_optional_validated_and_ignored_by_shards():
    recorder = HistoryRecorder("score")
    assert recorder.add_section(EMPTY) is EMPTY
    add_snapshot(recorder, EPOCH)
    state = recorder.add_section(join_states([State({}, {"wins": np.ones(1)})]))
    assert [list(shard.arrays) for shard in split_state(state)] == [["wins"]]
    state.arrays["history/points"] = state.arrays["history/points"][:-16]
    with pytest.raises(InvalidStateError, match="the stored history is invalid"):
        HistoryRecorder("score").load_section(state)
