"""The Markov chain of a board's counts, with a number of edges linear in their size.

A ranking of n members has about n² / 2 loser→winner edges. Here each of its suffixes is an
auxiliary node instead: flow goes from a member to its suffix, from there to the next longer suffix,
and from a suffix to the members that won against it. Eliminating the auxiliary nodes gives the
original chain. A set with many winners has one auxiliary node.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from streamrank.common.array_types import Floats, Ints
from streamrank.model.chain import MarkovChain
from streamrank.model.rates import compute_set_rate
from streamrank.model.segments import accumulate_rows
from streamrank.storage.counts import Counts, find_ranking_rows, split_rows

_MAX_EXPLICIT_WINNERS = 64  # of a set whose edges are listed individually


class CompactChain:
    """The edges between items and auxiliary nodes. `item_nodes` has the node of each item."""

    def __init__(self, counts: Counts, item_count: int) -> None:
        winner_counts = np.add.reduceat(counts.set_wins != 0, counts.starts[:-1], dtype=int)
        is_compact = find_ranking_rows(counts) | (winner_counts > _MAX_EXPLICIT_WINNERS)
        self._explicit_counts, counts = split_rows(counts, is_compact)
        self._explicit = explicit = MarkovChain(self._explicit_counts, item_count)
        self._counts = counts

        # All of these are indices into `counts.members`. A winner of a set is in its own suffix.
        rows = np.repeat(np.arange(len(counts.starts) - 1), np.diff(counts.starts))
        self._winners = winners = np.flatnonzero(counts.set_wins)
        offsets = counts.opponent_offsets[winners] if len(counts.opponent_offsets) else 0 * winners
        firsts, self._is_ranked = counts.starts[rows[winners]] + offsets, offsets > 0
        self._set_sizes = (counts.starts[rows[winners] + 1] - firsts + self._is_ranked) * 1.0
        self._suffix_starts, self._winner_suffixes = np.unique(firsts, return_inverse=True)
        suffix_rows = rows[self._suffix_starts]
        self._row_suffixes = suffix_rows.searchsorted(np.arange(len(counts.starts)))
        suffixes = self._suffix_starts.searchsorted(np.arange(len(rows)), "right") - 1
        self._losers = np.flatnonzero(suffixes >= self._row_suffixes[rows])
        self._loser_suffixes = suffixes[self._losers]
        self._nested = np.flatnonzero(suffix_rows[1:] == suffix_rows[:-1]) + 1  # in a longer suffix

        self.size = item_count + len(self._suffix_starts)
        edges = (
            (explicit.losers, explicit.winners),
            (counts.members[self._losers], item_count + self._loser_suffixes),
            (item_count + self._nested, item_count + self._nested - 1),
            (item_count + self._winner_suffixes, counts.members[winners]),
        )
        # Each suffix directly precedes its first member, so that one Gauss-Seidel pass can carry
        # flow along a whole ranking.
        keys = np.append(np.arange(item_count), counts.members[self._suffix_starts] - 0.5)
        nodes = keys.argsort(kind="stable").argsort()
        self.item_nodes: Ints = nodes[:item_count]
        self.losers: Ints = nodes[np.concatenate([sources for sources, _ in edges])]
        self.winners: Ints = nodes[np.concatenate([targets for _, targets in edges])]

    def compute_flows(self, weights: Floats, multipliers: Floats, mle: bool) -> Floats:
        """Compute each edge's flow, given the weights by item and the multipliers by slot."""
        explicit, counts = self._explicit, self._counts
        if mle:
            rates = explicit.compute_mle_rates(weights, multipliers[self._explicit_counts.slots])
        else:
            rates, multipliers = explicit.compute_asr_rates(), np.ones_like(multipliers)
        strengths = weights[counts.members] * multipliers[counts.slots]
        suffixes = accumulate_rows(counts.starts, strengths, True)[self._suffix_starts]
        opponents = suffixes[self._winner_suffixes]
        totals = opponents + strengths[self._winners] * self._is_ranked
        win_rates = compute_set_rate(counts.set_wins[self._winners], totals, self._set_sizes, mle)
        suffix_rates = np.bincount(self._winner_suffixes, win_rates, len(suffixes)).astype(float)
        loss_rates = accumulate_rows(self._row_suffixes, suffix_rates, False)
        return np.concatenate(
            [
                rates * weights[explicit.losers],
                strengths[self._losers] * loss_rates[self._loser_suffixes],
                suffixes[self._nested] * loss_rates[self._nested - 1],
                win_rates * opponents,
            ]
        )

    def find_disconnected_nodes(self) -> Ints:
        """Find the items outside the strongly connected component that has the most items."""
        edges = np.ones(len(self.winners)), (self.losers, self.winners)
        adjacency = sp.csr_array(edges, shape=(self.size, self.size))
        labels = connected_components(adjacency, connection="strong")[1][self.item_nodes]
        return np.flatnonzero(labels != np.bincount(labels, minlength=1).argmax())
