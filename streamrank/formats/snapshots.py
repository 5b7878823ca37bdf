"""The snapshot message: one board's summary and top items, in one JSON object."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from itertools import accumulate
from typing import Any

import numpy as np
import orjson

from streamrank.common.errors import OptionError
from streamrank.common.order import Order
from streamrank.formats.rounding import round_magnitudes, round_scores
from streamrank.snapshot import Coefficient, Convergence, Row, Snapshot

FORMAT = 1
_CONVERGENCE_KEYS = ("converged", "iterations", "residual", "error")
_COEFFICIENT_KEYS = ("value", "se", "relative", "identified")
_MIN_ROW_BYTES = 80  # the field names alone

Offsets = Mapping[str, Mapping[int, int]]  # by topic and partition


def dump_json(value: object) -> bytes:
    """Serialize to JSON, with times in UTC with a Z, and null for a non-finite number."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_UTC_Z)


def encode_offsets(offsets: Offsets) -> dict[str, dict[str, int]]:
    """Convert partition numbers to strings, as JSON keys require."""
    return {t: {str(p): int(n) for p, n in parts.items()} for t, parts in offsets.items()}


def decode_offsets(offsets: Mapping[str, Mapping[str, int]]) -> dict[str, dict[int, int]]:
    return {t: {int(p): n for p, n in parts.items()} for t, parts in offsets.items()}


def build_summary(snapshot: Snapshot) -> dict[str, Any]:
    """Return every field of the message except `items`."""
    fields = {
        "format": FORMAT,
        "board": snapshot.board,
        "version": snapshot.version,
        "time": snapshot.time,
        "estimator": snapshot.estimator,
        "likelihood": snapshot.likelihood,
        "prior": snapshot.prior,
        "half_life": snapshot.half_life,
        "events": snapshot.events,
        "item_count": len(snapshot),
        "components": snapshot.components,
        "offsets": encode_offsets(snapshot.offsets),
        "convergence": snapshot.convergence,
    }
    optional_fields = {
        "positions": snapshot.positions,
        "position_se": snapshot.position_se,
        "no_choice_score": snapshot.no_choice_score,
        "coefficients": dict(snapshot.coefficients) or None,
        "tie_score": snapshot.tie_score,
        "tie_se": snapshot.tie_se,
        "even_draw_probability": snapshot.even_draw_probability,
        "new_item_variance": snapshot.new_item_variance,
        "anchor": snapshot.anchor,
    }
    return fields | {name: value for name, value in optional_fields.items() if value is not None}


def read_summary(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return the Snapshot fields of a parsed message: the inverse of `build_summary`."""
    report: Any = {k: math.inf if v is None else v for k, v in message["convergence"].items()}
    copied_fields = ("board", "version", "estimator", "prior", "events", "components")
    return {name: message[name] for name in copied_fields} | {
        "time": message["time"] and datetime.fromisoformat(message["time"]),
        "offsets": decode_offsets(message["offsets"]),
        "convergence": Convergence(*(report[key] for key in _CONVERGENCE_KEYS)),
        "positions": tuple(message["positions"]) if "positions" in message else None,
        "no_choice_score": message.get("no_choice_score"),
        "likelihood": message.get("likelihood", "full"),
        "coefficients": {
            name: Coefficient(*(fields[key] for key in _COEFFICIENT_KEYS))
            for name, fields in message.get("coefficients", {}).items()
        },
        "tie_score": message.get("tie_score"),
        "tie_se": message.get("tie_se"),
        "half_life": message.get("half_life"),
        "new_item_variance": message.get("new_item_variance"),
        "position_se": _read_errors(message["position_se"]) if "position_se" in message else None,
    }


def _read_errors(values: list[float | None]) -> tuple[float, ...]:
    return tuple(math.nan if value is None else value for value in values)


def encode_rows(snapshot: Snapshot, rows: list[Row]) -> list[dict[str, Any]]:
    """Return the fields of each of `rows`, with those that the board's options add."""
    items = [row._asdict() for row in rows]
    added = {}
    if columns := snapshot.forecast_columns:
        indices = snapshot.find_all(row.item for row in rows)
        added = {name: values[indices] for name, values in columns.items()}
    if snapshot.no_choice_score is not None:
        added["click_rate"] = np.asarray(snapshot.get_click_rates(row.item for row in rows))
    for name, values in added.items():
        for item, value in zip(items, values.tolist(), strict=True):
            item[name] = value
    return items


def _round_rows(items: list[dict[str, Any]], decimals: int) -> None:
    for name in ("score", "se", "weight"):
        values = np.array([item[name] for item in items], np.float64)  # None: NaN, which is null
        rounded = (round_scores if name == "score" else round_magnitudes)(values, decimals)
        for item, value in zip(items, rounded.tolist(), strict=True):
            item[name] = value


def get_item_capacity(max_bytes: int, summary_bytes: int, min_capacity: int = 0) -> int:
    """Return the bytes that remain for items. Raises OptionError below `min_capacity`."""
    if max_bytes - summary_bytes < min_capacity:
        raise OptionError(
            f"max_message_bytes is too small: a board's summary alone takes {summary_bytes} bytes"
        )
    return max_bytes - summary_bytes


def encode_snapshot(
    snapshot: Snapshot,
    top_k: int | None = None,
    order: Order = "score",
    max_bytes: int | None = None,
    decimals: int | None = None,
) -> bytes:
    """Encode the first `top_k` items (None: all), or as many of them as fit in `max_bytes`.

    `decimals` rounds scores, `se` and weights. The reported error includes that rounding.
    """
    count = len(snapshot) if top_k is None else top_k
    if max_bytes is not None:
        count = min(count, max_bytes // _MIN_ROW_BYTES)
    items = encode_rows(snapshot, snapshot.top(count, order))
    fields = build_summary(snapshot)
    if decimals is not None:
        _round_rows(items, decimals)
        error = snapshot.convergence.error + 10.0**-decimals / 2
        fields["convergence"] = replace(snapshot.convergence, error=error)
    message = dump_json(fields | {"items": items})
    if max_bytes is None or len(message) <= max_bytes:
        return message
    capacity = get_item_capacity(max_bytes, len(dump_json(fields | {"items": []})))
    ends = list(accumulate(len(dump_json(item)) + 1 for item in items))
    count = bisect_right(ends, capacity + 1)  # the last item has no comma
    return dump_json(fields | {"items": items[:count]})
