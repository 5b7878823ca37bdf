"""A schema registry outage pauses the workers, while they read and while they replay."""

from streamrank.kafka.client import Connection, create_topics
from tests.kafka import peer
from tests.schema_registry.support import PAIR_SCHEMA, run_scripted_registry
from tests.schema_registry.test_on_kafka import assert_scores_match, generate_events
from tests.service.instances import ServiceInstance, read_dead_letters, read_snapshots, wait_until


def test_no_record_is_lost_or_repeated(broker, topic, tmp_path, ray_address):
    events = generate_events()[:150]
    create_topics(Connection(broker), {topic: {}}, partitions=2)
    with run_scripted_registry() as registry:
        frame, producer = registry.add_schema(PAIR_SCHEMA), peer.create_producer(broker)
        for index, event in enumerate(events):
            value = frame + "\2{winner}\2{loser}".format(**event).encode()
            producer.produce(topic, value, partition=index % 2)
        peer.flush_producer(producer, topic)
        flags = ["--ray", ray_address, "--workers=2", "--schema-registry-url", registry.url]
        service = ServiceInstance(broker, topic, tmp_path, *flags, "--checkpoint-interval=1h")
        last_version = 0
        for run_count in (
            1,
            2,
        ):  # the first run is killed with no checkpoint, so the second replays
            registry.override = lambda _: (503, {})
            with service:
                assert not service.wait_for_metrics(decoder_paused=1).get("events_total")
                assert service.log.read_text().count("reading is paused") >= run_count
                registry.override = lambda _: None
                service.wait_for_metrics(decoder_paused=0, events_total=len(events))
                last_version = wait_until(
                    lambda after=last_version: find_version(broker, topic, len(events), after)
                )
            assert_scores_match(broker, topic, events)
    assert read_dead_letters(broker, topic) == []


def find_version(broker, topic, event_count, min_version):
    """Return the version of a converged snapshot of `event_count` events after `min_version`."""
    for snapshot in read_snapshots(broker, topic):
        is_final = snapshot["events"] == event_count and snapshot["convergence"]["converged"]
        if is_final and snapshot["version"] > min_version:
            return snapshot["version"]
    return None
