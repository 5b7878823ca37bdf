"""The `BoardSet` whose counts are sharded across workers, and solved from their item messages."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from streamrank.boards import BoardSet, StoreSizes
from streamrank.boards.base_board import UNSOLVED, SolveLimits, validate_solve_limits
from streamrank.boards.pairwise import log_conversion
from streamrank.cluster.board import MergedBoard, MergedBoardSolver
from streamrank.cluster.messages import ShardChanges, ShardGroup, T
from streamrank.cluster.retractions import compute_transfers
from streamrank.cluster.shard import Shard, ShardConfig
from streamrank.cluster.shared_rows import CHUNK_ROWS, ExchangeRequest, sum_other_totals
from streamrank.cluster.solver import DistributedSolver
from streamrank.cluster.term_solver import DistributedTermSolver
from streamrank.cluster.uncertainty import DistributedCovarianceInput
from streamrank.common.array_types import Floats
from streamrank.snapshot import Snapshot
from streamrank.state import State
from streamrank.storage.counts import allocate_counts


class ShardedBoardSet(BoardSet):
    def __init__(self, config: ShardConfig, shards: ShardGroup) -> None:
        self._config, self._shards = config, shards
        self._boards: dict[str, MergedBoard] = {}
        self._changed: dict[str, None] = {}  # since their last solve, in order of first change
        self._outdated: set[str] = set()  # changed since their summaries were last merged
        self._unconverted: set[str] = set()  # pairwise, but perhaps not yet on every shard
        self._copy_ids = count()
        self._frozen: WeakValueDictionary[int, DistributedCovarianceInput] = WeakValueDictionary()
        self._sizes = [StoreSizes(0, 0, 0, 0, 0)] * len(shards)
        for shard, changes in enumerate(self._broadcast_call(Shard.drain_changes)):
            self.record_changes(shard, changes)
        self.clear_changes()  # restored boards are unsolved, but have no new events

    @property
    def names(self) -> list[str]:
        return list(self._boards)

    def __getitem__(self, name: str) -> MergedBoard:
        return self._boards[name]

    def record_changes(self, shard: int, changes: ShardChanges) -> None:
        """Record that `shard` has applied events, which invalidates those boards' scores."""
        self._sizes[shard] = changes.sizes
        self._outdated.update(changes.newest_times)
        for name, newest_time in changes.newest_times.items():
            if name not in self._boards:
                options = self._config.overrides.get(name, self._config.options)
                shard_count = len(self._shards)
                self._boards[name] = MergedBoard(name, options, shard_count, self._freeze_board)
            board = self._boards[name]
            board.newest_time = max(board.newest_time, newest_time)
            board.may_have_negative_counts |= changes.has_retractions
            if board.has_pairwise_shard != (name in changes.pairwise_names):
                if not board.has_pairwise_shard:
                    log_conversion(name, board.options.max_set_members)
                board.has_pairwise_shard = True
                self._unconverted.add(name)
            board.convergence, board.solver, self._changed[name] = UNSOLVED, None, None

    def get_changed_names(self) -> list[str]:
        return list(self._changed)

    def clear_changes(self) -> None:
        self._changed.clear()

    def solve_boards(
        self,
        names: Sequence[str],
        tol: float = 1e-6,
        max_iterations: int | None = None,
        seconds: float | None = None,
        rough_tol: float | None = None,
    ) -> None:
        """Solve with full iterations only, so `rough_tol` has no effect."""
        validate_solve_limits(tol, max_iterations)
        self._refresh_boards(names)
        self._exchange_shared_rows([self[name] for name in names])
        solvers = self._assign_solvers(names)
        for solver, boards in solvers.items():
            timeout = math.inf if seconds is None else seconds / len(solvers)
            deadline = time.monotonic() + timeout
            solver.solve_boards(boards, SolveLimits(tol, max_iterations), deadline)
        for name in names:
            self._changed.pop(name, None)

    def build_snapshot(self, name: str) -> Snapshot:
        self._refresh_boards([name])
        return self[name].build_snapshot()

    def get_sizes(self) -> StoreSizes:
        """Return the totals. A set that is stored on several shards is counted once per shard."""
        return StoreSizes(
            boards=len(self._boards),
            items=sum(map(len, self._boards.values())),
            sets=sum(sizes.sets for sizes in self._sizes),
            edges=sum(sizes.edges for sizes in self._sizes),
            bytes=sum(sizes.bytes for sizes in self._sizes),
        )

    def export_state(self) -> State:
        return self._shards.export_state()

    def _broadcast_call(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        return self._shards.call_all(method, [arguments] * len(self._shards))

    def _refresh_boards(self, names: Sequence[str]) -> None:
        """Merge new shard summaries into those of `names` that are outdated."""
        if self._unconverted:
            unconverted, self._unconverted = sorted(self._unconverted), set()
            for shard, changes in enumerate(
                self._broadcast_call(Shard.convert_boards, unconverted)
            ):
                self.record_changes(shard, changes)
        times = {name: self[name].newest_time for name in names if name in self._outdated}
        if unreconciled := {n: t for n, t in times.items() if self[n].may_have_negative_counts}:
            self._reconcile_retractions(unreconciled)
        if times:
            replies = self._broadcast_call(Shard.summarize_boards, times)
            for name in times:
                summaries = {i: reply[name] for i, reply in enumerate(replies) if name in reply}
                self[name].merge_summaries(summaries)
                self._outdated.remove(name)

    def _freeze_board(self, name: str) -> DistributedCovarianceInput:
        self._refresh_boards([name])
        board, copy_id, live_ids = self[name], next(self._copy_ids), list(self._frozen)
        weights = board.weights[board.nodes]
        calls = [
            (name, weights[nodes], board.parameters, copy_id, live_ids)
            for nodes in board.shard_positions
        ]
        self._shards.call_all(Shard.freeze_board, calls)
        covariance_input = self._frozen[copy_id] = DistributedCovarianceInput(
            counts=allocate_counts(0, 0, 0),
            scale=1.0,
            weights=weights,
            multipliers=board.parameters.multipliers,
            in_mean=board.is_live[board.nodes],
            prior=board.prior,
            mle=board.options.estimator == "asr-mle",
            is_no_choice=board.nodes == 0,
            coefficients=board.parameters.coefficients,
            fixed_features=tuple(board.identification.redundant),
            tie_score=board.tie_score,
            slot_count=board.slot_count,
            call_shards=partial(self._shards.call_all, Shard.apply_matrix_operation),
            shard_nodes=list(board.shard_positions),
            copy_id=copy_id,
        )
        return covariance_input

    def _reconcile_retractions(self, newest_times: dict[str, float]) -> None:
        replies = self._broadcast_call(Shard.find_negative_keys, newest_times)
        negative_keys = {}
        for name in newest_times:
            self[name].may_have_negative_counts = False
            if len(keys := np.unique(np.concatenate([r[name] for r in replies if name in r]))):
                negative_keys[name] = keys
        if not negative_keys:
            return
        values = self._broadcast_call(Shard.get_signed_counts, negative_keys)
        transfers: list[dict[str, Floats]] = [{} for _ in values]
        for name in negative_keys:
            rows, has_negative_total = compute_transfers([shard[name] for shard in values])
            self[name].may_have_negative_counts = has_negative_total
            for shard in np.flatnonzero(rows.any(axis=1)):
                transfers[shard][name] = rows[shard]
        self._shards.call_all(Shard.apply_transfers, zip(transfers))

    def _exchange_shared_rows(self, boards: list[MergedBoard]) -> None:
        """Give the shards the cross terms that prior="auto" needs. See `shared_rows`."""
        if not (boards := [board for board in boards if board.needs_row_exchange]):
            return
        requests = [
            {
                b.name: ExchangeRequest(
                    b.shard_positions[shard], b.entry_count // CHUNK_ROWS + 1, b.has_terms
                )
                for b in boards
            }
            for shard in range(len(self._shards))
        ]
        replies = self._shards.call_all(Shard.start_row_exchanges, zip(requests))
        while any(replies):
            totals: list[dict[str, Floats]] = [{} for _ in replies]
            for name in set().union(*replies):
                shards = [shard for shard, reply in enumerate(replies) if name in reply]
                other_totals = sum_other_totals([replies[shard][name] for shard in shards])
                for shard, counts in zip(shards, other_totals, strict=True):
                    totals[shard][name] = counts
            replies = self._shards.call_all(Shard.advance_row_exchanges, zip(totals))
        for board in boards:
            board.needs_row_exchange = False

    def _assign_solvers(self, names: Sequence[str]) -> dict[MergedBoardSolver, list[MergedBoard]]:
        """Group boards by solver, since a round trip costs more than iterating on a small board."""
        solvers: dict[MergedBoardSolver, list[MergedBoard]] = defaultdict(list)
        groups: dict[str, list[MergedBoard]] = defaultdict(list)
        for board in map(self.__getitem__, dict.fromkeys(names)):
            if board.has_terms and not board.solver:
                board.solver = DistributedTermSolver(board, self._shards)
            group = solvers[board.solver] if board.solver else groups[board.options.estimator]
            group.append(board)
        solvers |= {DistributedSolver(group, self._shards): group for group in groups.values()}
        return solvers
