"""The count stage: selects the decoded records that fit in memory, and applies their events."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import numpy as np

from streamrank.boards import LocalBoardSet
from streamrank.boards.hidden_marks import HiddenMarks
from streamrank.boards.ingest import IngestResult
from streamrank.events import EventBatch
from streamrank.formats.dead_letters import create_dead_letters
from streamrank.formats.deserializer import MAX_INVALID_EVENTS
from streamrank.formats.messages import Message
from streamrank.formats.records import Records
from streamrank.model.covariance_budget import TOTAL_COVARIANCE_BYTES, estimate_covariance_bytes
from streamrank.pipeline.decode import DecodedBatch
from streamrank.pipeline.join.stage import (
    UNMATCHED_MESSAGE,
    UNMATCHED_REASON,
    JoinResult,
    JoinStage,
)
from streamrank.pipeline.steps import MAX_STEP_PAIRS
from streamrank.pipeline.view import IngestStats, RejectionExample

_EXAMPLE_BYTES = 200
# A board may reject any event, so every event is budgeted as a rejection and a dead letter.
_REJECTION_BYTES, _DEAD_LETTER_BYTES = 300, 2000
# Three copies of the counts can exist at once: a checkpoint's, its serialized form for the state
# topic, and the one for standard errors. Each takes about 2/3 of `estimate_state_bytes`.
_STATE_FACTOR = 2
_STATE_BYTES_PER_PAIR = 24
_PUBLISH_BYTES_PER_ITEM = 400  # for solving, standard errors, snapshots and their messages
_NEW_ITEM_BYTES = 800  # _PUBLISH_BYTES_PER_ITEM, plus the item's bytes in the state's copies
_MAX_ASSUMED_NEW_ITEMS = 200_000  # above this, the distinct ids are counted
# A loose upper bound on the estimate, which is much cheaper to compute.
_MAX_STATE_FACTOR, _MAX_BYTES_PER_ENTRY = 100, 10_000

_Error = tuple[bytes, str, str]  # a dead letter's value, error message and reason
_Failure = tuple[Records, int, list[_Error]]  # the errors of the record at an index


@dataclass(frozen=True)
class StepPlan:
    """The first `record_count` records of `source` and their `events`, estimated to fit."""

    source: DecodedBatch
    record_count: int
    events: EventBatch


class Ingester:
    """Applies decoded records to boards. `clock` only measures durations."""

    def __init__(
        self,
        boards: LocalBoardSet,
        max_message_bytes: int,
        clock: Callable[[], float],
        join: JoinStage | None = None,
    ) -> None:
        self.change_count = 0  # increases with each step that changes a board
        self._join = join
        self.mark_changes: HiddenMarks = {}
        self._boards, self._max_message_bytes, self._clock = boards, max_message_bytes, clock

    def plan_step(self, source: DecodedBatch, free_bytes: float) -> StepPlan | int:
        """Return a step that fits in `free_bytes`, or the bytes that the first record requires.

        This has no side effects. `free_bytes` affects only where the step ends, never whether a
        record is valid.
        """
        pair_totals = source.pair_counts.cumsum()
        record_count = max(1, int(pair_totals.searchsorted(MAX_STEP_PAIRS, "right")))
        while True:
            events = source.decoded.events
            if (end := source.decoded.get_event_index(record_count)) < len(events):
                events = events.slice_events(0, end)
            pair_count = int(pair_totals[record_count - 1])
            required_bytes = source.peak_bytes // 2  # decoded arrays, and dead letters' parsing
            if math.isfinite(free_bytes):
                required_bytes += self._estimate_apply_bytes(events, pair_count, free_bytes)
                if self._join:
                    required_bytes += self._join.estimate_step_bytes(source, record_count)
            if required_bytes <= free_bytes:
                return StepPlan(source, record_count, events)
            if record_count == 1:
                return max(required_bytes, source.peak_bytes)
            record_count //= 2

    def apply_step(self, plan: StepPlan, totals: IngestStats) -> tuple[IngestStats, list[Message]]:
        """Apply the events. Return the updated `totals`, and the dead letters in input order."""
        source, apply_start = plan.source, self._clock()
        if self._join:
            joined = self._join.apply_records(source, plan.record_count, plan.events)
        else:
            joined = JoinResult(self._boards.apply_events(plan.events))
        result = joined.applied or IngestResult(0, 0, [], 0.0, 0.0, 0.0)
        apply_end = self._clock()
        self.mark_changes |= result.marks

        errors: defaultdict[int, list[_Error]] = defaultdict(list)
        for index, (value, reason, message) in source.rejected_records.items():
            if index < plan.record_count:
                errors[index].append((value, message, reason))
        for rejection in result.rejections:
            index, value = source.decoded.find_source_record(rejection)
            errors[index].append((value, rejection.message, rejection.reason))
        for index, reason, message in joined.errors:
            errors[index].append((source.decoded.values[index], message, reason))
        starts = [0, *accumulate(len(records.values) for records in source.batch)]
        failures = []
        for index in sorted(errors):
            part_index = bisect_right(starts, index) - 1
            failures.append((source.batch[part_index], index - starts[part_index], errors[index]))
        totals, messages = self._report_failures(failures + _list_unmatched(joined), totals)

        self.change_count += joined.has_slates or result.event_count > 0
        log_loss, predicted = result.log_loss, result.predicted_weight
        return replace(
            totals,
            records=totals.records + plan.record_count,
            events=totals.events + result.event_count,
            duplicates=totals.duplicates + result.duplicate_count + joined.duplicate_count,
            excluded=totals.excluded + int(source.decoded.excluded.searchsorted(plan.record_count)),
            log_loss=totals.log_loss + log_loss,
            guess_log_loss=totals.guess_log_loss + result.guess_log_loss,
            predicted=totals.predicted + predicted,
            batch_log_loss=log_loss / predicted if predicted else totals.batch_log_loss,
            decode_seconds=totals.decode_seconds + source.seconds + self._clock() - apply_end,
            apply_seconds=totals.apply_seconds + apply_end - apply_start,
        ), messages

    def apply_markers(
        self, markers: Sequence[Records], totals: IngestStats
    ) -> tuple[IngestStats, list[Message]]:
        """Pass activity `markers` to the join. Return the updated `totals` and the dead letters."""
        results = map(self._join.apply_marker, markers) if self._join else ()
        return self._report_failures(chain.from_iterable(map(_list_unmatched, results)), totals)

    def _report_failures(
        self, failures: Iterable[_Failure], totals: IngestStats
    ) -> tuple[IngestStats, list[Message]]:
        rejected, examples = dict(totals.rejected), dict(totals.first_rejections)
        messages: list[Message] = []
        for records, row, errors in failures:
            for value, message, reason in errors:
                rejected[reason] = rejected.get(reason, 0) + 1
                if reason not in examples:
                    location = records.topic, records.partition, int(records.offsets[row])
                    examples[reason] = RejectionExample(*location, value[:_EXAMPLE_BYTES], message)
            messages += create_dead_letters(records, row, errors, self._max_message_bytes)
        return replace(totals, rejected=rejected, first_rejections=examples), messages

    def _estimate_apply_bytes(self, events: EventBatch, pair_count: int, free_bytes: float) -> int:
        """Estimate the peak extra memory for applying `events`, then solving and saving.

        If a loose upper bound is under half of `free_bytes`, return that bound instead.
        """
        state_bytes = self._boards.estimate_state_bytes() + _STATE_BYTES_PER_PAIR * pair_count
        entry_count = len(events) + len(events.participants) + pair_count
        upper_bound = _MAX_STATE_FACTOR * state_bytes + _MAX_BYTES_PER_ENTRY * entry_count
        upper_bound += TOTAL_COVARIANCE_BYTES
        if 2 * upper_bound < free_bytes:
            return upper_bound
        sizes = self._boards.get_sizes()
        new_item_count = int(events.event_headers["size"].sum())
        if new_item_count > _MAX_ASSUMED_NEW_ITEMS:
            new_item_count = min(new_item_count, len(np.unique(events.tokens.fingerprints[:, 0])))
        return (
            self._boards.estimate_apply_bytes(events)
            + _STATE_FACTOR * state_bytes
            + _PUBLISH_BYTES_PER_ITEM * sizes.items
            + estimate_covariance_bytes(sizes.boards, sizes.items, sizes.edges)
            + _NEW_ITEM_BYTES * new_item_count
            + _REJECTION_BYTES * len(events)
            + _DEAD_LETTER_BYTES * min(len(events), MAX_INVALID_EVENTS)
        )


def _list_unmatched(joined: JoinResult) -> list[_Failure]:
    parts = (click.to_records() for click in joined.unmatched)
    return [(part, 0, [(part.values[0], UNMATCHED_MESSAGE, UNMATCHED_REASON)]) for part in parts]
