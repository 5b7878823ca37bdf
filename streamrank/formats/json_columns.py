"""Decodes many JSON records to columns, with no Python code or retained object per value.

msgspec decodes a block of records to structs that hold only the requested paths, and encodes those
as MessagePack, which kernels index without the GIL. Whatever it declines is left to the general
parsers, which also produce every error message.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, pairwise, starmap
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson

from streamrank.common.array_types import Ints
from streamrank.common.paths import EACH, FieldPath, is_list_index
from streamrank.events.exact_json import parse_exact_json
from streamrank.events.tree_column import TreeColumn
from streamrank.events.value_tree import FIRST_ROW_NODE, build_tree
from streamrank.formats.json_lines import JoinedLines, join_lines

MIN_RECORDS = 256  # for fewer, the fixed cost of the array operations exceeds the gain
_BLOCK_BYTES = 16 << 10  # a block's objects stay in the CPU cache
_SPLIT_COUNT = 8  # the parts of a range of lines that failed to decode
_MAX_IRREGULAR_FRACTION = 0.02  # of the records; with more, the general parsers are faster
_DECODE_ERRORS = (ValueError, OverflowError, RecursionError, msgspec.MsgspecError)

_LineDecoder = Callable[[Any], list[Any]]


class ParsedColumns(NamedTuple):
    columns: dict[FieldPath, TreeColumn]  # of the paths that occur, or else of the first path
    declined: Ints  # the indices of the values that may be no valid object; their cells are absent


def parse_columns(values: Sequence[bytes], paths: tuple[FieldPath, ...]) -> ParsedColumns | None:
    """Return the columns of `paths`, or None if the general parsers must read all `values`."""
    if len(values) < MIN_RECORDS or (decode_all := _compile_decoder(paths, False)) is None:
        return None
    max_irregular = int(_MAX_IRREGULAR_FRACTION * len(values))
    if (lines := join_lines(values, max_irregular)) is None:
        return None
    try:
        encoded = _LineTranscoder(lines, paths, decode_all, max_irregular).transcode_lines()
    except _DECODE_ERRORS:
        return None
    if (tree := build_tree(encoded, len(values))) is None:
        return None
    records = TreeColumn(tree, np.arange(FIRST_ROW_NODE, FIRST_ROW_NODE + len(values)))
    columns = records.select_paths(paths) or {paths[0]: records.create_absent_column()}
    return ParsedColumns(columns, lines.is_declined.nonzero()[0])


class _LineTranscoder:
    """Converts lines to MessagePack, and marks the malformed ones in `lines.is_declined`."""

    def __init__(
        self,
        lines: JoinedLines,
        paths: tuple[FieldPath, ...],
        decode_all: _LineDecoder,
        max_irregular: int,
    ) -> None:
        self._lines, self._text, self._remaining_irregular = lines, lines.text.data, max_irregular
        self._decode = self._decode_all = decode_all
        with suppress(*_DECODE_ERRORS):
            self._decode = (
                _select_narrow_decoder(self._text[: lines.bounds[1]], paths) or decode_all
            )

    def transcode_lines(self) -> bytearray:
        """Raises ValueError if too many lines are irregular, and OverflowError for an integer."""
        bounds = self._lines.bounds
        block_starts = bounds.searchsorted(np.arange(0, len(self._text), _BLOCK_BYTES)).tolist()
        encoder, encoded = msgspec.msgpack.Encoder(), bytearray()
        for start, end in pairwise(dict.fromkeys([*block_starts, len(bounds) - 1])):
            encoder.encode_into(self._decode_range(start, end), encoded, -1)
        return encoded

    def _decode_range(self, start: int, end: int) -> list[Any]:
        """Return one row per line. A range that fails is split, down to the irregular lines."""
        block = self._text[self._lines.bounds[start] : self._lines.bounds[end]]
        try:
            if len(rows := self._decode(block)) == end - start:
                return rows
        except _DECODE_ERRORS as error:
            if isinstance(error, msgspec.ValidationError) and self._decode is not self._decode_all:
                self._decode = self._decode_all
                return self._decode_range(start, end)
        if end - start == 1:
            return [self._parse_irregular_line(start, bytes(block))]
        ranges = pairwise([*range(start, end, -((start - end) // _SPLIT_COUNT)), end])
        return list(chain.from_iterable(starmap(self._decode_range, ranges)))

    def _parse_irregular_line(self, index: int, line: bytes) -> Any:
        """Parse a line that is malformed, or whose containers do not fit the paths."""
        if (remaining := self._remaining_irregular) == 0:
            raise ValueError("over max_irregular lines are irregular")
        self._remaining_irregular = remaining - 1
        try:
            return parse_exact_json(line)
        except orjson.JSONDecodeError:
            self._lines.is_declined[index] = True
            return {}


def _select_narrow_decoder(line: memoryview, paths: tuple[FieldPath, ...]) -> _LineDecoder | None:
    """Return a decoder for the records with no other keys than `line`, if `paths` has those.

    A struct's absent fields also take time.
    """
    keys = msgspec.json.decode(line, type=dict[str, msgspec.Raw]).keys()
    present = tuple(path for path in paths if path[0] in keys)
    is_narrower = 0 < len(present) < len(paths) and {path[0] for path in present} == keys
    return _compile_decoder(present, True) if is_narrower else None


@lru_cache(maxsize=256)
def _compile_decoder(paths: tuple[FieldPath, ...], forbids_unknown: bool) -> _LineDecoder | None:
    with suppress(ValueError):  # msgspec does not support every key, such as one with a quote
        if paths and all(path and path[0] != EACH for path in paths):
            return msgspec.json.Decoder(_build_type(paths, forbids_unknown)).decode_lines
    return None


def _build_type(paths: Sequence[FieldPath], forbids_unknown: bool = False) -> Any:
    """Return a type that holds only `paths`. Raises ValueError if they imply no single type."""
    children: dict[str, list[FieldPath]] = {}
    for path in filter(None, paths):
        children.setdefault(path[0], []).append(path[1:])
    if not children:
        return Any
    if () in paths or any(map(is_list_index, children)) or (EACH in children and len(children) > 1):
        raise ValueError("the paths imply no single type")
    if EACH in children:
        return list[_build_member_type(children[EACH])]  # type: ignore[misc]
    names = {f"field{index}": key for index, key in enumerate(children)}
    fields = [(name, _build_member_type(children[k]), msgspec.UNSET) for name, k in names.items()]
    return msgspec.defstruct(
        "Row", fields, rename=names, gc=False, forbid_unknown_fields=forbids_unknown
    )


def _build_member_type(paths: Sequence[FieldPath]) -> Any:
    member_type = _build_type(paths)
    return Any if member_type is Any else member_type | None
