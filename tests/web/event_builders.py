"""Input events for the web tests."""

import json

from tests.support import make_wins


def make_head_to_head(first, second, first_weight, second_weight, **fields):
    """Return two events: a win of each item over the other, with the given weights."""
    first_win = make_wins(first, second, weight=first_weight, **fields)
    return first_win + make_wins(second, first, weight=second_weight, **fields)


def append_events(path, events):
    with path.open("a") as file:
        file.writelines(f"{json.dumps(event)}\n" for event in events)
