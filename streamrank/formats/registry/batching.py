"""Splits records into groups that decode alike, and merges the rows back into record order."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from streamrank.common.paths import FieldPath
from streamrank.formats.record_parser import ParsedRows, RecordError

Columns = dict[FieldPath, list[Any]]

_BLOCK_RECORDS = 4096  # bounds the memory for the fields that no path selects
_SPLIT_FACTOR = 16
_MAX_ERROR_CHARACTERS = 200


def parse_by_prefix(
    values: Sequence[bytes],
    pattern: re.Pattern[bytes],
    start: int,
    paths: Sequence[FieldPath],
    parse_group: Callable[[bytes, Sequence[bytes]], ParsedRows],
) -> ParsedRows:
    """Call `parse_group` with each distinct match of `pattern` at `start`, and its values.

    The values share their first `start` bytes. `pattern` must match any value, if only with b"",
    and no other match may be a prefix of another.
    """
    match_prefix: Any = pattern.match
    first = match_prefix(values[0], start)
    if first[0] and all(map(bytes.startswith, values, repeat(values[0][: first.end()]))):
        return parse_group(first[0], values)
    groups: defaultdict[bytes, list[int]] = defaultdict(list)
    for index, prefix in enumerate(map(itemgetter(0), map(match_prefix, values, repeat(start)))):
        groups[prefix].append(index)
    parts = [
        (indices, parse_group(prefix, list(map(values.__getitem__, indices))))
        for prefix, indices in groups.items()
    ]
    return _merge_parts(parts, paths)


def remove_frames(values: Sequence[bytes], size: int) -> list[bytes]:
    """Remove the first `size` bytes, which all `values` share."""
    return list(map(bytes.removeprefix, values, repeat(values[0][:size])))


def reject_records(count: int, paths: Sequence[FieldPath], error: RecordError) -> ParsedRows:
    errors = dict.fromkeys(range(count), error)
    return ParsedRows({path: [] for path in paths}, 0, np.empty(0, np.int64), errors)


def decode_blocks(
    payloads: list[bytes],
    paths: Sequence[FieldPath],
    decode_block: Callable[[list[bytes]], Columns],
    format_name: str,
) -> ParsedRows:
    """Decode one row per payload. A block that fails is split until the cause is isolated."""
    columns: Columns = {path: [] for path in paths}
    errors: dict[int, RecordError] = {}

    def decode_range(start: int, stop: int, block_size: int) -> None:
        for first in range(start, stop, block_size):
            block = payloads[first : min(first + block_size, stop)]
            try:
                cells = decode_block(block)
            except MemoryError:
                raise
            except Exception as error:  # the libraries raise many types for malformed input
                if len(block) == 1:
                    cause = (str(error) or type(error).__name__)[:_MAX_ERROR_CHARACTERS]
                    message = f"the record does not match its {format_name} schema: {cause}"
                    errors[first] = RecordError(format_name.lower(), message)
                else:
                    decode_range(first, first + len(block), max(len(block) // _SPLIT_FACTOR, 1))
                continue
            for path, column in columns.items():
                column += cells[path]

    decode_range(0, len(payloads), _BLOCK_RECORDS)
    if not errors:
        return ParsedRows(columns, len(payloads))
    record_indices = np.delete(np.arange(len(payloads)), list(errors))
    return ParsedRows(columns, len(record_indices), record_indices, errors)


def split_cells(cells: list[Any], offsets: Sequence[int]) -> Iterator[list[Any]]:
    """Yield the slice of `cells` between each two consecutive `offsets`."""
    return (cells[start:stop] for start, stop in pairwise(offsets))


def _merge_parts(
    parts: Sequence[tuple[list[int], ParsedRows]], paths: Sequence[FieldPath]
) -> ParsedRows:
    if len(parts) == 1:
        return parts[0][1]
    row_records = [
        np.array(indices)[slice(None) if rows.record_indices is None else rows.record_indices]
        for indices, rows in parts
    ]
    record_indices = np.concatenate(row_records)
    order = record_indices.argsort(kind="stable")
    columns, row_order = {}, order.tolist()
    for path in paths:
        cells = list(chain.from_iterable(rows.columns[path] for _, rows in parts))
        columns[path] = list(map(cells.__getitem__, row_order))
    errors = {indices[i]: error for indices, rows in parts for i, error in rows.errors.items()}
    is_identity = all(rows.record_indices is None for _, rows in parts)
    return ParsedRows(columns, len(order), None if is_identity else record_indices[order], errors)
