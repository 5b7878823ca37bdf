"""Decompresses a record batch in chunks, so that a high compression ratio cannot exhaust memory."""

import zlib
from collections.abc import Iterator

import lz4.frame
import zstandard

from streamrank.kafka.fetch.snappy import decompress_snappy_block

_CHUNK_BYTES = 1 << 18
_XERIAL_MAGIC, _XERIAL_HEADER_BYTES = b"\x82SNAPPY\0", 16  # Java's framing of snappy blocks


def decompress_chunks(codec: int, body: memoryview) -> Iterator[bytes]:
    """Yield bounded chunks, or one if `codec` is 0. Corrupt data raises the codec's exception."""
    return _CODECS[codec](body) if codec else iter([bytes(body)])


def _decompress_gzip(body: memoryview) -> Iterator[bytes]:
    stream = zlib.decompressobj(zlib.MAX_WBITS | 16)
    yield stream.decompress(body, _CHUNK_BYTES)
    while not stream.eof:
        yield _require_progress(stream.decompress(stream.unconsumed_tail, _CHUNK_BYTES), stream.eof)


def _decompress_lz4(body: memoryview) -> Iterator[bytes]:
    stream = lz4.frame.LZ4FrameDecompressor()
    yield stream.decompress(body, _CHUNK_BYTES)
    while not stream.eof:
        yield _require_progress(stream.decompress(b"", _CHUNK_BYTES), stream.eof)


def _require_progress(chunk: bytes, is_finished: bool) -> bytes:
    if not chunk and not is_finished:
        raise EOFError("the compressed data is truncated")
    return chunk


def _decompress_zstd(body: memoryview) -> Iterator[bytes]:
    with zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True) as reader:
        while chunk := reader.read(_CHUNK_BYTES):
            yield chunk


def _decompress_snappy(body: memoryview) -> Iterator[bytes]:
    if body[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        yield from decompress_snappy_block(body)
        return
    position = _XERIAL_HEADER_BYTES
    while position < len(body):
        start = position + 4
        position = start + int.from_bytes(body[position:start], "big")
        yield from decompress_snappy_block(body[start:position])


_CODECS = {1: _decompress_gzip, 2: _decompress_snappy, 3: _decompress_lz4, 4: _decompress_zstd}
