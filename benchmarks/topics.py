"""Kafka topics and consumers shared by the benchmarks."""

import time
import uuid
from contextlib import closing, contextmanager

import confluent_kafka
from kafka import TopicPartition

from streamrank.kafka.client import Connection, create_topics


@contextmanager
def create_temporary_topic(broker, prefix, config=None, partitions=1):
    """Yield a new topic. On exit, delete all topics that start with its name."""
    topic = f"{prefix}-{uuid.uuid4().hex[:8]}"
    create_topics(Connection(broker), {topic: config or {}}, partitions=partitions)
    try:
        yield topic
    finally:
        with closing(Connection(broker).create_admin()) as admin:
            admin.delete_topics([name for name in admin.list_topics() if name.startswith(topic)])


def wait_for_end_offset(broker, topic, offset, partition_count=1):
    """Wait until the end offsets of the partitions add up to `offset`."""
    partitions = [TopicPartition(topic, index) for index in range(partition_count)]
    with closing(Connection(broker).create_consumer()) as consumer:
        while sum(consumer.end_offsets(partitions).values()) < offset:
            time.sleep(0.2)


def create_consumer(broker, topic, offset, overrides=None, partition_count=1):
    """Create a low-latency confluent-kafka consumer, assigned to each partition at `offset`."""
    config = {"group.id": uuid.uuid4().hex, "enable.auto.commit": False, "fetch.wait.max.ms": 10}
    # With the default backoff, the consumer pauses for 1 s whenever its queue is full.
    config |= {"bootstrap.servers": broker, "fetch.queue.backoff.ms": 1, **(overrides or {})}
    consumer = confluent_kafka.Consumer(config)
    indices = range(partition_count)
    consumer.assign([confluent_kafka.TopicPartition(topic, index, offset) for index in indices])
    return consumer
