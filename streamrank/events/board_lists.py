"""Events whose `board` is a list. Before counting, each becomes one row per board.

The rows of one event are adjacent, and all but the first have the flag `is_continuation`.
"""

from dataclasses import replace

import numpy as np

from streamrank.common.array_types import Flags, Ints, RecordArray
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.events.decoding import EventBatch
from streamrank.events.flattening import TokenBuffer, tokenize_strings
from streamrank.events.number_lists import NumberLists
from streamrank.storage.hashing import Words


def list_board_rows(events: EventBatch) -> tuple[EventBatch, Ints]:
    """Return one row per event and distinct board, and each row's event index.

    The rows of an event share its participants.
    """
    if events.board_lists is None:
        return events, np.arange(len(events))
    lists, headers = events.board_lists, events.event_headers
    capacity = int(lists.sizes.clip(1).sum())
    sources, tokens = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    row_count = _list_boards(headers, lists, events.tokens.fingerprints, sources, tokens)
    sources = sources[:row_count]
    first_rows = sources.searchsorted([rejection.index for rejection in events.rejections]).tolist()
    rejections = [replace(r, index=i) for r, i in zip(events.rejections, first_rows, strict=True)]
    rows = replace(events, board_lists=None).select_events(sources, rejections)
    rows.event_headers["board"] = tokens[:row_count]
    rows.event_headers["is_continuation"][1:] = sources[1:] == sources[:-1]
    return rows, sources


def expand_board_lists(events: EventBatch) -> tuple[EventBatch, Ints]:
    """Return the result of `list_board_rows`, with a copy of the participants for each row."""
    rows, sources = list_board_rows(events)
    if rows is events:
        return rows, sources
    headers = rows.event_headers
    sizes = headers["size"].astype(np.int64)
    starts = np.cumsum(sizes) - sizes
    indices = np.repeat(headers["first_participant"] - starts, sizes) + np.arange(sizes.sum())
    headers["first_participant"] = starts
    return replace(rows, participants=rows.participants.take(indices)), sources


def add_board(events: EventBatch, name: str) -> EventBatch:
    """Return `events`, with each event on the board `name` too."""
    tokens, token = _append_token(events.tokens, name), len(events.tokens.fingerprints)
    rows, sources = list_board_rows(events)
    sizes = np.bincount(sources, minlength=len(events)) + 1
    values = np.full(len(sources) + len(events), token)
    values[np.arange(len(sources)) + sources] = rows.event_headers["board"]
    lists = NumberLists(sizes, np.cumsum(sizes) - sizes, values)
    return replace(events, tokens=tokens, board_lists=lists)


def number_events(headers: RecordArray) -> Ints:
    """Return the index of each row's event."""
    indices: Ints = np.cumsum(~headers["is_continuation"]) - 1
    return indices


def find_marked_events(headers: RecordArray, is_marked: Flags) -> Flags:
    """Return a mask of all rows of the events that have a row in `is_marked`."""
    events = number_events(headers)
    has_mark = np.zeros(len(headers), np.bool_)
    has_mark[events[is_marked]] = True
    return has_mark[events]


def _append_token(tokens: TokenBuffer, text: str) -> TokenBuffer:
    added, end = tokenize_strings([text]), int(tokens.bounds[-1])
    return TokenBuffer(
        tokens.text[:end] + added.text,
        np.append(tokens.bounds, end + added.bounds[1:]),
        np.concatenate([tokens.fingerprints, added.fingerprints]),
    )


@jit_no_alloc
def _list_boards(
    headers: RecordArray, lists: NumberLists, fingerprints: Words, sources: Ints, tokens: Ints
) -> int:
    """Write each row's event index and board token (−1: the default). Return the row count."""
    row_count = 0
    for event in range(len(headers)):
        first_row, start = row_count, lists.starts[event]
        for index in range(start, start + lists.sizes[event] * (headers[event].error_code == 0)):
            token, is_new = lists.values[index], True
            for other in tokens[first_row:row_count]:
                is_new &= min(token, other) < 0 or not _is_same_token(fingerprints, token, other)
            if is_new:
                sources[row_count], tokens[row_count] = event, token
                row_count += 1
        if row_count == first_row:
            sources[row_count], tokens[row_count] = event, headers[event].board
            row_count += 1
    return row_count


@jit_inline
def _is_same_token(fingerprints: Words, token: int, other: int) -> bool:
    is_same_key = fingerprints[token, 0] == fingerprints[other, 0]
    return bool(is_same_key and fingerprints[token, 1] == fingerprints[other, 1])
