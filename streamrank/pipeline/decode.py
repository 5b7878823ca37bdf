"""The decode stage: checks the limits on each record, and converts the records to events."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.config.task_options import TaskOptions
from streamrank.formats import deserializer as deserialization
from streamrank.formats.deserializer import MAX_INVALID_EVENTS, DecodedRecords, Deserializer
from streamrank.formats.packed_values import measure_values
from streamrank.formats.records import Records
from streamrank.pipeline import event_time
from streamrank.pipeline.steps import MAX_STEP_BYTES, count_step_records, split_batch

# Results that are decoded ahead are outside the memory estimates, so they are bounded here.
_MAX_PREDECODED_PARTS = 6
_MAX_PREDECODED_TOKENS = 250_000  # per part of up to MAX_STEP_BYTES: about 10 MB of arrays


class RejectedRecord(NamedTuple):
    """A record that becomes one dead letter as a whole."""

    value: bytes
    reason: str
    message: str


@dataclass(frozen=True)
class DecodedBatch:
    """The leading records of `batch`, decoded. Record indices run through all of its values."""

    batch: Sequence[Records]
    rejected_records: dict[int, RejectedRecord]
    decoded: DecodedRecords
    time_caps: Floats  # of each decoded record
    pair_counts: Ints  # the implied pairs of each decoded record
    read_time: float  # of batch[0]
    seconds: float  # the duration of decoding
    peak_bytes: int = 0  # the estimated memory for decoding, if it is a single large record


class DecodeStage:
    """Decodes a step's records on the caller's thread, or in advance on a second one.

    A step's records are of one topic, which selects the deserializer.
    """

    def __init__(
        self,
        deserializers: Mapping[str, Deserializer],
        options: TaskOptions,
        clock: Callable[[], float],
        requires_sets: bool = False,
    ) -> None:
        """`requires_sets` is true if any board stores long rankings as sets."""
        self._requires_sets = requires_sets
        self._deserializers, self._options, self._clock = deserializers, options, clock
        self._executor = ThreadPoolExecutor(1, "decode")  # its thread starts with the first job
        self._futures: dict[tuple[str, int, int], Future[DecodedBatch | None]] = {}

    def decode_ahead(self, upcoming: Sequence[Records]) -> None:
        """Start decoding parts that a later step begins with. The caller bounds their sizes."""
        for records in upcoming:
            key = _get_part_key(records)
            if key not in self._futures and len(self._futures) < _MAX_PREDECODED_PARTS:
                self._futures[key] = self._executor.submit(self._predecode_part, records)

    def decode_step(
        self, batch: Sequence[Records], now: float, free_bytes: float
    ) -> DecodedBatch | int:
        """Decode a prefix of `batch` within `free_bytes`, or return the bytes that it requires.

        `batch[0]` must not be empty.
        """
        if predecoded := self._pop_predecoded(batch[0], now):
            return predecoded
        deserializer = self._deserializers[batch[0].topic]
        max_bytes = int(min(MAX_STEP_BYTES, max(free_bytes, 0) / deserializer.max_expansion))
        peak_bytes = 0
        if max_bytes < len(value := batch[0].values[0]) <= self._options.max_record_bytes:
            peak_bytes = deserializer.estimate_decode_bytes(value)
        if peak_bytes > free_bytes:
            return peak_bytes
        batch = list(takewhile(lambda records: _get_part_key(records) not in self._futures, batch))
        batch, _ = split_batch(batch, count_step_records(batch, max_bytes))
        return replace(self._decode_batch(batch, now), peak_bytes=peak_bytes)

    def _predecode_part(self, records: Records) -> DecodedBatch | None:
        """Return None for a result that is incomplete, or large for its input."""
        result, record_count = self._decode_batch([records], time.time()), len(records.values)
        events = result.decoded.events
        step_count = max(1, measure_values(records.values).sum() / MAX_STEP_BYTES)
        is_usable = (
            len(result.time_caps) == record_count
            and len(events.rejections) <= record_count
            and len(events.tokens.fingerprints) <= step_count * _MAX_PREDECODED_TOKENS
        )
        return result if is_usable else None

    def _pop_predecoded(self, records: Records, now: float) -> DecodedBatch | None:
        """Return None if a replay has since split `records`, or changed their event times.

        A job that failed also gives None, since its cause may have been transient.
        """
        future = self._futures.pop(_get_part_key(records), None)
        result = future.result() if future and not future.exception() else None
        if (
            result is None
            or len(result.time_caps) != len(records.values)
            or records.rejected_offsets
        ):
            return None
        read_time = event_time.get_read_time(records, now)
        min_time = min(result.read_time, read_time)
        if result.read_time == read_time or event_time.is_clock_independent(records, min_time):
            return replace(result, batch=[records])
        return None

    def _decode_batch(self, batch: Sequence[Records], now: float) -> DecodedBatch:
        """Decode at least one record. Either all the records have timestamps, or none has."""
        start, max_pairs = self._clock(), self._options.max_record_pairs
        values = originals = batch[0].values
        if len(batch) > 1:
            values = originals = list(chain.from_iterable(records.values for records in batch))
        time_caps = np.concatenate([event_time.compute_time_caps(part, now) for part in batch])
        deserializer = self._deserializers[batch[0].topic]
        has_timestamps, empty = batch[0].timestamps is not None, deserializer.empty_value
        rejected: dict[int, RejectedRecord] = {}
        for index, reason, message in self._find_invalid_records(batch, now):
            rejected.setdefault(index, RejectedRecord(originals[index], reason, message))
        while True:  # each pass may find more records that exceed a limit
            if rejected:  # replaced and not removed, so that the others keep their indices
                values = [empty if i in rejected else value for i, value in enumerate(values)]
            try:
                decoded = deserializer.decode_values(
                    values, time_caps[: len(values)], has_timestamps, MAX_INVALID_EVENTS
                )
            except deserialization.TooManyInvalidEventsError as error:
                rejected[0] = RejectedRecord(originals[0], "limit", str(error))
                values = values[:1]
                continue
            values, pair_counts = decoded.values, decoded.count_implied_pairs(self._requires_sets)
            if pair_counts.max() <= max_pairs:
                break
            for index in np.flatnonzero(pair_counts > max_pairs).tolist():
                message = (
                    f"the record's events imply {pair_counts[index]:,} loser→winner pairs, over "
                    f"max_record_pairs, {max_pairs:,}: send fewer events per record"
                )
                rejected[index] = RejectedRecord(originals[index], "limit", message)
        time_caps, read_time = time_caps[: len(values)], event_time.get_read_time(batch[0], now)
        if has_timestamps:
            decoded = _add_uncapped_timestamps(decoded, batch, time_caps)
        seconds = self._clock() - start
        return DecodedBatch(batch, rejected, decoded, time_caps, pair_counts, read_time, seconds)

    def _find_invalid_records(
        self, batch: Sequence[Records], now: float
    ) -> Iterator[tuple[int, str, str]]:
        """Yield the index, reason and message of each record that is rejected without parsing."""
        start, max_bytes = 0, self._options.max_record_bytes
        deserializer = self._deserializers[batch[0].topic]
        max_safe_bytes = min(max_bytes, deserializer.max_safe_bytes)
        for records in batch:
            if records.rejection_message:
                yield start, "limit", records.rejection_message
            if records.rejected_offsets:
                is_rejected = np.isin(records.offsets, records.rejected_offsets)
                for index in np.flatnonzero(is_rejected).tolist():
                    yield start + index, "schema", "its schema was unavailable when first read"
            for index, message in event_time.find_future_timestamps(records, now):
                yield start + index, "ts", message
            max_value_bytes = records.max_value_bytes or max(map(len, records.values), default=0)
            if max_value_bytes > max_safe_bytes:
                is_large = measure_values(records.values) > max_safe_bytes
                for row in np.flatnonzero(is_large).tolist():
                    index, value = start + row, records.values[row]
                    if (size := len(value)) > max_bytes:
                        message = f"the record has {size:,} bytes, over max_record_bytes"
                        yield index, "limit", message
                    elif violation := deserializer.find_limit_violation(value):
                        yield index, "limit", violation
            start += len(records.values)


def _add_uncapped_timestamps(
    decoded: DecodedRecords, batch: Sequence[Records], time_caps: Floats
) -> DecodedRecords:
    """Default `raw_times` to each capped record timestamp, for a retraction's `ts` to match."""
    parts = [records.timestamps for records in batch if records.timestamps is not None]
    timestamps, events = np.concatenate(parts)[: len(time_caps)], decoded.events
    if not (is_capped := timestamps > time_caps).any():
        return decoded
    raw_times = np.where(is_capped, timestamps, np.nan)
    if decoded.starts is not None:
        raw_times = np.repeat(raw_times, np.diff(decoded.starts, append=len(events)))
    if events.raw_times is not None:
        raw_times = np.where(events.has_ts, events.raw_times, raw_times)
    return replace(decoded, events=replace(events, raw_times=raw_times))


def _get_part_key(records: Records) -> tuple[str, int, int]:
    return records.topic, records.partition, int(records.offsets[0]) if len(records.offsets) else -1
