"""The Avro decoder on random schemas, compared with fastavro on the unmodified schema."""

import json
import random
from io import BytesIO
from itertools import count

import fastavro

from streamrank.common.paths import extract_column, list_paths
from streamrank.events import MISSING
from streamrank.formats.registry.avro import AvroDecoder
from tests.schema_registry.support import build_record_schema, encode_avro

SCALARS = {"int": -7, "long": 2**62, "float": 0.5, "double": 0.1, "boolean": True, "string": "é"}


def generate_type(rng, numbers, depth, kind=None):
    """Return a schema, and a function that generates its values."""
    kinds = ["scalar", "enum"] + ["record", "array", "map", "nullable", "nullable"] * (depth > 0)
    kind = kind or rng.choice(kinds)
    if kind == "scalar":
        name = rng.choice(list(SCALARS))
        return name, lambda: SCALARS[name]
    if kind == "enum":
        schema = {"type": kind, "name": f"T{next(numbers)}", "symbols": ["A", "B"]}
        return schema, lambda: rng.choice("AB")
    if kind == "record":
        fields = {key: generate_type(rng, numbers, depth - 1) for key in "abc"[: rng.randint(1, 3)]}
        fields |= {"n": ("null", lambda: None)} if rng.random() < 0.1 else {}
        schema = build_record_schema(f"T{next(numbers)}", **{k: f[0] for k, f in fields.items()})
        return schema, lambda: {key: field[1]() for key, field in fields.items()}
    child, generate_child = generate_type(rng, numbers, depth - 1)
    if kind == "array":
        schema = {"type": kind, "items": child}
        return schema, lambda: [generate_child() for _ in range(rng.randrange(3))]
    if kind == "map":
        schema = {"type": kind, "values": child}
        return schema, lambda: {key: generate_child() for key in "xy"[: rng.randrange(3)]}
    schema = child if isinstance(child, list) else rng.sample(["null", child], 2)
    return schema, lambda: rng.choice([None, generate_child()])


def test_random_schemas_decode_as_with_fastavro():
    for seed in range(300):
        rng = random.Random(seed)
        schema, generate_row = generate_type(rng, count(), 5, "record")
        payloads = [encode_avro(schema, generate_row()) for _ in range(rng.randint(1, 5))]
        rows = [fastavro.schemaless_reader(BytesIO(payload), schema) for payload in payloads]
        paths = sorted({(), *(path for row in rows for path, _ in list_paths(row))})
        parsed = AvroDecoder(json.dumps(schema)).decode_payloads(payloads, 0, paths)
        assert not parsed.errors, (seed, schema)
        assert parsed.columns == {p: extract_column(rows, p, MISSING) for p in paths}, seed
