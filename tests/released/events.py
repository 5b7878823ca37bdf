"""The events from which release 0.1.0 wrote the files in `0.1.0/`. Do not change them."""

DAY_SECONDS, START_TIME = 86400, 1_700_000_000
BOARD_OPTIONS = {
    "default": {},
    "decaying": {"half_life": "2d"},
    "slates": {"no_choice": True, "position_bias": True},
}
SHARDED_BOARDS = ("default", "decaying")

_SHAPES = [
    {"winner": "a", "loser": "b", "id": "first"},
    {"winner": 7, "loser": "é", "weight": 2.5, "id": 2},
    {"items": ["a", "b", "7"], "winner": "b"},
    {"items": ["b", "a", "é"], "winner": ["a", "b"]},
    {"items": ["a", "7"], "tie": True},
    {"ranking": ["é", ["a", "b"]], "items": ["a", "b", "é", "7", "hidden"]},
    {"item": "hidden", "hidden": True},
]
_RETRACTED = {"winner": "a", "loser": "retracted", "id": "retracted", "ts": START_TIME}
# More than 256 items, so that the weights topic holds changes as well as full copies.
_CHAIN_EVENTS = [{"winner": f"p{index}", "loser": f"p{index + 1}"} for index in range(300)]


def build_checkpointed_events(boards):
    """Return the events that the checkpoint and its copy cover."""
    shapes = [shape | {"ts": START_TIME + DAY_SECONDS * day} for day, shape in enumerate(_SHAPES)]
    shapes += [_RETRACTED, _RETRACTED | {"retract": True}]
    events = [shape | {"board": board} for board in boards for shape in shapes]
    if "slates" in boards:
        events.append({"items": ["a", "b"], "winner": None, "board": "slates"})
    return events + [event | {"board": "default"} for event in _CHAIN_EVENTS]


def build_later_events(boards, day):
    """Return one new result per board, and a redelivery of each event that has an id."""
    result = {"winner": "b", "loser": "a", "ts": START_TIME + DAY_SECONDS * day}
    redelivered = [event for event in build_checkpointed_events(boards) if "id" in event]
    return [result | {"board": board} for board in boards] + redelivered
