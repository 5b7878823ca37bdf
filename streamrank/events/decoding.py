"""Stateless validation and conversion of event dicts or columns to a batch of arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints, RecordArray
from streamrank.common.text import format_value
from streamrank.events import grammar
from streamrank.events.column_builder import ColumnBuilder
from streamrank.events.features import EventFeatures
from streamrank.events.flattening import LIST, MISSING, ColumnFlattener, TokenBuffer
from streamrank.events.grammar import ParseBuffers
from streamrank.events.number_lists import NumberLists
from streamrank.events.numeric_fields import Column, read_numbers, read_times
from streamrank.events.rejection import MAX_WEIGHT, ErrorCode, Rejection, create_rejection
from streamrank.events.sides import compute_margins, parse_sides
from streamrank.events.slots import apply_slots

_SHAPE_FIELDS = ("winner", "loser", "items", "ranking", "tie", "item")
_SIDE_FIELDS = ("teams", "ranks", "scores")
_NUMERIC_FIELDS: dict[int, str] = {
    ErrorCode.WEIGHT: "weight",
    ErrorCode.TS: "ts",
    ErrorCode.FUTURE_TS: "ts",
}
_CODES_WITHOUT_VALUE = frozenset(code for code in ErrorCode if "{value}" not in code.template)
_MAX_FUTURE_SECONDS = 86400.0


@dataclass(frozen=True)
class EventBatch:
    """A normalized batch of events. An invalid event keeps its index, with the shape INVALID."""

    event_headers: RecordArray
    participants: RecordArray
    tokens: TokenBuffer
    weights: Floats
    times: Floats  # epoch seconds: min(`ts`, the event's maximum time)
    has_ts: Flags  # whether the event has a `ts` field
    has_record_times: bool  # whether the maximum times are record timestamps, the default `ts`
    has_ids: bool
    rejections: list[Rejection]
    has_change_ids: bool = False  # if so, a retraction's `id` may differ from that of its event
    repeat_counts: Ints | None = None  # the number of identical events without `id` in each row
    keys: frozenset[Any] = frozenset()  # the keys of dict events, unknown fields included
    raw_times: Floats | None = None  # each uncapped `ts`, or NaN; None if no event has one
    has_invalid_slots: Flags | None = None  # None if no event has an invalid `slots`
    features: EventFeatures | None = None  # None if no event has the field
    margins: Floats | None = None  # the absolute difference of two sides' `scores`, or NaN
    board_lists: NumberLists | None = None  # the tokens of each `board` that is a list

    def __len__(self) -> int:
        return len(self.event_headers)

    @property
    def has_teams(self) -> bool:
        return bool(self.event_headers["has_teams"].any())

    def slice_events(self, start: int, end: int) -> "EventBatch":
        """Return the events from `start` up to `end`, reindexed from 0."""
        rejections = [
            replace(r, index=r.index - start) for r in self.rejections if start <= r.index < end
        ]
        return self.select_events(slice(start, end), rejections)

    def select_events(self, selection: slice | Ints, rejections: list[Rejection]) -> "EventBatch":
        """Return the events in `selection`, with `rejections`. They share `participants`."""
        invalid_slots = self.has_invalid_slots
        return replace(
            self,
            event_headers=self.event_headers[selection],
            weights=self.weights[selection],
            times=self.times[selection],
            has_ts=self.has_ts[selection],
            repeat_counts=None if self.repeat_counts is None else self.repeat_counts[selection],
            raw_times=None if self.raw_times is None else self.raw_times[selection],
            has_invalid_slots=None if invalid_slots is None else invalid_slots[selection],
            features=self.features and self.features.select_events(selection),
            margins=None if self.margins is None else self.margins[selection],
            board_lists=self.board_lists and self.board_lists.select_events(selection),
            rejections=rejections,
        )


def decode_events(
    events: Sequence[Any], max_times: float | Floats, has_record_times: bool = False
) -> EventBatch:
    """Decode events given as dicts. `max_times` caps each `ts`, in epoch seconds."""
    builder = ColumnBuilder()
    builder.add_events(events)
    return decode_builder(builder, max_times, has_record_times)


def decode_builder(
    builder: ColumnBuilder, max_times: float | Floats, has_record_times: bool
) -> EventBatch:
    """Decode the events that have been added to `builder`."""
    batch = _decode_batch(builder.build_columns(), builder.size, max_times, has_record_times)
    rejections = {rejection.index: rejection for rejection in batch.rejections}
    for index, value in builder.non_objects.items():
        rejections[index] = create_rejection(index, ErrorCode.NOT_OBJECT, value=format_value(value))
    return replace(batch, rejections=list(rejections.values()), keys=frozenset(builder.keys))


def decode_columns(
    columns: Mapping[str, Column], max_times: float | Floats, has_record_times: bool = False
) -> EventBatch:
    """Decode events given as one column per field, with MISSING where an event lacks the field."""
    sizes = {field: len(column) for field, column in columns.items()}
    if len(set(sizes.values())) != 1:
        raise ValueError(f"the columns must have one length, not {sizes}")
    return _decode_batch(columns, max(sizes.values()), max_times, has_record_times)


def _decode_batch(
    columns: Mapping[str, Column], size: int, max_times: float | Floats, has_record_times: bool
) -> EventBatch:
    buffers, tokens = _create_buffers(columns, size)
    headers, participant_count = buffers.headers, grammar.parse_events(buffers)
    scores = NumberLists.from_column(columns["scores"]) if "scores" in columns else None
    if columns.keys() & _SIDE_FIELDS and (headers["error_code"] == ErrorCode.NO_SHAPE).any():
        ranks = NumberLists.from_column(columns["ranks"]) if "ranks" in columns else None
        participant_count = parse_sides(buffers, ranks, scores)
    participants = buffers.participants[:participant_count]

    def reject_where(mask: Flags, code: ErrorCode) -> None:
        if mask.any():
            headers["error_code"][mask & (headers["error_code"] == 0)] = code
            headers["shape"][mask] = grammar.INVALID

    weights, times, has_ts = np.ones(size), np.full(size, max_times), np.zeros(size, np.bool_)
    if size and "weight" in columns:
        raw_weights = read_numbers(columns["weight"])
        reject_where((raw_weights <= 0) | (raw_weights > MAX_WEIGHT), ErrorCode.WEIGHT)
        weights = np.where(np.isnan(raw_weights), 1.0, raw_weights)
    raw_times = read_times(columns["ts"]) if size and "ts" in columns else None
    if raw_times is not None:
        reject_where(np.isinf(raw_times), ErrorCode.TS)
        reject_where(raw_times > times + _MAX_FUTURE_SECONDS, ErrorCode.FUTURE_TS)
        times, has_ts = np.fmin(raw_times, times), ~np.isnan(raw_times)
    rejections = _build_rejections(buffers, tokens, columns)
    has_ids = "id" in columns and bool(headers["id"].max(initial=-1) >= 0)
    arrays = headers, participants, tokens, weights, times, has_ts
    batch = EventBatch(
        *arrays,
        has_record_times,
        has_ids,
        rejections,
        raw_times=raw_times,
        features=EventFeatures(columns["features"]) if "features" in columns else None,
        margins=scores and compute_margins(headers, scores),
        board_lists=_find_board_lists(buffers) if "board" in columns else None,
    )
    if "slots" in columns and (has_invalid_slots := apply_slots(buffers, columns["slots"])).any():
        return replace(batch, has_invalid_slots=has_invalid_slots)
    return batch


def _find_board_lists(buffers: ParseBuffers) -> NumberLists | None:
    """Return the board tokens of each event, or None if no valid event lists several boards."""
    cells, first = buffers.cells, buffers.columns[grammar.BOARD]
    column = slice(first, first + len(buffers.headers))
    if cells.sizes[column].max(initial=0) < 2:
        return None
    sizes = np.where(buffers.headers["shape"] == grammar.INVALID, 0, cells.sizes[column])
    return NumberLists(sizes, cells.references[column], cells.references)


def _create_buffers(columns: Mapping[str, Column], size: int) -> tuple[ParseBuffers, TokenBuffer]:
    flattener, first_cells = ColumnFlattener(), np.full(len(grammar.FIELDS), -1)
    for index, (field, depth) in enumerate(grammar.FIELDS.items()):
        if field in columns:
            first_cells[index] = flattener.add_column(columns[field], depth)
    cells, tokens = flattener.build_cells(), flattener.build_tokens()
    max_items = int(cells.sizes.max(initial=0))  # per event
    if "ranking" in columns or "teams" in columns:  # their elements may be lists too
        max_items = min(max_items * max_items, int(cells.sizes.sum()))
    table = np.zeros(2 << (max_items + 4).bit_length(), grammar.ITEM_ENTRY)
    outputs = np.zeros(size, grammar.EVENT_HEADER), np.empty(len(cells.kinds), grammar.PARTICIPANT)
    buffers = ParseBuffers(cells, first_cells, tokens.bounds, tokens.fingerprints, table, *outputs)
    return buffers, tokens


def _build_rejections(
    buffers: ParseBuffers, tokens: TokenBuffer, columns: Mapping[str, Column]
) -> list[Rejection]:
    invalid = np.flatnonzero(buffers.headers["error_code"])
    causes = buffers.headers[invalid][["error_code", "error_field"]].tolist()
    rejections = []
    shared: dict[tuple[int, int], Rejection] = {}  # by cause, if the message names no value
    for index, cause in zip(invalid.tolist(), causes, strict=True):
        if known := shared.get(cause):
            rejections.append(Rejection(index, known.reason, known.message))
            continue
        rejections.append(_build_rejection(buffers, tokens, columns, index))
        if cause[0] in _CODES_WITHOUT_VALUE:
            shared[cause] = rejections[-1]
    return rejections


def _build_rejection(
    buffers: ParseBuffers, tokens: TokenBuffer, columns: Mapping[str, Column], index: int
) -> Rejection:
    header = buffers.headers[index]
    code = int(header["error_code"])
    field = _NUMERIC_FIELDS.get(code) or list(grammar.FIELDS)[header["error_field"]]
    if code == ErrorCode.SIDE_NUMBERS:
        has_ranks = "ranks" in columns and _is_present(columns["ranks"][index])
        field = "ranks" if has_ranks else "scores"
    elif code == ErrorCode.NOT_ID and _has_list_in_pair(buffers, field, index):
        code = ErrorCode.LIST_IN_PAIR
    if code == ErrorCode.TWO_SHAPES:
        names = [*_SHAPE_FIELDS, *(_SIDE_FIELDS if field == "teams" else ())]
        cells = {f'"{name}"': columns[name][index] for name in names if name in columns}
        value = " and ".join(k for k, v in cells.items() if _is_present(v))
    elif header["error_cell"] >= 0:
        token_indices = buffers.cells.references[[header["error_cell"]]]
        value = format_value(tokens.decode_strings(token_indices)[0])
    else:
        cell = columns[field][index] if field in columns else None
        value = format_value(cell.tolist() if isinstance(cell, np.generic | np.ndarray) else cell)
    return create_rejection(index, code, field, value)


def _is_present(cell: Any) -> bool:
    return cell is not MISSING and cell is not None


def _has_list_in_pair(buffers: ParseBuffers, field: str, index: int) -> bool:
    if field not in ("winner", "loser") or buffers.headers[index]["is_listed"]:
        return False
    first_cell = buffers.columns[grammar.WINNER if field == "winner" else grammar.LOSER]
    return bool(buffers.cells.kinds[first_cell + index] == LIST)
