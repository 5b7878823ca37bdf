"""Converts new and amended impressions to slate events.

Amendments are written after each record and never netted, so the sequence of events does not depend
on where steps end.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streamrank.common.array_types import Bytes, Ints, RecordArray, create_record_dtype
from streamrank.common.columns import DictionaryColumn, ListColumn
from streamrank.common.jit import jit_inline, jit_internal
from streamrank.events import EventBatch, decode_columns
from streamrank.pipeline.join.tables import CHANGED, COUNTED, OUTPUT_COUNT, JoinTables
from streamrank.storage.rows import grow_array
from streamrank.storage.store import SLOT_COUNT

_SLATE = create_record_dtype(entry="i8", record="i8", winner_count="i8", retract="?")
_SLATE_COUNT, _ITEM_COUNT, _WINNER_COUNT = range(3)


class SlateBuffer(NamedTuple):
    slates: RecordArray
    items: Ints  # each slate's winners come first, which is the order of an event's participants
    slots: Bytes
    winners: Ints
    counts: Ints

    @classmethod
    def allocate_buffer(cls, slate_count: int, item_count: int) -> "SlateBuffer":
        items, slots = np.empty(item_count, np.int64), np.empty(item_count, np.uint8)
        slates, counts = np.empty(slate_count, _SLATE), np.zeros(3, np.int64)
        return cls(slates, items, slots, np.empty_like(items), counts)

    def grow_buffer(self) -> "SlateBuffer":
        slates, items, slots, winners = (grow_array(a, 2 * len(a) + 64) for a in self[:4])
        return SlateBuffer(slates, items, slots, winners, self.counts)


def build_events(
    tables: JoinTables, buffer: SlateBuffer, names: list[str]
) -> tuple[EventBatch, RecordArray]:
    """Return the events that update the counts, and each one's impression `entry` and `record`.

    An amendment retracts the slate that was counted and adds the new one, at the impression's time.
    """
    slate_count, item_count, winner_count = buffer.counts
    slates = buffer.slates[:slate_count]
    impressions = tables.impressions.entries.take(slates["entry"])

    def create_column(codes: Ints) -> DictionaryColumn:
        return DictionaryColumn(names, codes).take_cells(slice(None))

    columns: dict[str, Any] = {
        "items": ListColumn(create_column(buffer.items[:item_count]), impressions["size"]),
        "winner": ListColumn(create_column(buffer.winners[:winner_count]), slates["winner_count"]),
    }
    if (boards := create_column(impressions["board"])).values != [""]:
        columns["board"] = boards.map_values(lambda name: name or None)
    events = decode_columns(columns, impressions["time"], has_record_times=True)
    events.event_headers["retract"] = slates["retract"]
    events.participants["slot"] = buffer.slots[:item_count]
    # A retraction is repeated −1 times, so that a board's event count stays its impression count.
    # The weight has the same sign, because the boards multiply the two.
    signs = np.where(slates["retract"], -1, 1)
    has_ts = np.ones(len(events), np.bool_)
    events = replace(events, weights=signs.astype(float), repeat_counts=signs, has_ts=has_ts)
    return events, slates


@jit_internal
def write_slates(tables: JoinTables, record: Any, buffer: SlateBuffer) -> bool:
    """Write the impressions that `record` has changed, or return False if they may not fit."""
    table, counts, item_count = tables.impressions, buffer.counts, 0
    changed = table.output[: table.counts[OUTPUT_COUNT]]
    for entry in changed:
        item_count += 2 * table.entries[entry].size
    has_capacity = counts[_SLATE_COUNT] + 2 * len(changed) <= len(buffer.slates)
    if not has_capacity or counts[_ITEM_COUNT] + item_count > len(buffer.items):
        return False
    for entry in changed:
        impression = table.entries[entry]
        listed = tables.members[impression.start : impression.start + impression.size]
        if impression.status == CHANGED:
            _write_slate(listed, entry, record, True, buffer)
        for index in range(len(listed)):
            listed[index].is_counted_as_clicked = listed[index].click_count > 0
        _write_slate(listed, entry, record, False, buffer)
        impression.status = COUNTED
    table.counts[OUTPUT_COUNT] = 0
    return True


@jit_inline
def _write_slate(
    members: RecordArray, entry: Any, record: Any, retract: bool, buffer: SlateBuffer
) -> None:
    counts, winner_count = buffer.counts, 0
    for index in range(len(members)):
        winner_count += members[index].is_counted_as_clicked
    slate = buffer.slates[counts[_SLATE_COUNT]]
    slate.entry, slate.winner_count, slate.retract = entry, winner_count, retract
    slate.record = record
    next_winner, next_loser = counts[_ITEM_COUNT], counts[_ITEM_COUNT] + winner_count
    for index in range(len(members)):
        member = members[index]
        if member.is_counted_as_clicked:
            buffer.winners[counts[_WINNER_COUNT]] = member.item_index
            counts[_WINNER_COUNT] += 1
            target, next_winner = next_winner, next_winner + 1
        else:
            target, next_loser = next_loser, next_loser + 1
        buffer.items[target], buffer.slots[target] = (
            member.item_index,
            min(member.slot, SLOT_COUNT - 1),
        )
    counts[_SLATE_COUNT] += 1
    counts[_ITEM_COUNT] += len(members)
