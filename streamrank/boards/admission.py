"""Kernels that admit validated events: the item limit, item indices, clocks and hidden marks."""

from typing import Any, NamedTuple

from numpy import uint64

from streamrank.common.array_types import Flags, Floats, Ints, RecordArray
from streamrank.common.jit import jit_inline, jit_no_alloc, prefetch_element
from streamrank.events.grammar import HIDE, SHOW
from streamrank.storage import hashing
from streamrank.storage.hashing import Words, find_key, get_bucket_index, insert_key
from streamrank.storage.store import StoreArrays

# Status codes that replace an event's board index. All are negative, like NO_BOARD.
DUPLICATE_EVENT, OVER_LIMIT, CONFLICTING = -3, -4, -5
BOARD_KEY_STEP = uint64(0x9E3779B97F4A7C16)
_PREFETCH_DISTANCE = 16  # participants


class IngestBatch(NamedTuple):
    """The arrays of a batch of events that the ingest kernels read and write."""

    headers: RecordArray
    participants: RecordArray
    fingerprints: Words
    weights: Floats
    times: Floats
    has_ts: Flags
    repeat_counts: Ints
    boards: Ints  # the board index of each event
    items: Ints  # the item index of each participant
    features: Floats  # by participant, then by index in its board's option `features`
    is_dynamic: Flags  # by board: whether the forecast model scores its events; empty if none does


class ItemRegistry(NamedTuple):
    """The item lookup table and hidden marks that `admit_events` updates."""

    item_table: Words
    marks: RecordArray
    new_tokens: Ints  # the token of each item that this call added
    batch_number: int  # the batch's sequence number


@jit_inline
def is_event_scored(batch: IngestBatch, event: Any) -> Any:
    """Return whether the prediction metrics include the store's prediction of `event`."""
    is_dynamic = len(batch.is_dynamic) > 0 and batch.is_dynamic[uint64(batch.boards[event])]
    return not (is_dynamic or batch.headers[event].retract)


@jit_inline
def compute_item_key(fingerprints: Words, token: Any, board: Any) -> tuple[Any, Any]:
    """Return the 128-bit key of the item id `token` on `board`."""
    return fingerprints[token, 0] + uint64(board) * BOARD_KEY_STEP, fingerprints[token, 1]


@jit_inline
def _compute_participant_key(batch: IngestBatch, index: Any, board: Any) -> tuple[Any, Any]:
    return compute_item_key(batch.fingerprints, batch.participants[index].token, board)


@jit_no_alloc
def admit_events(
    arrays: StoreArrays,
    registry: ItemRegistry,
    batch: IngestBatch,
    start: int,
    end: int,
    capacity: int,
) -> int:
    """Admit events before `end` while at most `capacity` items are added. Return the next index."""
    totals = arrays.totals[0]
    known_count = totals.items
    for event in range(start, end):
        header, board_index = batch.headers[event], batch.boards[event]
        if board_index < 0:
            continue
        if totals.items + header.size > known_count + capacity:
            return event

        first = header.first_participant
        for index in range(uint64(first), uint64(first + header.size)):
            ahead = index + uint64(_PREFETCH_DISTANCE)
            if ahead < len(batch.participants):  # assumes the same board
                key, _ = _compute_participant_key(batch, ahead, board_index)
                bucket_index = get_bucket_index(registry.item_table, key | uint64(1))
                prefetch_element(registry.item_table, bucket_index)
            token = batch.participants[index].token
            key, tag = compute_item_key(batch.fingerprints, token, board_index)
            item = find_key(registry.item_table, key, tag)
            if item < 0:
                item = totals.items
                insert_key(registry.item_table, key, tag, item)
                arrays.items[item].board, arrays.items[item].parent = board_index, item
                registry.new_tokens[item - known_count] = token
                totals.items += 1
            batch.items[index] = item

        board = arrays.boards[uint64(board_index)]
        board.events += batch.repeat_counts[event]
        board.pending_batch = board.pending_batch or registry.batch_number
        if header.shape >= HIDE:
            mark = registry.marks[batch.items[first]]
            _update_mark(mark, batch.times[event], header.shape != SHOW, batch.has_ts[event])
        elif batch.times[event] > board.newest_time:
            board.newest_time = batch.times[event]
    return end


def apply_item_limit(item_table: Words, batch: IngestBatch, start: int, capacity: int) -> int:
    """Return the end of the longest event range from `start` with at most `capacity` new items.

    An event in the range whose own new items exceed `capacity` is marked OVER_LIMIT and adds none.
    The range is never empty.
    """
    if len(batch.participants) <= capacity:
        return len(batch.headers)
    capacity = max(capacity, 0)
    pending = hashing.reserve_keys(hashing.create_hash_table(), capacity)
    return _find_range_end(item_table, pending, batch, start, capacity)


@jit_no_alloc
def _find_range_end(
    known: Words, pending: Words, batch: IngestBatch, start: int, capacity: int
) -> int:
    pending_count, first_row, new_count = 0, start, 0
    for event in range(start, len(batch.headers)):
        header, board = batch.headers[event], batch.boards[event]
        if board < 0:
            continue
        if not header.is_continuation:
            first_row, new_count = event, _count_new_items(known, batch, event)
        if new_count > capacity:
            batch.boards[event] = OVER_LIMIT
        elif new_count:
            for index in range(header.first_participant, header.first_participant + header.size):
                key, tag = _compute_participant_key(batch, index, board)
                if find_key(known, key, tag) < 0 and find_key(pending, key, tag) < 0:
                    if pending_count == capacity:
                        return first_row
                    insert_key(pending, key, tag, pending_count)
                    pending_count += 1
    return len(batch.headers)


@jit_inline
def _count_new_items(known: Words, batch: IngestBatch, first_row: int) -> int:
    """Return the number of items that the event in `first_row` adds, on all its boards."""
    new_count = 0
    for row in range(first_row, len(batch.headers)):
        header = batch.headers[row]
        if row > first_row and not header.is_continuation:
            break
        for index in range(header.first_participant, header.first_participant + header.size):
            key, tag = _compute_participant_key(batch, index, batch.boards[row])
            new_count += find_key(known, key, tag) < 0
    return new_count


@jit_inline
def _update_mark(mark: Any, time: float, hidden: bool, has_ts: bool) -> None:
    """Keep the mark with the later time. On a tie, keep hidden, or without `ts` the new mark."""
    if not mark.is_recorded or time > mark.time or (time == mark.time and (hidden or not has_ts)):
        mark.time, mark.hidden, mark.is_recorded = time, hidden, True


@jit_no_alloc
def merge_mark_records(marks: RecordArray, indices: Ints, updates: RecordArray) -> None:
    """Merge one shard's `updates` into `marks[indices]`."""
    for i in range(len(indices)):
        _update_mark(marks[indices[i]], updates[i].time, updates[i].hidden, True)


@jit_no_alloc
def insert_item_keys(table: Words, fingerprints: Words, boards: Ints, items: Ints) -> None:
    """Insert the keys of `items`, none of which may be in `table` already."""
    for token in range(len(fingerprints)):
        key, tag = compute_item_key(fingerprints, token, boards[token])
        insert_key(table, key, tag, items[token])
