"""Reads complete snapshots from the weights topic."""

import math
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from heapq import nsmallest
from typing import Any, Self

from kafka import TopicPartition

from streamrank.common.errors import StreamrankError
from streamrank.formats.weights_assembler import WeightsAssembler
from streamrank.kafka.client import BrokerError, Connection, translate_errors
from streamrank.snapshot import Snapshot

_POLL_SECONDS = 0.1  # maximum wait of one poll or fetch


class NotPublishedError(StreamrankError, LookupError):
    """The weights topic or the board does not exist."""


class ReadTimeoutError(StreamrankError, TimeoutError):
    """No snapshot arrived before the timeout. The message names what was missing."""


class SnapshotReader:
    """Reads the snapshots that the service publishes. Not thread-safe.

    Args:
        bootstrap_servers: Kafka brokers, as "HOST:PORT,...".
        topic: The service's input topic.
        settings: Kafka client settings, under kafka-python's, Java's or librdkafka's names.
        weights_topic: The topic to read. Defaults to `topic` + ".weights".
        **keywords: More client settings, which override `settings`.

    Raises:
        StreamrankError: A setting is invalid, or no broker accepts the connection.
    """

    def __init__(
        self,
        bootstrap_servers: str,
        topic: str,
        settings: Mapping[str, object] | None = None,
        *,
        weights_topic: str | None = None,
        **keywords: object,
    ) -> None:
        self._topic = weights_topic or f"{topic}.weights"
        self._assembler = WeightsAssembler()
        self._latest_snapshots: dict[str, Snapshot] = {}
        self._polled_versions: dict[str, int] | None = None  # the versions that `poll` has returned
        # Boards with records that `poll` and iteration have not examined, in FIFO order.
        self._changed_boards: OrderedDict[str, None] = OrderedDict()
        self._last_fetch_time = -math.inf  # monotonic
        self._closed = False
        connection = Connection(bootstrap_servers, {**(settings or {}), **keywords})
        self._consumer = connection.create_consumer(
            # A pending fetch delays requests for the end offsets, so keep the wait short.
            fetch_max_wait_ms=int(_POLL_SECONDS * 1000),
            max_partition_fetch_bytes=16 << 20,
            max_poll_records=10_000,
        )

    def latest(self, board: str = "default", timeout: float | None = None) -> Snapshot:
        """Return a board's snapshot, at least as new as any published before this call.

        Args:
            board: The name of the board.
            timeout: Seconds to wait for the topic and the board to appear. With None, the call
                waits only while the topic exists and is empty.

        Raises:
            LookupError: `timeout` is None, and the topic or the board does not exist.
            TimeoutError: No complete snapshot arrived within `timeout`.
            StreamrankError: The reader is closed, Kafka failed, or the version decreased. The two
                errors above are instances of this class too.
        """
        deadline = self._catch_up(timeout)
        previous = self._latest_snapshots.get(board)
        snapshot = self._assemble_snapshot(board)
        if snapshot is previous and self._assembler.has_incomplete_version(board):
            self._read_to_end(deadline)  # compaction removed a version during the read
            snapshot = self._assemble_snapshot(board)
        while snapshot is None:
            assembler = self._assembler
            if timeout is None and not assembler.is_empty and board not in assembler.boards:
                raise NotPublishedError(self._describe_missing(board))
            if time.monotonic() >= deadline:
                raise ReadTimeoutError(f"after {timeout:g} s, {self._describe_missing(board)}")
            self._read_batch(deadline)
            snapshot = self._assemble_snapshot(board)
        return snapshot

    def boards(self, timeout: float | None = None) -> list[str]:
        """Return the sorted names of the boards that are published and not deleted.

        Args:
            timeout: Seconds to wait for the topic to appear and be read to its end.

        Raises:
            LookupError: `timeout` is None and the topic does not exist.
            TimeoutError: The topic was not read to its end within `timeout`.
        """
        self._catch_up(timeout)
        return sorted(self._assembler.boards)

    def poll(self, timeout: float | None = None) -> list[Snapshot]:
        """Return the snapshots published since the last poll, or [] after `timeout`.

        The first poll returns only the latest snapshot of each board.

        Args:
            timeout: Seconds to wait for a new snapshot. None waits indefinitely.

        Raises:
            LookupError: The topic was deleted, or `timeout` is None and it does not exist.
        """
        deadline = _compute_deadline(timeout)
        if self._polled_versions is None:
            try:
                self._catch_up(timeout)
            except ReadTimeoutError:
                return []
            self._polled_versions = {}
        snapshots = list(self._pop_changed_snapshots())
        while not snapshots:
            for record in self._fetch_records(deadline):
                self._add_record(record)
                snapshots += self._pop_changed_snapshots()
            snapshots = [new for new in snapshots if not self._assembler.is_deleted(new.board)]
            if time.monotonic() >= deadline:
                break
        return snapshots

    def __iter__(self) -> Iterator[Snapshot]:
        """Yield the newest snapshot of each changed board, until the reader is closed.

        Versions that are superseded while the loop body runs are skipped. Changed boards are
        yielded in round-robin order.
        """
        if self._polled_versions is None and not self._closed:
            self._catch_up(None)
            self._polled_versions = {}
        while not self._closed:
            if time.monotonic() - self._last_fetch_time > _POLL_SECONDS:
                # Continue through a broker outage. `_read_batch` raises permanent errors.
                with suppress(BrokerError):
                    self._catch_up(None)
                self._last_fetch_time = time.monotonic()
            if not self._changed_boards:
                self._read_batch(math.inf)
            elif (snapshot := self._pop_changed_snapshot()) is not None:
                yield snapshot

    def close(self) -> None:
        """Close the connection. Snapshots that were returned remain valid."""
        if not self._closed:
            self._closed = True
            self._consumer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _validate_version(self, board: str, version: int) -> None:
        """Raise StreamrankError if `version` is older than one that was already returned."""
        latest = self._latest_snapshots.get(board)
        polled_version = (self._polled_versions or {}).get(board, 0)
        previous_version = max(polled_version, 0 if latest is None else latest.version)
        if version < previous_version:
            raise StreamrankError(
                f"board {board!r} went back from version {previous_version} to {version}: the "
                "service's state was reset, or two services publish to one topic. Open a new reader"
            )

    def _pop_changed_snapshots(self) -> Iterator[Snapshot]:
        while self._changed_boards:
            if (snapshot := self._pop_changed_snapshot()) is not None:
                yield snapshot

    def _pop_changed_snapshot(self) -> Snapshot | None:
        """Dequeue one changed board, and return its snapshot if the version is new."""
        assert self._polled_versions is not None
        board, _ = self._changed_boards.popitem(last=False)
        snapshot = self._assembler.get_latest_snapshot(board)
        if snapshot is None or snapshot.version == self._polled_versions.get(board):
            return None
        self._validate_version(board, snapshot.version)
        self._polled_versions[board] = snapshot.version
        return snapshot

    def _assemble_snapshot(self, board: str) -> Snapshot | None:
        snapshot = self._assembler.get_latest_snapshot(board)
        if snapshot is not None:
            self._validate_version(board, snapshot.version)
            self._latest_snapshots[board] = snapshot
        return snapshot

    def _describe_missing(self, board: str) -> str:
        if self._assembler.is_deleted(board):
            return f"board {board!r} has been deleted from {self._topic}"
        boards = self._assembler.boards
        if not boards or board in boards:
            return f"{self._topic} has no complete snapshot of {board!r}: is the service running?"
        examples = ", ".join(map(repr, nsmallest(10, boards))) + (", …" if len(boards) > 10 else "")
        return f"there is no board {board!r} on {self._topic}, which has {examples}"

    def _catch_up(self, timeout: float | None) -> float:
        """Wait for the topic, read to its current end, and return the monotonic deadline."""
        deadline = _compute_deadline(timeout)
        while not self._assign_partitions():
            missing = (
                f"topic {self._topic} does not exist, or may not be read. The service creates it: "
                "check that it has started, and that `topic` is its input topic"
            )
            if timeout is None:
                raise NotPublishedError(missing)
            if time.monotonic() >= deadline:
                raise ReadTimeoutError(f"after {timeout:g} s, {missing}")
            time.sleep(_compute_wait_ms(deadline) / 1000)
        self._read_to_end(deadline)
        return deadline

    def _assign_partitions(self) -> bool:
        """Assign all partitions, new ones from their start. Return whether the topic exists."""
        if self._closed:
            raise StreamrankError("this SnapshotReader is closed")
        with translate_errors(f"look up {self._topic}"):
            partition_ids = self._consumer.partitions_for_topic(self._topic)
            partitions = {TopicPartition(self._topic, number) for number in partition_ids}
            if added := partitions - self._consumer.assignment():
                self._consumer.assign(list(partitions))
                self._consumer.seek_to_beginning(*added)
        return bool(partitions)

    def _read_to_end(self, deadline: float) -> None:
        consumer = self._consumer
        # Allow the request at least 1 s, even if the deadline has almost passed.
        max_seconds = consumer.config["request_timeout_ms"] / 1000
        timeout_ms = max(_compute_wait_ms(deadline, max_seconds), 1000)
        with translate_errors(f"read {self._topic}"):
            ends = consumer.end_offsets(list(consumer.assignment()), timeout_ms)
            # Transaction markers occupy offsets, so compare positions, not record offsets.
            while any((consumer.position(p, timeout_ms) or 0) < end for p, end in ends.items()):
                if time.monotonic() >= deadline + _POLL_SECONDS:
                    raise ReadTimeoutError(f"timed out before the end of {self._topic}")
                self._read_batch(math.inf)

    def _read_batch(self, deadline: float) -> None:
        for record in self._fetch_records(deadline):
            self._add_record(record)

    def _fetch_records(self, deadline: float) -> list[Any]:
        if not self._assign_partitions():
            raise NotPublishedError(f"topic {self._topic} has been deleted")
        with translate_errors(f"read {self._topic}"):
            fetched = self._consumer.poll(_compute_wait_ms(deadline))
        self._last_fetch_time = time.monotonic()
        return [record for records in fetched.values() for record in records]

    def _add_record(self, record: Any) -> None:
        self._changed_boards[self._assembler.add_record(record.key, record.value)] = None


def _compute_deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _compute_wait_ms(deadline: float, max_seconds: float = _POLL_SECONDS) -> int:
    return math.ceil(1000 * max(0.0, min(max_seconds, deadline - time.monotonic())))
