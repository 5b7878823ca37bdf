import csv
import gzip
import io
import math
import subprocess

import pytest

import streamrank
from streamrank.common.errors import EventError, OptionError
from tests.cli.events import COMMAND, THREE_TO_ONE, get_score_gap, parse_messages
from tests.support import make_wins

TWO_BOARDS = THREE_TO_ONE + make_wins("a", "b", 5, board="x") + make_wins("b", "a", board="x")
CHAIN = [event for i in range(1, 40) for event in make_wins(i, i + 1, 3) + make_wins(i + 1, i)]


def test_json_is_one_message_per_board(cli, write_events):
    result = cli("fit", write_events(TWO_BOARDS), "--format", "json", "--prior", "0")
    assert {m["board"]: (m["events"], get_score_gap(m)) for m in parse_messages(result.stdout)} == {
        "default": (4, pytest.approx(math.log(3), abs=1e-5)),
        "x": (6, pytest.approx(math.log(5), abs=1e-5)),
    }


def test_fit_applies_board_options_from_the_config_file(cli, write_events):
    config = write_events(["topic = 'votes'", "top_k = 1", "[boards.x]", "prior = 0"], "a.toml")
    variables = {"STREAMRANK_CONFIG": str(config), "STREAMRANK_PRIOR": "2"}
    result = cli("fit", write_events(TWO_BOARDS), "--format=json", env=variables)
    default, x = parse_messages(result.stdout)
    assert (default["prior"], len(default["items"])) == (2, 2)
    assert get_score_gap(x) == pytest.approx(math.log(5), abs=1e-5)


def test_fit_reads_gzip_from_standard_input(write_events):
    command = [*COMMAND, "fit", "-", "--format=json", "--prior=0"]
    data = gzip.compress(write_events(THREE_TO_ONE).read_bytes())
    output = subprocess.check_output(command, input=data)
    assert get_score_gap(*parse_messages(output)) == pytest.approx(math.log(3), abs=1e-5)


@pytest.mark.parametrize("line", ['{"winner": "a"', '{"winner": "a", "loser": "a"}', "[{}]"])
def test_invalid_line_fails_with_its_line_number(cli, write_events, line):
    result = cli("fit", write_events([*make_wins("a", "b", 40_000), "", line, "{"]))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "events.jsonl, line 40002: " in result.stderr


def test_an_empty_file_is_an_error(cli, write_events):
    assert "no events" in cli("fit", write_events([""])).stderr


@pytest.mark.parametrize("output_format", ["table", "json", "csv"])
def test_an_unconverged_fit_fails(cli, write_events, output_format):
    result = cli("fit", write_events(CHAIN), "--max-iterations", 1, "--format", output_format)
    assert result.exit_code == 1
    assert "did not converge" in result.stderr
    assert ("NOT CONVERGED" in result.stdout) == (output_format == "table")


def test_table_escapes_markup_and_control_characters(cli, write_events):
    events = make_wins("[bold]a[/] :smile:", "\x1b[2J\x9b\nb\u202e", board="[red]\x07")
    output = cli("fit", write_events(events)).stdout
    assert "[bold]a[/] :smile:" in output
    assert r"\x1b[2J\x9b\nb\u202e" in output
    assert output.startswith(r"[red]\x07")


def test_csv_escapes_spreadsheet_formulas(cli, write_events):
    cells = {"=1+1": "'=1+1", "'=1+1": "''=1+1", "@a": "'@a", " +a": "' +a", "-a": "'-a"}
    cells |= {name: name for name in ("-7", "007", 'a,"b"\r=c', "é")}
    events = [event for name in cells for event in make_wins(name, "z", board="=b")]
    output = cli("fit", write_events(events), "--format", "csv").stdout_bytes.decode()
    rows = list(csv.DictReader(io.StringIO(output, newline="")))
    assert {row["item"] for row in rows} == {*cells.values(), "z"}
    assert {row["board"] for row in rows} == {"'=b"}


def test_the_library_fits_events_or_a_path(write_events):
    for source in (iter(THREE_TO_ONE), write_events(THREE_TO_ONE), "events.jsonl"):
        assert streamrank.fit(source, prior=0)["a"].weight == pytest.approx(0.75, abs=1e-5)


def test_library_requires_a_board_name_for_several_boards():
    with pytest.raises(OptionError, match="'default', 'x': pick one"):
        streamrank.fit(TWO_BOARDS)
    with pytest.raises(OptionError, match="no board 'y'"):
        streamrank.fit(TWO_BOARDS, board="y")
    assert streamrank.fit(TWO_BOARDS, board="x").events == 6


def test_the_library_names_the_first_invalid_event():
    with pytest.raises(EventError, match="event 20000: ") as caught:
        streamrank.fit([*make_wins("a", "b", 20_000), {"winner": "a"}, {}])
    assert caught.value.index == 20_000


def test_the_library_warns_of_an_unconverged_fit():
    with pytest.warns(RuntimeWarning, match="did not converge"):
        streamrank.fit(CHAIN, max_iterations=1)


def test_football_matches_the_reference(cli, data, reference):
    path = data / "football.jsonl.gz"
    (message,) = parse_messages(cli("fit", path, "--format", "json").stdout)
    scores = {row["item"]: row["score"] for row in message["items"]}
    assert scores == pytest.approx(reference.fit(reference.read(str(path))), abs=1e-5)


def test_an_invalid_event_is_reported_before_a_later_failure_to_read():
    def generate_events():
        yield from [{"winner": "a", "loser": "b"}] * 100_000
        yield {"winner": "a", "loser": "a"}
        yield from [{"winner": "b", "loser": "a"}] * 31_071
        raise OSError("read failed")

    with pytest.raises(EventError, match="event 100000"):
        streamrank.fit(generate_events())
