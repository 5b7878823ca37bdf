"""Teams, features, scores and the overall board in tables, on topics and as arrays."""

import os
from pathlib import Path

import numpy as np
import orjson
import pandas as pd
import pytest

import streamrank
from streamrank.boards import LocalBoardSet
from streamrank.common.errors import OptionError
from streamrank.config.settings import Settings
from streamrank.files import delimited
from streamrank.formats.mapped_events import create_deserializer
from tests.files.helpers import assert_fit_fails, get_scores

DATA = Path(os.environ.get("STREAMRANK_DATA", "data"))
TEAM_EVENTS = [{"teams": [["a", "b"], ["c", "d"]], "ranks": [1, 2]}]
VOTES = [("a", "b", 3, 1), ("b", "a", 2, 5), ("a", "b", 1, 2), ("b", "a", 4, 1), ("a", "b", 7, 2)]
VOTE_EVENTS = [{"winner": w, "loser": x, "features": {"size": v}} for w, x, *v in VOTES]


def assert_same_fit(actual, expected):
    assert get_scores(actual) == pytest.approx(get_scores(expected), abs=1e-5)
    assert get_coefficients(actual) == pytest.approx(get_coefficients(expected), abs=1e-5)


def get_coefficients(snapshot):
    return [coefficient.value for coefficient in (snapshot.coefficients or {}).values()]


@pytest.mark.parametrize(
    "text",
    [
        "winner1,winner2,loser1,loser2\na,b,c,d",
        "home1,home2,away1,away2,winner\nc,d,a,b,away",
        "game,player,team,rank\n1,a,x,1\n1,c,y,2\n1,b,x,1\n1,d,y,2",
        "game,player,team,won\n1,a,x,1\n1,c,y,0\n1,b,x,1\n1,d,y,0",
    ],
)
def test_teams_need_no_flags(write_file, text):
    assert_same_fit(streamrank.fit(write_file(text)), streamrank.fit(TEAM_EVENTS))


def test_teammates_with_their_own_results_are_individuals(read_events):
    text = "race,driver,team,place\n1,a,x,1\n1,b,y,2\n1,c,x,3"
    assert read_events(text) == [{"ranking": ["a", "b", "c"]}]


@pytest.mark.parametrize("source", ["rows", "scan", "frame", "long", "arrays", "topic"])
def test_feature_columns_equal_events(write_file, monkeypatch, source):
    frame = pd.DataFrame(VOTES, columns=["model_b", "model_a", "size_b", "size_a"])
    frame["winner"] = "model_b"
    if source == "arrays":
        ranker = streamrank.Ranker(features="size")
        sizes = frame.size_b, frame.size_a
        ranker.update_pairs(frame.model_b, frame.model_a, features={"size": sizes})
        actual = ranker.solve()
    elif source == "topic":
        settings = Settings.from_sources({"topic": "votes", "features": "size"}, {})
        inputs = [i.model_copy(update={"winner_is": "side"}) for i in settings.inputs]
        values = list(map(orjson.dumps, frame.to_dict("records")))
        decoded = create_deserializer(inputs, 64).decode_values(values, np.zeros(5), True, 99)
        boards = LocalBoardSet(settings.model)
        boards.apply_events(decoded.events, strict=True)
        boards.solve_boards(["default"])
        actual = boards.build_snapshot("default")
    else:
        if source == "long":
            rows = [(g, v[s], 1 - s, v[2 + s]) for g, v in enumerate(VOTES) for s in (1, 0)]
            frame = pd.DataFrame(rows, columns=["group", "item", "chosen", "size"])
        monkeypatch.setattr(delimited, "GROUP_FROM_BYTES", 0 if source == "scan" else 1 << 30)
        table = write_file(frame.to_csv(index=False)) if source in ("rows", "scan") else frame
        actual = streamrank.fit(table, features="size")
    assert_same_fit(actual, streamrank.fit(VOTE_EVENTS, features="size"))


def test_arrays_of_teams_and_ties_equal_events():
    ranker = streamrank.Ranker()
    ranker.update_pairs(np.array([["a", "b"]]), np.array([["c", "d"]]))
    ranker.update_pairs(["a"], ["c"], ties=[True])
    ranker.update_columns(teams=np.array([[["a", "d"], ["b", "c"]]]), scores=np.array([[0, 1]]))
    events = [{"ranking": [["a", "c"]]}, {"teams": [["a", "d"], ["b", "c"]], "ranks": [2, 1]}]
    assert_same_fit(ranker.solve(), streamrank.fit(TEAM_EVENTS + events))


@pytest.mark.parametrize("group_from_bytes", [0, 1 << 30])
def test_a_missing_feature_names_its_column(write_file, monkeypatch, group_from_bytes):
    monkeypatch.setattr(delimited, "GROUP_FROM_BYTES", group_from_bytes)
    path = write_file("winner,loser,winner_size,loser_size\na,b,1,2\nb,a,3,")
    assert_fit_fails(path, streamrank.EventError, 'line 3: "loser_size" is empty', features="size")
    assert_fit_fails(path, OptionError, "bold_winner and bold_loser", features="bold")


def test_the_overall_board_has_all_events(write_file):
    path = write_file("winner,loser,category\na,b,x\nb,c,y\na,c,overall\nc,a,")
    actual = streamrank.fit(path, columns={"board": "category"}, overall=True, board="overall")
    assert_same_fit(actual, streamrank.fit(path))


@pytest.mark.skipif(not DATA.is_dir(), reason="STREAMRANK_DATA is not set")
class TestPublishedFits:
    def fit_gaps(self, name, **options):
        snapshot = streamrank.fit(DATA / f"{name}.csv", prior=0, **options)
        scores = [score for _, score in sorted(get_scores(snapshot).items())]
        return snapshot, np.array(scores) - scores[0]

    def test_pudding(self):
        snapshot, gaps = self.fit_gaps("pudding", tie_model="davidson")
        expected = [0, 0.2202, 0.1530, 0.1753, 0.1339, 0.3771, -0.2919]
        assert [*gaps, snapshot.tie_score] == pytest.approx(expected, abs=3e-4)

    def test_baseball(self):
        snapshot, gaps = self.fit_gaps("baseball", features="home")
        home = snapshot.coefficients["home"]
        expected = [0, 1.1438, 0.7047, 1.4754, 1.6196, 1.2813, 1.3271, 0.3023, 0.1309]
        assert [*gaps, home.value, home.se] == pytest.approx(expected, abs=1e-4)

    def test_swissmetro(self):
        snapshot, gaps = self.fit_gaps("swissmetro", features="time,cost")
        actual = [*(gaps - gaps[1]), *get_coefficients(snapshot)]
        assert actual == pytest.approx([-0.1546, 0, -0.7012, -1.2779, -1.0838], abs=1e-4)

    def test_llmfao_style(self):
        features = [f"{name}:relative" for name in ("length", "headers", "lists", "bold")]
        snapshot, _ = self.fit_gaps("llmfao_style", features=features)
        expected = [0.1563, -0.9006, -0.1975, -0.1852]
        assert get_coefficients(snapshot) == pytest.approx(expected, abs=1e-4)

    def test_atp_doubles(self):
        snapshot = streamrank.fit(DATA / "atp_doubles.csv", with_se=False)
        assert (len(snapshot), snapshot.events) == (1806, 25783)
