"""Polls the cluster for its availability, and detects deleted or re-created topics."""

import logging
import math
import threading
import time
import uuid
from collections.abc import Iterable, Sequence

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import OffsetSpec
from kafka.errors import KafkaError, RetriableError, UnknownTopicOrPartitionError, for_code

from streamrank.kafka.client import BrokerError, translate_errors

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 2.0
_UNREACHABLE_SECONDS = 6.0  # time without a response after which the cluster is unreachable
_VERIFY_TIMEOUT_SECONDS, _RETRY_BACKOFF_SECONDS = 30.0, 0.25

# Topics have no id before Kafka 2.8, and gain one when the cluster is upgraded.
_UNKNOWN_TOPIC_IDS = (str(None), str(uuid.UUID(int=0)))


def merge_topic_ids(stored_id: str, current_id: str) -> str | None:
    """Return the id to store, preferring a known one, or None if two known ids differ."""
    if stored_id in _UNKNOWN_TOPIC_IDS:
        return current_id
    return stored_id if current_id in (stored_id, *_UNKNOWN_TOPIC_IDS) else None


class TopicMonitor:
    """Tracks topic ids. Fetches use only the name, so they would continue in a re-created topic."""

    def __init__(self, admin: KafkaAdminClient, topics: Sequence[str]) -> None:
        self.topic_ids: dict[str, str] = {}
        self.error: BrokerError | None = None
        self.admin = admin
        self._topics = topics
        self._closing = threading.Event()
        self._available_time = time.monotonic() if self.verify_topics(topics) else -math.inf
        threading.Thread(target=self._poll_metadata, name="topic-monitor", daemon=True).start()

    @property
    def reachable(self) -> bool:
        """Whether a recent metadata response showed a leader for every partition."""
        return time.monotonic() - self._available_time < _UNREACHABLE_SECONDS

    def verify_topics(self, topics: Sequence[str]) -> bool:
        """Return whether all partitions have leaders. Raise BrokerError if a topic id changed."""
        deadline = time.monotonic() + _VERIFY_TIMEOUT_SECONDS
        with translate_errors(f"look up {topics[0]}"):
            while True:
                try:
                    return self._check_metadata(topics)
                except RetriableError:  # such as a broker restart; keep the client
                    if time.monotonic() > deadline or self._closing.wait(_RETRY_BACKOFF_SECONDS):
                        raise

    def get_end_offsets(self, topic: str, partition_ids: Iterable[int]) -> dict[int, int]:
        """Return the current end offset of each of the given partitions of `topic`."""
        request = {TopicPartition(topic, number): OffsetSpec.LATEST for number in partition_ids}
        with translate_errors(f"look up {topic}"):
            response = self.admin.list_partition_offsets(request)
        return {partition.partition: end.offset for partition, end in response.items()}

    def close(self) -> None:
        self._closing.set()

    def _check_metadata(self, topics: Sequence[str]) -> bool:
        has_leaders = True
        for topic in self.admin.describe_topics(list(topics)):
            name, current_id = topic["name"], str(topic.get("topic_id"))
            if code := topic["error_code"]:
                if for_code(code) is not UnknownTopicOrPartitionError:
                    raise for_code(code)(name)
                raise BrokerError(f"topic {name} has been deleted")
            topic_id = merge_topic_ids(self.topic_ids.get(name, current_id), current_id)
            if topic_id is None:
                raise BrokerError(f"topic {name} has been re-created")
            self.topic_ids[name] = topic_id
            has_leaders &= all(partition["leader_id"] >= 0 for partition in topic["partitions"])
        return has_leaders

    def _poll_metadata(self) -> None:
        is_responding = True
        while not self._closing.wait(_POLL_INTERVAL_SECONDS):
            try:
                has_leaders = self._check_metadata(self._topics)
                self._available_time = time.monotonic() if has_leaders else -math.inf
            except BrokerError as error:
                self.error = error
            except (KafkaError, RuntimeError) as error:  # RuntimeError: the client is closed
                self._available_time = -math.inf
                if is_responding and not self._closing.is_set():
                    log.warning("Kafka is unreachable (%s); retrying", error)
                is_responding = False
            else:
                if not is_responding:
                    log.info("Kafka is reachable again")
                is_responding = True
