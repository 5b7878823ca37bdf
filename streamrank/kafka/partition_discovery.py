"""Lists the input's partitions from metadata that is newer than the records being read.

A join must know a partition before it reads any record that was produced after that partition was
added. Otherwise event time would advance without the partition's records.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from kafka.errors import KafkaError, for_code

from streamrank.common.background_task import BackgroundTask
from streamrank.formats.records import PartitionKey
from streamrank.kafka.client import Connection, translate_errors

_REQUEST_TIMEOUT_MS = 10_000
_WAIT_SECONDS = 0.25  # bounds how long an unresponsive broker blocks the reader


class PartitionDiscovery:
    def __init__(self, connection: Connection, topics: Sequence[str]) -> None:
        self.partitions: set[PartitionKey] = set()  # only grows; copy it before iterating
        self._topics = list(topics)
        with translate_errors(f"look up {', '.join(topics)}"):
            self._admin = connection.create_admin(request_timeout_ms=_REQUEST_TIMEOUT_MS)
        self._request = BackgroundTask("partition-discovery")
        self._covered_offsets: Mapping[PartitionKey, int] = {}  # existed before the last request

    def wait_for_metadata(
        self, offsets: Mapping[PartitionKey, int], high_watermarks: Mapping[PartitionKey, int]
    ) -> bool:
        """Return whether `partitions` is newer than all records before `offsets`.

        One request also covers the records before `high_watermarks`, so a backlog needs few.
        """
        if not self._covers_offsets(offsets):
            if self._request.is_done():
                known = {k: max(offset, high_watermarks.get(k, 0)) for k, offset in offsets.items()}
                self._request.start_job(partial(self._cover_offsets, {**high_watermarks, **known}))
            self._request.is_done(_WAIT_SECONDS)
        return self._covers_offsets(offsets)

    def refresh_partitions(self) -> None:
        """Request the metadata now. Any thread may call this. Raises KafkaError."""
        try:
            topics = self._admin.describe_topics(self._topics)
        except RuntimeError as error:  # the client is closed
            raise KafkaError(error) from error
        for topic in topics:
            if code := topic["error_code"]:
                raise for_code(code)(topic["name"])
            self.partitions |= {(topic["name"], p["partition_index"]) for p in topic["partitions"]}

    def close(self) -> None:
        self._admin.close()

    def _covers_offsets(self, offsets: Mapping[PartitionKey, int]) -> bool:
        return all(offset <= self._covered_offsets.get(key, 0) for key, offset in offsets.items())

    def _cover_offsets(self, offsets: Mapping[PartitionKey, int]) -> None:
        with suppress(KafkaError):  # the next read repeats the request
            self.refresh_partitions()
            self._covered_offsets = offsets
