"""Multilevel aggregation for slowly mixing chains (Horton and Leutenegger, 1994).

Sweeps move weight only between neighbours, so a long path or a weakly connected cluster converges
slowly. Here strongly connected nodes are merged, level by level, until the chain is small enough to
solve exactly. There is no subtraction, so small flows keep their relative accuracy.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from streamrank.common.array_types import Floats, Ints
from streamrank.common.jit import jit_kernel, jit_no_alloc

_MAX_COARSEST_SIZE = 128


class _LevelGraph(NamedTuple):
    """Distinct edges, sorted by winner."""

    starts: Ints
    winners: Ints
    losers: Ints


class AggregationHierarchy:
    """The aggregation levels of one chain, built once and reused for any flows on its edges."""

    def __init__(self, winners: Ints, losers: Ints, flows: Floats, size: int, anchored: bool):
        """Build the levels for `size` nodes.

        `flows` has a value per edge. If `anchored`, these are followed by each node's flow from the
        anchor, then each node's flow to it. The anchor never joins another node's aggregate.
        """
        self._anchored = anchored
        if anchored:  # the anchor becomes node 0
            nodes, anchor = np.arange(1, size + 1), np.zeros(size, np.int64)
            winners = np.concatenate([winners + 1, nodes, anchor])
            losers, size = np.concatenate([losers + 1, anchor, nodes]), size + 1
        self._graphs: list[_LevelGraph] = []
        self._merged_edges: list[Ints] = []  # maps the finer level's edges to this level's
        self._parents: list[Ints] = []  # maps this level's nodes to the coarser level's
        while True:
            graph, edge_indices = _merge_edges(winners, losers, size)
            flows = _sum_by_group(edge_indices, flows, len(graph.losers))
            self._graphs.append(graph)
            self._merged_edges.append(edge_indices)
            if size <= _MAX_COARSEST_SIZE:
                break
            adjacency = sp.csr_array((flows, graph.losers, graph.starts), shape=(size, size))
            adjacency = adjacency + adjacency.T
            starts, neighbours = adjacency.indptr.astype(int), adjacency.indices.astype(int)
            parents = _aggregate_nodes(starts, neighbours, adjacency.data, anchored)
            self._parents.append(parents)
            winners, losers, size = parents[graph.winners], parents[graph.losers], parents.max() + 1

    def compute_factors(self, flows: Floats) -> Floats:
        """Compute a factor for each node's weight that brings `flows` close to balance."""
        factors = self._balance_level(flows, 0)
        return factors[1:] / float(factors[0]) if self._anchored else factors

    def _balance_level(self, flows: Floats, level: int) -> Floats:
        """Run one V-cycle from `level`, and return the factors of that level's nodes."""
        graph = self._graphs[level]
        flows = _sum_by_group(self._merged_edges[level], flows, len(graph.losers))
        if level == len(self._parents):
            return _solve_by_elimination(graph, flows)
        factors = np.ones(len(graph.starts) - 1)
        outflows = _sum_by_group(graph.losers, flows, len(factors))
        _smooth_factors(graph, flows, outflows, factors)
        coarse_factors = self._balance_level(flows * factors[graph.losers], level + 1)
        factors *= coarse_factors[self._parents[level]]
        _smooth_factors(graph, flows, outflows, factors)
        return factors


def _merge_edges(winners: Ints, losers: Ints, size: int) -> tuple[_LevelGraph, Ints]:
    """Merge parallel edges. Return the graph and each edge's index in it (−1 for a self-loop)."""
    is_edge, edge_indices = winners != losers, np.full(len(winners), -1)
    keys = winners[is_edge].astype(np.int64) * size + losers[is_edge]
    keys, edge_indices[is_edge] = np.unique(keys, return_inverse=True)
    winners, losers = np.divmod(keys, size)
    return _LevelGraph(winners.searchsorted(np.arange(size + 1)), winners, losers), edge_indices


@jit_kernel
def _sum_by_group(groups: Ints, values: Floats, size: int) -> Floats:
    sums = np.zeros(size)
    for index in range(len(groups)):
        if groups[index] >= 0:
            sums[groups[index]] += values[index]
    return sums


@jit_kernel
def _aggregate_nodes(starts: Ints, neighbours: Ints, link_weights: Floats, anchored: bool) -> Ints:
    """Match each node with a strongly linked unmatched neighbour, or join its strongest one."""
    parents = np.full(len(starts) - 1, -1)
    aggregate_count = 0
    if anchored:
        parents[0], aggregate_count = 0, 1
    for node in range(len(parents)):
        if parents[node] >= 0:
            continue
        strongest = unmatched = -1
        for edge in range(starts[node], starts[node + 1]):
            if strongest < 0 or link_weights[edge] > link_weights[strongest]:
                strongest = edge
            is_unmatched = parents[neighbours[edge]] < 0
            if is_unmatched and (unmatched < 0 or link_weights[edge] > link_weights[unmatched]):
                unmatched = edge
        if unmatched >= 0 and link_weights[unmatched] >= link_weights[strongest] / 4:
            parents[node] = parents[neighbours[unmatched]] = aggregate_count
            aggregate_count += 1
        else:
            parents[node] = parents[neighbours[strongest]] if strongest >= 0 else 0
    return parents


@jit_no_alloc
def _smooth_factors(graph: _LevelGraph, flows: Floats, outflows: Floats, factors: Floats) -> None:
    """Apply one symmetric Gauss-Seidel sweep to `factors`."""
    size = len(factors)
    for step in range(2 * size):
        node = step if step < size else 2 * size - 1 - step
        inflow = 0.0
        for edge in range(graph.starts[node], graph.starts[node + 1]):
            inflow += flows[edge] * factors[graph.losers[edge]]
        if inflow > 0 and outflows[node] > 0:
            factors[node] = inflow / outflows[node]


@jit_kernel
def _solve_by_elimination(graph: _LevelGraph, flows: Floats) -> Floats:
    """Solve exactly by state elimination (Grassmann, Taksar and Heyman, 1985)."""
    size = len(graph.starts) - 1
    rates, outflows = np.zeros((size, size)), np.zeros(size)
    for edge in range(len(flows)):
        rates[graph.losers[edge], graph.winners[edge]] = flows[edge]
    for eliminated in range(size - 1, 0, -1):
        for target in range(eliminated):
            outflows[eliminated] += rates[eliminated, target]
        for source in range(eliminated):
            if rates[source, eliminated] > 0 and outflows[eliminated] > 0:
                fraction = rates[source, eliminated] / outflows[eliminated]
                for target in range(eliminated):
                    rates[source, target] += fraction * rates[eliminated, target]
    factors = np.ones(size)
    for node in range(1, size):
        inflow = 0.0
        for source in range(node):
            inflow += factors[source] * rates[source, node]
        if inflow > 0 and outflows[node] > 0:
            factors[node] = min(max(inflow / outflows[node], 1e-50), 1e50)
    return factors
