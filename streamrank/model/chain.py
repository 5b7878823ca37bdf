"""The Markov chain of a board's counts, as an explicit edge list."""

import numpy as np
import scipy.sparse as sp

from streamrank.common.array_types import Floats, Ints
from streamrank.model.rates import compute_asr_rate, compute_pair_rate, compute_set_rate
from streamrank.storage.counts import Counts


class MarkovChain:
    """One loser→winner edge for each pair, and for each winner and other member of a set.

    Two nodes may share several edges. The anchor is not among the nodes. `counts` must have no
    rankings.
    """

    def __init__(self, counts: Counts, size: int) -> None:
        self.size, self._counts = size, counts
        sizes = np.diff(counts.starts)
        member_sets = np.repeat(np.arange(len(sizes)), sizes)
        winning_members = np.flatnonzero(counts.set_wins)
        edge_counts = sizes[member_sets[winning_members]]
        edge_winners = np.repeat(winning_members, edge_counts)
        offsets = counts.starts[member_sets[winning_members]] - (edge_counts.cumsum() - edge_counts)
        edge_losers = np.arange(len(edge_winners)) + np.repeat(offsets, edge_counts)
        is_edge = edge_winners != edge_losers
        edge_winners, self._edge_losers = edge_winners[is_edge], edge_losers[is_edge]
        self._edge_sets, self._wins = member_sets[edge_winners], counts.set_wins[edge_winners]
        self._edge_set_sizes: Floats = sizes[self._edge_sets].astype(float)
        self.winners: Ints = np.concatenate([counts.winners, counts.members[edge_winners]])
        self.losers: Ints = np.concatenate([counts.losers, counts.members[self._edge_losers]])

    def compute_asr_rates(self) -> Floats:
        """Compute the "asr" rate of each edge."""
        pair_rates = compute_asr_rate(self._counts.pair_wins, 2.0)
        return np.concatenate([pair_rates, compute_asr_rate(self._wins, self._edge_set_sizes)])

    def compute_mle_rates(self, weights: Floats, multipliers: Floats) -> Floats:
        """Compute the "asr-mle" rate of each edge. `multipliers` aligns with `counts.members`."""
        counts, sizes = self._counts, self._edge_set_sizes
        strengths = np.add.reduceat(weights[counts.members] * multipliers, counts.starts[:-1])
        pair_strengths = weights[counts.winners] + weights[counts.losers]
        pair_rates = compute_pair_rate(counts.pair_wins, pair_strengths, True)
        wins = self._wins * multipliers[self._edge_losers]
        set_rates = compute_set_rate(wins, strengths[self._edge_sets], sizes, True)
        return np.concatenate([pair_rates, set_rates])

    def build_matrix(self, values: Floats) -> sp.csr_array:
        """Build a sparse matrix of one value per edge: a row per loser, a column per winner."""
        return sp.csr_array((values, (self.losers, self.winners)), shape=(self.size, self.size))
