"""`half_life = "auto"` through the task, a checkpoint and the published messages."""

import io

import numpy as np
import orjson
import pytest

from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.config.task_options import TaskOptions
from streamrank.formats.checkpoint import read_state, write_state
from streamrank.formats.records import Record, Records
from streamrank.formats.weights_assembler import WeightsAssembler
from streamrank.pipeline.task import LocalTask
from tests.boards.test_forecasts import NOW, SHAPES, get_columns, simulate_events, solve_events


def create_records(events, start):
    values = list(map(orjson.dumps, events))
    offsets, timestamps = start + np.arange(len(values)), np.full(len(values), NOW)
    end = start + len(values)
    return Records("games", 0, values, offsets, timestamps, end, lambda i: Record(None, values[i]))


@pytest.mark.parametrize("shape", ["draws", "slates"])
def test_reader_of_a_restarted_service_forecasts_as_the_library_does(shape):
    events, options = simulate_events(shape, 900), TaskOptions.from_values()
    model = ModelOptions.from_values(half_life="auto", **SHAPES[shape])
    task, assembler = LocalTask(LocalBoardSet(model), options), WeightsAssembler()
    for start in range(0, 900, 300):
        write_state(file := io.BytesIO(), task.export_state())
        task = LocalTask.from_state(read_state(file, "copy"), model, {}, StoreOptions(), options)
        task.ingest_batch([create_records(events[start : start + 300], start)], NOW)
        messages = task.publish_final_snapshots(NOW)
    for message in messages:
        if message.stream == "weights":
            assembler.add_record(message.key, message.value)
    actual, expected = (
        assembler.get_latest_snapshot("default"),
        solve_events(events, **SHAPES[shape]),
    )
    assert actual.half_life == "auto"
    assert get_columns(actual) == pytest.approx(get_columns(expected), abs=1e-9)
    sides = [[0, "unseen"], [5, 19]]
    assert actual.probabilities(sides, displayed=True) == pytest.approx(
        expected.probabilities(sides, displayed=True), abs=1e-9
    )
    assert actual.get_click_rates(sides) == pytest.approx(expected.get_click_rates(sides))
