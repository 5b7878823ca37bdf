"""Authenticates each connection with the current password, and reports why it failed.

By default kafka-python only logs the cause and retries until its timeout. This module overrides
private methods of its connection manager.
"""

from collections.abc import Callable, Mapping
from typing import Any

from kafka import errors
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from streamrank.common.errors import OptionError
from streamrank.kafka.auth.tokens import TokenError
from streamrank.kafka.throttling import NetworkClient, ThrottleClock, ThrottledConnection

_GRACE_MS = 500


def describe_auth_failure(failure: BaseException | None) -> str | None:
    """Return the cause and remedy of a non-retriable `failure`, otherwise None."""
    text = str(failure)
    is_token_rejected = isinstance(failure, TokenError) and failure.is_permanent
    if is_token_rejected or isinstance(failure, OptionError):
        return text
    if isinstance(failure, errors.SaslAuthenticationFailedError):
        # Omit the broker's message, which may include a token's claims.
        return "the broker rejected the credentials: check the user name and password, or the token"
    if isinstance(failure, errors.UnsupportedSaslMechanismError):
        return "the broker does not offer this sasl.mechanism on that listener"
    if isinstance(failure, errors.IllegalSaslStateError):
        return "that listener does not use SASL: check security.protocol and the port"
    if "CERTIFICATE_VERIFY_FAILED" in text:
        reason = text.partition("certificate verify failed: ")[2].partition(" (_ssl")[0]
        remedy = "ssl.ca.location must hold the CA that signed it, and it must still be valid"
        if "mismatch" in reason:
            remedy = "use a host name that the certificate lists"
        return f"the broker's certificate is not trusted ({reason.rstrip('.')}): {remedy}"
    if "_ALERT_" in text and ("CERTIFICATE" in text or "UNKNOWN_CA" in text):
        return (
            "the broker requires a client certificate that it trusts: check "
            "ssl.certificate.location and ssl.key.location"
        )
    return None


class _AuthConnectionManager(KafkaConnectionManager):  # type: ignore[misc]
    failure: BaseException | None = None
    reload_password: Callable[[], Mapping[str, str]]
    throttle_clock: ThrottleClock

    def bootstrap(self, timeout_ms: float | None = None, refresh: bool = True) -> None:
        # The library sets no timeout on a TLS handshake.
        async def bootstrap_with_timeout() -> None:
            max_wait_ms = timeout_ms and timeout_ms + _GRACE_MS
            await self.wait_for(self.bootstrap_async(timeout_ms, refresh), max_wait_ms)

        self.run(bootstrap_with_timeout)

    def get_connection(self, *arguments: Any, **options: Any) -> Any:
        if self.bootstrapped or self.cluster.brokers():
            return super().get_connection(*arguments, **options)
        if describe_auth_failure(self.failure):
            raise errors.KafkaConnectionError("authentication failed")
        connection = super().get_connection(*arguments, **options)
        connection.init_future.add_errback(self._record_failure)
        return connection

    async def _connect(self, node: object, connection: Any, **options: Any) -> None:
        connection.__class__, connection.throttle_clock = ThrottledConnection, self.throttle_clock
        connection.config.update(self.reload_password())
        await super()._connect(node, connection, **options)

    async def _build_transport(self, *arguments: Any, **options: Any) -> Any:
        transport = await super()._build_transport(*arguments, **options)
        receive = transport._sock_recv

        # A broker disconnects right after rejecting a client, and the library discards data
        # that it reads together with the end of the stream.
        def receive_before_error() -> tuple[bytes, Exception | None]:
            data, error = receive()
            return data, None if data else error

        transport._sock_recv = receive_before_error
        return transport

    def _record_failure(self, failure: BaseException) -> None:
        # The last attempt ends in a timeout, which is less informative than an earlier failure.
        if not (self.failure and isinstance(failure, errors.KafkaTimeoutError)):
            self.failure = failure


class NetworkClientFactory:
    """A `kafka_client` factory whose bootstrap fails immediately on a non-retriable error."""

    def __init__(self, reload_password: Callable[[], Mapping[str, str]]) -> None:
        self._reload_password = reload_password
        self._manager: _AuthConnectionManager | None = None
        self._client: Any = None

    def __call__(self, **config: Any) -> Any:
        network = NetworkSelector(**config)
        self._manager = _AuthConnectionManager(network, **config)
        self._manager.reload_password = self._reload_password
        self._manager.throttle_clock = ThrottleClock()
        self._client = NetworkClient(network, self._manager, **config)
        return self._client

    def abort_bootstrap(self) -> BaseException | None:
        """Close the thread and sockets of a partly built client, and return its failure."""
        failure = self._manager.failure if self._manager else None
        if self._client:
            self._client.close()
        return failure
