"""The order of a snapshot's items, and their rows."""

from functools import cached_property

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.common.order import Order
from streamrank.snapshot.data import SnapshotData
from streamrank.snapshot.records import Z95, Row


class RankingQueries(SnapshotData):
    """Weights, ranks and rank intervals, computed on demand."""

    def __getitem__(self, item: str | int) -> Row:
        index = self.get_index(item)
        return self.build_rows(np.array([index]), self.ranks[[index]])[0]

    @cached_property
    def log_total(self) -> float:
        """The normaliser: weight = exp(score − log_total)."""
        if not len(self):
            return 0.0
        max_score = self.scores.max()
        return float(max_score + np.log(np.exp(self.scores - max_score).sum()))

    @cached_property
    def weights(self) -> Floats:
        """Weights that sum to 1."""
        weights = np.exp(self.scores - self.log_total)
        weights.flags.writeable = False
        return weights

    @cached_property
    def ranks(self) -> Ints:
        """Each item's rank: 1 for the highest score, as in `top`."""
        ranks = np.empty(len(self), np.int64)
        ranks[self.find_top_indices(len(self))] = np.arange(1, len(self) + 1)
        ranks.flags.writeable = False
        return ranks

    def find_top_indices(self, k: int, by: Order = "score") -> Ints:
        """Return the indices of the first `k` items in order `by`, without sorting the others."""
        if by not in ("score", "lower"):
            raise ValueError(f'by must be "score" or "lower", not {by!r}')
        if k < 0:
            raise ValueError(f"k must be 0 or more, not {k}")
        sort_keys = self.scores if by == "score" else self._bounds[0]
        if 0 < k < len(self):
            selected = np.flatnonzero(sort_keys >= np.partition(sort_keys, -k)[-k])
        else:
            selected = np.arange(len(self) if k else 0)
        return selected[np.argsort(-sort_keys[selected], kind="stable")[:k]]

    def top(self, k: int | None = 10, by: Order = "score") -> list[Row]:
        """Return the best rows, in order.

        Args:
            k: The number of rows, or None for all.
            by: "score", or "lower" to order by the lower 95% bound of the score.

        Raises:
            ValueError: `k` is negative, or `by` is another value.
        """
        indices = self.find_top_indices(len(self) if k is None else k, by)
        return self.build_rows(indices, np.arange(1, len(indices) + 1))

    def build_rows(self, indices: Ints, ranks: Ints) -> list[Row]:
        """Build the rows at `indices`, with the given `ranks`."""
        scores, intervals = self.scores[indices], self.rank_intervals(indices)
        columns = (
            self.get_names(indices),
            ranks.tolist(),
            np.exp(scores - self.log_total).tolist(),
            scores.tolist(),
            [None if se != se else se for se in self.se[indices].tolist()],
            [int(n) if n.is_integer() else n for n in self.comparisons[indices].tolist()],
            self.component[indices].tolist(),
            *([rank or None for rank in column] for column in intervals.T.tolist()),
        )
        return list(map(Row._make, zip(*columns, strict=True)))

    def rank_intervals(self, indices: Ints | None = None) -> Ints:
        """Compute the best and worst rank of the items at `indices` (default: all).

        One item ranks above another if their 95% intervals do not overlap. The result has shape
        (n, 2), and an item's row is (0, 0) until its `se` is computed.
        """
        selected = slice(None) if indices is None else indices
        has_se = ~np.isnan(self.se[selected])
        if not has_se.any():
            return np.zeros((len(has_se), 2), np.int64)
        lower, upper = self._bounds
        selected_lower, selected_upper = lower[selected], upper[selected]
        sorted_lower, sorted_upper = vars(self).get("_sorted_bounds") or (
            np.sort(lower[lower > selected_upper.min()]),
            np.sort(upper[upper >= selected_lower.min()]),
        )
        best = 1 + len(sorted_lower) - sorted_lower.searchsorted(selected_upper, side="right")
        worst = len(sorted_upper) - sorted_upper.searchsorted(selected_lower)
        return np.column_stack([best * has_se, worst * has_se])

    @cached_property
    def _bounds(self) -> tuple[Floats, Floats]:
        if self.anchor:  # an anchor changes no rank and no rank range
            return self.unanchored._bounds
        # An item whose `se` is NaN is new, so it gets the largest `se`, or that of the prior.
        prior_se = np.sqrt(2 / self.prior) if self.prior else 0.0
        max_se = np.fmax.reduce(self.se, initial=prior_se)
        margins = Z95 * np.where(np.isnan(self.se), max_se, self.se)
        return self.scores - margins, self.scores + margins
