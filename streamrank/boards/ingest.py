"""Applies a batch of events to the store: validation, limits, de-duplication and counting."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from streamrank.boards import admission
from streamrank.boards.admission import OVER_LIMIT, IngestBatch, ItemRegistry, admit_events
from streamrank.boards.choices import (
    GENERAL_EVENTS,
    PAIR_DRAWS,
    ChoiceBuffer,
    count_max_members,
    write_choices,
)
from streamrank.boards.decay import apply_rate_history
from streamrank.boards.deduplication import EventDeduplicator, build_claims
from streamrank.boards.general_choices import (
    EventCounts,
    RowUpdater,
    add_general_events,
    add_pair_draws,
)
from streamrank.boards.pairwise import convert_counts
from streamrank.boards.registry import BoardRegistry
from streamrank.boards.validation import BoardRules, validate_board_rules
from streamrank.common.array_types import Floats, Ints
from streamrank.common.errors import EventError
from streamrank.common.text import format_value
from streamrank.config.model_options import StoreOptions
from streamrank.events import EventBatch, Rejection
from streamrank.events.board_lists import expand_board_lists
from streamrank.events.grammar import HIDE
from streamrank.events.rejection import ErrorCode, create_rejection
from streamrank.model.solvers.incremental import update_residuals
from streamrank.storage.counts import Counts, allocate_counts, slice_counts
from streamrank.storage.event_ids import CONFLICT, DUPLICATE
from streamrank.storage.store import CountStore

CountUpdater = Callable[[CountStore, Counts], None]
HiddenMarks = dict[tuple[str, str], tuple[float, bool]]  # (board, item) → (event time, hidden)

_NO_FLAGS = np.zeros(0, np.bool_)
_CHUNK_SIZE = 1 << 15  # maximum items or set members per kernel call
_RESCALE_HALF_LIVES = 8  # stored counts exceed the decayed ones by at most 2 ** this


class BoardLimitError(EventError):
    """An event names a new board, but there are `max_boards` boards already."""


@dataclass(frozen=True)
class IngestResult:
    """The outcome of a batch, and prediction metrics of the scores from before the batch."""

    event_count: int
    duplicate_count: int
    rejections: list[Rejection]
    log_loss: float  # summed over `predicted_weight`, the choices' total weight
    predicted_weight: float
    hit_weight: float  # the weight of the choices won by the highest-scoring member
    marks: HiddenMarks = field(default_factory=dict)  # of the items in mark events
    guess_log_loss: float = 0.0  # as `log_loss`, with all outcomes of a choice equally probable

    def concatenate_with(self, event_count: int, later: "IngestResult") -> "IngestResult":
        """Combine this result, for `event_count` events, with the result of the next batch."""
        return IngestResult(
            self.event_count + later.event_count,
            self.duplicate_count + later.duplicate_count,
            self.rejections + [replace(r, index=r.index + event_count) for r in later.rejections],
            self.log_loss + later.log_loss,
            self.predicted_weight + later.predicted_weight,
            self.hit_weight + later.hit_weight,
            self.marks | later.marks,
            self.guess_log_loss + later.guess_log_loss,
        )


class EventWriter:
    def __init__(
        self,
        registry: BoardRegistry,
        limits: StoreOptions,
        update_counts: CountUpdater,
        update_rows: RowUpdater,
    ) -> None:
        self._update_counts, self._update_rows = update_counts, update_rows
        self.deduplicator = EventDeduplicator(limits.dedupe_window)
        self._registry, self._store, self._limits = registry, registry.store, limits
        self.batch_number = 1

    @property
    def _item_capacity(self) -> int:
        return self._limits.max_items - self._store.get_count("items")

    def apply_events(self, events: EventBatch, strict: bool) -> IngestResult:
        if events.board_lists is None:
            return self._apply_rows(events, strict, False)
        rows, sources = expand_board_lists(events)
        try:
            result = self._apply_rows(rows, strict, True)
        except EventError as error:
            raise type(error)(str(error), int(sources[error.index]), error.reason) from None
        first_rejections = {int(sources[r.index]): r for r in reversed(result.rejections)}
        rejections = [replace(r, index=index) for index, r in sorted(first_rejections.items())]
        return replace(result, rejections=rejections)

    def _apply_rows(self, events: EventBatch, strict: bool, has_lists: bool) -> IngestResult:
        """Apply rows of one board each. If `has_lists`, an event may have several rows."""
        assignment = validate_board_rules(self._registry, events, self._limits.max_boards)
        boards, rejections, new_boards, rules, over_board_limit, features = assignment
        repeats, weights = np.ones(len(events), np.int64), events.weights
        if events.repeat_counts is not None:
            repeats, weights = events.repeat_counts.astype(np.int64), weights * events.repeat_counts
        may_match_times = _may_match_times(events, rules)
        batch = IngestBatch(
            events.event_headers,
            events.participants,
            events.tokens.fingerprints,
            weights,
            events.times.copy() if may_match_times else events.times,
            events.has_ts,
            repeats,
            boards,
            np.empty(len(events.participants), np.uint32),
            features,
            _NO_FLAGS,
        )
        if strict:  # all checks precede the first modification
            rejections += self._check_item_limit(batch, new_boards)
            _raise_first_rejection(rejections, over_board_limit)
            rejections += self._deduplicate_events(events, batch, rules, slice(0, None), True)
            _raise_first_rejection(rejections, over_board_limit)
        elif new_boards and len(events.participants) + len(new_boards) > self._item_capacity:
            # Bisect, so that no board is created for an event that `max_items` then rejects.
            starts = np.flatnonzero(~events.event_headers["is_continuation"])
            if (half := int(starts[len(starts) // 2])) > 0:
                first_half, second_half = (
                    self._apply_rows(events.slice_events(*ends), strict, has_lists)
                    for ends in ((0, half), (half, len(events)))
                )
                return first_half.concatenate_with(half, second_half)
            if rejections := self._check_item_limit(batch, new_boards):
                return IngestResult(0, 0, rejections, 0.0, 0.0, 0.0)
        if new_boards:
            self._registry.create_boards(new_boards)
        count_before, start = self._store.boards["events"].sum(), 0
        self.batch_number += 1
        while start < len(events):
            end = len(events)
            if not strict:
                # `max_items` is applied first, so that the id of a rejected event is not stored.
                end = self._apply_item_limit(batch, start, 0)
                rows = slice(start, end)
                rejections += self._deduplicate_events(events, batch, rules, rows, False)
            self._admit_events(events, batch, start, end)
            start = end
        loss, hits, predicted, guess = self._count_choices(batch, events.margins)

        counted, duplicates = int(self._store.boards["events"].sum() - count_before), 0
        if counted != len(events) or events.repeat_counts is not None:
            duplicates = int(np.count_nonzero(boards == admission.DUPLICATE_EVENT))
            over_limit = np.flatnonzero(boards == OVER_LIMIT)
            rejections += [create_rejection(i, ErrorCode.MAX_ITEMS) for i in over_limit]
            rejections.sort(key=lambda rejection: rejection.index)
        if has_lists:
            counted, duplicates = _count_listed_events(batch)
        marks = self._collect_marks(events, batch)
        return IngestResult(counted, duplicates, rejections, loss, predicted, hits, marks, guess)

    def _collect_marks(self, events: EventBatch, batch: IngestBatch) -> HiddenMarks:
        rows = np.flatnonzero(batch.headers["shape"] >= HIDE)
        if not len(rows := rows[batch.boards[rows] >= 0]):
            return {}
        participants = batch.headers["first_participant"][rows]
        boards = [self._registry.boards[index].name for index in batch.boards[rows].tolist()]
        items = events.tokens.decode_strings(events.participants["token"][participants])
        marks = self._store.marks[batch.items[participants]][["time", "hidden"]].tolist()
        return dict(zip(zip(boards, items, strict=True), marks, strict=True))

    def _deduplicate_events(
        self, events: EventBatch, batch: IngestBatch, rules: BoardRules, rows: slice, strict: bool
    ) -> list[Rejection]:
        """Update `batch` with the status and time of the events `rows`. Return the conflicts."""
        if not (events.has_ids or _may_match_times(events, rules)):
            return []
        board_keys = self.deduplicator.compute_board_keys(events, batch.boards, rows)
        if not len(claims := build_claims(events, batch, rules, board_keys, rows.start)):
            return []
        claims = self.deduplicator.resolve_claims(claims, strict)
        indices, statuses = claims["event"], claims["id_status"]
        needs_time = claims["needs_time"]
        batch.times[indices[needs_time]] = claims["time"][needs_time]
        batch.boards[indices[statuses == DUPLICATE]] = admission.DUPLICATE_EVENT
        batch.boards[conflicts := indices[statuses == CONFLICT]] = admission.CONFLICTING
        ids = events.tokens.decode_strings(events.event_headers["id"][conflicts])
        return [
            create_rejection(index, ErrorCode.CONFLICT, value=format_value(event_id))
            for index, event_id in zip(conflicts.tolist(), ids, strict=True)
        ]

    def _apply_item_limit(self, batch: IngestBatch, start: int, reserved_count: int) -> int:
        capacity = self._item_capacity - reserved_count
        return admission.apply_item_limit(self._store.item_table, batch, start, capacity)

    def _check_item_limit(self, batch: IngestBatch, new_boards: list[str]) -> list[Rejection]:
        """Return the rejection of the first event that exceeds `max_items`, if there is one."""
        reserved = sum(self._registry.get_options(name).no_choice for name in new_boards)
        end = self._apply_item_limit(batch, 0, reserved)
        index = np.flatnonzero(batch.boards == OVER_LIMIT).min(initial=end)
        return [create_rejection(index, ErrorCode.MAX_ITEMS)] if index < len(batch.boards) else []

    def _admit_events(self, events: EventBatch, batch: IngestBatch, start: int, end: int) -> None:
        store, next_event, chunk_size = self._store, start, min(len(batch.items), _CHUNK_SIZE)
        while next_event < end:
            capacity = max(chunk_size, int(events.event_headers["size"][next_event]))
            store.reserve_items(capacity)
            known_count, new_tokens = store.get_count("items"), np.empty(capacity, np.int64)
            items = ItemRegistry(store.item_table, store.marks, new_tokens, self.batch_number)
            next_event = admit_events(store.arrays, items, batch, next_event, end, capacity)
            if added := store.get_count("items") - known_count:
                self._register_items(events.tokens.decode_strings(new_tokens[:added]), known_count)
                new_items = slice(known_count, known_count + added)
                self._registry.set_id_hashes(new_items, batch.fingerprints[new_tokens[:added]])

    def _register_items(self, names: list[str], first: int) -> None:
        items, boards = range(first, first + len(names)), self._registry.boards
        board_indices = self._store.arrays.items["board"][first : items.stop]
        if board_indices.min() == board_indices.max():
            boards[board_indices[0]].register_items(names, items)
        else:
            for board_index, name, item in zip(board_indices.tolist(), names, items, strict=True):
                boards[board_index].register_items((name,), (item,))

    def _count_choices(self, batch: IngestBatch, margins: Floats | None) -> list[float]:
        """Count the batch's choices. Return the log loss, hit weight, weight and guessing loss."""
        store, records, metrics = self._store, self._store.boards, np.array([0.0, 0, 0, 1, 0])
        if forecaster := self._registry.forecaster:
            forecaster.reserve_items(store.get_count("items"))
            forecaster.apply_batch(batch, margins, metrics)
            batch = batch._replace(is_dynamic=forecaster.arrays.settings["term_count"] > 0)
        limits = records["landmark"] + _RESCALE_HALF_LIVES * records["half_life"]
        for index in np.flatnonzero((records["newest_time"] > limits) & (records["half_life"] > 0)):
            self._registry.boards[index].rescale_counts()
        if histories := self._registry.rate_histories:
            times, factors = apply_rate_history(histories, records, batch.boards, batch.times)
            batch = batch._replace(times=times, weights=batch.weights * factors)
        is_tracking = records["residual_mode"].any()
        has_pairwise, id_hashes = records["is_pairwise"].any(), self._registry.id_hashes
        chunk_size = min(4 * len(batch.items), _CHUNK_SIZE)
        lengths, next_event = np.zeros(2, np.int64), 0
        list_lengths, shape = np.zeros(2, np.int64), (2, len(batch.headers))
        events, event_counts = np.empty(shape, np.uint32), np.empty(shape)
        while next_event < len(batch.headers):
            capacity = max(chunk_size, count_max_members(store.arrays, batch, next_event))
            counts = allocate_counts(capacity, capacity // 2, capacity)
            buffer = ChoiceBuffer(counts, lengths, metrics, list_lengths, events, event_counts)
            next_event = write_choices(store.arrays, batch, buffer, next_event)
            counts = slice_counts(counts, *lengths)
            for chunk in convert_counts(store, id_hashes, counts) if has_pairwise else (counts,):
                self._update_counts(store, chunk)
                if is_tracking:
                    update_residuals(store.arrays, chunk)
        if size := list_lengths[GENERAL_EVENTS]:
            source = EventCounts(events[GENERAL_EVENTS, :size], event_counts[GENERAL_EVENTS, :size])
            add_general_events(store, batch, source, metrics, self._update_rows)
        if size := list_lengths[PAIR_DRAWS]:
            source = EventCounts(events[PAIR_DRAWS, :size], event_counts[PAIR_DRAWS, :size])
            add_pair_draws(store, batch, source)
        loss, hits, predicted, likelihood, set_guess_loss = metrics.tolist()
        guess_loss = predicted * math.log(2) + set_guess_loss
        return [loss - math.log(likelihood), hits, predicted, guess_loss]


def _count_listed_events(batch: IngestBatch) -> tuple[int, int]:
    """Return the numbers of events that counted on any board, and that were duplicates on all."""
    starts = np.flatnonzero(~batch.headers["is_continuation"])
    statuses = np.maximum.reduceat(batch.boards, starts)
    duplicate_count = np.count_nonzero(statuses == admission.DUPLICATE_EVENT)
    return int(batch.repeat_counts[starts][statuses >= 0].sum()), int(duplicate_count)


def _may_match_times(events: EventBatch, rules: BoardRules) -> bool:
    """Return whether the deduplicator may replace the time of any of `events`."""
    return events.raw_times is not None and bool(rules.decays.any())


def _raise_first_rejection(rejections: list[Rejection], over_board_limit: Ints) -> None:
    if rejections:
        first = min(rejections, key=lambda rejection: rejection.index)
        error_type = BoardLimitError if first.index in over_board_limit else EventError
        raise error_type(first.message, first.index, first.reason)
