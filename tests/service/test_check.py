"""Tests `streamrank check` against a real broker."""

from contextlib import closing

import pytest
from click.testing import CliRunner
from kafka import TopicPartition

from streamrank.cli import main
from streamrank.kafka.client import Connection, create_topics, list_topics, send_values
from streamrank.persistence.checkpoints import CheckpointDirectory
from tests.broker import find_free_ports
from tests.service.instances import run_to_end

PAIR_EVENT = b'{"winner": "a", "loser": "b"}'


def run_check(*flags):
    """Return the exit status, and the output with runs of spaces collapsed."""
    result = CliRunner().invoke(main, ["check", *map(str, flags)], catch_exceptions=False)
    return result.exit_code, "\n".join(" ".join(row.split()) for row in result.output.split("\n"))


@pytest.fixture
def flags(broker, topic, tmp_path):
    return "-b", broker, "-t", topic, "--state-dir", tmp_path / "state"


def test_check_passes_before_the_first_start_and_creates_nothing(broker, topic, tmp_path, flags):
    status, text = run_check(*flags)
    assert status == 0 and "ok checkpoint no counts are stored" in text
    assert f"warning input topic {topic} does not exist" in text
    assert not [name for name in list_topics(Connection(broker)) if name.startswith(topic)]
    assert not list(tmp_path.iterdir())


def test_topics_that_would_lose_data_are_errors(broker, topic, flags):
    small_config = {"cleanup.policy": "compact", "max.message.bytes": "1000"}
    create_topics(
        Connection(broker), {topic: {}, f"{topic}.state": {}, f"{topic}.weights": small_config}
    )
    status, text = run_check(*flags)
    assert status == 1 and f"ok input topic {topic} has 1 partition" in text
    assert f"error state topic {topic}.state loses its last records" in text
    assert f"error weights topic {topic}.weights has max.message.bytes=1000" in text


def test_a_compacted_input_is_an_error_unless_allowed(broker, topic, flags):
    create_topics(Connection(broker), {topic: {"cleanup.policy": "compact"}})
    status, text = run_check(*flags)
    assert status == 1 and f"error input topic {topic} is compacted" in text
    assert run_check(*flags, "--allow-compacted")[0] == 0


def test_checkpoint_is_validated_as_at_startup(broker, topic, tmp_path, flags):
    connection, directory = Connection(broker), tmp_path / "state"
    send_values(connection, topic, [PAIR_EVENT] * 3)
    run_to_end(broker, topic, directory)

    with closing(CheckpointDirectory(directory)):  # holds the lock, like a running service
        status, text = run_check(*flags)
    assert status == 0 and "2 items on 1 board" in text and "warning" not in text
    status, text = run_check(*flags, "--no-choice")
    assert status == 1 and "were made with no_choice=False" in text

    for path in directory.glob("*.npz"):
        path.write_bytes(path.read_bytes()[:-9])
    status, text = run_check(*flags)
    assert status == 0 and "checkpoint.npz is damaged" in text and "2 items on 1 board" in text

    send_values(connection, topic, [PAIR_EVENT] * 3)
    with closing(connection.create_admin()) as admin:
        admin.delete_records({TopicPartition(topic, 0): 5})
    status, text = run_check(*flags)
    assert status == 1 and "all before 5 has expired" in text


def test_option_connection_and_directory_errors_are_reported(tmp_path):
    address, file = f"127.0.0.1:{find_free_ports(1)[0]}", tmp_path / "file"
    file.touch()
    kafka = "-b", address, "-t", "t", "-X", "bootstrap.timeout.ms=100"
    for flags, expected in [
        ((), "error options pass either"),
        ((*kafka, "--prior", "0"), "error options the service cannot run with prior=0"),
        (kafka, f"error connection no Kafka broker answered at {address}"),
        (("--input", file, "--state-dir", file / "state"), "error state directory"),
    ]:
        status, text = run_check(*flags)
        assert status == 1 and expected in text
    assert run_check("--input", file, "--state-dir", tmp_path)[0] == 0
