"""Elects one leader among the instances of a group, using Kafka's group protocol.

The result is advisory: transactional fencing stops a former leader that is still running.
"""

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from kafka import KafkaAdminClient
from kafka.admin import MemberToRemove
from kafka.coordinator.assignors.abstract import AbstractPartitionAssignor
from kafka.errors import GroupIdNotFoundError, KafkaError, RetriableError
from kafka.protocol.consumer.metadata import (
    ConsumerProtocolAssignment,
    ConsumerProtocolSubscription,
)

from streamrank.kafka.client import Connection, translate_errors

_LEADER, _READY, _STARTING = b"2", b"1", b"0"  # member priorities; the highest wins
POLL_TIMEOUT_MS = 60_000


class LeaderElection(AbstractPartitionAssignor):  # type: ignore[misc]
    """A group member whose assignment has no partitions, only a leader flag.

    Membership is static: a restart with the same `instance` rejoins without waiting for a timeout.
    """

    name = "streamrank-leader"

    def __init__(self, admin: KafkaAdminClient, group: str, instance: str) -> None:
        self.is_ready = False  # set while this instance is caught up
        self.error: Exception | None = None
        self._admin = admin
        self._group = group
        self._instance = instance
        self._generation = 0
        self._consumer: Any = None
        self._closing = threading.Event()
        # Avoids group.initial.rebalance.delay.ms, which delays a group's first join by seconds.
        self.is_elected = self._is_only_member()

    def join_group(self, connection: Connection, topics: Sequence[str], timeout: float) -> None:
        """Join the group and poll on a thread. `timeout` is the session timeout in seconds."""
        self._consumer = connection.create_consumer(
            group_id=self._group,
            group_instance_id=self._instance,
            partition_assignment_strategy=[self],
            session_timeout_ms=int(timeout * 1000),
            heartbeat_interval_ms=int(timeout * 100),
            retry_backoff_ms=250,  # also the wake-up interval of a consumer without partitions
        )
        self._consumer.subscribe(list(topics))  # keeps the group's offsets from expiring
        threading.Thread(target=self._poll_group, name="election", daemon=True).start()

    def close(self, leave: bool) -> None:
        """Stop polling. Unless `leave` is set, the membership lasts until the session timeout."""
        self._closing.set()
        if self._consumer:
            with suppress(KafkaError):
                self._consumer.close(autocommit=False)
                if leave:
                    member = MemberToRemove(group_instance_id=self._instance)
                    self._admin.remove_group_members(self._group, [member])

    def _is_only_member(self) -> bool:
        try:
            group = self._admin.describe_groups([self._group])[self._group]
        except KafkaError:  # such as on a new cluster, which has no coordinator yet
            return False
        if group["error"]:
            return GroupIdNotFoundError.__name__ in group["error"]
        return all(member["group_instance_id"] == self._instance for member in group["members"])

    def _poll_group(self) -> None:
        try:
            with translate_errors(f"join group {self._group}"):
                while not self._closing.is_set():
                    try:
                        # A long timeout: the library rejoins if a join completes between polls.
                        self._consumer.poll(POLL_TIMEOUT_MS)
                    except RetriableError:  # such as a broker restart; keep the consumer
                        self._closing.wait(0.25)
        except Exception as error:
            self.error = error

    # The assignor interface, which kafka-python calls on its own thread.

    def metadata(self, topics: Iterable[str]) -> Any:
        priority = _READY if self.is_ready else _STARTING
        if self.is_elected:  # a leader resuming from a pause must lose to a later generation's
            priority = b"%b%010d" % (_LEADER, self._generation)
        return ConsumerProtocolSubscription(0, list(topics), priority)

    def assign(self, cluster: object, members: Sequence[Any]) -> dict[str, Any]:
        _, leader_id = max((bytes(m.metadata.user_data), m.member_id) for m in members)
        flags = {m.member_id: _LEADER if m.member_id == leader_id else b"" for m in members}
        return {key: ConsumerProtocolAssignment(0, [], flag) for key, flag in flags.items()}

    def on_assignment(self, assignment: Any, generation: int) -> None:
        self.is_elected, self._generation = assignment.user_data == _LEADER, generation
