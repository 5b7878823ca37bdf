"""Warm-up: runs every kernel once, so that compilation does not stall a running stream.

`python -m streamrank.warmup` fills the cache with the kernels that are not precompiled.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import orjson

from streamrank.boards import LocalBoardSet
from streamrank.boards.admission import merge_mark_records
from streamrank.boards.incremental_solver import MIN_INCREMENTAL_ENTRIES
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.config.task_options import TaskOptions
from streamrank.events import decode_columns, decode_events
from streamrank.formats.json_columns import MIN_RECORDS
from streamrank.formats.records import Record, Records
from streamrank.model.uncertainty import estimate_standard_errors
from streamrank.pipeline.join.stage import JoinStage
from streamrank.pipeline.task import LocalTask
from streamrank.ranker import Ranker
from streamrank.storage.store import MARK

_PATH_LENGTH = 300  # enough for table growth, and for several levels in the multilevel solver


def warm_up() -> None:
    """Compile all kernels of the service, or load them from the cache."""
    for step in list_warm_up_steps():
        step()


def list_warm_up_steps() -> list[Callable[[], object]]:
    """Return independent steps. Those that share few kernels with the first step follow it."""
    create_options = ModelOptions.from_values
    features = {"prior": "auto", "half_life": "1d", "no_choice": True, "position_bias": True}
    terms = {"features": "x,y:relative", "tie_model": "davidson"}
    forecasts = {"half_life": "auto", "margin": True, "no_choice": True, "tie_model": "davidson"}
    return [
        partial(warm_up_kernels, create_options()),
        warm_up_fetching,
        _decompress_large_batch,
        _encode_batch,
        warm_up_join,
        partial(merge_mark_records, np.zeros(0, MARK), np.zeros(0, np.int64), np.zeros(0, MARK)),
        _solve_incrementally,
        _push_residuals,
        _encode_csv_cells,
        partial(warm_up_kernels, create_options(**features, max_set_members=1000)),
        partial(warm_up_kernels, create_options(estimator="asr", set_prior=0.1)),
        partial(warm_up_kernels, create_options(estimator="asr", solver="power")),
        partial(warm_up_kernels, create_options(**features, **terms)),
        partial(warm_up_kernels, create_options(**forecasts)),
        partial(_solve_path_graph, create_options(estimator="asr-mle", prior=0)),
        partial(_solve_path_graph, create_options(estimator="asr", prior=0)),
        partial(_solve_teams, create_options(tie_model="davidson", prior=0)),
        partial(_solve_teams, create_options(position_bias=True, prior="auto")),
    ]


def warm_up_join() -> None:
    JoinStage(LocalBoardSet(ModelOptions.from_values()), 1.0, bool)  # the constructor compiles


def warm_up_kernels(options: ModelOptions) -> None:
    """Compile only the kernels that the first batches of a stream need under `options`."""
    store = StoreOptions.from_values(dedupe_window=16, max_items=64)
    task_options = TaskOptions.from_values()
    features = options.features[:2]  # the kernels do not depend on their number
    unlimited = options.model_copy(update={"max_set_members": None, "features": features})
    task = LocalTask(LocalBoardSet(unlimited, store=store), task_options)
    events = [*_create_path_events(20), *_EVENT_SHAPES]
    if options.features or options.tie_model == "davidson":
        events = _add_features([*events, *_TEAM_EVENTS * 12], unlimited)
    for _ in range(2):
        task.ingest_batch([_create_records(events)], time.time())
        task.publish_final_snapshots(time.time())
        task = LocalTask.from_state(task.export_state(), unlimited, {}, store, task_options)
    timed_slate = {"items": ["a", "b"], "winner": "a", "ts": "2020-01-01T00:00:00Z"}
    task.ingest_batch([_create_records([timed_slate] * MIN_RECORDS)], time.time())
    if options.max_set_members is not None:
        boards = LocalBoardSet(unlimited, store=store)
        boards.apply_events(decode_events([{"winner": 1, "loser": 2, "ts": 1e9}], 1e9))
        boards["default"].record["is_pairwise"] = True  # a conversion would be logged
        boards.apply_events(decode_events([{"ranking": [1, 2, 3], "ts": 1e9}], 1e9))


_EVENT_SHAPES: list[dict[str, Any]] = [
    {"items": [1, 2, 3], "winner": 2, "id": 1, "slots": [1, 2, 4]},
    {"items": [1, 2], "tie": True, "weight": 2},
    {"ranking": [3, [1, 2], 4], "items": [1, 2, 3, 4, 5]},
    {"items": [1, 2], "winner": None},
    {"winner": 1, "loser": 7, "ts": 1e9},
    {"winner": 1, "loser": 7, "ts": 1e9, "retract": True},
    {"item": 5, "hidden": True},
    {"ranking": list(range(20))},
    {"ranking": list(range(20, 0, -1)), "ts": 1e9, "retract": True},
]


_TEAM_EVENTS: list[dict[str, Any]] = [
    {"teams": [[1, 2], [3, 4]], "ranks": [1, 2]},
    {"teams": [[1, 3], [2], [4]], "scores": [1, 1, 2], "board": ["default", "other"], "id": 2},
    {"winner": 1, "loser": 2, "board": "pairs"},
]


def _add_features(events: list[dict[str, Any]], options: ModelOptions) -> list[dict[str, Any]]:
    """Add random values, which identify every feature. An unidentified one would be logged."""
    rng, result = np.random.default_rng(0), list[dict[str, Any]]()
    for index, event in enumerate(events):
        sides = event.get("teams") or event.get("items") or event.get("ranking") or range(2)
        values = {name: rng.random(len(sides)).tolist() for name in options.feature_names}
        if event.get("retract"):
            values = result[-1]["features"]
        result.append(event | {"features": values, "id": index})
    return result


def _solve_teams(options: ModelOptions) -> None:
    """Solve a board that has every kind of row, and compute its errors by both methods."""
    boards = LocalBoardSet(options)
    events = [*_create_path_events(20), *_EVENT_SHAPES[:3], _EVENT_SHAPES[7], _TEAM_EVENTS[0]]
    boards.apply_events(decode_events(events, time.time()))
    boards.solve_boards(boards.names)
    boards["default"].compute_standard_errors()
    estimate_standard_errors(boards["default"].build_covariance_input()[1], exact_size=0)


def _create_path_events(length: int) -> list[dict[str, Any]]:
    forward = [{"winner": item + 1, "loser": item, "weight": 1.1} for item in range(length)]
    return forward + [{"winner": item, "loser": item + 1} for item in range(length)]


def _create_records(events: Sequence[dict[str, Any]]) -> Records:
    values = list(map(orjson.dumps, events))
    count, offsets = len(values), np.arange(len(values))
    timestamps = np.full(count, time.time())
    return Records("", 0, values, offsets, timestamps, count, lambda i: Record(None, values[i]))


def _solve_path_graph(options: ModelOptions) -> None:
    boards = LocalBoardSet(options)
    task = LocalTask(boards, TaskOptions.from_values())
    # These exceed the rows' capacities, which triggers the row relocation kernels.
    all_pairs = [{"winner": a, "loser": b} for a in range(120) for b in range(120) if a != b]
    for events in (_create_path_events(_PATH_LENGTH), _EVENT_SHAPES, all_pairs):
        task.ingest_batch([_create_records(events)], time.time())
    task.publish_final_snapshots(time.time())
    estimate_standard_errors(boards[boards.names[0]].build_covariance_input()[1], exact_size=0)


def _solve_incrementally() -> None:
    rng, size = np.random.default_rng(0), MIN_INCREMENTAL_ENTRIES
    winners, losers = rng.integers(size // 10, size=(2, 2 * size))
    losers += winners == losers
    Ranker().update_pairs(winners % 3, losers % 3 + 3)  # repeated pairs are grouped
    boards = LocalBoardSet(ModelOptions.from_values())
    boards.apply_events(decode_columns({"winner": winners, "loser": losers}, 0.0))
    events = [*_create_path_events(2), *_EVENT_SHAPES[:3]]
    for _ in range(3):
        boards.solve_boards(boards.names, rough_tol=1e-3)
        boards.apply_events(decode_events(events, time.time()))


def _push_residuals() -> None:
    rng, ranker = np.random.default_rng(0), Ranker(estimator="asr")
    for size in (2 * MIN_INCREMENTAL_ENTRIES, 3000, 3000):  # the second batch tests the mixing
        winners, losers = rng.integers(MIN_INCREMENTAL_ENTRIES // 20, size=(2, size))
        ranker.update_pairs(winners, losers + (winners == losers))
        ranker.solve(tol=1e-3)


def _encode_csv_cells() -> None:
    from streamrank.files.cell_encoding import CsvBlock
    from streamrank.files.csv_grouping import GroupEncoder

    text = np.frombuffer(bytearray(b"a\n" + bytes(8)), np.uint8)
    GroupEncoder(1).encode_records(CsvBlock(text, 1, True, ord(","), np.zeros(1, np.int64), 1), 0)


def warm_up_fetching() -> None:
    from kafka.record.memory_records import MemoryRecordsBuilder

    from streamrank.kafka.fetch.batches import PartitionFetch

    builder = MemoryRecordsBuilder(magic=2, compression_type=0, batch_size=1024)
    builder.append(timestamp=0, key=None, value=b"{}")
    builder.close()
    list(PartitionFetch.scan_batches("", 0, 0, bytes(builder.buffer())).unpack_parts())


def _encode_batch() -> None:
    from streamrank.formats.messages import Message
    from streamrank.kafka.record_batches import encode_batches

    list(encode_batches([Message("dead", None, None)], np.zeros(1, np.int64), 1024))


def _decompress_large_batch() -> None:
    import cramjam

    from streamrank.kafka.fetch.slicing import slice_records
    from streamrank.kafka.fetch.snappy import decompress_snappy_block

    block = bytes(cramjam.snappy.compress_raw(bytes(8 << 20)))  # more than one chunk
    list(decompress_snappy_block(memoryview(block)))
    empty_record = bytes([12, 0, 0, 0, 1, 1, 0])  # zigzag varints: size 6, and no key or value
    list(slice_records(iter([empty_record]), 1, 1024, 1024))


if __name__ == "__main__":
    warm_up()
