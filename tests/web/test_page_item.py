"""The live page's item view, with the history that a real task records."""

import re
import time
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.web.event_builders import make_head_to_head
from tests.web.serving import ingest_events, serve_events
from tests.web.test_page_views import NARROW, get_field

ITEM = "<b>a/b&c</b> #1+é"
BOARD = "eu & us"
# With prior 0, the centred scores of two items are ±log(wins / losses) / 2.
WIN_COUNTS = [(900, 100), (0, 800), (0, 2700)]
COUNT_LINE_PIXELS = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const accent = [15, 123, 114, 255];
  const isLine = (offset) => accent.every((value, i) => Math.abs(data[offset + i] - value) < 5);
  return Array.from({ length: data.length / 4 }, (_, i) => 4 * i).filter(isLine).length;
}"""


@pytest.fixture(scope="module")
def service():
    chain = [{"winner": f"n{n}", "loser": f"n{m}"} for n in range(120) for m in range(n + 1, 120)]
    with serve_events(chain, boards={BOARD: {"prior": 0}}) as service:
        for index, (wins, losses) in enumerate(WIN_COUNTS):
            events = make_head_to_head(ITEM, "b", wins, losses, board=BOARD)
            events = [event for event in events if event["weight"]]
            assert not ingest_events(service.task, [*events, chain[0]])
            service.task.publish_final_snapshots(time.time() + 3600 * (index + 1))
        yield service


def open_item(page, service, **route):
    page.goto(f"{service.server.url}/#{urlencode(route)}")


def test_a_link_opens_an_item_with_its_history(page, service):
    page.set_viewport_size(NARROW)
    open_item(page, service, board=BOARD, item=ITEM)
    expect(get_field(page, "#item", "Score")).to_contain_text("\u22120.69 ±")
    expect(page.locator("#title")).to_have_text(ITEM)
    expect(page.locator("#matchup output")).to_have_text(["20%", "80%"])
    page.get_by_text("Show as a table").click()
    scores = page.locator("#history-rows td:nth-child(3)")
    assert [text.split()[0] for text in scores.all_inner_texts()] == ["\u22120.69", "0.00", "1.10"]
    for chart in ("#score-chart", "#rank-chart"):
        assert page.locator(f"{chart} canvas").evaluate(COUNT_LINE_PIXELS) > 100
    page.locator("#rank-chart .u-over").hover(position={"x": 2, "y": 20})
    expect(page.locator("#history-reading")).to_have_text(re.compile(r"1\.10 ±[\d.]+ · rank\s1$"))
    assert page.evaluate("document.documentElement.scrollWidth") == NARROW["width"]


def test_back_from_an_item_restores_the_page_the_scroll_position_and_the_focus(page, service):
    link = page.locator("#rows").get_by_role("link", name="n38", exact=True)
    page.goto(f"{service.server.url}/#page=2")
    link.focus()
    assert (scroll_position := page.evaluate("scrollY")) > 0
    page.keyboard.press("Enter")
    expect(get_field(page, "#item", "Rank")).to_have_text("39")
    expect(page.locator("#title")).to_be_focused()
    expect(page.locator("#ranking")).to_be_hidden()
    assert page.url.endswith("#board=default&item=n38")
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == scroll_position
    page.go_forward()
    page.locator("#ranking-link").click()
    expect(link).to_be_visible()


def test_an_untracked_or_unknown_item_is_explained(page, service):
    open_item(page, service, item="n110")
    expect(get_field(page, "#item", "Rank")).to_have_text("111")
    expect(page.locator("#history-note")).to_contain_text("kept for the top 100 items")
    expect(page.locator("#history-charts")).to_be_hidden()
    open_item(page, service, item="<i>")
    expect(page.locator("#no-item")).to_have_text("The current ranking has no item “<i>”.")
    expect(page.locator("#item-fields")).to_be_hidden()


def test_an_outage_keeps_the_open_item_and_never_shows_it_under_another_name(page):
    with serve_events(make_head_to_head("a", "b", 3, 1)) as service:
        open_item(page, service, item="a")
        expect(page.locator("#history-note")).to_have_text("No history has been recorded yet.")
    expect(page.locator("#state")).to_have_text("Disconnected")
    expect(get_field(page, "#item", "Rank")).to_be_visible()
    page.evaluate("location.hash = 'item=b'")
    expect(page.locator("#no-item")).to_have_text("No results are available now.")
    expect(page.locator("#item-fields")).to_be_hidden()
