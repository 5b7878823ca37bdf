import time

import pytest

from tests.support import make_wins
from tests.web.serving import ingest_events, serve_events


def publish_at(service, offset, events):
    assert not ingest_events(service.task, events)
    service.task.publish_final_snapshots(time.time() + offset)


def test_the_history_lists_what_the_item_route_returned_at_each_time():
    with serve_events(make_wins("a", "b", 3)) as service:
        rows = [service.get_json("item", item="a")]
        for offset, events in ((10, make_wins("b", "a", 9)), (20, make_wins("c", "b", 30))):
            publish_at(service, offset, events)
            rows.append(service.get_json("item", item="a"))
        body = service.get_json("history", item=["a", "c"])
        first, newcomer = body["items"]
        assert first["ranks"] == [1, 2, 3]
        assert first["scores"] == pytest.approx([row["score"] for row in rows], abs=1e-6)
        assert first["se"] == pytest.approx([row["se"] for row in rows], abs=1e-6)
        assert newcomer["ranks"] == [None, None, 1] and newcomer["scores"][:2] == [None, None]
        assert [row["item"] for row in service.get_json("history", limit=2)["items"]] == ["c", "b"]
        assert service.get_json("history", since=body["times"][0])["times"] == body["times"][1:]


def test_a_board_with_half_life_auto_has_a_history():
    games = [{"winner": "a", "loser": "b", "board": "ladder"}]
    with serve_events(games, boards={"ladder": {"half_life": "auto"}}) as service:
        first = service.get_json("item", item="a", board="ladder")
        publish_at(service, 10, games)
        (series,) = service.get_json("history", item="a", board="ladder")["items"]
        assert series["scores"][0] == pytest.approx(first["score"], abs=1e-6)
        assert series["scores"][1] > series["scores"][0]


def test_a_hidden_item_has_no_history_until_it_is_shown_again():
    with serve_events(make_wins("a", "b", 3)) as service:
        publish_at(service, 10, [{"item": "a", "hidden": True}])
        assert service.send_request("/api/v1/history?item=a").json["error"] == "unknown_item"
        assert [row["item"] for row in service.get_json("history")["items"]] == ["b"]
        publish_at(service, 20, [{"item": "a", "hidden": False}])
        assert service.get_json("history", item="a")["items"][0]["ranks"] == [1, None, 1]


@pytest.mark.parametrize(
    "query, status", [("limit=21", 400), ("item=a&" * 21, 400), ("board=x", 404), ("item=x", 404)]
)
def test_invalid_history_queries_are_rejected(query, status):
    with serve_events(make_wins("a", "b")) as service:
        assert service.send_request(f"/api/v1/history?{query}").status == status
