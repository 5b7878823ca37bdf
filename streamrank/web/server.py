"""Runs an ASGI application on a background thread."""

import asyncio
import errno
import ipaddress
import socket
import threading
from functools import partial
from typing import Self, cast

import uvicorn
from starlette.types import ASGIApp

from streamrank.common.address import parse_address
from streamrank.common.errors import StreamrankError
from streamrank.web import connections
from streamrank.web.auth import AuthMiddleware

LOOPBACK_HOST = "127.0.0.1"


def _create_listener(host: str, port: int, address: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        message = f"cannot serve HTTP on {address}: {cause}. Choose another address with --http"
        raise StreamrankError(message) from None
    # Accepted sockets inherit TCP_NODELAY. Without it, a delayed ACK stalls each body for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class WebServer:
    """Listens on `address` from construction until `close`. Port 0 selects a free port."""

    def __init__(
        self, app: ASGIApp, address: str = f"{LOOPBACK_HOST}:0", token: str | None = None
    ) -> None:
        host, port = parse_address(address, "http", default_host=LOOPBACK_HOST)
        # Bound here rather than on the thread, so that a failure reaches the caller.
        listener = _create_listener(host, port, address)
        self.host: str = listener.getsockname()[0]
        self.port: int = listener.getsockname()[1]
        self.is_loopback = ipaddress.ip_address(self.host).is_loopback
        create_protocol = partial(connections.LimitedProtocol, connections.ConnectionLimiter())
        config = uvicorn.Config(
            AuthMiddleware(app, host, self.is_loopback, token),
            http=cast(type[asyncio.Protocol], create_protocol),
            loop="asyncio",
            backlog=connections.ACCEPT_BATCH_SIZE,
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="on",
            proxy_headers=False,
            ws="none",
            server_header=False,
            timeout_keep_alive=75,  # seconds; exceeds a typical proxy's, so the proxy closes first
            timeout_graceful_shutdown=1,
        )
        self._server = connections.LimitedServer(config)
        serve = partial(self._server.run, [listener])
        self._thread = threading.Thread(target=serve, name="streamrank-web", daemon=True)
        self._thread.start()

    @property
    def url(self) -> str:
        """The base URL, such as http://127.0.0.1:9464."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}"

    def close(self) -> None:
        """Complete the active requests, release the port, and join all server threads."""
        self._server.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
