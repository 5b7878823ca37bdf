"""Writes a click log in which items of similar strength are shown together, for `evaluate`.

python -m benchmarks.slate_evaluation --events 40000 > slates.jsonl
"""

import argparse
import json

import numpy as np

SLATE_SIZE = 5
MULTIPLIERS = 1 / np.sqrt(np.arange(1, SLATE_SIZE + 1))
NO_CHOICE_SCORE = 0.0


def generate_slates(event_count, item_count, similar_share=0.8, seed=0):
    """Generate slates. `similar_share` of them are from a fifth of the ranking, the rest random."""
    rng = np.random.default_rng(seed)
    scores, events = np.sort(1.5 * rng.normal(size=item_count)), []
    for _ in range(event_count):
        window = item_count // 5 if rng.random() < similar_share else item_count
        start = window * rng.integers(item_count // window)
        items = start + rng.choice(window, SLATE_SIZE, replace=False)
        utilities = np.append(scores[items] + np.log(MULTIPLIERS), NO_CHOICE_SCORE)
        chosen = (utilities + rng.gumbel(size=SLATE_SIZE + 1)).argmax()
        events.append({"items": items.tolist(), "winner": [*items.tolist(), None][chosen]})
    return events


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=40_000)
    parser.add_argument("--items", type=int, default=200)
    parser.add_argument("--similar-share", type=float, default=0.8)
    arguments = parser.parse_args()
    for event in generate_slates(arguments.events, arguments.items, arguments.similar_share):
        print(json.dumps(event))


if __name__ == "__main__":
    main()
