"""Event builders and output parsers for the command tests."""

import json
import sys

from tests.support import make_wins

COMMAND = [sys.executable, "-m", "streamrank"]


# Without a prior, the score difference is log 3.
THREE_TO_ONE = make_wins("a", "b", 3) + make_wins("b", "a")


def parse_messages(output):
    return [json.loads(line) for line in output.splitlines()]


def get_score_gap(message):
    scores = {row["item"]: row["score"] for row in message["items"]}
    return scores["a"] - scores["b"]
