"""The connection limit, the header timeout and shutdown, against servers on loopback."""

import re
import resource
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import pytest

from streamrank.web import WebServer, create_app
from tests.service.instances import wait_until
from tests.support import make_wins
from tests.web.event_builders import append_events
from tests.web.serving import BlockingCall, send_request, serve_events

METRICS_REQUEST = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"
PARTIAL_HEADERS = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
PARTIAL_BODY = b"POST /api/v1/probabilities HTTP/1.1\r\nHost: [::1]\r\nContent-Length: 99\r\n\r\n{"


def open_connection(port, data):
    connection = socket.create_connection(("127.0.0.1", port), timeout=30)
    connection.sendall(data)
    return connection


@pytest.fixture
def high_descriptor_limit():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_service_survives_more_connections_than_descriptors(tmp_path, high_descriptor_limit):
    input_path, log_path = tmp_path / "in", tmp_path / "log"
    input_path.touch()
    command = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", sys.executable, "-m", "streamrank"]
    command += ["run", "--input", "in", "--http", ":0"]
    with ExitStack() as stack:
        streams = {"stdout": subprocess.DEVNULL, "stderr": stack.enter_context(log_path.open("w"))}
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, **streams))
        stack.callback(process.kill)
        port = int(wait_until(lambda: re.search(r"127\.0\.0\.1:(\d+)", log_path.read_text()))[1])
        wait_until(lambda: send_request(port, "/readyz").status == 200, 600)
        for event_count, request in enumerate((PARTIAL_HEADERS, PARTIAL_BODY), 1):
            for _ in range(1050):
                stack.enter_context(open_connection(port, request))
            append_events(input_path, make_wins("a", "b"))
            assert send_request(port, "/healthz").status == 200
            expected = f'"events":{event_count},'
            wait_until(lambda text=expected: text in send_request(port, "/api/v1/top").text)
        process.terminate()
        assert process.wait(60) == 0
    log = log_path.read_text()
    assert "connection limit of 256" in log
    assert "Traceback" not in log and "Too many open files" not in log


@pytest.mark.parametrize("prefix", [b"", PARTIAL_HEADERS + b"\r\n"])
def test_header_bytes_do_not_extend_the_header_timeout(monkeypatch, prefix):
    monkeypatch.setattr("streamrank.web.connections.HEADER_TIMEOUT_SECONDS", 0.5)
    with serve_events() as service, open_connection(service.server.port, prefix) as connection:
        response = b""
        while prefix and not response.endswith(b"ok\n"):
            response += connection.recv(4096)
        connection.sendall(PARTIAL_HEADERS + b"X-Padding: ")
        with pytest.raises(ConnectionError):
            wait_until(lambda: connection.sendall(b"x"), 20)


def test_a_slow_response_survives_the_header_timeout_and_eviction(monkeypatch):
    monkeypatch.setattr("streamrank.web.connections.HEADER_TIMEOUT_SECONDS", 1.0)
    monkeypatch.setattr("streamrank.web.connections.MAX_CONNECTIONS", 8)
    render_metrics = BlockingCall(b"")
    with WebServer(create_app(render_metrics, lambda: True)) as server, ExitStack() as stack:
        scrape = stack.enter_context(open_connection(server.port, METRICS_REQUEST))
        assert render_metrics.started.wait(30)
        for _ in range(20):
            idle_connection = stack.enter_context(open_connection(server.port, b""))
        with suppress(ConnectionError):
            assert idle_connection.recv(1) == b""
        render_metrics.released.set()
        assert scrape.recv(4096).startswith(b"HTTP/1.1 200")


def test_close_joins_a_worker_thread_that_outlasts_the_shutdown_timeout():
    started, workers = threading.Event(), []

    def render_metrics():
        workers.append(threading.current_thread())
        started.set()
        threading.Event().wait(2)
        return b""

    server = WebServer(create_app(render_metrics, lambda: True))
    with open_connection(server.port, METRICS_REQUEST), server:
        assert started.wait(30)
    assert not workers[0].is_alive()
