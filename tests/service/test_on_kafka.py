"""The whole service against a real broker, with confluent-kafka as producer and consumer."""

import gzip
import math
import signal

import orjson
import pytest

from streamrank import SnapshotReader, fit
from streamrank.common.errors import StreamrankError
from streamrank.formats.messages import Message
from streamrank.kafka.client import BrokerError, Connection, create_topics
from streamrank.kafka.sink import KafkaSink
from tests.kafka import peer
from tests.service.instances import (
    ServiceInstance,
    encode_pair,
    read_snapshots,
    run_to_end,
    wait_until,
)


def test_tennis_with_a_restart_halfway_matches_the_reference(
    broker, topic, tmp_path, data, reference
):
    lines = gzip.decompress((data / "tennis.jsonl.gz").read_bytes()).splitlines()
    half = len(lines) // 2
    create_topics(Connection(broker), {topic: {}}, partitions=3)
    peer.produce_values(broker, topic, lines[:half], compression_type="lz4")
    with ServiceInstance(broker, topic, tmp_path) as instance:
        wait_until(lambda: instance.scrape_metrics().get("events_total"))
        instance.process.terminate()
        assert instance.process.wait() == 0, instance.log.read_text()
    before = read_snapshots(broker, topic)[-1]
    assert 0 < before["events"] <= half

    peer.produce_values(broker, topic, lines[half:])
    run_to_end(broker, topic, instance.state_dir)

    with SnapshotReader(broker, topic) as reader:
        snapshot = reader.latest(timeout=60)
    assert snapshot.events == len(lines) == 912_526
    assert snapshot.convergence.converged
    scores = dict(zip(snapshot.items, snapshot.scores, strict=True))
    assert scores == pytest.approx(reference.fit(map(orjson.loads, lines)), abs=1e-5)
    versions = [message["version"] for message in read_snapshots(broker, topic)]
    assert versions == sorted(set(versions))
    assert versions[-1] == snapshot.version > before["version"]


def test_only_committed_records_count_in_every_codec(broker, topic, tmp_path):
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    for codec in ("none", "gzip", "snappy", "lz4", "zstd"):
        writer = peer.create_producer(broker, transactional=True, compression_type=codec)
        committed = [encode_pair("a", "b")] * 60 + [encode_pair("b", "a")] * 20
        for values, end_transaction in (
            ([encode_pair("aborted", "a")] * 50, writer.abort_transaction),
            (committed, writer.commit_transaction),
            ([b"aborted and invalid"], writer.abort_transaction),
        ):
            writer.begin_transaction()
            for value in values:
                writer.produce(topic, value)
            peer.flush_producer(writer, topic)
            end_transaction(30)

    run_to_end(broker, topic, tmp_path, prior=1e-6)  # ends although the last offset is a marker

    last = read_snapshots(broker, topic)[-1]
    best, worst = last["items"]
    assert (last["events"], best["item"], worst["item"]) == (400, "a", "b")
    assert best["score"] - worst["score"] == pytest.approx(math.log(3), abs=1e-5)
    assert peer.consume_messages(broker, f"{topic}.dead") == []
    group = peer.get_committed_offsets(broker, f"streamrank.{topic}.snapshots", topic, 1)
    assert group == {0: last["offsets"][topic]["0"]}


def test_invalid_records_go_unchanged_to_the_dead_letter_topic_once(broker, topic, tmp_path):
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    records = [
        (None, encode_pair("a", "b"), []),
        (b"key", b'{"winner": "a"', [("trace", b"\xff")]),
        (None, None, []),
        (None, b'{"winner": "a\0", "loser": "b"}', []),
        (None, b"[%s,%s]" % (encode_pair("a", "b"), encode_pair("c", "c")), []),
        (None, b"x" * 5_000_000, []),
        (None, encode_pair("b", "a"), []),
    ]
    writer = peer.create_producer(broker, compression_type="zstd", message_max_bytes=10**7)
    for key, value, headers in records:
        writer.produce(topic, value, key, headers=headers)
    peer.flush_producer(writer, topic)

    run_to_end(broker, topic, tmp_path)
    run_to_end(broker, topic, tmp_path)

    assert read_snapshots(broker, topic)[-1]["events"] == 3
    dead_records = peer.consume_messages(broker, f"{topic}.dead")
    headers = [dict(record.headers()) for record in dead_records]
    assert [int(fields["__connect.errors.offset"]) for fields in headers] == [1, 2, 3, 4, 5]
    assert all(fields["__connect.errors.exception.message"] for fields in headers)
    assert headers[0]["trace"] == b"\xff"
    assert [(m.key(), m.value()) for m in dead_records[:3]] == [r[:2] for r in records[1:4]]
    assert dead_records[3].value() == encode_pair("c", "c")
    assert records[5][1].startswith(dead_records[4].value())


def test_a_live_service_converges_checkpoints_and_survives_a_kill(broker, topic, tmp_path):
    with ServiceInstance(broker, topic, tmp_path, "--checkpoint-interval", "50ms") as instance:
        instance.wait_for_metrics(ready=1)
        peer.produce_values(broker, topic, [encode_pair(i, i + 1) for i in range(500)])
        with SnapshotReader(broker, topic) as reader:
            next(s for s in reader if s.events == 500 and s.convergence.converged)
        assert instance.wait_for_metrics(state_copies_total=1)["lag_records"] == 0
    peer.produce_values(broker, topic, [encode_pair(1, 0)])
    with instance:
        assert instance.wait_for_metrics(board_events=501)["records_total"] < 501
        instance.process.send_signal(signal.SIGINT)
        assert instance.process.wait() == 0
    assert read_snapshots(broker, topic)[-1]["events"] == 501

    with Connection(broker).create_admin() as admin:
        described = admin.describe_topics([f"{topic}.{end}" for end in ("snapshots", "weights")])
    assert [len(fields["partitions"]) for fields in described] == [1, 1]
    assert peer.get_topic_setting(broker, f"{topic}.snapshots", "cleanup.policy") == "compact"
    assert peer.get_topic_setting(broker, f"{topic}.weights", "cleanup.policy") == "compact"
    assert peer.get_topic_setting(broker, f"{topic}.state", "cleanup.policy") == "compact"
    assert peer.get_topic_setting(broker, f"{topic}.dead", "cleanup.policy") == "delete"


def test_a_round_is_published_whole_or_not_at_all(broker, topic):
    connection = Connection(broker, {"compression.type": "none"})
    topics = {"snapshots": f"{topic}.snapshots", "dead": f"{topic}.dead"}
    create_topics(
        connection, {topics["dead"]: {"max.message.bytes": "200"}, topics["snapshots"]: {}}
    )
    first, second, third = (KafkaSink(connection, topics, topic, 10**6) for _ in range(3))
    first.fence_producers()
    with pytest.raises(BrokerError, match="could not publish"):
        first.write([Message("snapshots", b"k", b"lost"), Message("dead", None, b"x" * 999)], {})
    first.close()

    second.fence_producers()
    third.fence_producers()
    with pytest.raises(BrokerError, match="could not publish"):
        second.write([Message("snapshots", b"k", b"fenced")], {})
    third.write([Message("snapshots", b"k", b"kept")], {})
    second.close()
    third.close()
    wait_until(lambda: peer.consume_messages(broker, topics["snapshots"]))
    assert [m.value() for m in peer.consume_messages(broker, topics["snapshots"])] == [b"kept"]


def test_a_topic_that_cannot_be_ranked_is_rejected(broker, topic, tmp_path):
    with pytest.raises(StreamrankError, match="does not exist"):
        run_to_end(broker, topic, tmp_path)
    with pytest.raises(StreamrankError, match="names of their own"):
        run_to_end(broker, topic, tmp_path, dead_topic=topic)


def test_a_backlog_decoded_ahead_gives_the_same_counts_and_dead_letters(broker, topic, tmp_path):
    create_topics(Connection(broker), {topic: {}}, partitions=2)
    values = [encode_pair(f"item {n % 89}", f"opponent {n % 97}") for n in range(120_000)]
    invalid_values = {
        7: b'{"winner": "half',
        30_000: b'{"winner": "a", "loser": "a"}',
        50_001: b'{"items": ["a", "b"], "winner": null}',  # only its board can reject this
        90_000: b'{"winner": "a", "loser": "b", "note": "%s"}' % (b"x" * 2000),
    }
    for index, value in invalid_values.items():
        values[index] = value
    values[70_000] = b'[{"winner":"item 0","loser":"opponent 0"},{"winner":"in an array"}]'
    peer.produce_values(broker, topic, values)

    run_to_end(broker, topic, tmp_path, max_record_bytes=1000)

    dead_records = [record.value() for record in peer.consume_messages(broker, f"{topic}.dead")]
    assert sorted(dead_records) == sorted([*invalid_values.values(), b'{"winner":"in an array"}'])
    values[70_000] = encode_pair("item 0", "opponent 0")
    expected = fit(
        [orjson.loads(value) for index, value in enumerate(values) if index not in invalid_values]
    )
    last = read_snapshots(broker, topic)[-1]
    assert last["events"] == expected.events
    scores = {row["item"]: row["score"] for row in last["items"]}
    expected_scores = dict(zip(expected.items, expected.scores, strict=True))
    assert scores == pytest.approx(expected_scores, abs=1e-5)
