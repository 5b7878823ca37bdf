"""The conversion to the pairwise likelihood in the service: replay and takeover."""

import orjson
import pytest

import streamrank
from tests.kafka import peer
from tests.pairwise_support import assert_same_fit, generate_events, solve_pairwise
from tests.service.instances import get_metric, read_snapshots, run_in_thread, run_to_end

OPTIONS = {"no_choice": True, "max_set_members": 3000}
pytestmark = pytest.mark.usefixtures("single_partition_topic")


def produce_events(broker, topic, events):
    peer.produce_values(broker, topic, map(orjson.dumps, events))


def read_latest_snapshot(broker, topic):
    with streamrank.SnapshotReader(broker, topic) as reader:
        return reader.latest(timeout=60)


def test_a_standby_and_a_replay_convert_like_the_leader(broker, topic, tmp_path):
    events = generate_events(0, no_choice=True)
    retractions = [event | {"retract": True} for event in events[:8]]
    produce_events(broker, topic, events[:16])
    run_to_end(broker, topic, tmp_path / "first", **OPTIONS)
    assert read_snapshots(broker, topic)[-1]["likelihood"] == "full"

    def run_instance(name):  # writes no checkpoint, so a successor must replay the conversion
        return run_in_thread(broker, topic, tmp_path / name, False, instance=name, **OPTIONS)

    def count_events(status):
        return get_metric(status, "board_events", board="default")

    with run_instance("leader") as (leader, wait_for_leader):
        wait_for_leader(lambda: leader.leader)
        with run_instance("standby") as (standby, wait_for_standby):
            wait_for_standby(lambda: standby.ready)
            produce_events(broker, topic, events[16:])
            for status in (leader, standby):
                wait_for_standby(lambda status=status: count_events(status) == len(events))
                assert get_metric(status, "pairwise_boards") == 1
    produce_events(broker, topic, retractions + events[-8:])
    run_to_end(broker, topic, tmp_path / "first", **OPTIONS)
    assert read_snapshots(broker, topic)[-1]["likelihood"] == "pairwise"
    expected = solve_pairwise(events[8:], no_choice=True)
    assert_same_fit(read_latest_snapshot(broker, topic), expected, 1e-4)


def test_the_service_converts_by_default(broker, topic, tmp_path, monkeypatch):
    monkeypatch.setattr("streamrank.config.service_defaults.SERVICE_MAX_SET_MEMBERS", 100)
    produce_events(broker, topic, generate_events(1))
    run_to_end(broker, topic, tmp_path)
    assert read_snapshots(broker, topic)[-1]["likelihood"] == "pairwise"
