"""The `RecordParser` for JSON. A decoder that is typed from the paths skips all other fields."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson

from streamrank.common.paths import EACH, FieldPath, extract_column, is_list_index
from streamrank.common.text import format_value
from streamrank.events import MISSING
from streamrank.events.column_builder import BLOCK_EVENTS
from streamrank.events.exact_json import parse_exact_json
from streamrank.formats.deserializer import EventExtractor
from streamrank.formats.json_events import JsonLimits, create_extractor, describe_syntax_error
from streamrank.formats.record_parser import ParsedRows, RecordError

# Maps a list of decoded objects to the cells of one path.
_ColumnGetter = Callable[[list[Any]], list[Any]]
_NO_VALUE = Annotated[int, msgspec.Meta(ge=1, le=0)]  # a type that rejects every value
_DECODE_ERRORS = (ValueError, RecursionError, msgspec.MsgspecError)


class JsonParser(JsonLimits):
    """A record holds one object, or an array of them."""

    def __init__(self, max_nesting: int, is_typed: bool = True) -> None:
        """Without `is_typed`, it accepts exactly the values that `JsonDeserializer` parses."""
        super().__init__(max_nesting)
        self.is_typed = is_typed

    def create_extractor(self, value: bytes) -> EventExtractor:
        return create_extractor(value)

    def parse_values(self, values: Sequence[bytes], paths: Sequence[FieldPath]) -> ParsedRows:
        paths = tuple(paths if self.is_typed else dict.fromkeys([*paths, ()]))
        columns: dict[FieldPath, list[Any]] = {path: [] for path in paths}
        row_counts, errors = np.ones(len(values), np.int64), {}
        decode: Callable[[bytes], Any] = _parse_object
        getters = _build_untyped_getters(paths)
        absent_keys: frozenset[str] = frozenset()
        if self.is_typed and values:
            decode, getters = _compile_decoder(paths)
            absent_keys = _find_absent_keys(values[0], paths)
        for start in range(0, len(values), BLOCK_EVENTS):  # a block's objects fit the CPU cache
            block = values[start : start + BLOCK_EVENTS]
            cells, failed = _extract_without_keys(block, paths, absent_keys), list[int]()
            if cells is None:
                objects, failed = _decode_block(decode, block)
                cells = {path: get_cells(objects) for path, get_cells in getters.items()}
            if failed:  # an array, a syntax error, or another type than a path implies
                documents = [_parse_rows(block[index]) for index in failed]
                row_lists = [d if isinstance(d, list) else [] for d in documents]
                for index, document in zip(failed, documents, strict=True):
                    if isinstance(document, RecordError):
                        errors[start + index] = document
                row_counts[np.add(failed, start)] = list(map(len, row_lists))
                order = _merge_order(row_counts[start : start + len(block)], failed)
                rows = list(chain.from_iterable(row_lists))
                for path, column in cells.items():
                    column += extract_column(rows, path, MISSING)
                    cells[path] = list(map(column.__getitem__, order))
            for path, column in columns.items():
                column += cells[path]
        if (row_counts == 1).all():
            return ParsedRows(columns, len(values))
        record_indices = np.repeat(np.arange(len(values)), row_counts)
        return ParsedRows(columns, len(record_indices), record_indices, errors)


def _find_absent_keys(value: bytes, paths: tuple[FieldPath, ...]) -> frozenset[str]:
    """Return the paths of one segment that the record `value` lacks."""
    decode, getters = _compile_decoder(paths)
    objects, _ = _decode_block(decode, [value])
    return frozenset(p[0] for p in paths if len(p) == 1 and getters[p](objects) == [MISSING])


def _extract_without_keys(
    values: Sequence[bytes], paths: tuple[FieldPath, ...], absent_keys: frozenset[str]
) -> dict[FieldPath, list[Any]] | None:
    """Return the cells, with no pass for `absent_keys`, or None if any of `values` has one."""
    if absent_keys:
        decode, getters = _compile_decoder(paths, absent_keys)
        with suppress(*_DECODE_ERRORS):
            objects = list(map(decode, values))
            return {path: get_cells(objects) for path, get_cells in getters.items()}
    return None


def _decode_block(
    decode: Callable[[bytes], Any], values: Sequence[bytes]
) -> tuple[list[Any], list[int]]:
    """Return the objects that `decode` accepts, and the indices of the other `values`."""
    objects: list[Any] = []
    failed: list[int] = []
    remaining = iter(values)
    while len(objects) + len(failed) < len(values):
        try:
            objects.extend(map(decode, remaining))
        except _DECODE_ERRORS:
            failed.append(len(objects) + len(failed))
    return objects, failed


def _merge_order(row_counts: Any, failed: list[int]) -> list[int]:
    """Return the permutation to record order, given that the `failed` records' rows come last."""
    indices = np.arange(len(row_counts))
    sources = np.concatenate([np.delete(indices, failed), np.repeat(failed, row_counts[failed])])
    order: list[int] = sources.argsort(kind="stable").tolist()
    return order


def _parse_rows(value: bytes) -> list[Any] | RecordError:
    try:
        document = parse_exact_json(value)
    except orjson.JSONDecodeError as error:
        return RecordError("json", f"broken JSON: {describe_syntax_error(value, error)}")
    if type(document) not in (dict, list):
        return RecordError("shape", f"an event must be an object, not {format_value(document)}")
    return document if type(document) is list else [document]


def _parse_object(value: bytes) -> Any:
    if type(document := parse_exact_json(value)) is not dict:
        raise ValueError("the value is not an object")
    return document


@lru_cache(maxsize=64)
def _compile_decoder(
    paths: tuple[FieldPath, ...], absent_keys: frozenset[str] = frozenset()
) -> tuple[Callable[[bytes], Any], dict[FieldPath, _ColumnGetter]]:
    if paths:
        with suppress(ValueError):  # msgspec does not support every key, such as one with a quote
            row_type, getters = _build_type(paths, absent_keys)
            if row_type is not Any:
                return msgspec.json.Decoder(row_type).decode, getters
    return msgspec.json.Decoder(dict).decode, _build_untyped_getters(paths)


def _build_untyped_getters(paths: Iterable[FieldPath]) -> dict[FieldPath, _ColumnGetter]:
    def create_getter(path: FieldPath) -> _ColumnGetter:
        return (lambda rows: extract_column(rows, path, MISSING)) if path else list

    return {path: create_getter(path) for path in paths}


def _build_type(
    paths: Sequence[FieldPath], absent_keys: frozenset[str] = frozenset()
) -> tuple[Any, dict[FieldPath, _ColumnGetter]]:
    """Return a type that holds only `paths`, and their getters for a list of its instances."""
    children: dict[str, list[FieldPath]] = {}
    for path in filter(None, paths):
        children.setdefault(path[0], []).append(path[1:])
    if () in paths or any(map(is_list_index, children)) or (EACH in children and len(children) > 1):
        return Any, _build_untyped_getters(paths)
    if EACH in children:
        element_type, getters = _build_type(children[EACH])
        list_getters = {(EACH, *path): _map_lists(getter) for path, getter in getters.items()}
        return list[element_type] | None, list_getters  # type: ignore[valid-type]
    fields: list[tuple[str, Any, Any]] = []
    getters = {}
    names = {f"field{index}": key for index, key in enumerate(children)}
    for name, key in names.items():
        if key in absent_keys and children[key] == [()]:
            fields.append((name, _NO_VALUE, MISSING))
            getters[(key,)] = lambda objects: [MISSING] * len(objects)
            continue
        field_type, field_getters = _build_type(children[key])
        default: Any = MISSING if field_type is Any else None
        if isinstance(field_type, type) and issubclass(field_type, msgspec.Struct):
            default = field_type()
            field_getters = {p: _replace_nulls(g, default) for p, g in field_getters.items()}
            field_type = field_type | None
        fields.append((name, field_type, default))
        getters |= {(key, *p): _select_field(name, g) for p, g in field_getters.items()}
    return msgspec.defstruct("Row", fields, rename=names, frozen=True, eq=False, gc=False), getters


def _select_field(name: str, get_cells: _ColumnGetter) -> _ColumnGetter:
    get_field = attrgetter(name)
    if get_cells is list:
        return lambda objects: list(map(get_field, objects))
    return lambda objects: get_cells(list(map(get_field, objects)))


def _replace_nulls(get_cells: _ColumnGetter, default: Any) -> _ColumnGetter:
    def get_non_null_cells(objects: list[Any]) -> list[Any]:
        try:
            return get_cells(objects)
        except AttributeError:
            return get_cells([default if member is None else member for member in objects])

    return get_non_null_cells


def _map_lists(get_cells: _ColumnGetter) -> _ColumnGetter:
    def get_lists(lists: list[Any]) -> list[Any]:
        if None in lists:
            return [MISSING if cell is None else get_cells(cell) for cell in lists]
        cells = iter(get_cells(list(chain.from_iterable(lists))))
        return list(map(list, map(islice, repeat(cells), map(len, lists))))

    return get_lists
