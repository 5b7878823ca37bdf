"""Replays batches through boards: a fitted model, or Elo."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from streamrank.batch.evaluation.results import PredictionScore, sum_scores
from streamrank.batch.evaluation.slates import BoardMembers, SlateBatch, score_slates
from streamrank.batch.evaluation.summary import LogSummary
from streamrank.boards import LocalBoardSet
from streamrank.common.array_types import Floats
from streamrank.events import EventBatch
from streamrank.snapshot import Snapshot
from streamrank.snapshot.calibration import compute_calibration_factor

_TOL = 1e-2  # the resulting error is far below the differences in log-loss
_MAX_ITERATIONS = 5  # per batch after the first, as in the service


class Predictor(Protocol):
    def replay_batch(
        self, chunks: list[EventBatch], slates: SlateBatch | None, is_scored: bool
    ) -> PredictionScore:
        """Predict `chunks` if `is_scored`, and then train on them. `slates` are their slates."""


class BoardPredictor:
    """Predicts from the weights of `boards`, which `update_weights` (default: a solve) updates."""

    def __init__(
        self,
        boards: LocalBoardSet,
        summary: LogSummary,
        update_weights: Callable[[], None] | None = None,
    ) -> None:
        self._boards, self._update_weights = boards, update_weights
        self._is_slate_log, self._has_no_click = summary.is_slate_log, summary.unclicked_count > 0
        self._max_iterations: int | None = None

    def replay_batch(
        self, chunks: list[EventBatch], slates: SlateBatch | None, is_scored: bool
    ) -> PredictionScore:
        slate_score = PredictionScore()
        if is_scored:
            (self._update_weights or self._solve_boards)()
            if slates:
                slate_score = score_slates(slates, *self._predict_slates(slates))
        with self._boards.sort_by_time(is_scored):  # no chunk is predicted from an earlier one
            results = [self._boards.apply_events(events, strict=True) for events in chunks]
        if self._is_slate_log:
            return slate_score
        scores = [PredictionScore(r.log_loss, r.hit_weight, r.predicted_weight) for r in results]
        return sum_scores(scores)

    def _solve_boards(self) -> None:
        self._boards.solve_boards(self._boards.get_changed_names(), _TOL, self._max_iterations)
        self._max_iterations = _MAX_ITERATIONS

    def _predict_slates(self, batch: SlateBatch) -> tuple[Floats, Floats]:
        """Return each member's strength and each slate's no-click probability.

        Fitted weights are read from the store: a snapshot omits hidden items, and Elo has none.
        """
        strengths, no_choice = np.ones(len(batch.items)), np.zeros(len(batch.boards))
        known_boards = set(self._boards.names)
        for name, members in batch.by_board.items():
            if name not in known_boards:
                no_choice[members.slate_indices] = self._has_no_click
                continue
            board = self._boards[name]
            if board.options.is_dynamic:
                snapshot = board.build_snapshot()
                strengths[members.member_indices] = _forecast_strengths(snapshot, batch, members)
                if snapshot.no_choice_score is not None:
                    no_choice[members.slate_indices] = np.exp(snapshot.no_choice_score)
                continue
            arrays, record, nodes = board.store.arrays, board.record, board.get_item_nodes()
            indices = map(board.catalogue.find_index, members.names)
            weights = np.array([1.0 if i is None else arrays.weights[nodes[i]] for i in indices])
            multipliers = arrays.multipliers[record["multipliers"], : max(record["slots"], 1)]
            slot_factors = multipliers.take(batch.slots[members.member_indices], mode="clip")
            strengths[members.member_indices] = weights[members.name_indices] * slot_factors
            if board.options.no_choice:
                no_choice[members.slate_indices] = arrays.weights[record["no_choice_index"]]
        return strengths, no_choice / (no_choice + batch.sum_by_slate(strengths))


def _forecast_strengths(snapshot: Snapshot, batch: SlateBatch, members: BoardMembers) -> Floats:
    """Return the calibrated strength of each of `members`, as in `Snapshot.probabilities`."""
    indices = snapshot.find_all(members.names)[members.name_indices]
    utilities, variances = snapshot.get_item_utilities(indices)
    slates, slots = batch.slates[members.member_indices], batch.slots[members.member_indices]
    mean_variances = np.bincount(slates, variances)[slates] / np.diff(batch.starts)[slates]
    slot_factors = np.take(snapshot.positions or (1.0,), slots, mode="clip")
    return np.asarray(np.exp(utilities * compute_calibration_factor(mean_variances)) * slot_factors)
