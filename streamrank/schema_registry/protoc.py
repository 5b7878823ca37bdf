"""Compiles `.proto` text with the protoc of grpcio-tools, which reads and writes only files."""

import re
import subprocess
import sys
import tempfile
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import grpc_tools  # noqa: F401 (raises ImportError here, and not in the subprocess)
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError
from google.type import date_pb2

from streamrank.common.errors import RegistryUnavailableError
from streamrank.formats.registry.protocols import InvalidSchemaError

_MAIN_FILE = "streamrank-registered-schema.proto"
_LOG_LINE = re.compile(r"WARNING:|W0000 ")
_TIMEOUT_SECONDS = 30
_MAX_NAME_BYTES = 255
_META_OPTIONS = {
    "File": "file",
    "Message": "message",
    "Field": "field",
    "Enum": "enum",
    "EnumValue": "enum_value",
}
_DECIMAL_FILE = """syntax = "proto3"; package confluent.type;
message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }"""

# A schema may import these, google/protobuf and google/type without listing them as references.
_BUILT_IN_FILES = {
    "confluent/meta.proto": """syntax = "proto3"; package confluent;
import "google/protobuf/descriptor.proto";
message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }"""
    + "".join(
        f"extend google.protobuf.{scope}Options {{ Meta {name}_meta = 1088; }}"
        for scope, name in _META_OPTIONS.items()
    ),
    "confluent/type/decimal.proto": _DECIMAL_FILE,
    "confluent/types/decimal.proto": _DECIMAL_FILE,
}


def compile_proto(text: str, imports: Mapping[str, str]) -> bytes:
    """Return the serialized FileDescriptorSet of `text`. `imports` maps file names to texts."""
    for name in imports:
        path = PurePosixPath(name)
        is_relative = path.parts and not path.is_absolute() and ".." not in path.parts
        if not is_relative or "\0" in name or len(name.encode()) > _MAX_NAME_BYTES:
            raise InvalidSchemaError(f"the reference name {name!r:.200} is not a relative path")
    # protoc has its own google/protobuf files, which match its version.
    imports = {n: source for n, source in imports.items() if not n.startswith("google/protobuf/")}
    try:
        with tempfile.TemporaryDirectory(prefix="streamrank-protoc-") as directory:
            return _run_protoc(Path(directory), {**_BUILT_IN_FILES, **imports, _MAIN_FILE: text})
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        raise InvalidSchemaError("one reference name is a directory in another") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RegistryUnavailableError(f"cannot compile a Protobuf schema: {error}") from None


def _run_protoc(directory: Path, files: Mapping[str, str]) -> bytes:
    descriptors = FileDescriptorSet()
    for name, text in files.items():
        # Some registries return a schema as Python's serializer registered it: as a descriptor.
        with suppress(ValueError, DecodeError):
            descriptor = FileDescriptorProto.FromString(b64decode(text, validate=True))
            descriptor.name = name
            descriptors.file.append(descriptor)
            continue
        path = directory / "source" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    (directory / "input").write_bytes(descriptors.SerializeToString())
    common_types = Path(date_pb2.__file__).parent
    command = [sys.executable, "-m", "grpc_tools.protoc", "-Isource", "--descriptor_set_in=input"]
    command += [f"-Igoogle/type={common_types}", "--include_imports", "-odescriptors", _MAIN_FILE]
    result = subprocess.run(command, cwd=directory, capture_output=True, timeout=_TIMEOUT_SECONDS)
    if result.returncode == 0:
        return (directory / "descriptors").read_bytes()
    output = result.stderr.decode(errors="replace").strip()
    if _MAIN_FILE not in output:  # the process failed for another reason than the schema
        raise OSError(f"protoc exited with status {result.returncode}: {output[-300:]}")
    errors = " ".join(line for line in output.splitlines() if not _LOG_LINE.match(line))
    raise InvalidSchemaError(f"it does not compile: {errors.replace(_MAIN_FILE, 'schema')[:500]}")
