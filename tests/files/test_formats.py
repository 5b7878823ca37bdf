"""Workbooks, PrefLib, typed ids and multi-file input, compared with the equivalent events."""

import gzip
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamrank
from streamrank.common.errors import EventError, OptionError, StreamrankError
from streamrank.config.read_options import ReadRequirements
from streamrank.files import delimited, parquet
from streamrank.files.follower import GrowingFile
from streamrank.files.lines import read_lines
from streamrank.files.sources import InputReader
from tests.files.helpers import CASES, assert_fit_fails, assert_wins, read_records

NAMES = "# ALTERNATIVE NAME 1: fig\n# ALTERNATIVE NAME 2: pear\n# ALTERNATIVE NAME 3: plum\n"


@pytest.fixture
def write_workbook(tmp_path):
    def write_workbook(sheets, merged=()):
        workbook = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
            for row in rows:
                sheet.append(row)
            for cell_range in merged:
                sheet.merge_cells(cell_range)
        workbook.save(tmp_path / "results.xlsx")
        return tmp_path / "results.xlsx"

    return write_workbook


def test_a_workbook_is_read_from_its_only_sheet_of_results(write_workbook, read_events):
    header = [None, "Winner", "Loser", "Date", "Weight"]
    rows = [["Spring league"], [], header, [None, 7, "007 ", datetime(2024, 2, 1, 15, 30), 1.234]]
    path = write_workbook({"Notes": [["Read me"]], "Games": rows, "Hidden": rows})
    (event,) = read_events(path.read_bytes(), "renamed")
    assert datetime.fromisoformat(event.pop("ts")) == datetime(2024, 2, 1, 15, 30)
    assert event == {"winner": "7", "loser": "007", "weight": 1.234}


def test_sheet_selects_among_several_sheets_of_results(write_workbook, write_file):
    header = ["winner", "loser"]
    path = write_workbook({"2023": [header, ["a", "b"]], "2024": [header, ["b", "a"]]})
    assert_fit_fails(path, OptionError, r"'2023', '2024'.*--sheet")
    assert_wins(streamrank.fit(path, sheet="2024"), {"a": 0, "b": 1})
    assert_fit_fails(path, OptionError, r"no sheet '2025'.*'2023', '2024'", sheet="2025")
    with pytest.raises(OptionError, match="--sheet needs a workbook"):
        streamrank.fit(write_file("winner,loser\na,b\n"), sheet="2024")


def test_a_formula_error_is_reported_with_its_sheet_and_row(write_workbook):
    rows = [[], ["winner", "loser", "weight"], ["a\nx", "b", 1], ["a", "b", "#DIV/0!"]]
    with pytest.raises(EventError, match="sheet 'Games', row 4: \"weight\" holds '#DIV/0!'"):
        streamrank.fit(write_workbook({"Games": rows}))


def test_a_merged_cell_applies_to_each_of_its_rows(write_workbook, read_events):
    rows = [["race", "driver", "place"], [1, "a", 2], [None, "b", 1]]
    path = write_workbook({"Races": rows}, merged=["A2:A3"])
    assert read_events(path.read_bytes()) == [{"ranking": ["b", "a"]}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("votes", (CASES / "votes.soc").read_text().replace("2,1,3", "2, 1, 3")),
        ("votes.soc", "3\n1,fig \n2,pear\n3,plum\n6,6,2\n4,1,2,3\n2,2,1,3\n"),
    ],
    ids=["current", "legacy"],
)
def test_preflib_orders_are_weighted_rankings(read_events, name, text):
    assert read_events(text, name) == [
        {"ranking": ["fig", "pear", "plum"], "weight": 4},
        {"ranking": ["pear", "fig", "plum"], "weight": 2},
    ]


def test_preflib_supports_ties_partial_orders_and_duplicate_names(write_file):
    text = f"# DATA TYPE: toi\n{NAMES}# ALTERNATIVE NAME 4: fig\n3: 2,{{1, 4}}\n2: 3,2\n9: 3\n"
    events, notes = read_records(write_file(text, "votes.toi"))
    assert events == [
        {"ranking": ["pear", ["fig (1)", "fig (4)"]], "weight": 3},
        {"ranking": ["plum", "pear"], "weight": 2},
    ]
    assert notes[0].startswith("Left out 1 row")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1: 1,9", "line 5: alternative 9 has no name"),
        ("1: 1,{2", "line 5: expected an order"),
        ("1: 1 2,3", "line 5: expected an order"),
        ("1: 1,2,1", "line 5: item 'fig' appears twice"),
        ("# DATA TYPE: wmd", "data type 'wmd'"),
    ],
)
def test_an_invalid_preflib_line_is_reported(write_file, line, message):
    assert_fit_fails(write_file(f"{NAMES}1: 1,2\n{line}\n", "votes.soi"), StreamrankError, message)


@pytest.mark.parametrize(
    ("ids", "id_type", "expected"),
    [
        ([Decimal(10**30), Decimal(10**30 + 1)], pa.decimal128(38), [10**30, 10**30 + 1]),
        ([Decimal("7.00"), Decimal("8.00")], pa.decimal128(5, 2), [7, 8]),
        ([UUID(int=1).bytes, UUID(int=2).bytes], pa.uuid(), [UUID(int=1), UUID(int=2)]),
        (["Zoë".encode(), b"\xff\x00"], pa.binary(), ["Zoë", "ff00"]),
    ],
    ids=["decimal", "scaled", "uuid", "binary"],
)
def test_typed_arrow_ids_are_converted(tmp_path, monkeypatch, ids, id_type, expected):
    winners, losers = (pa.array([item] * 3, id_type) for item in ids)
    batch = pa.record_batch({"winner": winners, "loser": losers})
    pq.write_table(pa.table(batch), path := tmp_path / "a.parquet")
    expected_wins = {str(expected[0]): 3, str(expected[1]): 0}
    assert_wins(streamrank.fit(batch), expected_wins)
    assert_wins(streamrank.fit(path), expected_wins)
    monkeypatch.setattr(parquet, "CHUNK_ROWS", 1)  # so that DuckDB groups the rows
    assert_wins(streamrank.fit(path), expected_wins)


@pytest.fixture
def mixed_directory(tmp_path, write_file):
    write_file("winner,loser\n" + "a,b\n" * 2, "part-0.csv")
    write_file(gzip.compress(b"loser,winner\na,b\n"), "part-1.csv.gz")
    write_file('{"winner": "a", "loser": "b", "weight": 4}\n', "part-2.jsonl")
    pd.DataFrame({"winner": ["a"] * 8, "loser": "b"}).to_parquet(tmp_path / "part-3.parquet")
    write_file("", "part-4.csv")
    write_file("not data", "_SUCCESS")
    write_file("not data", ".part-0.csv.crc")
    return tmp_path


def test_a_directory_a_glob_and_a_list_are_read_as_one_input(mixed_directory):
    paths = sorted(mixed_directory.glob("part-*"))
    pattern = f"{mixed_directory}/part-*"
    for source in (mixed_directory, pattern, paths, iter(paths), [pattern, paths[0]]):
        assert_wins(streamrank.fit(source), {"a": 14, "b": 1})
    with pytest.raises(StreamrankError, match=r"\*\.tsv: it does not exist"):
        streamrank.fit([pattern, f"{mixed_directory}/*.tsv"])
    assert_fit_fails([pattern, "-"], StreamrankError, "standard input is not a regular file")


def test_workers_read_each_row_of_several_files_once(mixed_directory):
    weights = []
    for part in range(3):
        with InputReader(mixed_directory) as source:
            batches = source.read_batches(2e9, ReadRequirements(), (part, 3))
            weights.append(sum(batch.events.weights.sum() for batch in batches))
    assert min(weights) > 0 and sum(weights) == 15


@pytest.mark.parametrize("group_from_bytes", [0, 1 << 20])
def test_an_invalid_row_error_names_its_file(write_file, monkeypatch, group_from_bytes):
    monkeypatch.setattr(delimited, "GROUP_FROM_BYTES", group_from_bytes)
    paths = [write_file("winner,loser\na,b\n", "1.csv")]
    paths.append(write_file("winner,loser\na,b\na,\n", "2.csv"))
    assert_fit_fails(paths, EventError, r'2\.csv, line 3: "loser" is empty')


def test_an_event_may_span_part_files(write_file):
    write_file("race,driver,place\n1,a,2\n", "1.csv")
    directory = write_file("place,race,driver\n1,1,b\n", "2.csv").parent
    assert_wins(streamrank.fit(directory), {"a": 0, "b": 1})


def test_partition_directories_are_columns(tmp_path, write_file):
    frame = pd.DataFrame({"winner": ["a", "b"], "loser": ["b", "a"], "board": ["x y", "z"]})
    frame.to_parquet(tmp_path / "data", partition_cols=["board"])
    write_file('{"winner": "a", "loser": "b"}\n', "data/board=z/more.jsonl")
    assert_wins(streamrank.fit(tmp_path / "data", board="x y"), {"a": 1, "b": 0})
    assert_wins(streamrank.fit(tmp_path / "data", board="z"), {"a": 1, "b": 1})


@pytest.mark.parametrize(
    ("content", "name", "kind"),
    [
        (b"PAR1\x15\x04\n", "a", "a Parquet file"),
        (b"PK\x03\x04\x14\x00\n", "a", "an Excel workbook"),
        ('[Event "Open"]\n[Site "?"]\n', "a", "PGN"),
        ("winner,loser\na,b\n", "a.csv", "CSV"),
    ],
)
def test_the_service_rejects_other_formats_by_name(write_file, content, name, kind):
    followed = GrowingFile(path := write_file(content, name))
    with pytest.raises(StreamrankError, match=f"is {kind}"):
        followed.read_lines(10)
    followed.close()
    with pytest.raises(StreamrankError, match=f"is {kind}"):
        list(read_lines(path))


def test_preflib_names_in_another_encoding_need_the_option(read_events):
    content = f"{NAMES}1: 1,2\n".replace("fig", "Zoë").replace(" ", "\xa0").encode("cp1252")
    with pytest.raises(StreamrankError, match="--encoding"):
        read_events(content, "votes.soc")
    assert read_events(content, "votes.soc", encoding="cp1252")[0]["ranking"] == ["Zoë", "pear"]
