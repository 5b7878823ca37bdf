"""Authorizes each request before routing, and adds security headers to each response."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from streamrank.web.page_bundle import build_page_bundle
from streamrank.web.responses import NO_STORE, HttpError

AUTHORIZED_KEY = "streamrank.authorized"  # in the ASGI scope: whether board names may be sent

_PROBE_PATHS = ("/healthz", "/readyz", "/leaderz")
_METRICS_PATH = "/metrics"
_CHALLENGE = {"www-authenticate": 'Bearer realm="streamrank"'}
_DENY_ALL_POLICY = "default-src 'none'; frame-ancestors 'none'"
_HOST_PATTERN = re.compile(r"(?:\[(.*)\]|([^:]*?)\.?)(?::[0-9]*)?")


class AuthMiddleware:
    """`host` is the configured host name, and `is_loopback` whether it resolved to loopback."""

    def __init__(self, app: ASGIApp, host: str, is_loopback: bool, token: str | None) -> None:
        self._app = app
        self._host = host.lower()
        self._is_loopback = is_loopback
        self._token = token.encode() if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        policy = build_page_bundle().policy if scope["path"] == "/" else _DENY_ALL_POLICY

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message["headers"],
                    (b"content-security-policy", policy.encode()),
                    (b"cross-origin-resource-policy", b"same-origin"),
                    (b"referrer-policy", b"no-referrer"),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        headers = Headers(scope=scope)
        is_authorized = self._has_valid_token(headers) if self._token else self._is_loopback
        handler = self._build_rejection(scope["path"], headers) or self._app
        await handler({**scope, AUTHORIZED_KEY: is_authorized}, receive, send_with_headers)

    def _build_rejection(self, path: str, headers: Headers) -> Response | None:
        """Return the 401 or 403 response for this request, or None if it is allowed."""
        if path in _PROBE_PATHS or self._has_valid_token(headers):
            return None
        if self._token and path == "/":
            # Navigation sends no token, so serve the HTML, which has no data and prompts for one.
            return HTMLResponse(build_page_bundle().html, 401, _CHALLENGE | NO_STORE)
        if self._token and path != _METRICS_PATH:
            message = "send the service's token in the header Authorization: Bearer TOKEN"
            return HttpError(401, "unauthorized", message, _CHALLENGE).to_response()
        if self._is_loopback and not self._is_trusted_host(headers.get("host", "")):
            message = (
                "the Host header must be localhost or an IP address. "
                "To use another name, as behind a proxy, set http_token and send it"
            )
            return HttpError(403, "foreign_host", message).to_response()
        if not self._is_loopback and path != _METRICS_PATH:
            message = (
                "off loopback, only health and metrics are served until the service is given "
                "a token: set STREAMRANK_HTTP_TOKEN, or --http-token-file"
            )
            return HttpError(403, "no_token_set", message).to_response()
        return None

    def _has_valid_token(self, headers: Headers) -> bool:
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if self._token is None or scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(credentials.strip().encode("latin-1"), self._token)

    def _is_trusted_host(self, host: str) -> bool:
        """Return whether `host` is localhost, the configured name or an IP address.

        Any other name could be a web site that resolves to loopback by DNS rebinding.
        """
        if not (match := _HOST_PATTERN.fullmatch(host.lower())):
            return False
        name = match[1] or match[2]
        if name in ("localhost", "127.0.0.1", self._host):  # the common cases need no parsing
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
