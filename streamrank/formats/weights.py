"""Encodes every item of a board for a compacted topic, as full copies and deltas.

A board's messages are numbered parts, keyed `board/part`. A full copy restarts at part 0, and each
later version appends parts that hold only the changes. Every part names the copy that it belongs
to, so compaction can cause a gap, which a reader detects, but never a mix of two copies.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.formats.messages import Message
from streamrank.formats.rounding import (
    count_decimals,
    round_magnitudes,
    round_scores,
    shorten_counts,
)
from streamrank.formats.snapshots import FORMAT, build_summary, dump_json, get_item_capacity
from streamrank.snapshot import Snapshot

_ROWS_PER_PART = 8192  # with ids of up to 60 bytes, these fit the default message size
_MAX_ROW_BYTES = 8192  # an id of 1,024 escaped control characters, and its numbers
_FRAMING_BYTES = 128  # the part's number in key and value, and the names of the framing fields
# After this many parts, or one per _ITEMS_PER_DELTA_PART items, a full copy is due.
_MAX_DELTA_PARTS, _ITEMS_PER_DELTA_PART = 1000, 20
# So it is after one delta row per item and per _ITEMS_PER_ROW_FACTOR items, up to _MAX_ROW_FACTOR.
_ITEMS_PER_ROW_FACTOR, _MAX_ROW_FACTOR = 1000, 8


def format_part_key(board: str, part: int) -> bytes:
    """Return the record key. A board's name may hold slashes, so split the key at the last one."""
    return f"{board}/{part}".encode()


def _get_hidden_slots(snapshot: Snapshot) -> Ints:
    return snapshot.slots[:0] if snapshot.hidden_slots is None else snapshot.hidden_slots


class _PublishedValues:
    """The values that readers hold, by catalogue slot. A score of NaN marks an absent item."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.catalogue = snapshot.catalogue
        self.item_count = len(snapshot)
        self._hidden_slots = _get_hidden_slots(snapshot)
        self.columns = np.full((3 + len(snapshot.forecast_columns), 0), np.nan)
        self._reserve_slots(snapshot)
        self._store_values(snapshot, slice(None))

    def compute_delta(self, snapshot: Snapshot, min_change: float) -> tuple[Ints, Ints, float]:
        """Update to `snapshot`, with the changed values rounded as a delta sends them.

        Returns the indices to send, the slots to remove, and the largest unsent score change.
        """
        self._reserve_slots(snapshot)
        is_dense = not len(snapshot) or snapshot.slots[-1] == len(snapshot) - 1
        slots = slice(len(snapshot)) if is_dense else snapshot.slots
        scores, se, component, *forecasts = (column[slots] for column in self.columns)
        drift = np.abs(snapshot.scores - scores)
        is_changed: Flags = ~(drift <= min_change)
        is_changed |= ~(np.abs(snapshot.se - se) <= min_change) & ~np.isnan(snapshot.se)
        is_changed |= snapshot.component != component
        for values, published in zip(snapshot.forecast_columns.values(), forecasts, strict=True):
            is_changed |= np.abs(values - published) > min_change
        changed = np.flatnonzero(is_changed)
        added_count = np.count_nonzero(np.isnan(drift[changed]))
        removed = changed[:0]
        if self.item_count + added_count > len(snapshot):
            is_removed = ~np.isnan(self.columns[0])
            is_removed[slots] = False
            removed = np.flatnonzero(is_removed)
            self.columns[0, removed] = np.nan
        self.item_count = len(snapshot)
        self._store_values(snapshot, changed, count_decimals(min_change))
        drift[changed] = np.abs(snapshot.scores[changed] - self.columns[0, snapshot.slots[changed]])
        return changed, removed, float(drift.max(initial=0.0))

    def compute_hidden_delta(self, snapshot: Snapshot) -> dict[str, Ints]:
        """Update the hidden items to `snapshot`. Return the changed slots by message field."""
        previous, current = self._hidden_slots, _get_hidden_slots(snapshot)
        self._hidden_slots = current
        if np.array_equal(previous, current):
            return {}
        return {
            "hidden": np.setdiff1d(current, previous, assume_unique=True),
            "unhidden": np.setdiff1d(previous, current, assume_unique=True),
        }

    def _reserve_slots(self, snapshot: Snapshot) -> None:
        self.columns = grow_columns(self.columns, int(snapshot.slots[-1:].sum()) + 1)

    def _store_values(
        self, snapshot: Snapshot, indices: Ints | slice, decimals: int | None = None
    ) -> None:
        slots = snapshot.slots[indices]
        self.columns[0, slots] = round_scores(snapshot.scores[indices], decimals)
        self.columns[1, slots] = round_magnitudes(snapshot.se[indices], decimals)
        self.columns[2, slots] = snapshot.component[indices]
        for row, values in enumerate(snapshot.forecast_columns.values(), 3):
            self.columns[row, slots] = round_magnitudes(values[indices], decimals)


def grow_columns(columns: Floats, slot_count: int) -> Floats:
    """Return `columns`, of shape (fields, slots), padded with NaN to at least `slot_count`."""
    if slot_count <= (capacity := columns.shape[1]):
        return columns
    padding = np.full((len(columns), slot_count - capacity + capacity // 4), np.nan)
    return np.concatenate([columns, padding], axis=1)


class WeightsEncoder:
    """Encodes one board's successive snapshots as messages."""

    def __init__(self, min_change: float, max_bytes: int, max_parts: int = 0) -> None:
        self.max_parts = max_parts  # the largest number of keys that this board has used
        self._min_change = min_change
        self._max_bytes = max_bytes
        self._part_count = max_parts  # the keys that may hold a value now
        self._copy_id = ""
        # The last full copy is kept as a Snapshot until the first delta is requested.
        self._published: Snapshot | _PublishedValues | None = None
        self._row_budget = self._part_limit = 0

    def require_full_copy(self) -> None:
        """Make the next version a full copy, for when the topic's contents are unknown."""
        self._published, self._part_count = None, self.max_parts

    def can_encode_delta(self, snapshot: Snapshot) -> bool:
        return self._published is not None and self._published.catalogue is snapshot.catalogue

    @property
    def is_copy_due(self) -> bool:
        """Whether the deltas since the last full copy have reached their limit of rows or parts."""
        return self._row_budget <= 0 or self._part_count >= self._part_limit

    def encode_full_copy(self, snapshot: Snapshot) -> list[Message]:
        """Encode every item, followed by tombstones for the keys that are no longer used."""
        previous_part_count, self._part_count = self._part_count, 0
        # The time distinguishes copies even if a service that lost its state repeats a version.
        self._copy_id = f"{snapshot.version}@{snapshot.time.timestamp() if snapshot.time else 0}"
        self._published, indices = snapshot, np.arange(len(snapshot))
        id_lists = {"hidden": _get_hidden_slots(snapshot)}
        messages = self._encode_version(snapshot, build_summary(snapshot), indices, id_lists)
        row_factor = min(len(snapshot) // _ITEMS_PER_ROW_FACTOR, _MAX_ROW_FACTOR)
        self._row_budget = len(snapshot) * max(row_factor, 1)
        max_delta_parts = max(_MAX_DELTA_PARTS, len(snapshot) // _ITEMS_PER_DELTA_PART)
        self._part_limit = self._part_count + max_delta_parts
        for part in range(self._part_count, previous_part_count):
            messages.append(Message("weights", format_part_key(snapshot.board, part), None))
        return messages

    def encode_delta(self, snapshot: Snapshot) -> list[Message]:
        """Encode only the added, removed and changed items. Requires `can_encode_delta`."""
        assert self._published is not None
        if isinstance(self._published, Snapshot):
            self._published = _PublishedValues(self._published)
        changed, removed, max_drift = self._published.compute_delta(snapshot, self._min_change)
        id_lists = {"removed": removed} | self._published.compute_hidden_delta(snapshot)
        self._row_budget -= len(changed) + len(removed)
        # The reported error must hold for the scores that a reader assembles.
        error = snapshot.convergence.error + max_drift
        convergence = replace(snapshot.convergence, converged=False, error=error)
        fields = build_summary(snapshot) | {"convergence": convergence}
        decimals = count_decimals(self._min_change)
        return self._encode_version(snapshot, fields, changed, id_lists, decimals)

    def _encode_version(
        self,
        snapshot: Snapshot,
        fields: dict[str, Any],
        indices: Ints,
        id_lists: dict[str, Ints],
        decimals: int | None = None,
    ) -> list[Message]:
        """Encode the rows at `indices`, after the ids of the catalogue slots in `id_lists`."""
        header = {"format": FORMAT, "board": snapshot.board, "copy": self._copy_id}
        last_header = header | fields | {"log_total": snapshot.log_total}
        header_bytes = len(dump_json(last_header)) + len(snapshot.board.encode()) + _FRAMING_BYTES
        capacity = get_item_capacity(self._max_bytes, header_bytes, _MAX_ROW_BYTES)

        def build_rows(row_indices: Ints) -> dict[str, Any]:
            return {
                "items": snapshot.get_names(row_indices),
                "scores": round_scores(snapshot.scores[row_indices], decimals),
                "se": round_magnitudes(snapshot.se[row_indices], decimals),
                "comparisons": shorten_counts(snapshot.comparisons[row_indices]),
                "component": snapshot.component[row_indices],
            } | {
                name: round_magnitudes(values[row_indices], decimals)
                for name, values in snapshot.forecast_columns.items()
            }

        def build_id_list(field: str, slots: Ints) -> dict[str, Any]:
            names = [snapshot.catalogue.names[slot] for slot in slots.tolist()]
            return build_rows(slots[:0]) | {field: names}

        bodies: list[bytes] = []
        for field, slots in id_lists.items():
            if len(slots):
                bodies += _encode_bodies(slots, partial(build_id_list, field), capacity)
        bodies += _encode_bodies(indices, build_rows, capacity)
        messages = []
        for count, body in enumerate(bodies, 1):
            is_last, part = count == len(bodies), self._part_count
            framing = {"part": part, "last": is_last}
            prefix = dump_json((last_header if is_last else header) | framing)
            value = b"".join((prefix[:-1], b",", memoryview(body)[1:]))
            messages.append(Message("weights", format_part_key(snapshot.board, part), value))
            self._part_count += 1
        self.max_parts = max(self.max_parts, self._part_count)
        return messages


def _encode_bodies(
    indices: Ints, build_body: Callable[[Ints], object], max_bytes: int
) -> Iterator[bytes]:
    """Yield one or more JSON objects of at most `max_bytes` that cover `indices` in order."""
    part_count = -(-len(indices) // _ROWS_PER_PART)
    if part_count <= 1:
        body = dump_json(build_body(indices))
        if len(body) <= max_bytes:
            yield body
            return
        if len(indices) <= 1:
            raise ValueError(f"one item takes {len(body)} bytes, over the limit of {max_bytes}")
        part_count = min(len(indices), len(body) // max_bytes + 1)
    for part_indices in np.array_split(indices, part_count):
        yield from _encode_bodies(part_indices, build_body, max_bytes)
