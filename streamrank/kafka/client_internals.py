"""Producer operations that need kafka-python's private attributes, such as timed commits."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from kafka import KafkaProducer
from kafka.errors import KafkaError

from streamrank.kafka.throttling import wait_for_response


def request_topic_metadata(producer: KafkaProducer, topics: Iterable[str]) -> None:
    """Start one metadata request for all `topics`. Separate ones each wait retry.backoff.ms."""
    for topic in topics:
        producer._sender.add_topic(topic)


@contextmanager
def extend_linger(producer: KafkaProducer, linger_ms: int) -> Iterator[None]:
    """Raise `linger_ms` within the block. The batches that remain are sent at its end."""
    config = producer._accumulator.config
    previous = config["linger_ms"]
    config["linger_ms"] = max(previous, linger_ms)
    try:
        yield
    finally:
        config["linger_ms"] = previous
        producer._sender.wakeup()


def send_offsets(
    producer: KafkaProducer, offsets: Mapping[Any, Any], group: str, timeout: float
) -> None:
    """Run `send_offsets_to_transaction` with a `timeout` in seconds, which the library lacks."""
    pending = producer._transaction_manager.send_offsets_to_transaction(offsets, group)
    _wait_for_result(producer, pending, timeout)


def commit_transaction(producer: KafkaProducer, timeout: float) -> None:
    """Run `commit_transaction` with a `timeout` in seconds, which the library lacks."""
    _wait_for_result(producer, producer._transaction_manager.begin_commit(), timeout)


def abort_transaction(producer: KafkaProducer, timeout: float) -> None:
    """Try to abort within `timeout` seconds. After a failure, the broker's timeout aborts."""
    with suppress(KafkaError):
        _wait_for_result(producer, producer._transaction_manager.begin_abort(), timeout)


def _wait_for_result(producer: KafkaProducer, pending: Any, timeout: float) -> None:
    producer._sender.wakeup()
    wait_for_response(producer, lambda seconds: pending.wait(seconds * 1000), timeout)


def force_close(producer: KafkaProducer) -> None:
    """Stop the sender thread without flushing. `close` leaves it running if a flush fails."""
    producer._unregister_cleanup()
    producer._closed = True
    producer._sender.force_close()
