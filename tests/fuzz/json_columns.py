"""Fuzz target that compares the typed JSON decoder with the general parsers on the same records."""

import json
from functools import cache
from unittest.mock import patch

import numpy as np

from streamrank.config.input_options import InputOptions
from streamrank.events import tree_column
from streamrank.formats import json_columns
from streamrank.formats.mapped_events import create_deserializer
from tests.fuzz.events import EDGE_VALUES, JSON_FRAGMENTS, NOW, create_mutated_event

_IMPRESSIONS = {"items": "shown[].sku", "slots": "shown[].at", "user": "who.id"}
INPUTS = {
    "unmapped": [{}],
    "pairs": [{"columns": {"winner": "result.won", "loser": "result.lost", "ts": "at"}}],
    "sides": [{"columns": {"first": "result.won", "second": "result.lost", "winner": "vote"}}],
    "slates": [{"columns": {"items": "shown[].sku", "slots": "shown[].at", "winner": "item"}}],
    "filtered": [{"where": {"type": "tap"}, "columns": {"ranking": "grid[].row[]"}}],
    "join": [
        {"kind": "impression", "where": {"type": "view"}, "columns": _IMPRESSIONS},
        {"kind": "click", "where": {"type": "tap"}, "columns": {"impression": "id"}},
    ],
}
# Each is valid for at most one of msgspec's skipping and orjson, or is at a boundary of a kernel.
RAW_VALUES = [
    *(b"1e999", b"1E+309", b"1e0000400", b"1e308", b"1e-999", b"9" * 310, b"9" * 250 + b"e99"),
    *(b'"\xff"', b'"\xed\xa0\x80"', b'"\\ud800"', b'"}\n{"', b"{}\n{}", b"-0", b"-0.0", b"[1e400]"),
    *(b"[" * depth + b"]" * depth for depth in (30, 31, 40, 1023, 1024)),
]
SIZED_VALUES = [
    *(
        sign * 2**bits + step
        for bits in (5, 7, 8, 15, 16, 31, 32, 63)
        for sign in (1, -1)
        for step in (0, -1)
    ),
    *("x" * size for size in (31, 32, 255, 256, 65536)),
    *(list(range(size)) for size in (15, 16)),
    *({str(key): key for key in range(size)} for size in (15, 16)),
]


def create_time_text(rng):
    def pick_field(maximum, width=2):
        return f"{rng.choice([rng.randint(1, maximum)] * 9 + [0, maximum, maximum + 1]):0{width}}"

    year = rng.choice([1699, 1700, 1900, 2000, 2024, 2025, 2200, 2201, rng.randrange(1600, 2300)])
    text = f"{year}-{pick_field(12)}-{pick_field(rng.choice([28, 31]))}{rng.choice('TT t')}"
    text += f"{pick_field(23)}:{pick_field(59)}:{pick_field(59)}"
    text += rng.choice(["", "", ".", "." + str(rng.getrandbits(40))[: rng.randint(1, 12)]])
    text += rng.choice(["", "Z", "Z", "z", f"{rng.choice('+-')}{pick_field(23)}:{pick_field(59)}"])
    if rng.random() < 0.2:
        offset = rng.randrange(len(text))
        text = text[:offset] + rng.choice(["", *"09-+:., Zé"]) + text[offset + rng.randrange(2) :]
    return text


def _create_document(rng, name, error_rate, has_integer_ids):
    def pick_value(valid):
        is_valid = rng.random() >= error_rate
        return valid if is_valid else rng.choice(rng.choice([EDGE_VALUES, SIZED_VALUES]))

    def pick_id():
        return pick_value(rng.randrange(40) if has_integer_ids else f"é{rng.randrange(40)}")

    time = pick_value(rng.choice([NOW - 5, int(NOW) * 1000, "2026-02-03T04:05:06.789Z"]))
    time = create_time_text(rng) if rng.random() < 10 * error_rate else time
    if name == "unmapped":
        extra = {"ts": time, "slots": pick_value([2, 1]), "scores": pick_value([1, 2.5])}
        event = create_mutated_event(rng, NOW) if error_rate else {"items": [pick_id(), pick_id()]}
        return event | {key: value for key, value in extra.items() if rng.random() < 0.4}
    shown = [{"sku": pick_id(), "at": pick_value(rng.randint(1, 300))} for _ in range(3)]
    document = {
        "type": rng.choice(["view", "tap"]),
        "result": {"won": pick_id(), "lost": pick_id()},
        "vote": rng.choice(["a", "b", "tie"]),
        "shown": [pick_value(member) for member in shown],
        "grid": [pick_value({"row": [pick_id(), pick_id()]}), {"row": [pick_id()]}],
        "who": {"id": pick_id()},
        "item": shown[0]["sku"],
        "id": pick_id(),
        "board": pick_id(),
        "at": time,
        "ts": time,
        "weight": rng.choice([1, 2.5]),
    }
    return {k: pick_value(v) for k, v in document.items() if rng.random() >= error_rate}


def _corrupt_values(rng, values):
    index, draw = rng.randrange(len(values)), rng.random()
    value, offset = values[index], rng.randrange(len(values[index]))
    if draw < 0.5:
        key = rng.choice([b"unused", b"unused", b"weight", b"id"])
        values[index] = b'{"%b":%b,%b' % (key, rng.choice(RAW_VALUES), value[1:])
    elif draw < 0.7:  # two documents in one value, and one in two values: the count is unchanged
        separator = rng.choice([b"", b",", b"\n"])
        halves = rng.choice([(b'{"x":[{}', b"{}]}"), (b'{"x":"}', b'{"}'), (b'{"x":', b"{}}")])
        values[index : index + 1] = [value + separator + value, *halves][rng.randrange(2) :]
    elif draw < 0.8:
        values[index] = rng.choice([b" %b\r\n", b"\f%b", b"[%b]", b"%b{}"]) % value
    else:
        values[index] = value[:offset] + rng.choice(JSON_FRAGMENTS) + value[offset + 1 :]


def describe_records(decoded):
    """Return everything that later stages read from `decoded`, without token indices."""
    events, rows = decoded.events, []
    rejections = {r.index: (r.reason, r.message) for r in events.rejections}

    def decode_token(token):
        return None if token < 0 else events.tokens.decode_strings(np.array([token]))[0]

    for index, header in enumerate(events.event_headers):
        if index in rejections:
            rows.append((rejections[index], int(header["shape"])))
            continue
        members = events.participants[header["first_participant"] :][: header["size"]]
        invalid_slots = events.has_invalid_slots is not None and events.has_invalid_slots[index]
        rows.append(
            (
                [(decode_token(token), *rest) for token, *rest in members.tolist()],
                header[["shape", "retract", "rank_count", "implied_pairs"]].tolist(),
                (decode_token(header["id"]), decode_token(header["board"]), bool(invalid_slots)),
                (events.weights[index], events.times[index], events.has_ts[index]),
                events.has_ts[index] and events.raw_times[index],
            )
        )
    for join_rows in filter(None, (decoded.impressions, decoded.clicks)):
        names = [name for name in vars(join_rows) if name not in ("item_tokens", "item_bounds")]
        rows += zip(*(getattr(join_rows, name) for name in names), strict=True)
    starts = list(map(decoded.get_event_index, range(len(decoded.values) + 1)))
    return rows, starts, decoded.excluded.tolist()


@cache
def _get_deserializer(name):
    return create_deserializer([InputOptions(**options) for options in INPUTS[name]], 1024)


def run_round(rng, outcomes):
    name, error_rate = rng.choice(["unmapped"] * 2 + [*INPUTS]), rng.choice([0, 0.01, 0.05])
    has_integer_ids, is_ascii = rng.random() < 0.3, rng.random() < 0.5
    documents = (
        _create_document(rng, name, error_rate, has_integer_ids)
        for _ in range(rng.choice([1, 3, 12]))
    )
    values = [
        json.dumps(document, ensure_ascii=is_ascii).encode(errors="surrogatepass")
        for document in documents
    ]
    if rng.random() < 0.3:
        _corrupt_values(rng, values)
    results = []
    for min_records in (1, len(values) + 1):
        with (
            patch.multiple(
                json_columns, MIN_RECORDS=min_records, _BLOCK_BYTES=600, _MAX_IRREGULAR_FRACTION=1
            ),
            patch.object(tree_column, "_CELLS_PER_SINGLE_READ", 2),
            patch.object(json_columns, "build_tree", wraps=json_columns.build_tree) as build_tree,
        ):
            time_caps = np.full(len(values), NOW)
            decoded = _get_deserializer(name).decode_values(values, time_caps, True, 1000)
            results.append(describe_records(decoded))
            outcomes["typed"] += build_tree.call_count
    assert results[0] == results[1], (name, values)
    outcomes["rejected"] += len(decoded.events.rejections)
    outcomes["read"] += len(values)
