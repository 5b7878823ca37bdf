"""Replay and a new generation with the input distributed across Ray workers."""

import subprocess

import pytest

from streamrank.kafka.client import Connection, list_topics
from tests.cluster.test_on_ray import build_run_command, run_successfully
from tests.kafka import peer
from tests.service.instances import encode_pair, read_dead_letters, read_snapshots, wait_until
from tests.service.test_generation import encode_mark, expire_input, get_items_by_board
from tests.service.test_recovery import get_comparisons, read_latest_snapshot
from tests.service.test_replay import produce_future_records


def test_workers_replay_with_the_recorded_read_time_and_inherit_marks(
    broker, topic, tmp_path, ray_address
):
    produce_future_records(broker, topic)
    peer.produce_values(broker, topic, [encode_mark("b", "default"), encode_mark("b", "dormant")])
    command = build_run_command(
        broker, topic, topic, tmp_path, ray_address, 2, "--half-life", "10m"
    )
    with subprocess.Popen([*command, "--checkpoint-interval", "1h"]) as process:
        try:
            wait_until(lambda: process.poll() is not None or has_published(broker, topic))
        finally:
            process.kill()
    expected = read_latest_snapshot(broker, topic)

    run_successfully([*command, "--exit-at-end"])

    replayed = read_latest_snapshot(broker, topic)
    assert replayed.version > expected.version
    assert get_comparisons(replayed) == pytest.approx(get_comparisons(expected), rel=1e-12)
    assert get_comparisons(replayed)["a"] > 15  # 50 minutes of decay would leave 30/32
    assert read_dead_letters(broker, topic) == [(0, 31)]

    expire_input(broker, topic)
    peer.produce_values(broker, topic, [encode_pair("a", "b")])
    run_successfully([*command, "--exit-at-end", "--generation", "2"])

    assert get_items_by_board(broker, topic) == {"default": {"a"}}


def has_published(broker, topic):
    if f"{topic}.snapshots" not in list_topics(Connection(broker)):
        return False
    boards = {snapshot["board"] for snapshot in read_snapshots(broker, topic)}
    return boards == {"default", "dormant"}
