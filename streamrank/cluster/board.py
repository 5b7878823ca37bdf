"""A board on the coordinator: per-item data merged from the shards, and no per-set data."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from itertools import compress
from typing import Protocol

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from streamrank.boards.admission import merge_mark_records
from streamrank.boards.base_board import UNSOLVED, BaseBoard, ItemArrays, SolveLimits
from streamrank.cluster.messages import ShardSummary
from streamrank.cluster.parameters import create_parameters
from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.config.model_options import ModelOptions
from streamrank.model.parameter_blocks import compute_variance_ratios
from streamrank.model.uncertainty import CovarianceInput, Uncertainty
from streamrank.snapshot import Catalogue, Snapshot
from streamrank.storage.store import BOARD, ITEM, MARK

_MIN_ITEMS_TO_EVICT = 4096


class MergedBoardSolver(Protocol):
    def solve_boards(
        self, boards: list["MergedBoard"], limits: SolveLimits, deadline: float
    ) -> None: ...


class MergedBoard(BaseBoard):
    """Node 0 is the no-choice item, and node n is the item in catalogue slot n − 1."""

    def __init__(
        self,
        name: str,
        options: ModelOptions,
        shard_count: int,
        freeze: Callable[[str], CovarianceInput],
    ) -> None:
        """Create an empty board. `freeze` returns the covariance input for a board name."""
        super().__init__(name, options)
        self._freeze = freeze
        self.newest_time = -np.inf
        self.may_have_negative_counts = False
        self.has_pairwise_shard = False
        self.solver: MergedBoardSolver | None = None  # set while a solve is paused
        self.weights: Floats = np.ones(1)
        self.parameters = create_parameters(options)
        self.slot_count = 0  # the most display slots on any shard; 0 without `position_bias`
        self.variance_ratio = 1.0  # see `AutoPriorBlock`
        self.has_terms = False  # see `boards.term_solving`
        self.needs_row_exchange = False  # see `shared_rows`
        self.is_live: Flags = np.zeros(1, np.bool_)  # the items with a non-negligible count
        self.nodes: Ints = np.zeros(0, np.int64)  # the nodes that have counts
        self.components: Ints = self.nodes  # aligned with `nodes`
        self.shard_positions: list[Ints] = [self.nodes] * shard_count  # indices into `nodes`
        self._nodes_by_name: dict[str, int] = {}
        self._node_maps: list[Ints] = [np.zeros(1, np.int64)] * shard_count  # shard node → node
        self._records, self._marks = np.zeros(1, ITEM), np.zeros(1, MARK)
        self._se: Floats = np.full(1, np.nan)
        self._is_renumbered = False  # since the last covariance input was built
        self._event_count = self._entry_count = 0
        self._has_summary = False

    @property
    def entry_count(self) -> int:
        return self._entry_count

    @property
    def is_pairwise(self) -> bool:
        return self.has_pairwise_shard

    @property
    def prior(self) -> float:
        return self.parameters.prior

    @property
    def tie_score(self) -> float | None:
        return self.parameters.tie_score if self.options.tie_model == "davidson" else None

    @property
    def has_new_events(self) -> bool:
        return self.convergence is UNSOLVED

    def merge_summaries(self, summaries: dict[int, ShardSummary]) -> None:
        """Rebuild the per-item data. `summaries` has the shards with events on this board."""
        self._merge_parameters(list(summaries.values()))
        for shard, summary in summaries.items():
            known_nodes = self._node_maps[shard][: summary.known_node_count]
            self._node_maps[shard] = np.append(known_nodes, self._register_items(summary))
        self._evict_unused_items()
        node_count = len(self.weights)
        has_counts, self.is_live = np.zeros((2, node_count), np.bool_)
        self._records, self._marks = np.zeros(node_count, ITEM), np.zeros(node_count, MARK)
        for shard, summary in summaries.items():
            node_map = self._node_maps[shard]
            self._records["comparisons"][node_map] += summary.comparisons
            has_counts[node_map[summary.nodes]] = True
            self.is_live[node_map[summary.nodes[summary.is_live]]] = True
            if len(summary.marks):  # copied, since Ray delivers read-only arrays
                merge_mark_records(self._marks, node_map[summary.marked], summary.marks.copy())
        self.is_live[0] = False
        self._entry_count = sum(summary.entry_count for summary in summaries.values())
        self._event_count = sum(summary.event_count for summary in summaries.values())
        self.nodes = np.flatnonzero(has_counts)
        if not len(self.nodes):  # such a board is not solved, so its values would be stale
            self.parameters = create_parameters(self.options)
        positions: Ints = np.cumsum(has_counts) - 1
        for shard, summary in summaries.items():
            self.shard_positions[shard] = positions[self._node_maps[shard][summary.nodes]]
        labels = [(self.shard_positions[shard], s.components) for shard, s in summaries.items()]
        self.components = _merge_components(len(self.nodes), labels)
        roots = np.full(self.components.max(initial=-1) + 1, node_count)
        np.minimum.at(roots, self.components, self.nodes)
        self._records["parent"][self.nodes] = roots[self.components]
        self._records["max_count"] = self.is_live  # a snapshot only tests whether it is negligible

    def build_covariance_input(self) -> tuple[Ints, CovarianceInput]:
        covariance_input = self._freeze(self.name)
        self._is_renumbered = False
        return self.nodes, covariance_input

    def set_standard_errors(self, nodes: Ints, se: Floats) -> None:
        if not self._is_renumbered:
            self._se[nodes] = se

    def set_uncertainty(self, nodes: Ints, uncertainty: Uncertainty) -> None:
        if not self._is_renumbered:
            super().set_uncertainty(nodes, uncertainty)

    def build_snapshot(self) -> Snapshot:
        scratch = np.empty(len(self.weights), np.int32)
        arrays = ItemArrays(self._records, self._marks, self.weights, self._se, scratch)
        no_choice_node = 0 if self.options.no_choice else -1
        positions = None
        if self.options.position_bias:
            positions = tuple(self.parameters.multipliers[: self.slot_count].tolist())
        snapshot = self._create_snapshot(
            arrays,
            self.get_item_nodes(),
            no_choice_node,
            self._event_count,
            positions=positions,
            coefficients=self.parameters.coefficients,
            tie_score=self.tie_score,
        )
        if self.options.no_choice and 0 not in self.nodes[:1]:
            # A node without counts is not solved, so its weight is stale.
            return replace(snapshot, no_choice_score=0.0)
        return snapshot

    def _merge_parameters(self, summaries: list[ShardSummary]) -> None:
        if not self._has_summary:  # resume from the values in a checkpoint
            largest = max(summaries, key=lambda summary: summary.event_count)
            # Copied, since Ray's arrays would keep the whole summary in its object store.
            self.parameters = deepcopy(largest.parameters or self.parameters)
            self.weights[0], self._has_summary = largest.no_choice_weight, True
        self.has_terms = any(summary.has_terms for summary in summaries)
        may_share_rows = sum(self.has_terms or summary.has_pairs for summary in summaries) > 1
        self.needs_row_exchange = may_share_rows and self.options.prior == "auto"
        self.slot_count = max(summary.slot_count for summary in summaries)
        if self.options.prior == "auto" and self.options.half_life:
            record = np.zeros(1, BOARD)
            record["half_life"] = self.options.half_life
            decay_sums = np.sum([summary.decay_sums for summary in summaries], axis=0)
            record["decay_sum"], record["squared_decay_sum"] = decay_sums
            self.variance_ratio = float(compute_variance_ratios(record, np.ones(1))[0])

    def _register_items(self, summary: ShardSummary) -> Ints:
        """Return the node of each of `summary.new_names`, adding the unknown items."""
        known, names = self._nodes_by_name, summary.new_names
        nodes = np.array([known.setdefault(name, len(known) + 1) for name in names], np.int64)
        if (is_new := nodes >= len(self.weights)).any():
            self.catalogue.names.extend(compress(names, is_new.tobytes()))
            self.weights = np.append(self.weights, summary.new_weights[is_new])
            self._se = np.append(self._se, np.full(np.count_nonzero(is_new), np.nan))
        return nodes

    def _evict_unused_items(self) -> None:
        """Remove the items that no shard stores, once they exceed a third of all items."""
        is_used = np.zeros(len(self.weights), np.bool_)
        for node_map in self._node_maps:
            is_used[node_map] = True
        if np.count_nonzero(~is_used) > max(_MIN_ITEMS_TO_EVICT, len(is_used) // 3):
            new_nodes = np.cumsum(is_used) - 1
            self._node_maps = [new_nodes[node_map] for node_map in self._node_maps]
            self.weights, self._se = self.weights[is_used], self._se[is_used]
            self.catalogue = Catalogue(list(compress(self.catalogue.names, is_used[1:].tobytes())))
            self._nodes_by_name = {name: node for node, name in enumerate(self.catalogue.names, 1)}
            self._is_renumbered = True
            if self.uncertainty:  # its covariance is by catalogue index
                self.uncertainty = self.uncertainty._replace(covariance=None)


def _merge_components(node_count: int, shards: list[tuple[Ints, Ints]]) -> Ints:
    """Return each node's component label, given each shard's nodes and their labels there.

    Components of two shards are merged if they share a node.
    """
    labels, label_count = np.full(node_count, -1), 0
    sources, targets = [], []
    for nodes, components in shards:
        previous, current = labels[nodes], components + label_count
        is_link = previous >= 0
        # Skip consecutive duplicates, which are common because one component has most nodes.
        is_link[1:] &= (previous[1:] != previous[:-1]) | (current[1:] != current[:-1])
        sources.append(previous[is_link])
        targets.append(current[is_link])
        labels[nodes] = current
        label_count += int(components.max(initial=-1)) + 1
    rows, columns = np.concatenate(sources), np.concatenate(targets)
    if not len(rows):
        return labels
    links = sp.csr_array((np.ones(len(rows)), (rows, columns)), shape=(label_count, label_count))
    merged_labels: Ints = connected_components(links, directed=False)[1][labels]
    return merged_labels
