"""The interfaces between the framing, the decoder of each format, and the registry adapter."""

from collections.abc import Sequence
from typing import Protocol
from uuid import UUID

from streamrank.common.paths import FieldPath
from streamrank.formats.record_parser import ParsedRows

SchemaId = int | UUID
SCHEMA_ID_HEADER = "__value_schema_id"  # holds the frame, if the value does not start with it


class UnknownSchemaError(LookupError):
    """The registry responded that it does not hold a schema."""


class InvalidSchemaError(ValueError):
    """A registered schema cannot be used for decoding."""


class SchemaDecoder(Protocol):
    """Decodes the records of one schema. Two threads may call one instance concurrently."""

    def decode_payloads(
        self, values: Sequence[bytes], start: int, paths: Sequence[FieldPath]
    ) -> ParsedRows:
        """Decode each of `values`, whose schema id ends at the byte offset `start`."""


class DecoderSource(Protocol):
    def load_decoder(self, schema_id: SchemaId) -> SchemaDecoder:
        """Raises UnknownSchemaError, InvalidSchemaError or RegistryUnavailableError."""
