"""The join stage: counts each impression at once, and amends it for each click."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streamrank.boards import LocalBoardSet
from streamrank.boards.ingest import IngestResult
from streamrank.boards.state_validation import InvalidStateError
from streamrank.common.array_types import Floats, Ints, RecordArray
from streamrank.events import EventBatch
from streamrank.formats.join_rows import ClickRows, ImpressionRows
from streamrank.formats.records import PartitionKey, Records
from streamrank.pipeline.decode import DecodedBatch
from streamrank.pipeline.join import matching
from streamrank.pipeline.join.amendments import SlateBuffer, build_events
from streamrank.pipeline.join.click_records import ClickRecord, ClickRecords
from streamrank.pipeline.join.matching import MAX_IMPRESSION_ITEMS, JoinInput
from streamrank.pipeline.join.merging import merge_events
from streamrank.pipeline.join.rows import NO_CLICKS, NO_IMPRESSIONS, build_input, count_rows
from streamrank.pipeline.join.store import JoinStore
from streamrank.pipeline.join.tables import ENTRY_COUNT, REJECTED, drain_output
from streamrank.pipeline.join.watermark import Watermark
from streamrank.pipeline.protocols import Offsets
from streamrank.pipeline.steps import split_batch
from streamrank.pipeline.view import JoinStats
from streamrank.state import State

UNMATCHED_REASON = "unmatched"
UNMATCHED_MESSAGE = (
    "unmatched click: no impression within join_window of it has its impression id or user, and "
    "lists its item"
)
_TOO_LARGE_MESSAGE = f"the impression lists more than {MAX_IMPRESSION_ITEMS} items"
_SECTION, _ARRAY_PREFIX = "join", "join_"  # in a checkpoint's `meta` and `arrays`
_MAX_LEAD_SHARE = 0.25  # of the window: a partition that is further ahead is paused
_STATE_FACTOR = 2  # a compaction's new tables, or a checkpoint's copy and its serialized form
_MEMBER_BYTES = 1000  # for a listed item that is new to the join and to its board

_Comparisons = tuple[EventBatch, Ints]  # events, and the record index of each


@dataclass(frozen=True)
class JoinResult:
    applied: IngestResult | None = None  # with only the comparisons' rejections; None if no events
    errors: Sequence[tuple[int, str, str]] = ()  # a record index, a reason and a message
    unmatched: Sequence[ClickRecord] = ()
    duplicate_count: int = 0  # of redelivered impressions
    has_slates: bool = False  # whether the join has produced an event


class JoinStage:
    """Joins the records of the topics for which `is_join_topic` is true. `window` is in seconds."""

    def __init__(
        self, boards: LocalBoardSet, window: float, is_join_topic: Callable[[str], bool]
    ) -> None:
        self.stats = JoinStats()
        self._boards, self._window, self._is_join_topic = boards, float(window), is_join_topic
        self._store, self._watermark = JoinStore(), Watermark()
        self._click_records = ClickRecords(self._store.find_waiting_records)
        self._record_count = 0  # the sequence number of the next record
        _, buffer = self._join_rows(NO_IMPRESSIONS, NO_CLICKS, np.zeros(0))  # compiles the kernels
        build_events(self._store.tables, buffer, self._store.name_table.names)

    def get_paused_partitions(self, lag: Offsets | None) -> list[PartitionKey]:
        return self._watermark.find_partitions_ahead(_MAX_LEAD_SHARE * self._window, lag)

    def estimate_step_bytes(self, source: DecodedBatch, record_count: int) -> int:
        """Estimate the peak extra memory for joining the leading records, and then for saving."""
        impressions, clicks = _get_rows(source)
        listed_count = int(impressions.item_bounds[count_rows(impressions, record_count)])
        entry_count = int(self._store.tables.impressions.counts[ENTRY_COUNT])
        mean_size = self._store.member_count // max(entry_count, 1)
        listed_count += (1 + mean_size // 2) * count_rows(clicks, record_count)
        return _STATE_FACTOR * self.stats.state_bytes + _MEMBER_BYTES * listed_count

    def apply_marker(self, marker: Records) -> JoinResult:
        """Apply a source's report that a partition has become active or idle."""
        if not self._is_join_topic(marker.topic):
            return JoinResult()
        key = marker.topic, marker.partition
        watermark = self._watermark.set_activity(key, bool(marker.is_active))
        return self._finish_step(*self._join_rows(NO_IMPRESSIONS, NO_CLICKS, np.array([watermark])))

    def apply_records(
        self, source: DecodedBatch, record_count: int, comparisons: EventBatch
    ) -> JoinResult:
        """Join the first `record_count` records of `source`, and count their `comparisons` too."""
        if not self._is_join_topic(source.batch[0].topic):
            return JoinResult(self._boards.apply_events(comparisons))
        impressions, clicks = _get_rows(source)
        times = np.full(len(source.time_caps), np.nan)
        times[impressions.record_indices] = impressions.times
        times[clicks.record_indices] = clicks.times
        watermarks, start = np.empty(record_count), 0
        for part in split_batch(source.batch, record_count)[0]:
            if (end := start + len(part.values)) > start:
                key, timestamps = (part.topic, part.partition), source.time_caps[start:end]
                watermarks[start:end] = self._watermark.advance_partition(
                    key, times[start:end], timestamps
                )
            if count_rows(clicks, end) > count_rows(clicks, start):
                self._click_records.retain_part(self._record_count + start, part)
            start = end
        rows, buffer = self._join_rows(impressions, clicks, watermarks)
        self._record_count += record_count
        records = np.arange(len(comparisons))
        if source.decoded.starts is not None:
            records = source.decoded.starts.searchsorted(records, "right") - 1
        return self._finish_step(rows, buffer, (comparisons, records) if len(records) else None)

    def add_section(self, state: State) -> State:
        """Return `state` with a copy of the join's state."""
        arrays = self._store.export_arrays() | {"click_records": self._click_records.export_array()}
        meta = {"record_count": self._record_count, **self._watermark.export_meta()}
        section = {_ARRAY_PREFIX + name: array for name, array in arrays.items()}
        return State(state.meta | {_SECTION: meta}, state.arrays | section)

    def load_section(self, state: State) -> None:
        """Load the join's state, if `state` has one."""
        if (meta := state.meta.get(_SECTION)) is None:
            return
        arrays = {
            name.removeprefix(_ARRAY_PREFIX): array
            for name, array in state.arrays.items()
            if name.startswith(_ARRAY_PREFIX)
        }
        try:
            self._store.load_arrays(arrays)
            self._click_records.load_array(arrays["click_records"])
            partitions = [fields for fields in meta["partitions"] if self._is_join_topic(fields[0])]
            self._watermark.load_meta(partitions, meta["last_delay"])
            self._record_count = meta["record_count"]
        except (LookupError, TypeError, ValueError) as error:
            raise InvalidStateError(
                f"the stored join is invalid ({type(error).__name__}: {error}): "
                "restore an earlier checkpoint, or reset the state and read the input again"
            ) from error
        self._update_sizes()

    def _join_rows(
        self, impressions: ImpressionRows, clicks: ClickRows, watermarks: Floats
    ) -> tuple[JoinInput, SlateBuffer]:
        window, cutoffs = self._window, watermarks - self._window
        rows = build_input(self._store, impressions, clicks, self._record_count, cutoffs, window)
        return rows, matching.join_records(self._store.tables, rows)

    def _count_events(
        self, events: EventBatch, slates: RecordArray, comparisons: _Comparisons | None
    ) -> tuple[IngestResult | None, int]:
        """Count both kinds in record order. Return the result, and its index of the first slate."""
        if comparisons is None:
            return self._boards.apply_events(events) if len(events) else None, 0
        order = np.append(comparisons[1], slates["record"]).argsort(kind="stable")
        applied = self._boards.apply_events(merge_events(comparisons[0], events, order))
        rejections = [replace(r, index=int(order[r.index])) for r in applied.rejections]
        return replace(applied, rejections=rejections), len(comparisons[0])

    def _finish_step(
        self, rows: JoinInput, buffer: SlateBuffer, comparisons: _Comparisons | None = None
    ) -> JoinResult:
        tables = self._store.tables
        too_large = rows.impression_records[rows.entry_indices == matching.TOO_LARGE]
        errors = [(index, "limit", _TOO_LARGE_MESSAGE) for index in too_large.tolist()]
        events, slates = build_events(tables, buffer, self._store.name_table.names)
        applied, first_slate = self._count_events(events, slates, comparisons)
        if applied and applied.rejections:
            # An impression that its board rejects has no counts, so its clicks amend nothing. The
            # limits only tighten, so its amendments in this step have been rejected too.
            records = dict(
                zip(rows.entry_indices.tolist(), rows.impression_records.tolist(), strict=True)
            )
            for rejection in (r for r in applied.rejections if r.index >= first_slate):
                entry = int(slates["entry"][rejection.index - first_slate])
                tables.impressions.entries["status"][entry] = REJECTED
                if entry in records:
                    errors.append((records.pop(entry), rejection.reason, rejection.message))
            rejections = [r for r in applied.rejections if r.index < first_slate]
            applied = replace(applied, rejections=rejections)
        sequences = tables.clicks.entries["record"][drain_output(tables.clicks)]
        unmatched = list(map(self._click_records.get_record, np.unique(sequences).tolist()))
        self._click_records.release_excess_parts()
        stats = self.stats
        self.stats = replace(
            stats,
            matched_clicks=stats.matched_clicks + int(rows.click_totals[matching.MATCHED]),
            repeated_clicks=stats.repeated_clicks + int(rows.click_totals[matching.REPEATED]),
            unmatched_clicks=stats.unmatched_clicks + len(sequences),
        )
        self._update_sizes()
        duplicate_count = int(np.count_nonzero(rows.entry_indices == matching.DUPLICATE))
        return JoinResult(applied, errors, unmatched, duplicate_count, len(events) > 0)

    def _update_sizes(self) -> None:
        self.stats = replace(
            self.stats,
            open_impressions=self._store.open_impression_count,
            state_bytes=self._store.nbytes + self._click_records.nbytes,
        )


def _get_rows(source: DecodedBatch) -> tuple[ImpressionRows, ClickRows]:
    return source.decoded.impressions or NO_IMPRESSIONS, source.decoded.clicks or NO_CLICKS
