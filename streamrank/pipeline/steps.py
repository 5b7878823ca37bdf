"""Splits a batch into steps of bounded size.

A step ends at a record boundary, since offsets cannot address part of a record.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from streamrank.formats.messages import Message
from streamrank.formats.packed_values import measure_values
from streamrank.formats.records import Records

MAX_STEP_BYTES = 1 << 20  # of record values, unless the step is a single record
MAX_STEP_RECORDS = 20_480
MAX_STEP_PAIRS = 1_000_000  # implied loser→winner pairs, unless the step is a single record


@dataclass(frozen=True)
class StepResult:
    """The outcome of one step. If no record fits in memory, `ingested` is empty."""

    ingested: Sequence[Records]
    remaining: Sequence[Records] = ()
    dead_letters: Sequence[Message] = ()
    required_bytes: int = 0  # the free memory that the next record needs, if it did not fit


def count_step_records(batch: Sequence[Records], max_bytes: int) -> int:
    """Count the leading records to decode together: at least 1. `batch[0]` must not be empty."""
    record_count = 0
    for records in batch:
        if (records.timestamps is None) != (batch[0].timestamps is None):
            break
        if records.topic != batch[0].topic or records.is_active is not None:
            break
        max_records = MAX_STEP_RECORDS - record_count
        values = records.values[:max_records]
        size = len(values) * (records.max_value_bytes or 0)
        if not 0 < size <= max_bytes:
            size = int(measure_values(values).sum())
        if size > max_bytes:
            ends = measure_values(values).cumsum()
            return max(1, record_count + int(ends.searchsorted(max_bytes, "right")))
        record_count, max_bytes = record_count + len(values), max_bytes - size
    return record_count


def split_batch(batch: Sequence[Records], record_count: int) -> tuple[list[Records], list[Records]]:
    """Split after `record_count` records, and after any empty parts that follow them."""
    for index, records in enumerate(batch):
        if record_count >= len(records.values):
            record_count -= len(records.values)
        elif record_count == 0:
            return list(batch[:index]), list(batch[index:])
        else:
            head, tail = _split_records(records, record_count)
            return [*batch[:index], head], [tail, *batch[index + 1 :]]
    return list(batch), []


def _split_records(records: Records, index: int) -> tuple[Records, Records]:
    def slice_records(rows: slice) -> Records:
        values, offsets = records.values[rows], records.offsets[rows]
        timestamps = None if records.timestamps is None else records.timestamps[rows]
        return replace(records, values=values, offsets=offsets, timestamps=timestamps)

    head = replace(slice_records(slice(index)), next_offset=int(records.offsets[index]))
    tail = replace(slice_records(slice(index, None)), first_index=records.first_index + index)
    return head, tail


def add_pending_lag(
    lag: Mapping[str, Mapping[int, int]], pending: Sequence[Records]
) -> dict[str, dict[int, int]]:
    """Add to a source's `lag` the offsets that it has returned but that are not yet ingested."""
    total = {topic: dict(partitions) for topic, partitions in lag.items()}
    for records in pending:
        if len(records.offsets):
            partitions = total.setdefault(records.topic, {})
            offset_count = records.next_offset - int(records.offsets[0])
            partitions[records.partition] = partitions.get(records.partition, 0) + offset_count
    return total
