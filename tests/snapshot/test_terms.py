"""Teams, features, draws, comparisons and anchors, on snapshots with hand-chosen parameters."""

import math
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pytest

from streamrank.formats.weights import WeightsEncoder
from streamrank.formats.weights_assembler import WeightsAssembler
from streamrank.snapshot import Catalogue, Coefficient, Convergence, Snapshot
from streamrank.snapshot.covariance import ScoreCovariance


def create_arena_snapshot():
    """Strengths 4, 1 and 2; each unit of `bold` doubles a strength; a draw's factor is 1.5."""
    arrays = np.arange(3), np.log([4.0, 1, 2]), np.full(3, 9.0), np.array([0.3, 0.4, 0.2])
    return Snapshot(
        Catalogue(["a", "b", "c"]),
        *arrays,
        np.zeros(3, np.int32),
        1,
        Convergence(True, 1, 0.0, 0.0),
        coefficients={
            "bold": Coefficient(math.log(2), 0.1),
            "length": Coefficient(math.log(9), 0.5, relative=True),
            "<i>": Coefficient(0.0, identified=False),
        },
        tie_score=math.log(1.5),
        tie_se=0.1,
        covariance=ScoreCovariance(np.arange(3), np.array([0.36, 0.04, 0.25])),
    )


def test_a_team_multiplies_the_strengths_of_its_members_and_features():
    predict = create_arena_snapshot().probabilities
    assert predict([["a", "c"], "b", ("x", "y")]) == pytest.approx([0.8, 0.1, 0.1])
    assert predict(["a", "b"], {"bold": [0, 2]}) == pytest.approx([0.5, 0.5])
    assert predict(["a", "b"], {"length": [1, 4]}) == pytest.approx([4 / 7, 3 / 7])  # 9 ** (3/6)


def test_a_draw_is_proportional_to_the_geometric_mean_of_the_strengths():
    snapshot = replace(create_arena_snapshot(), positions=(1.0, 4.0))
    assert snapshot.outcome_probabilities("a", "b") == pytest.approx((4 / 8, 3 / 8, 1 / 8))
    displayed = snapshot.outcome_probabilities("a", "b", displayed=True)
    assert displayed == pytest.approx((2 / 7, 3 / 7, 2 / 7))
    assert snapshot.probabilities(["a", "b"], True) == pytest.approx([0.5, 0.5])
    without_draws = replace(snapshot, tie_score=None)
    assert without_draws.outcome_probabilities("a", "b") == pytest.approx((0.8, 0, 0.2))


@pytest.mark.parametrize(
    ("items", "features", "message"),
    [
        ([["a", "b"], ["b"]], None, "no member in common"),
        ([["a"], []], None, "non-empty"),
        (["a", "b"], {"size": [1, 2]}, "no feature 'size'"),
        (["a", "b"], {"bold": [1]}, "2 finite numbers"),
        (["a", "b"], {"bold": [1, math.nan]}, "2 finite numbers"),
        (["a", "b"], {"length": [-1, 0]}, "total above -1"),
    ],
)
def test_invalid_sides_and_features_are_rejected(items, features, message):
    with pytest.raises(ValueError, match=message):
        create_arena_snapshot().probabilities(items, features)


def test_compare_uses_the_covariance_and_a_reader_reports_the_upper_bound():
    snapshot, gap, assembler = create_arena_snapshot(), math.log(4), WeightsAssembler()
    expected = gap, 0.6, NormalDist().cdf(gap / 0.6), False, True
    assert snapshot.compare("a", "b") == pytest.approx(expected)
    for message in WeightsEncoder(0.0, 1 << 20).encode_full_copy(snapshot):
        assembler.add_record(message.key, message.value)
    received = assembler.get_latest_snapshot("default")
    expected = gap, 0.7, NormalDist().cdf(gap / 0.7), True, True
    assert received.compare("a", "b") == pytest.approx(expected)
    assert (received.coefficients, received.tie_score) == (snapshot.coefficients, math.log(1.5))
    assert replace(snapshot, se=np.full(3, np.nan)).compare("a", "b")[1:3] == (None, None)
    with pytest.raises(KeyError, match="no item 'x'"):
        snapshot.compare("a", "x")


def test_an_anchor_changes_scores_and_errors_but_no_prediction():
    snapshot = replace(create_arena_snapshot(), no_choice_score=0.5)
    anchored = snapshot.anchor_scores("a", 7).anchor_scores("b", 10)
    assert anchored.scores == pytest.approx(10 + np.log([4, 1, 2]))
    assert anchored.se == pytest.approx([0.6, 0, 0.5])
    assert anchored.probabilities([["a", "c"], "x"]) == pytest.approx([8 / 9, 1 / 9])
    assert anchored.get_click_rates(["a", "x"]) == pytest.approx(
        snapshot.get_click_rates(["a", "x"])
    )
    assert anchored.compare("a", "c") == pytest.approx(snapshot.compare("a", "c"))
    assert anchored.rank_intervals().tolist() == snapshot.rank_intervals().tolist()


def test_the_notebook_view_shows_escaped_coefficients_and_draw_odds():
    html = create_arena_snapshot()._repr_html_()
    assert "+0.6931 ±0.196" in html and "draw 42.9%" in html
    assert "&lt;i&gt;" in html and "not identified" in html
