"""A multilevel correction for slowly mixing boards, from each item's largest pair counts.

Sweeps converge slowly on pairs with very large counts and on long paths. The coordinator cannot
hold the whole graph, but it can hold these edges: with every other flow fixed, they form a sparse
chain that can be balanced on all levels. The fixed point does not depend on the choice of edges.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.model.rates import compute_pair_rate
from streamrank.model.solvers.multilevel import AggregationHierarchy
from streamrank.storage.counts import Counts

_EDGES_PER_ITEM = 3  # per shard, among the item's wins and again among its losses
_ROUNDING_ERROR = 1e-15


class PairEdges(NamedTuple):
    """Pairs with their win counts, in true units."""

    winners: Ints
    losers: Ints
    wins: Floats


def select_largest_edges(counts: Counts, scale: float) -> PairEdges:
    """Select a shard's plain pairs with the largest counts among each item's wins or losses."""
    mask = np.zeros(len(counts.winners), np.bool_)
    for items in (counts.winners, counts.losers):
        order = np.lexsort((-counts.pair_wins, items))
        ranks = np.arange(len(order)) - items[order].searchsorted(items[order])
        mask[order[ranks < _EDGES_PER_ITEM]] = True
    return PairEdges(counts.winners[mask], counts.losers[mask], counts.pair_wins[mask] * scale)


class SparseCorrection:
    """Balances the sparse chain of all shards' selected edges."""

    def __init__(self, edges: Sequence[PairEdges], mle: bool) -> None:
        self._edges, self._mle = PairEdges(*map(np.concatenate, zip(*edges, strict=True))), mle
        self._hierarchy: AggregationHierarchy | None = None

    def compute_factors(self, weights: Floats, inflows: Floats, outflows: Floats) -> Floats:
        """Compute the factors for `weights`, given each node's total inflow and outflow."""
        winners, losers, wins = self._edges
        size = len(weights)
        strengths = weights[winners] + weights[losers]
        flows = compute_pair_rate(wins * weights[losers], strengths, self._mle)
        # The hierarchy's anchor represents all remaining flow: the other sets, and the prior.
        other_inflows = inflows - np.bincount(winners, flows, size)
        other_outflows = outflows - np.bincount(losers, flows, size)
        min_flows = np.minimum(other_inflows, other_outflows)
        margin = np.maximum(_ROUNDING_ERROR * outflows - min_flows, 0)
        flows = np.concatenate([flows, other_inflows + margin, other_outflows + margin])
        if self._hierarchy is None:
            self._hierarchy = AggregationHierarchy(winners, losers, flows, size, anchored=True)
        return self._hierarchy.compute_factors(flows)
