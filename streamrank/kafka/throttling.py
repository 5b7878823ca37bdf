"""Makes broker throttling slow a client down without failing its requests or timing them out.

kafka-python pauses a throttled connection: new requests then fail, and the producer busy-waits.
The broker enforces the delay anyway by not reading the socket, so these connections keep sending
and exclude the delay from their timeouts. This overrides private methods of the library.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kafka import errors
from kafka.net.compat import KafkaNetClient
from kafka.net.connection import KafkaConnection
from kafka.protocol.consumer import FetchRequest

log = logging.getLogger(__name__)

_QUOTA_WINDOW_SECONDS = 11.0  # the broker's default quota.window.num * quota.window.size.seconds
_THROTTLED_FETCH_BYTES = 128 << 10
_LOG_INTERVAL_SECONDS = 60.0
_POLL_MS = 100


class ThrottleClock:
    """A monotonic clock that stops while a broker throttles one client."""

    def __init__(self) -> None:
        # One tuple, so that other threads read both values consistently.
        self._state = (0.0, -math.inf)  # total throttle seconds, end of the last throttle
        self._next_log_time = -math.inf

    @property
    def throttled_seconds(self) -> float:
        """The total time for which the client has been throttled so far."""
        total_seconds, end_time = self._state
        return total_seconds - max(0.0, end_time - time.monotonic())

    @property
    def recently_throttled(self) -> bool:
        return time.monotonic() < self._state[1] + _QUOTA_WINDOW_SECONDS

    def get_time(self) -> float:
        return time.monotonic() - self.throttled_seconds

    def record_throttle(self, seconds: float, response_name: str) -> None:
        now, (total_seconds, end_time) = time.monotonic(), self._state
        if now + seconds > end_time:
            self._state = (total_seconds + now + seconds - max(now, end_time), now + seconds)
        if now >= self._next_log_time:
            self._next_log_time = now + _LOG_INTERVAL_SECONDS
            log.warning("throttled by a broker quota for %.3g s (%s)", seconds, response_name)


def get_clock(client: Any) -> ThrottleClock:
    """Return the clock of a consumer, producer or admin client that a `Connection` built."""
    network_client = client._sender._client if hasattr(client, "_sender") else client._client
    clock: ThrottleClock = network_client._manager.throttle_clock
    return clock


def wait_for_response(client: Any, wait: Callable[[float], bool], timeout: float) -> None:
    """Call `wait(seconds)` until it returns True, for at most `timeout` unthrottled seconds."""
    clock = get_clock(client)
    deadline = clock.get_time() + timeout
    while not wait(max(deadline - clock.get_time(), _POLL_MS / 1000)):
        if clock.get_time() >= deadline:
            raise errors.KafkaTimeoutError(f"no response in {timeout:g} s")


def wait_for_delivery(producer: Any, delivery: Any, timeout: float) -> Any:
    """Return `delivery.get(timeout)`, excluding throttled time from `timeout`."""

    def poll_delivery(seconds: float) -> bool:
        with suppress(errors.KafkaTimeoutError):  # the last get() raises it if the send expired
            delivery.get(seconds)
        return bool(delivery.is_done)

    if not delivery.is_done:
        wait_for_response(producer, poll_delivery, timeout)
    return delivery.get()


class ThrottledConnection(KafkaConnection):  # type: ignore[misc]
    throttle_clock: ThrottleClock  # shared by all connections of a client
    _throttle_end_time = -math.inf

    def send_request(self, request: Any, request_timeout_ms: float | None = None) -> Any:
        # A broker discards a whole fetch that exceeds the quota, so a large one can starve.
        if isinstance(request, FetchRequest) and self.throttle_clock.recently_throttled:
            request.max_bytes = min(request.max_bytes, _THROTTLED_FETCH_BYTES)
        return super().send_request(request, request_timeout_ms)

    def _maybe_throttle(self, response: Any) -> None:
        if seconds := getattr(response, "throttle_time_ms", 0) / 1000:
            self._throttle_end_time = time.monotonic() + seconds
            self.throttle_clock.record_throttle(seconds, type(response).__name__)

    def _request_timed_out(self, future: Any, sent_at: float, timeout_at: float) -> None:
        """Restart a request's timeout at the end of each throttle."""
        deadline = self._throttle_end_time + timeout_at - sent_at
        if deadline > time.monotonic() and not (self.closed or future.is_done):
            self.net.call_at(deadline, lambda: self._request_timed_out(future, sent_at, timeout_at))
        else:
            super()._request_timed_out(future, sent_at, timeout_at)


class NetworkClient(KafkaNetClient):  # type: ignore[misc]
    def await_ready(self, node_id: object, timeout_ms: float = 30000) -> bool:
        """Return False if the node is not ready: on an exception the producer drops its request."""
        try:
            return bool(super().await_ready(node_id, timeout_ms))
        except errors.KafkaConnectionError:
            self._net.poll(timeout_ms=_POLL_MS)  # the caller retries without a backoff
            return False
