import shutil
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from tests.kafka import peer
from tests.service.instances import (
    encode_pair,
    get_metric,
    read_snapshots,
    run_in_thread,
    run_to_end,
)

pytestmark = pytest.mark.usefixtures("single_partition_topic")


def test_the_history_survives_a_restart_and_a_lost_disk(broker, topic, tmp_path):
    expected = []
    for run in range(3):
        peer.produce_values(broker, topic, [encode_pair("a", "b")])
        if run == 2:
            shutil.rmtree(tmp_path / "state")
        status = run_to_end(broker, topic, tmp_path / "state", copy_interval="1ms")
        expected.append(read_snapshots(broker, topic)[-1]["items"][0]["score"])
    assert status.counters.restores["copy"] == 1
    scores = status.view().histories["default"].find_series(["a"])[2][0]
    assert list(dict.fromkeys(scores.round(4))) == pytest.approx(expected, abs=1e-4)


def test_a_standby_takes_over_with_the_history_of_its_time_as_standby(broker, topic, tmp_path):
    def run_instance(name):  # writes no checkpoint, so the history cannot come from one
        return run_in_thread(broker, topic, tmp_path / name, False, instance=name)

    with ExitStack() as leader_stack:
        leader, wait_for_leader = leader_stack.enter_context(run_instance("leader"))
        wait_for_leader(lambda: leader.leader)
        with run_instance("standby") as (standby, wait_for_standby):
            wait_for_standby(lambda: standby.ready)
            peer.produce_values(broker, topic, [encode_pair("a", "b")])
            wait_for_standby(lambda: get_metric(standby, "board_events", board="default") == 1)
            time = standby.view().snapshots["default"].time
            wait_for_standby(lambda: (datetime.now(UTC) - time).total_seconds() > 2)
            leader_stack.close()
            wait_for_standby(lambda: standby.leader and "default" in standby.view().histories)
            times, ranks, *_ = standby.view().histories["default"].find_series(["a"])
    assert times[0] < time.timestamp() + 2 and ranks[0, 0] == 1
