"""Converts date and time notations to the values that an event's `ts` accepts."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from math import isfinite, nan
from typing import Any

from streamrank.common.epoch import convert_epoch
from streamrank.formats.tables.value_parsing import ABSENT, AmbiguousValueError, fold_case

INVALID_DATE = "unreadable"
_SERIAL_EPOCH = datetime(1899, 12, 30)
_MAX_SERIAL = 100_000  # as days, the year 2173; as seconds, the second day of 1970
_MAX_YYYYMMDD = 22_000_000  # upper bound of dates such as 20240131
_COMPACT = re.compile(r"(?:19|20)[0-9]{2}[01][0-9][0-3][0-9][0-2][0-9](?:[0-5][0-9]){0,2}")
_NUMBER = re.compile(r"-?[0-9]+(?:[.,][0-9]+)?(?:e\+?[0-9]+)?")
_NUMERIC = re.compile(r"([0-9]{1,4})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{1,4})\.?")
_TIME_OF_DAY = re.compile(
    r"(?:[, ]+|t)(?:at )?([0-9]{1,2})(:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?) ?([ap]m)? ?"
    r"(?:z|utc|gmt)?([+-][0-9]{2}(?::?[0-9]{2})?)?$"
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=[0-9])(?:st|nd|rd|th)\b")
_ANNOTATION = re.compile(r" ?\((?:p|w[0-9]+|mon|tue|wed|thu|fri|sat|sun)\) ?")  # e.g. (P), (W32)
_MONTH_NAME_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y")


class DateParser:
    """Parses a date column. A value such as 31/01/2024 determines the order of day and month."""

    def __init__(self, date_format: str | None) -> None:
        self._format = date_format
        self._orders: set[str] = set()
        self._is_epoch = date_format == "epoch"  # whether small numbers are epoch seconds
        self._never_compact = date_format == "epoch"  # whether 202401311200 is known to be an epoch

    def parse_values(self, values: Sequence[Any]) -> list[Any]:
        """Return each value as ISO 8601, an epoch number, None if missing, or INVALID_DATE."""
        # Fast paths for logs, whose rows have distinct ISO 8601 or epoch timestamps.
        with suppress(TypeError, ValueError):
            if {text[4:5] for text in values} == {"-"} and all(map(datetime.fromisoformat, values)):
                return list(values)
        with suppress(TypeError, ValueError):
            numbers = list(map(float, values))
            if self._format != "serial" and min(numbers) > _MAX_YYYYMMDD and isfinite(sum(numbers)):
                self._never_compact = self._never_compact or _has_epochs(numbers)
                if self._never_compact:
                    self._is_epoch = True
                    return numbers
        parsed = list(map(_get_iso_text, values))
        unparsed = {i: fold_case(values[i]) for i, text in enumerate(parsed) if text is None}
        for text in unparsed.values():
            if _NUMBER.fullmatch(text):
                self._is_epoch = self._is_epoch or abs(_parse_number(text)) >= _MAX_SERIAL
            elif (match := _NUMERIC.match(text)) and len(match[1]) <= 2:
                orders = (("dmy", match[1]), ("mdy", match[3]))
                self._orders.update(order for order, day in orders if 12 < int(day) <= 31)
        for index, text in unparsed.items():
            try:
                parsed[index] = None if text in ABSENT else self._parse_text(text, values[index])
            except (ValueError, OverflowError):
                parsed[index] = INVALID_DATE
        return parsed

    def _parse_text(self, text: str, value: Any) -> str | float:
        if _NUMBER.fullmatch(text):
            return self._parse_numeric(_parse_number(text), value)
        text, time = _ANNOTATION.sub("", text), ""
        if match := _TIME_OF_DAY.search(text):
            hour, minutes, meridiem, zone = match.groups("")
            hours = int(hour)
            hours = hours % 12 + 12 * (meridiem == "pm") if meridiem and hours <= 12 else hours
            text, time = text[: match.start()], f"T{hours:02}{minutes}{zone}"
        day = self._parse_date(_WEEKDAY.sub("", text), value)
        return datetime.fromisoformat(f"{day}{time}").isoformat()

    def _parse_numeric(self, number: float, value: Any) -> str | float:
        if self._format == "serial":
            return (_SERIAL_EPOCH + timedelta(seconds=round(number * 86400))).isoformat()
        if self._format != "epoch" and number.is_integer() and 1e7 <= number < _MAX_YYYYMMDD:
            with suppress(ValueError):
                return date.fromisoformat(str(int(number))).isoformat()
        if not self._never_compact and _is_compact(number):
            digits = str(int(number))
            if self._format == "ymd" or len(digits) == 14:
                return datetime.fromisoformat(f"{digits[:8]}T{digits[8:]}").isoformat()
            detail = "which may be YYYYMMDDhhmm (--dates ymd) or an epoch time (--dates epoch)"
            raise AmbiguousValueError(value, f"{detail}. Give one of them")
        if not self._is_epoch:
            detail = "which may be a spreadsheet's day number (--dates serial) or seconds since "
            raise AmbiguousValueError(value, detail + "1970 (--dates epoch). Give one of them")
        return number

    def _parse_date(self, text: str, value: Any) -> date:
        if not (match := _NUMERIC.fullmatch(text)):
            words = " ".join(re.split(r"[-/., ]+", text.replace("sept ", "sep ")))
            for pattern in _MONTH_NAME_FORMATS:
                with suppress(ValueError):
                    day = datetime.strptime(words, pattern).date()
                    return day.replace(year=_parse_year(f"{day:%y}")) if "%y" in pattern else day
            raise ValueError(text)
        first, separator, second, third = match.groups()
        if len(first) > 2:
            order = "ymd"
        elif self._format in ("dmy", "mdy", "ymd"):
            order = self._format
        elif len(third) <= 2:
            detail = "whose year has two digits. Give --dates dmy, --dates mdy or --dates ymd"
            raise AmbiguousValueError(value, detail)
        elif len(self._orders) == 1:
            (order,) = self._orders
        elif separator == "." and not self._orders:
            order = "dmy"
        else:
            cause = "the column has both orders" if self._orders else "day and month can be swapped"
            raise AmbiguousValueError(value, f"and {cause}. Give --dates dmy or --dates mdy")
        parts = dict(zip(order, (first, second, third), strict=True))
        return date(_parse_year(parts["y"]), int(parts["m"]), int(parts["d"]))


def convert_to_epoch(timestamp: Any) -> float:
    """Convert a parsed value to epoch seconds; NaN for None or INVALID_DATE."""
    if isinstance(timestamp, float):
        return float(convert_epoch(timestamp))
    if timestamp in (None, INVALID_DATE):
        return nan
    parsed = datetime.fromisoformat(timestamp)
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def _get_iso_text(value: Any) -> Any:
    """Return `value` as ISO 8601 if it is such a string or a date object, otherwise None."""
    if isinstance(value, str) and value[4:5] == "-":
        with suppress(ValueError):
            datetime.fromisoformat(value)
            return value
    return value.isoformat() if isinstance(value, date) else None


def _is_compact(number: float) -> bool:
    """Return whether `number` has the form YYYYMMDDhh, with optional minutes and seconds."""
    return bool(_COMPACT.fullmatch(f"{number:.0f}"))


def _has_epochs(numbers: Sequence[float]) -> bool:
    """Return whether most sampled `numbers` are not compact dates; a few may be typos."""
    sample = numbers[:: 1 + len(numbers) // 100]
    return 2 * sum(map(_is_compact, sample)) < len(sample)


def _parse_number(text: str) -> float:
    return float(text.replace(",", "."))


def _parse_year(text: str) -> int:
    """Expand a two-digit year to the latest match up to next year: results are in the past."""
    latest = date.today().year + 1
    return int(text) if len(text) > 2 else latest - (latest - int(text)) % 100
