"""Types that every input format shares: decoded batches, skipped-row counts and progress."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from streamrank.common.errors import EventError

if TYPE_CHECKING:
    from streamrank.events import EventBatch, Rejection

NO_RESULT = "Left out {rows} with no result."
NO_RANK = "Ranked {rows} with no place last in the event."
NO_WEIGHT = "Gave {rows} with no weight a weight of 1."
NOT_PLAYED = "Left out {rows} marked as unplayed, unfinished or forfeited."
BYE = "Left out {rows} with a bye."
SELF_MATCH = "Left out {rows} with an item against itself."
UNAVAILABLE = "Left out {rows} with an unavailable item."
TEAMS = "Read {rows} as members of teams. To rank individuals, give --column team=."

Part = tuple[int, int]  # (index, count): one of several disjoint parts of an input


@dataclass(frozen=True)
class InputBatch:
    """Decoded events, and a function that builds the error for the first of their rejections."""

    events: "EventBatch"
    create_error: Callable[[Sequence["Rejection"]], EventError]
    position: int = 0  # increases through the input, whichever part is read
    similar_batches: int = 0  # estimated number of batches with as many new pairs; 0 if unknown


@dataclass
class SkipReport:
    """Counts of the invalid events, and of the rows that were skipped or given defaults."""

    invalid_count: int = 0
    first_error: EventError | None = None
    note_counts: Counter[str] = field(default_factory=Counter)  # row count by note template

    def merge_report(self, other: Self) -> None:
        self.invalid_count += other.invalid_count
        self.note_counts += other.note_counts
        errors = (error for error in (self.first_error, other.first_error) if error)
        self.first_error = min(errors, key=lambda error: error.index, default=None)

    def format_notes(self) -> list[str]:
        notes = [n.replace("{rows}", _format_count(c, "row")) for n, c in self.note_counts.items()]
        if self.invalid_count:
            count = _format_count(self.invalid_count, "invalid event")
            notes.append(f"Skipped {count}, such as {self.first_error}")
        return notes


@dataclass
class ReadProgress:
    """The fraction of the input that has been read. Another thread may poll it."""

    get_fraction: Callable[[], float | None] = lambda: None
    is_done: bool = False

    def set_fraction(self, fraction: float | None) -> None:
        self.get_fraction = lambda: fraction


def _format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
