import math
import random

import pytest

import streamrank
from streamrank.common.errors import EventError, OptionError
from streamrank.files import delimited
from streamrank.formats.tables import event_grouping
from tests.files.helpers import get_scores


def make_win(winner, loser, **fields):
    return {"winner": winner, "loser": loser, **fields}


def make_game(first, second, level):
    return {"ranking": [level], "items": [first, second]}


@pytest.mark.parametrize(
    "text",
    [
        "model_a,model_b,winner\nx,y,model_a\nx,y,model_b\nx,y,tie (bothbad)",
        "left,right,winner\nx,y,left\nx,y,Right\nx,y,tie",
        "Player 1,Player 2,Winner\nx,y,x\nx,y,y\nx,y,Draw",
        "white,black,result\nx,y,1-0\nx,y,0-1\nx,y,½-½",
        "HomeTeam,AwayTeam,FTHG,FTAG\nx,y,10,9\nx,y,0,1.0\nx,y,2,2",
        "home,away,result\nx,y,H\nx,y,A\nx,y,D",
        "model_a,model_b,winner_model_a,winner_model_b\nx,y,1,0\nx,y,0,1\nx,y,0,0",
        "a,b,score_a,score_b,winner\nx,y,1,1,x\nx,y,w/o,,y\nx,y,2,2,",
    ],
)
def test_two_sides_keep_their_display_order(read_events, text):
    games = [{k: v for k, v in event.items() if k != "scores"} for event in read_events(text)]
    assert games == [make_game("x", "y", level) for level in ("x", "y", ["x", "y"])]


def test_ids_are_not_type_converted(read_events):
    pairs = [("007", "7"), ("NA", "null"), ("1.0", "1"), ("=1+1", "'); DROP")]
    text = "\n".join(map(",".join, [("winner", "loser"), *pairs]))
    assert read_events(text) == [make_win(*pair) for pair in pairs]


def test_weight_board_date_and_draw_columns_are_read(read_events):
    text = "winner,loser,draw,count,board,date\na,b,no,2.5,x,2024-01-31\na,b,yes,,,\na,c,,0,,"
    assert read_events(text) == [
        make_win("a", "b", board="x", weight=2.5, ts="2024-01-31"),
        {"ranking": [["a", "b"]], "weight": 1},
    ]


def test_column_and_outcome_options_map_other_names(read_events):
    columns = {"winner": "Sieger", "loser": "winner", "weight": None}
    assert read_events("sieger,winner,weight\na,b,80", columns=columns) == [make_win("a", "b")]
    columns = {"first": "p", "second": "q", "winner": "y"}
    outcomes = {"0": "first", "1": "second", "?": "skip"}
    events = read_events("p,q,y\na,b,1\na,b,?", columns=columns, outcomes=outcomes)
    assert events == [make_game("a", "b", "b")]


def test_an_id_column_is_used_only_with_dedupe(write_file):
    path = write_file("id,winner,loser\n1,a,b\n1,a,b\n2,b,a")
    assert (streamrank.fit(path).events, streamrank.fit(path, dedupe=True).events) == (3, 2)


@pytest.mark.parametrize("label", ["z", "", "model_c", "0", "-1"])
def test_a_winner_that_is_neither_side_is_an_error(read_events, label):
    with pytest.raises(EventError, match=r"line 3: .* neither side nor a tie"):
        read_events(f"player1,player2,winner\nx,y,1\nx,y,{label}")


def test_an_item_named_left_or_tie_is_disambiguated(read_events):
    sides = "left,right,winner\nx,y,right\ntie,left,left\ntie,left,tie"
    expected = [make_game("tie", "left", level) for level in ("tie", ["tie", "left"])]
    assert read_events(sides)[1:] == expected
    names = "left,right,winner\nx,y,y\nx,left,left"
    assert read_events(names)[1] == make_game("x", "left", "left")
    for ambiguous in ("left,right,winner\nx,y,y\nx,tie,tie", "left,right,winner\n\nx,left,left"):
        with pytest.raises(OptionError, match=r"line 3: .*--winner-is"):
            read_events(ambiguous, skip_invalid=True)
        assert read_events(ambiguous, winner_is="name")[-1]["ranking"] == [ambiguous.split(",")[-1]]
    with pytest.raises(EventError, match="line 3"):
        read_events("team_a,team_b,winner\nx,b,x\nx,y,b")


def test_home_advantage_is_learned_from_games_that_are_not_neutral(write_file):
    at_home = ["a,b,1,0,FALSE", "b,a,1,0,FALSE"] * 3 + ["a,b,0,1,FALSE", "b,a,0,1,FALSE"]
    neutral = ["a,b,0,1,TRUE", "b,a,0,1,TRUE", "a,b,0,0,TRUE"] * 9
    path = write_file("\n".join(["home,away,home_score,away_score,neutral", *at_home, *neutral]))
    snapshot = streamrank.fit(path, position_bias=True, prior=0)
    # The home side wins 3 of 4; the multiplier's weak prior may shrink it towards 1.
    rows = [row.split(",") for row in at_home]
    equivalent = [{"items": [a, b], "winner": a if x > y else b} for a, b, x, y, _ in rows]
    expected = streamrank.fit(equivalent, position_bias=True, prior=0)
    assert snapshot.positions == pytest.approx(expected.positions, abs=1e-4)
    assert 1 / 3 - 1e-4 <= snapshot.positions[1] < 0.6


def test_unplayed_games_are_skipped(read_events):
    text = "date,home,away,home_score,away_score\n2024-01-01,a,b,1,0\n"
    assert len(read_events(text + "2999-01-01,a,c,,\nTBD,b,c,NA,NA\n,c,d\n")) == 1
    with pytest.raises(EventError, match='line 3: "away_score" is empty, but the other side'):
        read_events(text + "2024-01-02,a,c,1,\n")


def test_long_form_ranks_and_scores_become_rankings(read_events):
    text = "race,driver,place\n1,c,10\n2,a,1\n1,a,2nd\n2,b,DNF\n1,b,T2\n2,c,DNS\n3,a,\n3,b,"
    expected = [{"ranking": [["a", "b"], "c"]}, {"items": ["a", "b"], "ranking": ["a"]}]
    assert read_events(text) == expected
    assert read_events("game,player,points\n1,a,-3\n1,b,7") == [
        {"ranking": ["b", "a"], "scores": [7, -3]}
    ]


def test_long_form_clicks_become_choices(read_events):
    text = "query,item,position,clicked\nq,a,2,1\nr,a,1,0\nq,b,1,0\nr,c,2,0\ns,a,1,1\ns,b,2,1"
    assert read_events(text) == [
        {"items": ["b", "a"], "winner": "a"},
        {"items": ["a", "c"], "winner": None},
        {"items": ["a", "b"], "winner": ["a", "b"]},
    ]


def test_rows_of_an_event_may_span_chunks(read_events, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_ROWS", 500)
    monkeypatch.setattr(event_grouping, "_BUCKET_EVENTS", 100)
    rng = random.Random(0)
    races = {(y, r): rng.sample("abcdefgh", 4) for y in range(20) for r in range(30)}
    rows = [(*key, item, rank) for key, order in races.items() for rank, item in enumerate(order)]
    rng.shuffle(rows)
    text = "year,round,driver,rank\n" + "".join("{},{},{},{}\n".format(*row) for row in rows)
    expected = [{"ranking": races[key]} for key in dict.fromkeys(row[:2] for row in rows)]
    assert read_events(text, columns={"group": ["year", "round"]}) == expected


def test_an_invalid_long_form_row_rejects_its_event(read_events):
    text = "race,driver,place\n1,a,1\n2,a,1\n2,b,2\n1,b,second\n1,c,3"
    with pytest.raises(EventError, match="line 5: \"place\" holds 'second'"):
        read_events(text)
    assert read_events(text, skip_invalid=True) == [{"ranking": ["a", "b"]}]


def test_event_fields_are_read_from_columns(read_events):
    text = 'items,winner,tie\n"[""a"",""b"",""c""]",b,\n"[1,2]",,true'
    expected = [{"items": list("abc"), "winner": "b"}, {"items": [1, 2], "tie": True}]
    assert read_events(text) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Results\nwho,whom\na,b", {}, "line 2: no known layout in the columns 'who', 'whom'"),
        ("winner,loser\na,b", {"columns": {"ts": "when"}}, "no column 'when'"),
        ("winner,loser\na,b", {"columns": {"winer": "x"}}, "did you mean 'winner'"),
        ("winner,loser,Loser\na,b,c", {}, "several columns are called"),
        ("winner,loser\na,b", {"dedupe": True}, "--column id=NAME"),
        ("winner,loser\na,b", {"half_life": "1y"}, "--column ts=NAME"),
        ("winner,loser\na,b", {"encoding": "hex"}, "not a text encoding"),
        ("session,query,item,chosen\n1,1,a,1", {}, "--column group=NAME"),
        ("race,horse,place\n1,a,1\n1,b,2\n1,a,1", {}, "line 4: .* second time in one event"),
        ("race,horse,place,weight\n1,a,1,55\n1,b,2,57", {}, "line 3: .*--column weight="),
        ("race,horse,place\n1,a,1\n1,b,2\n2,a,0\n2,b,1", {}, "line 4: .*count from 1"),
        ("race,horse,place\n1,a,1\n,b,2\n1,c,2", {}, 'line 3: "race" is empty'),
        ("race,horse,place\n1,a,1\n1,b,2", {"position_bias": True}, "--column slot=NAME"),
    ],
)
def test_an_ambiguous_or_invalid_table_is_rejected(write_file, text, options, message):
    with pytest.raises(streamrank.StreamrankError, match=message):
        streamrank.fit(write_file(text), **options)


def test_the_no_choice_item_is_not_added_to_games(write_file):
    path = write_file("left,right,winner\n" + "a,b,left\n" * 3 + "a,b,right")
    snapshot = streamrank.fit(path, no_choice=True, prior=1e-6)
    assert snapshot["a"].score - snapshot["b"].score == pytest.approx(math.log(3), abs=1e-3)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("name", "options"), [("football", {}), ("football", {"half_life": "4y"}), ("llmfao", {})]
)
def test_published_files_match_their_events(data, monkeypatch, name, options, grouped):
    monkeypatch.setattr(delimited, "GROUP_FROM_BYTES", 0 if grouped else math.inf)
    table, lines = (streamrank.fit(data / f"{name}.{s}", **options) for s in ("csv", "jsonl.gz"))
    assert table.events == lines.events
    assert get_scores(table) == pytest.approx(get_scores(lines), abs=1e-5)
    assert [table[item].comparisons for item in lines.items] == pytest.approx(lines.comparisons)
