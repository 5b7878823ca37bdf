"""Groups the rows of a long-form table by event, wherever they are in the table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

import numpy as np

from streamrank.common.array_types import Flags, Ints
from streamrank.common.columns import DictionaryColumn
from streamrank.formats.tables.layouts import TableLayout
from streamrank.formats.tables.normalization import match_cells
from streamrank.formats.tables.rows import NumberColumn, RowChunk, SpoolFactory

EVENT_NUMBER = -2  # pseudo-column: each row's event, numbered in order of first appearance
_BUCKET_EVENTS = 1 << 14
_MAX_KEY_DIGITS = 640  # the lowest limit that Python may set on integer conversion


def group_by_event(
    chunks: Iterable[RowChunk], layout: TableLayout, open_spool: SpoolFactory
) -> Iterator[RowChunk]:
    """Yield chunks of complete events. Rows are spooled; memory holds one key per event."""
    numbered = _number_events(chunks, layout)
    first_chunks = list(islice(numbered, 2))
    if len(first_chunks) < 2:
        yield from first_chunks
        return
    with open_spool() as spool:
        offsets = defaultdict(list)
        for rows in chain(first_chunks, numbered):
            buckets = get_event_numbers(rows) // _BUCKET_EVENTS
            order = np.argsort(buckets, kind="stable")
            for indices in np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1):
                offsets[int(buckets[indices[0]])].append(spool.write(rows.select_rows(indices)))
        for bucket in sorted(offsets):
            yield RowChunk.from_chunks(list(map(spool.read, offsets[bucket])))


def get_event_numbers(rows: RowChunk) -> Ints:
    return np.asarray(rows.cells[EVENT_NUMBER].values, np.int64)


def _number_events(chunks: Iterable[RowChunk], layout: TableLayout) -> Iterator[RowChunk]:
    numbers: defaultdict[Any, int] = defaultdict(count().__next__)
    columns = [*layout.groups, *([layout.roles["board"]] if "board" in layout.roles else [])]
    key_only = set(layout.groups).difference(replace(layout, groups=()).columns)
    for rows in filter(len, chunks):
        # An event's rows are usually adjacent, so only the first of each run is looked up.
        starts_run = np.arange(len(rows)) == 0
        for column in columns:
            starts_run[1:] |= np.diff(rows.cells[column].codes) != 0
        parts = [_list_keys(rows.cells[column], starts_run) for column in columns]
        keys = parts[0] if len(parts) == 1 else zip(*parts, strict=True)
        events = np.fromiter(map(numbers.__getitem__, keys), np.float64)[starts_run.cumsum() - 1]
        cells = {**rows.cells, EVENT_NUMBER: NumberColumn.from_array(events)}
        for column in key_only:  # from here on, a key is only tested for being empty
            is_empty = match_cells(cells[column], None)
            cells[column] = DictionaryColumn([True, None], is_empty.astype(np.int8))
        yield RowChunk(cells, rows.numbers)


def _list_keys(column: DictionaryColumn, selection: Flags) -> list[int | str]:
    """Return the keys of the selected cells. Cells with the same text have equal keys."""
    values = column.values
    if set(map(type, values)) != {int}:
        values = list(map(_convert_key, map(str, values)))
    return DictionaryColumn(values, column.codes[selection]).tolist()


def _convert_key(text: str) -> int | str:
    """Convert the decimal text of an integer, which is faster to look up and smaller as an int."""
    if text.removeprefix("-").isdecimal() and len(text) <= _MAX_KEY_DIGITS:
        return number if str(number := int(text)) == text else text
    return text
