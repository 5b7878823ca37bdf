"""Error responses, and responses with an ETag."""

from hashlib import blake2b

from fastapi import HTTPException, Request, Response

from streamrank.formats.snapshots import dump_json

JSON_MEDIA_TYPE = "application/json"
NO_STORE = {"cache-control": "no-store"}
_REVALIDATE = {"cache-control": "private, no-cache"}


class HttpError(HTTPException):
    """An error response with a machine-readable `code` and a human-readable `message`."""

    def __init__(self, status: int, code: str, message: str, headers: dict[str, str] | None = None):
        super().__init__(status, {"error": code, "message": message}, NO_STORE | (headers or {}))

    def to_response(self) -> Response:
        return Response(dump_json(self.detail), self.status_code, self.headers, JSON_MEDIA_TYPE)


class InvalidRequestError(HttpError):
    def __init__(self, message: str) -> None:
        super().__init__(400, "invalid_request", message)


def compute_etag(content: bytes) -> str:
    return f'"{blake2b(content, digest_size=10).hexdigest()}"'


def build_response(
    request: Request, body: bytes, etag: str | None = None, media_type: str = JSON_MEDIA_TYPE
) -> Response:
    """Return `body`, or 304 if the client has cached `etag`, which defaults to a hash of `body`."""
    etag = etag or compute_etag(body)
    headers = {"etag": etag} | _REVALIDATE
    if is_cached_by_client(request, etag):
        return Response(None, 304, headers)
    return Response(body, 200, headers, media_type)


def is_cached_by_client(request: Request, etag: str) -> bool:
    """Return whether If-None-Match lists `etag`. A POST request is never conditional."""
    tags = ",".join(request.headers.getlist("if-none-match")).split(",")
    return request.method != "POST" and etag in (tag.strip().removeprefix("W/") for tag in tags)
