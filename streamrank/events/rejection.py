"""The error codes of invalid events, each with its metric label and message template."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self, SupportsInt

MAX_ID_BYTES = 1024
MAX_PAIRS = 250_000  # of one event, on a board that stores rankings as sets
MAX_WEIGHT = 1e15
MAX_EVENT_BOARDS = 64  # each board of an event holds a copy of its participants
MAX_FEATURE_VALUE = 1e100  # in magnitude; weighted sums of squares must not overflow


class ErrorCode(IntEnum):
    """Why an event is rejected. Values count from 1, so 0 in an array means no error."""

    _value_: int
    reason: str
    template: str

    def __new__(cls, reason: str, template: str) -> Self:
        code = int.__new__(cls, len(cls.__members__) + 1)
        code._value_, code.reason, code.template = int(code), reason, template
        return code

    JSON = "json", "broken JSON: {value}"
    NOT_OBJECT = "shape", "an event must be an object, not {value}"
    NO_SHAPE = (
        "shape",
        'no recognisable shape: give "winner" and "loser", "items" with "winner" or "tie",'
        ' a "ranking", "teams" or "items" with "ranks" or "scores", or "item" and "hidden"',
    )
    TWO_SHAPES = "ambiguous", "two shapes at once: the event has {value}"
    NOT_ID = "id", '"{field}" holds {value}, but an id is a non-empty string or an integer'
    NOT_LIST = "shape", '"{field}" must be a list, not {value}'
    NOT_BOOLEAN = "shape", '"{field}" must be true or false, not {value}'
    EMPTY_RANK = "shape", '"{field}" has an empty list: each rank needs at least one item'
    LONG_ID = "limit", f'an id in "{{field}}" is over the limit of {MAX_ID_BYTES:,} bytes'
    NOT_IN_ITEMS = "outside", '"{field}" names {value}, which is not in "items"'
    DUPLICATE_ITEM = "duplicate", "item {value} appears twice in one event"
    TOO_FEW = "members", "fewer than two members: a comparison needs at least two items"
    TOO_MANY_PAIRS = (
        "limit",
        f"the event implies more than {MAX_PAIRS:,} loser→winner pairs, the limit with teams,"
        " features, set_prior or a solver other than accelerated",
    )
    WEIGHT = (
        "weight",
        f'"weight" must be a finite number above 0 and at most {MAX_WEIGHT:g}, not {{value}}',
    )
    TS = "ts", '"ts" must be ISO 8601, or epoch seconds, milliseconds or microseconds, not {value}'
    FUTURE_TS = "ts", '"ts" {value} is over a day in the future: is it in seconds or milliseconds?'
    NEEDS_TS = "ts", 'half_life is set, so the event needs a "ts"'
    RETRACT_NEEDS_TS = "ts", 'under half_life, "retract" must repeat the event\'s "ts"'
    NEEDS_NO_CHOICE = "no_choice", 'an event with no "winner" needs the option no_choice'
    RETRACT_HIDDEN = "shape", '"hidden" cannot be retracted: send its opposite instead'
    MAX_BOARDS = "limit", "board {value} would exceed the limit max_boards"
    MAX_ITEMS = "limit", "the event's new items would exceed the limit max_items"
    CONFLICT = (
        "conflict",
        '"id" {value} already belongs to an event with different content: give each event its own'
        " id, or retract that event before correcting it",
    )
    SLOTS = "shape", '"slots" must be a list of integers from 1, one for each entry of "items"'
    LIST_IN_PAIR = (
        "id",
        '"{field}" holds {value}, but an id is a string or an integer: for sides with several'
        ' members, use "teams" with "ranks"',
    )
    LONG_BOARD_LIST = "limit", f'"board" lists more than {MAX_EVENT_BOARDS} boards'
    NOT_TEAM = "shape", '"teams" must be a list of non-empty lists of ids, not {value}'
    TWO_SIDES = "duplicate", "item {value} is on two sides of one event"
    SIDE_NUMBERS = "shape", '"{field}" must be a list of one finite number per side, not {value}'
    NEEDS_TERMS = "teams", 'a side with several members needs estimator "asr-mle" and set_prior 0'
    MISSING_FEATURE = "feature", 'the option features names "{field}", but the event lacks it'
    FEATURE = (
        "feature",
        'feature "{field}" must be a list of one finite number per side, of magnitude at most'
        f" {MAX_FEATURE_VALUE:g}, not {{value}}",
    )
    RELATIVE_FEATURE = (
        "feature",
        'feature "{field}" is relative, so its total + 1 must be above 0, but it holds {value}',
    )


_ERROR_CODES = {int(code): code for code in ErrorCode}
REASONS = tuple(dict.fromkeys(code.reason for code in ErrorCode))


@dataclass(frozen=True)
class Rejection:
    """An invalid event: its index in the batch, one of REASONS, and the error message."""

    index: int
    reason: str
    message: str


def create_rejection(index: SupportsInt, code: int, field: str = "", value: str = "") -> Rejection:
    error = _ERROR_CODES[code]
    return Rejection(int(index), error.reason, error.template.format(field=field, value=value))
