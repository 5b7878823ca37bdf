"""The paper's four algorithms. Each yields the weights after every iteration, up to a factor.

Three are the power method on the same rates, and differ only in what each row is divided by.
"""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp

from streamrank.common.array_types import Floats
from streamrank.common.errors import OptionError
from streamrank.model.paper.graph import ComparisonGraph

# LSR's chain can be periodic, or nearly so. This self-loop probability prevents oscillation.
LSR_DAMPING = 0.1


def build_transition_matrix(graph: ComparisonGraph, divisors: Floats) -> sp.csr_array:
    """Divide each row of rates by its divisor, and add self-loops so that rows sum to 1."""
    self_loops = np.maximum(1 - graph.outflows / divisors, 0)
    return sp.csr_array(sp.diags_array(1 / divisors) @ graph.rates + sp.diags_array(self_loops))


def compute_rc_divisors(graph: ComparisonGraph) -> Floats:
    """Return d_max for every item."""
    return _repeat_divisor(graph, graph.degrees[: graph.item_count].max())


def compute_lsr_divisors(graph: ComparisonGraph, damping: float = 0.0) -> Floats:
    """Return 1/ε for every item, with ε the largest that leaves the diagonal non-negative."""
    return _repeat_divisor(graph, graph.outflows[: graph.item_count].max() / (1 - damping))


def _repeat_divisor(graph: ComparisonGraph, divisor: float) -> Floats:
    # The anchor is adjacent to every item. Its degree as divisor would slow the baselines n-fold.
    return np.append(np.full(graph.item_count, divisor), graph.degrees[graph.item_count :])


def _iterate_chain(graph: ComparisonGraph, divisors: Floats, weights: Floats) -> Iterator[Floats]:
    transposed = build_transition_matrix(graph, divisors).T.tocsr()
    distribution = weights * divisors / (weights @ divisors)
    while True:
        distribution = transposed @ distribution
        yield distribution / divisors


def iterate_power_method(graph: ComparisonGraph, weights: Floats) -> Iterator[Floats]:
    """Iterate Algorithm 1: π ← P̂ᵀπ, and w = π/d. The paper's uniform π is the start w = 1/d."""
    return _iterate_chain(graph, graph.degrees, weights)


def iterate_rank_centrality(graph: ComparisonGraph, weights: Floats) -> Iterator[Floats]:
    """Iterate Negahban, Oh and Shah's chain. Raise OptionError unless all sets are pairs."""
    if not graph.is_pairwise:
        raise OptionError(
            f'solver "rc" is for pairs only, and there is a set of {graph.set_sizes.max():.0f}:'
            ' use "lsr", which takes sets of any size'
        )
    return _iterate_chain(graph, compute_rc_divisors(graph), weights)


def iterate_luce_spectral(
    graph: ComparisonGraph, weights: Floats, damping: float = LSR_DAMPING
) -> Iterator[Floats]:
    """Iterate Maystre and Grossglauser's chain, for sets of any size."""
    return _iterate_chain(graph, compute_lsr_divisors(graph, damping), weights)


def iterate_message_passing(graph: ComparisonGraph, weights: Floats) -> Iterator[Floats]:
    """Iterate Algorithm 2. The weights are the items' messages."""
    rates = (sp.diags_array(1 / graph.set_sizes) @ graph.wins).T.tocsr()
    while True:
        set_messages = graph.members @ weights
        weights = rates @ set_messages / graph.degrees
        yield weights


ALGORITHMS: dict[str, Callable[[ComparisonGraph, Floats], Iterator[Floats]]] = {
    "power": iterate_power_method,
    "rc": iterate_rank_centrality,
    "lsr": iterate_luce_spectral,
    "message-passing": iterate_message_passing,
}
