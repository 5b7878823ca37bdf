"""The comparison design: the distinct sets and their comparison counts, without outcomes."""

from functools import cached_property
from typing import Self

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.model.paper.graph import ComparisonGraph, compute_degrees


class ComparisonDesign:
    def __init__(self, members: sp.csr_array, comparisons: Floats) -> None:
        """Wrap `members`, with a row of ones per set, and `comparisons`, a count per set."""
        self.members, self.comparisons = members, comparisons
        self.size: int = members.shape[1]
        self.set_sizes: Ints = np.diff(members.indptr)

    @classmethod
    def from_graph(cls, graph: ComparisonGraph, scale: float = 1.0) -> Self:
        """Merge rows with equal members. `scale` is the number of comparisons per stored count."""
        members = graph.members
        node_hashes = np.random.default_rng(0).integers(2**64, size=graph.size, dtype=np.uint64)
        fingerprints = np.add.reduceat(node_hashes[members.indices], members.indptr[:-1])
        _, first_rows, merged = np.unique(fingerprints, return_index=True, return_inverse=True)
        comparisons = np.bincount(merged, graph.comparisons * scale)
        return cls(members[first_rows], np.asarray(comparisons, float))

    @cached_property
    def degrees(self) -> Floats:
        return compute_degrees(self.members, self.comparisons)

    @property
    def degree_ratio(self) -> float:
        """d_max / d_min."""
        return float(self.degrees.max() / self.degrees.min())

    @property
    def is_pairwise(self) -> bool:
        return bool(self.set_sizes.max() == 2)

    def label_components(self) -> Ints:
        """Return the connected component label of each node."""
        members, size = self.members, self.size
        first_members = np.repeat(members.indices[members.indptr[:-1]], self.set_sizes)
        adjacency = sp.coo_array((members.data, (first_members, members.indices)), (size, size))
        return np.asarray(connected_components(adjacency, directed=False)[1])

    def select_component(self, component: Flags) -> "ComparisonDesign":
        """Return the design of the nodes in the mask `component`."""
        sets = np.flatnonzero(self.members @ component)
        members = self.members[sets][:, np.flatnonzero(component)]
        return ComparisonDesign(members, self.comparisons[sets])

    def find_sparsest_cut(self, order: Ints) -> tuple[Ints, float, float]:
        """Find the prefix or suffix of `order` with the smallest fraction of crossing comparisons.

        Return its nodes, its comparisons with other nodes, and all comparisons that involve it.
        """
        positions, starts = np.argsort(order)[self.members.indices], self.members.indptr[:-1]
        first_counts, last_counts = (
            np.bincount(reduction.reduceat(positions, starts), self.comparisons, self.size)
            for reduction in (np.minimum, np.maximum)
        )
        prefix_counts = first_counts.cumsum()[:-1]
        suffix_counts = last_counts[::-1].cumsum()[-2::-1]
        crossing = np.maximum((first_counts - last_counts).cumsum()[:-1], 0)
        cut = int((crossing / np.minimum(prefix_counts, suffix_counts)).argmin())
        group = order[: cut + 1] if prefix_counts[cut] <= suffix_counts[cut] else order[cut + 1 :]
        return group, float(crossing[cut]), float(min(prefix_counts[cut], suffix_counts[cut]))
