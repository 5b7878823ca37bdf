"""Assembles complete snapshots from the parts that `WeightsEncoder` writes."""

from itertools import count, repeat
from typing import Any

import numpy as np
import orjson

from streamrank.common.array_types import Ints
from streamrank.common.errors import StreamrankError
from streamrank.formats.snapshots import FORMAT, read_summary
from streamrank.formats.weights import grow_columns
from streamrank.snapshot import Catalogue, Snapshot

Part = dict[str, Any]
_COLUMNS = ("scores", "se", "comparisons", "component")
_FORECAST_COLUMNS = ("variance", "offset")  # only with half_life "auto"


class WeightsFormatError(StreamrankError):
    """A weights message is malformed, or has an unsupported format."""


class _WeightsCopy:
    """One full copy of a board, and the later versions built on it."""

    def __init__(self, copy_id: str) -> None:
        self.copy_id = copy_id
        self.next_part = 0
        self.last_part: Part | None = None  # the last part of the newest complete version
        self.staged: list[Part] = []  # parts of a version that is not complete yet
        self._catalogue = Catalogue([])
        self._slots: dict[str, int] = {}  # built on first use, since many copies need none
        self._columns = np.empty((len(_COLUMNS), 0))  # by slot; a score of NaN marks a removal
        self._hidden_slots = np.zeros(0, np.int64)

    def add_part(self, part: Part) -> None:
        names = [*_COLUMNS, *(name for name in _FORECAST_COLUMNS if name in part)]
        part["columns"] = np.array([part.pop(name) for name in names], np.float64)  # null: NaN
        self.staged.append(part)
        self.next_part += 1
        if not part["last"]:
            return
        if self.last_part is None:
            for staged_part in self.staged:
                self._catalogue.names.extend(staged_part["items"])
            self._columns = np.hstack([staged_part["columns"] for staged_part in self.staged])
        else:
            for staged_part in self.staged:
                self._apply_delta(staged_part)
        for field, combine in (("hidden", np.union1d), ("unhidden", np.setdiff1d)):
            if names := [name for staged in self.staged for name in staged.get(field, ())]:
                self._hidden_slots = combine(self._hidden_slots, self._register_names(names))
        self.last_part, self.staged = part, []

    def build_snapshot(self) -> Snapshot:
        assert self.last_part is not None
        slots = np.flatnonzero(~np.isnan(self._columns[0]))
        scores, se, comparisons, component, *forecasts = (column[slots] for column in self._columns)
        arrays = (slots, scores, comparisons, se, component.astype(np.int32))
        hidden_slots = self._hidden_slots if len(self._hidden_slots) else None
        summary = read_summary(self.last_part)
        summary |= dict(zip(("variances", "item_offsets"), forecasts, strict=False))
        return Snapshot(self._catalogue, *arrays, **summary, hidden_slots=hidden_slots)

    def _apply_delta(self, part: Part) -> None:
        removed, changed = map(self._register_names, (part.get("removed", []), part["items"]))
        self._columns[0, removed] = np.nan
        self._columns[:, changed] = part["columns"]

    def _register_names(self, names: list[str]) -> Ints:
        """Return the slot of each of `names`, adding the unknown ones without a score."""
        known_names, slots_by_name = self._catalogue.names, self._slots
        if not slots_by_name:
            slots_by_name.update(zip(known_names, count()))
        slots = np.fromiter(map(slots_by_name.get, names, repeat(-1)), int)
        for index in np.flatnonzero(slots < 0).tolist():
            slots[index] = slots_by_name[names[index]] = len(known_names)
            known_names.append(names[index])
        self._columns = grow_columns(self._columns, len(known_names))
        return slots


class _BoardAssembler:
    """One board's unread parts, and its latest assembled snapshot."""

    def __init__(self) -> None:
        self.unread: dict[int, bytes] = {}
        self.copy: _WeightsCopy | None = None
        self.snapshot: Snapshot | None = None
        self.is_deleted = False  # the last record for part 0 was a tombstone

    def add_part(self, index: int, value: bytes | None) -> None:
        if value is None:
            self.unread.pop(index, None)
        else:
            self.unread[index] = value
        if index == 0:
            self.is_deleted = value is None
            if self.is_deleted:
                # `unread` stays: another partition may have delivered parts of a later copy.
                self.copy = self.snapshot = None

    def assemble_parts(self) -> None:
        if 0 in self.unread:
            self.copy = _WeightsCopy(_parse_part(self.unread[0])["copy"])
        if (copy := self.copy) is None:
            return
        previous_last_part = copy.last_part
        while copy.next_part in self.unread:
            part = _parse_part(self.unread[copy.next_part])
            if part["copy"] != copy.copy_id:
                break  # it belongs to an earlier copy, or to one whose part 0 has not arrived
            del self.unread[copy.next_part]
            copy.add_part(part)
        if copy.last_part is not previous_last_part:
            self.snapshot = copy.build_snapshot()


class WeightsAssembler:
    """Assembles complete versions from records in any order that preserves the order per key.

    Values are parsed only when their board is requested, so a new reader does not parse the
    superseded records that precede the end of the topic.
    """

    def __init__(self) -> None:
        self._boards: dict[str, _BoardAssembler] = {}

    @property
    def boards(self) -> list[str]:
        """Every board of which a part has been seen, unless it has been deleted."""
        return [name for name, board in self._boards.items() if not board.is_deleted]

    @property
    def is_empty(self) -> bool:
        """Whether no board has been seen, deleted or not."""
        return not self._boards

    def is_deleted(self, name: str) -> bool:
        """Return whether the last record for the board's part 0 was a tombstone."""
        return name in self._boards and self._boards[name].is_deleted

    def add_record(self, key: bytes | None, value: bytes | None) -> str:
        """Add one record, and return the name of its board."""
        name, slash, part = (key or b"").decode(errors="replace").rpartition("/")
        if not (slash and part.isdecimal()):
            raise WeightsFormatError(
                f"the key {key!r:.100} does not have the form BOARD/PART of a weights topic"
            )
        if name not in self._boards:
            if value is None and int(part):
                return name
            self._boards[name] = _BoardAssembler()
        self._boards[name].add_part(int(part), value)
        return name

    def get_latest_snapshot(self, name: str) -> Snapshot | None:
        """Return the newest complete version of a board, as the same object until it changes."""
        if (board := self._boards.get(name)) is None:
            return None
        try:
            board.assemble_parts()
        except (KeyError, TypeError, ValueError) as error:
            message = f"a weights message of board {name!r} is malformed: {error!r}"
            raise WeightsFormatError(message) from None
        return board.snapshot

    def has_incomplete_version(self, name: str) -> bool:
        """Return whether `get_latest_snapshot` left parts unused, as of an incomplete version."""
        board = self._boards.get(name)
        return board is not None and bool(board.unread or (board.copy and board.copy.staged))


def _parse_part(value: bytes) -> Part:
    part: Part = orjson.loads(value)
    if part["format"] != FORMAT:
        raise WeightsFormatError(
            f"the weights are in format {part['format']!r}, and this release reads format "
            f"{FORMAT}: upgrade streamrank"
        )
    return part
