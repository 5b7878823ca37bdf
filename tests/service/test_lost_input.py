"""A real broker loses the last 100 of 200 records in a crash, and then receives 150 new ones."""

import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from streamrank.kafka.client import Connection, create_topics
from streamrank.kafka.fetch.source import PositionLostError
from tests.broker import Broker, KafkaUnavailableError
from tests.kafka import peer
from tests.service.fault_injection import FaultInjectedInstance
from tests.service.instances import encode_pair, read_snapshots, run_to_end, wait_until

pytestmark = pytest.mark.integration

LOSS_MESSAGE = r"offset 200 .* has lost records: leader epoch \d+ now ends at offset 100"


@pytest.fixture(scope="module")
def crash(tmp_path_factory):
    """Crash the broker once for all tests. The topics named `intact-…` lose nothing."""
    directory = tmp_path_factory.mktemp("lost-input")
    with ExitStack() as stack:
        try:
            broker = stack.enter_context(Broker())
        except KafkaUnavailableError as reason:
            pytest.skip(str(reason))
        address, segment_sizes, instances = broker.address, {}, {}
        topics = ["stopped", "running", "resumed", "intact-stopped", "intact-running"]
        create_topics(Connection(address), {topic: {} for topic in topics}, partitions=1)
        for topic in topics:
            peer.produce_values(address, topic, [encode_pair("a", "b")] * 100)
            (segment,) = (broker.directory / "data" / f"{topic}-0").glob("*.log")
            if not topic.startswith("intact"):
                segment_sizes[segment] = segment.stat().st_size
            peer.produce_values(address, topic, [encode_pair("a", "b")] * 100)
            if topic.endswith("stopped"):
                run_to_end(address, topic, directory / topic)
            else:
                instance = FaultInjectedInstance(
                    address, topic, directory / topic, "--takeover-after", "10m"
                )
                if topic == "resumed":  # its client fetches no record, so it knows no epoch
                    run_to_end(address, topic, instance.state_dir)
                instances[topic] = stack.enter_context(instance)
        for topic, instance in instances.items():
            instance.wait_for_metrics(leader=1, board_events=200)
            wait_until(lambda topic=topic: read_snapshots(address, topic))
            instance.process.send_signal(signal.SIGSTOP)  # so that it never sees the shorter log

        broker.stop(kill=True)
        for segment, size in segment_sizes.items():
            segment.write_bytes(segment.read_bytes()[:size])
        broker.start()
        for topic in topics:
            peer.produce_values(address, topic, [encode_pair("b", "a")] * 150)
        yield SimpleNamespace(address=address, directory=directory, instances=instances)


@pytest.mark.parametrize(
    ("state_directory", "options"),
    [("stopped", {}), ("empty", {}), ("stopped", {"state_topic": "other"})],
    ids=["everything kept", "state directory lost", "state topic lost"],
)
def test_a_restart_stops_on_lost_input(crash, state_directory, options):
    with pytest.raises(PositionLostError, match=LOSS_MESSAGE):
        run_to_end(crash.address, "stopped", crash.directory / state_directory, **options)


@pytest.mark.parametrize("topic", ["running", "resumed"])
def test_a_running_service_stops_on_lost_input_and_publishes_none_after_it(crash, topic):
    instance = crash.instances[topic]
    instance.process.send_signal(signal.SIGCONT)
    wait_until(lambda: instance.process.poll() is not None, 60)

    assert instance.process.poll() == 1
    assert "has lost records" in instance.log.read_text()
    assert read_snapshots(crash.address, topic)[-1]["events"] == 200


def test_a_new_leader_epoch_without_loss_does_not_stop_the_service(crash):
    instance = crash.instances["intact-running"]
    instance.process.send_signal(signal.SIGCONT)
    for _ in range(2):
        run_to_end(crash.address, "intact-stopped", crash.directory / "intact-stopped")

    assert read_snapshots(crash.address, "intact-stopped")[-1]["events"] == 350
    wait_until(lambda: read_snapshots(crash.address, "intact-running")[-1]["events"] == 350)
    assert instance.process.poll() is None
