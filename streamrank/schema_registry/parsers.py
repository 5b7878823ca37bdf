"""Builds the parser of an input's format, and the decoder of each registered schema."""

from dataclasses import dataclass

from streamrank.common.errors import OptionError, RegistryUnavailableError
from streamrank.config.settings import Settings
from streamrank.formats.envelopes import ConnectParser, DebeziumParser
from streamrank.formats.json_parser import JsonParser
from streamrank.formats.record_parser import RecordParser
from streamrank.formats.registry.json_schema import JsonSchemaDecoder
from streamrank.formats.registry.parser import RegistryParser
from streamrank.formats.registry.protocols import InvalidSchemaError, SchemaDecoder, SchemaId
from streamrank.schema_registry.client import RegistryClient, Schema
from streamrank.schema_registry.settings import RegistrySettings


def create_parser(settings: Settings, format_name: str) -> RecordParser | None:
    """Return the parser for an input's `format`, or None for plain JSON. It sends no request."""
    url, options = settings.service.schema_registry_url, settings.service.schema_registry
    if options and not url:
        raise OptionError("the schema_registry settings need schema_registry_url")
    if format_name == "json" or (format_name == "auto" and not url):
        return None
    json_parser = JsonParser(settings.task.max_nesting)
    parser: RecordParser = json_parser if format_name == "auto" else ConnectParser(json_parser)
    if url:  # Connect's converters for the registry write no envelope
        client = RegistryClient(RegistrySettings(url, options))
        parser = RegistryParser(RegistryDecoderSource(client, json_parser), parser)
    return DebeziumParser(parser) if format_name == "debezium" else parser


@dataclass(frozen=True)
class RegistryDecoderSource:
    """The `DecoderSource` that fetches and compiles schemas."""

    client: RegistryClient
    json_parser: RecordParser

    def load_decoder(self, schema_id: SchemaId) -> SchemaDecoder:
        schema = self.client.fetch_schema(schema_id)
        try:
            return self._compile_schema(schema)
        except ImportError as error:  # the records are valid, so they must not become dead letters
            raise RegistryUnavailableError(
                f"schema id {schema_id} is {schema.type}, and {error.name} is not installed: run "
                f"pip install 'streamrank[{schema.type.lower()}]', and restart"
            ) from None

    def _compile_schema(self, schema: Schema) -> SchemaDecoder:
        if schema.type == "JSON":
            return JsonSchemaDecoder(self.json_parser)
        if schema.type == "AVRO":
            from streamrank.formats.registry.avro import AvroDecoder

            references = self.client.fetch_references(schema)
            return AvroDecoder(schema.text, list(dict.fromkeys(references.values())))
        if schema.type == "PROTOBUF":
            from streamrank.formats.registry.protobuf import ProtobufDecoder
            from streamrank.schema_registry.protoc import compile_proto

            return ProtobufDecoder(compile_proto(schema.text, self.client.fetch_references(schema)))
        raise InvalidSchemaError(f"its type is {schema.type!r}, not AVRO, PROTOBUF or JSON")
