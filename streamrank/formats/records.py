"""Input records, as every source returns them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from streamrank.common.array_types import Floats, Ints

PartitionKey = tuple[str, int]  # topic and partition


class Record(msgspec.Struct, frozen=True, gc=False):
    """One record, byte for byte as it was produced."""

    key: bytes | None
    value: bytes | None
    headers: tuple[tuple[str, bytes | None], ...] = ()
    timestamp_ms: int | None = None  # None if the source has no timestamps


@dataclass(frozen=True)
class Records:
    """Consecutive records of one partition, as columns."""

    topic: str
    partition: int
    values: Sequence[bytes]  # a null value is empty
    offsets: Ints
    # Epoch seconds: NaN or negative for a record without one, None if the source has no clock.
    timestamps: Floats | None
    next_offset: int  # after the last record, and after any markers or aborted records that follow
    get_record: Callable[[int], Record]  # builds the record at an index; only dead letters need it
    max_value_bytes: int | None = None  # an upper bound on the value sizes, if the source knows one
    rejection_message: str | None = None  # set if the source has rejected its only record
    # The service's clock, in epoch seconds, when the records were first read. It caps event time.
    # A replay supplies the recorded value. None means the time of ingestion.
    read_time: float | None = None
    leader_epoch: int = -1  # of the fetch that returned the records; -1 if unknown
    first_index: int = 0  # the index of values[0] for `get_record`, if these records are a slice
    # Set only on a marker, which has no values: whether the partition has unread records from here
    # on. A replay returns each marker once, at the same position among the records.
    is_active: bool | None = None
    # The offsets whose schema was unavailable when they were first read; a slice may list more than
    # its own. A replay rejects exactly these. None until the records are counted or replayed.
    rejected_offsets: tuple[int, ...] | None = None


def create_activity_marker(key: PartitionKey, position: int, is_active: bool) -> Records:
    no_records: list[Record] = []
    offsets, timestamps = np.empty(0, np.int64), np.empty(0)
    return Records(
        *key, (), offsets, timestamps, position, no_records.__getitem__, is_active=is_active
    )
