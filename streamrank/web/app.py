"""The FastAPI application. It accesses the service only through the arguments of `create_app`."""

import asyncio
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

from streamrank.formats.snapshots import dump_json
from streamrank.web.api import QueryApi
from streamrank.web.auth import AUTHORIZED_KEY
from streamrank.web.page_bundle import build_page_bundle
from streamrank.web.response_models import read_json_schema
from streamrank.web.responses import JSON_MEDIA_TYPE, HttpError, build_response

_PROMETHEUS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def create_app(
    render_metrics: Callable[[], bytes],
    is_ready: Callable[[], bool],
    api: QueryApi | None = None,
    render_public_metrics: Callable[[], bytes] = bytes,
    is_healthy: Callable[[], bool] = lambda: True,
) -> FastAPI:
    """Create the application. Without `api`, it serves only metrics and health checks.

    `is_ready` and `is_healthy` must not block. `render_metrics` runs on a worker thread, and
    `render_public_metrics` replaces it for a request that is not authorized for queries.
    """
    app = FastAPI(
        title="streamrank",
        summary="Read-only queries on the latest snapshots",
        version=version("streamrank"),
        openapi_url=None,  # served below with an ETag; also disables the CDN-backed /docs page
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,  # a redirect would echo the request's Host header
        exception_handlers={HTTPException: _handle_http_error},
        lifespan=api.history.run_sampler if api else None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )

    def add_document(path: str, render: Callable[[], bytes], media_type: str) -> None:
        async def get_document(request: Request) -> Response:
            return build_response(request, await asyncio.to_thread(render), media_type=media_type)

        app.add_route(path, get_document)

    def add_probe(path: str, is_passing: Callable[[], bool], error_text: str) -> None:
        async def get_probe(request: Request) -> Response:
            return PlainTextResponse("ok\n") if is_passing() else PlainTextResponse(error_text, 503)

        app.add_route(path, get_probe)

    async def get_metrics(request: Request) -> Response:
        render = render_metrics if request.scope.get(AUTHORIZED_KEY) else render_public_metrics
        # asyncio joins its executor at shutdown. Starlette's threads are daemons, and not joined.
        return Response(await asyncio.to_thread(render), media_type=_PROMETHEUS_MEDIA_TYPE)

    if api:
        api.add_routes(app)
        add_document("/", lambda: build_page_bundle().html, "text/html")
        add_document("/openapi.json", partial(_render_openapi, app), JSON_MEDIA_TYPE)
        for name in ("event", "snapshot"):
            add_document(f"/schemas/{name}.json", partial(read_json_schema, name), JSON_MEDIA_TYPE)
    app.add_route("/metrics", get_metrics)
    add_probe("/healthz", is_healthy, "not healthy\n")
    add_probe("/readyz", is_ready, "not ready\n")
    add_probe("/leaderz", lambda: bool(api and api.is_leader), "not the leader\n")
    return app


def _render_openapi(app: FastAPI) -> bytes:
    """Serialize FastAPI's document, with the optional bearer token that AuthMiddleware checks."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return dump_json(document | {"security": [{}, {"token": []}]})


async def _handle_http_error(request: Request, error: HTTPException) -> Response:
    if isinstance(error, HttpError):
        return error.to_response()
    if error.status_code == 405:
        message = f"this route does not take {request.method}"
        # FastAPI has one route per method, and its Allow header describes only the first.
        routes = [route for route in request.app.routes if route.path == request.scope["path"]]
        allowed = ", ".join(sorted({"HEAD"}.union(*(route.methods for route in routes))))
        return HttpError(405, "wrong_method", message, {"allow": allowed}).to_response()
    return HttpError(404, "unknown_route", "no such route; /openapi.json lists them").to_response()
