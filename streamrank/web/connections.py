"""Bounds the number of HTTP connections, and the time that one may take to send its headers.

The HTTP server shares the process's file descriptors with Kafka and the checkpoints.
"""

import asyncio
import logging
import math
import resource
import socket
import time
from collections import OrderedDict
from itertools import islice
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

HEADER_TIMEOUT_SECONDS = 10.0
MAX_CONNECTIONS = 512
# asyncio accepts up to `backlog` sockets per loop iteration, before any protocol can count them.
ACCEPT_BATCH_SIZE = 8
_LISTEN_BACKLOG = 2048  # queued in the kernel, without a file descriptor
_WARNING_INTERVAL_SECONDS = 60.0


class ConnectionLimiter:
    """Evicts an old connection for each new one past the limit, so health checks are admitted."""

    def __init__(self) -> None:
        descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._limit = MAX_CONNECTIONS
        if descriptor_limit != resource.RLIM_INFINITY:
            self._limit = min(MAX_CONNECTIONS, descriptor_limit // 4)
        self._connections: OrderedDict[LimitedProtocol, None] = OrderedDict()  # in LRU order
        self._last_warning_time = -math.inf

    def add_connection(self, connection: "LimitedProtocol") -> None:
        if len(self._connections) >= self._limit:
            self._evict_connection()
        self._connections[connection] = None

    def mark_used(self, connection: "LimitedProtocol") -> None:
        if connection in self._connections:
            self._connections.move_to_end(connection)

    def remove_connection(self, connection: "LimitedProtocol") -> None:
        self._connections.pop(connection, None)

    def _evict_connection(self) -> None:
        # The newer half is exempt: it includes connections whose request is not yet parsed.
        candidates = islice(self._connections, self._limit // 2)
        oldest = next(iter(self._connections))
        evicted = next((other for other in candidates if not other.is_responding), oldest)
        self.remove_connection(evicted)
        evicted.transport.abort()
        if (now := time.monotonic()) - self._last_warning_time >= _WARNING_INTERVAL_SECONDS:
            self._last_warning_time = now
            message = "HTTP connection limit of %d reached: closing the least recently used"
            log.warning(message, self._limit)


class LimitedProtocol(H11Protocol):
    """uvicorn's HTTP/1.1 protocol, with a header timeout and a `ConnectionLimiter`."""

    def __init__(self, limiter: ConnectionLimiter, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limiter = limiter
        self._header_timer: asyncio.TimerHandle | None = None

    @property
    def is_responding(self) -> bool:
        """Whether a request has been received in full, and its response is incomplete."""
        return self._has_active_request and not self.cycle.more_body

    @property
    def _has_active_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._limiter.add_connection(self)
        self._start_header_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._has_active_request:
            self._cancel_header_timer()
        else:
            self._start_header_timer()  # any data cancels uvicorn's keep-alive timer

    def on_response_complete(self) -> None:
        self._limiter.mark_used(self)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        self._limiter.remove_connection(self)
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self._has_active_request and not self.is_responding:
            self.transport.abort()  # an incomplete request body must not delay the shutdown
        else:
            super().shutdown()

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.abort)

    def _cancel_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None


class LimitedServer(uvicorn.Server):
    """Keeps a long listen queue although `Config.backlog` is ACCEPT_BATCH_SIZE."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_LISTEN_BACKLOG)
