"""Grouping, parts, Parquet and frames, compared with the equivalent events."""

import gzip
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import streamrank
from streamrank.batch import fit as fitting
from streamrank.common.errors import EventError, StreamrankError
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.files import csv_grouping, database, delimited, lines, parquet
from streamrank.files.sources import InputReader
from streamrank.formats.tables import rows
from tests.files.helpers import assert_fit_fails

ROW_COUNT = 3000


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(delimited, "GROUP_FROM_BYTES", 0)
    monkeypatch.setattr(database, "_FETCH_ROWS", 500)
    monkeypatch.setattr(csv_grouping, "_CHUNK_ROWS", 500)
    monkeypatch.setattr(lines, "BLOCK_BYTES", 10_000)
    for module in (rows, delimited, parquet):
        monkeypatch.setattr(module, "CHUNK_ROWS", 100)


@pytest.fixture(scope="module")
def games():
    rng = np.random.default_rng(0)
    winners = rng.integers(8, size=ROW_COUNT)
    days = pd.to_timedelta(rng.integers(4, size=ROW_COUNT), "D")
    frame = pd.DataFrame({"winner": winners})
    frame["loser"] = (winners + rng.integers(1, 5, ROW_COUNT)) % 10
    frame["weight"] = rng.choice([0.5, 1, 2], ROW_COUNT)
    frame["ts"] = pd.Timestamp("2024-01-31 23:00", tz="Asia/Kolkata") + days
    frame["board"] = rng.choice(["x", "y"], ROW_COUNT)
    return frame


def write_frame(frame, path):
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True, date_format="iso")
    else:
        frame.to_csv(path, index=False)
    return path


def assert_same_fit(source, events, **options):
    actual, expected = streamrank.fit(source, **options), streamrank.fit(events, **options)
    assert (actual.events, sorted(actual.items)) == (expected.events, sorted(expected.items))
    for row in expected.top(None):
        assert actual[row.item].score == pytest.approx(row.score, abs=1e-5)
        assert actual[row.item].comparisons == pytest.approx(row.comparisons)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
def test_a_file_gives_the_same_fit_as_its_records(games, tmp_path, name):
    path = write_frame(games, tmp_path / name)
    assert_same_fit(path, games.to_dict("records"), board="x", half_life="2d")


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.astype({"winner": "category", "loser": float}).set_index("board"),
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).lazy(),
        pa.Table.from_pandas,
    ],
    ids=["pandas", "indexed", "polars", "lazy", "arrow"],
)
def test_a_frame_gives_the_same_fit_as_its_records(games, convert):
    assert_same_fit(convert(games), games.to_dict("records"), board="y", half_life="2d")


def test_list_columns_are_read_as_event_fields(tmp_path):
    events = [
        {"winner": "a", "loser": "b"},
        {"items": ["a", "b", "c"], "winner": "c", "weight": 2},
        {"items": ["b", "d"], "tie": True},
        {"ranking": ["d", "c", "a"]},
        {"item": "b", "hidden": True},
    ]
    path = write_frame(pd.DataFrame(events), tmp_path / "a.parquet")
    for source in (pd.DataFrame(events), pl.DataFrame(events), path, pd.read_parquet(path)):
        assert_same_fit(source, events)


def test_a_missing_item_error_has_the_row_number(games, tmp_path):
    frame = games.astype({"loser": float})
    frame.loc[[2500, 2600], "loser"] = np.nan
    assert_fit_fails(frame, EventError, 'the frame, row 2500: "loser" is empty')
    with pytest.raises(EventError, match=r'a\.parquet, row (2501|2601): "loser" is empty'):
        streamrank.fit(write_frame(frame, tmp_path / "a.parquet"))


def test_gzipped_parquet_is_read_and_truncated_parquet_is_rejected(games, tmp_path, write_file):
    content = write_frame(games, tmp_path / "a.parquet").read_bytes()
    assert_same_fit(write_file(gzip.compress(content), "b"), games, board="x")
    assert_fit_fails(write_file(content[:-20], "c"), StreamrankError, "as Parquet")


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet", "a.jsonl"])
def test_parts_partition_the_file(games, tmp_path, name):
    path, weights = write_frame(games, tmp_path / name), []
    for part in range(3):
        with InputReader(path) as source:
            batches = source.read_batches(2e9, ReadRequirements(event_order=False), (part, 3))
            counts = [(b.events.weights, b.events.repeat_counts) for b in batches]
        weights.append(sum((w if n is None else w * n).sum() for w, n in counts))
    assert min(weights) > 0 and sum(weights) == games["weight"].sum()


@pytest.mark.parametrize("has_weight", [False, True])
@pytest.mark.parametrize("items", [12, 60, 600])
def test_preallocated_capacity_depends_on_the_pair_count(tmp_path, items, has_weight):
    rng = np.random.default_rng(0)
    first = rng.integers(items, size=5 * ROW_COUNT)
    second = (first + rng.integers(1, min(items, 30), len(first))) % items
    winners = rng.choice(["model_a", "model_b", "tie"], len(first))
    frame = pd.DataFrame({"model_a": first, "model_b": second, "winner": winners})
    if has_weight:  # makes every row distinct
        frame["weight"] = rng.random(len(first)) + 1
    path = write_frame(frame, tmp_path / "a.csv")
    assert_same_fit(path, frame)
    grouped, ungrouped = (fitting.load_board(s, None, {})[0].get_sizes() for s in (path, frame))
    assert grouped.edges == ungrouped.edges and grouped.bytes < 2 * ungrouped.bytes


def test_closing_the_input_stops_the_prefetch_thread(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("winner,loser\n" + "".join(f"a{n},b{n}\n" for n in range(ROW_COUNT)))
    with InputReader(path) as source:
        batch = next(source.read_batches(2e9, ReadRequirements(event_order=False)))
    assert batch.similar_batches == (ROW_COUNT + 1) // len(batch.events) > 1
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("group")]


@pytest.mark.parametrize("name", ["a*.csv", "a[1].csv", "http:/a';--.csv", "board=z/a.csv"])
def test_paths_are_literal_and_temporary_files_are_removed(tmp_path, monkeypatch, name):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / "a1.csv").write_text("winner,loser\nother,file\n")
    (tmp_path / name).write_text("x'); --,loser\n" + "a,b\n" * 3)
    before = set(tmp_path.rglob("*"))
    with InputReader(name, FileOptions(columns={"winner": "x'); --"})) as source:
        (batch,) = source.read_batches(2e9, ReadRequirements(event_order=False))
    assert batch.events.repeat_counts.tolist() == [3]
    assert set(tmp_path.rglob("*")) == before


def test_no_frame_library_is_imported_for_a_file(games, tmp_path):
    script = """
import sys, streamrank
from streamrank.files import delimited, sources
assert "numba" not in sys.modules
streamrank.fit(sys.argv[1], board="x")
assert "duckdb" not in sys.modules
delimited.GROUP_FROM_BYTES = 0
for path in sys.argv[1:]:
    streamrank.fit(path, board="x", half_life="1d")
sys.exit(", ".join({"pandas", "polars", "pyarrow", "matplotlib"} & set(sys.modules)) or None)
"""
    paths = [write_frame(games, tmp_path / name) for name in ("a.csv", "a.parquet")]
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
