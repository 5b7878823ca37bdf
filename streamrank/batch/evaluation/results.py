"""The metrics of an evaluation, and their comparison between candidates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

MODEL, ELO, GLICKO = "streamrank", "elo", "glicko2"


class PredictionScore(NamedTuple):
    """Weighted sums of the metrics of some predictions."""

    loss: float = 0.0
    correct: float = 0.0
    weight: float = 0.0
    reciprocal_rank: float = 0.0
    normalized_gain: float = 0.0
    ranked_weight: float = 0.0  # of the slates that have a click and two or more items

    @property
    def log_loss(self) -> float:
        return _compute_mean(self.loss, self.weight)

    @property
    def accuracy(self) -> float:
        return _compute_mean(self.correct, self.weight)

    @property
    def mrr(self) -> float:
        return _compute_mean(self.reciprocal_rank, self.ranked_weight)

    @property
    def ndcg(self) -> float:
        return _compute_mean(self.normalized_gain, self.ranked_weight)


def _compute_mean(total: float, weight: float) -> float:
    return total / weight if weight else math.nan


def sum_scores(scores: list[PredictionScore]) -> PredictionScore:
    return PredictionScore(*map(math.fsum, zip(*scores, strict=True)))


@dataclass(frozen=True)
class CandidateResult:
    """The scores of one `method` with one combination of `settings`, by batch."""

    method: str
    settings: Mapping[str, Any]
    tuning_batches: list[PredictionScore] = field(default_factory=list)
    test_batches: list[PredictionScore] = field(default_factory=list)

    @property
    def tuning(self) -> PredictionScore:
        return sum_scores(self.tuning_batches)

    @property
    def test(self) -> PredictionScore:
        return sum_scores(self.test_batches)

    def compare_test_loss(self, other: "CandidateResult") -> tuple[float, float]:
        """Return this test log-loss minus that of `other`, and the paired standard error.

        The error is clustered by batch, which allows for dependence between adjacent events. It is
        NaN with fewer than two batches.
        """
        difference = self.test.log_loss - other.test.log_loss
        pairs = zip(self.test_batches, other.test_batches, strict=True)
        residuals = [a.loss - b.loss - difference * a.weight for a, b in pairs if a.weight]
        if len(residuals) < 2:
            return difference, math.nan
        return difference, math.sqrt(len(residuals) * np.var(residuals, ddof=1)) / self.test.weight


@dataclass(frozen=True)
class EvaluationReport:
    """Each method's results, in ascending order of tuning log-loss. The first is selected."""

    results: Mapping[str, list[CandidateResult]]
    recommended_options: Mapping[str, Any]  # the model options of the selected candidate
    is_slate_log: bool
    event_count: int
    batch_size: int
    out_of_order: int  # events with a `ts` before an earlier event's; many of them bias the replay
