"""Parses the cells of a chunk of rows by role, and records an error for each invalid row."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.common.columns import DictionaryColumn, ListColumn
from streamrank.common.errors import OptionError
from streamrank.common.text import format_value
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.formats.tables.dates import DateParser
from streamrank.formats.tables.duplicate_names import qualify_names
from streamrank.formats.tables.layouts import TableLayout, format_names
from streamrank.formats.tables.normalization import locate_first_row, match_cells, normalize_chunks
from streamrank.formats.tables.rows import ROW_ERROR, NumberColumn, RowChunk, SourceTable
from streamrank.formats.tables.value_parsing import AmbiguousValueError, NumberParser, parse_flag

if TYPE_CHECKING:
    from streamrank.events.features import FeatureColumns

ColumnMap = dict[str, "DictionaryColumn | ListColumn | Floats | list[Any] | FeatureColumns"]
Parsed = TypeVar("Parsed")

_UNDECODED = re.compile("[\udc80-\udcff]")
_ITEM_ROLES = ("first", "second", "item")
_OUTCOME_ROLES = ("winner", "first_score", "rank", "score", "chosen")


@dataclass
class ParseState:
    """A table's layout and options, and the conventions inferred from its earlier rows."""

    table: SourceTable
    layout: TableLayout
    options: FileOptions
    requirements: ReadRequirements
    is_alternate: bool = False
    # On a topic no row may depend on another, and an ambiguity invalidates only its own row.
    has_independent_rows: bool = False

    def __post_init__(self) -> None:
        self.winner_kinds: set[str] = set()  # "name", "side" or both
        self.duplicate_names: set[str] = set()  # names that have several ids
        self.unknown_outcomes: set[str] = set()
        self.excluded_signs: set[int] = set()  # 1: a higher value has lost; −1: a lower one has
        self.tie_is_flag = False  # whether the tie column has had a value other than 1
        self.may_have_count = True  # whether a column such as `n` has had only integers
        self.repeats_in_event = False  # whether an alternate item column has repeated in an event
        self.has_teams: bool | None = None  # whether an inferred team column forms sides
        self.first_slot: int | None = None  # 0 or 1: the number of the first display slot
        self.numbers = NumberParser(self.options.decimal, self.table.decimal_point)
        self.dates = DateParser(self.options.dates)
        items = {r: c for r, c in self.layout.roles.items() if r in _ITEM_ROLES}
        self.alternates = [self.fork_state({**items, **r}, True) for r in self.layout.alternates]

    def fork_state(self, roles: Mapping[str, int], is_alternate: bool = False) -> "ParseState":
        """Return an initial state for the same table, whose layout has only `roles`."""
        layout = replace(self.layout, roles=roles, alternates=())
        return replace(self, layout=layout, is_alternate=is_alternate)


@dataclass(frozen=True)
class EventColumns:
    """Events as one column per field, with the rows from which they were read."""

    fields: ColumnMap
    rows: RowChunk
    row_indices: Ints  # for each event, its invalid row if any, otherwise its first row
    errors: dict[int, str]  # by event index
    note_counts: Counter[str]


class CellReader:
    """Parses the columns of one chunk by role."""

    def __init__(self, rows: RowChunk, state: ParseState) -> None:
        self.rows, self.state, self.layout = rows, state, state.layout
        self.errors: dict[int, str] = {}  # the first error of each row, by row index
        self.note_counts: Counter[str] = Counter()
        if ROW_ERROR in rows.cells:
            malformed = np.flatnonzero(rows.cells[ROW_ERROR].map_to_array(bool)).tolist()
            self.errors = {row: rows.cells[ROW_ERROR][row] for row in malformed}

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, role: str) -> bool:
        return role in self.layout.roles

    def __getitem__(self, role: str) -> DictionaryColumn:
        return self.rows.cells[self.layout.roles[role]]

    def reject_rows(self, mask: Flags, role: str, detail: str) -> None:
        """Record an error that quotes the cell of `role` for each row in `mask`."""
        if role in ("weight", "ts", "tie") and role not in self.layout.explicit:
            detail += f". To ignore the column, give --column {role}="
        for row in np.flatnonzero(mask).tolist():
            self.errors.setdefault(row, f"{self._describe_cell(role, row)}, {detail}")

    def add_note(self, mask: Flags, note: str) -> None:
        self.note_counts[note] += self.rows.count_rows(mask)

    def read_alternates(
        self, read: Callable[["CellReader"], Parsed], roles: Sequence[str] = _OUTCOME_ROLES
    ) -> Iterator[tuple["CellReader", Parsed]]:
        """Yield the reader and the result of `read` for each alternate of one of `roles`.

        An alternate for which `read` raises OptionError is skipped.
        """
        for columns, state in zip(self.layout.alternates, self.state.alternates, strict=True):
            if not columns.keys().isdisjoint(roles):
                with suppress(OptionError):
                    yield (alternate := CellReader(self.rows, state)), read(alternate)

    def check_agreement(self, mask: Flags, roles: Sequence[str], alternate: "CellReader") -> None:
        """Raise OptionError if `mask` marks a row where `alternate` contradicts `roles`."""
        if not mask.any():
            return
        layout, selected = self.layout, {role: self.layout.roles[role] for role in roles}
        other = {r: c for r, c in alternate.layout.roles.items() if r not in _ITEM_ROLES}
        headings = " and ".join(f'"{layout.header[c].strip()}"' for c in other.values())
        # Scores decide a game only if no column has the role `winner`.
        reset = "--column winner= " if layout.kind == "sides" and "ts" not in selected else ""
        flags = [
            ("" if "winner" in columns else reset) + layout.format_flags(columns)
            for columns in (selected, other)
        ]
        detail = f"which disagrees with {headings}. Give {', or '.join(flags)}"
        self.require_option(mask, roles[0], detail)

    def require_explicit(self, mask: Flags, role: str, meaning: str) -> None:
        """Raise OptionError if `mask` marks a row and `role` was inferred from its heading."""
        if role not in self.layout.explicit and mask.any():
            self.require_option(mask, role, self.format_ambiguity(role, meaning))

    def format_ambiguity(self, role: str, meaning: str) -> str:
        layout = self.layout
        context = f" (no role for {format_names(layout.unknown)})" if layout.unknown else ""
        flags = layout.format_role_flags(role)
        return f"which may not be {meaning}{context}. Give {flags} if it is, or --column {role}="

    def require_option(self, mask: Flags, role: str, detail: str) -> None:
        """Raise OptionError if `mask` marks a row. `detail` names the option that resolves it."""
        if self.state.has_independent_rows:
            self.reject_rows(mask, role, detail)
        elif mask.any():
            raise self.create_error(mask, role, detail)

    def create_error(self, mask: Flags, role: str, detail: str) -> OptionError:
        """Build the error for an ambiguity that needs an option, even with --skip-invalid."""
        if self.state.is_alternate:  # the error is suppressed, so its row is not located
            return OptionError(detail)
        table, indices = self.state.table, np.flatnonzero(mask)
        first, number = locate_first_row(table, self.rows, indices)
        cell = self._describe_cell(role, int(indices[first]))
        return OptionError(f"{table.format_location(number)}: {cell}, {detail}")

    def _describe_cell(self, role: str, row: int) -> str:
        value = self[role][row]
        description = "is empty" if value is None else f"holds {format_value(value)}"
        return f'"{self.layout.get_heading(role)}" {description}'

    def read_ids(self, role: str, required: bool = True) -> DictionaryColumn:
        column = self[role]
        if required:
            self.reject_rows(match_cells(column, None), role, "but should name an item")
        if self.state.table.is_text and _UNDECODED.search("".join(filter(None, column.values))):
            undecoded = column.map_to_array(lambda text: bool(text and _UNDECODED.search(text)))
            detail = "which is not UTF-8. Convert the file, or give --encoding, such as cp1252"
            raise self.create_error(undecoded, role, detail)
        if self.state.duplicate_names and role in self.layout.ids:
            return qualify_names(self.rows, self.layout, role, self.state.duplicate_names)
        return column

    def read_numbers(self, role: str, parse_word: Callable[[Any], float] | None = None) -> Floats:
        """Return the result of `parse_numbers`, and reject the rows with an invalid cell."""
        numbers = self.parse_numbers(role, parse_word)
        self.reject_rows(np.isinf(numbers), role, "which is not a finite number")
        return numbers

    def parse_numbers(self, role: str, parse_word: Callable[[Any], float] | None = None) -> Floats:
        """Parse a column: NaN if missing, infinite if invalid. `parse_word` handles other text."""
        if isinstance(column := self[role], NumberColumn):
            return np.asarray(column.values)
        numbers = self.parse_column(role, self.state.numbers.parse_values)[column.codes]
        if parse_word and np.isinf(numbers).any():
            words = column.map_to_array(parse_word, np.float64)
            numbers = np.where(np.isinf(numbers), words, numbers)
        return numbers

    def read_flags(self, role: str) -> Flags:
        if role not in self:
            return np.zeros(len(self), np.bool_)
        flags: Ints = self[role].map_to_array(parse_flag, np.int8)
        self.reject_rows(flags < 0, role, "which is neither true nor false")
        return flags > 0

    def parse_column(self, role: str, read: Callable[[Sequence[Any]], Parsed]) -> Parsed:
        """Apply `read` to a column. If its notation is ambiguous, scan the table to resolve it."""
        try:
            return read(self[role].values)
        except AmbiguousValueError as error:
            value, detail = error.value, error.detail
        table, column = self.state.table, self.layout.roles[role]
        for rows in normalize_chunks(table.reread_rows([column]), table):
            with suppress(AmbiguousValueError):
                read(rows.cells[column].values)
            with suppress(AmbiguousValueError):
                return read(self[role].values)
        raise self.create_error(self[role].map_to_array(lambda cell: cell is value), role, detail)
