"""The interface between a serialization format and the mapping from paths to roles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from streamrank.common.array_types import Flags, Ints
from streamrank.common.paths import FieldPath, extract_column
from streamrank.events import MISSING
from streamrank.formats.deserializer import EventExtractor

EMPTY_VALUE = b"[]"  # replaces a rejected record; every parser returns no row and no error for it


class RecordError(NamedTuple):
    reason: str  # the metric label
    message: str


@dataclass(frozen=True)
class ParsedRows:
    """The rows of consecutive records, as one column for each requested path."""

    columns: Mapping[FieldPath, list[Any]]  # a cell is MISSING if its row lacks the path
    row_count: int
    record_indices: Ints | None = None  # of each row, non-decreasing; None if row i is record i
    errors: Mapping[int, RecordError] = field(default_factory=dict)  # by record; it has no rows
    retract: Flags | None = None  # by row
    change_ids: list[str | None] | None = None  # by row; equal only if a change is redelivered

    def get_record_indices(self) -> Ints:
        return np.arange(self.row_count) if self.record_indices is None else self.record_indices

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Any],
        paths: Sequence[FieldPath],
        record_indices: Ints | None = None,
        errors: Mapping[int, RecordError] | None = None,
        retract: Flags | None = None,
    ) -> Self:
        """Extract `paths` from `rows`, which are nested dicts and lists."""
        columns = {path: extract_column(rows, path, MISSING) for path in paths}
        return cls(columns, len(rows), record_indices, errors or {}, retract)


class RecordParser(Protocol):
    """Converts record values to rows. Two threads may call one instance concurrently."""

    max_expansion: int  # these four are as in `Deserializer`
    max_safe_bytes: float

    def estimate_decode_bytes(self, value: bytes) -> int: ...

    def find_limit_violation(self, value: bytes) -> str | None: ...

    def parse_values(self, values: Sequence[bytes], paths: Sequence[FieldPath]) -> ParsedRows:
        """Parse each value separately. The path () requests each whole row."""

    def create_extractor(self, value: bytes) -> EventExtractor:
        """Return a function from a row's index in the record `value` to its dead letter's value."""
