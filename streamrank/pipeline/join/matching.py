"""The kernel that matches clicks to impressions, one record at a time.

A click by user stays open after it matches, since a better impression may not have been read yet.
"""

from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from streamrank.common.array_types import Floats, Ints, RecordArray
from streamrank.common.jit import jit_inline, jit_internal, jit_no_alloc, prefetch_element
from streamrank.events.rejection import MAX_PAIRS
from streamrank.pipeline.join.amendments import SlateBuffer, write_slates
from streamrank.pipeline.join.tables import (
    CHANGED,
    COUNTED,
    ENTRY_COUNT,
    HEAP_SIZE,
    OUTPUT_COUNT,
    JoinTables,
    append_entry,
    append_output,
    combine_user_and_item,
    get_chain_head,
    has_entry_before,
    index_click,
    index_impression,
    pop_oldest_entry,
)
from streamrank.storage.hashing import get_bucket_index

MAX_IMPRESSION_ITEMS = isqrt(MAX_PAIRS)  # so that no set of clicks makes its event invalid
DUPLICATE, TOO_LARGE = -1, -2  # in `JoinInput.entry_indices`
MATCHED, REPEATED = range(2)  # indices of `JoinInput.click_totals`
_ASSUMED_SLATE_SIZE = 16  # for the initial capacity of a step's amendments
_PREFETCH_DISTANCE = 4  # rows per stage
_MAX_CLICK_COUNT = 0xFFFF  # a member's count saturates


class JoinInput(NamedTuple):
    """One step's rows in record order, and the arrays for their results."""

    impressions: RecordArray
    impression_records: Ints  # the record index of each impression
    bounds: Ints  # impression k lists items[bounds[k] : bounds[k + 1]]
    items: Ints
    slots: Ints  # from 0; empty if every item's slot is its index in the list
    clicks: RecordArray
    click_records: Ints
    cutoffs: Floats  # by record: the entries with an earlier time expire after that record
    window: float
    entry_indices: Ints  # result: each impression's index in the table, DUPLICATE or TOO_LARGE
    click_totals: Ints  # result


def join_records(tables: JoinTables, rows: JoinInput) -> SlateBuffer:
    """Apply `rows`, and return the resulting slates. The tables must have capacity for all rows."""
    slate_count = len(rows.impressions) + 2 * len(rows.clicks) + 2
    item_count = 2 * len(rows.items) + _ASSUMED_SLATE_SIZE * 2 * len(rows.clicks)
    buffer, cursors = SlateBuffer.allocate_buffer(slate_count, item_count), np.zeros(3, np.int64)
    while not _join_from_cursors(tables, rows, buffer, cursors):
        buffer = buffer.grow_buffer()
    return buffer


@jit_no_alloc
def _join_from_cursors(
    tables: JoinTables, rows: JoinInput, buffer: SlateBuffer, cursors: Ints
) -> bool:
    """Continue at a record, an impression and a click. Return False if `buffer` is full."""
    impression, click = cursors[1], cursors[2]
    for record in range(cursors[0], len(rows.cutoffs) + 1):
        if tables.impressions.counts[OUTPUT_COUNT] and not write_slates(tables, record - 1, buffer):
            cursors[0], cursors[1], cursors[2] = record, impression, click
            return False
        if record == len(rows.cutoffs):
            break
        _prefetch_rows(tables, rows, impression, click)
        while impression < len(rows.impressions) and rows.impression_records[impression] == record:
            rows.entry_indices[impression] = _add_impression(tables, rows, impression)
            impression += 1
        while click < len(rows.clicks) and rows.click_records[click] == record:
            _add_click(tables, rows, rows.clicks[click])
            click += 1
        while has_entry_before(tables.impressions, rows.cutoffs[record]):
            tables.impressions.entries[pop_oldest_entry(tables.impressions)].is_open = False
        while has_entry_before(tables.clicks, rows.cutoffs[record]):
            _close_click(tables, pop_oldest_entry(tables.clicks))
    return True


@jit_inline
def _prefetch_rows(tables: JoinTables, rows: JoinInput, impression: Any, click: Any) -> None:
    """Prefetch for later rows in stages, since each address depends on the previous load."""
    heads: Any = tables.by_id.heads
    entries = tables.impressions.entries
    if impression + 3 * _PREFETCH_DISTANCE < len(rows.impressions):
        key = rows.impressions[impression + 2 * _PREFETCH_DISTANCE].key
        prefetch_element(heads, get_bucket_index(heads, key))
        entry = get_chain_head(tables.by_id, rows.impressions[impression + _PREFETCH_DISTANCE].key)
        prefetch_element(entries, entry)
        prefetch_element(tables.by_id.links, entry)
    if click + 3 * _PREFETCH_DISTANCE < len(rows.clicks):
        key = rows.clicks[click + 3 * _PREFETCH_DISTANCE].key
        prefetch_element(heads, get_bucket_index(heads, key))
        key = rows.clicks[click + 2 * _PREFETCH_DISTANCE].key
        prefetch_element(entries, get_chain_head(tables.by_id, key))
        entry = get_chain_head(tables.by_id, rows.clicks[click + _PREFETCH_DISTANCE].key)
        if entry >= 0:
            prefetch_element(tables.members, entries[entry].start)


@jit_inline
def _close_click(tables: JoinTables, entry: Any) -> None:
    click = tables.clicks.entries[entry]
    if click.is_open and click.impression < 0:
        append_output(tables.clicks, entry)
    click.is_open = False


@jit_inline
def _add_impression(tables: JoinTables, rows: JoinInput, row: int) -> Any:
    table, impression = tables.impressions, rows.impressions[row]
    first, end = rows.bounds[row], rows.bounds[row + 1]
    if end - first > MAX_IMPRESSION_ITEMS:
        return TOO_LARGE
    if impression.key and _find_by_id(tables, impression.key, impression.time, rows.window) >= 0:
        return DUPLICATE
    if table.counts[ENTRY_COUNT]:
        previous = table.entries[table.counts[ENTRY_COUNT] - 1]
        impression.start = previous.start + previous.size
    for index in range(first, end):
        if _find_member(tables, impression, np.uint32(rows.items[index])) < 0:
            member = tables.members[impression.start + impression.size]
            member.item_index = rows.items[index]
            member.slot = rows.slots[index] if len(rows.slots) else min(index - first, 0xFF)
            impression.size += 1
    entry = append_entry(table, impression)
    index_impression(tables, entry)
    append_output(table, entry)
    if tables.clicks.counts[HEAP_SIZE]:
        if impression.key:
            _match_clicks_by_id(tables, rows, entry)
        if impression.user:
            for index in range(impression.start, impression.start + impression.size):
                _match_clicks_by_user(tables, rows, entry, tables.members[index].item_index)
    return entry


@jit_inline
def _match_clicks_by_id(tables: JoinTables, rows: JoinInput, entry: Any) -> None:
    impression = tables.impressions.entries[entry]
    index = get_chain_head(tables.click_index, impression.key)
    while index >= 0:
        click = tables.clicks.entries[index]
        is_candidate = click.is_open and not click.is_by_user and click.key == impression.key
        if is_candidate and abs(click.time - impression.time) <= rows.window:
            _assign_click(tables, rows, click, entry)
            _close_click(tables, index)
        index = tables.click_index.links[index]


@jit_inline
def _match_clicks_by_user(tables: JoinTables, rows: JoinInput, entry: Any, item: Any) -> None:
    """Assign to the new impression `entry` each click on `item` for which it is the best match."""
    entries = tables.impressions.entries
    user, time = entries[entry].user, entries[entry].time
    index = get_chain_head(tables.click_index, combine_user_and_item(user, item))
    while index >= 0:
        click = tables.clicks.entries[index]
        is_candidate = click.is_open and click.is_by_user and click.key == user
        if is_candidate and click.item_index == item and abs(click.time - time) <= rows.window:
            if click.impression < 0:
                _assign_click(tables, rows, click, entry)
            elif entries[click.impression].is_open:
                if _is_better_match(time, entries[click.impression].time, click.time):
                    _assign_click(tables, rows, click, entry)
                elif click.time < time:
                    return  # its impression is also a better match for every earlier click
        index = tables.click_index.links[index]


@jit_inline
def _is_better_match(time: float, current_time: float, click_time: float) -> bool:
    """Prefer the latest impression up to `click_time`, and without one the earliest after it."""
    if current_time <= click_time:
        return current_time <= time <= click_time
    return time < current_time


@jit_inline
def _add_click(tables: JoinTables, rows: JoinInput, click: Any) -> None:
    if click.is_by_user:
        match = _find_by_user(tables, click, rows.window)
    else:
        match = _find_by_id(tables, click.key, click.time, rows.window)
    if match >= 0:
        _assign_click(tables, rows, click, match)
    if match < 0 or click.is_by_user:
        index_click(tables, append_entry(tables.clicks, click))
    elif click.impression < 0:  # its impression does not list the item
        _close_click(tables, append_entry(tables.clicks, click))


@jit_inline
def _find_by_id(tables: JoinTables, key: Any, time: float, window: float) -> Any:
    entry = get_chain_head(tables.by_id, key)
    while entry >= 0:
        impression = tables.impressions.entries[entry]
        if impression.key == key and impression.is_open and abs(impression.time - time) <= window:
            break
        entry = tables.by_id.links[entry]
    return entry


@jit_inline
def _find_by_user(tables: JoinTables, click: Any, window: float) -> Any:
    entry, match = get_chain_head(tables.by_user, click.key), -1
    while entry >= 0 and click.time - tables.impressions.entries[entry].time <= window:
        impression = tables.impressions.entries[entry]
        is_candidate = impression.user == click.key and impression.time - click.time <= window
        if (
            is_candidate
            and impression.is_open
            and _find_member(tables, impression, click.item_index) >= 0
        ):
            match = entry
            if impression.time <= click.time:
                break
        entry = tables.by_user.links[entry]
    return match


@jit_inline
def _find_member(tables: JoinTables, impression: Any, item: Any) -> int:
    for index in range(impression.start, impression.start + impression.size):
        if tables.members[np.uint64(index)].item_index == item:
            return index
    return -1


@jit_internal
def _assign_click(tables: JoinTables, rows: JoinInput, click: Any, entry: Any) -> None:
    """Move `click` to the impression `entry`, if that lists its item."""
    index = _find_member(tables, tables.impressions.entries[entry], click.item_index)
    if index < 0:
        return
    if click.impression < 0:
        rows.click_totals[REPEATED if tables.members[index].click_count else MATCHED] += 1
    else:
        previous = _find_member(
            tables, tables.impressions.entries[click.impression], click.item_index
        )
        _change_click_count(tables, np.int64(click.impression), previous, -1)
    click.impression = entry
    _change_click_count(tables, entry, index, 1)


@jit_inline
def _change_click_count(tables: JoinTables, entry: Any, member_index: int, change: int) -> None:
    impression, member = tables.impressions.entries[entry], tables.members[member_index]
    if member.click_count < _MAX_CLICK_COUNT:
        member.click_count += change
    if impression.status == COUNTED and (member.click_count > 0) != member.is_counted_as_clicked:
        impression.status = CHANGED
        append_output(tables.impressions, entry)
