"""The counting baselines for slates: uniform, popularity and two click-through rates (CTR)."""

import math

import numpy as np

from streamrank.batch.evaluation.grid import POPULARITY, POSITION_CTR, UNIFORM
from streamrank.batch.evaluation.results import PredictionScore
from streamrank.batch.evaluation.slates import SlateBatch, score_slates
from streamrank.common.array_types import Floats, Ints
from streamrank.config.model_options import parse_duration
from streamrank.events import EventBatch
from streamrank.storage.rows import grow_array


class _DecayedCounts:
    """Sums by key. An unknown key has 0."""

    def __init__(self) -> None:
        self._sums = np.zeros(0)

    def get_sums(self, keys: Ints) -> Floats:
        self._sums = grow_array(self._sums, int(keys.max()) + 1)
        return self._sums[keys].clip(0)  # an unmatched retraction can make a sum negative

    def add_values(self, keys: Ints, values: Floats, decay: float) -> None:
        """Multiply all sums by `decay`, and then add `values`."""
        self._sums = grow_array(self._sums, int(keys.max()) + 1)
        if decay != 1:
            self._sums *= decay
        np.add.at(self._sums, keys, values)


class ClickBaseline:
    """Predicts a batch of slates from the click counts before it.

    Args:
        method: UNIFORM, POPULARITY, CTR or POSITION_CTR.
        has_no_click: Whether the log has slates without a click.
        half_life: The half-life of all counts, or None.
        smoothing: Each item's pseudo-clicks. For a CTR they are at the board's mean rate.
        slot_smoothing: Each slot's pseudo-clicks, at the board's mean rate.
        no_click: "constant" predicts the board's no-click frequency for every slate. "scaled"
            raises it to the ratio of the slate's expected clicks to the board's mean per slate.
    """

    def __init__(
        self,
        method: str,
        has_no_click: bool,
        half_life: str | None,
        smoothing: float = 1.0,
        slot_smoothing: float = 1.0,
        no_click: str = "constant",
    ) -> None:
        self._method, self._has_no_click, self._no_click = method, has_no_click, no_click
        self._smoothing, self._slot_smoothing = smoothing, slot_smoothing
        self._half_life = parse_duration(half_life) if half_life else None
        self._newest_time = -math.inf
        self._item_clicks, self._item_exposures = _DecayedCounts(), _DecayedCounts()
        self._slot_clicks, self._slot_impressions = _DecayedCounts(), _DecayedCounts()
        self._board_clicks, self._board_impressions = _DecayedCounts(), _DecayedCounts()
        self._board_slates, self._board_no_clicks = _DecayedCounts(), _DecayedCounts()

    def replay_batch(
        self, chunks: list[EventBatch], slates: SlateBatch | None, is_scored: bool
    ) -> PredictionScore:
        if slates is None:
            return PredictionScore()
        score = score_slates(slates, *self._predict_slates(slates)) if is_scored else None
        self._count_slates(slates)
        return score or PredictionScore()

    def _predict_slates(self, batch: SlateBatch) -> tuple[Floats, Floats]:
        mean_rates = self._compute_mean_rates(batch)
        strengths = self._item_clicks.get_sums(batch.items) + self._smoothing
        if self._method == UNIFORM:
            strengths = mean_rates
        elif self._method != POPULARITY:
            strengths /= self._item_exposures.get_sums(batch.items) + self._smoothing / mean_rates
            strengths *= self._compute_slot_factors(batch, mean_rates)
        if not self._has_no_click:
            return strengths, np.zeros(len(batch.boards))
        clicks = self._board_clicks.get_sums(batch.boards) + 0.5
        no_clicks = self._board_no_clicks.get_sums(batch.boards) + 0.5
        no_click = no_clicks / (no_clicks + clicks)
        if self._no_click == "scaled":
            mean_clicks = clicks / (self._board_slates.get_sums(batch.boards) + 1)
            no_click **= batch.sum_by_slate(strengths) / mean_clicks
        return strengths, no_click

    def _compute_mean_rates(self, batch: SlateBatch) -> Floats:
        """Compute the clicks per impression of each member's board."""
        clicks = self._board_clicks.get_sums(batch.boards) + 0.5
        return (clicks / (self._board_impressions.get_sums(batch.boards) + 1))[batch.slates]

    def _compute_slot_factors(self, batch: SlateBatch, mean_rates: Floats) -> Floats | float:
        """Compute the CTR of each member's slot, relative to `mean_rates`."""
        if self._method != POSITION_CTR:
            return 1.0
        expected_clicks = self._slot_impressions.get_sums(batch.slot_keys) * mean_rates
        clicks = self._slot_clicks.get_sums(batch.slot_keys)
        return (clicks + self._slot_smoothing) / (expected_clicks + self._slot_smoothing)

    def _count_slates(self, batch: SlateBatch) -> None:
        weights, decay = batch.weights, 1.0
        if self._half_life:
            newest_time = max(self._newest_time, float(batch.times.max()))
            decay = 2 ** ((self._newest_time - newest_time) / self._half_life)
            weights = weights * 2 ** ((batch.times - newest_time) / self._half_life)
            self._newest_time = newest_time
        impressions = weights[batch.slates]
        clicks = impressions * batch.is_clicked
        slate_clicks = batch.sum_by_slate(clicks)
        self._board_slates.add_values(batch.boards, weights, decay)
        self._board_clicks.add_values(batch.boards, slate_clicks, decay)
        self._board_no_clicks.add_values(batch.boards, weights * (slate_clicks == 0), decay)
        self._board_impressions.add_values(batch.boards, weights * np.diff(batch.starts), decay)
        if self._method == POSITION_CTR:
            self._slot_clicks.add_values(batch.slot_keys, clicks, decay)
            self._slot_impressions.add_values(batch.slot_keys, impressions, decay)
            impressions *= self._compute_slot_factors(batch, self._compute_mean_rates(batch))
        self._item_clicks.add_values(batch.items, clicks, decay)
        self._item_exposures.add_values(batch.items, impressions, decay)
