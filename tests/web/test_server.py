import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamrank.common.address import parse_address
from streamrank.common.errors import OptionError, StreamrankError
from streamrank.web import WebServer, create_app
from tests.web.serving import BlockingCall, send_request

EMPTY_APP = create_app(lambda: b"", lambda: True)


def test_metrics_and_probes_report_the_current_state():
    state = {"ready": False, "healthy": True}
    app = create_app(lambda: b"up 1\n", lambda: state["ready"], is_healthy=lambda: state["healthy"])
    with WebServer(app) as server:
        port, probes = server.port, ("/healthz", "/readyz")
        assert server.url == f"http://127.0.0.1:{port}" and port > 0
        status, headers, text = send_request(port, "/metrics")
        assert (status, text) == (200, "up 1\n")
        assert headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
        assert [send_request(port, path).status for path in probes] == [200, 503]
        state.update(ready=True, healthy=False)
        assert [send_request(port, path).status for path in probes] == [503, 200]
        assert send_request(port, "/nothing").status == 404
        assert send_request(port, "/metrics", "POST").status == 405


def test_a_slow_scrape_does_not_block_the_probes():
    render = BlockingCall(b"")
    with WebServer(create_app(render, lambda: True)) as server, ThreadPoolExecutor() as pool:
        pool.submit(send_request, server.port, "/metrics")
        assert render.started.wait(30) and send_request(server.port, "/healthz").status == 200
        render.released.set()


def test_the_error_for_a_port_in_use_names_the_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(StreamrankError, match=f"{address}: the port is in use"):
            WebServer(EMPTY_APP, address)


def test_close_releases_the_port_even_immediately_after_the_start():
    first = WebServer(EMPTY_APP)
    first.close()
    for _ in range(2):
        with WebServer(EMPTY_APP, f":{first.port}") as server:
            assert send_request(server.port, "/readyz").status == 200


def test_the_default_host_is_loopback():
    for address in ("0", ":0"):
        with WebServer(EMPTY_APP, address) as server:
            assert server.host == "127.0.0.1"
    assert parse_address("0.0.0.0:80", "http") == ("0.0.0.0", 80)
    assert parse_address("[::1]:0", "http") == ("::1", 0)


@pytest.mark.parametrize("address", ["", "localhost", "a:b", "a:70000", "::1:80"])
def test_a_malformed_address_is_rejected(address):
    with pytest.raises(OptionError, match="HOST:PORT"):
        WebServer(EMPTY_APP, address)


def test_the_cli_and_the_service_import_fastapi_only_to_serve_http():
    script = "import sys, streamrank.cli, streamrank.service.runner; print(*sys.modules)"
    assert b"fastapi" not in subprocess.check_output([sys.executable, "-c", script]).split()
