"""Expansion of rankings to sets, for algorithms that are defined on sets."""

import numpy as np

from streamrank.common.errors import StreamrankError
from streamrank.storage.counts import Counts, find_ranking_rows

MAX_EXPANDED_PAIRS = 10_000_000  # of one row: a full ranking of 4,472 items


def expand_rankings(counts: Counts) -> Counts:
    """Replace each ranking with one set per choice. The result is quadratic in their lengths."""
    _check_pair_counts(counts)
    is_ranking_row = find_ranking_rows(counts)
    if not is_ranking_row.any():
        return counts
    rows = np.repeat(np.arange(len(is_ranking_row)), np.diff(counts.starts))
    indices, is_ranked = np.arange(len(rows)), is_ranking_row[rows]
    # Each output set is one first member, followed by a suffix of that member's row.
    firsts = np.flatnonzero(
        np.where(is_ranked, counts.set_wins != 0, indices == counts.starts[rows])
    )
    rows, is_ranked = rows[firsts], is_ranked[firsts]
    suffix_starts = counts.starts[rows] + np.maximum(counts.opponent_offsets[firsts], 1)
    sizes = counts.starts[rows + 1] - suffix_starts + 1
    starts = np.append(0, sizes.cumsum())
    indices = np.repeat(suffix_starts - 1 - starts[:-1], sizes) + np.arange(starts[-1])
    indices[starts[:-1]] = firsts
    wins = np.where(np.repeat(is_ranked, sizes), 0.0, counts.set_wins[indices])
    wins[starts[:-1]] = counts.set_wins[firsts]
    return Counts(*counts[:3], starts, counts.members[indices], counts.slots[indices], wins)


def _check_pair_counts(counts: Counts) -> None:
    """Raise StreamrankError if a row implies more than MAX_EXPANDED_PAIRS loser→winner pairs."""
    sizes, offsets = np.diff(counts.starts), counts.opponent_offsets
    if sizes.max(initial=0) ** 2 <= MAX_EXPANDED_PAIRS:
        return
    opponent_counts = np.repeat(sizes, sizes) - (np.maximum(offsets, 1) if len(offsets) else 1)
    pair_count = np.add.reduceat(opponent_counts * (counts.set_wins != 0), counts.starts[:-1]).max()
    if pair_count > MAX_EXPANDED_PAIRS:
        raise StreamrankError(
            f"a ranking or tie implies {pair_count:,} loser→winner pairs, but diagnose and"
            f" solvers other than accelerated support at most {MAX_EXPANDED_PAIRS:,}"
        )
