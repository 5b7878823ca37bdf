"""Adds whole record batches to kafka-python's private queue, since `send` costs 40 µs a record.

The library still assigns sequence numbers, compresses, retries and splits the batches.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from kafka import KafkaProducer, TopicPartition
from kafka.errors import IllegalStateError
from kafka.partitioner.default import murmur2
from kafka.producer.future import FutureRecordMetadata
from kafka.producer.producer_batch import ProducerBatch
from kafka.record.memory_records import MemoryRecordsBuilder

from streamrank.common.array_types import Ints
from streamrank.formats.messages import Message
from streamrank.kafka.record_batches import EncodedBatch, encode_batches


class BatchDeliveries:
    """The futures of a batch's records, which the library requests only to split the batch."""

    def __init__(self, batch: Any, record_count: int) -> None:
        self._result, self._record_count = batch.produce_future, record_count
        self._futures = [self._create_future(0)]

    def __len__(self) -> int:
        return self._record_count

    def __getitem__(self, index: int) -> Any:
        self._futures += map(self._create_future, range(len(self._futures), index + 1))
        return self._futures[index]

    def __iter__(self) -> Iterator[Any]:
        """Yield the futures that cover all records. Wait for each before taking the next."""
        return iter(self._futures)

    def _create_future(self, index: int) -> Any:
        return FutureRecordMetadata(self._result, index, None, None, -1, -1, -1)


def send_messages(
    producer: KafkaProducer, topic: str, messages: Sequence[Message], timestamps: Ints
) -> list[BatchDeliveries]:
    """Add `messages` to the open transaction, which must not also `send` to `topic`."""
    deliveries, batch_bytes = [], producer.config["batch_size"]
    for partition, rows in _assign_partitions(producer, topic, messages).items():
        selected = messages if len(rows) == len(messages) else [messages[row] for row in rows]
        for encoded in encode_batches(selected, timestamps[rows], batch_bytes):
            deliveries.append(_enqueue_batch(producer, TopicPartition(topic, partition), encoded))
    return deliveries


def _assign_partitions(
    producer: KafkaProducer, topic: str, messages: Sequence[Message]
) -> dict[int, list[int]]:
    """Return each partition's message indices. Keys are hashed as by the default partitioner."""
    partitions = sorted(producer.partitions_for(topic))
    if len(partitions) == 1:
        return {partitions[0]: list(range(len(messages)))}

    @cache
    def select_partition(key: bytes | None) -> int:
        if key is None:
            available = list(producer._metadata.available_partitions_for_topic(topic))
            return int(random.choice(available or partitions))
        return int(partitions[(murmur2(key) & 0x7FFFFFFF) % len(partitions)])

    rows = defaultdict(list)
    for row, message in enumerate(messages):
        rows[select_partition(message.key)].append(row)
    return rows


def _enqueue_batch(
    producer: KafkaProducer, partition: TopicPartition, encoded: EncodedBatch
) -> BatchDeliveries:
    accumulator, record_count = producer._accumulator, len(encoded.timestamps)
    if record_count == 1:
        producer._ensure_valid_record_size(len(encoded.data))
    records = MemoryRecordsBuilder(2, accumulator.config["compression_attrs"], 0)
    builder = records._builder
    builder._buffer += encoded.data
    builder._first_timestamp = int(encoded.timestamps[0])
    builder._max_timestamp = int(encoded.timestamps.max())
    builder._num_records, builder._last_offset = record_count, record_count - 1
    records.skip(record_count)
    batch = ProducerBatch(partition, records)
    deliveries = batch._record_futures = BatchDeliveries(batch, record_count)
    producer._transaction_manager.maybe_add_partition_to_transaction(partition)
    accumulator._appends_in_progress.increment()  # so that an abort waits for this batch
    try:
        with accumulator._tp_lock(partition):
            if producer._closed or accumulator._closed:
                raise IllegalStateError("the producer is closed")
            accumulator._batches[partition].append(batch)
            accumulator._incomplete.add(batch)
    finally:
        accumulator._appends_in_progress.decrement()
    producer._sender.wakeup()
    return deliveries
