import asyncio
import json
import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from streamrank.monitoring.status import ServiceStatus
from streamrank.pipeline.roles import Role
from streamrank.pipeline.view import TaskView
from streamrank.snapshot import Snapshot
from streamrank.web import ranking_cache
from streamrank.web.request_validation import MAX_BODY_BYTES
from streamrank.web.sorted_snapshot import SortedSnapshot
from streamrank.web.status_history import StatusHistory
from streamrank.web.time_budget import CpuBudget
from tests.published import make_snapshot
from tests.service.instances import wait_until
from tests.support import make_wins
from tests.web.event_builders import make_head_to_head
from tests.web.serving import BlockingCall, ingest_events, serve_events

SPECIAL_IDS = ["<script>alert(1)</script>", "=1+1", "a/b", "..", "a&b=c#d?%2F", "ü 日本\n\0", "007"]
# At these event weights the prior is negligible, so the item weights are in the ratio 6 : 3 : 1.
GAMES = make_head_to_head("a", "b", 2e7, 1e7) + make_head_to_head("b", "c", 3e7, 1e7)


def make_slates(items, weights):
    slate = {"board": "shop", "items": list(items)}
    return [slate | {"winner": winner, "weight": weight} for winner, weight in weights.items()]


@pytest.fixture(scope="module")
def service():
    # The weights are a: 2, b: 1 and no choice: 1. The second position's multiplier is 0.5.
    events = GAMES + make_slates("ab", {"a": 2e7, "b": 5e6, None: 1e7})
    events += make_slates("ba", {"a": 1e7, "b": 1e7, None: 1e7})
    events += [{"board": name, "ranking": SPECIAL_IDS} for name in SPECIAL_IDS]
    events += make_wins("a", "b", board="disjoint") + make_wins("c", "d", board="disjoint")
    options = {"shop": {"no_choice": True, "position_bias": True}}
    with serve_events(events, boards=options) as service:
        yield service


def get_ids(body):
    return [row["item"] for row in body["items"]]


def get_probabilities(body):
    return {row["item"]: row["probability"] for row in body["items"]}


def test_top_is_paged_and_an_item_has_the_same_row(service):
    rows = service.get_json("top")["items"]
    assert [row["weight"] for row in rows] == pytest.approx([0.6, 0.3, 0.1], abs=1e-4)
    assert service.get_json("top", offset=1, limit=1)["items"] == [rows[1]]
    assert service.get_json("top", offset=3)["items"] == []
    assert rows[2].items() <= service.get_json("item", item="c").items()
    assert [rows[2][field] for field in ("rank", "best_rank", "worst_rank")] == [3, 3, 3]


@pytest.mark.parametrize("order, first", [("score", "few wins"), ("lower", "many wins")])
def test_top_equals_the_published_snapshot_message(order, first):
    events = make_wins("few wins", "x", 2) + make_head_to_head("many wins", "x", 300, 200)
    events += [{"items": ["x", f"tied {n}"], "tie": True} for n in range(4)]
    with serve_events(order=order) as service:
        message = json.loads(service.publish_events(events)[-1].value)
        assert service.get_json("top") == message | {"order": order}
        assert service.get_json("item", item=first)["rank"] == 1


def test_probabilities_rerank_a_set(service):
    body = service.get_json("probabilities", items=["c", "a"])
    assert get_ids(body) == ["a", "c"] and body["comparable"] and "no_choice" not in body
    assert get_probabilities(body) == pytest.approx({"a": 6 / 7, "c": 1 / 7}, abs=1e-4)
    assert not service.get_json("probabilities", board="disjoint", items=["a", "c"])["comparable"]

    response = service.send_request("/api/v1/probabilities", "POST", '{"items": [7, "b"]}')
    rows = {row["item"]: row for row in response.json["items"]}
    assert (rows["7"]["known"], rows["7"]["score"], rows["b"]["known"]) == (False, 0, True)
    assert rows["7"]["probability"] == pytest.approx(1 / (1 + math.exp(rows["b"]["score"])))


@pytest.mark.parametrize("displayed, expected", [(False, [2 / 3, 1 / 4]), (True, [1 / 2, 1 / 3])])
def test_probabilities_include_position_bias_and_no_choice(service, displayed, expected):
    body = service.get_json("probabilities", board="shop", items=["b", "a"], displayed=displayed)
    assert [get_probabilities(body)["a"], body["no_choice"]] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", SPECIAL_IDS)
def test_ids_and_board_names_may_contain_any_character(service, name):
    row = service.get_json("item", board=name, item=name)
    assert (row["board"], row["item"], row["rank"]) == (name, name, SPECIAL_IDS.index(name) + 1)
    assert get_ids(service.get_json("search", board=name, q=name.upper())) == [name]


def test_search_returns_the_exact_match_first_and_omits_hidden_items():
    events = [{"ranking": ["x", "Strasse 1", "STRASSE 2", "gone straße", "straße"]}]
    with serve_events([*events, {"item": "gone straße", "hidden": True}]) as service:
        body = service.get_json("search", q="straße", limit=2)
        assert (body["total"], get_ids(body)) == (3, ["straße", "Strasse 1"])
        assert [row["rank"] for row in body["items"]] == [4, 2]
        assert service.get_json("search", q="1ST")["total"] == 0  # spans two adjacent ids
        assert service.send_request("/api/v1/item?item=gone+stra%C3%9Fe").status == 404


def test_search_is_paged_and_lists_ids_that_equal_the_text_first():
    ranking = ["Perugia", "Peru B", "PERU", "x", "Perú", "peru", "perU"]
    with serve_events([{"ranking": ranking}, {"item": "perU", "hidden": True}]) as service:
        pages = [service.get_json("search", q="peru", limit=2, offset=n) for n in (0, 2, 4, 6)]
        assert list(map(get_ids, pages)) == [["peru", "PERU"], ["Perú", "Perugia"], ["Peru B"], []]
        assert {(page["total"], page["equal_count"]) for page in pages} == {(5, 3)}
        assert service.get_json("search", q="PERUGIA")["equal_count"] == 1
        assert service.get_json("search", q="eru")["equal_count"] == 0


def test_boards_are_listed_filtered_and_paged(service):
    def list_boards(**parameters):
        return [summary["board"] for summary in service.get_json("boards", **parameters)["boards"]]

    assert list_boards() == ["default", *sorted([*SPECIAL_IDS, "disjoint", "shop"])]
    assert list_boards(offset=1, limit=2) == ["..", "007"]
    assert list_boards(q="SHO") == ["shop"]


def test_suggestions_connect_components_first(service):
    (pair,) = service.get_json("suggestions", board="disjoint", limit=1)["pairs"]
    assert len(set(pair) & {"a", "b"}) == 1


def test_an_etag_is_valid_until_its_board_changes():
    with serve_events(GAMES) as service:
        etag = service.send_request("/api/v1/top").headers["etag"]
        service.publish_events(make_wins("a", "b", board="other"))
        cached = service.send_request("/api/v1/top", if_none_match=f'"older", W/{etag}')
        assert (cached.status, cached.text, cached.headers["etag"]) == (304, "", etag)
        service.publish_events(make_wins("c", "a"))
        assert service.send_request("/api/v1/top", if_none_match=etag).json["events"] == 5
    with serve_events(GAMES) as restarted:  # the same version number, after a loss of state
        assert restarted.send_request("/api/v1/top", if_none_match=etag).status == 200


@pytest.mark.parametrize(
    "path, body, status, expected_text",
    [
        ("top?limit=1001", None, 400, "limit: Input should be less than or equal to 1000"),
        ("top?offset=-1", None, 400, "offset"),
        ("top?limt=5", None, 400, "did you mean 'limit'?"),
        ("top?limit=1&limit=2", None, 400, "given twice"),
        ("top?board=none", None, 404, "board 'none' has no snapshot"),
        ("item", None, 400, "item: Field required"),
        ("item?item=%FF", None, 400, "UTF-8"),
        ("item?item=z", None, 404, "no item 'z'"),
        ("probabilities?items=a&displayed=true", None, 400, "position_bias"),
        pytest.param("probabilities?" + "items=a&" * 3000, None, 414, "POST", id="long URL"),
        ("probabilities", '{"items": [7, "7"]}', 400, "'7' appears twice"),
        ("probabilities", '{"items": [1.5, true]}', 400, "items.1"),
        ("probabilities", '{"items": "ab"}', 400, "list"),
        ("probabilities", '{"items": ["a"], "": 1}', 400, "unknown parameter ''"),
        ("probabilities", '["a"]', 400, "object"),
        ("probabilities?items=a", '{"items": ["b"]}', 400, "both in the URL and in the body"),
        ("probabilities?board=none", '{"items": ["a"]}', 404, "board 'none'"),
        ("probabilities", "{", 400, "not JSON"),
        pytest.param("probabilities", json.dumps({"items": [*range(1001)]}), 400, "1000", id="set"),
        ("top", "{}", 405, "POST"),
        ("nothing", None, 404, "openapi.json"),
    ],
)
def test_an_error_response_names_the_cause(service, path, body, status, expected_text):
    response = service.send_request(f"/api/v1/{path}", "POST" if body else "GET", body)
    assert response.status == status and expected_text in response.json["message"]


def test_head_and_allow_are_supported_and_the_cdn_backed_pages_are_disabled(service):
    paths = ("/api/v1/top", "/docs", "/redoc")
    assert [service.send_request(path, "HEAD").status for path in paths] == [200, 404, 404]
    assert "POST" in service.send_request("/api/v1/probabilities", "PUT").headers["allow"]


def test_an_oversized_body_is_rejected_with_or_without_content_length(service):
    path = "/api/v1/probabilities"
    assert service.send_request(path, "POST", content_length=MAX_BODY_BYTES + 1).status == 413
    assert service.send_request(path, "POST", iter([b" " * MAX_BODY_BYTES, b"{}"])).status == 413


@pytest.mark.parametrize("role, state", [(Role.STANDBY, "standby"), (Role.RESTORING, "starting")])
def test_a_non_leader_returns_503_with_its_state(role, state):
    with serve_events(GAMES) as service:
        service.status.role = role
        for route in ("top", "boards"):
            response = service.send_request(f"/api/v1/{route}")
            assert (response.status, response.json["error"]) == (503, state)
        assert service.get_json("status")["state"] == state
        assert service.send_request("/leaderz").status == 503


def test_an_unpublished_board_with_counts_is_reported_as_starting():
    with serve_events() as service:
        assert service.send_request("/api/v1/top").status == 404
        ingest_events(service.task, GAMES)
        assert service.send_request("/api/v1/top").json["error"] == "starting"


@pytest.mark.parametrize("has_backlog, expected_seconds", [(True, 10 / 0.2), (False, 10)])
def test_the_cpu_budget_applies_only_during_a_backlog(has_backlog, expected_seconds):
    now = cpu_time = 0.0
    budget = CpuBudget(0.2, lambda: now, lambda: cpu_time)
    for _ in range(1000):
        now += budget.compute_delay(has_backlog) + 0.01
        cpu_time += 0.01
    assert now == pytest.approx(expected_seconds, rel=0.02)


def test_readings_record_throughput_lag_and_log_loss():
    with serve_events() as service:
        earlier = wait_until(lambda: service.get_json("status")["readings"])
        service.status.lag = {"T": {0: 3, 1: 4}}
        service.publish_events(make_wins("a", "b", 50))
        readings = []
        while not any(reading["throughput"] for reading in readings):
            time.sleep(0.1)
            readings = service.get_json("status", since=earlier[-1]["time"])["readings"]
    times = [reading["time"] for reading in [earlier[-1], *readings]]
    counts = np.diff(times) * [reading["throughput"] for reading in readings]
    assert counts.sum() == pytest.approx(50, rel=0.2)
    peak = readings[counts.argmax()]
    assert (peak["lag"], peak["log_loss"]) == (7, pytest.approx(math.log(2)))  # both items were new


@pytest.mark.parametrize(
    "lag, is_pipe, expected",
    [(0, True, False), (50, False, False), (5000, False, True), (50, True, True)],
)
def test_catching_up_compares_lag_with_the_offsets_read(lag, is_pipe, expected):
    status = ServiceStatus(lag={"T": {0: lag}}, offset_total=10**9)
    history = StatusHistory(status)
    history.sample_lag()
    status.offset_total += 1000
    assert history.is_catching_up(is_pipe) == expected


def test_every_response_conforms_to_the_openapi_document(service):
    document = service.send_request("/openapi.json").json
    examples = {"board": "shop", "item": "a", "items": ["a", "b"], "q": "a", "candidates": ["a"]}
    examples |= {"a": "a", "b": "b", "first": ["a"], "second": ["b"], "anchor": "a=1"}
    assert len(document["paths"]) == 11
    for path, operations in document["paths"].items():
        operation = operations["get"]
        names = {parameter["name"] for parameter in operation["parameters"]}
        parameters = {name: examples[name] for name in names & examples.keys()}
        bodies = {"200": service.get_json(path.removeprefix("/api/v1/"), **parameters)}
        bodies["4XX"] = service.send_request(f"{path}?wrong=1").json
        for status, body in bodies.items():
            schema = operation["responses"][status]["content"]["application/json"]["schema"]
            validator = Draft202012Validator(schema | {"components": document["components"]})
            validator.validate(body)
            assert not validator.is_valid({})


def make_large_snapshot(version):
    size = 2 * ranking_cache.MAX_SMALL_BOARD_ITEMS
    scores = {str(n): (-1) ** version * n / 100 for n in range(size)}
    return make_snapshot(scores, version=version, se=np.full(size, 0.1))


def test_a_large_board_is_served_from_the_cache_during_the_next_sort(monkeypatch):
    started, released = threading.Event(), threading.Event()
    original = Snapshot.precompute_lookups

    def precompute_when_released(snapshot):
        if snapshot.version == 2:
            started.set()
            released.wait(60)
        original(snapshot)

    monkeypatch.setattr(Snapshot, original.__name__, precompute_when_released)
    first, second = (TaskView({"default": make_large_snapshot(version)}) for version in (1, 2))
    with serve_events() as service, ThreadPoolExecutor(3) as pool:
        service.status.view = lambda: first
        rows = list(pool.map(lambda _: service.get_json("item", item="500"), range(3)))
        # Intervals of ±0.196 overlap for 39 steps of 0.01 in each direction.
        assert {(r["best_rank"], r["rank"], r["worst_rank"]) for r in rows} == {(462, 501, 540)}
        service.status.view = lambda: second
        assert started.wait(60) and get_ids(service.get_json("top", limit=1)) == ["0"]
        released.set()
        wait_until(lambda: service.get_json("top")["version"] == 2)
        assert get_ids(service.get_json("top", limit=1)) == ["9999"]
        assert service.get_json("search", q="999")["total"] == 19


def test_a_large_board_is_evicted_after_the_idle_timeout(monkeypatch):
    monkeypatch.setattr(ranking_cache, "_IDLE_TIMEOUT_SECONDS", 0.01)

    async def query_twice():
        snapshots = {"default": make_large_snapshot(1)}
        cache = ranking_cache.RankingCache(lambda: snapshots, "score")
        await cache.get_ranking(snapshots["default"])
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        snapshots["default"] = make_large_snapshot(2)
        return await cache.get_ranking(snapshots["default"])

    assert asyncio.run(query_twice()).snapshot.version == 2


def test_a_full_search_queue_rejects_searches_and_blocks_no_other_query(monkeypatch):
    monkeypatch.setattr(SortedSnapshot, "search_items", search := BlockingCall((0, 0, [])))
    with serve_events(GAMES) as service, ThreadPoolExecutor(17) as pool:
        futures = [pool.submit(service.send_request, "/api/v1/search?q=a") for _ in range(17)]
        wait_until(lambda: any(future.done() for future in futures))
        assert get_ids(service.get_json("top")) == ["a", "b", "c"]
        search.released.set()
        assert sorted(future.result().status for future in futures) == [200] * 16 + [429]


def test_a_queued_search_is_skipped_if_its_client_disconnects(monkeypatch):
    monkeypatch.setattr(SortedSnapshot, "search_items", search := BlockingCall((0, 0, [])))
    with serve_events(GAMES) as service, ThreadPoolExecutor(1) as pool:
        pool.submit(service.get_json, "search", q="first")
        assert search.started.wait(60)
        with socket.create_connection(("127.0.0.1", service.server.port)) as client:
            client.sendall(b"GET /api/v1/search?q=dropped HTTP/1.1\r\nHost: localhost\r\n\r\n")
        service.get_json("top")
        search.released.set()
        service.get_json("search", q="last")
    assert [text for text, *_ in search.calls] == ["first", "last"]
