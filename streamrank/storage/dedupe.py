"""A bounded map from 128-bit keys to 64-bit values, with the newest entries in a ring buffer.

Each bucket chains its entries from newest to oldest, so an entry expires without being deleted: a
search stops at the first serial number outside the window.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Ints
from streamrank.common.jit import jit_inline, jit_no_alloc, prefetch_element
from streamrank.storage.hashing import Word, Words

KEY, TAG, VALUE, PREVIOUS = range(4)  # columns of the ring; PREVIOUS is a serial number
_ROW, _IS_APPEND = 4, 5  # further columns of an undo log


class DedupeWindow(NamedTuple):
    ring: Words
    buckets: Ints  # the serial number of each bucket's newest entry; they start at 1
    last: Ints  # shape (1,): the newest serial number


class UndoLog(NamedTuple):
    """The ring buffer's rows before each write. A log with capacity 0 records nothing."""

    rows: Words
    size: Ints  # shape (1,): the number of rows in use


def create_undo_log(capacity: int) -> UndoLog:
    return UndoLog(np.empty((capacity, 6), uint64), np.zeros(1, np.int64))


def create_window(size: int, entries: Words) -> DedupeWindow:
    """Create a window of `size` rows from `entries`: rows of KEY, TAG and VALUE, oldest first."""
    buckets = np.zeros(1 << size.bit_length(), np.int64)
    window = DedupeWindow(np.zeros((size, 4), uint64), buckets, np.zeros(1, np.int64))
    _append_entries(window, np.ascontiguousarray(entries), create_undo_log(0))
    return window


def count_entries(window: DedupeWindow) -> int:
    return min(int(window.last[0]), len(window.ring))


def export_entries(window: DedupeWindow) -> Words:
    """Return the rows of KEY, TAG and VALUE, oldest first."""
    end = int(window.last[0]) + 1
    return window.ring[np.arange(end - count_entries(window), end) % len(window.ring), :PREVIOUS]


@jit_inline
def _get_bucket(window: DedupeWindow, key: Word) -> Word:
    return key & uint64(len(window.buckets) - 1)


@jit_inline
def prefetch_bucket(window: DedupeWindow, key: Word) -> None:
    prefetch_element(window.buckets, _get_bucket(window, key))


@jit_inline
def find_entry(window: DedupeWindow, key: Word, tag: Word, remove: bool) -> int:
    """Return the row index of the newest entry with `key` and `tag`, or −1.

    With `remove`, the entry is unlinked and its key and tag are zeroed. Its value stays readable.
    """
    ring, size, bucket = window.ring, len(window.ring), _get_bucket(window, key)
    serial: Any = window.buckets[bucket]
    newer_row = -1
    while serial > max(window.last[0] - size, 0):
        row: int = serial % size
        serial = np.int64(ring[row, PREVIOUS])
        if ring[row, KEY] == key and ring[row, TAG] == tag:
            if remove:
                ring[row, KEY] = ring[row, TAG] = 0
                if newer_row < 0:
                    window.buckets[bucket] = serial
                else:
                    ring[newer_row, PREVIOUS] = serial
            return row
        newer_row = row
    return -1


@jit_inline
def append_entry(window: DedupeWindow, key: Word, tag: Word, value: Word, log: UndoLog) -> None:
    """Add an entry, which evicts the oldest one from a full window."""
    ring, bucket = window.ring, _get_bucket(window, key)
    window.last[0] += 1
    row = window.last[0] % len(ring)
    _log_row(window, row, True, log)
    ring[row, KEY], ring[row, TAG], ring[row, VALUE] = key, tag, value
    ring[row, PREVIOUS] = window.buckets[bucket]
    window.buckets[bucket] = window.last[0]


@jit_inline
def set_value(window: DedupeWindow, row: int, value: Word, log: UndoLog) -> None:
    _log_row(window, row, False, log)
    window.ring[row, VALUE] = value


@jit_inline
def _log_row(window: DedupeWindow, row: Any, is_append: bool, log: UndoLog) -> None:
    if len(log.rows):
        for column in range(_ROW):
            log.rows[log.size[0], column] = window.ring[row, column]
        log.rows[log.size[0], _ROW], log.rows[log.size[0], _IS_APPEND] = row, is_append
        log.size[0] += 1


@jit_inline
def roll_back(window: DedupeWindow, log: UndoLog) -> None:
    """Undo every `append_entry` and `set_value` that `log` has recorded."""
    for index in range(log.size[0] - 1, -1, -1):
        row = log.rows[index, _ROW]
        if log.rows[index, _IS_APPEND]:
            window.buckets[_get_bucket(window, window.ring[row, KEY])] = window.ring[row, PREVIOUS]
            window.last[0] -= 1
        for column in range(_ROW):
            window.ring[row, column] = log.rows[index, column]


@jit_no_alloc
def _append_entries(window: DedupeWindow, entries: Words, log: UndoLog) -> None:
    for row in range(len(entries)):
        append_entry(window, entries[row, KEY], entries[row, TAG], entries[row, VALUE], log)
