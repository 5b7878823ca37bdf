"""Simulates comparisons between items with known true scores."""

from dataclasses import dataclass
from itertools import product
from statistics import NormalDist

import numpy as np
import orjson

from streamrank.common.array_types import Floats, Ints
from streamrank.snapshot import Snapshot

_COLOURS = (
    "Amber Azure Bronze Cedar Cobalt Copper Coral Crimson Dusky Ebony Ember Frosty Golden Hazel "
    "Indigo Ivory Jade Lilac Lunar Misty Mossy Ochre Olive Onyx Opal Pearl Ruby Russet Sable "
    "Saffron Sandy Scarlet Silver Slate Solar Stormy Tawny Teal Umber Violet"
)
_ANIMALS = (
    "Badger Bison Condor Crane Dingo Falcon Ferret Gecko Heron Ibex Jackal Kestrel Lemur Lynx "
    "Marten Narwhal Ocelot Otter Panda Puffin Raven Stoat Tapir Walrus Wombat"
)
_SLATE_COUNT = 2000
_SLATE_SIZE = 4
_SLATE_FRACTION = 0.1
_DRIFTING_EVENT_RATE = 400  # events per second
_DRIFT_SECONDS = 400  # correlation time of the drifting scores


@dataclass(frozen=True)
class SimulationAccuracy:
    """The difference between a snapshot and the true scores."""

    error: float  # root mean square, over the scores of the items seen so far
    top_found: int  # size of the intersection of the true and the estimated top `k`
    offset: float  # add this to a true score to convert it to the snapshot's scale


class Simulation:
    """Plackett-Luce choices from random pairs, and from a fixed set of slates.

    The true scores are the quantiles of N(0, 1), so the top items are well separated.
    """

    def __init__(self, items: int = 200, seed: int = 0) -> None:
        if items < _SLATE_SIZE:
            raise ValueError(f"a simulation needs {_SLATE_SIZE} items or more, not {items}")
        self._rng = rng = np.random.default_rng(seed)
        self.names = _generate_names(items, rng)
        self.index = {name: index for index, name in enumerate(self.names)}
        self.ranks: Ints = rng.permutation(items) + 1
        quantile = NormalDist().inv_cdf
        self.scores: Floats = np.array([-quantile((rank - 0.5) / items) for rank in self.ranks])
        slates = [rng.choice(items, _SLATE_SIZE, False) for _ in range(_SLATE_COUNT)]
        self._slates = np.array(slates)
        # Concatenating precomputed JSON fragments keeps the simulation cheaper than the service.
        quoted = np.array([f'"{name}"'.encode() for name in self.names], object)
        self._winner_json = np.array([b'{"winner":%b,' % name for name in quoted], object)
        self._loser_json = np.array([b'"loser":%b}' % name for name in quoted], object)
        slate_names = map(b",".join, quoted[self._slates])
        self._slate_json = np.array([b'"items":[%b]}' % names for names in slate_names], object)

    def generate_events(self, count: int) -> list[bytes]:
        """Return `count` random events, each encoded as JSON."""
        rng, items = self._rng, len(self.names)
        slates = rng.integers(_SLATE_COUNT, size=rng.binomial(count, _SLATE_FRACTION))
        first = rng.integers(items, size=count - len(slates))
        second = (first + rng.integers(1, items, len(first))) % items
        winners = _sample_winners(np.column_stack([first, second]), self.scores, rng)
        pairs = self._winner_json[winners] + self._loser_json[first + second - winners]
        chosen = _sample_winners(self._slates[slates], self.scores, rng)
        choices = self._winner_json[chosen] + self._slate_json[slates]
        return [*pairs.tolist(), *choices.tolist()]

    def compute_accuracy(self, snapshot: Snapshot, k: int = 10) -> SimulationAccuracy:
        """Compare `snapshot` with the true scores, ignoring a constant offset."""
        indices = np.array([self.index[name] for name in snapshot.items])
        differences = snapshot.scores - self.scores[indices]
        found = np.count_nonzero(self.ranks[indices[snapshot.find_top_indices(k)]] <= k)
        return SimulationAccuracy(float(differences.std()), int(found), float(differences.mean()))


class DriftingSimulation:
    """Pairwise comparisons on `board`, between items whose true scores drift."""

    def __init__(self, board: str, items: int = 48, seed: int = 0) -> None:
        self._rng = rng = np.random.default_rng([seed, 1])
        self._board = board
        self._names = _generate_names(items, rng)
        self._scores = rng.standard_normal(items)
        # Uneven sampling rates give confidence intervals of different widths.
        self._activity = rng.dirichlet(np.full(items, 2.0))

    def advance_time(self, seconds: float) -> list[bytes]:
        """Advance the scores by `seconds`, and return that interval's events as JSON."""
        rng, items = self._rng, len(self._names)
        correlation = np.exp(-seconds / _DRIFT_SECONDS)  # AR(1) coefficient; the variance stays 1
        noise = np.sqrt(1 - correlation**2) * rng.standard_normal(items)
        self._scores = correlation * self._scores + noise
        pair_count = rng.poisson(_DRIFTING_EVENT_RATE * seconds)
        pairs = rng.choice(items, (pair_count, 2), p=self._activity)
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        winners, names = _sample_winners(pairs, self._scores, rng), self._names
        return [
            orjson.dumps({"board": self._board, "winner": names[winner], "loser": names[loser]})
            for winner, loser in zip(winners, pairs.sum(axis=1) - winners, strict=True)
        ]


def _sample_winners(sets: Ints, scores: Floats, rng: np.random.Generator) -> Ints:
    """Sample one member of each row of `sets`, with probability proportional to exp(score)."""
    arrival_times = rng.standard_exponential(sets.shape) * np.exp(-scores[sets])
    chosen: Ints = sets[np.arange(len(sets)), arrival_times.argmin(axis=1)]
    return chosen


def _generate_names(count: int, rng: np.random.Generator) -> list[str]:
    names = [" ".join(words) for words in product(_COLOURS.split(), _ANIMALS.split())]
    rng.shuffle(names)
    positions = (divmod(index, len(names)) for index in range(count))
    return [f"{names[index]} {cycle + 1}" if cycle else names[index] for cycle, index in positions]
