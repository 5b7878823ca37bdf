"""The state that a new instance restores, and the states that it rejects, on a real broker."""

import random
import signal
from contextlib import closing

import pytest
from kafka import TopicPartition

from streamrank import SnapshotReader
from streamrank.common.errors import OptionError, StreamrankError
from streamrank.kafka.changelog import copies
from streamrank.kafka.client import Connection, create_topics
from streamrank.kafka.election import LeaderElection
from streamrank.kafka.fetch import source
from streamrank.kafka.fetch.source import PositionLostError
from tests.kafka import peer
from tests.service.fault_injection import FaultInjectedInstance
from tests.service.instances import (
    encode_pair,
    get_metric,
    read_dead_letters,
    read_snapshots,
    run_in_thread,
    run_to_end,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("single_partition_topic")

GAMES = [encode_pair("a", "b"), b"invalid", encode_pair("b", "c")]


@pytest.fixture
def admin(broker):
    with closing(Connection(broker).create_admin()) as admin:
        yield admin


def read_latest_snapshot(broker, topic):
    with SnapshotReader(broker, topic) as reader:
        return reader.latest(timeout=60)


def get_comparisons(snapshot):
    return dict(zip(snapshot.items, snapshot.comparisons.tolist(), strict=True))


def read_comparisons(broker, topic):
    return get_comparisons(read_latest_snapshot(broker, topic))


def assert_monotonic_snapshots(broker, topic):
    published = read_snapshots(broker, topic)
    versions, events = ([message[key] for message in published] for key in ("version", "events"))
    assert versions == sorted(set(versions))
    assert events == sorted(events)


def recreate_topic(broker, admin, topic):
    admin.delete_topics([topic])
    wait_until(lambda: topic not in admin.list_topics())
    create_topics(Connection(broker), {topic: {}}, partitions=1)


def test_counts_outlive_both_the_input_and_the_state_directory(
    broker, admin, topic, tmp_path, monkeypatch
):
    monkeypatch.setattr(copies, "_COPY_BYTES_PER_ROUND", 1)  # a chunk in each round
    ring = [encode_pair(n, (n + 1) % 3000, id=n) for n in range(3000)]
    peer.produce_values(broker, topic, [*ring, b"invalid"])
    first = run_to_end(broker, topic, tmp_path / "lost", max_message_bytes=65536)
    assert get_metric(first, "last_state_copy_bytes") > 2 * 65536
    admin.delete_records({TopicPartition(topic, 0): 3001})
    peer.produce_values(broker, topic, [ring[5], encode_pair(0, 1)])

    second = run_to_end(broker, topic, tmp_path / "new")

    assert get_metric(second, "restores_total", source="copy") == 1
    assert read_comparisons(broker, topic) == {str(n): 2 + (n < 2) for n in range(3000)}
    assert read_dead_letters(broker, topic) == [(0, 3000)]
    assert_monotonic_snapshots(broker, topic)


def test_a_state_topic_that_has_been_compacted_stays_small_and_still_restores(
    broker, admin, topic, tmp_path
):
    config = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    state_topic, round_count = f"{topic}.state", 0
    create_topics(Connection(broker), {state_topic: config}, partitions=1)
    flags = {"checkpoint_interval": 0.01, "copy_interval": 0.01}
    with run_in_thread(broker, topic, tmp_path / "lost", **flags) as (status, wait):

        def is_first_copy_compacted():
            nonlocal round_count
            peer.produce_values(broker, topic, GAMES)
            round_count += 1
            copy_count = get_metric(status, "state_copies_total")
            return copy_count > 3 and peer.consume_messages(broker, state_topic)[0].offset() > 2

        wait(is_first_copy_compacted)
        wait(lambda: status.view().ingest_stats.records == 3 * round_count)
    assert len(peer.read_live_keys(broker, state_topic)) <= 4  # two copies, the last rounds
    admin.delete_records({TopicPartition(topic, 0): 3 * round_count})

    run_to_end(broker, topic, tmp_path / "new")

    assert read_comparisons(broker, topic) == {
        "a": round_count,
        "b": 2 * round_count,
        "c": round_count,
    }


def test_only_invalid_records_and_then_a_kill_give_each_dead_letter_once(broker, topic, tmp_path):
    peer.produce_values(broker, topic, [b"invalid"] * 50)
    # If a single instance waited for its own timeout, the second run would outlast the test.
    with FaultInjectedInstance(broker, topic, tmp_path, "--takeover-after", "20m") as instance:
        instance.wait_for_metrics(leader=1)
        wait_until(lambda: read_dead_letters(broker, topic))
    assert not list(instance.state_dir.glob("*.npz"))

    run_to_end(broker, topic, instance.state_dir, takeover_after="20m")

    assert read_dead_letters(broker, topic) == [(0, offset) for offset in range(50)]
    assert read_snapshots(broker, topic) == []


def test_an_old_checkpoint_catches_up_without_duplicate_output(broker, topic, tmp_path):
    peer.produce_values(broker, topic, GAMES)
    run_to_end(broker, topic, tmp_path)
    peer.produce_values(broker, topic, GAMES * 20)
    with run_in_thread(broker, topic, tmp_path, durable=False, batch_records=2) as (status, wait):
        wait(lambda: status.view().ingest_stats.records == 60)

    restarted = run_to_end(broker, topic, tmp_path, batch_records=2)

    assert get_metric(restarted, "restores_total", source="checkpoint") == 1
    assert restarted.view().ingest_stats.records == 60
    assert read_comparisons(broker, topic) == {"a": 21, "b": 42, "c": 21}
    assert read_dead_letters(broker, topic) == [(0, offset) for offset in range(1, 63, 3)]
    assert_monotonic_snapshots(broker, topic)


@pytest.mark.parametrize("buffered_bytes", [source._MAX_BUFFERED_BYTES, 0])
def test_replay_repeats_rejections_that_depend_on_the_order_of_partitions(
    broker, admin, topic, tmp_path, monkeypatch, buffered_bytes
):
    monkeypatch.setattr(source, "_MAX_BUFFERED_BYTES", buffered_bytes)
    admin.create_partitions({topic: 3})
    admin.wait_for_topics([topic])
    flags = {"max_items": 30, "dedupe_window": 12, "kafka": {"max.partition.fetch.bytes": 1}}
    flags["kafka"]["fetch.max.wait.ms"] = 10
    rng, writer = random.Random(0), peer.create_producer(broker)
    with run_in_thread(broker, topic, tmp_path, durable=False, **flags) as (status, wait):
        for batch_index in range(12):
            for _ in range(10):
                event_id = rng.randrange(25)  # with one of two payloads: a duplicate or a conflict
                event = encode_pair(event_id, 25 + event_id % 13 + rng.randrange(2), id=event_id)
                writer.produce(topic, event, partition=2 - batch_index // 2 % 3)
            peer.flush_producer(writer, topic)
            wait(lambda sent=10 * (batch_index + 1): status.view().ingest_stats.records == sent)
    before = read_latest_snapshot(broker, topic)
    dead_letter_positions = read_dead_letters(broker, topic)
    assert dead_letter_positions
    assert status.view().ingest_stats.duplicates

    restarted = run_to_end(broker, topic, tmp_path, **flags)

    after = read_latest_snapshot(broker, topic)
    assert restarted.view().ingest_stats.records == 120
    assert after.version > before.version
    assert get_comparisons(after) == get_comparisons(before)
    assert read_dead_letters(broker, topic) == dead_letter_positions


def test_a_single_instance_is_elected_without_waiting_for_its_group(admin, topic):
    # Retried until the group has a coordinator.
    wait_until(lambda: LeaderElection(admin, topic, "single").is_elected, 30)


def test_a_frozen_leader_is_replaced_and_publishes_nothing_after_resuming(broker, topic, tmp_path):
    peer.produce_values(broker, topic, GAMES)
    flags = "--takeover-after", "3s", "--instance", "z"  # "z" wins tied elections
    with FaultInjectedInstance(broker, topic, tmp_path, *flags) as frozen:
        frozen.wait_for_metrics(leader=1, board_events=2)
        with run_in_thread(broker, topic, tmp_path / "standby") as (standby, wait):
            wait(lambda: standby.ready and standby.view().ingest_stats.events == 2)
            assert not standby.leader
            frozen.process.send_signal(signal.SIGSTOP)
            peer.produce_values(broker, topic, GAMES)
            wait(lambda: standby.leader and len(read_dead_letters(broker, topic)) == 2)
            frozen.process.send_signal(signal.SIGCONT)
            frozen.wait_for_metrics(leader=0, ready=1, board_events=4)
            assert standby.leader
            assert get_metric(standby, "interruptions_total") == 0
        frozen.wait_for_metrics(leader=1)
    assert read_dead_letters(broker, topic) == [(0, 1), (0, 4)]
    assert_monotonic_snapshots(broker, topic)


def test_a_full_disk_stops_neither_publishing_nor_copies(broker, topic, tmp_path, caplog):
    peer.produce_values(broker, topic, GAMES)
    partial = tmp_path / "checkpoint.partial"
    partial.symlink_to("/dev/full")
    with run_in_thread(broker, topic, tmp_path, checkpoint_interval=0.05) as (status, wait):
        wait(lambda: get_metric(status, "state_copies_total"))
        wait(lambda: get_metric(status, "checkpoints_total"))
        assert get_metric(status, "checkpoint_failures_total") == 1
    assert "No space left on device" in caplog.text
    assert read_latest_snapshot(broker, topic).events == 2


def test_at_the_memory_bound_reading_pauses_and_then_resumes(broker, topic, tmp_path, monkeypatch):
    resident = [1 << 20]
    usage = type("Usage", (), {"rss": property(lambda _: resident[0])})
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: usage())
    peer.produce_values(broker, topic, GAMES)
    with run_in_thread(broker, topic, tmp_path, max_memory="1GiB") as (status, wait):
        wait(lambda: status.view().ingest_stats.events == 2)
        resident[0] = 1 << 30
        wait(lambda: get_metric(status, "memory_paused"))
        peer.produce_values(broker, topic, GAMES)
        wait(lambda: status.lag == {topic: {0: 3}})
        assert status.view().ingest_stats.events == 2
        assert status.ready
        resident[0] //= 2
        wait(lambda: status.view().ingest_stats.events == 4)
        assert not get_metric(status, "memory_paused")


def test_an_instance_that_starts_over_the_bound_still_publishes_its_counts(broker, topic, tmp_path):
    peer.produce_values(broker, topic, GAMES)
    run_to_end(broker, topic, tmp_path)
    peer.produce_values(broker, topic, GAMES)
    with run_in_thread(broker, topic, tmp_path, max_memory="1MiB") as (status, wait):
        wait(lambda: status.leader and status.view().snapshots)
        assert get_metric(status, "memory_paused")
    assert read_latest_snapshot(broker, topic).events == 2
    run_to_end(broker, topic, tmp_path)
    assert read_latest_snapshot(broker, topic).events == 4


def test_expired_input_stops_the_service_until_the_generation_is_raised(
    broker, admin, topic, tmp_path
):
    peer.produce_values(broker, topic, GAMES)
    run_to_end(broker, topic, tmp_path)
    version = read_latest_snapshot(broker, topic).version
    peer.produce_values(broker, topic, [encode_pair("x", "y"), encode_pair("y", "z")])
    admin.delete_records({TopicPartition(topic, 0): 4})
    with pytest.raises(PositionLostError, match=r"before 4 has expired.*raise --generation"):
        run_to_end(broker, topic, tmp_path)

    for _ in range(2):
        run_to_end(broker, topic, tmp_path, generation=2)

    assert read_comparisons(broker, topic) == {"y": 1, "z": 1}
    assert read_latest_snapshot(broker, topic).version > version
    with pytest.raises(StreamrankError, match="set --generation 2"):
        run_to_end(broker, topic, tmp_path / "other")


@pytest.mark.parametrize("policy", ["compact", "compact,delete"])
def test_a_compacted_input_is_read_only_on_request(broker, topic, tmp_path, policy):
    keyed, writer = f"{topic}-keyed", peer.create_producer(broker)
    create_topics(Connection(broker), {keyed: {"cleanup.policy": policy}}, partitions=1)
    writer.produce(keyed, encode_pair("a", "b"), key="1")
    peer.flush_producer(writer, keyed)
    with pytest.raises(StreamrankError, match=r"is compacted.*--allow-compacted"):
        run_to_end(broker, keyed, tmp_path)

    run_to_end(broker, keyed, tmp_path, allow_compacted=True)

    assert read_latest_snapshot(broker, keyed).events == 1


def test_counts_of_another_service_or_input_are_rejected(broker, admin, topic, tmp_path):
    peer.produce_values(broker, topic, GAMES)
    run_to_end(broker, topic, tmp_path / "kept")
    with pytest.raises(OptionError, match=r"made with no_choice=False.*raise --generation"):
        run_to_end(broker, topic, tmp_path / "new", no_choice=True)
    with pytest.raises(StreamrankError, match="the same --group"):
        run_to_end(broker, topic, tmp_path / "new", group=f"{topic}.other")
    create_topics(Connection(broker), {f"{topic}-b": {}})
    with pytest.raises(StreamrankError, match="its own --state-dir"):
        run_to_end(broker, f"{topic}-b", tmp_path / "kept")
    recreate_topic(broker, admin, topic)
    peer.produce_values(broker, topic, GAMES * 3)  # so that the saved offset exists again
    for flags in ({}, {"state_topic": f"{topic}.other"}):
        with pytest.raises(PositionLostError, match="deleted and re-created"):
            run_to_end(broker, topic, tmp_path / "kept", **flags)


def test_nothing_is_published_from_a_recreated_input_topic(broker, admin, topic, tmp_path):
    peer.produce_values(broker, topic, GAMES)
    with FaultInjectedInstance(broker, topic, tmp_path) as instance:
        instance.wait_for_metrics(leader=1)
        wait_until(lambda: read_snapshots(broker, topic))
        instance.process.send_signal(signal.SIGSTOP)
        recreate_topic(broker, admin, topic)
        peer.produce_values(broker, topic, GAMES * 3)
        instance.process.send_signal(signal.SIGCONT)
        assert instance.process.wait() == 1
    assert "deleted and re-created" in instance.log.read_text()
    assert {snapshot["events"] for snapshot in read_snapshots(broker, topic)} == {2}


def test_a_checkpoint_starts_a_new_state_topic_for_other_instances(broker, admin, topic, tmp_path):
    peer.produce_values(broker, topic, GAMES)
    run_to_end(broker, topic, tmp_path / "kept")
    admin.delete_records({TopicPartition(topic, 0): 3})
    for directory in ("kept", "new"):
        run_to_end(broker, topic, tmp_path / directory, state_topic=f"{topic}.moved")
    assert read_latest_snapshot(broker, topic).events == 2
    assert_monotonic_snapshots(broker, topic)
