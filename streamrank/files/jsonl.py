"""Splits JSON input into values: one on each line, or values that span several lines."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import orjson

from streamrank.common.errors import EventError
from streamrank.files import lines
from streamrank.files.lines import BLOCK_BYTES, MAX_LINE_BYTES, InputFile, LineBlock

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)  # used only to find the end of a value


@dataclass(frozen=True)
class JsonValueBlock:
    """Consecutive JSON values, with the line on which each starts."""

    entries: list[tuple[int, bytes]]

    def get_values(self) -> list[bytes]:
        return [value for _, value in self.entries]

    def get_line_numbers(self) -> list[int]:
        return [number for number, _ in self.entries]


JsonBlock = LineBlock | JsonValueBlock


def read_blocks(opened: InputFile) -> Iterator[JsonBlock]:
    """Return an iterator over blocks of the file's JSON values."""
    start = opened.head.decode(opened.encoding, "replace").lstrip()
    line = start.partition("\n")[0].strip()
    if line == "{" or (line.startswith("[") and not is_complete_json(line)) or _spans_lines(start):
        values = _JsonScanner(opened).read_values()
        return map(JsonValueBlock, iter(lambda: list(islice(values, 4096)), []))
    return opened.read_line_blocks()


def _spans_lines(start: str) -> bool:
    """Return whether the first value in `start` is complete and spans several lines."""
    with suppress(ValueError, RecursionError):
        return "\n" in start[: _DECODER.raw_decode(start)[1]]
    return False


def is_complete_json(text: str | bytes) -> bool:
    """Return whether `text` is a complete JSON object or array."""
    with suppress(orjson.JSONDecodeError):
        return isinstance(orjson.loads(text), dict | list)
    return False


class _JsonScanner:
    """Splits objects and arrays of objects, buffering about one object at a time."""

    def __init__(self, opened: InputFile) -> None:
        self._name = opened.name
        self._blocks = codecs.iterdecode(opened.read_byte_blocks(), "utf-8")
        self._text, self._offset, self._line = "", 0, 1

    def read_values(self) -> Iterator[tuple[int, bytes]]:
        while self._peek_character():
            if not self._accept_token("["):
                yield self._read_value()
                continue
            while not self._accept_token("]"):
                yield self._read_value()
                if not self._accept_token(",") and self._peek_character() != "]":
                    raise self._create_error("expected ',' or ']'", self._offset)

    def _peek_character(self) -> str:
        while True:
            self._advance_to(_SPACE.match(self._text, self._offset).end())  # type: ignore[union-attr]
            if self._offset < len(self._text) or not self._fill_buffer():
                return self._text[self._offset : self._offset + 1]

    def _accept_token(self, token: str) -> bool:
        matches = self._peek_character() == token
        self._offset += matches
        return matches

    def _read_value(self) -> tuple[int, bytes]:
        self._peek_character()
        while True:
            try:
                end = _DECODER.raw_decode(self._text, self._offset)[1]
                break
            except RecursionError:
                raise self._create_error("nested too deep", self._offset) from None
            except json.JSONDecodeError as error:
                # A value truncated at the end of the buffer can fail only on the last line.
                truncated = "\n" not in error.doc[error.pos :] and len(error.doc) < MAX_LINE_BYTES
                if not (truncated and self._fill_buffer()):
                    raise self._create_error(error.msg, error.pos) from None
        entry = self._line, self._text[self._offset : end].encode().translate(None, b"\r\n")
        self._advance_to(end)
        return entry

    def _advance_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._offset, end)
        self._offset = end

    def _fill_buffer(self) -> bool:
        block_count = 1 + (len(self._text) - self._offset) // BLOCK_BYTES
        with lines.translate_read_errors(self._name):
            text = "".join(islice(self._blocks, block_count))
        if text:
            self._text, self._offset = self._text[self._offset :] + text, 0
        return bool(text)

    def _create_error(self, cause: str, offset: int) -> EventError:
        line = self._line + self._text.count("\n", self._offset, offset)
        return EventError(f"{self._name}, line {line}: broken JSON: {cause}", line - 1, "json")
