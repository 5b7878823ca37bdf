"""PrefLib's ordinal formats (soc, soi, toc and toi), as a table of weighted rankings."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from streamrank.common.errors import StreamrankError
from streamrank.files.lines import InputFile, translate_read_errors
from streamrank.formats.tables.rows import CHUNK_ROWS, ROW_ERROR, RowChunk, SourceTable

_NAME = re.compile(r"# ?ALTERNATIVE NAME (\d+):(.*)")
_DATA_TYPE = re.compile(r"# ?DATA TYPE:\s*(\S+)")
_POSITION = re.compile(r"\d+|\{\d+(?:,\d+)*\}")
_ORDER = re.compile(rf"(\d{{1,15}})[:,]((?:{_POSITION.pattern})(?:,(?:{_POSITION.pattern}))*)?")


class PrefLibTable(SourceTable):
    """A PrefLib file. An order compares only the alternatives that it lists."""

    unit = "line"

    def __init__(self, opened: InputFile) -> None:
        self.name, self.header = opened.name, ["ranking", "weight"]
        with translate_read_errors(self.name):
            self._lines = [
                (number, " ".join(value.decode().split()))
                for block in opened.read_line_blocks()
                for number, value in zip(block.get_line_numbers(), block.get_values(), strict=True)
            ]
        names = self._read_metadata()
        name_counts = Counter(names.values())
        self._names = {
            key: name if name and name_counts[name] == 1 else f"{name} ({key})".lstrip()
            for key, name in names.items()
        }

    def _read_metadata(self) -> dict[str, str]:
        """Remove the metadata from the lines, and return each alternative's name by its number."""
        texts = [text for _, text in self._lines]
        if texts and texts[0].isdecimal():
            # The format before 2022: a count, a "number,name" line each, and a line of totals.
            count = int(texts[0])
            del self._lines[: count + 2]
            pairs = (text.partition(",") for text in texts[1 : count + 1])
            return {key.strip(): name.strip() for key, _, name in pairs}
        for match in filter(None, map(_DATA_TYPE.match, texts)):
            if match[1].lower() not in ("soc", "soi", "toc", "toi"):
                raise StreamrankError(
                    f"{self.name} has the PrefLib data type {match[1]!r}; only soc, soi, toc and "
                    "toi are supported"
                )
        self._lines = [line for line in self._lines if not line[1].startswith("#")]
        return {match[1]: match[2].strip() for match in filter(None, map(_NAME.match, texts))}

    def _parse_order(self, text: str) -> tuple[list[Any] | None, int, str | None]:
        """Return the ranking, its weight, and an error message or None."""
        if not (match := _ORDER.fullmatch(re.sub(r"\s*([:,{}])\s*", r"\1", text))):
            return None, 1, f"expected an order such as '3: 1,{{2,4}},3', not {text[:80]!r}"
        positions = [group.strip("{}").split(",") for group in _POSITION.findall(match[2] or "")]
        try:
            ranking = [[self._names[k] if self._names else k for k in keys] for keys in positions]
        except KeyError as error:
            return None, 1, f"alternative {error.args[0]} has no name in the file's metadata"
        # An order of one alternative is not a comparison: weight 0 skips and counts it.
        return ranking, int(match[1]) if sum(map(len, ranking)) > 1 else 0, None

    def read_rows(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        orders = ((number, *self._parse_order(text)) for number, text in self._lines)
        while chunk := list(islice(orders, CHUNK_ROWS)):
            numbers, *cells = zip(*chunk, strict=True)
            yield RowChunk.from_values({c: cells[c] for c in (*columns, ROW_ERROR)}, numbers)
