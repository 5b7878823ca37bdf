"""Table layouts: the mapping from columns to roles."""

import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, takewhile
from typing import Any, Literal

from streamrank.config.input_options import FEATURE_PREFIX, get_base_role, get_numbered_role
from streamrank.formats.tables.headings import SIDES

LayoutKind = Literal["pairs", "sides", "long", "events"]

MATRIX_ERROR = (
    "this is a win matrix, which is not supported. Convert it to one row per cell, with the "
    "columns winner,loser,count (in pandas: frame.stack())"
)


def is_matrix(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bool:
    """Return whether the first cells of `rows` repeat the headings, as in a win matrix."""
    labels = [str(row[0]).strip() for row in rows if row]
    matches = set(labels) & {heading.strip() for heading in header} - {""}
    return len(matches) > max(1, min(len(labels), len(header)) // 2)


def normalize_name(text: str) -> str:
    """Return `text` case-folded, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


@dataclass(frozen=True)
class TableLayout:
    """The column index of each role in a table."""

    kind: LayoutKind
    header: Sequence[str]
    roles: Mapping[str, int]
    groups: tuple[int, ...] = ()  # in long form, the columns of the event key
    alternates: tuple[Mapping[str, int], ...] = ()  # unused columns that could fill a role
    ids: Mapping[str, int] = field(default_factory=dict)  # by role: the id column of a name column
    explicit: frozenset[str] = frozenset()  # roles set by `FileOptions.columns`
    unknown: tuple[str, ...] = ()  # headings that have no role
    side_names: Mapping[int, str] = field(default_factory=dict)  # by a first member's column

    @property
    def columns(self) -> list[int]:
        mappings = (self.roles, self.ids, *self.alternates)
        return sorted({*self.groups, *(column for roles in mappings for column in roles.values())})

    @property
    def status_columns(self) -> list[int]:
        return [roles["status"] for roles in (self.roles, *self.alternates) if "status" in roles]

    @property
    def item_roles(self) -> tuple[str, ...]:
        """The roles whose cells contain item ids."""
        return {"sides": ("first", "second"), "long": ("item",)}.get(self.kind, ("winner", "loser"))

    @property
    def has_member_columns(self) -> bool:
        return any(get_numbered_role(role, 2) in self.roles for role in self.item_roles)

    @property
    def feature_names(self) -> list[str]:
        """The features that have their own columns."""
        roles = (role for role in self.roles if role.startswith(FEATURE_PREFIX))
        return [role.removeprefix(FEATURE_PREFIX) for role in roles if role == get_base_role(role)]

    @property
    def number_columns(self) -> set[int]:
        """The columns that are read only as the numbers of a feature."""
        columns: set[int] = set()
        for name in self.feature_names if self.kind != "events" else ():
            roles = self.list_numbered_roles(FEATURE_PREFIX + name)
            if len(roles) == (1 if self.kind == "long" else 2):
                columns.update(map(self.roles.__getitem__, roles))
        others = (c for role, c in self.roles.items() if not role.startswith(FEATURE_PREFIX))
        return columns.difference(others, self.groups)

    @cached_property
    def names(self) -> list[str]:
        """The normalised headings. The first member of a team has the name of its side."""
        return [self.side_names.get(c) or normalize_name(h) for c, h in enumerate(self.header)]

    def list_numbered_roles(self, role: str) -> list[str]:
        """Return the roles of all columns of a team or a feature."""
        roles = (get_numbered_role(role, number) for number in count(1))
        return list(takewhile(self.roles.__contains__, roles))

    def find_side(self, word: str) -> int | None:
        """Return the index of the side whose heading has `word`, such as "home", if any."""
        names = [self.get_name(role) for role in self.item_roles] if self.kind == "sides" else []
        return next((pair.index(word) for pair in match_sides(names) if word in pair), None)

    def get_name(self, role: str) -> str:
        return self.names[self.roles[role]]

    def get_heading(self, role: str) -> str:
        return self.header[self.roles[role]].strip()

    def describe_columns(self) -> str:
        """Format the columns in use, in the notation of --column."""
        used = [*(("group", column) for column in self.groups), *self.roles.items()]
        if "first_score" in self.roles and "tie" not in self.explicit:
            used = [(role, column) for role, column in used if role != "tie"]
        headings = [heading.strip() for heading in self.header]
        used = [(get_base_role(role), column) for role, column in used]
        text = ", ".join(
            r if normalize_name(headings[c]) == r else f"{r}={headings[c]}" for r, c in used
        )
        checked = [headings[c] for c in self.columns if c not in {c for _, c in used}]
        return f"{text}; checked against {', '.join(checked)}" if checked else text

    def format_role_flags(self, *roles: str) -> str:
        """Return the command-line flags that confirm the current columns of `roles`."""
        return self.format_flags({role: self.roles[role] for role in roles})

    def format_flags(self, roles: Mapping[str, int]) -> str:
        """Return the command-line flags that assign `roles`."""
        names = {role: self.header[column].strip() for role, column in roles.items()}
        return " ".join(f"--column {get_base_role(r)}={shlex.quote(n)}" for r, n in names.items())


def match_sides(headings: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the pairs of SIDES, in either order, in which two normalised `headings` differ."""
    stems = [heading.removesuffix("name").removesuffix("id") for heading in headings]
    return [
        pair
        for pair in (*SIDES, *(pair[::-1] for pair in SIDES))
        if len(headings) == 2
        and all(headings[i].startswith(pair[i]) or stems[i].endswith(pair[i]) for i in (0, 1))
    ]


def format_names(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", …" if len(names) > 20 else "")
