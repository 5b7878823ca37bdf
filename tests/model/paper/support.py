"""Comparisons that follow the model exactly, and the paper's chains as dense matrices."""

import numpy as np


def make_exact_events(sets, weights, comparisons=1.0):
    """Split each set's `comparisons` among its members in the model's proportions."""
    return [
        {
            "items": [str(i) for i in members],
            "winner": str(winner),
            "weight": comparisons * weights[winner] / sum(weights[i] for i in members),
        }
        for members in sets
        for winner in members
    ]


def make_uniform_events(sets, comparisons=1.0):
    """Make the exact events of `sets` of integer items that all have equal weights."""
    return make_exact_events(sets, np.ones(np.max(sets) + 1), comparisons)


def sample_connected_sets(rng, item_count, set_size):
    """Sample distinct sets of one size: a ring, for connectivity, and as many random ones."""
    ring = [(np.arange(set_size) + i) % item_count for i in range(item_count)]
    others = [rng.choice(item_count, set_size, replace=False) for _ in range(item_count)]
    return sorted({tuple(sorted(members.tolist())) for members in ring + others})


def build_dense_chains(sets, weights):
    """Build P, P_RC and LSR's chain, and count the sets that contain each item."""
    sums, set_counts = np.zeros((len(weights), len(weights))), np.zeros(len(weights))
    for members in map(list, sets):
        sums[np.ix_(members, members)] += weights[members] / weights[members].sum()
        set_counts[members] += 1
    generator, identity = sums - np.diag(set_counts), np.eye(len(weights))
    lsr = identity + generator / -generator.diagonal().min()
    return sums / set_counts[:, None], identity + generator / set_counts.max(), lsr, set_counts


def compute_gap(matrix):
    return 1 - np.sort(np.abs(np.linalg.eigvals(matrix)))[-2]
