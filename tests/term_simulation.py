"""Simulated games with teams, features, slots and draws, and the coverage of their intervals."""

from typing import NamedTuple

import numpy as np

from tests.choice_simulation import compute_errors, sample_sets
from tests.support import solve_events

FEATURE_SCALES = np.array([1.0, 1000.0, 0.001])
COEFFICIENTS = np.array([0.4, -0.3, 0.2]) / FEATURE_SCALES
TIE_SCORE, DRAW_RATE, SLOT_SCORE = -0.3, 0.35, -0.3


class Scenario(NamedTuple):
    team_size: int = 1
    feature_count: int = 0
    draws: str | None = None  # the tie model that generates draws, and that is fitted
    position_bias: bool = False
    side_count: int = 2

    @property
    def feature_names(self):
        return [f"f{index}" for index in range(self.feature_count)]

    @property
    def options(self):
        options = {"tie_model": self.draws or "half", "position_bias": self.position_bias}
        return options | {"features": self.feature_names}


def generate_games(rng, true_scores, scenario, count):
    """Generate `teams` events. Under "half" the expected result, a draw being ½, is logistic."""
    team_size, feature_count, draws, position_bias, side_count = scenario
    teams = sample_sets(rng, len(true_scores), count, side_count * team_size)
    teams = teams.reshape(-1, side_count, team_size)
    # Features are correlated with strength, so their coefficients affect the scores' errors.
    strengths = true_scores[teams].sum(axis=2)
    features = rng.normal(size=(*strengths.shape, feature_count)) + strengths[..., None]
    features = features / 2 * FEATURE_SCALES[:feature_count]
    utilities = strengths + features @ COEFFICIENTS[:feature_count]
    utilities += position_bias * SLOT_SCORE * np.arange(side_count)
    ranks = np.argsort(np.argsort(-utilities - rng.gumbel(size=utilities.shape))) + 1
    if draws:
        gaps = utilities[:, 0] - utilities[:, 1]
        win = 1 / (1 + np.exp(-gaps))
        if draws == "half":
            draw = 4 * DRAW_RATE * win * (1 - win)
            win -= draw / 2
        else:
            draw = 1 / (1 + 2 * np.cosh(gaps / 2) / np.exp(TIE_SCORE))
            win *= 1 - draw
        uniform = rng.random(len(gaps))
        ranks = 1 + np.c_[uniform > win + draw, uniform < win]
    columns = teams.tolist(), ranks.tolist(), features.transpose(0, 2, 1).tolist()
    names = scenario.feature_names
    return [
        {"teams": sides, "ranks": order, "features": dict(zip(names, values, strict=True))}
        for sides, order, values in zip(*columns, strict=True)
    ]


def measure_coverage(scenario, seeds, item_count, event_count):
    """Return the coverage of the 95% intervals of scores, gaps and the other parameters."""
    z_scores = {"scores": [], "compare": [], "coefficients": []}
    for rng in map(np.random.default_rng, seeds):
        true_scores = rng.normal(size=item_count) * 0.6
        events = generate_games(rng, true_scores, scenario, event_count)
        snapshot = solve_events(events, True, **scenario.options)
        z_scores["scores"] += list(compute_errors(snapshot, true_scores) / snapshot.se)
        for first in range(item_count - 1):
            gap, se, *_ = snapshot.compare(first, first + 1)
            z_scores["compare"].append((gap - true_scores[first] + true_scores[first + 1]) / se)
        errors = [
            (coefficient.value - COEFFICIENTS[index]) / coefficient.se
            for index, coefficient in enumerate(snapshot.coefficients.values())
        ]
        if scenario.draws == "davidson":
            errors.append((snapshot.tie_score - TIE_SCORE) / snapshot.tie_se)
        if scenario.position_bias:
            errors.append((np.log(snapshot.positions[1]) - SLOT_SCORE) / snapshot.position_se[1])
        z_scores["coefficients"] += errors
    return {name: np.mean(np.abs(z) < 1.96) for name, z in z_scores.items() if z}
