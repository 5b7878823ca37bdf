"""JSON with exact integers of any size. orjson parses an integer over 64 bits as a float."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import orjson

from streamrank.events.rejection import Rejection

_LONG_INTEGER = re.compile(rb"[\s:,\[]-?[0-9]{19,}[\s,\]}]")


def parse_exact_json(value: bytes) -> Any:
    """Parse like `orjson.loads`, with the same errors, but return every integer as an `int`."""
    parsed = orjson.loads(value)
    if _LONG_INTEGER.search(value):
        with suppress(RecursionError):
            return json.loads(value)
    return parsed


def dump_exact_json(parsed: Any) -> bytes:
    """Serialize a result of `parse_exact_json` like `orjson.dumps`."""
    try:
        return orjson.dumps(parsed)
    except orjson.JSONEncodeError:
        with suppress(RecursionError):
            return json.dumps(parsed, ensure_ascii=False, separators=(",", ":")).encode()
        raise


def needs_exact_parse(rejections: Iterable[Rejection], values: Iterable[bytes]) -> bool:
    """Return whether `values`, parsed by `orjson.loads`, need `parse_exact_json` instead.

    A float is never a valid id, so `values` are searched only after a rejection for `id`.
    """
    return any(rejection.reason == "id" for rejection in rejections) and any(
        map(_LONG_INTEGER.search, values)
    )
