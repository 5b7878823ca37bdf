"""Decides which partitions are active, and so hold back a join's event time."""

import math
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import closing, suppress

from kafka import KafkaConsumer, TopicPartition
from kafka.errors import KafkaError

from streamrank.formats.records import PartitionKey
from streamrank.kafka.fetch.positions import LOOKUP_TIMEOUT_MS, PartitionOffsets
from streamrank.kafka.partition_discovery import PartitionDiscovery

IDLE_SECONDS = 2.0  # without unread records, after which a partition is idle
_POLL_INTERVAL_SECONDS = 0.5
_MAX_RESPONSE_AGE_SECONDS = 3.0


class ActivityTracker:
    """A partition is idle only while a recent response of its leader shows no unread record.

    Fetches cannot show that: they stop while a partition is paused, the reader is blocked or a
    broker is down. So a thread polls the end offsets with `consumer`. It closes both clients.
    """

    def __init__(self, consumer: KafkaConsumer, discovery: PartitionDiscovery) -> None:
        self.discovery = discovery
        self._consumer = consumer
        self._partitions: list[PartitionKey] = []
        self._response: tuple[float, PartitionOffsets] = -math.inf, {}  # request time, end offsets
        self._unread_times: dict[PartitionKey, float] = {}  # when each last had unread records
        self._reported: dict[PartitionKey, bool] = {}
        self._closing = threading.Event()
        threading.Thread(target=self._poll_end_offsets, name="activity", daemon=True).start()

    def find_changes(
        self, positions: Mapping[PartitionKey, int], unread: Collection[PartitionKey]
    ) -> list[tuple[PartitionKey, bool]]:
        """Return (partition, is_active) for each change since the last call, active ones first.

        `unread` lists the partitions that are known to have records after their `positions`.
        A partition that `positions` lacks is not being fetched yet, so it is active.
        """
        now, (request_time, end_offsets) = time.monotonic(), self._response
        is_stale = now - request_time > _MAX_RESPONSE_AGE_SECONDS
        added = self.discovery.partitions.copy().difference(positions)
        positions, unread = {**positions, **dict.fromkeys(added, 0)}, added.union(unread)
        self._partitions = list(positions)
        changes = []
        for key, position in positions.items():
            if is_stale or key in unread or position < end_offsets.get(key, math.inf):
                self._unread_times[key] = now
            is_active = request_time - self._unread_times.setdefault(key, now) < IDLE_SECONDS
            if self._reported.get(key) != is_active:
                self._reported[key] = is_active
                changes.append((key, is_active))
        return sorted(changes, key=lambda change: not change[1])

    def close(self) -> None:
        self._closing.set()

    def _poll_end_offsets(self) -> None:
        with closing(self._consumer) as consumer, closing(self.discovery):
            while not self._closing.wait(_POLL_INTERVAL_SECONDS):
                if partitions := [TopicPartition(*key) for key in self._partitions]:
                    request_time = time.monotonic()
                    with suppress(KafkaError):  # the last response becomes stale
                        end_offsets = consumer.end_offsets(partitions, LOOKUP_TIMEOUT_MS)
                        self.discovery.refresh_partitions()  # an idle marker advances event time
                        self._response = request_time, end_offsets
