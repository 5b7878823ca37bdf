"""Owns the forecast state of the boards with `half_life = "auto"`."""

import math

import numpy as np

from streamrank.boards.admission import IngestBatch
from streamrank.boards.forecast_events import ForecastEvents, collect_events, concatenate_events
from streamrank.boards.forecast_journal import ForecastJournal
from streamrank.boards.forecast_scoring import create_item_cache, score_events
from streamrank.common.array_types import Floats, Ints
from streamrank.config.model_options import ModelOptions
from streamrank.model.forecast import state
from streamrank.model.forecast.blend import factorize_information
from streamrank.model.forecast.state import LEVEL_COUNT, ForecastArrays
from streamrank.model.forecast.terms import MAX_VARIANCE, fill_forecast_columns
from streamrank.storage.rows import grow_array
from streamrank.storage.store import SLOT_COUNT

_EVENT_BYTES, _MEMBER_BYTES, _WORKSPACE_BYTES = 200, 120, 700  # temporary arrays, per row
_STATE_COUNT = 3  # the journal's current, middle and base states
_MAX_ORDERED_MEMBERS = 1 << 21  # deferred events that are in time order are applied at this size


def compute_initial_variance(options: ModelOptions) -> float:
    """Return the reciprocal of the information in `prior` wins and losses against an equal item."""
    return min(max(2 / (1.0 if options.prior == "auto" else options.prior), 1e-9), MAX_VARIANCE)


class Forecaster:
    """Its arrays have a row for each of the store's items and boards, dynamic or not."""

    def __init__(self, feature_count: int, has_position_bias: bool) -> None:
        self._has_position_bias = has_position_bias
        self._term_count = term_count = state.FEATURE_TERMS + feature_count
        arrays = ForecastArrays(
            items=np.zeros((0, state.ITEM_COLUMN_COUNT), np.float32),
            clocks=np.zeros(0, state.ITEM_CLOCK),
            settings=np.zeros(0, state.FORECAST_SETTINGS),
            boards=np.zeros(0, state.FORECAST_BOARD),
            blends=np.zeros((0, 3, term_count)),
            hessians=np.zeros((0, term_count * (term_count + 1) // 2)),
            contexts=np.zeros((0, term_count - state.CONTEXT_TERMS, LEVEL_COUNT, 2)),
            slots=np.zeros((0, SLOT_COUNT, LEVEL_COUNT + 1, 2)),
        )
        self._slot_row_count = 0
        self.journal = ForecastJournal(arrays)
        self.is_deferred = self.scores_deferred = False
        self._deferred: list[ForecastEvents] = []
        self._deferred_member_count = 0

    @property
    def arrays(self) -> ForecastArrays:
        """The current state. It includes every event only after `journal.replay_if_stale`."""
        return self.journal.current

    @property
    def nbytes(self) -> int:
        return _STATE_COUNT * sum(array.nbytes for array in self.arrays) + self.journal.event_bytes

    def estimate_apply_bytes(self, sizes: Ints, item_count: int, board_count: int) -> int:
        """Estimate the bytes for events of `sizes`, which may give these totals of rows."""
        arrays, feature_count = self.arrays, self._term_count - state.FEATURE_TERMS
        total = _EVENT_BYTES * len(sizes) + (_MEMBER_BYTES + 8 * feature_count) * int(sizes.sum())
        total += (_WORKSPACE_BYTES + 8 * feature_count) * int(sizes.max(initial=0))
        new_board_count = max(board_count - int(np.count_nonzero(arrays.settings["term_count"])), 0)
        slot_row_count = self._slot_row_count + new_board_count * self._has_position_bias
        row_counts = *[item_count] * 2, *[board_count] * 5, slot_row_count
        for array, row_count in zip(arrays, row_counts, strict=True):
            # The rows of a larger array, or the pages that new rows touch first.
            rows = (
                max(row_count, len(array) * 3 // 2) if row_count > len(array) else len(array) // 3
            )
            total += _STATE_COUNT * int(rows) * array.itemsize * math.prod(array.shape[1:])
        return total + 3 * self.journal.event_bytes  # a replay copies the journal

    def add_board(self, index: int, options: ModelOptions) -> None:
        self._grow_arrays(("settings", "boards", "blends", "hessians", "contexts"), index + 1)
        if not options.is_dynamic:
            return
        is_davidson, term_count = options.tie_model == "davidson", state.ITEM_TERM_COUNT
        if options.features or options.no_choice or is_davidson:
            term_count = state.FEATURE_TERMS + len(options.features)
        slot_row = self._slot_row_count if options.position_bias else -1
        self._slot_row_count += options.position_bias
        self._grow_arrays(("slots",), self._slot_row_count)
        variance, flags = compute_initial_variance(options), (options.no_choice, is_davidson)
        for arrays in (self.journal.current, self.journal.middle, self.journal.base):
            arrays.settings[index] = variance, term_count, slot_row, *flags, options.margin
            arrays.boards["time"][index] = -np.finfo(float).max
            arrays.blends[index, state.WEIGHTS, :LEVEL_COUNT] = 1 / LEVEL_COUNT

    def reserve_items(self, item_count: int) -> None:
        self._grow_arrays(("items", "clocks"), item_count)

    def apply_batch(self, batch: IngestBatch, margins: Floats | None, metrics: Floats) -> None:
        """Add the forecasts of `batch` to `metrics` and then learn it, unless it is deferred."""
        source = collect_events(self.arrays.settings, batch, margins)
        if not len(source.events):
            return
        work = self.journal.reserve_workspace(source)
        if not self.is_deferred or self.scores_deferred:
            score_events(self.arrays, source, work, create_item_cache(len(source.members)), metrics)
        if not self.is_deferred:
            self.journal.append_events(source)
            return
        self._deferred.append(source)
        earlier_count = self._deferred_member_count
        self._deferred_member_count += len(source.members)
        if earlier_count <= _MAX_ORDERED_MEMBERS < self._deferred_member_count:
            times = np.concatenate([part.events["time"] for part in self._deferred])
            if (times[1:] >= times[:-1]).all():
                self.apply_deferred_events()

    def set_deferred(self, is_deferred: bool) -> None:
        """While `is_deferred`, buffer events, to learn them later in time order."""
        self.apply_deferred_events()
        self.is_deferred = is_deferred

    def apply_deferred_events(self) -> None:
        if not self._deferred:
            return
        source = concatenate_events(self._deferred)
        self._deferred, self._deferred_member_count = [], 0
        order = np.argsort(source.events["time"], kind="stable")
        self.journal.append_events(source, order)

    def compute_columns(self, board_index: int, items: Ints) -> Floats:
        """Return the score, se, variance and offset of `items`, as four rows."""
        self.journal.replay_if_stale()
        columns = np.empty((4, len(items)))
        fill_forecast_columns(self.arrays, board_index, items, self.journal.workspace, columns)
        return columns

    def compute_weight_errors(self, board_index: int) -> Floats:
        """Return the standard error of each of the blend's weights."""
        factorize_information(self.arrays, board_index, self.journal.workspace)
        term_count = self.arrays.settings["term_count"][board_index]
        factor = np.tril(self.journal.workspace.factor[:term_count, :term_count])
        diagonal = factor.diagonal()
        inverse = np.linalg.inv(factor / diagonal[:, None]) / diagonal
        return np.asarray(np.sqrt(np.square(inverse).sum(axis=0)))

    def _grow_arrays(self, names: tuple[str, ...], size: int) -> None:
        if size > len(getattr(self.arrays, names[0])):
            journal = self.journal
            journal.current, journal.middle, journal.base = (
                arrays._replace(**{name: grow_array(getattr(arrays, name), size) for name in names})
                for arrays in (journal.current, journal.middle, journal.base)
            )
