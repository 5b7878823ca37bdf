"""The `RecordParser` that selects each record's decoder by the schema id in its frame."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from uuid import UUID

from streamrank.common.errors import RegistryUnavailableError
from streamrank.common.paths import FieldPath
from streamrank.formats.deserializer import EventExtractor
from streamrank.formats.record_parser import ParsedRows, RecordError, RecordParser
from streamrank.formats.registry.batching import parse_by_prefix, reject_records
from streamrank.formats.registry.json_schema import JsonSchemaDecoder
from streamrank.formats.registry.protocols import (
    DecoderSource,
    InvalidSchemaError,
    SchemaDecoder,
    SchemaId,
    UnknownSchemaError,
)

MAX_FRAMED_BYTES = 2 << 20  # the decoded size of binary input cannot be estimated by a scan
_BINARY_EXPANSION = 200  # one byte can become a dict
_FRAME = re.compile(rb"\x00.{4}|\x01.{16}|", re.DOTALL)
_MAX_SCHEMA_ID = 2**31 - 1
_MAX_CACHED_SCHEMAS = 10_000
_UNKNOWN_ID_SECONDS = 2.0  # short, because an unknown id may be the next one to be registered
_MAX_UNKNOWN_IDS_PER_CALL = 200


class RegistryParser:
    """Parses framed records with the decoders of `source`, and the others with `unframed`."""

    max_expansion = _BINARY_EXPANSION

    def __init__(
        self,
        source: DecoderSource,
        unframed: RecordParser,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._source, self._unframed, self._clock = source, unframed, clock
        self.max_safe_bytes = min(unframed.max_safe_bytes, MAX_FRAMED_BYTES)
        self._lock = threading.Lock()
        self._decoders: dict[bytes, SchemaDecoder | RecordError] = {}  # by frame
        self._unknown: dict[bytes, float] = {}  # expiry times, by frame

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle without the lock and the decoders: a Ray worker loads its own."""
        return type(self), (self._source, self._unframed, self._clock)

    def estimate_decode_bytes(self, value: bytes) -> int:
        if _get_frame(value):
            return _BINARY_EXPANSION * len(value) if len(value) <= MAX_FRAMED_BYTES else 0
        return self._unframed.estimate_decode_bytes(value)

    def find_limit_violation(self, value: bytes) -> str | None:
        if not _get_frame(value):
            return self._unframed.find_limit_violation(value)
        if len(value) > MAX_FRAMED_BYTES:
            return (
                f"the record has {len(value):,} bytes, over the limit of {MAX_FRAMED_BYTES:,} "
                "for Schema Registry framing"
            )
        return None

    def parse_values(self, values: Sequence[bytes], paths: Sequence[FieldPath]) -> ParsedRows:
        """Raises RegistryUnavailableError if a schema cannot be loaded now."""
        if not values:
            return self._unframed.parse_values(values, paths)
        max_unknown_count = len(self._unknown) + _MAX_UNKNOWN_IDS_PER_CALL

        def parse_group(frame: bytes, group: Sequence[bytes]) -> ParsedRows:
            if not frame:
                return self._unframed.parse_values(group, paths)
            decoder = self._decoders.get(frame) or self._load_decoder(frame, max_unknown_count)
            if isinstance(decoder, RecordError):
                return reject_records(len(group), paths, decoder)
            return decoder.decode_payloads(group, len(frame), paths)

        rows = parse_by_prefix(list(values), _FRAME, 0, paths, parse_group)
        if self._unknown:  # entries expire only after a success, so that each retry gets further
            with self._lock:
                now = self._clock()
                self._unknown = {f: expiry for f, expiry in self._unknown.items() if expiry > now}
        return rows

    def create_extractor(self, value: bytes) -> EventExtractor:
        if not (frame := _get_frame(value)):
            return self._unframed.create_extractor(value)
        if isinstance(decoder := self._decoders.get(frame), JsonSchemaDecoder):
            extract_event = decoder.parser.create_extractor(value[len(frame) :])
            return lambda index: frame + extract_event(index)
        return lambda _: value

    def _load_decoder(self, frame: bytes, max_unknown_count: int) -> SchemaDecoder | RecordError:
        schema_id: SchemaId = UUID(bytes=frame[1:]) if frame[0] else int.from_bytes(frame[1:])
        unknown_error = RecordError("schema", f"the Schema Registry has no schema id {schema_id}")
        if isinstance(schema_id, int) and schema_id > _MAX_SCHEMA_ID:
            return unknown_error
        with self._lock:
            if frame in self._unknown:
                return unknown_error
            if decoder := self._decoders.get(frame):  # loaded by another thread
                return decoder
            if len(self._unknown) >= max_unknown_count:  # lets the caller publish in between
                raise RegistryUnavailableError(
                    f"the records have over {_MAX_UNKNOWN_IDS_PER_CALL} schema ids that the "
                    "Schema Registry does not hold: lookups continue"
                )
            try:
                decoder = self._source.load_decoder(schema_id)
            except UnknownSchemaError:
                self._unknown[frame] = self._clock() + _UNKNOWN_ID_SECONDS
                return unknown_error
            except InvalidSchemaError as error:
                decoder = RecordError("schema", f"schema id {schema_id} cannot be used: {error}")
            if len(self._decoders) >= _MAX_CACHED_SCHEMAS:
                del self._decoders[next(iter(self._decoders))]
            self._decoders[frame] = decoder
            return decoder


def _get_frame(value: bytes) -> bytes:
    match = _FRAME.match(value)
    return match[0] if match else b""
