"""The live page in headless Chromium, against `streamrank run`."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from streamrank.pipeline.roles import Role
from tests.support import make_wins
from tests.web.event_builders import append_events, make_head_to_head
from tests.web.serving import TOKEN, serve_events

IDS = ["<script>alert(1)</script>", "=1+1", '"><img src=x onerror=alert(1)>', "a/b&c", "W" * 1000]
BOARD = "<b>eu/west</b> #1"
PAIR_EVENTS = make_head_to_head("x", "y", 3000, 1000, board=BOARD)
EVENTS = [{"ranking": [*IDS, *(f"item {n}" for n in range(30))], "weight": 5}, *PAIR_EVENTS]


@contextmanager
def run_service(directory, port=0, **variables):
    command = [sys.executable, "-m", "streamrank", "run", "--input", "in", "--http", f":{port}"]
    environment = {key: os.environ[key] for key in os.environ if not key.startswith("STREAMRANK_")}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=directory, env=environment | variables, **pipes) as process:
        try:
            matches = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stderr)
            yield next(filter(None, matches))[0]
        finally:
            process.terminate()
            assert TOKEN not in process.stderr.read()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("service")
    append_events(directory / "in", EVENTS)
    with run_service(directory) as url:
        yield url


def test_ids_are_rendered_as_text_and_no_external_resource_is_fetched(page, url):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)
    names = page.locator("#rows a")
    expect(names).to_have_count(20)
    assert names.all_text_contents()[:5] == IDS
    assert page.locator("main script, main img").count() == 0
    expect(page.get_by_label("First item")).to_have_value(IDS[0])
    expect(page.locator("#rows .score span").first).to_contain_text("±")
    expect(page.locator("#charts canvas")).to_have_count(4)
    expect(page.locator("#chart-lag .value")).to_have_text("0")

    page.get_by_role("button", name="Next page").click()
    expect(names).to_have_count(15)
    page.get_by_label("Search items").fill("=1+")
    expect(names).to_have_text(["=1+1"])
    expect(page.locator("#rows .rank")).to_have_text(["2"])
    page.get_by_label("Search items").fill("<i>")
    expect(page.locator("#no-rows")).to_have_text("No item contains “<i>”.")
    page.get_by_label("First item").fill("<")
    expect(page.locator("#options-0 bdi")).to_have_text([IDS[0], IDS[2]])
    assert page.locator("main script, main img").count() == 0
    assert all(address.startswith(url) for address in requested)


def test_a_selected_board_persists_in_the_url_and_shows_win_probabilities(page, url):
    page.goto(url)
    page.get_by_label("Board", exact=True).select_option(BOARD)
    expect(page.locator("#matchup output")).to_have_text(["75%", "25%"])
    page.reload()
    expect(page.locator("#title")).to_have_text(BOARD)
    page.get_by_label("First item").fill("nobody")
    expect(page.locator("#matchup-note")).to_have_text("This board has no item “nobody”.")
    page.get_by_label("Second item").fill("x")
    page.locator("#rows").get_by_role("button", name="Compare y").click()
    expect(page.locator("#matchup output")).to_have_text(["25%", "75%"])


def test_the_page_fits_a_narrow_viewport_and_uses_the_preferred_color_scheme(page, url):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(url)
    expect(page.locator("#rows .interval").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    name = page.locator("#rows").get_by_role("link", name="item 1", exact=True)
    assert name.evaluate("name => name.scrollWidth <= name.clientWidth")
    for scheme, expected_range in (("light", range(200, 256)), ("dark", range(50))):
        page.emulate_media(color_scheme=scheme)
        color = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert int(re.search(r"\d+", color)[0]) in expected_range


def test_the_page_authenticates_updates_and_reconnects_after_a_restart(page, tmp_path):
    requested, names = [], page.locator("#rows a")
    page.on("request", lambda request: requested.append(request.url))
    (tmp_path / "in").touch()
    with run_service(tmp_path, STREAMRANK_HTTP_TOKEN=TOKEN) as url:
        assert page.goto(url).status == 401
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#sign-in-error")).to_have_text("That token was rejected.")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("#no-rows")).to_have_text("Waiting for the first events.")
        append_events(tmp_path / "in", make_wins("a", "b"))
        expect(names).to_have_text(["a", "b"])
        expect(page.locator("#state")).to_have_text("Live")
    expect(page.locator("#state")).to_have_text("Disconnected")
    expect(names).to_have_text(["a", "b"])
    append_events(tmp_path / "in", make_wins("b", "a", 3))
    with run_service(tmp_path, url.rpartition(":")[2], STREAMRANK_HTTP_TOKEN=TOKEN):
        expect(page.locator("#movers li")).to_have_text(["▲ 1b2 → 1", "▼ 1a1 → 2"])
        expect(page.locator("#notice")).to_be_hidden()
    assert not any("token" in address for address in requested)


def test_the_page_reports_the_idle_stale_and_standby_states(page):
    with serve_events(make_wins("a", "b"), token=TOKEN) as service:
        status, view, state = service.status, service.task.view, page.locator("#state")
        stale_stats = replace(view.publish_stats, last_time=view.publish_stats.last_time - 300)
        status.view = lambda: replace(view, publish_stats=stale_stats)
        page.goto(f"{service.server.url}/#token={TOKEN}")
        expect(state).to_have_text("No new events")
        assert "token" not in page.url
        status.lag = {"T": {0: 1234}}
        expect(page.locator("#notice")).to_contain_text("stale: 1,234 records are unread")
        status.broker_reachable = False
        expect(page.locator("#notice")).to_contain_text("cannot reach Kafka")
        status.broker_reachable, status.role = True, Role.STANDBY
        expect(state).to_have_text("Standby")
        expect(page.locator("#table")).to_be_hidden()
