"""One worker's partition of the counts, and its side of the message passing (Algorithm 2)."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamrank.boards import Board, LocalBoardSet
from streamrank.boards.deduplication import EventDeduplicator
from streamrank.boards.term_solving import has_terms
from streamrank.cluster.blocks import sum_block_statistics
from streamrank.cluster.deduplication import ClaimResolver, RemoteDeduplicator, ShardBoardSet
from streamrank.cluster.half_draws import build_shard_input, find_shard_nodes
from streamrank.cluster.likelihood import DerivativeRequest, ShardLikelihood
from streamrank.cluster.messages import FlowMessage, ShardChanges, ShardSummary, T
from streamrank.cluster.parameters import BoardParameters, read_parameters, write_parameters
from streamrank.cluster.retractions import SignedCountTable
from streamrank.cluster.shared_rows import ExchangeRequest, RowExchange, SharedRowChunk, SharedRows
from streamrank.cluster.sparse_correction import PairEdges, select_largest_edges
from streamrank.cluster.uncertainty import ShardInformation
from streamrank.common.array_types import Floats, Ints, RecordArray
from streamrank.common.jit import jit_no_alloc
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.model.likelihood import Derivatives
from streamrank.model.ranking_flows import update_ranking_flows
from streamrank.model.solvers import sweep
from streamrank.model.solvers.sweep import compute_pair_flows, compute_set_flows
from streamrank.state import State
from streamrank.storage.event_ids import ID_CHECK
from streamrank.storage.hashing import Words
from streamrank.storage.store import NEGLIGIBLE_COUNT, StoreArrays
from streamrank.storage.updates import label_components

_DEDUPE_ARRAYS = ("ledger", "ledger_payloads", "ledger_capped_times")
_RESCALE_BELOW = 2.0**-8  # the same threshold as during ingestion


class ShardConfig(NamedTuple):
    """The constructor arguments of each worker's `LocalBoardSet`."""

    options: ModelOptions
    overrides: Mapping[str, ModelOptions]
    store: StoreOptions


class _SummarizedBoard(NamedTuple):
    """A board at the time of its last summary."""

    board: Board
    known_node_count: int
    nodes: Ints  # store indices


class Shard:
    """Methods that take board names ignore the boards without events on this shard."""

    def __init__(
        self,
        config: ShardConfig,
        resolver: ClaimResolver | None,
        state: State | None = None,
        now: float | None = None,
    ) -> None:
        """Load `state` at time `now`. Without `resolver`, this shard de-duplicates for all."""
        self._deduplicator = EventDeduplicator(config.store.dedupe_window)
        self._dedupe_lock = threading.Lock()
        if state:
            self._deduplicator.import_arrays(state.arrays, now, _DEDUPE_ARRAYS)
            self.boards = ShardBoardSet.from_state(state, *config, now)
        else:
            self.boards = ShardBoardSet(*config)
        self.boards.set_deduplicator(RemoteDeduplicator(resolver or self.resolve_claims))
        self.boards.has_retractions = bool(state)
        self._restored_names = self.boards.names  # until the first report
        self._summarized: dict[str, _SummarizedBoard] = {}
        self._count_tables: dict[str, SignedCountTable] = {}
        self._row_exchanges: dict[str, RowExchange] = {}
        self._shared_rows: dict[str, SharedRows] = {}
        self._likelihoods: dict[str, ShardLikelihood] = {}
        self._frozen: dict[int, ShardInformation] = {}

    def resolve_claims(self, claims: RecordArray) -> RecordArray:
        """Resolve `claims` in the shared deduplicator. Thread-safe."""
        with self._dedupe_lock:  # Ray delivers arrays read-only, hence the copy
            return self._deduplicator.resolve_claims(np.array(claims, ID_CHECK), strict=False)

    def export_state(self) -> State:
        state = self.boards.export_state()
        return State(state.meta, state.arrays | self._deduplicator.export_arrays(_DEDUPE_ARRAYS))

    def run_job(self, job: Callable[[LocalBoardSet], T]) -> T:
        """Run a job from the coordinator on the boards, such as ingesting a part of a file."""
        return job(self.boards)

    def drain_changes(self) -> ShardChanges:
        names, self._restored_names = self._restored_names + self.boards.get_changed_names(), []
        first_entry = next(iter(self._summarized.values()), None)
        if first_entry and self.boards[first_entry.board.name] is not first_entry.board:
            names, self._summarized = self.boards.names, {}  # compaction has renumbered every node
        newest_times = {}
        for name in names:
            record = self.boards[name].record
            newest_times[name], record["pending_batch"] = float(record["newest_time"]), 0
        has_retractions, self.boards.has_retractions = self.boards.has_retractions, False
        pairwise_names = {name for name in names if self.boards[name].is_pairwise}
        return ShardChanges(newest_times, has_retractions, pairwise_names, self.boards.get_sizes())

    def convert_boards(self, names: Collection[str]) -> ShardChanges:
        """Convert the boards `names` to pairs. That renumbers the nodes, so report the changes."""
        self.boards.convert_boards(names)
        return self.drain_changes()

    def find_negative_keys(self, newest_times: Mapping[str, float]) -> dict[str, Words]:
        boards = self._advance_clocks(newest_times)
        self._count_tables = {board.name: SignedCountTable(board) for board in boards}
        return {name: table.find_negative_keys() for name, table in self._count_tables.items()}

    def get_signed_counts(self, board_keys: Mapping[str, Words]) -> dict[str, Floats]:
        tables = self._count_tables
        return {
            name: tables[name].get_values(keys) if name in tables else np.zeros((2, len(keys)))
            for name, keys in board_keys.items()
        }

    def apply_transfers(self, transfers: Mapping[str, Floats]) -> None:
        for name, transfer in transfers.items():
            self._count_tables[name].apply_transfer(transfer)

    def summarize_boards(self, newest_times: Mapping[str, float]) -> dict[str, ShardSummary]:
        self._count_tables, boards = {}, self._advance_clocks(newest_times)
        return {board.name: self._summarize_board(board) for board in boards}

    def compute_flows(
        self, names: Sequence[str], weights: Floats, parameters: Mapping[str, BoardParameters]
    ) -> FlowMessage:
        """Return the flows of the boards `names`, and the statistics of those in `parameters`.

        The boards must share an estimator, and be unchanged since their last summary.
        """
        with_blocks = [self._summarized[name] for name in parameters if name in self._summarized]
        for board, _, _ in with_blocks:
            write_parameters(board, parameters[board.name])
        selected = [self._summarized[name] for name in names if name in self._summarized]
        flows = np.empty((2, len(weights)))
        if selected:
            boards, _, board_nodes = zip(*selected, strict=True)
            arrays, nodes = boards[0].store.arrays, np.concatenate(board_nodes)
            arrays.weights[nodes] = weights
            indices = np.array([board.index for board in boards])
            sweep.update_set_strengths(arrays, indices)
            mle = boards[0].options.estimator == "asr-mle"
            update_ranking_flows(arrays, indices, nodes, mle)
            _compute_node_flows(arrays, nodes, mle, flows)
            flows *= np.repeat([board.scale for board in boards], list(map(len, board_nodes)))
        statistics = {
            board.name: sum_block_statistics(board, nodes, self._shared_rows.get(board.name))
            for board, _, nodes in with_blocks
        }
        return FlowMessage(flows, statistics)

    def start_row_exchanges(
        self, requests: Mapping[str, ExchangeRequest]
    ) -> dict[str, SharedRowChunk]:
        """Return the first chunk of each board in `requests`."""
        self._row_exchanges = {}
        for name in requests.keys() & self._summarized.keys():
            board, _, nodes = self._summarized[name]
            self._row_exchanges[name] = RowExchange(board, nodes, requests[name])
        return self.advance_row_exchanges({})

    def advance_row_exchanges(
        self, other_totals: Mapping[str, Floats]
    ) -> dict[str, SharedRowChunk]:
        """Record the totals for the boards' current chunks, and return the next chunks."""
        for name, totals in other_totals.items():
            if shared := self._row_exchanges[name].record_other_totals(totals):
                self._shared_rows[name] = shared
                del self._row_exchanges[name]
        return {name: exchange.get_chunk() for name, exchange in self._row_exchanges.items()}

    def compute_derivatives(self, name: str, request: DerivativeRequest) -> Derivatives | None:
        """Evaluate the likelihood of board `name`. Return None if it has no counts here."""
        if name not in self._likelihoods:
            if name not in self._summarized or not len(self._summarized[name].nodes):
                return None
            (board, _, nodes), shared = self._summarized[name], self._shared_rows.get(name)
            self._likelihoods[name] = ShardLikelihood(board, nodes, request.board_layout, shared)
        return self._likelihoods[name].compute_derivatives(request)

    def call_likelihood(self, name: str, method: Callable[..., T], *arguments: Any) -> T | None:
        """Call a `ShardLikelihood` method at the point of the last `compute_derivatives`."""
        return method(self._likelihoods[name], *arguments) if name in self._likelihoods else None

    def store_solution(
        self, name: str, weights: Floats, parameters: BoardParameters, is_finished: bool = False
    ) -> None:
        """Store a board's values. If the solve `is_finished`, free its copy of the rows."""
        if name in self._summarized:
            board, _, nodes = self._summarized[name]
            board.store.arrays.weights[nodes] = weights
            write_parameters(board, parameters)
        if is_finished:
            self._likelihoods.pop(name, None)

    def get_largest_edges(self, names: Sequence[str]) -> PairEdges:
        """Return the pairs with the largest counts, with nodes numbered as in the item message."""
        selected = [self._summarized[name] for name in names if name in self._summarized]
        parts, start = [PairEdges(np.zeros(0, np.uint32), np.zeros(0, np.uint32), np.zeros(0))], 0
        for board, _, nodes in selected:
            counts = board.copy_effective_counts(nodes)
            winners, losers, wins = select_largest_edges(counts, board.scale)
            parts.append(PairEdges(winners + start, losers + start, wins))
            start += len(nodes)
        return PairEdges(*map(np.concatenate, zip(*parts, strict=True)))

    def freeze_board(
        self,
        name: str,
        weights: Floats,
        parameters: BoardParameters,
        copy_id: int,
        live_ids: Collection[int],
    ) -> None:
        """Store a copy of a board for standard errors, and drop the copies not in `live_ids`."""
        self._frozen = {key: frozen for key, frozen in self._frozen.items() if key in live_ids}
        if len(weights):
            self.store_solution(name, weights, parameters)
            board, _, nodes = self._summarized[name]
            self._frozen[copy_id] = ShardInformation(build_shard_input(board, nodes))

    def apply_matrix_operation(self, copy_id: int, *arguments: Any) -> Any:
        frozen = self._frozen.get(copy_id)
        return frozen.apply_operation(*arguments) if frozen else None

    def _advance_clocks(self, newest_times: Mapping[str, float]) -> list[Board]:
        """Advance each board's clock to the newest `ts` on any shard, and return the boards."""
        boards = []
        for name, newest_time in newest_times.items():
            try:
                board = self.boards[name]
            except KeyError:
                continue
            board.record["newest_time"] = newest_time
            if board.scale < _RESCALE_BELOW:
                board.rescale_counts()
            boards.append(board)
        return boards

    def _summarize_board(self, board: Board) -> ShardSummary:
        store, counted_nodes, scale = board.store, find_shard_nodes(board), board.scale
        items, item_nodes = store.arrays.items, board.get_item_nodes()
        is_no_choice = counted_nodes == board.record["no_choice_index"]
        nodes = np.where(is_no_choice, 0, item_nodes.searchsorted(counted_nodes) + 1)
        components = np.empty(len(counted_nodes), np.int32)
        label_components(items, counted_nodes, store.scratch, components)
        marked = np.flatnonzero(store.marks["is_recorded"][item_nodes])
        record = board.record
        self._shared_rows.pop(board.name, None)
        self._likelihoods.pop(board.name, None)
        previous = self._summarized.get(board.name)
        known_node_count = previous.known_node_count if previous else 1
        self._summarized[board.name] = _SummarizedBoard(board, len(item_nodes) + 1, counted_nodes)
        return ShardSummary(
            known_node_count=known_node_count,
            new_names=board.catalogue.names[known_node_count - 1 :],
            new_weights=store.arrays.weights[item_nodes[known_node_count - 1 :]],
            event_count=int(board.record["events"]),
            entry_count=board.entry_count,
            comparisons=np.append(0.0, items["comparisons"][item_nodes] * scale),
            nodes=nodes.astype(np.int32),
            is_live=items["max_count"][counted_nodes] > NEGLIGIBLE_COUNT / scale,
            components=components,
            marked=marked + 1,
            marks=store.marks[item_nodes[marked]],
            parameters=None if previous else read_parameters(board),
            no_choice_weight=store.arrays.weights[counted_nodes[-1]] if is_no_choice.any() else 1.0,
            has_pairs=bool(store.arrays.won.spans["size"][counted_nodes].any()),
            has_terms=has_terms(board),
            slot_count=max(int(record["slots"]), 1) if board.options.position_bias else 0,
            decay_sums=(record["decay_sum"] * scale, record["squared_decay_sum"] * scale * scale),
        )


@jit_no_alloc
def _compute_node_flows(arrays: StoreArrays, nodes: Ints, mle: bool, flows: Floats) -> None:
    for node in range(len(nodes)):
        pairs_in, pairs_out = compute_pair_flows(arrays, nodes[node], mle)
        sets_in, sets_out = compute_set_flows(arrays, nodes[node], mle)
        flows[0, node], flows[1, node] = pairs_in + sets_in, pairs_out + sets_out
