"""The interface between a serialization format and the pipeline's decode stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.events import EventBatch, Rejection
from streamrank.formats.join_rows import ClickRows, ImpressionRows

MAX_INVALID_EVENTS = 50_000  # per record; each of them gets a dead letter of its own

# Maps an event's index within one record to the serialized event.
EventExtractor = Callable[[int], bytes]


class TooManyInvalidEventsError(ValueError):
    """The first record holds more than `max_events` invalid events."""


@dataclass(frozen=True)
class DecodedRecords:
    """The events of consecutive records."""

    events: EventBatch
    values: Sequence[bytes]
    starts: Ints | None  # the index of each record's first event; None if each holds one event
    create_extractor: Callable[[bytes], EventExtractor]  # takes a record's value
    first_index: int = 0  # the index of values[0] in the whole input
    # The indices of the records that hold no result, or that no input's `where` selects.
    excluded: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    impressions: ImpressionRows | None = None
    clicks: ClickRows | None = None
    row_offsets: Ints | None = None  # each event's row in its record; None if all rows are events
    _extractors: dict[int, EventExtractor] = field(default_factory=dict)  # by record index

    def get_event_index(self, record_index: int) -> int:
        """Return the index of a record's first event, or the event count for `len(values)`."""
        if record_index == len(self.values):
            return len(self.events)
        return record_index if self.starts is None else int(self.starts[record_index])

    def find_source_record(self, rejection: Rejection) -> tuple[int, bytes]:
        """Return the index of the record that held a rejected event, and the serialized event."""
        if self.starts is None:
            return self.first_index + rejection.index, self._indexed_values[rejection.index]
        index = int(self.starts.searchsorted(rejection.index, side="right")) - 1
        if index not in self._extractors:  # one record may hold many invalid events
            self._extractors[index] = self.create_extractor(self.values[index])
        offset = rejection.index - self.starts[index]
        if self.row_offsets is not None:
            offset = self.row_offsets[rejection.index]
        return self.first_index + index, self._extractors[index](offset)

    @cached_property
    def _indexed_values(self) -> Sequence[bytes]:
        """`values`, as a list if that is faster than creating each rejected value separately."""
        return (
            list(self.values)
            if 32 * len(self.events.rejections) > len(self.values)
            else self.values
        )

    def count_implied_pairs(self, requires_sets: bool = False) -> Ints:
        """Count the loser→winner pairs of each record: at least 1 for each valid event.

        A long ranking counts as 2 pairs per item, unless `requires_sets` expands it.
        """
        headers = self.events.event_headers
        sizes = headers["size"].astype(np.int64)  # 0 for an invalid event
        pair_counts: Ints = np.maximum(headers["max_members"] - 3 * sizes, 1) * (sizes > 0)
        if requires_sets:
            pair_counts = np.maximum(pair_counts, headers["implied_pairs"])
        if self.starts is None:
            return pair_counts
        totals = np.concatenate([[0], pair_counts.cumsum()])
        return np.diff(totals[self.starts], append=totals[-1])


class Deserializer(Protocol):
    """Converts record values to events. Two threads may call one instance concurrently."""

    empty_value: bytes  # a value that holds no events, which replaces a rejected record
    max_expansion: int  # an upper bound on the peak bytes of decoding per byte of input
    max_safe_bytes: float  # a value up to this size needs no `find_limit_violation`

    def estimate_decode_bytes(self, value: bytes) -> int:
        """Return an upper estimate of the peak memory for decoding `value`, without parsing it."""

    def find_limit_violation(self, value: bytes) -> str | None:
        """Return an error message if `value` exceeds a limit of the format, without parsing it."""

    def decode_values(
        self, values: Sequence[bytes], time_caps: Floats, has_timestamps: bool, max_events: int
    ) -> DecodedRecords:
        """Decode the first value, and the following ones that keep within `max_events` events.

        `time_caps` holds the latest event time of each value, in epoch seconds. With
        `has_timestamps` it is also the time of an event without `ts`. A malformed value becomes
        one rejected event. Raises TooManyInvalidEventsError.
        """
