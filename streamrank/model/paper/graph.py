"""The comparison graph in the paper's terms: sets, degrees and rates."""

from functools import cached_property

import numpy as np
import scipy.sparse as sp

from streamrank.common.array_types import Floats
from streamrank.model.chain import MarkovChain
from streamrank.model.rates import compute_asr_rate
from streamrank.storage.counts import Counts
from streamrank.storage.rankings import expand_rankings


def compute_degrees(members: sp.csr_array, comparisons: Floats) -> Floats:
    """Compute the degrees d: each comparison in a set S adds 1/|S| to every member's."""
    return np.asarray(compute_asr_rate(comparisons, np.diff(members.indptr)) @ members)


class ComparisonGraph:
    """The counts of `item_count` items. With a prior, the anchor is an additional, last node."""

    def __init__(self, counts: Counts, item_count: int, prior: float = 0.0) -> None:
        self.item_count, self.anchored = item_count, bool(prior)
        self.size, counts = item_count + self.anchored, expand_rankings(counts)
        if prior:
            nodes, anchor = np.arange(item_count), np.full(item_count, item_count)
            counts = counts._replace(
                winners=np.concatenate([counts.winners, nodes, anchor]),
                losers=np.concatenate([counts.losers, anchor, nodes]),
                pair_wins=np.concatenate([counts.pair_wins, np.full(2 * item_count, prior)]),
            )
        self.counts = counts

    @cached_property
    def wins(self) -> sp.csr_array:
        """A row per set, with an entry for every member. A pair may have several rows."""
        counts, pair_count = self.counts, len(self.counts.winners)
        pair_members = np.column_stack([counts.winners, counts.losers]).ravel()
        pair_wins = np.column_stack([counts.pair_wins, np.zeros(pair_count)]).ravel()
        starts = np.concatenate([np.arange(0, 2 * pair_count, 2), 2 * pair_count + counts.starts])
        members = np.concatenate([pair_members, counts.members])
        wins = np.concatenate([pair_wins, counts.set_wins])
        return sp.csr_array((wins, members, starts), shape=(len(starts) - 1, self.size))

    @cached_property
    def members(self) -> sp.csr_array:
        """The same rows, with 1 for every member."""
        wins = self.wins
        return sp.csr_array((np.ones(wins.nnz), wins.indices, wins.indptr), shape=wins.shape)

    @cached_property
    def set_sizes(self) -> Floats:
        return np.asarray(np.diff(self.wins.indptr), float)

    @cached_property
    def comparisons(self) -> Floats:
        """Each row's number of comparisons."""
        return np.asarray(self.wins @ np.ones(self.size))

    @cached_property
    def degrees(self) -> Floats:
        return compute_degrees(self.members, self.comparisons)

    @cached_property
    def rates(self) -> sp.csr_array:
        """d_i · P̂_ij off the diagonal, with a row per loser and a column per winner."""
        chain = MarkovChain(self.counts, self.size)
        return chain.build_matrix(chain.compute_asr_rates())

    @cached_property
    def outflows(self) -> Floats:
        return np.asarray(self.rates @ np.ones(self.size))

    @property
    def is_pairwise(self) -> bool:
        return bool((np.diff(self.counts.starts) == 2).all())
