"""A read-only client for Confluent's Schema Registry API."""

import time
from collections.abc import Callable
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import HTTPRedirectHandler, HTTPSHandler, Request, build_opener

import msgspec

from streamrank.common.errors import OptionError, RegistryUnavailableError
from streamrank.formats.registry.protocols import InvalidSchemaError, SchemaId, UnknownSchemaError
from streamrank.schema_registry.settings import RegistrySettings

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 10.0
_MAX_RESPONSE_BYTES = 16 << 20
_MAX_REFERENCES, _MAX_REFERENCE_DEPTH = 1000, 100
_NOT_FOUND_CODES = (40401, 40402, 40403)  # for a subject, a version and a schema
_UNSUPPORTED_STATUSES = (400, 404, 405, 501)
_UNUSED_ID_PATH = f"schemas/ids/{2**31 - 1}"
_CREDENTIALS_HINT = "check the credentials in the schema_registry settings"
_STATUS_HINTS = {
    401: _CREDENTIALS_HINT,
    403: _CREDENTIALS_HINT,
    404: "check the path of schema_registry_url",
    **dict.fromkeys((301, 302, 303, 307, 308), "redirects are not followed: set the final URL"),
}


class Reference(msgspec.Struct, frozen=True):
    name: str
    subject: str
    version: int


class Schema(msgspec.Struct, frozen=True):
    text: str = msgspec.field(name="schema")
    declared_type: str | None = msgspec.field(name="schemaType", default=None)
    references: list[Reference] | None = None

    @property
    def type(self) -> str:
        return self.declared_type or "AVRO"


class _ErrorBody(msgspec.Struct):
    error_code: int


class _Response(NamedTuple):
    status: int
    body: bytes

    def decode_body(self, body_type: type) -> Any:
        """Return None if the body does not have `body_type`."""
        try:
            return msgspec.json.decode(self.body, type=body_type)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return None

    def is_not_found(self) -> bool:
        """Check for the registry's own error, since a proxy or a wrong path also gives 404."""
        error = self.decode_body(_ErrorBody) if self.status == 404 else None
        return error is not None and error.error_code in _NOT_FOUND_CODES


class _RedirectRejector(HTTPRedirectHandler):
    """Following a redirect would present the credentials to another server."""

    def redirect_request(self, *_arguments: Any) -> None:
        return None


class RegistryClient:
    """After a failure, requests fail without I/O until a backoff ends. Not thread-safe."""

    def __init__(
        self, settings: RegistrySettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings, self._clock, self._urls = settings, clock, list(settings.urls)
        self._retry_time, self._backoff_seconds, self._failure = 0.0, 0.0, ""

    def fetch_schema(self, schema_id: SchemaId) -> Schema:
        """Raises UnknownSchemaError or RegistryUnavailableError."""
        collection = "ids" if isinstance(schema_id, int) else "guids"
        return self._fetch_schema_at(f"schemas/{collection}/{schema_id}")

    def fetch_references(self, schema: Schema) -> dict[str, str]:
        """Return the texts that `schema` depends on, by name, each after its own references."""
        texts: dict[str, str] = {}
        visited: set[str] = set()

        def visit_references(parent: Schema, depth: int) -> None:
            for reference in parent.references or ():
                if reference.name in visited:
                    continue
                visited.add(reference.name)
                if len(visited) > _MAX_REFERENCES or depth > _MAX_REFERENCE_DEPTH:
                    raise InvalidSchemaError(
                        f"it has over {_MAX_REFERENCES} references, "
                        f"or over {_MAX_REFERENCE_DEPTH} levels of them"
                    )
                subject, version = quote(reference.subject, safe=""), reference.version
                try:
                    child = self._fetch_schema_at(
                        f"subjects/{subject}/versions/{version}?deleted=true"
                    )
                except UnknownSchemaError:
                    message = f"version {version} of its reference {subject} is not registered"
                    raise InvalidSchemaError(message) from None
                visit_references(child, depth + 1)
                texts[reference.name] = child.text

        visit_references(schema, 1)
        return texts

    def _fetch_schema_at(self, path: str) -> Schema:
        if self._clock() < self._retry_time:
            raise RegistryUnavailableError(self._failure)
        try:
            schema = self._request_schema(path)
        except (OSError, HTTPException, OptionError) as error:
            cause = getattr(error, "reason", None) or error
            if isinstance(error, HTTPException):  # its text is from the response
                cause = type(error).__name__
            self._failure = (
                f"the Schema Registry at {urlsplit(self._urls[0]).netloc} failed: {cause}"
            )
            self._urls.append(self._urls.pop(0))
            doubled = max(2 * self._backoff_seconds, _MIN_BACKOFF_SECONDS)
            self._backoff_seconds = min(doubled, _MAX_BACKOFF_SECONDS)
            self._retry_time = self._clock() + self._backoff_seconds
            raise RegistryUnavailableError(self._failure) from None
        self._backoff_seconds = 0.0
        if schema is None:
            raise UnknownSchemaError(path)
        return schema

    def _request_schema(self, path: str) -> Schema | None:
        response = self._send_request(path)
        if path.startswith("schemas/guids/") and response.status in _UNSUPPORTED_STATUSES:
            # An older registry has no GUIDs. A lookup by id tells that from a wrong URL.
            response = response if response.is_not_found() else self._send_request(_UNUSED_ID_PATH)
        if response.is_not_found():
            return None
        if response.status != 200:
            hint = _STATUS_HINTS.get(response.status)
            raise OSError(f"status {response.status}" + (f"; {hint}" if hint else ""))
        schema: Schema | None = response.decode_body(Schema)
        if schema is None:
            raise OSError("the response holds no schema; check schema_registry_url")
        return schema

    def _send_request(self, path: str) -> _Response:
        url, timeout_seconds = f"{self._urls[0]}/{path}", self._settings.timeout_seconds
        request = Request(url, headers=self._settings.build_headers())
        context = self._settings.load_ssl_context() if url.startswith("https:") else None
        opener = build_opener(_RedirectRejector, HTTPSHandler(context=context))
        deadline, body = time.monotonic() + timeout_seconds, bytearray()
        try:
            response = opener.open(request, timeout=timeout_seconds)
        except HTTPError as error:
            response = error
        with response:
            while chunk := response.read1(1 << 16):
                body += chunk
                if len(body) > _MAX_RESPONSE_BYTES:
                    raise OSError(f"the response has over {_MAX_RESPONSE_BYTES:,} bytes")
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
            return _Response(response.status, bytes(body))
