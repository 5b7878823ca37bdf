"""A bounded journal of recent events, which makes late events and retractions exact.

The current state is defined as the base state after the journal's events, in time order and without
those that cancel. An event that extends that order is applied at once, and any other causes a
replay before the state is next read. The journal advances at fixed counts of members, so the state
does not depend on batch boundaries or on when it is read.
"""

import numpy as np
from numpy import uint64

from streamrank.boards.forecast_events import ForecastEvents, concatenate_events, take_events
from streamrank.boards.forecast_learning import learn_events
from streamrank.common.array_types import Floats, Ints, RecordArray
from streamrank.common.jit import jit_no_alloc
from streamrank.events.grammar import ORDER
from streamrank.model.forecast.state import (
    FEATURE_TERMS,
    ForecastArrays,
    Workspace,
    create_workspace,
)
from streamrank.storage.hashing import Words, mix_word

EPOCH_MEMBERS = 1 << 17  # the journal holds the current epoch and the previous one
_MAX_PARTS = 256
_CANCELLED_FRACTION = 1e-12  # of a weight; a smaller remainder is rounding error


class ForecastJournal:
    def __init__(self, arrays: ForecastArrays) -> None:
        # `middle` is `base` after the first `middle_count` events, if `_is_middle_valid`.
        self.current, self.middle, self.base = (_copy_arrays(arrays) for _ in range(3))
        self.middle_count = self.epoch_member_count = 0
        self.workspace: Workspace = create_workspace(2, arrays.blends.shape[2])
        self._parts: list[ForecastEvents] = []
        self._newest_time = self._newest_retraction_time = -np.inf
        self._is_stale, self._is_middle_valid = False, True

    @property
    def event_bytes(self) -> int:
        return sum(array.nbytes for part in self._parts for array in part)

    def reserve_workspace(self, source: ForecastEvents) -> Workspace:
        if (size := int(source.events["size"].max(initial=0))) > len(self.workspace.members):
            self.workspace = create_workspace(size, self.current.blends.shape[2])
        return self.workspace

    def append_events(self, source: ForecastEvents, order: Ints | None = None) -> None:
        """Add the events of `source` in `order`, by default in their own. This takes ownership."""
        self.reserve_workspace(source)
        if order is None and self.epoch_member_count + len(source.members) < EPOCH_MEMBERS:
            return self._append_part(source)
        order = np.arange(len(source.events)) if order is None else order
        ends, start, member_count = np.cumsum(source.events["size"][order], dtype=np.int64), 0, 0
        while start < len(order):
            end = int(ends.searchsorted(member_count + EPOCH_MEMBERS - self.epoch_member_count)) + 1
            self._append_part(part := take_events(source, order[start:end]))
            start, member_count = end, member_count + len(part.members)
            if self.epoch_member_count >= EPOCH_MEMBERS:
                self._advance_epoch()

    def get_events(self) -> ForecastEvents | None:
        """Return the journal as one part, valid until the next call, or None if it is empty."""
        if len(self._parts) > 1:
            self._parts = [concatenate_events(self._parts)]
        return self._parts[0] if self._parts else None

    def restore_events(self, source: ForecastEvents | None, counts: tuple[int, int]) -> None:
        """Start from `base`, with `source` and its (`middle_count`, `epoch_member_count`)."""
        self.current, self.middle = _copy_arrays(self.base), _copy_arrays(self.base)
        self.middle_count, self.epoch_member_count = counts
        self._parts, self._is_stale, self._is_middle_valid = [], True, False
        if source is not None:
            self.reserve_workspace(source)
            self._parts.append(source)

    def replay_if_stale(self) -> None:
        """Bring `current` up to date, from `middle` if the events before it have not changed."""
        if not self._is_stale or (journal := self.get_events()) is None:
            return
        weights = _cancel_retractions(journal, self.current.settings)
        order = np.flatnonzero(weights)
        order = order[np.argsort(journal.events["time"][order], kind="stable")]
        count = self.middle_count
        is_middle_kept = self._is_middle_valid and np.array_equal(order[:count], np.arange(count))
        is_middle_kept &= np.array_equal(weights[:count], journal.events["weight"][:count])
        journal.events["weight"] = weights
        _copy_rows(self.middle if is_middle_kept else self.base, self.current, journal)
        if not is_middle_kept:
            learn_events(self.current, journal, order[:count], self.workspace)
            _copy_rows(self.current, self.middle, journal)
        learn_events(self.current, journal, order[count:], self.workspace)
        self._parts = [journal := take_events(journal, order)]
        self._is_stale, self._is_middle_valid = False, len(order) >= count
        times, is_retraction = journal.events["time"], journal.events["weight"] < 0
        self._newest_time = times.max(initial=-np.inf)
        self._newest_retraction_time = times[is_retraction].max(initial=-np.inf)

    def _append_part(self, part: ForecastEvents) -> None:
        times = part.events["time"]
        self._is_stale = bool(
            self._is_stale
            or times[0] < self._newest_time
            or times[0] <= self._newest_retraction_time
            or part.events["weight"].min() < 0
            or (times[1:] < times[:-1]).any()
        )
        if not self._is_stale:
            learn_events(self.current, part, np.arange(len(times)), self.workspace)
            self._newest_time = float(times[-1])
        self._parts.append(part)
        self.epoch_member_count += len(part.members)
        if len(self._parts) > _MAX_PARTS:
            self.get_events()

    def _advance_epoch(self) -> None:
        self._is_stale |= not self._is_middle_valid
        self.replay_if_stale()
        journal = self.get_events()
        assert journal is not None
        self.base, self.middle = self.middle, self.base
        # The old base also lacks the events that the new one has, so all their rows are copied.
        _copy_rows(self.current, self.middle, journal)
        retained = take_events(journal, np.arange(self.middle_count, len(journal.events)))
        self._parts, self.middle_count = [retained], len(retained.events)
        self.epoch_member_count, self._is_middle_valid = 0, True


def _copy_arrays(arrays: ForecastArrays) -> ForecastArrays:
    return ForecastArrays._make(array.copy() for array in arrays)


def _copy_rows(source: ForecastArrays, target: ForecastArrays, journal: ForecastEvents) -> None:
    """Copy the rows of the items and boards that the events of `journal` modify."""
    items = _select_rows(journal.members["item"], len(source.items))
    boards = _select_rows(journal.events["board"], len(source.boards))
    slot_rows = source.settings["slot_row"][boards]
    row_indices = items, items, boards, boards, boards, boards, boards, slot_rows[slot_rows >= 0]
    for source_array, target_array, rows in zip(source, target, row_indices, strict=True):
        target_array[rows] = source_array.take(rows, axis=0)


def _select_rows(indices: Ints, size: int) -> Ints:
    """Return the distinct `indices`, or all below `size` if copying every row is cheaper."""
    if 16 * size < len(indices):
        return np.arange(size)  # the other rows are equal in all states
    is_present = np.zeros(size, np.bool_)
    is_present[indices] = True
    return np.flatnonzero(is_present)


def _cancel_retractions(journal: ForecastEvents, settings: RecordArray) -> Floats:
    """Return the weights that remain after each retraction has cancelled equal events."""
    weights = journal.events["weight"].copy()
    if (weights < 0).any():
        keys = np.empty(len(weights), np.uint64)
        _compute_event_keys(journal, settings, keys)
        candidates = np.flatnonzero(np.isin(keys, keys[weights < 0]))
        _cancel_groups(candidates[np.argsort(keys[candidates], kind="stable")], keys, weights)
    return weights


@jit_no_alloc
def _compute_event_keys(journal: ForecastEvents, settings: RecordArray, keys: Words) -> None:
    """Hash what determines each event's counts, so that equivalent forms have one key."""
    for index in range(len(keys)):
        event = journal.events[index]
        board, first = settings[event.board], event.first_member
        end = first + event.size
        has_no_choice = board.has_no_choice and event.shape != ORDER
        last_rank, last_side_count = journal.members[end - 1].rank, 0
        for member in journal.members[first:end]:
            last_side_count += member.rank == last_rank and not member.is_teammate
        key = mix_word(np.float64(event.time + 0.0).view(np.uint64)) + uint64(2 * event.board)
        key = mix_word(key + uint64(has_no_choice))
        for member_index in range(first, end):
            member = journal.members[member_index]
            # A single last side wins no choice, whether or not it is ranked.
            is_unranked = member.rank == last_rank and last_side_count == 1 and not has_no_choice
            rank = 0 if is_unranked else member.rank + 1
            word = mix_word(uint64(member.item) | uint64(rank) << uint64(32))
            word = mix_word(word + uint64(member.slot * (board.slot_row >= 0)))
            for feature in range(0 if member.is_teammate else board.term_count - FEATURE_TERMS):
                value = np.float64(journal.features[member_index, feature] + 0.0)
                key += mix_word(value.view(np.uint64) + mix_word(uint64(rank * 4096 + feature)))
            key += word
        keys[index] = key


@jit_no_alloc
def _cancel_groups(order: Ints, keys: Words, weights: Floats) -> None:
    """Cancel weights of opposite sign within each run of equal `keys[order]`, earliest first."""
    positive = 0
    for negative in range(len(order)):
        retraction = order[negative]
        if negative and keys[order[negative - 1]] != keys[retraction]:
            positive = negative
        while weights[retraction] < 0 and positive < len(order):
            event = order[positive]
            if keys[event] != keys[retraction]:
                break
            if weights[event] > 0:
                remainder = weights[event] + weights[retraction]
                if abs(remainder) <= _CANCELLED_FRACTION * weights[event]:
                    remainder = 0.0
                weights[event], weights[retraction] = max(remainder, 0.0), min(remainder, 0.0)
            positive += weights[event] <= 0
