"""The live page's state label and notices during backlogs, outages and shutdowns."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.request import urlopen

from playwright.sync_api import expect

from streamrank.config.settings import Settings
from streamrank.files.stream_sources import FileSource
from streamrank.kafka.client import Connection, create_topics
from streamrank.pipeline.roles import Role
from streamrank.pipeline.task import LocalTask
from streamrank.service.runner import run_service
from streamrank.web import WebServer
from tests.broker import Broker, find_free_ports
from tests.kafka import peer
from tests.service.instances import encode_pair, wait_until
from tests.support import make_wins
from tests.web.event_builders import append_events, make_head_to_head
from tests.web.serving import ingest_events, serve_events
from tests.web.throttled_service import throttle_ingest

TWO_BOARDS = make_head_to_head("a", "b", 3000, 1000) + make_wins("b", "c", weight=100)
TWO_BOARDS += make_wins("x", "y", board="other")


class DiscardingSink:
    def write(self, messages, offsets):
        pass


@contextmanager
def run_file_service(directory, **flags):
    """Run the service in this process, on the file `in`. Yield its URL and its stop event."""
    address, stop = f"127.0.0.1:{find_free_ports(1)[0]}", threading.Event()
    path, state_directory = directory / "in", directory / "state"
    flags |= {"input": str(path), "state_dir": state_directory, "http": address}
    settings = Settings.from_sources(flags, {})
    source = FileSource(path, state_directory, settings.service.batch_records, stop)
    with ThreadPoolExecutor(1) as pool:
        stream = source, DiscardingSink()
        future = pool.submit(run_service, settings, stream, weights=False, stop=stop)
        try:
            yield f"http://{address}", stop
        finally:
            stop.set()
    source.close()
    future.result()


def open_page(page, url):
    """Wait until the service is listening, then load `url`."""

    def is_listening():
        with suppress(OSError), urlopen(f"{url}/healthz", timeout=5):
            return True

    wait_until(is_listening)
    page.goto(url)


def test_a_file_backlog_is_reported_until_only_a_partial_line_remains(page, tmp_path, monkeypatch):
    throttle_ingest(tmp_path / "release", monkeypatch.setattr)
    append_events(tmp_path / "in", make_wins("a", "b", 3000))
    with (tmp_path / "in").open("a") as file:
        file.write('{"winner": ')
    with run_file_service(tmp_path, batch_records=5) as (url, _):
        open_page(page, url)
        expect(page.locator("#rows a")).to_have_text(["a", "b"])
        assert page.locator("#state").text_content() == "Catching up"
        expect(page.locator("#notice")).to_contain_text("bytes are unread")
        (tmp_path / "release").touch()
        expect(page.locator("#summary")).to_contain_text("3,000 events")
        expect(page.locator("#state")).to_have_text("Live")


def test_a_clean_stop_is_reported_and_keeps_the_ranking(page, tmp_path, monkeypatch):
    finish_allowed, close_allowed = threading.Event(), threading.Event()
    finish, close = LocalTask.publish_final_snapshots, WebServer.close

    def finish_when_allowed(*arguments):
        return finish_allowed.wait(60) and finish(*arguments)

    monkeypatch.setattr(WebServer, "close", lambda self: (close_allowed.wait(60), close(self)))
    append_events(tmp_path / "in", make_wins("a", "b"))
    names, state = page.locator("#rows a"), page.locator("#state")
    with run_file_service(tmp_path) as (url, stop):
        open_page(page, url)
        expect(names).to_have_text(["a", "b"])
        monkeypatch.setattr(LocalTask, finish.__name__, finish_when_allowed)
        stop.set()
        expect(state).to_have_text("Stopping")
        finish_allowed.set()
        expect(page.locator("#notice")).to_contain_text("shutting down. Showing data from")
        assert names.all_text_contents() == ["a", "b"]
        close_allowed.set()
    expect(state).to_have_text("Disconnected")
    assert names.all_text_contents() == ["a", "b"]


def test_losing_leadership_between_two_requests_keeps_the_ranking(page):
    with serve_events(make_wins("a", "b")) as service:
        page.goto(service.server.url)
        expect(page.locator("#rows a")).to_have_text(["a", "b"])
        leader_status = service.get_json("status")
        page.route("**/status?*", lambda route: route.fulfill(json=leader_status))
        service.status.role = Role.RESTORING
        expect(page.locator("#state")).to_have_text("Starting")
        assert page.locator("#rows a").all_text_contents() == ["a", "b"]


def test_a_board_that_awaits_its_first_snapshot_is_not_reported_absent(page):
    with serve_events(TWO_BOARDS) as service:
        view = service.task.view
        partial_view = replace(view, snapshots={"default": view.snapshots["default"]})
        service.status.view = lambda: partial_view
        page.goto(f"{service.server.url}/#board=other")
        expect(page.locator("#no-rows")).to_have_text("Board “other” has not been published yet.")
        service.status.view = lambda: view
        page.goto(f"{service.server.url}/#board=absent")
        expect(page.locator("#no-rows")).to_have_text("There is no board “absent”.")


def test_rejected_events_are_reported_with_their_reason(page):
    with serve_events() as service:
        ingest_events(service.task, make_wins("a", "b", 3, weight=-1))
        page.goto(service.server.url)
        expect(page.locator("#no-rows")).to_have_text("No valid events yet: 3 events rejected.")
        expect(page.locator("#state")).to_have_text("Rejecting events")
        expect(page.locator("#notice")).to_contain_text("weight (3)")


def test_rejections_after_valid_events_are_not_reported_as_idle(page):
    with serve_events(make_wins("a", "b")) as service:
        page.goto(service.server.url)
        expect(page.locator("#rows a")).to_have_text(["a", "b"])
        status = service.get_json("status") | {"rejected": 7, "rejected_by_reason": {"json": 7}}
        status["time"] += 60
        reading = {"throughput": 0, "rejection_rate": 0.7, "lag": 0, "error": 0, "log_loss": None}
        status["readings"] = [reading | {"time": status["time"] - age} for age in range(10, 0, -1)]
        page.route("**/status?*", lambda route: route.fulfill(json=status))
        expect(page.locator("#state")).to_have_text("Rejecting events")


def test_changing_an_input_during_an_outage_clears_its_stale_result(page):
    names, probabilities = page.locator("#rows a"), page.locator("#matchup output")
    with serve_events(TWO_BOARDS) as service:
        page.goto(service.server.url)
        expect(probabilities).to_have_text(["75%", "25%"])
    expect(page.locator("#state")).to_have_text("Disconnected")
    assert probabilities.all_text_contents() == ["75%", "25%"]
    assert "just now" not in page.locator("#summary").text_content()
    page.get_by_label("Second item").fill("c")
    assert probabilities.all_text_contents() == ["–", "–"]
    page.get_by_label("Search items").fill("c")
    expect(names).to_have_count(0)
    page.get_by_label("Board", exact=True).select_option("other")
    expect(page.locator("#no-rows")).to_have_text("No ranking is available now.")
    expect(page.locator("#title")).to_have_text("other")
    expect(page.locator("#summary")).to_be_empty()
    expect(page.locator("#notice")).not_to_contain_text("Showing data from")
    page.go_back()
    expect(page.get_by_label("Board", exact=True)).to_have_value("default")


def test_history_navigation_switches_boards(page):
    names, board_select = page.locator("#rows a"), page.get_by_label("Board", exact=True)
    with serve_events(TWO_BOARDS) as service:
        page.goto(service.server.url)
        board_select.select_option("other")
        expect(names).to_have_text(["x", "y"])
        page.go_back()
        assert page.url.startswith(service.server.url)
        expect(names).to_have_text(["a", "b", "c"])
        expect(board_select).to_have_value("default")
        page.go_forward()
        expect(names).to_have_text(["x", "y"])


def test_a_kafka_backlog_a_standby_and_a_broker_outage_are_reported(page, broker, topic, tmp_path):
    """Start a private broker, to stop it. The `broker` fixture only skips the test without Java."""
    names, state = page.locator("#rows a"), page.locator("#state")
    release_path = tmp_path / "release"
    with ExitStack() as stack:
        node = stack.enter_context(Broker())
        create_topics(Connection(node.address), {topic: {}})
        values = [encode_pair("a", "b")] * 1500
        peer.produce_values(node.address, topic, values, batch_num_messages=5)

        def start_instance(name):
            address = f"127.0.0.1:{find_free_ports(1)[0]}"
            command = [sys.executable, "-m", "tests.web.throttled_service", release_path, "run"]
            command += ["-b", node.address, "-t", topic, "--http", address]
            command += ["--state-dir", tmp_path / name, "--batch-records=5"]
            process = subprocess.Popen(command, cwd=Path(__file__).parents[2])
            stack.callback(stack.enter_context(process).kill)
            open_page(page, url := f"http://{address}")
            return url

        leader_url = start_instance("leader")
        expect(state).to_have_text("Catching up")
        expect(page.locator("#notice")).to_contain_text("records are unread")
        release_path.touch()
        expect(page.locator("#summary")).to_contain_text("1,500 events")
        expect(state).to_have_text("Live")
        start_instance("standby")
        expect(state).to_have_text("Standby")
        expect(names).to_have_count(0)
        node.stop(kill=True)
        expect(page.locator("#notice")).to_contain_text("cannot reach Kafka")
        page.goto(leader_url)
        expect(page.locator("#notice")).to_contain_text("cannot reach Kafka")
        expect(state).to_have_text("Stale")
        assert "There is no board" not in page.locator("#no-rows").text_content()
