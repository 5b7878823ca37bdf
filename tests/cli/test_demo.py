import io
import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

from rich.console import Console

import streamrank
from streamrank.cli.demo import stream as demo_stream
from streamrank.cli.demo.screen import DemoScreen
from streamrank.cli.demo.simulation import Simulation
from streamrank.config.settings import Settings
from streamrank.kafka.client import Connection, list_topics
from streamrank.service.web_server import serve_http


def test_simulation_fit_error_matches_the_fisher_information():
    simulation = Simulation(items=50, seed=1)
    snapshot = streamrank.fit(map(json.loads, simulation.generate_events(100_000)))
    # Each of an item's 4,000 comparisons carries information p(1 − p): from 0.1 to 0.25 on average.
    error = simulation.compute_accuracy(snapshot).error
    assert 0.7 / math.sqrt(1000) < error < 1.3 / math.sqrt(400)


def test_the_live_screen_fits_a_small_terminal():
    simulation = Simulation()
    screen = DemoScreen(simulation, seconds=10)
    for second in (1, 2):
        snapshot = streamrank.fit(map(json.loads, simulation.generate_events(50 * second)))
        screen.record_sample(second, 10**second, snapshot)
    console = Console(file=io.StringIO(), width=80)
    console.print(screen.render_live())
    lines = console.file.getvalue().splitlines()
    assert len(lines) < 23
    assert not any("…" in line for line in lines)
    assert any(re.match(r"throughput +90 ", line) for line in lines)


def assert_demo_converged(result):
    assert result.exit_code == 0, result.output
    assert "\x1b" not in result.stdout
    assert re.search(r"solver +converged", result.stdout)
    # The true scores have standard deviation 1, which is the error of a constant estimate.
    assert float(re.search(r"\nerror +([\d.]+)", result.stdout)[1]) < 0.8


def test_demo_recovers_the_true_scores_and_writes_no_files(cli, tmp_path):
    assert_demo_converged(result := cli("demo", "--seconds", 0.5, "--http", ":0"))
    assert "Live page: http://127.0.0.1:" in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_demo_uses_temporary_topics_and_deletes_them(cli, broker, topic):
    variables = {"STREAMRANK_TOPIC": topic, "STREAMRANK_HTTP": "off"}
    assert_demo_converged(cli("demo", "--seconds", 0.5, "-b", broker, env=variables))
    topics = list_topics(Connection(broker))
    assert [name for name in topics if name.startswith((topic, "streamrank-demo-"))] == []


def test_demo_continues_while_its_page_is_open(monkeypatch):
    monkeypatch.setattr(demo_stream, "_PAGE_TIMEOUT_SECONDS", math.inf)
    settings = Settings.from_sources({"http": ":0"}, {})
    demo = demo_stream.DemoRunner(Simulation(), seconds=0.1, extend_while_viewed=True)
    with serve_http(settings, demo.status) as demo.web_server, ThreadPoolExecutor(1) as pool:

        def fetch_path(path):
            with build_opener(ProxyHandler({})).open(demo.web_server.url + path) as response:
                return response.read()

        assert b"<title>streamrank" in fetch_path("/") and fetch_path("/api/v1/status")
        run_future = pool.submit(demo.run, settings, None)
        while demo.elapsed_seconds < 1 and not run_future.done():
            time.sleep(0.05)
        was_extended = not run_future.done()
        monkeypatch.setattr(demo_stream, "_PAGE_TIMEOUT_SECONDS", 0)
        run_future.result()
        boards = demo.status.view().snapshots
    assert was_extended and sorted(boards) == ["default", "drifting"]
