"""Short chaos runs, and outages, on brokers that these tests may stop."""

import time

import psutil
import pytest

from streamrank.kafka import sink
from streamrank.kafka.client import BrokerError, Connection, create_topics
from streamrank.kafka.fetch.source import PositionLostError
from tests.broker import Broker, BrokerCluster, KafkaUnavailableError
from tests.kafka import peer
from tests.service.chaos import ChaosRun
from tests.service.fault_injection import FaultInjectedInstance
from tests.service.instances import encode_pair, read_dead_letters, run_to_end, wait_until


@pytest.fixture(scope="module")
def private_broker():
    try:
        with Broker() as broker:
            yield broker
    except KafkaUnavailableError as reason:
        pytest.skip(str(reason))


def test_every_guarantee_holds_through_a_series_of_faults(private_broker, topic, tmp_path):
    faults = [
        ("kill_at_stage", "uncommitted"),
        ("add_partition",),
        ("kill_at_stage", "copying"),
        ("freeze_at_stage", "sending"),
        ("corrupt_checkpoints", "flip"),
        ("apply_quota", "request_percentage", 5),
        ("restart_broker", "kill"),
        ("kill_at_stage", "committed"),
        ("delete_state_directories",),
    ]
    statistics, violations = ChaosRun(private_broker, topic, tmp_path, seed=1).run_faults(faults)
    assert violations == []
    assert statistics["dead letters"]
    assert statistics["versions read live"]


def test_the_audit_fails_once_rounds_do_not_record_their_input(private_broker, topic, tmp_path):
    chaos = ChaosRun(private_broker, topic, tmp_path, seed=1, protected=False)
    faults = [("kill_at_stage", "checkpoint moved"), ("delete_state_directories",)]
    _, violations = chaos.run_faults(faults)
    assert "dead letters are not exact" in violations


def test_the_service_survives_an_outage_without_busy_waiting(
    private_broker, topic, tmp_path, monkeypatch
):
    address, games = private_broker.address, [encode_pair("a", "b"), b"invalid"]
    create_topics(Connection(address), {topic: {}}, partitions=1)
    peer.produce_values(address, topic, games)
    with FaultInjectedInstance(address, topic, tmp_path) as instance:
        instance.wait_for_metrics(ready=1, board_events=1)
        writer = sink.KafkaSink(Connection(address), {"snapshots": f"{topic}.weights"}, topic, 1)
        writer.fence_producers()
        monkeypatch.setattr(sink, "STEP_TIMEOUT_SECONDS", 0.5)
        with pytest.raises(BrokerError, match="no response"):
            writer.write([], {topic: {0: 0}}, verify=lambda: private_broker.stop(kill=True))
        writer.close()

        instance.wait_for_metrics(ready=0, broker_reachable=0)
        process = psutil.Process(instance.process.pid)
        process.cpu_percent()
        time.sleep(2)
        assert process.cpu_percent() < 20  # a busy loop would use a whole core

        private_broker.start()
        peer.produce_values(address, topic, games)
        instance.wait_for_metrics(ready=1, broker_reachable=1, board_events=2)
        wait_until(lambda: len(read_dead_letters(address, topic)) > 1)
    assert read_dead_letters(address, topic) == [(0, 1), (0, 3)]


def test_published_input_that_the_broker_has_lost_stops_the_service(
    private_broker, topic, tmp_path
):
    address = private_broker.address
    create_topics(Connection(address), {topic: {}}, partitions=1)
    peer.produce_values(address, topic, [encode_pair("a", "b"), b"invalid"])
    with FaultInjectedInstance(address, topic, tmp_path) as instance:  # killed before a checkpoint
        instance.wait_for_metrics(leader=1)
        wait_until(lambda: read_dead_letters(address, topic))
    private_broker.stop(kill=True)
    (segment,) = (private_broker.directory / "data" / f"{topic}-0").glob("*.log")
    segment.write_bytes(b"")
    private_broker.start()

    with pytest.raises(PositionLostError, match=r"offset 2 .* has lost records.*--generation"):
        run_to_end(address, topic, instance.state_dir)


def test_every_guarantee_holds_as_the_nodes_of_a_cluster_fail(private_broker, topic, tmp_path):
    faults = [
        ("restart_broker", "kill"),
        ("kill_at_stage", "uncommitted"),
        ("restart_broker", "stop"),
    ]
    with BrokerCluster(3) as cluster:
        statistics, violations = ChaosRun(cluster, topic, tmp_path, seed=1).run_faults(faults)
    assert violations == []
    assert statistics["versions read live"]
