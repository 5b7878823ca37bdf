"""Teams, features, draws, comparisons, anchors and search, through the API and the page."""

import json
import math
import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from streamrank.web.search_index import SearchIndex
from tests.snapshot.test_terms import create_arena_snapshot
from tests.web.serving import serve_events


@pytest.fixture(scope="module")
def service():
    with serve_events() as service:
        snapshots = {"default": replace(create_arena_snapshot(), time=datetime.now(UTC))}
        view = replace(service.task.view, snapshots=snapshots)
        service.status.view = lambda: view
        yield service


def test_outcomes_and_probabilities_take_teams_and_features(service):
    outcomes = service.get_json(
        "outcome_probabilities", first=["a", "c"], second=["b", "x"], features="bold=0,1"
    )
    assert [outcomes[key] for key in ("win", "draw", "loss")] == pytest.approx([0.5, 0.375, 0.125])
    assert outcomes["unknown"] == ["x"]
    body = json.dumps({"items": ["b", ["a", "c"]], "features": {"bold": [1, 0]}})
    rows = service.send_request("/api/v1/probabilities", "POST", body).json["items"]
    assert [row["item"] for row in rows] == [["a", "c"], "b"]
    assert [row["probability"] for row in rows] == pytest.approx([0.8, 0.2])


def test_compare_and_anchor_give_the_error_of_the_gap(service):
    comparison = service.get_json("compare", a="a", b="b")
    assert (comparison["gap"], comparison["se"]) == pytest.approx((math.log(4), 0.6))
    rows = service.get_json("top", anchor="c=5")["items"]
    assert [row["se"] for row in rows] == pytest.approx([0.2, 0, 0.5])
    assert service.get_json("item", item="a", anchor="c=5")["score"] == 5 + math.log(2)


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("compare?a=a&b=a", 400),
        ("compare?a=a&b=x", 404),
        ("top?anchor=x=1", 404),
        ("top?anchor=a=nan", 400),
        ("outcome_probabilities?first=a&second=a", 400),
        ("outcome_probabilities?first=a&second=b&features=bold", 400),
        ("probabilities?items=a&items=b&features=size=1,2", 400),
    ],
)
def test_invalid_queries_are_rejected(service, query, status):
    assert service.send_request(f"/api/v1/{query}").status == status


def test_the_page_shows_draw_odds_coefficients_and_the_comparison(page, service):
    page.goto(service.server.url)
    page.fill("#side-1", "b")
    expect(page.locator("#gap")).to_have_text("1.39 ±1.18")
    expect(page.locator("#draw-probability")).to_have_text("draw 38%")
    expect(page.locator("#confidence")).to_have_text("99%")
    expected = ["+0.693 ±0.20", "+2.20 ±0.98", "not identified"]
    expect(page.locator("#coefficients dd")).to_have_text(expected)


def test_search_ignores_case_and_accents():
    index = SearchIndex(["Zoë", "ZOE\u0308", "Łódź", "Straße", "İzmir", "が"])
    expected = {"zoe": [0, 1], "ZÖE": [0, 1], "lodz": [2], "SS": [3], "izm": [4], "か": []}
    assert {text: index.find_matches(text).nonzero()[0].tolist() for text in expected} == expected


def test_search_equals_a_substring_test_while_the_catalogue_grows():
    rng, names = random.Random(0), []
    index = SearchIndex(names)
    for count in (10, 16374, 500):
        names += ["".join(rng.choices("ab\0", k=rng.randint(1, 40))) for _ in range(count)]
        for text in ("a", "\0\0", "abbab", names[-1]):
            assert index.find_matches(text).tolist() == [text in name for name in names]
