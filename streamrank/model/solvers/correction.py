"""The solver's second stage, for chains that mix too slowly for sweeps alone."""

import numpy as np

from streamrank.common.array_types import Floats
from streamrank.model.compact_chain import CompactChain
from streamrank.model.problem import RankingProblem
from streamrank.model.rates import MAX_ITEM_WEIGHT, MIN_ITEM_WEIGHT, compute_anchor_rate
from streamrank.model.solvers.multilevel import AggregationHierarchy
from streamrank.storage.counts import copy_counts
from streamrank.storage.store import CountStore


class MultilevelCorrection:
    """Recomputes one board's rates at the current weights, and balances it on every level."""

    def __init__(self, store: CountStore, problem: RankingProblem) -> None:
        self._store, self._problem = store, problem
        arrays, size = store.arrays, len(problem.nodes)
        counts = copy_counts(store, problem.boards, problem.nodes, signed=False)
        self._chain = chain = CompactChain(counts, size)
        self._anchored = anchored = bool(problem.priors.all())
        flows = self._compute_flows(arrays.weights[problem.nodes])
        edges = chain.winners, chain.losers
        self._hierarchy = AggregationHierarchy(*edges, flows, chain.size, anchored)

    def correct_weights(self, weights: Floats) -> None:
        """Multiply `weights` in place by the factors that balance the chain."""
        # A sweep updates a ranking's members simultaneously, and alternating it with one cycle can
        # oscillate on a nearly deterministic order.
        for _ in range(2 if self._chain.size > len(weights) else 1):
            factors = self._hierarchy.compute_factors(self._compute_flows(weights))
            weights *= factors[self._chain.item_nodes]
            np.clip(weights, MIN_ITEM_WEIGHT, MAX_ITEM_WEIGHT, out=weights)

    def _compute_flows(self, weights: Floats) -> Floats:
        arrays, problem = self._store.arrays, self._problem
        multipliers = arrays.multipliers[arrays.boards["multipliers"][problem.boards[0]]]
        flows = self._chain.compute_flows(weights, multipliers, problem.mle)
        if not self._anchored:
            return flows
        anchor_rates = compute_anchor_rate(weights, problem.priors, problem.mle)
        anchor_flows = np.zeros((2, self._chain.size))  # auxiliary nodes have no anchor edge
        anchor_flows[:, self._chain.item_nodes] = anchor_rates, anchor_rates * weights
        return np.append(flows, anchor_flows)
