import json

import pytest
from playwright.sync_api import expect

from tests.web.serving import serve_events

CANDIDATES = ["a", "b", "hidden", "hidden without counts", "unseen"]


@pytest.fixture(scope="module")
def service():
    slate = {"board": "shop", "items": ["a", "b", "hidden"]}
    weights = {"a": 3e6, "b": 1e6, "hidden": 9e6, None: 1e6}
    events = [slate | {"winner": winner, "weight": weight} for winner, weight in weights.items()]
    events += [{"board": "shop", "item": item, "hidden": True} for item in CANDIDATES[2:4]]
    with serve_events(events, boards={"shop": {"no_choice": True}}) as service:
        yield service


def test_get_and_post_return_the_sample_of_the_library(service):
    snapshot = service.task.view.snapshots["shop"]
    for seed in range(5):
        query = {"board": "shop", "candidates": CANDIDATES, "k": 2, "seed": seed}
        posted = service.send_request("/api/v1/sample", "POST", json.dumps(query)).json
        assert service.get_json("sample", **query) == posted
        assert posted["items"] == snapshot.sample(CANDIDATES, 2, seed)


def test_samples_without_a_seed_vary_are_not_cached_and_omit_hidden_items(service):
    samples = [service.get_json("sample", board="shop", candidates=CANDIDATES) for _ in range(40)]
    assert {frozenset(body["items"]) for body in samples} == {frozenset(["a", "b", "unseen"])}
    assert len({tuple(body["items"]) for body in samples}) > 1
    headers = service.send_request("/api/v1/sample?board=shop&candidates=a").headers
    assert headers["cache-control"] == "no-store" and "etag" not in headers


@pytest.mark.parametrize(
    ("query", "name"),
    [("k=1", "candidates"), ("candidates=a&k=0", "k"), ("candidates=a&seed=-1", "seed")],
)
def test_invalid_sample_parameters_are_rejected(service, query, name):
    response = service.send_request(f"/api/v1/sample?board=shop&{query}")
    assert response.status == 400 and response.json["message"].startswith(f"{name}: ")


def test_rows_have_click_rates_and_summaries_have_the_likelihood(service):
    top = service.get_json("top", board="shop")
    for body in (top, service.get_json("probabilities", board="shop", items=["b", "a"])):
        assert [row["click_rate"] for row in body["items"]] == pytest.approx([0.75, 0.5], abs=1e-3)
    assert service.get_json("item", board="shop", item="b")["click_rate"] == pytest.approx(
        0.5, 1e-3
    )
    assert top["likelihood"] == service.get_json("boards")["boards"][0]["likelihood"] == "full"


def test_the_model_card_shows_the_likelihood(service, page):
    page.goto(f"{service.server.url}/#board=shop")
    expect(page.locator("#model dt:text-is('Likelihood') + dd")).to_have_text("full")
