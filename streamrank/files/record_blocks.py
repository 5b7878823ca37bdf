"""Blocks of JSON values or Python objects, and their conversion to dicts."""

import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import orjson

from streamrank.files.jsonl import JsonBlock
from streamrank.files.spool import open_spool

_BLOCK_RECORDS = 16_384
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


@dataclass(frozen=True)
class ObjectBlock:
    """Consecutive records that are in memory."""

    records: list[Any]
    first: int


Block = JsonBlock | ObjectBlock


def split_objects(records: Iterable[Any], first: int = 0) -> Iterator[ObjectBlock]:
    remaining = iter(records)
    while block := list(islice(remaining, _BLOCK_RECORDS)):
        yield ObjectBlock(block, first)
        first += len(block)


def parse_block(block: Block, limit: int | None = None) -> tuple[Sequence[int], list[Any]]:
    """Parse the first `limit` values. Return their numbers, and records or ValueErrors."""
    if isinstance(block, ObjectBlock):
        records = block.records[:limit]
        return range(block.first, block.first + len(records)), records
    values, parse = block.get_values()[:limit], orjson.loads
    if b"0" * 19 in b"".join(values).translate(_DIGITS_TO_ZERO):
        from streamrank.events.exact_json import parse_exact_json as parse  # type: ignore[assignment]
    numbers = block.get_line_numbers()[:limit]
    with suppress(ValueError):
        if list not in set(map(type, records := list(map(parse, values)))):
            return numbers, records
    line_numbers: list[int] = []
    records = []
    for number, value in zip(numbers, values, strict=True):
        try:
            parsed = parse(value)
        except ValueError as error:
            parsed = error
            if b"NaN" in value:  # as Python's json module writes a missing number
                with suppress(ValueError, RecursionError):
                    parsed = json.loads(value)
        records += parsed if type(parsed) is list else [parsed]
        line_numbers += [number] * (len(records) - len(line_numbers))
    return line_numbers, records


def coerce_dicts(records: list[Any]) -> list[dict[Any, Any]]:
    if set(map(type, records)) <= {dict}:
        return records
    return [dict(record) if isinstance(record, Mapping) else {} for record in records]


def parse_dicts(block: Block, limit: int | None = None) -> list[dict[Any, Any]]:
    return coerce_dicts(parse_block(block, limit)[1])


def spool_blocks(blocks: Iterable[Block], stack: ExitStack) -> Callable[[], Iterator[Block]]:
    """Spool the blocks of a pipe or an iterator, and return a function that rereads them."""
    spool = stack.enter_context(open_spool())
    entries: list[int | Block] = []  # each block's offset, or the block if it cannot be pickled
    for block in blocks:
        try:
            entries.append(spool.write(block))
        except (pickle.PicklingError, TypeError, AttributeError):
            entries.append(block)
    return lambda: (spool.read(entry) if isinstance(entry, int) else entry for entry in entries)
