"""The queries that select what to show or compare next."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from streamrank.common.array_types import Floats
from streamrank.snapshot.data import SnapshotData
from streamrank.snapshot.sampling import (
    compute_click_rates,
    compute_prior_variance,
    estimate_variances,
)
from streamrank.snapshot.suggestions import suggest_pairs


class ExplorationQueries(SnapshotData):
    """Thompson sampling, and the most informative pairs."""

    def sample(
        self,
        candidates: Iterable[str | int],
        k: int = 10,
        seed: int | np.random.Generator | None = None,
    ) -> list[str]:
        """Select up to `k` ids by Thompson sampling, in descending order of sampled score.

        Args:
            candidates: Item ids. Hidden and repeated ids are skipped, and an unseen id is sampled
                from the prior.
            k: The maximum number of ids.
            seed: The seed or generator of the random numbers. None gives a new sample per call.

        Raises:
            ValueError: `candidates` is a string, or `k` or `seed` is negative.
        """
        if isinstance(candidates, str | bytes):
            raise ValueError(f"candidates must be a list of ids, not the string {candidates!r}")
        if k < 0:
            raise ValueError(f"k must be 0 or more, not {k}")
        names = [name for name in dict.fromkeys(map(str, candidates)) if not self.is_hidden(name)]
        indices = self.find_all(names)
        known = indices[is_known := indices >= 0]
        fitted, means = self.unanchored, np.zeros(len(names))
        variances = np.full(len(names), compute_prior_variance(self.prior))
        means[is_known], variances[is_known] = fitted.scores[known], fitted._variances[known]
        sampled_scores = np.random.default_rng(seed).normal(means, np.sqrt(variances))
        return [names[index] for index in np.argsort(-sampled_scores)[:k].tolist()]

    @cached_property
    def _variances(self) -> Floats:
        click_rates = None
        if self.no_choice_score is not None:
            utilities = self.scores + np.log(max(self.positions or [1.0]))
            click_rates = compute_click_rates(utilities, self.no_choice_score)
        return estimate_variances(self.se, self.comparisons, click_rates, self.prior)

    def suggest(self, k: int = 10, top: int | None = None) -> list[tuple[str, str]]:
        """Return the most informative pairs of item ids to compare next.

        Args:
            k: The maximum number of pairs.
            top: Optimize the first `top` ranks, instead of the whole ranking.

        Raises:
            ValueError: `k` is negative, or `top` is less than 1.
        """
        if k < 0 or (top is not None and top < 1):
            raise ValueError(f"k must be 0 or more and top 1 or more, not {k} and {top}")
        # Where `se` is NaN, assume an information of 0.2 per comparison.
        default_variances = 1 / (self.comparisons / 5 + 1 / compute_prior_variance(self.prior))
        variances = np.where(np.isnan(se := self.unanchored.se), default_variances, se**2)
        pairs = suggest_pairs(self.scores, variances, self.component, k, top)
        return list(zip(self.get_names(pairs[:, 0]), self.get_names(pairs[:, 1]), strict=True))
