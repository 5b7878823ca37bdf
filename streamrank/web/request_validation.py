"""Validates requests: size and time limits, strict UTF-8, repeated names and the query model."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from typing import Any, get_origin, get_type_hints
from urllib.parse import unquote_to_bytes

import orjson
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from streamrank.config.model_options import format_validation_error
from streamrank.web.responses import HttpError, InvalidRequestError

MAX_QUERY_BYTES = 16 << 10
MAX_BODY_BYTES = 1 << 20
_BODY_TIMEOUT_SECONDS = 10
_MAX_REPORTED_ERRORS = 5


class ValidatingRoute(APIRoute):
    """Calls `endpoint(request, query)`, or responds with status 400 if `query` is invalid.

    FastAPI generates the OpenAPI document from the endpoint's signature. Its dependency resolver
    is bypassed, because it inspects the annotation of every field on every request.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        query_model = get_type_hints(self.endpoint)["query"]
        fields = query_model.model_fields.items()
        list_names = {name for name, info in fields if get_origin(info.annotation) in (list, dict)}

        async def handle_request(request: Request) -> Response:
            values = _get_url_values(request, list_names)
            if request.method == "POST":
                body_values = await _read_json_object(request)
                if names := values.keys() & body_values.keys():
                    raise InvalidRequestError(f"{min(names)} is both in the URL and in the body")
                values |= body_values
            try:
                query = query_model.model_validate(values)
            except ValidationError as error:
                messages = map(format_validation_error, error.errors()[:_MAX_REPORTED_ERRORS])
                raise InvalidRequestError("; ".join(messages)) from None
            response: Response = await self.endpoint(request, query)
            return response

        return handle_request


async def _read_json_object(request: Request) -> dict[str, Any]:
    """Parse the body as JSON under any content type: `curl -d` labels its body as a form."""
    size_error = HttpError(413, "too_large", f"the body is over {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise size_error
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise size_error
        values = orjson.loads(body)
    except (TimeoutError, ClientDisconnect):
        message = f"the body took over {_BODY_TIMEOUT_SECONDS} s to arrive"
        raise HttpError(408, "timeout", message) from None
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise InvalidRequestError('the body must be an object, such as {"items": ["a", "b"]}')
    return values


def _get_url_values(request: Request, list_names: Collection[str]) -> dict[str, Any]:
    """Return the query parameters. Only those in `list_names` may be repeated."""
    if len(query_string := request.scope["query_string"]) > MAX_QUERY_BYTES:
        message = f"the query is over {MAX_QUERY_BYTES:,} bytes; POST a large set as JSON"
        raise HttpError(414, "too_large", message)
    try:
        unquote_to_bytes(query_string).decode()
    except UnicodeDecodeError:
        raise InvalidRequestError("the query is not percent-encoded UTF-8") from None
    values: dict[str, Any] = {}
    for name, value in request.query_params.multi_items():
        if name in list_names:
            values.setdefault(name, []).append(value)
        elif name in values:
            raise InvalidRequestError(f"{name[:40]} is given twice")
        else:
            values[name] = value
    return values
