"""Parsers for numbers and booleans. A parsed number is NaN if missing and infinite if invalid."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from streamrank.common.array_types import Floats

ABSENT = frozenset(["", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"])
_FLAGS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "x", "wahr", "vrai", "verdadero"], 1),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso", *ABSENT], 0),
}


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    integer = rf"[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+|\d*"
    return re.compile(rf"([+-]?(?:{integer}))(?:[{decimal}](\d*))?(e[+-]?\d+)?")


_PATTERNS = {"point": _compile_number_pattern(".", ","), "comma": _compile_number_pattern(",", ".")}


class AmbiguousValueError(Exception):
    """`value` has two interpretations; `detail` names the flags that select one."""

    def __init__(self, value: Any, detail: str) -> None:
        self.value, self.detail = value, detail


def fold_case(value: Any) -> str:
    """Return `value` as NFKC-normalised, case-folded text without outer spaces."""
    return "" if value is None else unicodedata.normalize("NFKC", str(value)).strip().casefold()


def parse_flag(value: Any) -> int:
    """Return 1 for true, 0 for false, or −1 if `value` is not a boolean."""
    return _FLAGS.get(fold_case(value), -1)


class NumberParser:
    """Parses a table's numbers. Unambiguous values determine the decimal mark of the others."""

    def __init__(self, mark: str | None, defaults_to_point: bool) -> None:
        self._explicit_mark, self._defaults_to_point = mark, defaults_to_point
        self._seen_marks: set[str] = set()

    def parse_values(self, values: Sequence[Any]) -> Floats:
        if self._get_mark() == "point":
            with suppress(TypeError, ValueError, OverflowError):
                return np.fromiter(map(float, values), np.float64, len(values))
        candidates = list(map(self._parse_candidates, values))
        self._seen_marks.update(mark for marks in candidates if len(marks) == 1 for mark in marks)
        return np.array(list(map(self._select_candidate, values, candidates)), np.float64)

    def _get_mark(self) -> str | None:
        if self._explicit_mark or len(self._seen_marks) == 1:
            return self._explicit_mark or next(iter(self._seen_marks))
        return "point" if self._defaults_to_point and not self._seen_marks else None

    def _parse_candidates(self, value: Any) -> dict[str, float]:
        """Return the value for each decimal mark with which it is a valid number."""
        if not isinstance(value, str | None):
            with suppress(TypeError, ValueError, OverflowError):
                return dict.fromkeys(_PATTERNS, float(value))
        if (text := fold_case(value).replace("−", "-")) in ABSENT:
            return dict.fromkeys(_PATTERNS, math.nan)
        return {
            mark: float(f"{re.sub(r'[^0-9+-]', '', match[1])}.{match[2] or 0}{match[3] or ''}")
            for mark, pattern in _PATTERNS.items()
            if (match := pattern.fullmatch(text))
            and re.search("[0-9]", match[1] + (match[2] or ""))
            if self._explicit_mark in (None, mark)
        }

    def _select_candidate(self, value: Any, candidates: dict[str, float]) -> float:
        if len(candidates) < 2 or not abs(candidates["point"] - candidates["comma"]) > 0:
            return next(iter(candidates.values()), math.inf)
        # The column separator alone never decides the meaning of a comma before 3 digits.
        if (mark := self._get_mark()) and (self._seen_marks or "," not in value):
            return candidates[mark]
        choices = " and ".join(f"{n:g} with --decimal {mark}" for mark, n in candidates.items())
        raise AmbiguousValueError(value, f"which is {choices}. Give one of them")
