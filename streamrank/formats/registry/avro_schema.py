"""Rewrites an Avro schema as a finite tree with the same binary encoding.

The tree has no named references. That bounds the decoders' recursion depth on any input.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from streamrank.common.paths import EACH, FieldPath
from streamrank.formats.registry.protocols import InvalidSchemaError

DECIMAL_TYPE = "streamrank-decimal"  # replaces "decimal", whose conversion has no size limit

_RECURSION_LIMITS = (16, 8, 4, 2, 1)  # the first whose tree is within _MAX_NODES applies
_MAX_NODES = 20_000
# Arrow stores a cell for every field of a null record, so wide types are decoded by row.
_MAX_COLUMNAR_NODES, _MAX_NULLABLE_ELEMENT_NODES = 1000, 24
_LOGICAL_TYPES = {
    ("int", "date"): "date",
    ("long", "timestamp-millis"): "timestamp-millis",
    ("long", "timestamp-micros"): "timestamp-micros",
    ("long", "local-timestamp-millis"): "timestamp-millis",
    ("long", "local-timestamp-micros"): "timestamp-micros",
    ("bytes", "decimal"): DECIMAL_TYPE,
    ("fixed", "decimal"): DECIMAL_TYPE,
}


class SchemaTree(NamedTuple):
    schema: Any
    is_columnar: bool  # whether pyruhvro's bounds-checked decoder supports it


class _TreeSizeError(Exception):
    pass


def build_schema_tree(
    schema: Any, named_types: Mapping[str, Any], paths: Sequence[FieldPath]
) -> SchemaTree:
    """Inline the `named_types` of `schema`. A field takes an alias that one of `paths` uses."""
    for recursion_limit in _RECURSION_LIMITS:
        builder = _TreeBuilder(named_types, recursion_limit)
        with suppress(_TreeSizeError, RecursionError):
            tree = builder.build_node(schema, paths, ())
            if not any(map(_is_record, tree if isinstance(tree, list) else [tree])):
                raise InvalidSchemaError("its type must be a record, or a union of records")
            is_columnar = builder.is_columnar and builder.node_count <= _MAX_COLUMNAR_NODES
            return SchemaTree(tree, is_columnar and _is_record(tree))
    raise InvalidSchemaError(f"it is too deep, or expands to over {_MAX_NODES:,} fields")


class _TreeBuilder:
    def __init__(self, named_types: Mapping[str, Any], recursion_limit: int) -> None:
        self._named_types, self._recursion_limit = named_types, recursion_limit
        self.node_count, self.is_columnar = 0, True

    def build_node(self, schema: Any, paths: Sequence[FieldPath], parents: tuple[str, ...]) -> Any:
        """`parents` holds the name of each enclosing record, and EACH for each collection."""
        self.node_count = node_number = self.node_count + 1
        if node_number > _MAX_NODES:
            raise _TreeSizeError
        if isinstance(schema, list):
            branches = [self.build_node(branch, paths, parents) for branch in schema]
            is_wide = self.node_count - node_number > _MAX_NULLABLE_ELEMENT_NODES
            if len(branches) != 2 or branches.count("null") != 1 or (is_wide and EACH in parents):
                self.is_columnar = False
            return branches
        if isinstance(schema, str):
            schema = self._named_types.get(schema, {"type": schema})
        kind, name = schema["type"], f"Type{node_number}"
        if kind in ("record", "error"):
            if parents.count(schema["name"]) >= self._recursion_limit:
                self.is_columnar = False
                return {"type": "enum", "name": name, "symbols": []}  # no value is valid
            fields = self._build_fields(schema["fields"], paths, (*parents, schema["name"]))
            return {"type": "record", "name": name, "fields": fields}
        if kind in ("array", "map"):
            key = "items" if kind == "array" else "values"
            element = self.build_node(schema[key], [p[1:] for p in paths], (*parents, EACH))
            if kind == "array" and _is_zero_width(element):  # its count would have no bound
                raise InvalidSchemaError("it has an array whose elements are encoded in 0 bytes")
            self.is_columnar &= element != "null"
            return {"type": kind, key: element}
        if kind == "enum":
            return {"type": kind, "name": name, "symbols": schema["symbols"]}
        node = {"type": kind}
        if kind in ("bytes", "fixed"):
            self.is_columnar = False
            node |= {"name": name, "size": schema["size"]} if kind == "fixed" else {}
        if logical_type := _LOGICAL_TYPES.get((kind, schema.get("logicalType"))):
            node["logicalType"] = logical_type
            node |= {"scale": schema.get("scale", 0)} if logical_type == DECIMAL_TYPE else {}
        return node if len(node) > 1 else kind

    def _build_fields(
        self, fields: list[Any], paths: Sequence[FieldPath], parents: tuple[str, ...]
    ) -> list[Any]:
        keys = {path[0] for path in paths if path}
        absent_keys, nodes = keys - {field["name"] for field in fields}, []
        for field in fields:
            aliases = [alias for alias in field.get("aliases", ()) if alias in absent_keys]
            name = aliases[0] if aliases and field["name"] not in keys else field["name"]
            absent_keys.discard(name)
            field_paths = [path[1:] for path in paths if path[:1] == (name,)]
            node = self.build_node(field["type"], field_paths, parents)
            nodes.append({"name": name, "type": node})
        self.is_columnar &= bool(nodes) and all(node["type"] != "null" for node in nodes)
        return nodes


def _is_record(node: Any) -> bool:
    return isinstance(node, dict) and node["type"] == "record"


def _is_zero_width(node: Any) -> bool:
    if _is_record(node):
        return all(_is_zero_width(field["type"]) for field in node["fields"])
    return bool(node == "null" or (isinstance(node, dict) and node.get("size", 1) <= 0))
