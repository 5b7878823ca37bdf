"""The Avro decoder: pyruhvro by column where it supports the schema, otherwise fastavro by row."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, partial
from io import BytesIO
from itertools import repeat
from typing import Any, cast

import fastavro
import numpy as np
import pyarrow as pa
import pyruhvro

from streamrank.common.paths import EACH, FieldPath, extract_column
from streamrank.events import MISSING
from streamrank.formats.record_parser import ParsedRows
from streamrank.formats.registry.avro_schema import DECIMAL_TYPE, build_schema_tree
from streamrank.formats.registry.batching import Columns, decode_blocks, remove_frames, split_cells
from streamrank.formats.registry.protocols import InvalidSchemaError

_MAX_DECIMAL_BYTES = 64
_UNITS_PER_SECOND = {"ms": 1e3, "us": 1e6}
_SECONDS_PER_DAY = 86_400.0


class AvroDecoder:
    """`references` holds the schemas that `text` refers to, each after its own references."""

    def __init__(self, text: str, references: Sequence[str] = ()) -> None:
        self._named_types: dict[str, Any] = {}
        self._get_block_decoder = lru_cache(maxsize=16)(self._create_block_decoder)
        try:
            for document in (*references, text):
                self._schema = fastavro.parse_schema(
                    json.loads(document), self._named_types, _ignore_default_error=True
                )
            self._get_block_decoder(())
        except InvalidSchemaError:
            raise
        except Exception as error:  # fastavro raises many types for an invalid schema
            raise InvalidSchemaError(f"it is not valid Avro: {error!r:.200}") from None

    def decode_payloads(
        self, values: Sequence[bytes], start: int, paths: Sequence[FieldPath]
    ) -> ParsedRows:
        decode_block = self._get_block_decoder(tuple(paths))
        return decode_blocks(remove_frames(values, start), paths, decode_block, "Avro")

    def _create_block_decoder(
        self, paths: tuple[FieldPath, ...]
    ) -> Callable[[list[bytes]], Columns]:
        schema, is_columnar = build_schema_tree(self._schema, self._named_types, paths)
        if is_columnar:
            with suppress(ValueError):  # pyruhvro is stricter about names and depth
                pyruhvro.deserialize_array([], text := json.dumps(schema))
                return partial(_decode_columns, text, paths)
        return partial(_decode_rows, fastavro.parse_schema(schema), paths)


def _decode_rows(schema: Any, paths: Sequence[FieldPath], payloads: list[bytes]) -> Columns:
    rows = list(map(fastavro.schemaless_reader, map(BytesIO, payloads), repeat(schema)))
    return {path: extract_column(rows, path, MISSING) for path in paths}


def _read_decimal(data: bytes, schema: Any, _reader_schema: Any) -> Decimal | bytes:
    if len(data) > _MAX_DECIMAL_BYTES:  # the conversion takes quadratic time
        return data
    return Decimal(f"{int.from_bytes(data, signed=True)}E{-schema['scale']}")


fastavro.read.LOGICAL_READERS.update(
    {f"{kind}-{DECIMAL_TYPE}": _read_decimal for kind in ("bytes", "fixed")}
)


def _decode_columns(schema_text: str, paths: Sequence[FieldPath], payloads: list[bytes]) -> Columns:
    rows = pyruhvro.deserialize_array(payloads, schema_text).to_struct_array()
    rows.validate(full=True)  # pyruhvro does not check that strings are UTF-8
    return {path: _extract_cells(rows, path) for path in paths}


def _extract_cells(array: Any, path: FieldPath) -> list[Any]:
    """Return what `extract_column` does for the Python values, converting only those at `path`."""
    data_type = array.type
    cells: list[Any]
    if pa.types.is_struct(data_type) and path:
        if (index := data_type.get_field_index(path[0])) < 0:
            return [MISSING] * len(array)
        cells = _extract_cells(array.field(index), path[1:])
    elif pa.types.is_list(data_type) and path[:1] in ((), (EACH,)):
        cells = list(split_cells(_extract_cells(array.values, path[1:]), array.offsets.to_pylist()))
    elif path:
        return extract_column(_extract_cells(array, ()), path, MISSING)
    elif pa.types.is_struct(data_type):
        fields = [_extract_cells(array.field(i), ()) for i in range(data_type.num_fields)]
        cells = list(map(dict, map(zip, repeat(data_type.names), zip(*fields, strict=True))))
    elif pa.types.is_map(data_type):
        entries = list(zip(array.keys.to_pylist(), _extract_cells(array.items, ()), strict=True))
        cells = list(map(dict, split_cells(entries, array.offsets.to_pylist())))
    elif pa.types.is_timestamp(data_type):
        cells = (_view_numbers(array, np.int64) / _UNITS_PER_SECOND[data_type.unit]).tolist()
    elif pa.types.is_date32(data_type):
        cells = (_view_numbers(array, np.int32) * _SECONDS_PER_DAY).tolist()
    else:
        return cast(list[Any], array.to_pylist())
    if array.null_count:
        for index, is_null in enumerate(array.is_null().to_pylist()):
            if is_null:
                cells[index] = MISSING if path else None
    return cells


def _view_numbers(array: Any, dtype: type[np.integer[Any]]) -> Any:
    """View the data of an unsliced array. `Array.to_numpy` would import pandas."""
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array))
