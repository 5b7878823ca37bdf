"""Sends dead letters back to their input topics, each at most once.

Each transaction writes its records, and their identities to the compacted topic `DEAD.replayed`.
All runs share one transactional id, so a run fences any earlier one before it reads that topic.
It also lists the copies' offsets there, for a later generation to skip; see `replayed_copies`.
The state topic is only read: an open transaction there would hide rounds from a new leader.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing
from enum import Enum, auto
from typing import Any

import orjson
from kafka import errors

from streamrank.common.errors import StreamrankError
from streamrank.formats.dead_letter_parsing import IDENTITY_BYTES, DeadLetter, parse_dead_letter
from streamrank.formats.records import Record
from streamrank.kafka import client, client_internals, replayed_copies
from streamrank.kafka.changelog.state_topic import StateTopic
from streamrank.kafka.client import BrokerError, Connection, translate_errors
from streamrank.kafka.sink import STEP_TIMEOUT_SECONDS, TupleSerializer
from streamrank.kafka.throttling import wait_for_delivery
from streamrank.kafka.topic_scan import scan_topic

_MAX_TRANSACTION_RECORDS, _MAX_TRANSACTION_BYTES = 2000, 4 << 20
_MAX_REQUEST_BYTES = 100 << 20  # the broker's default; it enforces each topic's own limit
_FENCING_ERRORS = errors.ProducerFencedError, errors.InvalidProducerEpochError


class ReplayOutcome(Enum):
    SENT = auto()  # in a dry run: would be sent
    ALREADY_SENT = auto()
    TRUNCATED = auto()
    EARLIER_GENERATION = auto()  # the current generation reads the original itself
    OTHER_TOPIC = auto()  # its topic is not an input


def replay_dead_letters(
    connection: Connection,
    dead_topic: str,
    state_topic: str,
    input_topics: Collection[str],
    is_selected: Callable[[DeadLetter], bool],
    dry_run: bool,
) -> Iterator[tuple[DeadLetter, ReplayOutcome]]:
    """Yield each selected dead letter with its outcome. SENT follows the commit of its record."""
    replayed_topic, existing_topics = (
        replayed_copies.get_replayed_topic(dead_topic),
        client.list_topics(connection),
    )
    if dead_topic not in existing_topics:
        raise StreamrankError(f"topic {dead_topic!r} does not exist: check --topic, --dead-topic")
    if state_topic not in existing_topics:
        raise StreamrankError(f"topic {state_topic!r} does not exist: check --state-topic")
    with ExitStack() as stack, translate_errors(f"replay {dead_topic}"):
        state = stack.enter_context(closing(StateTopic(connection, state_topic)))
        generation, producer = _read_generation(state), None
        if not dry_run:
            client.create_topics(connection, {replayed_topic: {"cleanup.policy": "compact"}}, 1)
            producer = _create_producer(connection, f"streamrank.{replayed_topic}")
            stack.callback(client_internals.force_close, producer)
            producer.init_transactions()
        sent_identities = set()
        if producer or replayed_topic in existing_topics:
            sent_identities = _read_identities(connection, replayed_topic)
        batch: list[DeadLetter] = []
        batch_bytes = 0

        def flush_batch() -> Iterator[tuple[DeadLetter, ReplayOutcome]]:
            if producer and batch:
                if _read_generation(state) != generation:
                    raise StreamrankError("--generation has been raised: run replay-dead again")
                _commit_batch(producer, batch, replayed_topic)
            yield from ((letter, ReplayOutcome.SENT) for letter in batch)
            batch.clear()

        for letter, size in _read_dead_letters(connection, dead_topic):
            if not is_selected(letter):
                continue
            if letter.generation < generation:
                yield letter, ReplayOutcome.EARLIER_GENERATION
            elif letter.is_truncated:
                yield letter, ReplayOutcome.TRUNCATED
            elif letter.topic not in input_topics:
                yield letter, ReplayOutcome.OTHER_TOPIC
            elif letter.identity in sent_identities:
                yield letter, ReplayOutcome.ALREADY_SENT
            else:
                sent_identities.add(letter.identity)
                batch.append(letter)
                batch_bytes += size
                if len(batch) >= _MAX_TRANSACTION_RECORDS or batch_bytes >= _MAX_TRANSACTION_BYTES:
                    yield from flush_batch()
                    batch_bytes = 0
        yield from flush_batch()


def _read_generation(state: StateTopic) -> int:
    if progress := state.find_last_progress(state.get_end_offset()):
        return progress.generation
    raise StreamrankError(f"topic {state.name!r} has no progress record: start the service first")


def _create_producer(connection: Connection, transactional_id: str) -> Any:
    return connection.create_producer(
        transactional_id=transactional_id,
        value_serializer=TupleSerializer(),
        compression_type="lz4",
        max_request_size=_MAX_REQUEST_BYTES,
        delivery_timeout_ms=client.NO_DELIVERY_TIMEOUT_MS,
        retry_backoff_ms=20,
    )


def _read_identities(connection: Connection, replayed_topic: str) -> set[bytes]:
    return {
        record.value[start : start + IDENTITY_BYTES]
        for record in scan_topic(connection, replayed_topic)
        if not (record.key or b"").startswith(replayed_copies.COPIES_KEY_PREFIX)
        for start in range(0, len(record.value or b""), IDENTITY_BYTES)
    }


def _read_dead_letters(connection: Connection, topic: str) -> Iterator[tuple[DeadLetter, int]]:
    """Yield each dead letter with its size in bytes. Other programs' records are ignored."""
    for stored in scan_topic(connection, topic):
        record = Record(stored.key, stored.value, tuple(stored.headers), stored.timestamp)
        if letter := parse_dead_letter(record, f"{stored.partition}:{stored.offset}"):
            fields = stored.key, stored.value, *(value for _, value in stored.headers)
            yield letter, sum(len(field or b"") for field in fields)


def _commit_batch(producer: Any, batch: list[DeadLetter], replayed_topic: str) -> None:
    action = f"record the replay in {replayed_topic}"
    try:
        producer.begin_transaction()
        identities = b"".join(letter.identity for letter in batch)
        delivery = producer.send(replayed_topic, (identities,), batch[0].identity, partition=0)
        wait_for_delivery(producer, delivery, STEP_TIMEOUT_SECONDS)
        action = "send the dead letters to their input"
        deliveries = [_send_record(producer, letter) for letter in batch]
        copies = [
            _describe_copy(letter, wait_for_delivery(producer, delivery, STEP_TIMEOUT_SECONDS))
            for letter, delivery in zip(batch, deliveries, strict=True)
        ]
        key = replayed_copies.COPIES_KEY_PREFIX + batch[0].identity.hex().encode()
        value = orjson.dumps(copies, default=tuple)
        delivery = producer.send(replayed_topic, (value,), key, partition=0)
        wait_for_delivery(producer, delivery, STEP_TIMEOUT_SECONDS)
        client_internals.commit_transaction(producer, STEP_TIMEOUT_SECONDS)
    except errors.KafkaError as error:
        if any(error_type.__name__ in repr(error) for error_type in _FENCING_ERRORS):
            raise BrokerError("another replay-dead has started, so this one stops") from error
        # An open transaction would block the input's readers until it times out.
        client_internals.abort_transaction(producer, STEP_TIMEOUT_SECONDS)
        raise BrokerError(
            f"could not {action}: {error}. The failed transaction starts at offset "
            f"{batch[0].offset} of {batch[0].topic}, partition {batch[0].partition}. Running "
            "replay-dead again sends nothing twice"
        ) from error


def _describe_copy(letter: DeadLetter, metadata: Any) -> replayed_copies.ReplayedCopy:
    position = letter.topic, letter.partition, metadata.offset
    checksum = replayed_copies.compute_value_checksum(letter.record.value)
    return replayed_copies.ReplayedCopy(
        *position, letter.offset, letter.generation, metadata.timestamp, checksum
    )


def _send_record(producer: Any, letter: DeadLetter) -> Any:
    record = letter.record
    headers = [(name, value or b"") for name, value in record.headers]
    fields = (record.value,), record.key, headers, letter.partition, record.timestamp_ms
    return producer.send(letter.topic, *fields)
