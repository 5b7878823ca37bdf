import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest
from kafka import TopicPartition

from streamrank import SnapshotReader, StreamrankError
from streamrank.formats.messages import Message
from streamrank.formats.weights import WeightsEncoder
from streamrank.kafka.client import Connection, create_topics
from streamrank.kafka.reader import NotPublishedError
from streamrank.snapshot import Catalogue
from tests.published import get_score_map, make_long_names, make_snapshot

NAMES = make_long_names(40)


class FakeWeightsPublisher:
    """Publishes synthetic snapshots of several parts. In version v, every score is v."""

    def __init__(self, broker, topic):
        self.connection, self.topic = Connection(broker), f"{topic}.weights"
        self.producer = self.connection.create_producer(transactional_id=topic, retry_backoff_ms=5)
        self.producer.init_transactions()
        self.catalogue, self.encoders = Catalogue([]), {}

    def create_topic(self, partitions=1, **config):
        config = {"cleanup.policy": "compact"} | {k.replace("_", "."): v for k, v in config.items()}
        create_topics(self.connection, {self.topic: config}, partitions)

    def encode_snapshot(self, version, board="default", full=True):
        encoder = self.encoders.setdefault(board, WeightsEncoder(0.01, 16_384))
        fields = {"version": version, "events": 10 * version, "offsets": {"T": {0: version}}}
        snapshot = make_snapshot(
            dict.fromkeys(NAMES, version), self.catalogue, board=board, **fields
        )
        return encoder.encode_full_copy(snapshot) if full else encoder.encode_delta(snapshot)

    def send_uncommitted(self, messages):
        self.producer.begin_transaction()
        for delivery in [self.producer.send(self.topic, m.value, m.key) for m in messages]:
            delivery.get(30)

    def commit_messages(self, messages):
        self.send_uncommitted(messages)
        self.producer.commit_transaction()

    def publish_version(self, *args, **keywords):
        self.commit_messages(self.encode_snapshot(*args, **keywords))


@pytest.fixture
def publisher(broker, topic):
    publisher = FakeWeightsPublisher(broker, topic)
    yield publisher
    publisher.producer.close(timeout=5)


@pytest.fixture
def reader(broker, topic):
    with SnapshotReader(broker, topic, {"client.id": "test"}, request_timeout_ms=20_000) as reader:
        yield reader


def get_verified_version(snapshot):
    assert get_score_map(snapshot) == dict.fromkeys(NAMES, snapshot.version)
    return snapshot.version


def wait_for_version(reader, version, board="default"):
    """Return the snapshot of `version`, retrying because a commit returns before its markers."""
    deadline = time.monotonic() + 30
    while (snapshot := reader.latest(board, timeout=30)).version < version:
        assert time.monotonic() < deadline
    assert get_verified_version(snapshot) == version
    return snapshot


@pytest.mark.parametrize("partitions", [1, 3])
def test_latest_is_the_newest_version_with_its_summary(publisher, reader, partitions):
    publisher.create_topic(partitions)
    publisher.publish_version(1)
    publisher.publish_version(2, full=False)
    publisher.publish_version(3, board="other")
    wait_for_version(reader, 3, "other")
    snapshot = wait_for_version(reader, 2)
    assert (snapshot.events, snapshot.offsets, snapshot.time.year) == (20, {"T": {0: 2}}, 2027)
    assert reader.boards() == ["default", "other"]
    publisher.publish_version(4)
    assert wait_for_version(reader, 4).convergence.converged


def test_open_and_aborted_transactions_are_not_visible(publisher, reader):
    publisher.create_topic()
    publisher.publish_version(1)
    wait_for_version(reader, 1)
    publisher.send_uncommitted(publisher.encode_snapshot(2))
    assert get_verified_version(reader.latest()) == 1
    publisher.producer.abort_transaction()
    assert get_verified_version(reader.latest()) == 1
    publisher.publish_version(3)
    assert get_verified_version(next(s for s in reader if s.version > 1)) == 3


def test_iteration_starts_at_the_latest_and_poll_gives_every_version(publisher, reader):
    publisher.create_topic()
    publisher.publish_version(1)
    publisher.publish_version(2)
    wait_for_version(reader, 2)
    snapshots = iter(reader)
    assert get_verified_version(next(snapshots)) == 2
    assert reader.poll(timeout=0.05) == []
    encode = publisher.encode_snapshot
    publisher.commit_messages(encode(3, full=False) + encode(4) + encode(5, "other"))
    polled = []
    while len(polled) < 3:
        polled += reader.poll()
    assert list(map(get_verified_version, polled)) == [3, 4, 5]
    reader.close()
    assert list(snapshots) == []
    with pytest.raises(StreamrankError, match="closed"):
        reader.latest()


def wait_until_visible(broker, topic, version, board="default"):
    """Wait with a separate reader, so that the reader under test does not advance."""
    with SnapshotReader(broker, topic) as observer:
        wait_for_version(observer, version, board)


def test_slow_iteration_skips_to_the_newest_version_of_each_board(publisher, reader, broker, topic):
    publisher.create_topic()
    publisher.commit_messages(publisher.encode_snapshot(1, "a") + publisher.encode_snapshot(2, "b"))
    wait_until_visible(broker, topic, 2, "b")
    snapshots, received = iter(reader), []
    for base in (10, 20, 30, 40):
        snapshot = next(snapshots)
        received.append((snapshot.board, get_verified_version(snapshot)))
        encode = publisher.encode_snapshot
        publisher.commit_messages(encode(base, "a") + encode(base + 1, "b", full=False))
        publisher.commit_messages(encode(base + 2, "a", full=False) + encode(base + 3, "b"))
        wait_until_visible(broker, topic, base + 3, "b")
        time.sleep(0.15)
    assert received == [("a", 1), ("b", 13), ("a", 22), ("b", 33)]


@pytest.mark.parametrize("partitions", [1, 3])
def test_deleted_board_is_absent_until_republished(publisher, reader, broker, topic, partitions):
    publisher.create_topic(partitions)
    messages = publisher.encode_snapshot(1, "removed")
    publisher.commit_messages(messages)
    wait_for_version(reader, 1, "removed")
    tombstones = [Message("weights", message.key, None) for message in messages]
    publisher.commit_messages(tombstones + publisher.encode_snapshot(2))
    wait_for_version(reader, 2)
    with SnapshotReader(broker, topic) as new_reader:
        for current_reader in (reader, new_reader):
            assert current_reader.boards() == ["default"]
            assert [snapshot.board for snapshot in current_reader.poll(30)] == ["default"]
            with pytest.raises(LookupError, match="'removed' has been deleted"):
                current_reader.latest("removed")
    command = [sys.executable, "-m", "streamrank", "top", "-b", broker, "-t", topic]
    command += ["--board=removed", "--timeout=3"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "'removed' has been deleted" in result.stderr
    publisher.publish_version(3, "removed")
    wait_for_version(reader, 3, "removed")
    assert reader.boards() == ["default", "removed"]


def test_latest_does_not_block_when_every_board_is_deleted(publisher, reader):
    publisher.create_topic()
    publisher.commit_messages([Message("weights", b"removed/0", None)])
    with pytest.raises(LookupError):
        reader.latest()


def test_a_timeout_waits_for_a_service_that_is_still_starting(publisher, reader):
    timer = threading.Timer(0.2, lambda: (publisher.create_topic(), publisher.publish_version(1)))
    timer.start()
    assert get_verified_version(reader.latest(timeout=30)) == 1
    timer.join()


def test_errors_name_the_missing_topic_or_board(publisher, reader):
    with pytest.raises(NotPublishedError, match=r"\.weights does not exist"):
        reader.latest()
    with pytest.raises(TimeoutError, match=r"after 0\.1 s.*\.weights does not exist"):
        reader.latest(timeout=0.1)
    publisher.create_topic()
    with pytest.raises(TimeoutError, match="no complete snapshot of 'default'"):
        reader.latest(timeout=0.5)
    publisher.publish_version(1, board="chess")
    wait_for_version(reader, 1, "chess")
    with pytest.raises(NotPublishedError, match=r"no board 'chees'.*has 'chess'"):
        reader.latest("chees")
    publisher.commit_messages([Message("weights", b"go/0", b'{"format": 2}')])
    with pytest.raises(StreamrankError, match="upgrade streamrank"):
        reader.latest("go", timeout=30)


def test_an_older_version_never_follows_a_newer(publisher, reader):
    publisher.create_topic()
    publisher.publish_version(5)
    assert get_verified_version(next(iter(reader))) == 5
    publisher.publish_version(1)
    with pytest.raises(StreamrankError, match="went back from version 5 to 1"):
        reader.poll(timeout=30)


def test_readers_get_complete_versions_throughout_compaction(publisher, reader, broker, topic):
    publisher.create_topic(
        segment_ms="100", min_cleanable_dirty_ratio="0", delete_retention_ms="100"
    )
    partition = TopicPartition(publisher.topic, 0)
    version, first_offset, deadline = 0, 0, time.monotonic() + 90
    with closing(publisher.connection.create_consumer(fetch_max_wait_ms=10)) as consumer:
        consumer.assign([partition])
        while first_offset == 0 or version % 3:  # stop at a patch that follows an earlier full copy
            assert time.monotonic() < deadline, "the broker never compacted the topic"
            version += 1
            publisher.publish_version(version, full=version % 3 == 1)
            wait_for_version(reader, version)
            with SnapshotReader(broker, topic) as new_reader:
                assert get_verified_version(new_reader.latest(timeout=30)) == version
            consumer.seek(partition, 0)
            first_offset = consumer.poll(30_000)[partition][0].offset
    with SnapshotReader(broker, topic) as new_reader:
        assert get_verified_version(new_reader.latest()) == version


def test_reader_does_not_import_numba():
    code = "import sys; from streamrank import SnapshotReader; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
