import csv
import io
import json
import math
import os
import pty
import subprocess
from xml.etree import ElementTree

import pytest

import streamrank
from tests.cli.events import COMMAND, get_score_gap, parse_messages
from tests.support import make_wins

TEN_TO_ONE = ["winner,loser,count", "a,b,1000", "b,a,100"]
# The difference has variance 1/1000 + 1/100, and each score is half of it.
MARGIN = 1.96 * math.sqrt(0.011) / 2
ELO = 400 / math.log(10)


def parse_csv_rows(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_the_table_has_intervals_and_rank_ranges(cli, write_events):
    lines = cli("fit", write_events(TEN_TO_ONE, "a.csv"), "--prior=0").stdout.splitlines()
    assert lines[1].split()[:6] == ["rank", "item", "score", "95%", "rank", "range"]
    assert lines[3].split() == ["1", "a", "+1.151", f"±{MARGIN:.3f}", "1", "0.909", "1,100"]


def test_ten_to_one_is_400_elo_points(cli, write_events):
    flags = write_events(TEN_TO_ONE, "a.csv"), "--prior=0", "--scale=elo"
    assert cli("fit", *flags).stdout.splitlines()[3].split()[2:4] == ["1200", "±18"]
    best, _ = parse_csv_rows(cli("fit", *flags, "--format=csv"))
    expected = pytest.approx([1200 - ELO * MARGIN, 1200, 1200 + ELO * MARGIN], abs=0.01)
    assert [float(best[key]) for key in ("lower", "elo", "upper")] == expected


def test_the_table_names_components_and_home_advantage(cli, write_events):
    games = ["a,b,1,0,3000", "b,a,1,0,3000", "a,b,0,1,1000", "b,a,0,1,1000", "c,d,1,1,1"]
    path = write_events(["home,away,home_score,away_score,count", *games], "a.csv")
    output = cli("fit", path, "--position-bias", "--scale=elo").stdout
    assert "2 components" in output and "2: ×0.33" in output
    assert f"worth +{ELO * math.log(3):.0f} in elo" in output


def test_suggestions_select_the_most_uncertain_items(cli, write_events):
    path = write_events([*TEN_TO_ONE, "new,a,1", "=other,a,1"], "a.csv")
    (pair,) = parse_csv_rows(cli("fit", path, "--suggest=1", "--format=csv"))
    assert {pair["first"], pair["second"]} <= {"new", "'=other", "a"}
    result = cli("fit", path, "--suggest=2", "--suggest-top=1", "--format=json")
    response = json.loads(result.stdout)
    assert response["pairs"] == list(map(list, streamrank.fit(path).suggest(2, top=1)))
    assert "compare next" in cli("fit", path, "--suggest=1").stdout


def test_plot_escapes_item_ids(cli, write_events, tmp_path):
    names = ["$x^$", "<script>&", "中\x07"]
    events = [{"winner": name, "loser": "z"} for name in names] + make_wins("a", "b", board="x")
    assert cli("fit", write_events(events), "--plot", "a.svg").exit_code == 0
    texts = " ".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert all(text in texts for text in ("$x^$", "<script>&", r"中\x07", "x: 2 items"))


def test_skipped_rows_are_counted(cli, write_events):
    games = ["a,b,1,0", "a,b,x,0", "a,a,1,0", "a,b,,", "b,a,1,0", "a,b,1,0", "a,b,0,1", "a,,1,0"]
    path = write_events(["home,away,home_score,away_score", *games], "a.csv")
    for command in ("fit", "evaluate", "diagnose"):
        assert "a.csv, line 3" in cli(command, path).stderr
        result = cli(command, path, "--skip-invalid")
        assert result.exit_code == 0
        assert "Skipped 2 invalid events" in result.stderr and "1 row with no" in result.stderr
        assert "Left out 1 row with an item against itself" in result.stderr


def test_similar_ids_and_missing_weights_produce_warnings(cli, write_events):
    path = write_events(["winner,loser,weight", "Peru,Chile,2", "peru.,Chile,"], "a.csv")
    warnings = cli("fit", path).stderr
    assert "'Peru' and 'peru.' count as two" in warnings and "1 row with no weight" in warnings


def test_a_trace_has_a_row_for_each_iteration(cli, write_events, tmp_path):
    flags = "--format=json", "--estimator=asr", "--solver=power", "--trace=trace.csv"
    (message,) = parse_messages(cli("fit", write_events(TEN_TO_ONE, "a.csv"), *flags).stdout)
    header, *trace = (tmp_path / "trace.csv").read_text().splitlines()
    assert header == "board,iteration,residual,error"
    assert len(trace) == message["convergence"]["iterations"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--plot a.txt", ".png"),
        ("--plot nowhere/a.png", "directory 'nowhere' does not exist"),
        ("--suggest-top 3", "needs --suggest"),
        ("--scale elo --format json", "one scale"),
        ("--column winner", "ROLE=NAME"),
        ("--outcome x=won", "TEXT=first"),
    ],
)
def test_invalid_flag_is_rejected_before_fitting(cli, write_events, flags, expected):
    result = cli("fit", write_events(TEN_TO_ONE, "a.csv"), *flags.split())
    assert (result.exit_code, result.stdout) == (2, "") and expected in result.stderr


def test_a_slow_pipe_gets_a_progress_bar_on_a_terminal():
    reader_fd, terminal_fd = pty.openpty()
    command = [*COMMAND, "fit", "-", "--format=json", "--prior=0", "-c", "winner=w"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal_fd}
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **pipes) as process:
        os.close(terminal_fd)
        output = b""
        while b"Reading" not in output:
            output += os.read(reader_fd, 4096)
        process.stdin.write(b"w;loser\na;b\na;b\nb;a\n")
        process.stdin.close()
        while b"Columns: winner=w, loser." not in output:
            output += os.read(reader_fd, 4096)
        (message,) = parse_messages(process.stdout.read())
        assert get_score_gap(message) == pytest.approx(math.log(2), abs=1e-5)
    os.close(reader_fd)


def test_snapshot_converts_to_a_data_frame_and_html():
    snapshot = streamrank.fit(make_wins("<b>a", "007", 3) + make_wins("007", "<b>a"), prior=0)
    frame = snapshot.to_pandas()
    assert frame["item"].tolist() == ["<b>a", "007"]
    assert frame["weight"].tolist() == pytest.approx([0.75, 0.25], abs=1e-5)
    assert (frame["upper"] - frame["lower"])[0] == pytest.approx(1.96 * math.sqrt(4 / 3), abs=1e-3)
    cells = [cell.text for cell in ElementTree.fromstring(snapshot._repr_html_()).iter("td")]
    assert cells[:3] == ["1", "<b>a", "+0.549"]
    empty = streamrank.Snapshot.create_empty()
    assert empty.to_pandas().empty and "0 items" in empty._repr_html_()
