"""One board's view of the shared store: its items, decay clock and solver status."""

from array import array
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from streamrank.boards.base_board import BaseBoard, ItemArrays, SolveLimits
from streamrank.boards.decay import rescale_board
from streamrank.common.array_types import Floats, Ints
from streamrank.config.model_options import ModelOptions
from streamrank.model.uncertainty import CovarianceInput
from streamrank.snapshot import Snapshot
from streamrank.storage.counts import Counts, copy_counts
from streamrank.storage.general_rows import GeneralRows, select_general_rows
from streamrank.storage.general_table import read_general_rows
from streamrank.storage.store import NEGLIGIBLE_COUNT, CountStore

_CACHED_ENTRIES = 400_000  # a store with fewer entries fits in the CPU cache


class SolveJob(Protocol):
    def run(self, boards: list["Board"], limits: SolveLimits, deadline: float) -> object: ...


class Board(BaseBoard):
    def __init__(self, store: CountStore, name: str, options: ModelOptions) -> None:
        super().__init__(name, options)
        self.store = store
        self.index = store.add_board(
            options.fixed_half_life, options.set_prior, options.no_choice, options.position_bias
        )
        self._items = array("I")  # aligned with the catalogue
        self.record["prior"] = 1.0 if options.prior == "auto" else options.prior
        self.record["requires_sets"] = options.requires_sets
        self.record["is_davidson"] = options.tie_model == "davidson"
        if options.features:
            store.set_feature_count(self.index, len(options.features))
        self.job: SolveJob | None = None  # set while a solve is paused

    @property
    def record(self) -> Any:
        return self.store.arrays.boards[self.index]

    @property
    def entry_count(self) -> int:
        return int(self.record["entries"])

    @property
    def has_general_rows(self) -> bool:
        return bool(self.record["general_members"])

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.options.feature_names

    @property
    def coefficients(self) -> Floats:
        """A writable view of the features' coefficients, valid until a board is added."""
        feature_count = self.record["feature_count"]
        return self.store.coefficients[self.index, :feature_count] if feature_count else np.zeros(0)

    @property
    def tie_score(self) -> float | None:
        """The intercept of the draw outcome, or None unless `tie_model` is "davidson"."""
        return float(self.record["tie_score"]) if self.record["is_davidson"] else None

    @property
    def has_new_events(self) -> bool:
        return bool(self.record["pending_batch"])

    @property
    def is_pairwise(self) -> bool:
        return bool(self.record["is_pairwise"])

    @property
    def prior(self) -> float:
        return float(self.record["prior"])

    @property
    def scale(self) -> float:
        """The factor that converts a stored count to its decayed value at the newest event time."""
        record = self.record
        if not self.options.fixed_half_life or record["newest_time"] == record["landmark"]:
            return 1.0
        return float(2 ** ((record["landmark"] - record["newest_time"]) / record["half_life"]))

    def register_items(self, names: Iterable[str], items: Iterable[int]) -> None:
        self.catalogue.names.extend(names)
        self._items.extend(items)

    def get_item_nodes(self) -> Ints:
        """Return the store index of each item in the catalogue."""
        return np.frombuffer(self._items, np.uint32).copy()

    def get_all_nodes(self) -> Ints:
        """Return the item indices, followed by that of the no-choice item if there is one."""
        if not self.options.no_choice:
            return self.get_item_nodes()
        return np.append(self.get_item_nodes(), np.uint32(self.record["no_choice_index"]))

    def get_counted_nodes(self) -> Ints:
        """Return the indices of the nodes that have counts."""
        if self.record["stale"]:
            self.rescale_counts()
        nodes = self.get_all_nodes()
        return nodes[self.store.arrays.items["max_count"][nodes] > 0]

    def rescale_counts(self) -> None:
        """Rescale the counts to the newest landmark, dropping those that have decayed to zero."""
        rescale_board(self.store, self.index, self.get_all_nodes())

    def repack_store(self) -> None:
        """Defragment the store's rows, if it is large and this board has most of its entries."""
        if 2 * self.entry_count > max(self.store.boards["entries"].sum(), _CACHED_ENTRIES):
            self.store.defragment_rows()

    def copy_effective_counts(self, nodes: Ints) -> Counts:
        """Copy the effective counts in stored units, with items numbered as in `nodes`."""
        return copy_counts(self.store, np.array([self.index]), nodes, signed=False)

    def get_general_rows(self, nodes: Ints | None = None) -> GeneralRows:
        """Return the effective general rows in stored units.

        With `nodes`, the result is a copy whose items are numbered as in `nodes`. Without, it has
        store indices, and may be a view that is valid until the next event.
        """
        rows = read_general_rows(self.store.general, self.index, len(self.coefficients))
        return rows if nodes is None else self._copy_renumbered_rows(rows, nodes)

    def get_pair_draws(self, nodes: Ints) -> GeneralRows:
        """Copy the draws that pairs and sets count as half wins, with items numbered as in `nodes`.

        Each row has two alternatives of one member, and its count in `draws`.
        """
        rows = read_general_rows(self.store.pair_draws, self.index, 0)
        if len(rows.draws):
            self.store.scratch[rows.members], self.store.scratch[nodes] = -1, 0
            is_known = self.store.scratch[rows.members].reshape(-1, 2).min(axis=1) == 0
            if not is_known.all():  # unmatched retractions have cancelled an item's half wins
                rows = select_general_rows(rows, np.flatnonzero(is_known))
        return self._copy_renumbered_rows(rows, nodes)

    def _copy_renumbered_rows(self, rows: GeneralRows, nodes: Ints) -> GeneralRows:
        if not len(rows.draws):
            return rows
        self.store.scratch[nodes] = np.arange(len(nodes))
        members = self.store.scratch[rows.members].view(np.uint32)
        # Only counts change in place: the table appends to its other arrays.
        return rows._replace(members=members, wins=rows.wins.copy(), draws=rows.draws.copy())

    def build_covariance_input(self) -> tuple[Ints, CovarianceInput]:
        nodes, arrays, record = self.get_counted_nodes(), self.store.arrays, self.record
        is_negligible = arrays.items["max_count"][nodes] <= NEGLIGIBLE_COUNT / self.scale
        return nodes, CovarianceInput(
            self.copy_effective_counts(nodes),
            self.scale,
            arrays.weights[nodes],
            arrays.multipliers[record["multipliers"]].copy(),
            ~is_negligible & (nodes != record["no_choice_index"]),
            self.prior,
            self.options.estimator == "asr-mle",
            nodes == record["no_choice_index"],
            general_rows=self.get_general_rows(nodes) if self.has_general_rows else None,
            pair_draws=self.get_pair_draws(nodes),
            coefficients=self.coefficients.copy(),
            tie_score=self.tie_score,
            fixed_features=tuple(self.identification.redundant),
            slot_count=max(int(record["slots"]), 1) if self.options.position_bias else 0,
        )

    def set_standard_errors(self, nodes: Ints, se: Floats) -> None:
        self.store.se[nodes] = se

    def get_item_names(self, nodes: Ints) -> list[str]:
        slots = self.get_item_nodes().searchsorted(nodes[nodes != self.record["no_choice_index"]])
        return [self.catalogue.names[slot] for slot in slots]

    def build_snapshot(self) -> Snapshot:
        if self.record["stale"]:
            self.rescale_counts()
        store, arrays, record, positions = self.store, self.store.arrays, self.record, None
        if self.options.position_bias:
            multipliers = arrays.multipliers[record["multipliers"], : max(record["slots"], 1)]
            positions = tuple(multipliers.tolist())
        item_arrays = ItemArrays(arrays.items, store.marks, arrays.weights, store.se, store.scratch)
        no_choice_node, event_count = int(record["no_choice_index"]), int(record["events"])
        snapshot = self._create_snapshot(
            item_arrays,
            self.get_item_nodes(),
            no_choice_node,
            event_count,
            self.scale,
            positions,
            self.coefficients,
            self.tie_score,
        )
        if no_choice_node >= 0 and not arrays.items["max_count"][no_choice_node]:
            # A node without counts is not solved, so its weight is stale.
            return replace(snapshot, no_choice_score=0.0)
        return snapshot
