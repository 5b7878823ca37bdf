"""Detects input that the cluster has lost, even after new records have reused its offsets.

Each leader of a partition has a higher epoch than the last, and knows the offset at which each
earlier epoch ends in its log. If an epoch ends before an offset that was read in it, records that
were read are gone.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping

from kafka import KafkaAdminClient, TopicPartition, errors
from kafka.protocol.consumer import OffsetForLeaderEpochRequest

from streamrank.formats.progress import EpochOffsets, OffsetRun
from streamrank.kafka.client import translate_errors
from streamrank.kafka.fetch.positions import PositionLostError

_TIMEOUT_SECONDS, _RETRY_INTERVAL_SECONDS = 15.0, 0.25
_PartitionRequest = OffsetForLeaderEpochRequest.OffsetForLeaderTopic.OffsetForLeaderPartition


class LeaderEpochs:
    """The next offset to read in each input partition, with its leader epoch."""

    def __init__(self, admin: KafkaAdminClient) -> None:
        self.offsets: dict[str, EpochOffsets] = {}  # by topic; replaced, and never mutated
        self._admin = admin

    def advance_offsets(self, runs: Iterable[OffsetRun]) -> list[dict[str, EpochOffsets]]:
        """Advance past `runs`, and return the last offsets of each epoch that they end.

        Records that replace lost ones always have a new epoch, so no other offset needs a check.
        """
        self.offsets = {topic: dict(offsets) for topic, offsets in self.offsets.items()}
        ended_epochs: dict[tuple[str, int], EpochOffsets] = defaultdict(dict)
        for run in runs:
            if run.leader_epoch >= 0:
                offsets, partition = self.offsets.setdefault(run.topic, {}), str(run.partition)
                offset, epoch = offsets.get(partition, (0, run.leader_epoch))
                if epoch != run.leader_epoch:
                    ended_epochs[run.topic, epoch][partition] = offset, epoch
                offsets[partition] = run.next_offset, run.leader_epoch
        return [{topic: offsets} for (topic, _), offsets in ended_epochs.items()]

    def restore_offsets(self, offsets: dict[str, EpochOffsets]) -> None:
        self.offsets = offsets
        self.validate_offsets()

    def validate_offsets(self, offsets: Mapping[str, EpochOffsets] | None = None) -> None:
        """Raise PositionLostError if records before `offsets`, or `self.offsets`, were lost."""
        for topic, topic_offsets in (self.offsets if offsets is None else offsets).items():
            self._validate_topic(topic, topic_offsets)

    def _validate_topic(self, topic: str, offsets: EpochOffsets) -> None:
        epochs = {int(partition): epoch for partition, (_, epoch) in offsets.items()}
        with translate_errors(f"look up the leader epochs of {topic}"):
            end_offsets = _get_end_offsets(self._admin, topic, epochs) if epochs else {}
        for partition, end_offset in end_offsets.items():
            offset, epoch = offsets[str(partition)]
            if end_offset < offset:
                finding = "is unknown" if end_offset < 0 else f"now ends at offset {end_offset}"
                raise PositionLostError(
                    f"the counts reach offset {offset} of {topic}, partition {partition}, "
                    f"but the cluster has lost records: leader epoch {epoch} {finding}"
                )


def _get_end_offsets(admin: KafkaAdminClient, topic: str, epochs: dict[int, int]) -> dict[int, int]:
    """Return each partition's end offset for its epoch, or -1; {} if the request is unsupported."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        is_last_attempt = time.monotonic() > deadline
        try:
            end_offsets = dict(admin._manager.run(_request_end_offsets, admin, topic, epochs))
        except (errors.UnsupportedVersionError, errors.ClusterAuthorizationFailedError):
            return {}  # before Kafka 2.3, only brokers may send this request
        except errors.RetriableError:
            if is_last_attempt:
                raise
        else:
            # A former leader does not know the newest epoch either, so -1 is retried.
            if is_last_attempt or min(end_offsets.values(), default=0) >= 0:
                return end_offsets
        time.sleep(_RETRY_INTERVAL_SECONDS)


async def _request_end_offsets(
    admin: KafkaAdminClient, topic: str, epochs: dict[int, int]
) -> dict[int, int]:
    """Send OffsetForLeaderEpoch through private methods: the admin client has no public one."""
    end_offsets = {}
    topic_partitions = [TopicPartition(topic, partition) for partition in epochs]
    leaders = await admin._async_get_leader_for_partitions(topic_partitions)
    for leader, partitions in leaders.items():
        if leader < 0:
            raise errors.LeaderNotAvailableError(topic)
        queries = [
            _PartitionRequest(partition=index, current_leader_epoch=-1, leader_epoch=epochs[index])
            for _, index in partitions
        ]
        request = OffsetForLeaderEpochRequest(replica_id=-1, topics=[(topic, queries)])
        response = await admin._manager.send(request, node_id=leader)
        for result in response.topics[0].partitions:
            if result.error_code:
                raise errors.for_code(result.error_code)(topic)
            end_offsets[result.partition] = result.end_offset
    return end_offsets
