"""Caps on event time. They depend only on record timestamps and `Records.read_time`."""

from collections.abc import Iterator

import numpy as np

from streamrank.common.array_types import Floats
from streamrank.formats.records import Records

MAX_CLOCK_SKEW = 86400.0  # seconds by which a record timestamp may exceed the service's clock


def get_read_time(records: Records, now: float) -> float:
    """Return the service's clock for `records`, in epoch seconds."""
    return now if records.read_time is None else records.read_time


def compute_time_caps(records: Records, now: float) -> Floats:
    """Cap each record's timestamp at the read time, which also replaces a missing timestamp."""
    read_time = get_read_time(records, now)
    if (timestamps := records.timestamps) is None:
        return np.full(len(records.values), read_time)
    if is_clock_independent(records, read_time):
        return timestamps
    return np.where(timestamps >= 0, np.minimum(timestamps, read_time), read_time)


def find_future_timestamps(records: Records, now: float) -> Iterator[tuple[int, str]]:
    """Yield the index and an error message for each timestamp over MAX_CLOCK_SKEW ahead."""
    if (timestamps := records.timestamps) is None:
        return
    read_time = get_read_time(records, now)
    for index in np.flatnonzero(timestamps > read_time + MAX_CLOCK_SKEW).tolist():
        message = (
            f"the record timestamp, {timestamps[index] * 1000:.0f} ms, is over a day ahead of the "
            f"service's clock, {read_time * 1000:.0f} ms: check the producer's clock, and that it "
            "sends milliseconds"
        )
        yield index, message


def is_clock_independent(records: Records, read_time: float) -> bool:
    """Return whether `read_time`, and so any later one, leaves every timestamp unchanged.

    A timestamp equal to `read_time` may be a source's substitute for a missing one.
    """
    if (timestamps := records.timestamps) is None:
        return False
    return bool(timestamps.min(initial=0) >= 0 and timestamps.max(initial=0) < read_time)
