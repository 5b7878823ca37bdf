"""Finds the headings of team members in a wide table, such as winner1,winner2,loser1,loser2."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, product

from streamrank.formats.tables.headings import HEADINGS, SIDES, STEMS

_MEMBER = re.compile(r"(.+?)(?:player|member|p)?([0-9]{1,2})(|name|id)")
_SIDE_NAMES = frozenset(
    chain(
        HEADINGS["winner"] + HEADINGS["loser"],
        *((stem + s, s + stem) for s, stem in product(chain(*SIDES), (*STEMS, "t"))),
    )
)


def find_member_columns(names: Sequence[str]) -> dict[str, list[int]]:
    """Return each side's name with its members' columns, given the normalised headings `names`."""
    # By side and then by member number, the columns by their suffix.
    found: defaultdict[str, defaultdict[int, dict[str, int]]]
    found = defaultdict(lambda: defaultdict(dict))
    for column, name in enumerate(names):
        if (match := _MEMBER.fullmatch(name)) and match[1] in _SIDE_NAMES:
            found[match[1]][int(match[2])][match[3]] = column
    return {
        re.sub("^t(?=.$)", "team", side): [
            next(columns[suffix] for suffix in ("", "name", "id") if suffix in columns)
            for _, columns in sorted(members.items())
        ]
        for side, members in found.items()
    }
