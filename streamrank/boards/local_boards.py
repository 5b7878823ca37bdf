"""The `BoardSet` whose counts, rows and scores are all in this process. Not thread-safe."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Self

import numpy as np

from streamrank.boards import allocation
from streamrank.boards.base_board import UNSOLVED, SolveLimits, validate_solve_limits
from streamrank.boards.board import Board
from streamrank.boards.decay import compute_time_limit
from streamrank.boards.deduplication import EventDeduplicator
from streamrank.boards.dynamic_board import DynamicBoard
from streamrank.boards.forecast_state import export_forecasts, import_forecasts
from streamrank.boards.general_choices import RowUpdater
from streamrank.boards.ingest import CountUpdater, EventWriter, IngestResult
from streamrank.boards.protocols import BoardSet, StoreSizes
from streamrank.boards.registry import BoardRegistry
from streamrank.boards.serialization import load_state, save_state
from streamrank.boards.solving import SolveScheduler
from streamrank.boards.state_validation import check_state
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.events import EventBatch
from streamrank.events.board_lists import list_board_rows
from streamrank.snapshot import Snapshot
from streamrank.state import State
from streamrank.storage.general_updates import add_general_rows
from streamrank.storage.updates import add_counts

_MIN_DEAD_ENTRIES = 4096  # fewer never trigger a compaction


class LocalBoardSet(BoardSet):
    def __init__(
        self,
        options: ModelOptions,
        overrides: Mapping[str, ModelOptions] | None = None,
        store: StoreOptions | None = None,
        update_counts: CountUpdater = add_counts,
        update_rows: RowUpdater = add_general_rows,
    ) -> None:
        """Create an empty set. `overrides` maps board names to their own options.

        `update_counts` receives each batch's pairs and sets, and `update_rows` its general rows.
        Only a baseline such as Elo replaces them.
        """
        self._limits, self._update_counts = store or StoreOptions.from_values(), update_counts
        self._update_rows = update_rows
        self._reset_store(options, overrides or {})

    def _reset_store(self, options: ModelOptions, overrides: Mapping[str, ModelOptions]) -> None:
        self._registry = BoardRegistry(options, overrides)
        self._writer = EventWriter(
            self._registry, self._limits, self._update_counts, self._update_rows
        )
        self._scheduler = SolveScheduler()

    @classmethod
    def from_state(
        cls,
        state: State,
        options: ModelOptions,
        overrides: Mapping[str, ModelOptions] | None = None,
        store: StoreOptions | None = None,
        now: float | None = None,
    ) -> Self:
        """Load `state`. Raises OptionError if the options are incompatible with its counts.

        `now` is the wall clock in epoch seconds. A stored time that is ahead of it is reset to it.
        """
        check_state(state)
        boards = cls(options, overrides, store)
        load_state(state, boards._registry, now)
        import_forecasts(state.arrays, boards._registry, compute_time_limit(now))
        boards._writer.deduplicator.import_arrays(state.arrays, now)
        return boards

    def export_state(self) -> State:
        state = save_state(self._registry)
        sections = self._writer.deduplicator.export_arrays() | export_forecasts(self._registry)
        return State(state.meta, state.arrays | sections)

    def set_deduplicator(self, deduplicator: EventDeduplicator) -> None:
        """Replace the deduplicator that matches events with earlier ones."""
        self._writer.deduplicator = deduplicator

    @property
    def names(self) -> list[str]:
        has_events = self._registry.store.boards["events"] > 0
        return list(compress(self._registry.by_name, has_events.tolist()))

    @property
    def requires_sets(self) -> bool:
        """Whether the options of any board store long rankings as sets."""
        return self._registry.requires_sets

    def __getitem__(self, name: str) -> Board:
        return self._registry.by_name[name]

    def apply_events(self, events: EventBatch, strict: bool = False) -> IngestResult:
        """Count the valid events. If `strict`, an invalid event raises and none is counted."""
        applied = self._writer.apply_events(events, strict)
        records = self._registry.store.boards
        dead_count = records["zero_entries"].sum()
        if len(oversized := self._registry.find_oversized_boards(records["peak_set_members"])):
            self.convert_boards([self._registry.boards[index].name for index in oversized])
        elif dead_count > _MIN_DEAD_ENTRIES and 3 * dead_count > records["entries"].sum():
            self._rebuild_store()
        return applied

    @contextmanager
    def sort_by_time(self, is_scored: bool = False) -> Iterator[None]:
        """Make boards with `half_life = "auto"` learn the events of the block in time order.

        Their scores change only when the block ends, and are scored only if `is_scored`.
        """
        if self._registry.forecaster:
            self._registry.forecaster.scores_deferred = is_scored
        self._defer_forecasts(True)
        try:
            yield
        finally:
            self._defer_forecasts(False)

    def _defer_forecasts(self, is_deferred: bool) -> None:
        if self._registry.forecaster:
            self._registry.forecaster.set_deferred(is_deferred)

    def convert_boards(self, names: Collection[str]) -> None:
        """Convert those of `names` that exist and have the full likelihood to the pairwise one."""
        boards = [self[name] for name in names if name in self._registry.by_name]
        if converted_names := [board.name for board in boards if not board.is_pairwise]:
            self._rebuild_store(converted_names)

    def estimate_apply_bytes(self, events: EventBatch) -> int:
        """Return an upper estimate of the peak additional memory of `apply_events(events)`."""
        rows = events if events.board_lists is None else list_board_rows(events)[0]
        return allocation.estimate_apply_bytes(self._registry, rows)

    def estimate_state_bytes(self) -> int:
        """Return an upper estimate of the peak additional memory of `export_state()`."""
        entry_count = self._writer.deduplicator.count_entries()
        forecaster = self._registry.forecaster
        forecast_bytes = 3 * forecaster.nbytes if forecaster else 0
        return allocation.estimate_state_bytes(self._registry.store, entry_count) + forecast_bytes

    def reserve_edges(self, factor: int) -> None:
        """Preallocate for `factor` times the current edge count, to avoid repeated growth."""
        self._registry.store.reserve_projected_edges(factor)

    def get_changed_names(self) -> list[str]:
        records, boards = self._registry.store.boards, self._registry.boards
        indices = np.flatnonzero((records["pending_batch"] > 0) & (records["events"] > 0))
        order = indices[np.argsort(records["pending_batch"][indices], kind="stable")]
        return [boards[index].name for index in order.tolist()]

    def clear_changes(self) -> None:
        for board in map(self.__getitem__, self.get_changed_names()):
            board.convergence, board.is_stalled, board.job = UNSOLVED, False, None
        self._registry.store.boards["pending_batch"] = 0

    def solve_boards(
        self,
        names: Sequence[str],
        tol: float = 1e-6,
        max_iterations: int | None = None,
        seconds: float | None = None,
        rough_tol: float | None = None,
    ) -> None:
        validate_solve_limits(tol, max_iterations)
        boards = [self[name] for name in dict.fromkeys(names)]
        if self._registry.forecaster:
            for board in boards:
                if isinstance(board, DynamicBoard):
                    board.mark_solved()
            boards = [board for board in boards if not board.options.is_dynamic]
        timeout = math.inf if seconds is None else seconds
        self._scheduler.solve_boards(boards, SolveLimits(tol, max_iterations, rough_tol), timeout)

    def build_snapshot(self, name: str) -> Snapshot:
        return self[name].build_snapshot()

    def get_sizes(self) -> StoreSizes:
        store, forecaster = self._registry.store, self._registry.forecaster
        boards, items, edges, sets, members = store.totals[0].item()
        items -= np.count_nonzero(store.boards["no_choice_index"] >= 0)
        row_count, _, row_members = store.general.sizes
        entry_count = edges + members + row_members
        nbytes = store.nbytes + (forecaster.nbytes if forecaster else 0)
        return StoreSizes(boards, int(items), sets + row_count, entry_count, nbytes)

    def _rebuild_store(self, converted_names: Sequence[str] = ()) -> None:
        """Reload the store without its zero entries, converting the boards `converted_names`."""
        old_registry, old_writer = self._registry, self._writer
        state, forecasts = save_state(old_registry), export_forecasts(old_registry)
        pending_batches = old_registry.store.boards["pending_batch"]
        # Solvers and background jobs may still refer to the old store, so free its arrays here.
        old_registry.store.release_arrays()
        self._reset_store(old_registry.options, old_registry.overrides)
        load_state(state, self._registry, None, converted_names)
        if old_registry.forecaster:
            import_forecasts(forecasts, self._registry, compute_time_limit(None))
            self._defer_forecasts(old_registry.forecaster.is_deferred)
        self._writer.batch_number = old_writer.batch_number
        self._writer.deduplicator = old_writer.deduplicator
        for old, board in zip(old_registry.boards, self._registry.boards, strict=True):
            board.convergence, board.amplification = old.convergence, old.amplification
            board.identification, board.uncertainty = old.identification, old.uncertainty
            if old.uncertainty and len(board) != len(old):  # the catalogue's indices have changed
                board.uncertainty = old.uncertainty._replace(covariance=None)
        self._registry.store.boards["pending_batch"] = pending_batches
