"""Removes invalid and duplicate events from a log, so that all candidates get the same input."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np

from streamrank.batch.evaluation.grid import derive_options, get_free_switches
from streamrank.batch.evaluation.summary import LogSummary
from streamrank.boards import LocalBoardSet
from streamrank.boards.deduplication import EventDeduplicator
from streamrank.common.array_types import Ints, RecordArray
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.events import EventBatch, Rejection
from streamrank.formats.tables.batch import InputBatch
from streamrank.storage.event_ids import DUPLICATE
from streamrank.storage.hashing import Words


class _RecordingDeduplicator(EventDeduplicator):
    """Records the `first_participant` of each duplicate, which slicing a batch does not change."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.duplicates: list[int] = []

    def compute_board_keys(self, events: EventBatch, boards: Ints, selected: slice) -> Words:
        self._first_participants = events.event_headers["first_participant"]
        return super().compute_board_keys(events, boards, selected)

    def resolve_claims(self, claims: RecordArray, strict: bool) -> RecordArray:
        claims = super().resolve_claims(claims, strict)
        indices = claims["event"][claims["id_status"] == DUPLICATE]
        self.duplicates += self._first_participants[indices].tolist()
        return claims


def filter_valid_events(
    batches: Iterator[InputBatch],
    handle_rejections: Callable[[InputBatch, Sequence[Rejection]], None],
    options: ModelOptions,
    overrides: Mapping[str, ModelOptions],
    store: StoreOptions,
) -> Iterable[EventBatch]:
    """Yield the events that `fit` counts. Rejections can depend on the model and the history.

    The first batch determines two exceptions: a log of slates is validated with the switches that
    the grid may enable, and a log without `ts` is validated without `half_life`.
    """
    if (first_batch := next(batches, None)) is None:
        return
    summary = LogSummary()
    summary.add_events(first_batch.events)
    settings: dict[str, object] = {"estimator": "asr-mle"}
    settings |= dict.fromkeys(get_free_switches(summary, options, overrides), True)
    if not summary.dated_count:
        settings["half_life"] = None
    validator = LocalBoardSet(*derive_options(options, overrides, settings), store)
    validator.set_deduplicator(deduplicator := _RecordingDeduplicator(store.dedupe_window))
    for batch in chain([first_batch], batches):
        deduplicator.duplicates.clear()
        result = validator.apply_events(batch.events)
        handle_rejections(batch, result.rejections)
        is_skipped = np.isin(
            batch.events.event_headers["first_participant"], deduplicator.duplicates
        )
        is_skipped[[rejection.index for rejection in result.rejections]] = True
        skipped = np.flatnonzero(is_skipped).tolist()
        events = replace(batch.events, rejections=[])
        for previous_index, next_index in pairwise([-1, *skipped, len(events)]):
            if next_index > previous_index + 1:
                yield events.slice_events(previous_index + 1, next_index)
