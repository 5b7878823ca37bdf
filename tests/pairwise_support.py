"""Events and expected fits for the tests of the pairwise likelihood."""

import numpy as np
import pytest

from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from tests.support import apply_events, solve_board


def generate_events(seed, no_choice=False, count=240, **_):
    """Generate slates, ties and rankings of 2 to 24 among 30 items, with ids, weights and times."""
    rng, events = np.random.default_rng(seed), []
    for index in range(count):
        items = [f"item-{item}" for item in rng.permutation(30)[: rng.integers(2, 25)]]
        order = rng.permutation(items).tolist()
        shapes = [
            {"items": items, "winner": order[0]},
            {"items": items, "winner": order[:11]},
            {"items": items, "winner": order[:2]},
            {"items": items, "ranking": order[:3]},
            {"ranking": order},
            {"ranking": [order[:2], *order[2:]]},
            {"winner": order[0], "loser": order[1]},
            {"items": items, "winner": None if no_choice else order[1]},
        ]
        fields = {"id": f"{seed}-{index}", "weight": rng.uniform(0.5, 2), "ts": rng.uniform(1, 9e5)}
        events.append(shapes[index % len(shapes)] | fields)
    return events


def get_scores(snapshot):
    return dict(zip(snapshot.items, snapshot.scores.tolist(), strict=True))


def assert_same_fit(actual, expected, tolerance=1e-6):
    assert actual.likelihood == expected.likelihood
    assert get_scores(actual) == pytest.approx(get_scores(expected), abs=tolerance)
    assert actual.no_choice_score == pytest.approx(expected.no_choice_score, abs=tolerance)
    assert (actual.positions or ()) == pytest.approx(expected.positions or (), rel=10 * tolerance)


def solve_pairwise(events, **options):
    """Fit `events` on a board that is converted before it counts them."""
    boards = LocalBoardSet(ModelOptions(max_set_members=0, **options))
    event = {"items": ["x", "y", "z"], "winner": "x", "ts": 1}
    apply_events(boards, [event, event | {"retract": True}])
    assert boards["default"].is_pairwise
    apply_events(boards, events)
    return solve_board(boards)
