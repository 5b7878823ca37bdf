"""checkpoint-format-1.npz was written by the service from EVENTS. Never regenerate it."""

from pathlib import Path

import numpy as np
import orjson
import pytest

import streamrank
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.formats.checkpoint import read_state
from streamrank.formats.progress import ChangelogPosition, decode_progress
from streamrank.formats.records import Record, Records
from streamrank.pipeline.task import LocalTask, TaskOptions

DIRECTORY = Path(__file__).parent
DAY, START = 86400, 1_700_000_000
BOARDS = {
    "default": {},
    "fading": {"half_life": "2d"},
    "slates": {"no_choice": True, "position_bias": True},
    "paper": {"estimator": "asr", "set_prior": 0.5},
    "auto": {"prior": "auto"},
}
SHAPES = [
    {"winner": "a", "loser": "b", "id": "first"},
    {"winner": 7, "loser": "é\0", "weight": 2.5, "id": 2},
    {"items": ["a", "b", "7"], "winner": "b"},
    {"items": ["b", "a", "é\0"], "winner": ["a", "b"]},
    {"items": ["a", "7"], "tie": True},
    {"ranking": ["é\0", ["a", "b"]], "items": ["a", "b", "é\0", "7", "shy"]},
    {"item": "shy", "hidden": True},
    {"winner": "a", "loser": "gone", "id": "undone"},
    {"winner": "a", "loser": "gone", "id": "undone", "retract": True},
]
EARLY = {"winner": "late", "loser": "a", "id": "early", "ts": START}  # retracted before it arrives
EVENTS = [
    *(
        {**shape, "board": board, "ts": START + DAY * min(day, 7)}
        for board in BOARDS
        for day, shape in enumerate(SHAPES)
    ),
    *({**EARLY, "board": board, "retract": True} for board in BOARDS),
    {"items": ["a", "b"], "winner": None, "board": "slates"},
]
LATER_EVENTS = [
    *({**EARLY, "board": board} for board in BOARDS),
    *({"item": "shy", "hidden": False, "ts": START, "board": board} for board in BOARDS),
    *({"winner": "b", "loser": "a", "ts": START + 9 * DAY, "board": board} for board in BOARDS),
]


@pytest.mark.parametrize("later", [[], LATER_EVENTS], ids=["as saved", "with more events"])
def test_a_format_1_checkpoint_gives_the_ranking_of_its_events(later):
    with (DIRECTORY / "checkpoint-format-1.npz").open("rb") as file:
        state = read_state(file, "the fixture")
    overrides = {name: ModelOptions.from_values(**options) for name, options in BOARDS.items()}
    task = LocalTask.from_state(state, ModelOptions(), overrides, StoreOptions(), TaskOptions())
    assert task.offsets == {"games": {0: len(EVENTS)}}
    assert ChangelogPosition.from_dict(state.meta["mark"]).sequence > 0

    duplicates = [event for event in EVENTS if "id" in event]
    values = list(map(orjson.dumps, duplicates + later))
    offsets = np.arange(len(values))
    batch = Records(
        "games", 1, values, offsets, None, len(values), lambda i: Record(None, values[i])
    )
    assert task.ingest_batch([batch], START + 10 * DAY) == []
    task.publish_final_snapshots(START + 10 * DAY)

    assert task.view.ingest_stats.duplicates == len(duplicates)
    for board, options in BOARDS.items():
        events = [e | {"board": "default"} for e in EVENTS + later if e["board"] == board]
        expected, actual = streamrank.fit(events, **options), task.view.snapshots[board]
        assert sorted(actual.items) == ["7", "a", "b", "é\0"]
        assert actual.events == len(events)
        for column in ("scores", "comparisons"):
            expected_values, actual_values = (
                dict(zip(s.items, getattr(s, column), strict=True)) for s in (expected, actual)
            )
            assert actual_values == pytest.approx(expected_values, abs=1e-5), (board, column)


def test_a_format_1_progress_record_is_read():
    progress = decode_progress((DIRECTORY / "progress-format-1.json").read_bytes(), "games.state")
    assert progress.offsets == {"games": {"0": len(EVENTS)}}
    assert progress.copy.format_chunk_key(0) == b"copy/1/0"
