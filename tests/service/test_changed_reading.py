"""A replay after the schemas or the mapping have changed, and a join's added partition."""

import time
from contextlib import closing

import pytest

from streamrank.common.errors import StreamrankError
from streamrank.kafka.client import Connection
from streamrank.kafka.fetch.source import KafkaSource
from tests.kafka import peer
from tests.schema_registry import support
from tests.service.instances import encode_pair, read_dead_letters, run_in_thread, run_to_end
from tests.service.test_recovery import read_comparisons

pytestmark = pytest.mark.usefixtures("single_partition_topic")


def run_without_checkpoint(broker, topic, state_dir, record_count, **flags):
    with run_in_thread(broker, topic, state_dir, durable=False, **flags) as (status, wait):
        wait(lambda: status.view().ingest_stats.records == record_count)


@pytest.mark.parametrize("repeat_count", [1, 5000], ids=["inline", "decoded ahead"])
def test_a_replay_rejects_a_schema_id_that_was_registered_later(
    broker, topic, tmp_path, repeat_count
):
    with support.run_scripted_registry() as registry:
        flags = {"schema_registry_url": registry.url}
        known = registry.add_schema({}, "JSON") + encode_pair("a", "b")
        unknown = support.encode_frame(2) + encode_pair("c", "d")
        peer.produce_values(broker, topic, [known] * repeat_count + [unknown, known, unknown])
        run_without_checkpoint(broker, topic, tmp_path, repeat_count + 3, **flags)
        registry.add_schema({}, "JSON")
        peer.produce_values(broker, topic, [unknown])

        schema = registry.schemas.pop("/schemas/ids/1")  # a counted record must not be rejected
        with run_in_thread(broker, topic, tmp_path, **flags) as (status, wait):
            wait(lambda: status.decoder_paused)
            registry.schemas["/schemas/ids/1"] = schema
            wait(lambda: status.view().ingest_stats.records == repeat_count + 4)

    expected = {"a": repeat_count + 1, "b": repeat_count + 1, "c": 1, "d": 1}
    assert read_comparisons(broker, topic) == expected
    assert read_dead_letters(broker, topic) == [(0, repeat_count), (0, repeat_count + 2)]


def test_a_mapping_can_change_only_after_a_clean_stop(broker, topic, tmp_path):
    values = [encode_pair("a", "b", type="x"), encode_pair("c", "d", type="y")]
    old, new = {"where": {"type": "x"}}, {"where": {"type": "y"}}
    peer.produce_values(broker, topic, values)
    run_without_checkpoint(broker, topic, tmp_path, 2, **old)
    with pytest.raises(StreamrankError, match=f"read with another mapping of {topic}"):
        run_to_end(broker, topic, tmp_path, **new)

    run_to_end(broker, topic, tmp_path, **old)
    peer.produce_values(broker, topic, values * 2)
    run_without_checkpoint(broker, topic, tmp_path, 4, **new)
    run_to_end(broker, topic, tmp_path, **new)
    assert read_comparisons(broker, topic) == {"a": 1, "b": 1, "c": 2, "d": 2}


def test_an_added_partition_is_active_before_any_later_record_and_then_idle(broker, topic):
    connection, producer = Connection(broker), peer.create_producer(broker)
    with closing(KafkaSource(connection, topic, 100, 0, tracks_activity=True)) as source:
        source.seek({})
        source.read(0.1)
        with closing(connection.create_admin()) as admin:
            admin.create_partitions({topic: 2})
            admin.wait_for_topics([topic])
        producer.produce(topic, b"later", partition=0)
        peer.flush_producer(producer, topic)
        observed, deadline = [], time.monotonic() + 60
        while (1, False) not in observed:
            assert time.monotonic() < deadline, observed
            observed += [(records.partition, records.is_active) for records in source.read(0.1)]
    assert observed.index((1, True)) < observed.index((0, None))
