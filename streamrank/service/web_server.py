"""Starts the HTTP server of a running service. FastAPI is imported only if `http` is on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from streamrank.common.errors import StreamrankError
from streamrank.config.settings import Settings
from streamrank.monitoring.metrics import Metrics
from streamrank.monitoring.status import ServiceStatus

if TYPE_CHECKING:
    from streamrank.web import QueryApi

log = logging.getLogger(__name__)


class WebServerHandle(NamedTuple):
    url: str
    api: "QueryApi"


@contextmanager
def serve_http(settings: Settings, status: ServiceStatus) -> Iterator[WebServerHandle | None]:
    """Serve HTTP until the block exits. Yield None if the option `http` is off."""
    options = settings.service
    if options.http == "off":
        yield None
        return
    from streamrank.web import QueryApi, WebServer, create_app

    token = settings.web.read_token()
    is_file = options.input and Path(options.input).is_file()
    is_pipe = bool(options.input) and not is_file
    api = QueryApi(status, settings.task.order, "bytes" if is_file else "records", is_pipe)
    metrics = Metrics(status)
    app = create_app(
        metrics.render_metrics, lambda: status.ready, api, metrics.render_public_metrics
    )
    try:
        server = WebServer(app, options.http, token)
    except StreamrankError:
        if "http" in options.model_fields_set:
            raise
        # The address is the default, so use a free port: a second instance must still start.
        log.warning("%s is in use; choose an address with --http", options.http)
        server = WebServer(app, token=token)
    with server:
        if server.is_loopback or token:
            log.info("live page, query API, metrics and health checks at %s", server.url)
        else:
            log.info("metrics and health checks at %s", server.url)
            log.info("set STREAMRANK_HTTP_TOKEN to serve the page and queries on this address")
        yield WebServerHandle(server.url, api)
