"""Reads a JSON Lines file as it is appended to, and detects any other modification."""

import codecs
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from crc32c import crc32c

from streamrank.common.errors import StreamrankError
from streamrank.files.jsonl import is_complete_json
from streamrank.files.lines import BLOCK_BYTES, MAX_LINE_BYTES
from streamrank.files.signatures import GZIP_MAGIC, require_json_lines

_TAIL_BYTES = 4096
_TYPICAL_LINE_BYTES = 128


@dataclass(frozen=True)
class FilePrefix:
    """The size in bytes, CRC-32C and newline count of the first bytes of a file."""

    size: int = 0
    checksum: int = 0
    newlines: int = 0

    def append_bytes(self, data: bytes) -> Self:
        """Return this prefix extended by `data`."""
        newlines = self.newlines + data.count(b"\n")
        return type(self)(self.size + len(data), crc32c(data, self.checksum), newlines)


class FileRewrittenError(StreamrankError):
    """The file no longer starts with the lines that were consumed."""


class GrowingFile:
    """Returns each complete line once. `consumed` is the prefix that has been returned."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.consumed = FilePrefix()
        self._descriptor = os.open(path, os.O_RDONLY)
        self._tail = b""  # the last consumed bytes, compared before every read
        self._incomplete_size = -1  # the file size when the last read found no complete line

    def close(self) -> None:
        os.close(self._descriptor)

    def count_unread_bytes(self) -> int:
        """Return the number of bytes after the consumed prefix."""
        return max(os.fstat(self._descriptor).st_size - self.consumed.size, 0)

    def seek_verified(self, offset: int, expected: FilePrefix) -> None:
        """Seek to `offset`. Raise FileRewrittenError unless the file starts with `expected`."""
        common = self._extend_prefix(FilePrefix(), min(offset, expected.size))
        consumed = self._extend_prefix(common, offset)
        if consumed.size < offset or self._extend_prefix(common, expected.size) != expected:
            raise FileRewrittenError(f"{self.path} was truncated, rotated, edited or replaced")
        self.consumed, self._tail = consumed, self._read_tail(consumed.size)
        self._incomplete_size = -1

    def read_lines(self, max_lines: int) -> list[bytes]:
        """Return up to `max_lines` further lines, including their line endings."""
        if self._read_tail(self.consumed.size) != self._tail:
            self.seek_verified(self.consumed.size, self.consumed)
        lines = self._read_complete_lines(max_lines * _TYPICAL_LINE_BYTES)[:max_lines]
        if lines:
            data = b"".join(lines)
            self.consumed = self.consumed.append_bytes(data)
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
        elif self._is_replaced():
            # Editors save by renaming a new file over the old one; accept an unchanged prefix.
            replacement = os.open(self.path, os.O_RDONLY)
            self.close()
            self._descriptor = replacement
            self.seek_verified(self.consumed.size, self.consumed)
            return self.read_lines(max_lines)
        return lines

    def _read_complete_lines(self, byte_count: int) -> list[bytes]:
        size = os.fstat(self._descriptor).st_size
        if size == self._incomplete_size:
            return []
        data = os.pread(self._descriptor, min(byte_count, 4 * BLOCK_BYTES), self.consumed.size)
        if not self.consumed.size:
            self._check_format(data)
        if b"\n" not in data:
            data = os.pread(self._descriptor, MAX_LINE_BYTES + 1, self.consumed.size)
        lines = data.splitlines(keepends=True)
        if lines and len(lines[0]) > MAX_LINE_BYTES:
            raise StreamrankError(
                f"{self.path}, line {self.consumed.newlines + 1}: longer than "
                f"{MAX_LINE_BYTES >> 20} MiB; split or remove it, then restart"
            )
        # A final object or array needs no newline, since it cannot be extended.
        if lines and not lines[-1].endswith(b"\n"):
            at_end = self.consumed.size + len(data) >= size
            if not (at_end and is_complete_json(lines[-1].removeprefix(codecs.BOM_UTF8))):
                lines.pop()
        self._incomplete_size = -1 if lines else size
        return lines

    def _check_format(self, head: bytes) -> None:
        require_json_lines(str(self.path), head)
        if head.startswith(GZIP_MAGIC) or not json.detect_encoding(head).startswith("utf-8"):
            raise StreamrankError(
                f"{self.path} is compressed or not UTF-8, so it cannot be followed as it grows; "
                "to read it once, give --input - with the file on standard input"
            )

    def _is_replaced(self) -> bool:
        with suppress(FileNotFoundError):  # temporarily missing, as during a rename
            return not os.path.samestat(self.path.stat(), os.fstat(self._descriptor))
        return False

    def _extend_prefix(self, prefix: FilePrefix, end: int) -> FilePrefix:
        while prefix.size < end and (
            data := os.pread(self._descriptor, min(BLOCK_BYTES, end - prefix.size), prefix.size)
        ):
            prefix = prefix.append_bytes(data)
        return prefix

    def _read_tail(self, end: int) -> bytes:
        return os.pread(self._descriptor, min(end, _TAIL_BYTES), max(end - _TAIL_BYTES, 0))
