"""The join's event time: that of the slowest active partition."""

import math
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from streamrank.common.array_types import Floats
from streamrank.formats.records import PartitionKey
from streamrank.pipeline.protocols import Offsets


@dataclass
class _Partition:
    is_active: bool = False
    # Of the last record, and not the maximum, so that one wrong `ts` has no lasting effect.
    time: float | None = None
    delay: float | None = None  # of the last impression or click: record timestamp − event time


class Watermark:
    def __init__(self) -> None:
        self._partitions: dict[PartitionKey, _Partition] = {}
        self._last_delay: float | None = None  # in any partition

    def set_activity(self, key: PartitionKey, is_active: bool) -> float:
        """Apply an activity marker, and return the watermark: the newest time if all are idle."""
        self._partitions.setdefault(key, _Partition()).is_active = is_active
        if (time := self._find_slowest_time()) < math.inf:
            return time
        return max(map(_get_time, self._partitions.values()))

    def advance_partition(self, key: PartitionKey, times: Floats, timestamps: Floats) -> Floats:
        """Apply consecutive records of one partition, and return the watermark after each.

        `times` is NaN for a record without an impression or a click. Its time is its timestamp less
        the partition's last delay, which also holds for history that is produced long afterwards.
        """
        partition = self._partitions.setdefault(key, _Partition())
        has_time, delays = ~np.isnan(times), timestamps - times
        if not has_time.all():
            initial = self._last_delay if partition.delay is None else partition.delay
            delays = np.append(math.inf if initial is None else initial, delays)
            delays = delays[np.maximum.accumulate(has_time * np.arange(1, len(times) + 1))]
            times = np.where(has_time, times, timestamps - delays)
        if has_time.any():
            partition.delay = self._last_delay = float(delays[-1])
        partition.is_active = False  # excludes it from the next line
        other_time = self._find_slowest_time()
        partition.is_active = True
        partition.time = float(times[-1]) if math.isfinite(times[-1]) else None
        return np.minimum(times, other_time)

    def find_partitions_ahead(self, max_lead: float, lag: Offsets | None) -> list[PartitionKey]:
        """Return the partitions over `max_lead` seconds ahead of an active one that has `lag`."""
        times = (
            _get_time(partition)
            for (topic, index), partition in self._partitions.items()
            if partition.is_active and (lag is None or lag.get(topic, {}).get(index))
        )
        max_time = min(times, default=math.inf) + max_lead
        return [
            key for key, partition in self._partitions.items() if _get_time(partition) > max_time
        ]

    def export_meta(self) -> dict[str, Any]:
        partitions = [[*key, *astuple(partition)] for key, partition in self._partitions.items()]
        return {"partitions": partitions, "last_delay": self._last_delay}

    def load_meta(self, partitions: list[list[Any]], last_delay: float | None) -> None:
        self._partitions = {(topic, index): _Partition(*rest) for topic, index, *rest in partitions}
        self._last_delay = last_delay

    def _find_slowest_time(self) -> float:
        times = (_get_time(p) for p in self._partitions.values() if p.is_active)
        return min(times, default=math.inf)


def _get_time(partition: _Partition) -> float:
    return -math.inf if partition.time is None else partition.time
