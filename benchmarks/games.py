"""Pairwise games as two columns of item indices: winners and losers."""

import gzip

import numpy as np
import orjson

from benchmarks.harness import get_data_directory


def sample_outcomes(rng, strengths, first, second):
    won = rng.logistic(size=len(first)) < strengths[first] - strengths[second]
    return np.where(won, first, second), np.where(won, second, first)


def load_tennis():
    indices = {}
    with gzip.open(get_data_directory() / "tennis.jsonl.gz") as lines:
        pairs = [
            [indices.setdefault(event[side], len(indices)) for side in ("winner", "loser")]
            for event in map(orjson.loads, lines)
        ]
    return tuple(np.array(pairs).T.copy())


def sample_ladder(items=25_000, game_count=1_000_000, max_distance=20, seed=0):
    """Sample games between players at most `max_distance` apart in strength order."""
    rng = np.random.default_rng(seed)
    first = rng.integers(items - max_distance, size=game_count)
    second = first + rng.integers(1, max_distance + 1, game_count)
    return sample_outcomes(rng, np.linspace(3, -3, items), first, second)


class GameSampler:
    """A source of Bradley-Terry games among players with log-normal activity."""

    def __init__(self, items, seed=0):
        self.rng = np.random.default_rng(seed)
        self.strengths = self.rng.normal(size=items)
        self._activity = np.cumsum(self.rng.lognormal(size=items))

    def sample_items(self, shape):
        return self._activity.searchsorted(self.rng.uniform(0, self._activity[-1], shape))

    def sample_games(self, count):
        first, second = self.sample_items((2, count))
        second = np.where(first == second, (second + 1) % len(self.strengths), second)
        return sample_outcomes(self.rng, self.strengths, first, second)

    def sample_json(self, count):
        """Return `count` games as JSON record values."""
        pairs = zip(*(column.tolist() for column in self.sample_games(count)), strict=True)
        return [b'{"winner":"player-%d","loser":"player-%d"}' % pair for pair in pairs]

    def sample_rankings(self, count, width):
        sets = self.sample_items((2 * count, width))
        sets = sets[(np.diff(np.sort(sets), axis=1) > 0).all(axis=1)][:count]
        order = np.argsort(-self.strengths[sets] - self.rng.gumbel(size=sets.shape))
        return np.take_along_axis(sets, order, 1)
