"""Publishes each round of messages in one Kafka transaction."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from kafka import TopicPartition
from kafka.errors import KafkaError, KafkaTimeoutError
from kafka.serializer import Serializer
from kafka.structs import OffsetAndMetadata

from streamrank.common.array_types import Ints
from streamrank.common.errors import OptionError
from streamrank.formats.messages import Message
from streamrank.kafka import client, client_internals
from streamrank.kafka.bulk_producer import BatchDeliveries, send_messages
from streamrank.kafka.client import BrokerError, Connection, translate_errors
from streamrank.kafka.throttling import get_clock, wait_for_delivery
from streamrank.kafka.timestamps import TimestampRange

StateRecord = tuple[bytes, bytes | None]  # the key and value of a record of the state topic

STEP_TIMEOUT_SECONDS = 30.0  # per step of a transaction, excluding throttled time
STALL_SECONDS = 30.0  # a transaction that is open for longer makes the published output stale

# A round is one transaction, of at most producer_byte_rate * timeout bytes. A long timeout
# does not delay a takeover, because fencing aborts the open transaction.
MAX_TRANSACTION_TIMEOUT_MS = 900_000  # the broker's default transaction.max.timeout.ms
# While a round's messages are added. Without it, a request carries only a few of them.
_ROUND_LINGER_MS = 50
_MIN_BULK_MESSAGES = 64  # fewer dead letters are sent one by one, which needs no kernel
_FALLBACK_TRANSACTION_TIMEOUT_MS = 60_000  # if the broker's limit is lower and cannot be read

_RECORD_OVERHEAD_BYTES = 1024  # added to a message by its record and batch headers
_DEFAULT_BATCH_BYTES = 1 << 20  # the broker's default max.message.bytes

# A segment is compacted only once it is closed, and new readers must read the active one.
_COMPACTED = {
    "cleanup.policy": "compact",
    "segment.bytes": str(64 << 20),
    "min.cleanable.dirty.ratio": "0.1",
}
_CONFIGS = {
    "snapshots": _COMPACTED,
    "weights": _COMPACTED,
    "dead": {},
    # Every round writes a tombstone that no reader needs, so delete them early.
    "state": _COMPACTED | {"delete.retention.ms": "600000"},
}


def build_topic_configs(topics: Mapping[str, str], max_bytes: int) -> dict[str, dict[str, str]]:
    """Return the configuration of each output topic. `topics` maps streams to topic names."""
    limit = _compute_batch_limit(max_bytes)
    size_config = {"max.message.bytes": str(limit)} if limit > _DEFAULT_BATCH_BYTES else {}
    return {name: _CONFIGS[stream] | size_config for stream, name in topics.items()}


def _compute_batch_limit(max_bytes: int) -> int:
    return max(max_bytes + _RECORD_OVERHEAD_BYTES, _DEFAULT_BATCH_BYTES)


class TupleSerializer(Serializer):  # type: ignore[misc]
    """Unwraps a 1-tuple, because `send` rejects a dead letter with a null key and value."""

    def serialize(self, topic: str, headers: object, value: tuple[bytes | None]) -> bytes | None:
        return value[0]


@dataclass
class PublishStatus:
    """Shared by the successive sinks of a service, so that a reconnect does not hide a failure."""

    failed: bool = False  # the last transaction failed
    start_time: float | None = None  # of the open transaction, on the monotonic clock


class KafkaSink:
    """Writes transactions. After an error the outcome is unknown: close the sink, and read the
    state topic.

    A message keeps its `timestamp_ms` only within its stream's entry in `timestamp_ranges`.
    """

    def __init__(
        self,
        connection: Connection,
        topics: Mapping[str, str],
        group: str,
        max_bytes: int,
        *,
        timestamp_ranges: Mapping[str, TimestampRange] | None = None,
        max_timeout_ms: int | None = None,
        status: PublishStatus | None = None,
    ) -> None:
        self.connection = connection
        self._timestamp_ranges = timestamp_ranges or {}
        self._timeout_ms = min(
            max_timeout_ms or MAX_TRANSACTION_TIMEOUT_MS, MAX_TRANSACTION_TIMEOUT_MS
        )
        self._status = status or PublishStatus()
        self.topics = topics
        self._group = group
        self._committed: dict[TopicPartition, OffsetAndMetadata] = {}
        self._producer: Any = None  # created lazily: an unused producer busy-polls
        self._closed = False
        self._create_producer = partial(
            connection.create_producer,
            transactional_id=group,
            value_serializer=TupleSerializer(),
            compression_type="lz4",
            batch_size=256 << 10,
            max_request_size=_compute_batch_limit(max_bytes),
            max_block_ms=int(STEP_TIMEOUT_SECONDS * 1000),
            delivery_timeout_ms=client.NO_DELIVERY_TIMEOUT_MS,
            retry_backoff_ms=20,  # a transaction often has to wait for the previous one's markers
        )

    @property
    def stalled(self) -> bool:
        """Whether the last transaction failed, or the open one is older than `STALL_SECONDS`."""
        start_time = self._status.start_time
        is_overdue = start_time is not None and time.monotonic() - start_time > STALL_SECONDS
        return is_overdue or self._status.failed

    @property
    def throttled(self) -> bool:
        """Whether a quota limits the output now, so that rounds should be small."""
        return self._producer is not None and get_clock(self._producer).recently_throttled

    def fence_producers(self) -> None:
        """Resolve the group's open transaction, if any, and fence all earlier producers."""
        with translate_errors(f"start transactions as {self._group}"):
            for timeout_ms in (self._timeout_ms, _FALLBACK_TRANSACTION_TIMEOUT_MS):
                self._producer = self._create_producer(transaction_timeout_ms=timeout_ms)
                if self._closed:  # closed concurrently by another thread
                    return self.close()
                client_internals.request_topic_metadata(self._producer, self.topics.values())
                if self._init_transactions():
                    break
                client_internals.force_close(self._producer)
            else:
                raise OptionError(
                    "the broker rejected the Kafka setting transaction.timeout.ms: set it to at "
                    "most the broker's transaction.max.timeout.ms"
                )
            for topic in self.topics.values():
                self._producer.partitions_for(topic)  # in `send`, a throttle could time this out

    def write(
        self,
        messages: Sequence[Message],
        offsets: Mapping[str, Mapping[int, int]],
        state_records: Sequence[StateRecord] = (),
        verify: Callable[[], object] | None = None,
    ) -> int:
        """Commit `messages`, the state topic records, and the group's `offsets`.

        Only lag monitors read the group's offsets. `verify` may raise to prevent the commit.
        Returns the offset of the last record.
        """
        positions = {
            TopicPartition(topic, partition): OffsetAndMetadata(offset, "", -1)
            for topic, partitions in offsets.items()
            for partition, offset in partitions.items()
        }
        producer, last_offset, timeout = self._producer, -1, STEP_TIMEOUT_SECONDS
        with self._track_transaction(), translate_errors(f"publish to {self.topics['snapshots']}"):
            producer.begin_transaction()
            dead_letters = [message for message in messages if message.stream == "dead"]
            bulk_deliveries: list[BatchDeliveries] = []
            if len(dead_letters) >= _MIN_BULK_MESSAGES:
                timestamps = self._select_timestamps("dead", dead_letters)
                bulk_deliveries = send_messages(
                    producer, self.topics["dead"], dead_letters, timestamps
                )
                messages = [message for message in messages if message.stream != "dead"]
            with client_internals.extend_linger(producer, _ROUND_LINGER_MS):
                deliveries = [self._send_message(message) for message in messages]
            deliveries += [
                producer.send(self.topics["state"], (value,), key, partition=0)
                for key, value in state_records
            ]
            if verify:
                verify()
            # A commit succeeds even after a send has expired, so check each delivery first.
            for delivery in chain(*bulk_deliveries, deliveries):
                last_offset = wait_for_delivery(producer, delivery, timeout).offset
            if positions != self._committed:
                client_internals.send_offsets(producer, positions, self._group, timeout)
            client_internals.commit_transaction(producer, timeout)
        self._committed = positions
        return last_offset

    def close(self) -> None:
        """Stop the producer. The next fence, or the timeout, aborts an open transaction."""
        self._closed = True
        if self._producer:
            client_internals.force_close(self._producer)

    def _init_transactions(self) -> bool:
        """Initialize transactions. Return False if the broker rejects their timeout."""
        try:
            self._producer.init_transactions()
        except KafkaTimeoutError as error:
            raise BrokerError(
                f"no transaction coordinator answered for {self._group}: the broker settings "
                "transaction.state.log.replication.factor and transaction.state.log.min.isr must "
                "not exceed the number of live brokers"
            ) from error
        except KafkaError as error:
            if "InvalidTransactionTimeoutError" not in str(error):  # the library drops the type
                raise
            return False
        return True

    @contextmanager
    def _track_transaction(self) -> Iterator[None]:
        status = self._status
        start_time = status.start_time = time.monotonic()
        try:
            yield
        except BrokerError as error:
            status.failed = True
            timeout_ms = self._producer.config["transaction_timeout_ms"]
            if self.throttled and time.monotonic() - start_time > timeout_ms / 1000:
                raise BrokerError(
                    f"{error}. The throttled transaction exceeded transaction.timeout.ms="
                    f"{timeout_ms}: raise it, or the quota producer_byte_rate"
                ) from error
            raise
        else:
            status.failed = False
        finally:
            status.start_time = None

    def _send_message(self, message: Message) -> Any:
        # The client cannot write a header whose value is null; send an empty value instead.
        headers = [(name, value or b"") for name, value in message.headers]
        topic = self.topics[message.stream]
        timestamp_ms = message.timestamp_ms
        if timestamp_ms is not None:
            timestamp_ms = self._select_timestamps(message.stream, [message]).item()
        value = (message.value,)
        return self._producer.send(topic, value, message.key, headers, timestamp_ms=timestamp_ms)

    def _select_timestamps(self, stream: str, messages: Sequence[Message]) -> Ints:
        """Return each `timestamp_ms` that the topic accepts, and the current time otherwise."""
        now_ms, valid_range = (
            time.time() * 1000,
            self._timestamp_ranges.get(stream, TimestampRange()),
        )
        requested = [-1 if m.timestamp_ms is None else m.timestamp_ms for m in messages]
        timestamps = np.array(requested, np.int64)
        return np.where(valid_range.contains_timestamp(timestamps, now_ms), timestamps, int(now_ms))
