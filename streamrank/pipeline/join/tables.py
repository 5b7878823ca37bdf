"""The join's tables: entries in arrival order, hash indexes on them, and a heap for their expiry.

An entry that expires is only marked as closed. `JoinStore` removes it when it compacts the tables.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Ints, RecordArray, create_record_dtype
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.storage.hashing import get_bucket_index

# Checkpoints store these three dtypes. A key is a 64-bit fingerprint, or 0 if the field is absent.
# `item_index` and `board` are indices of `NameTable.names`.
IMPRESSION = create_record_dtype(
    key="u8",
    user="u8",
    time="f8",
    start="i8",  # the index of its first member
    board="u4",
    size="u2",
    status="u1",
    is_open="?",
)
MEMBER = create_record_dtype(
    item_index="u4", click_count="u2", slot="u1", is_counted_as_clicked="?"
)
CLICK = create_record_dtype(
    key="u8",  # of the user if `is_by_user`, and otherwise of the impression's id
    time="f8",
    record="i8",  # the sequence number of its record in `ClickRecords`
    item_index="u4",
    impression="i4",  # the index of its best match so far, or −1
    is_by_user="?",
    is_open="?",
)
HEAP_NODE = create_record_dtype(time="f8", entry="i4")

# An impression's status: how the boards' counts relate to its clicks.
NEW, COUNTED, CHANGED, REJECTED = range(4)
# Indices of `Table.counts`.
ENTRY_COUNT, HEAP_SIZE, OUTPUT_COUNT = range(3)


class Table(NamedTuple):
    entries: RecordArray
    heap: RecordArray  # a min-heap by time of the entries that have not expired
    output: Ints  # the entries that the current step reports
    counts: Ints


class HashIndex(NamedTuple):
    """Chains of entry indices that end at −1, in descending order of time and then of arrival."""

    heads: Ints  # by bucket
    links: Ints  # by entry


class JoinTables(NamedTuple):
    impressions: Table  # its output is the impressions to count or to amend
    clicks: Table  # its output is the clicks that are unmatched
    members: RecordArray
    by_id: HashIndex
    by_user: HashIndex
    click_index: HashIndex


def create_table(entries: RecordArray, capacity: int) -> Table:
    """Copy the open `entries` to a new table. Its heap is sorted by time and then by arrival."""
    count, order = len(entries), np.argsort(entries["time"], kind="stable")
    heap = np.zeros(capacity, HEAP_NODE)
    heap["time"][:count], heap["entry"][:count] = entries["time"][order], order
    counts = np.array([count, count, 0], np.int64)
    return Table(extend_array(entries, capacity), heap, np.empty(capacity, np.int32), counts)


def extend_array(array: RecordArray, capacity: int) -> RecordArray:
    extended = np.zeros(capacity, array.dtype)
    extended[: len(array)].view(np.uint8)[:] = array.view(np.uint8)  # faster than by field
    return extended


def create_index(capacity: int) -> HashIndex:
    return HashIndex(np.full(capacity, -1, np.int32), np.empty(capacity, np.int32))


@jit_no_alloc
def build_indexes(tables: JoinTables) -> None:
    """Index the entries of new tables, oldest first, so that each becomes the head of its chain."""
    for node in range(tables.impressions.counts[HEAP_SIZE]):
        index_impression(tables, np.int64(tables.impressions.heap[node].entry))
    for node in range(tables.clicks.counts[HEAP_SIZE]):
        index_click(tables, np.int64(tables.clicks.heap[node].entry))


@jit_inline
def index_impression(tables: JoinTables, entry: Any) -> None:
    entries = tables.impressions.entries
    if entries[entry].key:
        _link_entry(tables.by_id, entries, entries[entry].key, entry)
    if entries[entry].user:
        _link_entry(tables.by_user, entries, entries[entry].user, entry)


@jit_inline
def index_click(tables: JoinTables, entry: Any) -> None:
    click = tables.clicks.entries[entry]
    key = combine_user_and_item(click.key, click.item_index) if click.is_by_user else click.key
    _link_entry(tables.click_index, tables.clicks.entries, key, entry)


@jit_inline
def combine_user_and_item(user: Any, item: Any) -> Any:
    return user + uint64(item)


@jit_inline
def get_chain_head(index: HashIndex, key: Any) -> Any:
    heads: Any = index.heads
    return np.int64(heads[get_bucket_index(heads, key)])


@jit_inline
def _link_entry(index: HashIndex, entries: RecordArray, key: Any, entry: Any) -> None:
    heads: Any = index.heads
    previous, following = -1, get_chain_head(index, key)
    while following >= 0 and entries[following].time > entries[entry].time:
        previous, following = following, index.links[following]
    index.links[entry] = following
    if previous < 0:
        heads[get_bucket_index(heads, key)] = entry
    else:
        index.links[previous] = entry


@jit_inline
def append_entry(table: Table, record: Any) -> Any:
    """Copy `record` to the table and its heap, and return its index."""
    entry, node, heap = table.counts[ENTRY_COUNT], table.counts[HEAP_SIZE], table.heap
    table.entries[entry] = record
    while node and heap[(node - 1) >> 1].time > record.time:
        heap[node] = heap[(node - 1) >> 1]
        node = (node - 1) >> 1
    heap[node].time, heap[node].entry = record.time, entry
    table.counts[ENTRY_COUNT] += 1
    table.counts[HEAP_SIZE] += 1
    return entry


@jit_inline
def has_entry_before(table: Table, time: float) -> Any:
    return table.counts[HEAP_SIZE] > 0 and table.heap[0].time < time


@jit_inline
def pop_oldest_entry(table: Table) -> Any:
    table.counts[HEAP_SIZE] -= 1
    heap, size = table.heap, table.counts[HEAP_SIZE]
    entry, node, child = np.int64(heap[0].entry), 0, 1
    while child < size:
        child += child + 1 < size and heap[child + 1].time < heap[child].time
        if heap[size].time <= heap[child].time:
            break
        heap[node] = heap[child]
        node, child = child, 2 * child + 1
    heap[node] = heap[size]
    return entry


@jit_inline
def append_output(table: Table, entry: Any) -> None:
    table.output[table.counts[OUTPUT_COUNT]] = entry
    table.counts[OUTPUT_COUNT] += 1


def drain_output(table: Table) -> Ints:
    output = table.output[: table.counts[OUTPUT_COUNT]].copy()
    table.counts[OUTPUT_COUNT] = 0
    return output
