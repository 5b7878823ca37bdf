"""`streamrank replay-dead` against a real broker."""

import time
from contextlib import closing

import pytest
from click.testing import CliRunner
from kafka import TopicPartition

from streamrank.cli import main
from streamrank.kafka import client_internals, dead_letter_replay
from streamrank.kafka.client import Connection, create_topics
from tests.kafka import peer
from tests.service.instances import encode_pair, read_snapshots, run_to_end

TIMESTAMP_MS = int(time.time() - 3600) * 1000
HEADERS = [("trace", b"7"), ("__connect.errors.topic", b"upstream")]
OVER_LIMIT = encode_pair("c", "d")


@pytest.fixture
def replay_dead(broker, topic):
    def invoke_command(*flags):
        return CliRunner().invoke(main, ["replay-dead", "-b", broker, "-t", topic, *flags])

    return invoke_command


def reject_values(broker, topic, state_dir, values, **flags):
    """Produce `values` to partition 1, and run a service that admits only the items a and b."""
    create_topics(Connection(broker), {topic: {}}, partitions=2)
    producer = peer.create_producer(broker)
    for index, value in enumerate([encode_pair("a", "b"), *values]):
        timestamp_ms = TIMESTAMP_MS + 1000 * index
        producer.produce(topic, value, b"key", partition=1, timestamp=timestamp_ms, headers=HEADERS)
    peer.flush_producer(producer, topic)
    run_to_end(broker, topic, state_dir, max_items=2, **flags)


def test_selected_letters_return_unchanged_and_once(broker, topic, tmp_path, replay_dead):
    values = [OVER_LIMIT, b"[%b,%b]" % (OVER_LIMIT, OVER_LIMIT), b"not JSON", b"x" * 200_000]
    reject_values(broker, topic, tmp_path, values, max_message_bytes=100_000)

    for flags, count in [
        (["--offset", "1:2-3"], "3 dead letters"),
        (["--offset", "1:1", "--offset", "0:2", "--from-topic", topic], "1 dead letter "),
        (["--since", f"{TIMESTAMP_MS + 2000}", "--until", f"{TIMESTAMP_MS + 3000}"], "2 dead"),
        (["--message", "max_items"], "3 dead letters"),
    ]:
        assert f"Would send {count}" in replay_dead("--dry-run", *flags).output
    assert "No dead letter" in replay_dead("--from-topic", "other").output
    assert replay_dead("--offset", "1:3-2").exit_code == 2
    assert len(peer.consume_messages(broker, topic)) == 5

    assert replay_dead("--reason", "limit").output == "Sent 3 dead letters (limit: 3).\n"
    replayed = peer.consume_messages(broker, topic)[5:]
    assert [(m.partition(), m.key(), m.value(), m.headers()) for m in replayed] == [
        (1, b"key", OVER_LIMIT, HEADERS)
    ] * 3
    assert [m.timestamp()[1] - TIMESTAMP_MS for m in replayed] == [1000, 2000, 2000]
    run_to_end(broker, topic, tmp_path)
    assert read_snapshots(broker, topic)[-1]["events"] == 4

    result = replay_dead()
    assert result.exit_code == 1
    assert "; 3 had been sent before" in result.output
    assert f"truncated: {topic} 1:4" in result.output
    assert "1 dead letter cannot be replayed: truncated" in result.output
    assert [m.value() for m in peer.consume_messages(broker, topic)[8:]] == [b"not JSON"]


def test_a_record_that_was_rejected_in_two_generations_is_sent_once(
    broker, topic, tmp_path, replay_dead
):
    reject_values(broker, topic, tmp_path, [OVER_LIMIT])
    run_to_end(broker, topic, tmp_path, max_items=2, generation=2)
    assert replay_dead().output.startswith("Sent 1 dead letter (limit: 1).\nSkipped 1 dead letter")


def test_a_letter_of_an_earlier_generation_is_not_sent(broker, topic, tmp_path, replay_dead):
    reject_values(broker, topic, tmp_path, [OVER_LIMIT])
    run_to_end(broker, topic, tmp_path, generation=2)
    assert "Skipped 1 dead letter of an earlier generation" in replay_dead().output
    assert len(peer.consume_messages(broker, topic)) == 2


def test_an_original_and_its_copies_count_once_in_each_generation(
    broker, topic, tmp_path, replay_dead
):
    def count_events(generation, **flags):
        run_to_end(broker, topic, tmp_path, generation=generation, **flags)
        return read_snapshots(broker, topic)[-1]["events"]

    reject_values(broker, topic, tmp_path, [b"[%b,%b]" % (encode_pair("b", "a"), OVER_LIMIT)])
    assert "Sent 1 dead" in replay_dead().output
    assert count_events(2, max_items=2) == 2
    assert "Sent 1 dead" in replay_dead().output
    assert count_events(2) == 3
    assert count_events(3) == 3
    with closing(Connection(broker).create_admin()) as admin:
        admin.delete_records({TopicPartition(topic, 1): 2})  # only the two copies remain
    assert count_events(4) == 1


@pytest.mark.parametrize("fault", ["crash", "concurrent run"])
def test_an_interrupted_run_sends_nothing_twice(
    broker, topic, tmp_path, replay_dead, monkeypatch, fault
):
    values = [encode_pair("c", loser) for loser in "def"]
    reject_values(broker, topic, tmp_path, values)
    monkeypatch.setattr(dead_letter_replay, "_MAX_TRANSACTION_RECORDS", 1)
    commit_transaction, calls = client_internals.commit_transaction, []

    def interrupt_second_commit(*arguments):
        calls.append(arguments)
        if len(calls) == 2 and fault == "crash":
            raise SystemExit(9)  # leaves the transaction open, as a kill does
        if len(calls) == 2:
            arguments_of_run = (
                Connection(broker),
                f"{topic}.dead",
                f"{topic}.state",
                [topic],
                bool,
                False,
            )
            list(dead_letter_replay.replay_dead_letters(*arguments_of_run))
        commit_transaction(*arguments)

    monkeypatch.setattr(client_internals, "commit_transaction", interrupt_second_commit)
    result = replay_dead()
    assert result.exit_code != 0
    assert ("another replay-dead has started" in result.output) == (fault == "concurrent run")
    assert replay_dead().exit_code == 0

    assert [message.value() for message in peer.consume_messages(broker, topic)[4:]] == values
