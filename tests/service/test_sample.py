"""Tests `streamrank check --sample` against a real broker."""

from contextlib import closing

import orjson
import pytest

from streamrank.kafka.client import Connection, create_topics, list_topics, send_values
from tests.service.test_check import run_check

GAMES = [
    {"type": "finished", "result": {"won": "old", "lost": "older"}},
    {"type": "finished", "result": {"won": "ana", "lost": "bo"}, "at": "1700000000000"},
    {"type": "started", "players": [{"id": 7}]},
    {"type": "finished", "result": {"won": "bo"}},
]
MAPPING = (
    "--where",
    "type=finished",
    "-c",
    "winner=result.won",
    "-c",
    "loser=result.lost",
    "-c",
    "ts=at",
)


@pytest.fixture
def flags(broker, topic, tmp_path):
    return "-b", broker, "-t", topic, "--state-dir", tmp_path / "state"


def test_a_sample_shows_the_paths_and_then_how_a_mapping_reads_each_record(broker, topic, flags):
    send_values(Connection(broker), topic, map(orjson.dumps, GAMES))
    status, text = run_check(*flags, "--sample", 3)
    assert status == 1 and "old" not in text
    assert "ok path result.won = 'ana', 'bo'" in text and "ok path players[].id = 7" in text

    status, text = run_check(*flags, "--sample", 3, *MAPPING)
    assert status == 0 and "ok path" not in text
    assert f"ok record {topic}/0@1: 'ana' > 'bo' ts=2023-11-14T22:13:20+00:00" in text
    assert f"ok record {topic}/0@2: excluded" in text
    assert f'{topic}/0@3: invalid (shape): the record has no value at "result.lost"' in text
    assert f"3 records of {topic}; comparison: 1; excluded: 1; invalid: 1" in text
    assert [name for name in list_topics(Connection(broker)) if name.startswith(topic)] == [topic]


def test_a_sample_is_the_newest_committed_records_of_all_partitions(broker, topic, flags):
    connection = Connection(broker)
    create_topics(connection, {topic: {}}, partitions=2)
    with closing(connection.create_producer(transactional_id=topic)) as producer:
        producer.init_transactions()
        for number, partition in enumerate([0, 1, 0, 1, 1]):
            producer.begin_transaction()
            value = orjson.dumps({"winner": f"item{number}", "loser": "z"})
            producer.send(topic, value, partition=partition).get(30)
            (producer.abort_transaction if number == 3 else producer.commit_transaction)()
        producer.begin_transaction()  # waits for the previous transaction's markers
        producer.send(topic, b"{}", partition=0).get(30)
        _, text = run_check(*flags, "--sample", 3)
        producer.abort_transaction()
    rows = [row for row in text.splitlines() if row.startswith("ok record")]
    assert [row.split("'")[1] for row in rows] == ["item1", "item2", "item4"]


def test_a_sample_covers_each_input_and_the_boards_rules(broker, topic, tmp_path):
    (config := tmp_path / "config.toml").write_text(
        f'[[inputs]]\ntopic = "{topic}"\nkind = "impression"\ncolumns.items = "shown[].sku"\n'
        f'[[inputs]]\ntopic = "{topic}-taps"\nkind = "click"\nwhere.type = "tap"\n'
    )
    send_values(Connection(broker), topic, [b'{"id": 1, "shown": [{"sku": "a"}]}'])
    send_values(Connection(broker), f"{topic}-taps", [b'{"type": "click"}'])
    _, text = run_check("-b", broker, "--config", config, "--state-dir", tmp_path, "--sample", 5)
    assert f"ok input topic {topic}-taps has" in text and "impression id='1' items=['a']" in text
    assert "no click was read" in text and "ok path type = 'click'" in text

    (path := tmp_path / "events.jsonl").write_text('{"items": ["a", "b"], "winner": null}\n')
    status, text = run_check("--input", path, "--state-dir", tmp_path, "--sample", 5)
    assert status == 1 and "line 1: invalid (no_choice)" in text
