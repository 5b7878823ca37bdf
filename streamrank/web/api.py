"""The read-only query routes under /api/v1."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Query, Request, Response

from streamrank.common.order import Order
from streamrank.formats.snapshots import dump_json
from streamrank.pipeline.history import BoardHistory
from streamrank.snapshot import Snapshot
from streamrank.web import queries, responses
from streamrank.web import response_bodies as bodies
from streamrank.web import response_models as models
from streamrank.web.queries import (
    ChoiceQuery,
    SampleQuery,
    SuggestionsQuery,
    UrlChoiceQuery,
    UrlOutcomeQuery,
)
from streamrank.web.ranking_cache import RankingCache
from streamrank.web.request_validation import ValidatingRoute
from streamrank.web.response_bodies import JsonBody
from streamrank.web.responses import HttpError, build_response
from streamrank.web.sorted_snapshot import SortedSnapshot
from streamrank.web.status_history import ObservedService, StatusHistory, get_instance_state
from streamrank.web.time_budget import CpuBudget, ThrottledExecutor

QueryT = TypeVar("QueryT", bound=queries.SnapshotQuery)
ModelT = TypeVar("ModelT")
InUrl = Annotated[ModelT, Query()]  # documents the model's fields as query parameters

_MAX_PENDING_SCANS = 16
_RETRY_HEADERS = {"retry-after": "1"}
_UNAVAILABLE_MESSAGES = {
    "starting": "the service is starting or reconnecting, and has no snapshot to answer from",
    "standby": "this instance is a standby, which publishes nothing: ask the leader",
    "stopping": "this instance is shutting down",
}
_DOCUMENTED_RESPONSES: dict[int | str, dict[str, Any]] = {
    304: {"description": "If-None-Match lists the ETag. Not for POST, the status or a sample"},
    "4XX": {
        "model": models.ErrorResponse,
        "description": "invalid_request (400), unauthorized (401), foreign_host, no_token_set "
        "(403), unknown_board, unknown_item (404), timeout (408), too_large (413, 414), busy (429)",
    },
    503: {"model": models.ErrorResponse, "description": "starting, standby or stopping"},
}


class QueryApi:
    """`lag_unit` is the unit of the input's offsets. With `is_pipe`, the lag is a lower bound."""

    def __init__(
        self,
        service: ObservedService,
        order: Order = "score",
        lag_unit: str = "records",
        is_pipe: bool = False,
    ) -> None:
        self.last_status_request_time = -math.inf  # monotonic time of the last status request
        self.history = StatusHistory(service)
        self._service = service
        self._lag_unit = lag_unit
        self._is_pipe = is_pipe
        self._rankings = RankingCache(lambda: service.view().snapshots, order)
        self._scan_executor = ThrottledExecutor(cpu_share=0.15)
        self._cpu_budget = CpuBudget(cpu_share=0.2)

    @property
    def is_leader(self) -> bool:
        return get_instance_state(self._service) == "leader"

    def add_routes(self, app: FastAPI) -> None:
        """Add the endpoints to `app`. Their docstrings appear in the OpenAPI document."""
        app.router.route_class = ValidatingRoute
        app.router.responses = _DOCUMENTED_RESPONSES

        @app.get("/api/v1/top", response_model=models.TopResponse)
        async def get_top(request: Request, query: InUrl[queries.TopQuery]) -> Response:
            """Return one page of the ranking."""
            return await self._query_board(request, query, bodies.build_top_body)

        @app.get("/api/v1/item", response_model=models.ItemResponse)
        async def get_item(request: Request, query: InUrl[queries.ItemQuery]) -> Response:
            """Return one item's row."""
            return await self._query_board(request, query, bodies.build_item_body)

        @app.get("/api/v1/history", response_model=models.HistoryResponse)
        async def get_history(request: Request, query: InUrl[queries.HistoryQuery]) -> Response:
            """Return the ranks, scores and `se` of items over time."""
            ranking = await self._get_ranking(query)
            history = self._service.view().histories.get(query.board, BoardHistory())
            body = bodies.build_history_body(ranking, query, history)
            return build_response(request, dump_json(body))

        @app.get("/api/v1/probabilities", response_model=models.ProbabilitiesResponse)
        async def get_probabilities(request: Request, query: InUrl[UrlChoiceQuery]) -> Response:
            """Return each item's probability of being chosen from `items`, in descending order."""
            return await self._query_board(request, query, bodies.build_probabilities_body)

        @app.post("/api/v1/probabilities", response_model=models.ProbabilitiesResponse)
        async def post_probabilities(request: Request, query: ChoiceQuery) -> Response:
            """Return the same as GET, also for teams and for `items` too long for a URL."""
            return await self._query_board(request, query, bodies.build_probabilities_body)

        @app.get("/api/v1/outcome_probabilities", response_model=models.OutcomeResponse)
        async def get_outcomes(request: Request, query: InUrl[UrlOutcomeQuery]) -> Response:
            """Return the probabilities that `first` wins, draws and loses against `second`."""
            return await self._query_board(request, query, bodies.build_outcome_body)

        @app.post("/api/v1/outcome_probabilities", response_model=models.OutcomeResponse)
        async def post_outcomes(request: Request, query: queries.OutcomeQuery) -> Response:
            """Return the same as GET, for a JSON object."""
            return await self._query_board(request, query, bodies.build_outcome_body)

        @app.get("/api/v1/compare", response_model=models.CompareResponse)
        async def get_comparison(request: Request, query: InUrl[queries.CompareQuery]) -> Response:
            """Return the gap between two scores, and the probability that `a` is stronger."""
            return await self._query_board(request, query, bodies.build_compare_body)

        @app.get("/api/v1/sample", response_model=models.SampleResponse)
        async def get_sample(request: Request, query: InUrl[SampleQuery]) -> Response:
            """Select up to `k` of `candidates` by Thompson sampling, skipping hidden items."""
            return await self._sample_candidates(query)

        @app.post("/api/v1/sample", response_model=models.SampleResponse)
        async def post_sample(request: Request, query: SampleQuery) -> Response:
            """Return the same as GET, for `candidates` that are too long for a URL."""
            return await self._sample_candidates(query)

        @app.get("/api/v1/search", response_model=models.SearchResponse)
        async def get_search(request: Request, query: InUrl[queries.SearchQuery]) -> Response:
            """Return the highest-ranked items whose id contains `q`."""
            return await self._query_board(request, query, bodies.build_search_body, is_scan=True)

        @app.get("/api/v1/suggestions", response_model=models.SuggestionsResponse)
        async def get_suggestions(request: Request, query: InUrl[SuggestionsQuery]) -> Response:
            """Return the most informative pairs to compare next."""
            return await self._query_board(request, query, bodies.build_pairs_body, is_scan=True)

        @app.get("/api/v1/boards", response_model=models.BoardsResponse)
        async def get_boards(request: Request, query: InUrl[queries.BoardsQuery]) -> Response:
            """Return the boards' summaries: `default` first, then by name."""
            job = partial(bodies.build_boards_body, self._get_snapshots(), query)
            return build_response(request, dump_json(await self._run_scan(request, job)))

        @app.get("/api/v1/status", response_model=models.StatusResponse)
        async def get_status(request: Request, query: InUrl[queries.StatusQuery]) -> Response:
            """Return this instance's state, and its readings of the last five minutes."""
            self.last_status_request_time = time.monotonic()
            body = dump_json(self._build_status_body(query.since))
            return Response(body, 200, responses.NO_STORE, responses.JSON_MEDIA_TYPE)

    async def _query_board(
        self,
        request: Request,
        query: QueryT,
        build_body: Callable[[SortedSnapshot, QueryT], JsonBody],
        is_scan: bool = False,
    ) -> Response:
        """Respond from the ranking of `query.board`. `is_scan`: `build_body` reads every item."""
        ranking = await self._get_ranking(query)
        # The time distinguishes versions if the service loses its state and restarts at version 1.
        etag = responses.compute_etag(dump_json([ranking.snapshot.version, ranking.snapshot.time]))
        if responses.is_cached_by_client(request, etag):
            return build_response(request, b"", etag)
        job = partial(build_body, ranking, query)
        body = await self._run_scan(request, job) if is_scan else job()
        return build_response(request, dump_json(body), etag)

    async def _sample_candidates(self, query: SampleQuery) -> Response:
        """Respond without an ETag, because a cached sample would stop the exploration."""
        body = dump_json(bodies.build_sample_body(await self._get_ranking(query), query))
        return Response(body, 200, responses.NO_STORE, responses.JSON_MEDIA_TYPE)

    async def _get_ranking(self, query: queries.SnapshotQuery) -> SortedSnapshot:
        if delay := self._cpu_budget.compute_delay(has_backlog=self.history.total_lag > 0):
            await asyncio.sleep(delay)
        if (latest := self._get_snapshots().get(query.board)) is None:
            message = f"board {query.board!r} has no snapshot; /api/v1/boards lists those that do"
            raise HttpError(404, "unknown_board", message)
        return await self._rankings.get_ranking(latest)

    def _build_status_body(self, since: float) -> JsonBody:
        view = self._service.view()
        board_count = view.sizes.boards if view.sizes else 0
        return {
            "state": get_instance_state(self._service),
            "stopping": self._service.stopping,
            "broker_reachable": self._service.broker_reachable,
            "memory_paused": self._service.memory_paused,
            "time": time.time(),
            "last_snapshot_time": view.publish_stats.last_time or None,
            "boards": len(view.snapshots),
            "unpublished_boards": max(board_count - len(view.snapshots), 0),
            "events": view.ingest_stats.events,
            "rejected": sum(view.ingest_stats.rejected.values()),
            "rejected_by_reason": dict(view.ingest_stats.rejected),
            "catching_up": self.history.is_catching_up(self._is_pipe),
            "lag": self.history.total_lag,
            "lag_unit": self._lag_unit,
            "readings": self.history.get_readings(since),
        }

    def _get_snapshots(self) -> Mapping[str, Snapshot]:
        """Return the published snapshots by board, or raise 503 unless this is the leader."""
        if (state := get_instance_state(self._service)) != "leader":
            raise HttpError(503, state, _UNAVAILABLE_MESSAGES[state], _RETRY_HEADERS)
        return self._service.view().snapshots

    async def _run_scan(self, request: Request, job: Callable[[], JsonBody]) -> JsonBody:
        """Queue `job`, which reads every item or board, so that it blocks no other query."""
        if self._scan_executor.pending_count >= _MAX_PENDING_SCANS:
            message = "too many searches, suggestions and board lists are waiting; try again"
            raise HttpError(429, "busy", message, _RETRY_HEADERS)

        async def check_connection() -> None:
            if await request.is_disconnected():
                raise HttpError(408, "timeout", "the client closed the connection")

        return await self._scan_executor.run_job(job, check_connection)
