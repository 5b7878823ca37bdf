"""Small files in the layouts of public data sets, read both row by row and grouped by DuckDB."""

import math
import re
import shlex

import pytest
from click.testing import CliRunner

import streamrank
from streamrank.cli import main
from streamrank.common.errors import EventError
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.files import csv_grouping, database, delimited
from streamrank.files.sources import InputReader
from tests.cli.events import parse_messages
from tests.files.helpers import CASES, assert_fit_fails, get_scores

# Events are written as "winner>loser", "a=b" or a longer ranking, with an optional "*weight".
VALID = [
    ("availability", "", "car>bus car>bus bus>car", "3 rows with an unavailable item"),
    ("bye-and-forfeit", "", "Ada>Bo Bo>Cy", "1 row with a bye.\nLeft out 1 row with no result"),
    ("chess-results", "", "Ada>Bo Cy=Ada", "Left out 1 row with no result"),
    ("draw-odds", "", "Ayr>Bude Bude>Cork", "first_score=home_score"),
    ("golf", "-c rank=score", "Ada>Bo>Cy Ada>Bo>Cy", "rank=score"),
    ("golf-cut", "", "Ada>Bo=Di>Cy", "rank=position; checked against score"),
    ("home-visitor", "", "Ayr>Bude Bude=Cork Ayr>Cork", "checked against result"),
    ("label-column", "", "a>b b>a b>c", "winner=label"),
    ("missing-winner", "", "Ayr>Bude Bude=Ayr", "winner=winning_team"),
    (
        "namesakes",
        "",
        "'Sam Reed (11)>Bo Lund' 'Sam Reed (11)>Cy Park' "
        "'Bo Lund>Sam Reed (12)' 'Cy Park>Sam Reed (12)'",
        "Added the id",
    ),
    ("python-lists", "", "a>b,c b>a", "Columns: items, winner."),
    ("r-export", "", "Ada>Bo", "winner=match_result"),
    ("result-words", "", "Ayr>Bude Bude=Ayr", "checked against result"),
    ("unplayed", "", "Ayr>Bude Ayr>Bude", "Left out 2 rows marked as unplayed"),
    ("win-counts", "", "Ada>Bo*7 Bo>Ada*3 Bo>Cy*6 Cy>Bo*4", "first_wins=win1"),
    ("winner-zero-one", "--outcome 0=first", "Ada>Bo Ada>Cy Ada>Bo Bo>Cy", "first=player1"),
]
# The headings and flags that the error names, and the events read with those flags.
AMBIGUOUS = [
    (
        "away-listed-first",
        "score",
        "--column first=away --column second=home",
        "Ayr>Bude Ayr>Cork Ayr>Bude",
    ),
    ("body-weight", "weight method", "--column weight=", "Ada>Bo Bo>Ada Ada>Cy Cy>Bo"),
    ("chess-board", "Board Round", "--column board=", "Ada>Bo Di>Cy Di=Ada Bo>Cy Ada>Cy Di>Bo"),
    ("curling-draw", "draw", "--column tie=", "Ayr>Bude Cork>Deal Eye>Fife"),
    (
        "equal-scores",
        "winner_score loser_score",
        "--column first_score=winner_score --column second_score=loser_score",
        "Ayr=Bude Ayr=Bude Bude>Ayr",
    ),
    ("fastest-lap-rank", "rank position", "--column rank=position", "ada>bo>cy ada>bo>cy"),
    ("golf", "score", "--column rank=score", "Ada>Bo>Cy Ada>Bo>Cy"),
    ("seat-position", "position points", "--column score=points", "Ada>Bo>Cy Ada>Bo>Cy"),
    ("standings-points", "player1_points result", "--column winner=result", "Ada>Bo Ada>Cy Cy>Bo"),
    ("zero-is-dnf", "place", "--places-from 1", "Ash>Birch>Cedar Ash>Birch>Cedar"),
]


@pytest.fixture(autouse=True, params=["rows", "grouped"])
def _select_reader(request, monkeypatch):
    monkeypatch.setattr(delimited, "GROUP_FROM_BYTES", math.inf if request.param == "rows" else 0)
    monkeypatch.setattr(database, "_FETCH_ROWS", 2)
    monkeypatch.setattr(csv_grouping, "_CHUNK_ROWS", 2)


def run_fit(path, flags=""):
    arguments = ["fit", str(path), "--format=json", *shlex.split(flags)]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def parse_events(notation):
    for event in shlex.split(notation):
        order, _, weight = event.partition("*")
        fields = {"ranking": [level.split("=") for level in order.split(">")]}
        if "," in order:
            fields = {"items": re.split("[>,]", order), "winner": order.split(">")[0]}
        yield {**fields, "weight": float(weight or 1)}


def assert_reads_as(path, flags, notation):
    result = run_fit(path, flags)
    assert result.exit_code == 0, result.stderr
    (message,), expected = parse_messages(result.stdout), streamrank.fit(parse_events(notation))
    assert message["events"] == expected.events
    scores = {row["item"]: row["score"] for row in message["items"]}
    assert scores == pytest.approx(get_scores(expected), abs=1e-4)
    return result.stderr


def assert_ambiguous(path, flags, *fragments):
    result = run_fit(path, f"{flags} --skip-invalid")
    assert (result.exit_code, result.stdout) == (1, "")
    error = result.stderr.partition("Error: ")[2]
    assert all(fragment in error for fragment in fragments), error


@pytest.mark.parametrize(("name", "flags", "expected", "note"), VALID, ids=[c[0] for c in VALID])
def test_an_unambiguous_file_is_read_and_reported(name, flags, expected, note):
    assert note in assert_reads_as(CASES / f"{name}.csv", flags, expected)


@pytest.mark.parametrize(("name", "headings", "flags", "expected"), AMBIGUOUS)
def test_an_ambiguous_file_names_the_flags_that_resolve_it(name, headings, flags, expected):
    assert_ambiguous(CASES / f"{name}.csv", "", *headings.split(), flags)
    assert_reads_as(CASES / f"{name}.csv", flags, expected)


@pytest.mark.parametrize(
    ("name", "expected", "note"),
    [
        ("chosen-rejected.jsonl", "ada>bo", "winner=chosen_model"),
        ("count-key.jsonl", "Ada>Bo Bo>Ada*9", "weight=count"),
        ("draw-key.jsonl", "Ada=Bo Ada=Bo", "tie=draw"),
        ("self-battle.jsonl", "ada>bo", "Left out 1 row with an item against itself"),
        ("votes.soc", "fig>pear>plum*4 pear>fig>plum*2", "ranking, weight"),
    ],
)
def test_json_lines_and_preflib_files_are_read_and_reported(name, expected, note):
    assert note in assert_reads_as(CASES / name, "", expected)


def test_one_id_with_two_payloads_names_the_flag_that_ignores_ids():
    assert_fit_fails(CASES / "prompt-id.jsonl", EventError, r"line 2: .*--column id=$")
    assert_reads_as(CASES / "prompt-id.jsonl", "-c id=", "Ada>Bo Bo>Ada Bo>Ada Bo>Ada")


@pytest.mark.parametrize("heading", ["n", "Votes", "times"])
def test_an_unused_integer_column_may_be_the_weight(write_file, heading):
    path = write_file(f"winner,loser,{heading}\na,b,1\nb,a,9")
    assert_ambiguous(path, "", "line 3", f"--column weight={heading} if it is")
    assert_reads_as(path, f"-c weight={heading}", "a>b b>a*9")
    assert_reads_as(path, "-c weight=", "a>b b>a")


def test_dense_shared_ranks_require_explicit_group_columns():
    assert_ambiguous(CASES / "two-heats.csv", "", '"place"', "--column group=NAME")
    assert_reads_as(CASES / "two-heats.csv", "-c group=gender -c group=event", "Ada>Bea Cy>Dan")


def test_a_second_table_is_reported_with_its_line():
    assert_ambiguous(CASES / "second-table.csv", "", "line 5", "header of a second table")


def test_a_compact_time_is_not_read_as_an_epoch(write_file):
    assert_ambiguous(CASES / "compact-time.csv", "--half-life 30d", '"ts"', "--dates ymd")
    with_seconds = write_file(re.sub("1200,", "120000,", (CASES / "compact-time.csv").read_text()))
    for path, dates in ((CASES / "compact-time.csv", "ymd"), (with_seconds, None)):
        assert streamrank.fit(path, half_life="30d", dates=dates).top(1)[0].item == "Bo"


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("winner,loser,draw,venue|a,b,1,x|a,b,1,x|a,c,1,x|z,b,0,x", "", "a=b a=b a=c z>b"),
        ("winner,loser,weight,judge|a,b,1,x|a,c,,x", "", "a>b a>c"),
        (",winner,loser,count|0,a,b,3|1,b,a,1", "", "a>b*3 b>a"),
        ("winner_name,loser_name|a,b|a,a|c,Bye", "", "a>b"),
        ("tournament,player,pos|x,a,1|x,b,2", "", "a>b"),
        ("tournament,game,player,pos|x,1,a,1|x,1,b,2|x,2,b,1|x,2,a,2", "", "a>b b>a"),
        ("query,item,name,clicked|1,a,x,1|1,b,y,0|2,c,x,1|2,b,y,0", "", "a>b c>b"),
        ("home,away,hg,ag|a,b,0,1", "", "b>a"),
        ("winner,loser|a,b|c,c|a,(bye)", "", "a>b"),
        ("winner_name,loser_name,score|a,b,6-3 6-4|b,c,W/O|c,a,6-3 2-0 RET", "", "a>b c>a"),
        ("Winner,Loser,Comment|a,b,Completed|b,c,Walkover|c,a,no", "", "a>b c>a"),
        ("winner,loser,score|a,b,6-3|b,c,W/O", "-c status=", "a>b b>c"),
        ("p1,p2,winner,score|a,b,a,6-3 6-4|a,b,b,W/O|a,c,c,6-3 2-0 RET", "", "a>b c>a"),
        ("winner,loser,times|a,b,9.58|b,a,10", "", "a>b b>a"),
        ("race,name,place,votes|1,a,1,70|1,b,2,30", "", "a>b"),
        ("winner,loser,result|a,b,win|a,c,draw", "", "a>b a=c"),
        ("p1,p2,p1_score,p2_score,status,notes|a,b,1,0,ok,|a,c,0,0,ok,Cancelled", "", "a>b"),
        ("home,away,home_score,away_score,is_played|a,b,1,0,true|a,c,0,0,false", "", "a>b"),
        ("winner,loser,weight|a,b,125|b,a,133", "", "a>b*125 b>a*133"),
        ("date,winner,loser,weight|2024-01-06,a,b,2|2024-01-07,b,a,50", "", "a>b*2 b>a*50"),
        ("race,driver,team,place|1,a,x,1|1,b,y,2|1,c,x,3", "", "a>b>c"),
        ("race,driver,team,place|1,a,x,1|1,b,y,2|2,b,y,1|2,a,x,2", "", "a>b b>a"),
        ("case,alt,choice,is_available|1,a,1,1|1,b,0,1|1,c,0,0", "", "a>b"),
        ("winner,loser|bye,hello", "--bye ''", "bye>hello"),
        ("winner,loser,played|a,b,yes|b,a,no", "", "a>b"),
        ("winner,loser,forfeit|a,b,|b,a,yes|a,c,no", "", "a>b a>c"),
        ("winner,loser,status|a,b,0|b,a,verlegt", "--outcome verlegt=skip", "a>b"),
        ("Team 1,FT,Team 2|a,1–0,b|a,,c", "", "a>b"),
        ("home,away,result|a,b,0-0|a,b,Postponed|a,b,2-1", "", "a=b a>b"),
        ("black,white,result|a,b,1-0|a,b,+/-|a,b,1F-0F", "", "b>a"),
        ("home,away,home_score,away_score,result|a,b,3,0,forfeit|a,b,0,1,OT", "", "b>a"),
        ("p1,p2,winner|a,b,0|a,b,1", "-c first=p1 -c second=p2 --outcome 0=second", "b>a a>b"),
        ("player1,player2,wins1,wins2,draws|a,b,2,0,1|a,c,0,0,0", "", "a>b*2 a=b"),
        ("race,horse,place|1,a,1|1,b,1|1,c,2", "", "a=b>c"),
        ("race,horse,place|1,a,1|1,b,0", "--places-from 0", "b>a"),
        ("race,driver,driver_id,place,points|1,a,1,1,9|1,a,2,2,0|1,b,3,3,0", "", "'a (1)>a (2)>b'"),
        ("game,player,score,result|1,a,10,win|1,b,20,loss", "-c rank=result", "a>b"),
        ("event,name,place,result|x,a,1,9.8|x,b,2,9.9|y,a,1,8.1|y,b,2,7.5", "", "a>b a>b"),
        ("output_1,generator_1,output_2,generator_2,preference|x,a,y,b,2", "", "b>a"),
        ("event,player,score|1,a,E|1,b,-1|1,c,+2", "-c rank=score", "b>a>c"),
    ],
)
def test_unambiguous_variants_are_read(write_file, text, flags, expected):
    assert_reads_as(write_file(text.replace("|", "\n")), flags, expected)


def test_a_table_may_mix_pairs_and_hidden_events(read_events):
    events = read_events("winner,loser,item,hidden\na,b,,\n,,b,true")
    assert events[1] == {"item": "b", "hidden": True}


@pytest.mark.parametrize(
    ("text", "fragment"),
    [
        ("draw,sheet,winner,loser|1,A,a,b|1,B,c,d|1,C,e,f", "--column tie="),
        ("date,weight,winner,loser|2024-01-06,125,a,b|2024-01-07,133,b,c", "--column weight="),
        ("game,player,team,place|1,a,x,1|1,b,y,2|2,a,y,1|2,b,x,2", "--column item=team"),
        ('ranking,count,user|"[1,2]",3,u', "--column weight="),
        ("fighter_1,fighter_2,winner,weight|a,b,a,155|a,c,c,170", "--column weight="),
        ("race,horse,place,weight|1,a,1,126|1,b,2,126", "--column weight="),
        ("race,name,place,n|1,a,1,3|1,b,2,3", "--column weight=n"),
        ('ranking,votes|"[1,2]",3', "--column weight=votes"),
        ("draw,winner,loser|1,a,b|2,c,d", "--column tie="),
        ("board,white,black,result|1,a,b,1-0", "--column board="),
        ("winner,loser,weight,count|a,b,2,3", "--column weight="),
        ("a,b,score_a,score_b,winner|x,y,2,1,x|x,y,2,1,y", "--column winner=winner"),
        ("a,b,winner,result|x,y,x,0-1", "--column winner=result"),
        ("home,away,home_goals,away_goals,home_points,away_points|a,b,9,8,55,60", "home_points"),
        ("player1,team1,player2,team2,score1,score2|a,x,b,y,1,0", "--column first=player1"),
        ("home,away,home_wins,away_wins,victor|a,b,10,3,b", "--column first_wins="),
        ("left,left_id,right,right_id,winner|a,1,b,2,a|b,3,a,4,a", "--column first=left_id"),
        ("winner,loser|bye,hello", "--bye"),
        ("race,horse,rank|1,a,1|1,b,2|1,c,0", "--places-from"),
        ("game,player,place,won|1,a,1,0|1,b,2,1", "--column rank=place"),
        ("query,item,clicked,purchased|1,a,1,0|1,b,0,0", "--column chosen=purchased"),
        ("home,away,winner,tie,round|a,b,a,replay,1", "--column tie="),
        ("game,player,score,result|1,a,10,win|1,b,20,loss", "--column rank=result"),
        ("home,away,victor|a,b,a", "no column for winner: give --column winner=NAME"),
        ('"","who","whom"|"1","a","b"', "line 1: no known layout in the columns '', 'who', 'whom'"),
        (",a,b,c|a,0,1,2|b,3,0,1|c,1,1,0", "win matrix"),
    ],
)
def test_ambiguous_variants_name_the_required_option(write_file, text, fragment):
    assert_ambiguous(write_file(text.replace("|", "\n")), "", fragment)


def test_two_time_columns_must_agree(write_file):
    text = "date,timestamp,winner,loser\n2024-01-31,1706742000000,a,b\n2024-02-01,{},b,a\n"
    assert run_fit(write_file(text.format(1706800000000)), "--half-life 1y").exit_code == 0
    path = write_file(text.format(1730000000000))
    assert_ambiguous(path, "--half-life 1y", "line 3", "--column ts=date")


def test_a_date_may_be_annotated(read_events):
    text = "date,winner,loser\nTue May 11 2021(P),a,b\n(Sat) 8 Aug 2015 (W32),a,b"
    assert [event["ts"][:10] for event in read_events(text)] == ["2021-05-11", "2015-08-08"]


def test_one_error_lists_every_unknown_outcome(write_file, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_ROWS", 100)
    path = write_file("home,away,result\na,b,W\n" + "a,b,H\n" * 2000 + "a,c,L\nx,y,OTL\n")
    assert_fit_fails(path, EventError, "unknown outcomes are 'L', 'OTL', 'W'")


def test_skipped_row_counts_include_grouped_duplicates(write_file):
    path = write_file("chosen,rejected\n" + "a,b\na,a\na,BYE\n" * 5)
    with InputReader(path, FileOptions()) as source:
        list(source.read_batches(2e9, ReadRequirements(event_order=False)))
    notes = ["Left out 5 rows with a bye.", "Left out 5 rows with an item against itself."]
    assert sorted(source.skipped.format_notes()) == notes
    with pytest.warns(RuntimeWarning, match="Left out 5 rows with a bye"):
        streamrank.fit(path)


def test_the_only_available_item_is_a_choice_under_no_choice():
    with pytest.warns(RuntimeWarning, match="unavailable"):
        assert streamrank.fit(CASES / "availability.csv", no_choice=True).events == 6


def test_a_numpy_array_is_not_read_as_one_concatenated_id(write_file):
    assert_fit_fails(write_file("items,winner\n['a' 'b'],ab"), EventError, "line 2", no_choice=True)
