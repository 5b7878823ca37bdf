"""A real task behind a real HTTP server, with events supplied by the test."""

import json
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np

from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.formats.records import Record, Records
from streamrank.monitoring.metrics import Metrics
from streamrank.monitoring.status import ServiceStatus
from streamrank.pipeline.roles import Role
from streamrank.pipeline.task import LocalTask, TaskOptions
from streamrank.web import QueryApi, WebServer, create_app

TOKEN = "a+token/of=24-characters"


class HttpResult(NamedTuple):
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        assert self.headers["content-type"] == "application/json"
        return json.loads(self.text)


def send_request(port, path, method="GET", body=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return HttpResult(response.status, dict(response.headers), response.read().decode())


def create_task(boards=None, **options):
    overrides = {name: ModelOptions(**values) for name, values in (boards or {}).items()}
    board_set = LocalBoardSet(ModelOptions(), overrides, StoreOptions(dedupe_window=16))
    return LocalTask(board_set, TaskOptions.from_values(**options), weights=False)


def ingest_events(task, events):
    """Ingest one record per event, and return the dead letters."""
    values = [json.dumps(event).encode() for event in events]
    count, now = len(values), time.time()
    offsets, times = np.arange(count), np.full(count, now)
    records = Records("T", 0, values, offsets, times, count, lambda i: Record(None, values[i]))
    return task.ingest_batch([records], now)


class BlockingCall:
    """A callable that records its arguments, blocks until `released`, and returns `result`."""

    def __init__(self, result):
        self.started, self.released = threading.Event(), threading.Event()
        self.result, self.calls = result, []

    def __call__(self, *arguments):
        self.calls.append(arguments)
        self.started.set()
        self.released.wait(120)
        return self.result


class ServiceHarness(NamedTuple):
    task: LocalTask
    status: ServiceStatus
    server: WebServer

    def publish_events(self, events):
        assert not ingest_events(self.task, events)
        return self.task.publish_final_snapshots(time.time())

    def send_request(self, *arguments, **headers):
        return send_request(self.server.port, *arguments, **headers)

    def get_json(self, route, **parameters):
        response = self.send_request(f"/api/v1/{route}?{urlencode(parameters, doseq=True)}")
        assert response.status == 200, response.text
        return response.json


@contextmanager
def serve_events(events=(), address="127.0.0.1:0", token=None, boards=None, order="score"):
    task = create_task(boards, order=order)
    status = ServiceStatus(lambda: task.view, Role.LEADING)
    metrics, api = Metrics(status), QueryApi(status, order)
    render, render_public = metrics.render_metrics, metrics.render_public_metrics
    app = create_app(render, lambda: status.ready, api, render_public)
    with WebServer(app, address, token) as server:
        service = ServiceHarness(task, status, server)
        service.publish_events(events)
        yield service
