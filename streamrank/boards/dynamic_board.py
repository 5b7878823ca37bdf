"""A board with `half_life = "auto"`. Its scores come from the forecast model, and need no solve.

The store still keeps its counts, without decay. They give the items, components and comparisons,
and let the board be switched to another `half_life`.
"""

import math
from dataclasses import replace

import numpy as np

from streamrank.boards.board import Board
from streamrank.boards.forecaster import Forecaster, compute_initial_variance
from streamrank.common.array_types import Ints
from streamrank.config.model_options import ModelOptions
from streamrank.model.forecast import state
from streamrank.model.uncertainty import CovarianceInput, Uncertainty
from streamrank.snapshot import Convergence, Snapshot
from streamrank.storage.counts import allocate_counts, slice_counts
from streamrank.storage.store import CountStore

_EXACT = Convergence(True, 0, 0.0, 0.0)


class DynamicBoard(Board):
    def __init__(
        self, store: CountStore, name: str, options: ModelOptions, forecaster: Forecaster
    ) -> None:
        super().__init__(store, name, options)
        self._forecaster = forecaster

    def mark_solved(self) -> None:
        self._forecaster.journal.replay_if_stale()
        self.convergence, self.trace, self.record["pending_batch"] = _EXACT, (), 0

    def build_covariance_input(self) -> tuple[Ints, CovarianceInput]:
        """Return an input without nodes, since `build_snapshot` computes the standard errors."""
        counts, flags = slice_counts(allocate_counts(0, 0, 0), 0, 0), np.zeros(0, np.bool_)
        inputs = CovarianceInput(counts, 1.0, np.zeros(0), np.ones(1), flags, 1.0, True, flags)
        return np.zeros(0, np.uint32), inputs

    def set_uncertainty(self, nodes: Ints, uncertainty: Uncertainty) -> None:
        """Ignore `uncertainty`, which is empty."""

    def build_snapshot(self) -> Snapshot:
        snapshot, options, forecaster = super().build_snapshot(), self.options, self._forecaster
        items = self.get_item_nodes()[snapshot.slots]
        scores, se, variances, offsets = forecaster.compute_columns(self.index, items)
        weights = forecaster.arrays.blends[self.index, state.WEIGHTS].tolist()
        has_errors = options.features or options.tie_model == "davidson"
        errors = forecaster.compute_weight_errors(self.index).tolist() if has_errors else []
        coefficients = {}
        for term, (name, coefficient) in enumerate(
            snapshot.coefficients.items(), state.FEATURE_TERMS
        ):
            has_varied = bool(forecaster.arrays.blends[self.index, state.SQUARED_RANGES, term])
            error = errors[term] if has_varied and math.isfinite(errors[term]) else None
            coefficients[name] = replace(
                coefficient, value=weights[term], se=error, identified=has_varied
            )
        positions, first_slot_value = None, 0.0
        if (slot_row := forecaster.arrays.settings["slot_row"][self.index]) >= 0:
            slot_count = max(forecaster.arrays.boards["slot_count"][self.index], 1)
            values = forecaster.arrays.slots[slot_row, :slot_count, state.LEVEL_COUNT, state.VALUE]
            first_slot_value = float(values[0])
            positions = tuple(np.exp((values - first_slot_value).clip(-200, 200)).tolist())
        no_choice_score = weights[state.NO_CHOICE_TERM] - first_slot_value
        is_davidson = options.tie_model == "davidson"
        return replace(
            snapshot,
            scores=scores,
            se=se,
            variances=variances,
            item_offsets=offsets,
            new_item_variance=compute_initial_variance(options),
            positions=positions,
            position_se=None,
            no_choice_score=no_choice_score if options.no_choice else None,
            coefficients=coefficients,
            tie_score=weights[state.TIE_TERM] if is_davidson else None,
            tie_se=errors[state.TIE_TERM] if is_davidson else None,
            covariance=None,
        )
