"""Opens a plain file, a gzip file or standard input, and reads blocks of complete lines."""

import codecs
import gzip
import io
import json
import os
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from streamrank.common.errors import StreamrankError
from streamrank.files.signatures import GZIP_MAGIC, require_json_lines

BLOCK_BYTES = 1 << 20
MAX_LINE_BYTES = 64 << 20

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class LineBlock:
    """Consecutive lines of a file."""

    texts: list[bytes]
    first_line: int  # 1-based line number of `texts[0]`

    def get_values(self) -> list[bytes]:
        """Return the lines that are not blank."""
        return list(filter(bytes.strip, self.texts))

    def get_line_numbers(self) -> list[int]:
        """Return the line number of each line that is not blank."""
        return [number for number, text in enumerate(self.texts, self.first_line) if text.strip()]


@dataclass(frozen=True)
class InputFile:
    """An open input file, positioned at its start."""

    path: PathName
    name: str  # the name used in error messages
    stream: io.BufferedReader  # the decompressed content
    head: bytes  # the first bytes of `stream`, not yet consumed
    encoding: str
    descriptor: int
    size: int | None  # bytes on disk; None for a pipe
    is_plain: bool  # whether it is an uncompressed regular file

    def get_fraction_read(self) -> float | None:
        """Return the fraction of the file that has been read, or None if it is unknown."""
        try:
            return os.lseek(self.descriptor, 0, os.SEEK_CUR) / self.size if self.size else None
        except OSError:  # the file has been closed
            return None

    def read_byte_blocks(self) -> Iterator[bytes]:
        """Yield the content in blocks, transcoded to UTF-8."""
        # read1 returns the bytes available, so a slow producer's lines are not delayed.
        blocks = iter(partial(self.stream.read1, BLOCK_BYTES), b"")
        with translate_read_errors(self.name):
            if self.encoding == "utf-8":
                yield from blocks
            else:
                yield from map(str.encode, codecs.iterdecode(blocks, self.encoding))

    def read_line_blocks(self) -> Iterator[LineBlock]:
        first, remainder = 1, b""
        for block in self.read_byte_blocks():
            complete, newline, remainder = (remainder + block).rpartition(b"\n")
            if texts := (complete + newline).splitlines():
                yield LineBlock(texts, first)
            first += len(texts)
            if len(remainder) > MAX_LINE_BYTES:
                raise StreamrankError(
                    f"{self.name}, line {first}: longer than {MAX_LINE_BYTES >> 20} MiB; "
                    "put each event on a line of its own"
                )
        if remainder:
            yield LineBlock(remainder.splitlines(), first)


def get_display_name(path: PathName) -> str:
    """Return the name of `path` for use in messages."""
    return "standard input" if path == "-" else os.fspath(path)


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert I/O, gzip and decoding errors of the file `name` to StreamrankError."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise StreamrankError(f"{name} is a corrupt or truncated gzip file: {error}") from None
    except UnicodeError as error:
        raise StreamrankError(f"cannot decode {name}: {error}. Give --encoding") from None
    except OSError as error:
        raise StreamrankError(f"cannot read {name}: {error.strerror}") from None


@contextmanager
def open_file(path: PathName, encoding: str | None = None) -> Iterator[InputFile]:
    """Open `path`; "-" is standard input. By default, UTF-8, UTF-16 or UTF-32 is detected."""
    name, is_stdin = get_display_name(path), path == "-"
    with translate_read_errors(name):
        target = sys.stdin.fileno() if is_stdin else path
        file = open(target, "rb", 1 << 16, closefd=not is_stdin)  # noqa: SIM115
    with file:
        with translate_read_errors(name):
            stream = cast(io.BufferedReader, file)
            if is_gzip := stream.peek(2).startswith(GZIP_MAGIC):
                stream = io.BufferedReader(cast(Any, gzip.GzipFile(fileobj=file)), 1 << 16)
            head, status = stream.peek(4), os.fstat(file.fileno())
        size = status.st_size if stat.S_ISREG(status.st_mode) and not is_stdin else None
        if encoding in (None, "utf-8"):
            encoding = json.detect_encoding(head[:4])
        is_plain = size is not None and not is_gzip
        yield InputFile(path, name, stream, head, str(encoding), file.fileno(), size, is_plain)


def read_lines(path: PathName) -> Iterator[LineBlock]:
    """Yield the lines of a JSON Lines file in blocks, as UTF-8."""
    with open_file(path) as opened:
        require_json_lines(opened.name, opened.head)
        yield from opened.read_line_blocks()
