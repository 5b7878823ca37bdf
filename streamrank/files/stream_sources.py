"""The service's sources for a growing file and for a pipe."""

import codecs
import logging
import queue
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import orjson

from streamrank.common.array_types import Ints
from streamrank.common.errors import StreamrankError
from streamrank.files.follower import FilePrefix, FileRewrittenError, GrowingFile
from streamrank.files.lines import BLOCK_BYTES, LineBlock, PathName, read_lines
from streamrank.files.sink import LINE_HEADER
from streamrank.formats.records import Record, Records
from streamrank.pipeline.protocols import Offsets

FILE, PIPE = "file", "pipe"  # topic names; their offsets count bytes and lines

_FORMAT = 1
_POLL_SECONDS = 0.02
_QUEUED_BLOCKS = 16

log = logging.getLogger(__name__)


class FileSource:
    """Offsets are bytes. A checksum in the state directory detects a replaced file.

    A file that can no longer be followed sets `error` and `stop`.
    """

    def __init__(
        self, path: Path, state_dir: Path, batch_records: int, stop: threading.Event
    ) -> None:
        if path.is_dir():
            raise StreamrankError(f"{path} is a directory, not a file of events")
        try:
            self._file = GrowingFile(path)
        except OSError as error:
            raise StreamrankError(f"cannot read {path}: {error.strerror}") from None
        self.error: Exception | None = None
        self._stop = stop
        self._state_dir = state_dir
        self._checksum_path = state_dir / "input.json"
        self._batch_records = batch_records
        self._is_drained = False
        self._partial_line_bytes = 0  # of an unfinished last line, which is not lag

    def seek(self, offsets: Offsets) -> None:
        _reject_foreign_input(offsets, {FILE, PIPE} if FILE in offsets else set(), self._state_dir)
        if offset := offsets.get(FILE, {}).get(0, 0):
            try:
                self._file.seek_verified(offset, self._load_checksum())
            except FileRewrittenError as error:
                raise self._add_remedy(error) from None

    def read(self, timeout: float) -> Sequence[Records]:
        deadline = time.monotonic() + timeout
        try:
            while not (batch := self._read_available()) and time.monotonic() < deadline:
                time.sleep(min(max(deadline - time.monotonic(), 0), _POLL_SECONDS))
        except StreamrankError as error:
            self.error = self._add_remedy(error) if isinstance(error, FileRewrittenError) else error
            self._stop.set()
            return []
        self._is_drained = not batch
        self._partial_line_bytes = 0 if batch else self._file.count_unread_bytes()
        return batch

    def get_lag(self) -> Offsets:
        return {FILE: {0: max(self._file.count_unread_bytes() - self._partial_line_bytes, 0)}}

    def is_at_end(self) -> bool:
        return self._is_drained or not self._file.count_unread_bytes()

    def close(self) -> None:
        if self._is_drained and not self.error and self._file.count_unread_bytes():
            line = self._file.consumed.newlines + 1
            log.warning("line %d is unfinished: it will count once it is complete", line)
        self._file.close()

    def _read_available(self) -> list[Records]:
        prefix = self._file.consumed
        if not (lines := self._file.read_lines(self._batch_records)):
            return []
        self._save_checksum()
        sizes = np.fromiter(map(len, lines), np.int64, len(lines))
        if not prefix.size:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
        starts = prefix.size + sizes.cumsum() - sizes
        block = LineBlock(lines, prefix.newlines + 1)
        return [_create_records(FILE, block, starts, self._file.consumed.size)]

    def _save_checksum(self) -> None:
        temporary_path = self._checksum_path.with_suffix(".draft")
        content = orjson.dumps({"format": _FORMAT, "read": asdict(self._file.consumed)})
        try:
            temporary_path.write_bytes(content)
            temporary_path.replace(self._checksum_path)
        except OSError as error:
            raise StreamrankError(f"cannot write {self._checksum_path}: {error.strerror}") from None

    def _load_checksum(self) -> FilePrefix:
        try:
            return FilePrefix(**orjson.loads(self._checksum_path.read_bytes())["read"])
        except (OSError, ValueError, KeyError, TypeError):
            log.warning("%s is unreadable: assuming the same input file", self._checksum_path)
            return FilePrefix()

    def _add_remedy(self, error: FileRewrittenError) -> StreamrankError:
        return StreamrankError(
            f"{error}: it no longer starts with the lines that {self._state_dir} has counted.\n"
            "To reset the counts, remove that directory or give another --state-dir.\n"
            "To add all of it to those counts, pipe it into --input - with the same --state-dir."
        )


class PipeSource:
    """Offsets are lines. A pipe that cannot be read sets `error` and ends."""

    def __init__(self, path: PathName, state_dir: Path, batch_records: int) -> None:
        self.error: Exception | None = None
        self._path = path
        self._state_dir = state_dir
        self._batch_records = batch_records
        self._blocks: queue.Queue[LineBlock | None] = queue.Queue(_QUEUED_BLOCKS)
        self._buffered = LineBlock([], 1)  # taken from the queue, but not returned yet
        self._offset = 0
        self._has_ended = False

    def seek(self, offsets: Offsets) -> None:
        _reject_foreign_input(offsets, {FILE, PIPE}, self._state_dir)
        self._offset = offsets.get(PIPE, {}).get(0, 0)
        # A thread, since a read from a pipe cannot time out on every platform.
        threading.Thread(target=self._enqueue_blocks, name="input", daemon=True).start()

    def read(self, timeout: float) -> Sequence[Records]:
        batch: list[Records] = []
        capacity = self._batch_records
        while capacity and len(batch) < _QUEUED_BLOCKS and self._fill_buffer(timeout):
            texts, first = self._buffered.texts, self._buffered.first_line
            lines = LineBlock(texts[:capacity], first)
            count = len(lines.texts)
            self._buffered = LineBlock(texts[count:], first + count)
            offsets = np.arange(self._offset, self._offset + count)
            self._offset, capacity = self._offset + count, capacity - count
            batch.append(_create_records(PIPE, lines, offsets, self._offset))
            timeout = 0  # wait only for the first block
            if _has_long_line(lines):
                break
        return batch

    def get_lag(self) -> Offsets:
        return {PIPE: {0: len(self._buffered.texts) + self._blocks.qsize()}}

    def is_at_end(self) -> bool:
        return self._has_ended

    def close(self) -> None:
        """Leave the pipe open: the parent process owns it."""

    def _fill_buffer(self, timeout: float) -> bool:
        """Take a block from the queue if needed, and return whether lines are buffered."""
        if not self._buffered.texts and not self._has_ended:
            with suppress(queue.Empty):
                block = self._blocks.get(timeout=timeout)
                self._blocks.task_done()
                self._buffered, self._has_ended = block or self._buffered, block is None
        return bool(self._buffered.texts)

    def _enqueue_blocks(self) -> None:
        try:
            for lines in read_lines(self._path):
                self._blocks.put(lines)
                if _has_long_line(lines):  # the queue bounds the number of blocks, not their size
                    self._blocks.join()
        except Exception as error:
            self.error = error
        self._blocks.put(None)


def _has_long_line(lines: LineBlock) -> bool:
    """Check the first line, the only one in a block that can exceed BLOCK_BYTES."""
    return bool(lines.texts) and len(lines.texts[0]) > BLOCK_BYTES


def _create_records(topic: str, lines: LineBlock, offsets: Ints, next_offset: int) -> Records:
    values = lines.get_values()
    numbers: Sequence[int] = range(lines.first_line, lines.first_line + len(values))
    if len(values) < len(lines.texts):
        numbers = lines.get_line_numbers()
        offsets = offsets[np.array(numbers, np.int64) - lines.first_line]

    def get_original(index: int) -> Record:
        return Record(None, values[index], ((LINE_HEADER, b"%d" % numbers[index]),))

    return Records(topic, 0, values, offsets, None, next_offset, get_original)


def _reject_foreign_input(topics: Iterable[str], allowed: set[str], state_dir: Path) -> None:
    if foreign := sorted(set(topics) - allowed):
        raise StreamrankError(
            f"{state_dir} holds counts from other input ({', '.join(foreign)}): "
            "give another --state-dir, or remove that directory"
        )
