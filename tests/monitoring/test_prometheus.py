"""The alerts and the dashboard, against a real Prometheus that scrapes the real service."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml

from tests.broker import find_free_ports

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "configs/alerts.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
PANELS = json.loads((ROOT / "configs/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", [])]

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="prometheus and promtool are not on the PATH",
)


def run_promtool(*arguments, text=None):
    result = subprocess.run(["promtool", *arguments], input=text, capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


@needs_prometheus
def test_the_rule_tests_pass():
    run_promtool("test", "rules", ALERTS.with_suffix(".test.yml"))


def test_each_alert_has_annotations_a_rule_test_and_a_runbook_entry():
    names = [rule["alert"] for rule in RULES]
    tests = yaml.safe_load(ALERTS.with_suffix(".test.yml").read_text())["tests"]
    assert sorted(test["name"] for test in tests) == sorted(names)
    runbook = (ROOT / "docs/runbook.md").read_text()
    assert re.findall(r"^### (Streamrank\w+)$", runbook, re.MULTILINE) == names
    for rule in RULES:
        assert rule["labels"]["severity"] in ("warning", "critical")
        assert rule["annotations"].keys() == {"summary", "description"}


@contextmanager
def start_process(command, log, variables=None):
    with (
        log.open("w") as file,
        subprocess.Popen(command, stderr=file, env=os.environ | (variables or {})) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@needs_prometheus
def test_prometheus_has_data_for_every_alert_and_dashboard_query(broker, topic, tmp_path):
    """Run the compose file's processes, changing only addresses and intervals."""
    service, prometheus = (f"127.0.0.1:{port}" for port in find_free_ports(2))
    config = (ROOT / "docker/prometheus.yml").read_text().replace("streamrank:9464", service)
    config += f"  - {{job_name: anonymous, static_configs: [{{targets: ['{service}']}}]}}\n"
    (tmp_path / "http-token").write_text("0123456789abcdef")
    (tmp_path / "prometheus.yml").write_text(re.sub(r"interval: \w+", "interval: 500ms", config))
    shutil.copy(ALERTS, tmp_path)
    variables = {
        "STREAMRANK_BOOTSTRAP_SERVERS": broker,
        "STREAMRANK_TOPIC": topic,
        "STREAMRANK_STATE_DIR": str(tmp_path / "state"),
        "STREAMRANK_HTTP": service,
        "STREAMRANK_HTTP_TOKEN": "0123456789abcdef",
        "STREAMRANK_LOG_FORMAT": "json",
        "STREAMRANK_CHECKPOINT_INTERVAL": "1s",
    }
    commands = {
        "service": [sys.executable, "-m", "streamrank", "run"],
        "producer": [sys.executable, ROOT / "docker/produce.py"],
        "prometheus": [
            "prometheus",
            f"--config.file={tmp_path}/prometheus.yml",
            f"--storage.tsdb.path={tmp_path}/data",
            f"--web.listen-address={prometheus}",
        ],
    }

    def query_prometheus(path, **query):
        with urlopen(f"http://{prometheus}/api/v1/{path}?{urlencode(query)}") as response:
            return json.load(response)["data"]

    def has_data(query):
        query = query.replace("$__rate_interval", "1m")
        results = query_prometheus("query", query=query)["result"]
        return any(series["value"][1] != "NaN" for series in results)

    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(start_process(command, tmp_path / name, variables))
            for name, command in commands.items()
        }
        jobs = ("streamrank", "anonymous")
        queries = [query.replace("$job", job) for job in jobs for query in QUERIES]
        pending_queries, deadline = ["up == 1", *queries], time.monotonic() + 240
        while pending_queries:
            assert time.monotonic() < deadline, f"no data for {pending_queries[0]}"
            for name, process in processes.items():
                assert process.poll() is None, (tmp_path / name).read_text()
            with suppress(URLError):
                while pending_queries and has_data(pending_queries[0]):
                    del pending_queries[0]
            time.sleep(0.2)

        assert has_data('streamrank_board_items{job="streamrank"}')
        assert not has_data('{job="anonymous", board!=""}')
        expressions = " ".join([*QUERIES, *(rule["expr"] for rule in RULES)])
        metric_names = set(re.findall(r"\b(?:streamrank|process)_\w+", expressions))
        assert len(metric_names) > 30
        assert metric_names <= set(query_prometheus("label/__name__/values"))
        rules = [rule for group in query_prometheus("rules")["groups"] for rule in group["rules"]]
        assert len(rules) == len(RULES)
        assert [rule for rule in rules if rule["health"] != "ok" or rule["state"] == "firing"] == []
        with urlopen(f"http://{service}/metrics") as response:
            run_promtool("check", "metrics", text=response.read())

    lines = list(map(json.loads, (tmp_path / "service").read_text().splitlines()))
    assert any(topic in line["message"] for line in lines)
