"""The original records of clicks that have no match yet, for their dead letters.

Copying a record costs a Python call, and most early clicks match soon. So the latest parts are kept
whole, and a record is copied only if its click is still waiting when its part is released.
"""

from bisect import bisect_right
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import msgspec
import numpy as np

from streamrank.common.array_types import Bytes, Ints
from streamrank.formats.packed_values import measure_values
from streamrank.formats.records import Record, Records

_MAX_RETAINED_BYTES = 32 << 20
_SCAN_INTERVAL_BYTES = 1 << 20  # of new parts, between two searches for parts that are not needed
_PART_BYTES = 4096  # an estimate of a part's overhead
_RECORD_BYTES = 150  # an estimate of a record's overhead


class ClickRecord(NamedTuple):
    topic: str
    partition: int
    offset: int
    record: Record

    def to_records(self) -> Records:
        offsets, values = np.array([self.offset]), [self.record.value or b""]
        get_record = [self.record].__getitem__
        return Records(
            self.topic, self.partition, values, offsets, None, self.offset + 1, get_record
        )


class _Part(NamedTuple):
    first_sequence: int
    records: Records
    estimated_bytes: int


class ClickRecords:
    """Records by sequence number. `find_waiting` returns the numbers that are still needed."""

    def __init__(self, find_waiting: Callable[[], Ints]) -> None:
        self._find_waiting = find_waiting
        self._parts: list[_Part] = []
        self._copies: dict[int, ClickRecord] = {}
        self._part_bytes = self._copy_bytes = self._scanned_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._part_bytes + self._copy_bytes

    def retain_part(self, first_sequence: int, records: Records) -> None:
        values = records.values
        size = _PART_BYTES + _RECORD_BYTES * len(values) + 2 * int(measure_values(values).sum())
        self._parts.append(_Part(first_sequence, records, size))
        self._part_bytes += size

    def get_record(self, sequence: int) -> ClickRecord:
        if sequence in self._copies:
            return self._copies[sequence]
        first, records, _ = self._parts[bisect_right(self._parts, sequence, key=itemgetter(0)) - 1]
        record = records.get_record(records.first_index + sequence - first)
        offset = int(records.offsets[sequence - first])
        return ClickRecord(records.topic, records.partition, offset, record)

    def release_excess_parts(self) -> None:
        """Release the parts without a waiting click, and the older half at the size limit."""
        if self._part_bytes > self._scanned_bytes + _SCAN_INTERVAL_BYTES:
            starts = [part.first_sequence for part in self._parts]
            part_indices = np.searchsorted(starts, self._find_waiting(), "right") - 1
            needed = np.unique(part_indices[part_indices >= 0]).tolist()
            self._replace_parts([self._parts[index] for index in needed])
        if self._part_bytes > max(_MAX_RETAINED_BYTES, self._copy_bytes):
            self._release_parts((len(self._parts) + 1) // 2)

    def export_array(self) -> Bytes:
        self._release_parts(len(self._parts))
        return np.frombuffer(msgspec.msgpack.encode(self._copies), np.uint8)

    def load_array(self, array: Bytes) -> None:
        """Raise ValueError or LookupError unless `array` holds the record of each waiting click."""
        self._copies = msgspec.msgpack.decode(array.tobytes(), type=dict[int, ClickRecord])
        self._release_parts(0)

    def _release_parts(self, part_count: int) -> None:
        waiting, retained = self._find_waiting(), self._parts[part_count:]
        if retained:
            waiting = waiting[waiting < retained[0].first_sequence]
        self._copies = {sequence: self.get_record(sequence) for sequence in waiting.tolist()}
        self._copy_bytes = sum(map(_estimate_copy_bytes, self._copies.values()))
        self._replace_parts(retained)

    def _replace_parts(self, parts: list[_Part]) -> None:
        self._parts = parts
        self._part_bytes = self._scanned_bytes = sum(part.estimated_bytes for part in parts)


def _estimate_copy_bytes(copy: ClickRecord) -> int:
    record = copy.record
    header_bytes = sum(_RECORD_BYTES + len(value or b"") for _, value in record.headers)
    return 3 * _RECORD_BYTES + len(record.key or b"") + len(record.value or b"") + header_bytes
