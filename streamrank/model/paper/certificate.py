"""A bound on the score error of any weights, however slowly the chain mixes.

Route each node's imbalance along a spanning tree, changing the rate of tree edge e by the required
fraction δ_e of its flow. The weights are then exactly those of the changed chain. By the Markov
chain tree theorem, no log ratio of weights differs between the two chains by more than
−Σ log(1 − δ_e).
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree

from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_kernel
from streamrank.model.paper.graph import ComparisonGraph
from streamrank.model.rates import MAX_ITEM_WEIGHT, MIN_ITEM_WEIGHT

MAX_ERROR = float(np.log(MAX_ITEM_WEIGHT) - np.log(MIN_ITEM_WEIGHT))  # the whole range of scores
_ROUNDING_ERROR = 4 * np.finfo(float).eps
_MIN_FLOW = np.finfo(float).tiny


class ErrorCertificate:
    """A bound that holds for all weights, and is tightest near those that it was built for."""

    def __init__(self, graph: ComparisonGraph, weights: Floats) -> None:
        """Build the spanning tree of largest flows. `graph` must be strongly connected."""
        self._graph, rates = graph, graph.rates
        flows = np.maximum(rates.data * np.repeat(weights, np.diff(rates.indptr)), _MIN_FLOW)
        costs = sp.csr_array((1 / flows, rates.indices, rates.indptr), shape=rates.shape)
        # The root has the largest flow, so its rounding error is never routed over a small edge.
        root = (weights * graph.outflows).argmax()
        order, parents = breadth_first_order(minimum_spanning_tree(costs), root, directed=False)
        self._children, self._parents = order[:0:-1].copy(), parents[order[:0:-1]]
        self._rates_to_parent = rates[self._children, self._parents]
        self._rates_to_child = rates[self._parents, self._children]
        self._incoming = rates.T

    def compute_bound(self, weights: Floats) -> float:
        """Compute the bound; MAX_ERROR if an edge's flow is below the imbalance routed over it."""
        inflows, outflows = self._incoming @ weights, weights * self._graph.outflows
        children, parents = self._children, self._parents
        imbalances = np.abs(_sum_subtrees(inflows - outflows, children, parents))
        rounding_errors = _ROUNDING_ERROR * _sum_subtrees(inflows + outflows, children, parents)
        upward_flows = self._rates_to_parent * weights[children]
        flows = np.maximum(upward_flows, self._rates_to_child * weights[parents])
        with np.errstate(all="ignore"):  # such an edge gives NaN or infinity
            fractions = (imbalances + rounding_errors) / flows
            return float(np.fmin(-np.log1p(-fractions).sum(), MAX_ERROR))


@jit_kernel
def _sum_subtrees(values: Floats, children: Ints, parents: Ints) -> Floats:
    """Sum `values` over each child's subtree. `children` are leaves first. Overwrites `values`."""
    sums = np.empty(len(children))
    for index in range(len(children)):
        sums[index] = values[children[index]]
        values[parents[index]] += sums[index]
    return sums
