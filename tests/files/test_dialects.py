"""Encodings, dialects, and date and number notations of the same table."""

import gzip
import json
from datetime import UTC, datetime

import pytest

import streamrank
from streamrank.common.errors import EventError, OptionError, StreamrankError
from streamrank.files import delimited, lines
from tests.files.helpers import assert_fit_fails

CSV_TEXT = 'winner,loser\nZoë,"Lee, A"\n007,Zoë\n'
EVENTS = [{"winner": "Zoë", "loser": "Lee, A"}, {"winner": "007", "loser": "Zoë"}]
VARIANTS = {
    "bom": CSV_TEXT.encode("utf-8-sig"),
    "utf-16": CSV_TEXT.replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(CSV_TEXT.encode(), mtime=0),
    "cr": CSV_TEXT.replace("\n", "\r"),
    "mixed": CSV_TEXT.replace("\n", "\r\n", 1),
    "semicolons": "sep=;\nWINNER ;Loser;\nZoë;Lee, A;\n;;\n007;Zoë;\n",
    "tabs": "loser\twinner\nLee, A\tZoë\n \nZoë\t007",
    "spaces": 'winner,  loser\nZoe\u0308 ,  "Lee,\xa0A"\n 007, Zoë',
    "title": '[Draft] results, "final"\n\nwinner;loser;note\nZoë;Lee, A;"a\nb"\n007;Zoë;',
    "one-word-title": "Ranking\n" + CSV_TEXT,
    "joined": CSV_TEXT.replace("007", "winner,loser\n007"),
    "unused-bytes": 'winner,loser,n\nZoë,"Lee, A",?\n007,Zoë,'.encode().replace(b"?", b"\xe9"),
    "array": json.dumps(EVENTS, indent=2),
    "objects": "\n".join(json.dumps(event, indent=1) for event in EVENTS),
    "records": json.dumps([{key.title(): cell for key, cell in e.items()} for e in EVENTS]),
}


@pytest.fixture(params=["row by row", "grouped"])
def csv_reader(request, monkeypatch):
    if request.param == "grouped":
        monkeypatch.setattr(delimited, "GROUP_FROM_BYTES", 0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_fit_does_not_depend_on_encoding_or_dialect(write_file, csv_reader, variant):
    snapshot = streamrank.fit(write_file(VARIANTS[variant], "results"))
    actual = [(row.item, row.comparisons) for row in snapshot.top()]
    assert (snapshot.events, actual) == (2, [("007", 1), ("Zoë", 2), ("Lee, A", 1)])


def test_a_legacy_encoding_requires_the_option(read_events):
    with pytest.raises(OptionError, match=r"line 2: .*not UTF-8.*--encoding"):
        read_events(CSV_TEXT.encode("cp1252"))
    assert read_events(CSV_TEXT.encode("cp1252"), encoding="cp1252") == EVENTS


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (",a,", '"winner" is empty'),
        ("a,,", '"loser" is empty'),
        ("a", "the header has 3 cells, but this row has 1"),
        ("Lee, A,b,note", "the header has 3 cells, but this row has 4"),
    ],
)
def test_an_invalid_row_error_has_the_line_number(write_file, csv_reader, row, message):
    rows = 'a,b,"two\nlines"\n\n' * 700
    path = write_file(f"Title\n\nwinner,loser,note\n{rows}{row}\nb,a,\nz,,\n{row}\n")
    assert_fit_fails(path, EventError, f"results.csv, line 2104: {message}")
    with pytest.warns(RuntimeWarning, match="Skipped 3 invalid events.* line 2104"):
        assert streamrank.fit(path, skip_invalid=True).events == 701


def test_an_unclosed_quote_is_never_skipped(write_file, csv_reader):
    with pytest.raises(EventError, match="line 3: a quoted cell is not closed"):
        streamrank.fit(write_file('winner,loser\na,b\n"a,b\nb,c\nc,d\n'), skip_invalid=True)


@pytest.fixture
def read_column(read_events):
    def read_column(name, cells, separator=",", **options):
        rows = [["winner", "loser", name], *(["a", "b", f'"{cell}"'] for cell in cells)]
        return [e[name] for e in read_events("\n".join(map(separator.join, rows)), **options)]

    return read_column


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["01/02/2024 15:30", "31/01/2024"], {}),
        (["2/1/2024 3:30 PM", "1/31/2024"], {}),
        (["01.02.2024 15:30:00"], {}),
        (["2024/02/01 16:30 +0100"], {}),
        (["Thu, 1st Feb 2024 15:30 UTC"], {}),
        (["February 1, 2024, 3:30pm"], {}),
        (["01-Feb-24 15:30"], {}),
        (["01/02/24 15:30"], {"dates": "dmy"}),
        (["45323.645833"], {"dates": "serial"}),
    ],
)
def test_date_notations_are_parsed(read_column, cells, options):
    time = datetime.fromisoformat(read_column("ts", cells, **options)[0])
    assert time.replace(tzinfo=time.tzinfo or UTC) == datetime(2024, 2, 1, 15, 30, tzinfo=UTC)


def test_the_last_row_may_resolve_an_ambiguous_notation(read_column, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_ROWS", 100)
    assert read_column("ts", ["01/02/2024"] * 2000 + ["01/13/2024"])[0][:10] == "2024-01-02"
    assert read_column("weight", ["1,234"] * 2000 + ["2,5"])[0] == 1.234


def test_numeric_dates_and_epochs_are_parsed(read_column):
    cells = ["20240201", "1706801400", "0"]
    assert read_column("ts", cells) == ["2024-02-01", 1706801400, 0]


@pytest.mark.parametrize(
    "cells", [["01/02/2024"], ["13/01/2024", "01/13/2024"], ["31/01/24"], ["45323"], ["2024"]]
)
def test_an_ambiguous_date_raises_option_error(read_column, cells):
    with pytest.raises(OptionError, match=f"line 2: \"ts\" holds '{cells[0]}'.*--dates"):
        read_column("ts", cells, skip_invalid=True)


@pytest.mark.parametrize("cell", ["31/02/2024", "soon", "2024-01-31 10:00 EST"])
def test_an_invalid_date_rejects_the_row(read_column, cell):
    with pytest.raises(EventError, match=r"line 2: .* not a date"):
        read_column("ts", [cell])


def test_dates_are_not_parsed_without_a_half_life(write_file):
    assert streamrank.fit(write_file("winner,loser,date\na,b,01/02/2024")).events == 1


@pytest.mark.parametrize(
    ("cells", "separator", "options", "numbers"),
    [
        (["1.234"], ",", {}, [1.234]),
        (["1,234", "2,5"], ";", {}, [1.234, 2.5]),
        (["1.234", "1.234,5", "1\xa0234,5"], ",", {}, [1234, 1234.5, 1234.5]),
        (["1,234", "1,234.5", "２", "1E3"], ",", {}, [1234, 1234.5, 2, 1000]),
        (["1.234"], ";", {"decimal": "comma"}, [1234]),
        (["1,234"], ";", {"decimal": "point"}, [1234]),
    ],
)
def test_number_notations_are_parsed(read_column, cells, separator, options, numbers):
    assert read_column("weight", cells, separator, **options) == numbers


@pytest.mark.parametrize(("cell", "separator"), [("1,234", ","), ("1,234", ";"), ("1.234", ";")])
def test_an_ambiguous_number_raises_option_error(read_column, cell, separator):
    with pytest.raises(OptionError, match=r"line 3: .*--decimal"):
        read_column("weight", ["7", cell], separator)


@pytest.mark.parametrize("cell", ["n/a", "NaN", "inf", "-1", "#DIV/0!", "about 3"])
def test_an_invalid_weight_rejects_the_row(read_column, cell):
    with pytest.raises(EventError, match='line 2: "weight" holds'):
        read_column("weight", [cell])


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_is_streamed_with_line_numbers(write_file, monkeypatch, indent):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1000)
    log = [{"model_a": "é", "model_b": "y", "winner": "model_b", "turn": 1.5}] * 2000
    path = write_file(json.dumps(log, indent=indent), "log.json")
    assert streamrank.fit(path)["y"].comparisons == 2000
    text = json.dumps([*EVENTS * 1000, {"winner": "a"}], indent=indent)
    with pytest.raises(EventError, match=f"line {8002 if indent else 1}: no recognisable shape"):
        streamrank.fit(write_file(text, "events.json"))
    with pytest.raises(EventError, match="broken JSON"):
        streamrank.fit(write_file(json.dumps(EVENTS * 1000, indent=indent)[:-1], "cut.json"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04\x14\x00", "as a workbook.*zip archive"),
        ('[Event "Open"]\n[White "Ada"]\n[Black "Bo"]\n\n1. e4 e5 1-0\n', "is PGN"),
        (b"SQLite format 3\0", "an SQLite database"),
        (",Ada,Bo,Cy\nAda,0,1,2\nBo,3,0,1\nCy,1,1,0\n", "line 1: this is a win matrix"),
        (",x,y\n1,a,b\n", "line 1: .*'x', 'y'"),
    ],
)
def test_an_unreadable_file_is_identified(write_file, content, message):
    assert_fit_fails(write_file(content, "results"), StreamrankError, message)


@pytest.mark.parametrize(
    "header", ['"match\nid",winner,loser', 'id,"winner\r\nname",loser', 'id,winner,"loser\n"']
)
def test_a_heading_may_have_a_quoted_line_break(write_file, csv_reader, header):
    path = write_file(f"{header}\n1,a,b\n2,a,b\n")
    assert streamrank.fit(path)["a"].comparisons == 2
    assert_fit_fails(write_file(f"{header}\n1,a,b\n2,a,\n"), EventError, 'line 4: "loser" is empty')


def test_the_second_line_of_a_heading_is_not_a_row(write_file, csv_reader):
    path = write_file('winner,loser,"notes\nx,y,z"\na,b,\n')
    assert sorted(streamrank.fit(path, skip_invalid=True).items) == ["a", "b"]


@pytest.mark.parametrize(
    ("row", "winner"),
    [
        ('"a" ,b', "a"),
        ('"a"   ,"b" ', "a"),
        ('"a ""x"" , y" ,b', 'a "x" , y'),
        ('"a\n"" ,x" ,b', 'a\n" ,x'),
        ('"a" "x",b', "a x"),
    ],
)
def test_spaces_after_a_closing_quote_are_dropped(write_file, csv_reader, row, winner):
    text = '"winner" ,loser\n' + '"c\nd",b\n' * 600 + f"{row}\n" * 2
    snapshot = streamrank.fit(write_file(text))
    assert {r.item: r.comparisons for r in snapshot.top()} == {"c\nd": 600, winner: 2, "b": 602}
    line = text.count("\n") + 1
    with pytest.raises(EventError, match=f"line {line}: a quoted cell is not closed"):
        streamrank.fit(write_file(text + '"a" x,b\n'))
