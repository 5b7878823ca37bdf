"""Runs the service with each mapping in configs/, on records in its source's shape."""

import random
import time
from datetime import UTC, datetime
from pathlib import Path

import orjson
import pytest

from streamrank.config.settings import Settings
from streamrank.kafka.client import Connection, send_values
from streamrank.monitoring.status import ServiceStatus
from streamrank.service.kafka_stream import create_kafka_stream
from streamrank.service.runner import run_service
from tests import oracle

CONFIGS = Path(__file__).parents[2] / "configs"
START = int(time.time()) - 3600


def run_config(name, records, broker, topic, tmp_path):
    """Return the final view of the service, with the config's topic replaced by `topic`."""
    lines = (CONFIGS / f"{name}.toml").read_text().splitlines()
    text = "\n".join(f'topic = "{topic}"' if line.startswith("topic") else line for line in lines)
    (config := tmp_path / "config.toml").write_text(text)
    send_values(Connection(broker), topic, [orjson.dumps(r) if r else b"" for r in records])
    flags = {"bootstrap_servers": broker, "state_dir": tmp_path, "http": "off", "exit_at_end": True}
    settings, status = Settings.from_sources(flags, {}, config), ServiceStatus()
    run_service(settings, create_kafka_stream(settings), status=status)
    return status.view()


def create_metarank_records(number, user, items, clicked):
    common = {"user": user, "session": "s", "timestamp": str((START + number) * 1000), "fields": []}
    yield {"event": "ranking", "id": f"r{number}", "items": [{"id": i} for i in items], **common}
    yield {"event": "item", "id": f"m{number}", "item": items[0], **common}
    click = {"event": "interaction", "id": f"i{number}", "ranking": f"r{number}", **common}
    yield click | {"type": "click" if clicked else "hover", "item": clicked or items[0]}


def create_segment_records(number, user, items, clicked):
    def create_track(event, offset, **properties):
        timestamp = datetime.fromtimestamp(START + number + offset, UTC).isoformat()
        ids = {"messageId": f"{event}-{number}", "anonymousId": user, "userId": None}
        return {
            "type": "track",
            "event": event,
            "timestamp": timestamp,
            "properties": properties,
            **ids,
        }

    products = [{"product_id": i, "position": n, "price": 9.5} for n, i in enumerate(items, 1)]
    yield create_track("Product List Viewed", 0, list_id="deals", products=products)
    yield {"type": "identify", "anonymousId": user, "traits": {}}
    if clicked:
        yield create_track("Product Clicked", 0.5, product_id=clicked)


def create_ga4_records(number, user, items, clicked):
    def create_row(name, offset, ids):
        rows = [{"item_id": item, "item_list_index": "(not set)"} for item in ids]
        timestamp = (START + number) * 10**6 + offset
        times = {
            "event_date": "20240101",
            "event_timestamp": str(timestamp) if offset else timestamp,
        }
        return {
            "event_name": name,
            "user_pseudo_id": user,
            "items": rows,
            "event_params": [],
            **times,
        }

    yield create_row("view_item_list", 0, items)
    yield create_row("page_view", 1, [])
    if clicked:
        yield create_row("select_item", 500_000, [clicked])


@pytest.mark.parametrize(
    ("name", "create_records"),
    [
        ("metarank", create_metarank_records),
        ("segment", create_segment_records),
        ("ga4", create_ga4_records),
    ],
)
def test_a_recommender_config_gives_the_scores_of_the_joined_log(
    name, create_records, broker, topic, tmp_path
):
    rng, records, events = random.Random(1), [], []
    for number in range(120):
        items = rng.sample("abcdef", 3)
        clicked = rng.choice([None, min(items), *items])
        records += create_records(number, f"user{number % 7}", items, clicked)
        events.append({"items": items, "winner": clicked})
    view = run_config(name, records, broker, topic, tmp_path)
    expected, _ = oracle.fit_no_choice_model(events)
    (snapshot,) = view.snapshots.values()
    actual = oracle.get_scores_by_item(snapshot)
    assert not view.ingest_stats.rejected
    assert actual == pytest.approx({item: expected[item] for item in "abcdef"}, abs=1e-5)


def test_the_debezium_config_gives_the_scores_of_the_final_table(broker, topic, tmp_path):
    rng, table, records = random.Random(2), {}, []
    for number in range(150):
        key = rng.choice([*table]) if table and rng.random() < 0.6 else number
        winner, loser = rng.sample(range(1, 4), 2)  # so some updates change nothing
        winner = None if key not in table and rng.random() < 0.1 else winner  # not yet decided
        before = table.pop(key, None)
        after = {"id": key, "winner_id": winner, "loser_id": loser, "played_at": START * 10**6}
        if before and before["winner_id"] and rng.random() < 0.3:
            records += [{"op": "d", "before": before, "after": None}, None]  # and a tombstone
        else:
            table[key] = after
            change = {"op": "u" if before else "c", "before": before, "after": after, "ts_ms": 1}
            delivery_count = 1 if before else rng.choice([1, 2])
            records += [{"schema": {"type": "struct"}, "payload": change}] * delivery_count
    view = run_config("debezium", records, broker, topic, tmp_path)
    rows = [row for row in table.values() if row["winner_id"]]
    events = [{"winner": str(row["winner_id"]), "loser": str(row["loser_id"])} for row in rows]
    (snapshot,) = view.snapshots.values()
    assert oracle.compute_max_error(snapshot, oracle.fit_scores(events)) < 1e-5
    changes = [record["payload"] for record in records if record and "payload" in record]
    undecided_count = sum(change["after"]["winner_id"] is None for change in changes)
    assert view.ingest_stats.rejected == {"shape": undecided_count}
