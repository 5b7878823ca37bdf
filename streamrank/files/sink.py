"""The service's output without Kafka: snapshots to a stream, and dead letters to a file."""

import logging
import os
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import orjson

from streamrank.common.array_types import Ints
from streamrank.common.errors import StreamrankError
from streamrank.formats.messages import Message
from streamrank.pipeline.protocols import Offsets

LINE_HEADER = "line"  # record header: the line number in the input file
_MAX_LOGGED = 5  # dead letters logged individually per write

log = logging.getLogger(__name__)


class FileSink:
    """Writes snapshots and dead letters as JSON Lines."""

    def __init__(self, snapshots: BinaryIO, dead_letter_path: Path) -> None:
        self._snapshots = snapshots
        self._path = dead_letter_path
        # After a crash, input since the last checkpoint is replayed: skip stored dead letters.
        self._hashes = _hash_lines(dead_letter_path)

    def write(self, messages: Sequence[Message], offsets: Offsets) -> None:
        if entries := [_format_dead_letter(m) for m in messages if m.stream == "dead"]:
            self._append_dead_letters(entries)
            for entry in entries[:_MAX_LOGGED]:
                log.warning("line %d skipped: %s", entry["line"], entry["error"])
            log.warning("invalid events: %d, written to %s", len(entries), self._path)
        for message in messages:
            if message.stream == "snapshots" and message.value:
                self._snapshots.write(message.value + b"\n")
        self._snapshots.flush()

    def _append_dead_letters(self, entries: list[dict[str, object]]) -> None:
        lines = [orjson.dumps(entry) + b"\n" for entry in entries]
        hashes = np.fromiter(map(hash, lines), np.int64, len(lines))
        is_new = self._hashes.searchsorted(hashes) == self._hashes.searchsorted(hashes, "right")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.writelines(compress(lines, is_new))
                file.flush()
                os.fsync(file.fileno())  # must be durable before the next checkpoint
        except OSError as error:
            raise StreamrankError(f"cannot write {self._path}: {error.strerror}") from None


def _hash_lines(path: Path) -> Ints:
    """Return sorted 64-bit hashes of the lines, so that the file is not held in memory."""
    if not path.is_file():
        return np.zeros(0, np.int64)
    with path.open("rb") as file:
        return np.sort(np.fromiter(map(hash, file), np.int64))


def _format_dead_letter(message: Message) -> dict[str, object]:
    headers = {name: value or b"" for name, value in message.headers}
    return {
        "line": int(headers[LINE_HEADER]),
        "error": headers["__connect.errors.exception.message"].decode(),
        "value": (message.value or b"").rstrip(b"\r\n").decode(errors="backslashreplace"),
    }
