"""The Schema Registry adapter, and the selection of a parser for an input's format."""

from streamrank.schema_registry.parsers import create_parser

__all__ = ["create_parser"]
