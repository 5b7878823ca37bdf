"""The Protobuf decoder. After the schema id, message indexes select a type in the schema's file."""

import re
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, chain, compress, repeat
from operator import attrgetter, methodcaller
from typing import Any
from uuid import uuid4

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.internal.decoder import _DecodeSignedVarint
from google.protobuf.internal.encoder import _VarintBytes
from google.protobuf.internal.wire_format import ZigZagDecode
from google.protobuf.message import DecodeError

from streamrank.common.paths import EACH, FieldPath, extract_column
from streamrank.events import MISSING
from streamrank.formats.record_parser import ParsedRows, RecordError
from streamrank.formats.registry import batching
from streamrank.formats.registry.protocols import InvalidSchemaError

_MAX_TYPE_DEPTH = 31  # protoc's limit on nested message definitions
_VARINT = rb"(?:[\x80-\xff]{0,4}[\x00-\x7f])"
# A zigzag count, and that many indexes. A count of 0 means the indexes [0].
_MESSAGE_INDEXES = re.compile(
    b"".join(rb"\x%02x%b{%d}|" % (2 * n, _VARINT, n) for n in range(_MAX_TYPE_DEPTH + 1))
)
_RECORDS_TAG = b"\x0a"  # field 1, length-delimited
_JSON_TYPES = {f"google.protobuf.{name}" for name in ("Struct", "Value", "ListValue")}


class ProtobufDecoder:
    """`descriptor_set` is a serialized FileDescriptorSet whose last file is the schema."""

    def __init__(self, descriptor_set: bytes) -> None:
        files = descriptor_pb2.FileDescriptorSet.FromString(descriptor_set).file
        self._pool = descriptor_pool.DescriptorPool()
        try:
            for file in files:
                self._pool.Add(file)
        except TypeError as error:
            raise InvalidSchemaError(f"it is not valid Protobuf: {error}") from None
        self._file = files[-1]
        self._get_batch_class = cache(self._create_batch_class)

    def decode_payloads(
        self, values: Sequence[bytes], start: int, paths: Sequence[FieldPath]
    ) -> ParsedRows:
        def parse_group(indexes: bytes, group: Sequence[bytes]) -> ParsedRows:
            if (descriptor := self._find_message_type(indexes)) is None:
                message = "the record's message indexes select no type in its Protobuf schema"
                return batching.reject_records(len(group), paths, RecordError("protobuf", message))
            payloads = batching.remove_frames(group, start + len(indexes))
            decode_block = partial(_decode_block, self._get_batch_class(descriptor), paths)
            return batching.decode_blocks(payloads, paths, decode_block, "Protobuf")

        return batching.parse_by_prefix(values, _MESSAGE_INDEXES, start, paths, parse_group)

    def _create_batch_class(self, descriptor: Any) -> Any:
        """Define a message with a repeated field, which is faster than a call per record."""
        name = f"Batch{uuid4().hex}"
        file = descriptor_pb2.FileDescriptorProto(name=name, dependency=[self._file.name])
        field = file.message_type.add(name=name).field.add(name="records", number=1)
        field.label, field.type = field.LABEL_REPEATED, field.TYPE_MESSAGE
        field.type_name = f".{descriptor.full_name}"
        self._pool.Add(file)
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(name))

    def _find_message_type(self, encoded_indexes: bytes) -> Any:
        if not encoded_indexes:
            return None
        candidates, name = list(self._file.message_type), self._file.package
        for varint in re.findall(_VARINT, encoded_indexes[1:]) or [b"\0"]:
            index = ZigZagDecode(_DecodeSignedVarint(varint, 0)[0])
            if not 0 <= index < len(candidates):
                return None
            declared = [nested for nested in candidates if not nested.options.map_entry]
            # Java's serializer does not count the generated types of map entries. Python's does.
            selected = (declared if index < len(declared) else candidates)[index]
            candidates, name = list(selected.nested_type), f"{name}.{selected.name}"
        return self._pool.FindMessageTypeByName(name.lstrip("."))


def _decode_block(
    batch_class: Any, paths: Sequence[FieldPath], payloads: list[bytes]
) -> batching.Columns:
    sizes, parts = list(map(len, payloads)), payloads * 2
    field_headers = {size: _RECORDS_TAG + _VarintBytes(size) for size in set(sizes)}
    parts[::2], parts[1::2] = map(field_headers.__getitem__, sizes), payloads
    try:
        messages = batch_class.FromString(b"".join(parts)).records[:]
    except DecodeError:  # its text names the batch's type
        raise ValueError("the payload is malformed") from None
    return {path: _extract_messages(messages, messages[0].DESCRIPTOR, path) for path in paths}


def _extract_messages(messages: list[Any], descriptor: Any, path: FieldPath) -> list[Any]:
    """Return the cell at `path` in each of `messages`, which have the type `descriptor`."""
    if not messages:  # ends the recursion of a recursive type
        return []
    if (cells := _convert_well_known(messages, descriptor)) is not None:
        return extract_column(cells, path, MISSING)
    if not path:
        names = [field.name for field in descriptor.fields]
        columns = [_extract_field(messages, field, ()) for field in descriptor.fields]
        rows = zip(*columns, strict=True) if names else [()] * len(messages)
        return list(map(dict, map(zip, repeat(names), rows)))
    field = descriptor.fields_by_name.get(path[0]) or next(
        (field for field in descriptor.fields if field.json_name == path[0]), None
    )
    return _extract_field(messages, field, path[1:]) if field else [MISSING] * len(messages)


def _extract_field(messages: list[Any], field: Any, path: FieldPath) -> list[Any]:
    """An unset field is null. So is an empty string or list, which is encoded like an unset one."""
    get_value, null = attrgetter(field.name), MISSING if path else None
    if field.has_presence:
        is_set = list(map(methodcaller("HasField", field.name), messages))
        cells = _extract_values(list(map(get_value, compress(messages, is_set))), field, path)
        if len(cells) == len(messages):
            return cells
        remaining = iter(cells)
        return [next(remaining) if has_value else null for has_value in is_set]
    values = list(map(get_value, messages))
    if field.is_repeated:
        cells = _extract_collections(values, field, path)
    else:
        cells = _extract_values(values, field, path)
    is_sized = field.is_repeated or field.type in (field.TYPE_STRING, field.TYPE_BYTES)
    if is_sized and not all(values):
        return [cell if value else null for cell, value in zip(cells, values, strict=True)]
    return cells


def _extract_collections(collections: list[Any], field: Any, path: FieldPath) -> list[Any]:
    offsets = list(accumulate(map(len, collections), initial=0))
    elements = list(chain.from_iterable(collections))
    if field.message_type and field.message_type.GetOptions().map_entry:
        values = [mapping[key] for mapping in collections for key in mapping]
        cells = _extract_values(values, field.message_type.fields_by_name["value"], ())
        entries = list(zip(map(str, elements), cells, strict=True))
        mappings = list(map(dict, batching.split_cells(entries, offsets)))
        return extract_column(mappings, path, MISSING)
    if path[:1] == (EACH,):
        return list(batching.split_cells(_extract_values(elements, field, path[1:]), offsets))
    lists = list(batching.split_cells(_extract_values(elements, field, ()), offsets))
    return extract_column(lists, path, MISSING)


def _extract_values(values: list[Any], field: Any, path: FieldPath) -> list[Any]:
    if field.message_type:
        return _extract_messages(values, field.message_type, path)
    if path:
        return [MISSING] * len(values)
    if field.enum_type:  # a number that the schema does not list stays a number
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return list(map(names.get, values, values))
    return values


def _convert_well_known(messages: list[Any], descriptor: Any) -> list[Any] | None:
    """Convert the types that represent a scalar or a JSON value. Return None for any other."""
    if descriptor.full_name == "google.protobuf.Timestamp":
        return [message.seconds + message.nanos / 1e9 for message in messages]
    if descriptor.file.name == "google/protobuf/wrappers.proto":
        return list(map(attrgetter("value"), messages))
    if descriptor.full_name in _JSON_TYPES:
        return list(map(json_format.MessageToDict, messages))
    return None
