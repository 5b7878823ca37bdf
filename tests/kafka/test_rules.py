"""Topic, broker and client settings that `run` and `check` both reject, or both accept."""

import socket
import time
from contextlib import closing

import pytest
from click.testing import CliRunner

from streamrank.cli import main
from streamrank.common.errors import OptionError, StreamrankError
from streamrank.formats.messages import Message
from streamrank.kafka.client import Connection, create_topics
from streamrank.kafka.fetch.source import PositionLostError
from streamrank.kafka.sink import KafkaSink
from streamrank.service.checks import run_checks
from streamrank.service.kafka_stream import create_kafka_stream
from tests.broker import Broker
from tests.kafka import peer
from tests.service.instances import (
    create_settings,
    encode_pair,
    read_snapshots,
    run_to_end,
    wait_until,
)

MINUTE_MS, DAY_MS = 60_000, 86_400_000


def assert_rejected(settings, expected):
    errors = [finding.text for finding in run_checks(settings) if finding.level == "error"]
    assert any(expected in text for text in errors), errors
    with pytest.raises(StreamrankError, match=expected), create_kafka_stream(settings):
        pass


@pytest.mark.parametrize(
    ("role", "policy", "expected"),
    [
        ("state", "delete", "set cleanup.policy=compact"),
        ("state", "compact,delete", "set cleanup.policy=compact"),
        ("dead", "compact", "rejects a dead letter"),
    ],
)
def test_unsafe_cleanup_policy_is_rejected(broker, topic, tmp_path, role, policy, expected):
    create_topics(Connection(broker), {topic: {}, f"{topic}.{role}": {"cleanup.policy": policy}})
    assert_rejected(create_settings(broker, topic, tmp_path), expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"kafka": {"transaction.timeout.ms": 900_001}}, "transaction.max.timeout.ms=900000"),
        ({"kafka": {"transaction.timeout.ms": 0}}, "greater than 0"),
        ({"kafka": {"session.timeout.ms": 45_000}}, "conflicts with --takeover-after"),
        ({"kafka": {"heartbeat.interval.ms": 9000}}, "a third of --takeover-after"),
        ({"kafka": {"max.poll.interval.ms": 1000}}, "max.poll.interval.ms must be at least"),
        ({"kafka": {"retries": 0}}, "greater than 0"),
        ({"kafka": {"max.in.flight": 6}}, "less than or equal to 5"),
        ({"kafka": {"consumer.timeout.ms": 1000}}, "use --exit-at-end"),
        ({"takeover_after": "500ms"}, "group.min.session.timeout.ms=1000"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_rejected(broker, topic, tmp_path, flags, expected):
    assert_rejected(create_settings(broker, topic, tmp_path, **flags), expected)


def test_an_invalid_transaction_timeout_is_named_without_the_brokers_limits(broker, topic):
    connection = Connection(broker, {"transaction.timeout.ms": 900_001})
    with (
        closing(KafkaSink(connection, {}, topic, 10**6)) as sink,
        pytest.raises(OptionError, match=r"transaction\.timeout\.ms"),
    ):
        sink.fence_producers()


@pytest.mark.usefixtures("broker")  # skips the test if Kafka is unavailable
@pytest.mark.integration
def test_one_broker_with_the_default_replication_is_rejected(topic, tmp_path):
    names = ("transaction.state.log.replication.factor", "offsets.topic.replication.factor")
    with Broker(dict.fromkeys(names, 3)) as node:
        for name in names:
            assert_rejected(create_settings(node.address, topic, tmp_path), f"{name}=3")


def test_a_cluster_that_gains_topic_ids_keeps_its_history(broker, topic, tmp_path):
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    without_ids = {"api_version": "2.7"}
    for event_count, settings in enumerate((without_ids, {}, without_ids), 1):
        peer.produce_values(broker, topic, [encode_pair("a", "b")])
        run_to_end(broker, topic, tmp_path, kafka=settings)
        wait_until(lambda count=event_count: read_snapshots(broker, topic)[-1]["events"] == count)

    # The id that was learned survives a run without ids.
    with closing(Connection(broker).create_admin()) as admin:
        admin.delete_topics([topic])
    wait_until(lambda: create_topics(Connection(broker), {topic: {}}, partitions=1))
    peer.produce_values(broker, topic, [encode_pair("a", "b")] * 5)
    with pytest.raises(PositionLostError, match="re-created"):
        run_to_end(broker, topic, tmp_path)


@pytest.mark.parametrize(
    ("config", "kept_offsets_ms", "replaced_offsets_ms"),
    [
        ({}, [-DAY_MS, 10 * MINUTE_MS], [-8 * DAY_MS, 2 * DAY_MS, -(10**14), 10**15]),
        ({"retention.ms": "-1"}, [-4000 * DAY_MS], [61 * MINUTE_MS]),
        (
            {f"message.timestamp.{side}.max.ms": "600000" for side in ("before", "after")},
            [-MINUTE_MS, MINUTE_MS],
            [-11 * MINUTE_MS, 11 * MINUTE_MS],
        ),
    ],
)
def test_a_dead_letter_keeps_any_timestamp_that_its_topic_accepts_and_retains(
    broker, topic, tmp_path, config, kept_offsets_ms, replaced_offsets_ms
):
    create_topics(Connection(broker), {topic: {}, f"{topic}.dead": config}, partitions=1)
    start_ms = int(time.time() * 1000)
    timestamps = [start_ms + offset for offset in kept_offsets_ms + replaced_offsets_ms]
    with create_kafka_stream(create_settings(broker, topic, tmp_path)) as (_, journal):
        assert journal._follower._takeover.is_done(60)
        dead_letters = [Message("dead", None, b"invalid", timestamp_ms=ms) for ms in timestamps]
        journal._sink.write(dead_letters, {})
    dead_letters = wait_until(lambda: peer.consume_messages(broker, f"{topic}.dead"))
    actual, kept_count = [record.timestamp()[1] for record in dead_letters], len(kept_offsets_ms)
    assert len(actual) == len(timestamps)
    assert actual[:kept_count] == timestamps[:kept_count]
    assert all(start_ms <= ms <= time.time() * 1000 for ms in actual[kept_count:])


def test_socket_buffer_settings_reach_the_socket(broker):
    settings = {"receive.buffer.bytes": 23_456, "socket.send.buffer.bytes": 34_567}
    with closing(Connection(broker, settings).create_admin()) as admin, socket.socket() as expected:
        admin.list_topics()
        (connection,) = admin._manager._conns.values()
        for option, size in ((socket.SO_RCVBUF, 23_456), (socket.SO_SNDBUF, 34_567)):
            expected.setsockopt(socket.SOL_SOCKET, option, size)
            actual = connection.transport._sock.getsockopt(socket.SOL_SOCKET, option)
            assert actual == expected.getsockopt(socket.SOL_SOCKET, option)


def test_check_names_the_settings_that_the_protocol_disables(broker, topic, tmp_path):
    kafka = {"security.protocol": "plaintext", "ssl.ciphers": "HIGH"}
    findings = run_checks(create_settings(broker, topic, tmp_path, kafka=kafka))
    assert "security.protocol=PLAINTEXT disables ssl.ciphers" in [entry.text for entry in findings]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("check -t a -t b", "-t/--topic takes one value"),
        ("run --topic=a -tb", "-t/--topic takes one value"),
        ("check --config a.toml --config b.toml", "--config takes one value"),
        ("check --exit-at-end --no-exit-at-end", "--no-exit-at-end takes one value"),
        ("fit events.csv --prior 1 --prior 2", "--prior takes one value"),
        ("check -X linger.ms=1 -X queue.buffering.max.ms=2", "was given different values"),
    ],
)
def test_a_flag_repeated_with_different_values_is_rejected(arguments, expected):
    result = CliRunner().invoke(main, arguments.split())
    assert result.exit_code == 2 and expected in result.output


def test_a_flag_repeated_with_the_same_value_is_accepted(tmp_path):
    flags = ["--input", "-", "--state-dir", str(tmp_path), "-X", "linger.ms=1"]
    assert CliRunner().invoke(main, ["check", *flags, *flags]).exit_code == 0
