"""De-duplication windows for event ids and capped times. A claim is one event's lookup in them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy import uint64

from streamrank.boards.admission import BOARD_KEY_STEP, IngestBatch
from streamrank.boards.decay import compute_time_limit
from streamrank.boards.validation import BoardRules
from streamrank.common.array_types import Floats, Ints, RecordArray
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.events import EventBatch
from streamrank.events.grammar import HIDE, ORDER, SLATE
from streamrank.storage import dedupe, event_ids
from streamrank.storage.dedupe import KEY, TAG, VALUE, DedupeWindow
from streamrank.storage.hashing import Word, Words, mix_word, remix_word

ArrayNames = tuple[str, str, str]  # in a state: id keys, their values, and the time window

ARRAY_NAMES = ("event_ids", "event_payloads", "capped_times")
_NO_ENTRIES: Words = np.zeros((0, 3), uint64)


class EventDeduplicator:
    """Two windows of `size` entries, each allocated on first use."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._ids: DedupeWindow | None = None
        self._times: DedupeWindow | None = None

    def count_entries(self) -> int:
        return sum(dedupe.count_entries(window) for window in (self._ids, self._times) if window)

    def compute_board_keys(self, events: EventBatch, boards: Ints, selected: slice) -> Words:
        """Return a per-board salt for each selected event, so that ids are scoped to a board."""
        return boards[selected].astype(uint64) * BOARD_KEY_STEP

    def resolve_claims(self, claims: RecordArray, strict: bool) -> RecordArray:
        """Return `claims` with their statuses and times. If `strict`, a conflict stores nothing."""
        if claims["has_id"].any():
            self._ids = self._ids or dedupe.create_window(self._size, _NO_ENTRIES)
            log_size = event_ids.MAX_WRITES_PER_CHECK * len(claims) if strict else 0
            event_ids.check_ids(self._ids, claims, dedupe.create_undo_log(log_size))
            if strict and (claims["id_status"] == event_ids.CONFLICT).any():
                return claims
        if claims["needs_time"].any():
            # A separate time claim follows the id claim of its event; see `_separate_time_claims`.
            is_separate = claims["event"][1:] == claims["event"][:-1]
            is_rejected = claims["id_status"][:-1] != event_ids.ACCEPTED
            claims["id_status"][1:][is_separate & is_rejected] = event_ids.DUPLICATE
            self._times = self._times or dedupe.create_window(self._size, _NO_ENTRIES)
            event_ids.match_times(self._times, claims, dedupe.create_undo_log(0))
        return claims

    def export_arrays(self, names: ArrayNames = ARRAY_NAMES) -> dict[str, Any]:
        windows = self._ids, self._times
        ids, times = (dedupe.export_entries(w) if w else _NO_ENTRIES for w in windows)
        # Matched times stay as zeroed rows, so that a restored window evicts in the same order.
        return dict(zip(names, (ids[:, :VALUE].copy(), ids[:, VALUE].copy(), times), strict=True))

    def import_arrays(
        self, arrays: Mapping[str, Any], now: float | None, names: ArrayNames = ARRAY_NAMES
    ) -> None:
        """Load the windows, without times after `now`. Format 1 has only the first of `names`."""
        if len(keys := arrays[names[0]]):
            values = arrays.get(names[1], np.zeros(len(keys), uint64))
            self._ids = dedupe.create_window(self._size, np.column_stack([keys, values]))
        if len(times := np.array(arrays.get(names[2], _NO_ENTRIES))):
            is_valid = times[:, VALUE].view(np.float64) <= compute_time_limit(now)
            times[~is_valid, KEY] = times[~is_valid, TAG] = 0
            self._times = dedupe.create_window(self._size, times)


def build_claims(
    events: EventBatch, batch: IngestBatch, rules: BoardRules, board_keys: Words, start: int
) -> RecordArray:
    """Return the claims of the valid events among the `len(board_keys)` from index `start`."""
    claims = np.empty(len(board_keys), event_ids.ID_CHECK)
    raw_times = events.times if events.raw_times is None else events.raw_times
    count = _write_claims(batch, events.weights, raw_times, rules, board_keys, start, claims)
    if events.has_change_ids:
        return _separate_time_claims(claims[:count], board_keys, start)
    return claims[:count]


def _separate_time_claims(claims: RecordArray, board_keys: Words, start: int) -> RecordArray:
    """Split each claim on both windows in two, so that its time is matched without its id."""
    counts = 1 + (claims["has_id"] & claims["needs_time"])
    claims, rows = claims.repeat(counts), counts.cumsum()[counts == 2] - 1
    claims["needs_time"][rows - 1] = claims["has_id"][rows] = False
    claims["key"][rows], claims["tag"][rows] = board_keys[claims["event"][rows] - start], 0
    return claims


@jit_no_alloc
def _write_claims(
    batch: IngestBatch,
    weights: Floats,
    raw_times: Floats,
    rules: BoardRules,
    board_keys: Words,
    start: int,
    claims: RecordArray,
) -> int:
    count = 0
    for event in range(start, start + len(claims)):
        header, board = batch.headers[event], batch.boards[event]
        if board < 0:
            continue
        needs_time = (
            rules.decays[board]
            and header.shape < HIDE
            and (header.retract or raw_times[event] > batch.times[event])
        )
        if header.id >= 0 or needs_time:
            claim = claims[count]
            claim.key, claim.tag = board_keys[event - start], 0
            if header.id >= 0:
                claim.key += batch.fingerprints[header.id, 0]
                claim.tag = batch.fingerprints[header.id, 1]
            claim.payload = _hash_payload(batch, event, weights[event], rules)
            claim.ts, claim.time, claim.event = raw_times[event], batch.times[event], event
            claim.has_id, claim.needs_time = header.id >= 0, needs_time
            claim.retract, claim.id_status = header.retract, event_ids.ACCEPTED
            if header.is_continuation and header.id >= 0:
                claim.id_status = event_ids.CONTINUATION
            count += 1
    return count


@jit_inline
def _hash_payload(batch: IngestBatch, event: int, weight: float, rules: BoardRules) -> Word:
    """Hash the choices that an event implies on its board, independently of its JSON form.

    Checkpoints store the result, so this function is part of their format.
    """
    header, board = batch.headers[event], batch.boards[event]
    total, side_hash, team_hash, unranked_count = uint64(0), uint64(0), uint64(0), 0
    for index in range(header.first_participant, header.first_participant + header.size):
        participant = batch.participants[index]
        slot = uint64(participant.slot) if rules.position_bias[board] else uint64(0)
        position = uint64(participant.rank) << uint64(8) | slot
        member_hash = mix_word(batch.fingerprints[participant.token, 0] + remix_word(position))
        for column in range(rules.feature_counts[board]):
            value = np.float64(batch.features[index, column]).view(np.uint64)
            member_hash = mix_word(member_hash + remix_word(value))
        if not participant.is_teammate:
            total, side_hash = total + team_hash, uint64(0)
        side_hash += member_hash
        # Teams are mixed again, so that two draws with different teams of the same members differ.
        team_hash = remix_word(side_hash) if participant.is_teammate else member_hash
        unranked_count += participant.rank == header.rank_count
    total += team_hash
    is_order = header.shape == SLATE and not rules.no_choice[board]
    shape = ORDER if is_order else np.int64(header.shape)
    # Unranked items do not tie with each other, unlike items that share the last rank.
    form = uint64(2 * shape + (unranked_count > 1))
    total += mix_word(np.float64(weight).view(np.uint64) + remix_word(form))
    return remix_word(total) | uint64(1)
