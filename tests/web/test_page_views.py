"""The live page's paging, head-to-head and model card, and its layout in a narrow viewport."""

import math
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from playwright.sync_api import expect

from streamrank.pipeline.roles import Role
from streamrank.snapshot import Catalogue, Coefficient, Convergence, Snapshot
from tests.web.serving import serve_events

WIDE, NARROW = {"width": 1240, "height": 500}, {"width": 320, "height": 568}
LONG_NAME = "meta-llama/Llama-3.1-405B-Instruct-FP8-Turbo (2024-07-23)"
LONG_BOARD = "international football, women"
NAMES = [f"item {rank}" for rank in range(1, 2501)]
NAMES[2], NAMES[10], NAMES[11] = LONG_NAME, "Perugia", "Zoë"
NAMES[1499], NAMES[1999], NAMES[2399] = "Perú", "ZOE", "São Tomé"


def create_snapshot(names, version=1, **fields):
    """Return a snapshot in which the item with rank r has strength 1 / r and `se` 0.1."""
    count = len(names)
    columns = -np.log(np.arange(1, count + 1)), np.full(count, 9.0), np.full(count, 0.1)
    arrays = np.arange(count), *columns, np.zeros(count, np.int32)
    snapshot = Snapshot(Catalogue(list(names)), *arrays, 1, Convergence(True, 1, 0.0, 0.0))
    return replace(snapshot, time=datetime.now(UTC), version=version, **fields)


def set_snapshots(service, *snapshots):
    view = replace(service.task.view, snapshots={entry.board: entry for entry in snapshots})
    service.status.view = lambda: view


@contextmanager
def serve_snapshots(*snapshots, address="127.0.0.1:0"):
    with serve_events(address=address) as service:
        set_snapshots(service, *snapshots)
        yield service


@pytest.fixture(scope="module")
def url():
    snapshots = create_snapshot(NAMES), create_snapshot(NAMES[:5], board=LONG_BOARD)
    with serve_snapshots(*snapshots) as service:
        yield service.server.url


def jump_to_rank(page, text):
    page.get_by_label("Go to rank").fill(text)
    page.keyboard.press("Enter")


def get_field(page, container, name):
    return page.locator(f"{container} dt:text-is('{name}') + dd")


def test_paging_and_jumps_reach_every_rank_and_are_in_the_session_history(page, url):
    names, legend = page.locator("#rows a"), page.locator("#legend")
    page.goto(url)
    expect(page.get_by_label("Previous page")).to_be_disabled()
    page.get_by_label("Next page").click()
    expect(names).to_have_text(NAMES[20:40])
    jump_to_rank(page, "1,234")
    expect(names).to_have_text(NAMES[1220:1240])
    expect(page.get_by_role("link", name="item 1234")).to_be_focused()
    expect(page.locator("#rows .target")).to_be_in_viewport()
    page.reload()
    expect(page.locator("#rows .target .rank")).to_have_text("1,234")
    page.get_by_label("Last page").click()
    expect(legend).to_contain_text("2,481\u20132,500 of 2,500.")
    expect(page.get_by_label("Next page")).to_be_disabled()
    page.go_back()
    page.go_back()
    expect(names).to_have_text(NAMES[20:40])


def test_an_invalid_rank_page_or_item_is_explained(page, url):
    page.goto(f"{url}/#page=-3&rank=x")
    for text in ("0", "1.5", "x"):
        jump_to_rank(page, text)
        assert "whole number" in page.locator("#jump-rank").evaluate("e => e.validationMessage")
        assert "rank" not in page.url
    jump_to_rank(page, "99999999999")
    expect(page.locator("#legend")).to_contain_text("There is no rank 99,999,999,999. 2,481")
    page.goto(f"{url}/#q=peru&page=99999999999")
    expect(page.locator("#rows a")).to_have_text(["Perú", "Perugia"])
    page.goto(f"{url}/#item={'x' * 1025}")
    expect(page.locator("#no-item")).to_contain_text("Request rejected")
    assert page.locator("#state").text_content() != "Disconnected"


def test_search_results_are_paged_beyond_the_row_limit_of_one_request(page, url):
    matches = [name for name in NAMES if "item" in name]
    page.goto(url)
    page.get_by_label("Search items").fill("ÍTEM")
    expect(page.locator("#legend")).to_contain_text(f"of {len(matches):,} matching")
    page.get_by_label("Last page").click()
    expect(page.locator("#rows a")).to_have_text(matches[2480:])
    page.reload()
    expect(page.get_by_label("Search items")).to_have_value("ÍTEM")
    expect(page.locator("#rows a")).to_have_text(matches[2480:])


def test_the_head_to_head_ignores_case_and_accents_and_suggests_from_all_items(page, url):
    first, second = page.get_by_label("First item"), page.get_by_label("Second item")
    probabilities, options = page.locator("#matchup output"), page.locator("#options-1 bdi")
    page.goto(url)
    first.fill("PERU")
    second.fill("sao t")
    expect(first).to_have_value("Perú")
    expect(options).to_have_text(["São Tomé"])
    assert probabilities.all_text_contents() == ["\u2013", "\u2013"]
    options.click()
    expect(probabilities).to_have_text(["62%", "38%"])  # 2400 : 1500
    second.fill("zoe")
    expect(page.locator("#matchup-note")).to_have_text("“zoe” matches 2 items. Select one.")
    expect(options).to_have_text(["Zoë", "ZOE"])
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(second).to_have_value("ZOE")
    expect(probabilities).to_have_text(["57%", "43%"])  # 2000 : 1500
    first.click()  # selects the text, so that typing replaces it
    page.keyboard.type("perug\n")
    expect(first).to_have_value("Perugia")


@pytest.mark.parametrize(
    ("viewport", "rank", "selector"),
    [
        (WIDE | {"height": 800}, 20, "#matchup output"),
        (WIDE, 20, "#odds-bar b"),
        (NARROW, 12, "#odds-bar b"),
    ],
    ids=["wide", "short", "narrow"],
)
def test_the_odds_stay_visible_while_rows_are_selected(page, url, viewport, rank, selector):
    page.set_viewport_size(viewport)
    page.goto(url)
    page.locator("#rows button").nth(rank // 4 - 1).click()
    page.locator("#rows .score").nth(rank - 1).click()
    odds = page.locator(selector)
    expect(odds).to_have_text(["80%", "20%"])
    for side in odds.all():
        expect(side).to_be_in_viewport(ratio=1)
    expect(page.locator("#rows tr").nth(rank - 1)).to_be_in_viewport()
    expect(page.locator("#rows [aria-pressed=true]")).to_have_count(2)
    page.locator("#matchup").scroll_into_view_if_needed()
    expect(page.locator("#odds-bar")).to_be_hidden()


def test_names_and_the_board_picker_are_not_truncated_at_320_pixels(page, url):
    page.set_viewport_size(NARROW)
    page.goto(url)
    picker = page.get_by_label("Board", exact=True)
    picker.select_option(LONG_BOARD)
    page.get_by_label(f"Compare {LONG_NAME}").click()
    expect(page.locator("#side-0")).to_have_value(LONG_NAME)
    is_whole = "e => e.scrollWidth <= e.clientWidth && e.scrollHeight <= e.clientHeight + 1"
    for selector in ("#title", "#rows tr:nth-child(3) a", "#side-0"):
        assert page.locator(selector).evaluate(is_whole), selector
    assert picker.bounding_box()["width"] >= 280
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    for width in (320, 701, 1001):  # the narrowest viewport of each layout
        page.set_viewport_size({"width": width, "height": 600})
        assert page.locator("#rows .plot").first.bounding_box()["width"] >= 100


@pytest.mark.parametrize("viewport", [WIDE, NARROW], ids=["wide", "narrow"])
def test_the_scroll_position_and_focus_survive_updates_and_a_restart(page, viewport):
    names, state = NAMES[20:60], page.locator("#state")
    control, rows = page.get_by_label("Compare item 33"), page.locator("#rows")

    def assert_position_is_kept():
        expect(control).to_be_focused()
        assert rows.bounding_box()["y"] == pytest.approx(expected_top, abs=1)

    page.set_viewport_size(viewport)
    with serve_snapshots(create_snapshot(names)) as service:
        page.goto(url := service.server.url)
        control.focus()
        page.evaluate("scrollTo(0, document.getElementById('rows').offsetTop + 650)")
        expected_top = rows.bounding_box()["y"]
        assert expected_top < 0
        names = names[19::-1] + names[20:]
        set_snapshots(service, create_snapshot(names, 2))
        expect(page.locator("#rows a")).to_have_text(names[:20])
        assert_position_is_kept()
    expect(state).to_have_text("Disconnected")
    assert_position_is_kept()
    with serve_snapshots(address=url.removeprefix("http://")) as service:
        service.status.role = Role.STANDBY
        expect(state).to_have_text("Standby")
        expect(page.locator("#table")).to_be_hidden()
        set_snapshots(service, create_snapshot(names, 3))
        service.status.role = Role.LEADING
        expect(page.locator("#notice")).to_be_hidden()
        assert_position_is_kept()
        page.reload()
        assert_position_is_kept()


def test_the_focus_stays_in_its_list_when_the_focused_item_leaves_it(page):
    names = NAMES[20:60]
    with serve_snapshots(create_snapshot(names)) as service:
        page.goto(service.server.url)
        page.locator("#rows a").nth(3).focus()
        names[3], names[30] = names[30], names[3]
        set_snapshots(service, create_snapshot(names, 2))
        expect(page.locator("#rows").get_by_role("link", name=names[3])).to_be_focused()
        (mover := page.locator("#movers").get_by_role("link", name=names[3])).focus()
        names[0], names[39] = names[39], names[0]
        set_snapshots(service, create_snapshot(names, 3))
        expect(page.locator("#movers li")).to_have_count(4)
        expect(mover).to_be_focused()


def test_the_comparison_claims_no_more_than_the_snapshot_supports(page):
    # Without a covariance, the gap's se is at most 0.1 + 0.1, and Φ(0.44 / 0.2) = 0.9861.
    fields = {"scores": np.array([0.44, 0, 0, -1]), "component": np.array([0, 0, 0, 1], np.int32)}
    coefficients = {"price": Coefficient(-1234.5, 100.0), "home": Coefficient(math.log(2))}
    snapshot = create_snapshot("abcd", components=2, coefficients=coefficients, **fields)
    with serve_snapshots(snapshot) as service:
        page.goto(service.server.url)
        expect(page.locator("#comparison dd")).to_have_text(["a", "0.44 ±0.39", "at least 98%"])
        expect(page.locator("#matchup-note")).to_contain_text("at equal feature values")
        expect(page.locator("#coefficients dd")).to_have_text(["\u22121,230 ±200", "+0.693"])
        page.get_by_label("Compare c").click()
        expect(page.locator("#comparison dd")).to_have_text(["neither", "0.00 ±0.39", "\u2013"])
        page.get_by_label("Compare d").click()
        expect(page.locator("#matchup-note")).to_contain_text("No comparisons connect these items")
        expect(page.locator("#comparison")).to_be_hidden()


def test_the_model_card_shows_each_kind_of_half_life(page):
    expected = {"30d": "30 days", "100m": "100 minutes", "auto": "auto", "none": "none"}
    boards = {name: {"half_life": name} for name in expected if name != "none"}
    events = [{"winner": "a", "loser": "b", "board": name} for name in expected]
    with serve_events(events, boards=boards) as service:
        for name, text in expected.items():
            page.goto(f"{service.server.url}/#board={name}")
            expect(get_field(page, "#model", "Half-life")).to_have_text(text)
