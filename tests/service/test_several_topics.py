"""Several input topics on a real broker: exact counts, added and dropped topics, and markers."""

import time
from collections import deque
from contextlib import closing

import orjson
import pytest
from kafka import TopicPartition

from streamrank.common.errors import RegistryUnavailableError, StreamrankError
from streamrank.formats.json_events import JsonDeserializer
from streamrank.formats.progress import create_run
from streamrank.kafka.client import Connection, create_topics
from streamrank.kafka.fetch import activity
from streamrank.kafka.fetch.source import KafkaSource, PositionLostError
from streamrank.pipeline.roles import Role
from tests.kafka import peer
from tests.service import instances
from tests.service.instances import encode_pair, get_metric, read_snapshots, wait_until


@pytest.fixture
def topics(broker, topic):
    names = [topic, f"{topic}-second"]
    create_topics(Connection(broker), {name: {} for name in names}, partitions=1)
    return names


def run_to_end(broker, topics, state_dir, **flags):
    inputs = [{"topic": name} for name in topics]
    return instances.run_to_end(broker, None, state_dir, inputs=inputs, **flags)


def run_in_thread(broker, topics, state_dir, durable=True, **flags):
    inputs = [{"topic": name} for name in topics]
    return instances.run_in_thread(broker, None, state_dir, durable, inputs=inputs, **flags)


def read_comparisons(broker, topic):
    snapshots = read_snapshots(broker, topic)
    return {row["item"]: row["comparisons"] for row in snapshots[-1]["items"]} if snapshots else {}


def test_a_replay_keeps_the_order_of_records_across_topics(broker, topics, tmp_path):
    first, second = topics
    with run_in_thread(broker, topics, tmp_path, durable=False) as (status, wait):
        peer.produce_values(broker, second, [encode_pair("a", "b", id="shared"), b"invalid"])
        wait(lambda: get_metric(status, "events_total") == 1)
        peer.produce_values(
            broker, first, [encode_pair("x", "y", id="shared"), encode_pair("a", "c")]
        )
        wait(lambda: get_metric(status, "events_total") == 2)
    peer.produce_values(broker, second, [encode_pair("a", "d")])

    status = run_to_end(broker, topics, tmp_path)

    assert status.view().ingest_stats.records == 5  # four of them in the replay
    assert read_comparisons(broker, first) == {"a": 3, "b": 1, "c": 1, "d": 1}
    assert read_snapshots(broker, first)[-1]["offsets"] == {first: {"0": 2}, second: {"0": 3}}
    letters = [dict(record.headers()) for record in peer.consume_messages(broker, f"{first}.dead")]
    assert [headers["__connect.errors.topic"].decode() for headers in letters] == [second, first]


def test_a_rolling_restart_adds_a_topic_and_dropping_it_is_an_error(
    broker, topics, tmp_path, leader_stack
):
    first, second = topics
    peer.produce_values(broker, first, [encode_pair("a", "b")])
    peer.produce_values(broker, second, [encode_pair("expired", "b"), encode_pair("a", "c")])
    old_leader = run_in_thread(broker, [first], tmp_path / "old", takeover_after=6)
    _, wait = leader_stack.enter_context(old_leader)
    wait(lambda: read_comparisons(broker, first))
    with run_in_thread(broker, topics, tmp_path / "new", takeover_after=6) as (status, wait):
        wait(lambda: status.role is Role.STANDBY)
        with closing(Connection(broker).create_admin()) as admin:
            admin.delete_records({TopicPartition(second, 0): 1})
        leader_stack.close()
        wait(lambda: read_comparisons(broker, first) == {"a": 2, "b": 1, "c": 1})

    with pytest.raises(StreamrankError, match=f"include topic '{second}', which is not an input"):
        run_to_end(broker, [first], tmp_path / "old")
    peer.produce_values(broker, second, [encode_pair("a", "d")])
    run_to_end(broker, topics, tmp_path / "old")
    assert read_comparisons(broker, first) == {"a": 3, "b": 1, "c": 1, "d": 1}
    run_to_end(broker, [first], tmp_path / "old", generation=2)
    assert read_comparisons(broker, first) == {"a": 1, "b": 1}


def test_each_topic_is_checked_for_compaction_and_its_id(broker, topics, tmp_path):
    connection, second = Connection(broker), topics[1]
    peer.produce_values(broker, second, [encode_pair("a", "b")])
    run_to_end(broker, topics, tmp_path)
    with closing(connection.create_admin()) as admin:
        admin.delete_topics([second])
        wait_until(lambda: second not in admin.list_topics())
    create_topics(connection, {second: {"cleanup.policy": "compact"}}, partitions=1)

    with pytest.raises(StreamrankError, match=f"topic {second} is compacted"):
        run_to_end(broker, topics, tmp_path)
    with pytest.raises(PositionLostError, match=f"different topic id than {second}"):
        run_to_end(broker, topics, tmp_path, allow_compacted=True)


def test_a_registry_outage_pauses_a_replay_and_a_leader(broker, topics, tmp_path, monkeypatch):
    first = topics[0]
    peer.produce_values(broker, first, [encode_pair("a", "b")])
    with run_in_thread(broker, topics, tmp_path, durable=False) as (_, wait):
        wait(lambda: read_comparisons(broker, first))
    peer.produce_values(broker, first, [encode_pair("a", "c")])
    decode_values, calls = JsonDeserializer.decode_values, []

    def decode_every_third_call(deserializer, values, *arguments):
        calls.append(orjson.loads(values[0])["loser"])
        if len(calls) % 3:
            raise RegistryUnavailableError("the registry is unreachable")
        return decode_values(deserializer, values, *arguments)

    monkeypatch.setattr(JsonDeserializer, "decode_values", decode_every_third_call)
    status = run_to_end(broker, topics, tmp_path)

    assert calls == list("bbbccc")
    assert read_comparisons(broker, first) == {"a": 2, "b": 1, "c": 1}
    assert status.counters.interruptions == 0
    assert peer.consume_messages(broker, f"{first}.dead") == []


def describe_parts(parts):
    """Return the markers and the values in order, however the records were split."""
    return [
        (part.topic, entry)
        for part in parts
        for entry in (part.values if part.is_active is None else [part.is_active])
    ]


def test_markers_and_pauses_are_reproduced_by_a_replay(broker, topics, monkeypatch):
    monkeypatch.setattr(activity, "IDLE_SECONDS", 0.1)
    first, second = topics
    for name in topics:
        peer.produce_values(broker, name, [b"1", b"2"])
    parts = []

    def read_until(entry):
        deadline = time.monotonic() + 60
        while entry not in describe_parts(parts):
            assert time.monotonic() < deadline
            parts.extend(source.read(0.05))

    with closing(KafkaSource(Connection(broker), topics, 1, 0, tracks_activity=True)) as source:
        source.seek({})
        source.pause_partitions({(first, 0)})
        read_until((second, False))
        assert [entry for name, entry in describe_parts(parts) if name == first] == [True]
        assert source.get_lag() == {first: {0: 2}, second: {0: 0}}
        source.pause_partitions(())
        read_until((first, False))
        peer.produce_values(broker, second, [b"3"])
        read_until((second, b"3"))
    entries = [entry for name, entry in describe_parts(parts) if name == second]
    assert entries[:4] + entries[-2:] == [True, b"1", b"2", False, True, b"3"]

    with closing(KafkaSource(Connection(broker), topics, 100, 0)) as source:
        source.seek({})
        runs, replayed = deque(map(create_run, parts)), []
        while runs:
            replayed += source.replay_runs(runs, 30)
    assert describe_parts(replayed) == describe_parts(parts)
