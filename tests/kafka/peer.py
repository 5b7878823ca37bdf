"""Produces and consumes with confluent-kafka (librdkafka), an independent client."""

import uuid
from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource


def create_producer(broker, transactional=False, **settings):
    client_config = {"bootstrap.servers": broker, "enable.idempotence": True}
    client_config["retry.backoff.ms"] = 10
    # With on-demand connections, librdkafka can stay disconnected after a broker restart.
    client_config["enable.sparse.connections"] = False
    client_config["metadata.recovery.strategy"] = "none"
    client_config["queue.buffering.max.messages"] = 0  # unlimited
    client_config |= {key.replace("_", "."): value for key, value in settings.items()}
    if transactional:
        client_config["transactional.id"] = uuid.uuid4().hex
    client = Producer(client_config)
    if transactional:
        client.init_transactions(30)
    return client


def flush_producer(client, topic):
    client.list_topics(topic, 30)  # otherwise the metadata lookup can take a second
    assert client.flush(120) == 0


def produce_values(broker, topic, values, **settings):
    client = create_producer(broker, **settings)
    client.list_topics(topic, 30)
    for value in values:
        client.produce(topic, value)
    flush_producer(client, topic)


def consume_messages(broker, topic):
    """Return every committed message of `topic`, sorted by partition and offset."""
    settings = {"bootstrap.servers": broker, "group.id": uuid.uuid4().hex, "fetch.wait.max.ms": 10}
    settings |= {"enable.auto.commit": False, "enable.partition.eof": True}
    with closing(Consumer(settings)) as consumer:
        unfinished = set(consumer.list_topics(topic, 30).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in unfinished])
        messages = []
        while unfinished:
            message = consumer.poll(30)
            if message.error():
                assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
                unfinished.discard(message.partition())
            else:
                messages.append(message)
        return sorted(messages, key=lambda message: message.partition())


def read_live_keys(broker, topic):
    """Return the keys of `topic` whose last record is not a tombstone."""
    values = {record.key().decode(): record.value() for record in consume_messages(broker, topic)}
    return {key for key, value in values.items() if value is not None}


def get_committed_offsets(broker, group, topic, partitions):
    with closing(Consumer({"bootstrap.servers": broker, "group.id": group})) as consumer:
        offsets = consumer.committed([TopicPartition(topic, n) for n in range(partitions)], 30)
        return {entry.partition: entry.offset for entry in offsets}


def get_topic_setting(broker, topic, name):
    admin = AdminClient({"bootstrap.servers": broker})
    (described,) = admin.describe_configs([ConfigResource("topic", topic)]).values()
    return described.result(30)[name].value
