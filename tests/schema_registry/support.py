"""A scripted registry for the failures and the GUID lookups that the real one cannot produce."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import fastavro
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from streamrank.common.paths import parse_path
from streamrank.config.settings import Settings
from streamrank.schema_registry import create_parser
from streamrank.schema_registry.protoc import compile_proto


def build_record_schema(name="Game", **fields):
    fields = [{"name": key, "type": field_type} for key, field_type in fields.items()]
    return {"type": "record", "name": name, "fields": fields}


PAIR_SCHEMA = build_record_schema(winner="string", loser="string")


def encode_frame(schema_id):
    return b"\0" + schema_id.to_bytes(4)


def encode_avro(schema, row):
    fastavro.schemaless_writer(output := BytesIO(), schema, row)
    return output.getvalue()


def compile_message_class(text, name, imports=None):
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(
        compile_proto(text, imports or {})
    ).file:
        file.name = file.name.replace("streamrank-registered-schema", name.lower())
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def build_parser(url=None, format_name="auto", **options):
    flags = {"schema_registry_url": url, "schema_registry": options} if url else {}
    return create_parser(Settings.from_sources({"topic": "games", **flags}, {}), format_name)


def parse_columns(parser, values, *path_texts):
    """Return the column of each path, and the error messages by record index."""
    paths = [parse_path(text) if text else () for text in path_texts]
    rows = parser.parse_values(values, paths)
    return [rows.columns[path] for path in paths], {i: e.message for i, e in rows.errors.items()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers.get("Authorization")))
        status, body = 404, {"error_code": 40403}
        if self.path in server.schemas:
            status, body = 200, server.schemas[self.path]
        status, body = server.override(self.path) or (status, body)
        self.send_response(status)
        self.send_header("Location", "/redirected")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class ScriptedRegistry(ThreadingHTTPServer):
    """`override` maps a request's path to a (status, body) that replaces the response, or None."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.schemas, self.requests, self.override = {}, [], lambda _: None
        self.url = f"http://127.0.0.1:{self.server_port}"

    def add_schema(self, schema, schema_type="AVRO", guid=None, **fields):
        """Return the frame of the new schema."""
        schema_id = len(self.schemas) + 1
        text = schema if isinstance(schema, str) else json.dumps(schema)
        path = f"/schemas/guids/{guid}" if guid else f"/schemas/ids/{schema_id}"
        self.schemas[path] = {"schema": text, "schemaType": schema_type, **fields}
        return b"\1" + guid.bytes if guid else encode_frame(schema_id)


@contextmanager
def run_scripted_registry(ssl_context=None):
    with ScriptedRegistry() as server:
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http:", "https:")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
