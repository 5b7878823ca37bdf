"""Infers a table's layout from its header."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, product

from streamrank.common.errors import OptionError
from streamrank.config.input_options import FEATURE_PREFIX, get_numbered_role
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.formats.tables import layouts
from streamrank.formats.tables.headings import HEADINGS, SCORE_WORDS, SIDES, STEMS
from streamrank.formats.tables.layouts import LayoutKind, TableLayout, format_names, normalize_name
from streamrank.formats.tables.member_columns import find_member_columns

RoleColumns = dict[str, int | None]
_LayoutCandidate = tuple[LayoutKind, RoleColumns, RoleColumns]
_GOALS = {"home": ("fthg", "hg"), "away": ("ftag", "ag")}
_SIDE_WORDS = frozenset(chain(*SIDES))
_EXAMPLES = (
    "winner,loser; winner1,winner2,loser1,loser2; model_a,model_b,winner; left,right,winner; "
    "home_team,away_team,home_score,away_score; group,item,rank; group,item,chosen"
)


class NoLayoutError(OptionError):
    """The headings match no known layout, so the row may not be the header."""


def find_layout(
    header: Sequence[str], options: FileOptions, requirements: ReadRequirements
) -> TableLayout:
    """Return the first known layout that matches `header` and uses every explicit role."""
    matcher = _HeaderMatcher(header, options, requirements.features)
    try:
        return _match_layout(matcher, header, options, requirements)
    except NoLayoutError:
        if matcher.merge_member_columns():
            with suppress(NoLayoutError):
                layout = _match_layout(matcher, header, options, requirements)
                if layout.has_member_columns:
                    return layout
        raise


def _match_layout(
    matcher: "_HeaderMatcher",
    header: Sequence[str],
    options: FileOptions,
    requirements: ReadRequirements,
) -> TableLayout:
    common_roles = {"weight", "ts", "board", "id", "retract", "features"}
    explicit = frozenset(role for role, headings in options.columns.items() if headings)
    requested = {role for role in explicit - common_roles if not role.startswith(FEATURE_PREFIX)}
    candidates = [c for c in _list_candidates(matcher) if requested <= {*c[1], *c[2]}]
    for kind, required, optional in candidates:
        if None in required.values():
            continue
        found = {**required, **optional}
        found |= {role: matcher.find_column(role) for role in ("weight", "ts", "board", "retract")}
        if options.dedupe or options.columns.get("id"):
            found["id"] = matcher.find_column("id")
            if found["id"] is None and options.dedupe:
                raise OptionError("--dedupe needs a column of event ids: give --column id=NAME")
        unused = {
            "ts": not requirements.timestamps,
            "neutral": not requirements.slots and _SIDE_WORDS.isdisjoint(requirements.features),
            "slot": not requirements.slots,
            "slots": not requirements.slots,
        }
        roles = {r: c for r, c in found.items() if c is not None and not unused.get(r)}
        groups = matcher.select_groups() if roles.pop("group", None) is not None else ()
        layout = TableLayout(kind, header, roles, groups, explicit=explicit)
        layout = replace(layout, side_names=matcher.side_names)
        added = matcher.find_members(layout) | matcher.find_features(layout, requirements)
        layout, found = replace(layout, roles=roles | added), found | added
        matcher.check_unambiguous(layout)
        if kind == "long" and requirements.slots_required and not roles.keys() & {"slot", "chosen"}:
            raise OptionError("position_bias needs each item's slot: give --column slot=NAME")
        if kind == "events":  # event field names count as explicit
            fields = {role for role in roles if layout.get_name(role) == role}
            layout = replace(layout, explicit=explicit | fields)
        else:
            layout = replace(layout, ids=matcher.find_ids(layout))
            layout = replace(layout, alternates=matcher.find_alternates(layout))
        checked = (
            r.values() for r in layout.alternates if not r.keys() & {"status", "item", "team"}
        )
        known = {*groups, *found.values(), *layout.ids.values()}.union(*checked)
        ignored = ("", *HEADINGS["row_index"])
        unknown = [c for c, n in enumerate(layout.names) if c not in known and n not in ignored]
        if unknown == [matcher.find_column("weight", "count")] and "first_wins" not in roles:
            layout = replace(layout, alternates=(*layout.alternates, {"weight": unknown[0]}))
        return replace(layout, unknown=tuple(header[column] for column in unknown))
    uses = f" uses {', '.join(sorted(requested))}" if requested else ""
    hint = _describe_missing(header, [required for _, required, _ in candidates])
    raise NoLayoutError(f"no known layout{uses} in the columns {format_names(header)}.\n{hint}")


def _describe_missing(header: Sequence[str], candidates: Sequence[RoleColumns]) -> str:
    """Describe the roles that the closest of `candidates` has and lacks."""
    candidates = [roles for roles in candidates if roles.get("items", 0) is not None]
    closest = max(candidates, key=lambda c: 3 * len(_drop_missing(c)) - len(c), default={})
    present, detail = _drop_missing(closest), "Name other columns with --column ROLE=NAME"
    if present and 2 * len(present) >= len(closest):
        missing = [role for role in closest if role not in present]
        found = ", ".join(f"{role}={header[column].strip()!r}" for role, column in present.items())
        flags = " ".join(f"--column {role}=NAME" for role in missing)
        return f"Found {found}, but no column for {' or '.join(missing)}: give {flags}"
    return f"Known layouts are {_EXAMPLES}.\n{detail}, such as --column winner=victor"


def _describe_missing_feature(layout: TableLayout, name: str) -> str:
    flag, columns = f"--column {FEATURE_PREFIX}{name}=NAME", format_names(layout.header)
    if layout.kind in ("long", "events"):
        return f"no column for the feature {name!r} among {columns}: give {flag}"
    names = [layout.get_name(role) for role in layout.item_roles]
    suffixes = next(iter(layouts.match_sides(names)), names)
    expected = " and ".join(f"{name}_{suffix}" for suffix in suffixes)
    return (
        f"no columns for the feature {name!r} among {columns}: expected {expected}, or give "
        f"{flag} for each side"
    )


def _drop_missing(roles: RoleColumns) -> dict[str, int]:
    return {role: column for role, column in roles.items() if column is not None}


def _list_candidates(matcher: "_HeaderMatcher") -> Iterator[_LayoutCandidate]:
    """Yield each layout kind with its required and optional columns, by precedence."""
    find = matcher.find_column
    winner, loser, tie = find("winner"), find("loser"), find("tie")
    status = {"status": find("status")}
    fields = {role: find(role) for role in ("items", "ranking", "item", "hidden", "tie", "slots")}
    fields |= {"winner": winner, "loser": loser}
    side_fields = {role: find(role) for role in ("teams", "ranks", "scores")}
    if side_fields["teams"] is not None or matcher.has_explicit_role("ranks", "scores"):
        fields |= side_fields
    for role in ("winner", "ranking", "tie"):
        yield "events", {"items": fields["items"], role: fields[role]}, fields
    for sides in matcher.find_sides():
        extras = {"neutral": find("neutral"), **status}
        scores = matcher.find_numbers(sides, "score", SCORE_WORDS)
        both = {} if None in scores.values() else scores
        yield "sides", {**sides, "winner": winner}, {**both, **extras, "tie": tie}
        yield "sides", {**sides, **scores}, {**extras, "tie": tie}
        yield "sides", {**sides, "winner": find("winner", "result")}, {**extras, "tie": tie}
        wins = matcher.find_numbers(sides, "wins", ("wins", "win"))
        yield "sides", {**sides, **wins}, {**extras, "ties": find("ties")}
    entries = {"group": next(iter(matcher.find_groups()), None), "item": find("item")}
    pair = {"winner": winner, "loser": loser}
    scores = {role: find(role) for role in ("first_score", "second_score")}
    if None in entries.values():
        for roles in (("ranking",), ("item", "hidden")):
            if None not in map(fields.get, roles):
                required = {role: fields[role] for role in (*roles, "winner", "loser")}
                yield "events", required, fields
    for role in ("ranks", "scores") if tie is None else ():
        if None not in (side_fields["teams"], side_fields[role]):
            yield "events", {**pair, "teams": side_fields["teams"], role: side_fields[role]}, fields
    yield "pairs", pair, {"tie": tie, **status, **({} if None in scores.values() else scores)}
    team = {"team": find("team")} if matcher.has_explicit_role("team") else {}
    slot = {"slot": find("slot"), **status, **team}
    choice_roles = {"slot": find("slot", "shown"), "available": find("available"), **team}
    yield "long", {**entries, "chosen": find("chosen")}, choice_roles
    yield "long", {**entries, "rank": find("rank")}, slot
    yield "long", {**entries, "score": find("score")}, slot
    yield "pairs", {"winner": find("winner", "chosen"), "loser": find("loser", "rejected")}, {}
    yield "events", {"ranking": fields["ranking"]}, fields
    fields |= side_fields
    for list_role, role in (*product(("teams", "items"), ("ranks", "scores")), ("teams", "tie")):
        if fields[list_role] is not None:
            yield "events", {list_role: fields[list_role], role: fields[role]}, fields


class _HeaderMatcher:
    """Looks up the columns of roles in a header. `FileOptions.columns` takes precedence."""

    def __init__(
        self, header: Sequence[str], options: FileOptions, features: Sequence[str]
    ) -> None:
        self._header, self._normalized = header, list(map(normalize_name, header))
        self._explicit = {r: list(map(self._find_by_name, n)) for r, n in options.columns.items()}
        assigned = {column for columns in self._explicit.values() for column in columns}
        self._unused = {n: c for c, n in enumerate(self._normalized) if n and c not in assigned}
        # A column with the name of a feature, such as `score` or `weight`, has no other role.
        names = {name: normalize_name(name) for name in features}
        self._feature_columns = {
            name: None if n in _SIDE_WORDS else self._unused.pop(n, None)
            for name, n in names.items()
        }
        self._members: dict[int, list[int]] = {}  # by the column of a team's first member
        self.side_names: dict[int, str] = {}

    def has_explicit_role(self, *roles: str) -> bool:
        return any(map(self._explicit.get, roles))

    def merge_member_columns(self) -> bool:
        """Treat each team's columns as one, with the side's name. Return whether any exist."""
        unused = {column: name for name, column in self._unused.items()}
        names = [unused.get(column, "") for column in range(len(self._header))]
        for side, columns in find_member_columns(names).items():
            for column in columns:
                del self._unused[names[column]]
            self._unused[side], self._members[columns[0]] = columns[0], columns
            self._normalized[columns[0]] = self.side_names[columns[0]] = side
        return bool(self._members)

    def find_members(self, layout: TableLayout) -> dict[str, int]:
        """Find the columns of the members of each team, with their numbered roles."""
        found: dict[str, int] = {}
        is_wide = layout.kind in ("pairs", "sides")
        for role, column in layout.roles.items():
            columns = self._explicit.get(role) or self._members.get(column, [column])
            if len(columns) > 1 and not (is_wide and role in layout.item_roles):
                raise NoLayoutError(
                    f"only group and the two sides have several columns, not {role}"
                )
            found |= {get_numbered_role(role, n): c for n, c in enumerate(columns[1:], 2)}
        return found

    def find_features(self, layout: TableLayout, requirements: ReadRequirements) -> dict[str, int]:
        """Find the columns of each feature, or else a column `features` of objects."""
        found: dict[str, int] = {}
        is_wide = layout.kind in ("pairs", "sides")
        sides = {role: layout.roles[role] for role in layout.item_roles} if is_wide else {}
        objects = None if layout.kind == "long" else self.find_column("features")
        for name in requirements.features:
            role = FEATURE_PREFIX + name
            columns: Sequence[int | None] = self._explicit.get(role, [])
            if not columns and is_wide:
                columns = [*self.find_numbers(sides, role, [normalize_name(name)]).values()]
            if not columns or None in columns:
                if layout.find_side(name) is not None:
                    continue
                if name in _SIDE_WORDS and not is_wide:
                    self._feature_columns[name] = self._unused.get(name)
                columns = [self._feature_columns[name]]
            if len(columns) > 1 and not is_wide:
                raise OptionError(f"{role} has two columns, but a row does not have two sides")
            numbered = {get_numbered_role(role, n): c for n, c in enumerate(columns, 1)}
            found |= _drop_missing({"features": objects} if None in columns else dict(numbered))
            if None in columns and objects is None and name in requirements.required_features:
                raise OptionError(_describe_missing_feature(layout, name))
        return found

    def _find_by_name(self, name: str) -> int:
        exact = [c for c, heading in enumerate(self._header) if heading.strip() == name.strip()]
        similar = [c for c, n in enumerate(self._normalized) if n and n == normalize_name(name)]
        if not (found := exact or similar):
            raise NoLayoutError(f"no column {name!r} among {format_names(self._header)}")
        if len(found) > 1:
            raise OptionError(f"{len(found)} columns are called {name!r}: rename all but one")
        return found[0]

    def find_column(self, role: str, heading_key: str | None = None) -> int | None:
        key = heading_key or role
        return self._find_first(role, HEADINGS.get(key) or [normalize_name(key)])

    def _find_first(self, role: str, names: Iterable[str]) -> int | None:
        return next(iter(self._find_columns(role, names)), None)

    def _find_columns(self, role: str, names: Iterable[str]) -> list[int]:
        return self._explicit.get(role, [self._unused[n] for n in names if n in self._unused])

    def find_sides(self) -> Iterator[dict[str, int]]:
        """Yield each pair of columns that may contain the two sides."""
        for pair, stem in product(SIDES, STEMS):
            names = ([stem + s, s + stem, stem + s + "id", s + stem + "id"] for s in pair)
            sides = {role: self._find_first(role, next(names)) for role in ("first", "second")}
            if None not in sides.values():
                yield _drop_missing(sides)

    def _get_affixes(self, sides: Mapping[str, int]) -> Iterator[list[str]]:
        """Yield, for each side, the prefixes or suffixes of its other columns, such as "home"."""
        names = [self._normalized[column] for column in sides.values()]
        for heading, *words in zip(names, *layouts.match_sides(names), strict=True):
            stem = heading.removesuffix("name").removesuffix("id")
            initials = [word[0] for word in words if word in ("home", "away", "visitor")]
            yield [heading, stem, *words, *(word + "team" for word in words), *initials]

    def find_numbers(self, sides: dict[str, int], suffix: str, words: Sequence[str]) -> RoleColumns:
        """Find the first_`suffix` and second_`suffix` columns, named by a side and a word."""
        found = {}
        for role, affixes in zip(("first", "second"), self._get_affixes(sides), strict=True):
            names = [n for w in words for a in affixes if a for n in (a + w, w + a)]
            if (
                suffix == "score" and "score" in words
            ):  # Arena's one-hot winners, and football-data.co.uk's goals
                names += ["winner" + affixes[0], *(n for a in affixes for n in _GOALS.get(a, ()))]
            if suffix.startswith(FEATURE_PREFIX) and "loser" in sides:
                word = "winner" if role == "first" else "loser"
                names += [n for a in (word, word[0]) for n in (a + words[0], words[0] + a)]
            found[f"{role}_{suffix}"] = self._find_first(f"{role}_{suffix}", names)
        return found

    def find_alternates(self, layout: TableLayout) -> tuple[dict[str, int], ...]:
        """Find the unused columns that could fill a role that was not set explicitly."""
        roles = layout.roles
        names: dict[str, list[str]] = {}  # by role, the headings of its alternates
        inferred = layout.explicit.isdisjoint(("winner", "rank", "score", "chosen", "first_wins"))
        if "ts" in roles:
            names["ts"] = HEADINGS["event_time"]
        if "chosen" not in roles:
            results = ["score"] if layout.kind == "sides" and "winner" in roles else []
            results = HEADINGS["pair_result"] if layout.kind == "pairs" else results
            names["status"] = HEADINGS["status"] + HEADINGS["comment"] + results
        if layout.kind == "long":
            names["item"] = [name for name in HEADINGS["item"] if name != "name"]  # names repeat
            names["team"] = HEADINGS["team"]
            if inferred and "chosen" in roles:  # a rank or a score is then a recommender's output
                names |= {"rank": ["place", "finish"], "chosen": HEADINGS["chosen"]}
            elif inferred:
                names["rank"] = HEADINGS["rank"] + ["result", "outcome"]
                names["score"] = HEADINGS["score"]
        alternates = [{role: c} for role in names for c in self._find_columns(role, names[role])]
        if inferred and layout.kind != "long":
            sides = {role: roles[role] for role in layout.item_roles}
            scores = (self.find_numbers(sides, "score", [word]) for word in SCORE_WORDS)
            alternates += [_drop_missing(pair) for pair in scores if None not in pair.values()]
            if layout.kind == "sides" and "first_score" not in layout.explicit:
                # With a winner column, "6-3" in `score` usually has the winner's points first.
                results = HEADINGS["result"][: -1 if "winner" in roles else None]
                alternates += [{"winner": c} for c in self._find_columns("winner", results)]
        used = set(layout.columns)
        return tuple(alternate for alternate in alternates if used.isdisjoint(alternate.values()))

    def find_ids(self, layout: TableLayout) -> dict[str, int]:
        """Find the id column of each item name column, unless the latter was set explicitly."""
        items = {role: layout.roles[role] for role in layout.item_roles}
        found = {
            role: self._find_first(f"{role}_id", [affix + "id" for affix in affixes if affix])
            for role, affixes in zip(items, self._get_affixes(items), strict=True)
        }
        if layout.has_member_columns:
            roles = [r for role in items for r in layout.list_numbered_roles(role)]
            headings = {role: normalize_name(layout.get_heading(role)) for role in roles}
            found = {
                r: self._unused.get(h.removesuffix("name") + "id") for r, h in headings.items()
            }
        unusable = not {None, *layout.columns}.isdisjoint(found.values())
        return {} if unusable or layout.explicit & items.keys() else _drop_missing(found)

    def find_groups(self) -> list[int]:
        found = self._find_columns("group", HEADINGS["group"])
        return found or self._find_columns("group", HEADINGS["fallback_group"])

    def select_groups(self) -> tuple[int, ...]:
        found = self.find_groups()
        if len(found) > 1 and "group" not in self._explicit:
            raise OptionError(
                f"each of {format_names([self._header[c] for c in found])} could identify "
                "an event: give --column group=NAME for each one that does"
            )
        return tuple(found)

    def check_unambiguous(self, layout: TableLayout) -> None:
        """Raise OptionError if several columns match a role of `layout` equally well."""
        pairs = {
            stem: layout.format_flags(sides)
            for sides in (self.find_sides() if layout.kind == "sides" else ())
            for stem in ("model", "team", "player")
            if stem in self._normalized[sides["first"]]
        }
        if len(set(pairs.values())) > 1:
            flags = ", or ".join(pairs.values())
            raise OptionError(f"several columns could name the sides: give {flags}")
        for column in set(layout.columns).intersection(self._unused.values()):
            if self._normalized.count(self._normalized[column]) > 1:
                name = self._header[column].strip()
                raise OptionError(f"several columns are called {name!r}: rename all but one")
