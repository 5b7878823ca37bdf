"""Solve scheduling: a large board is solved separately, and small boards in groups."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from streamrank.boards.base_board import SolveLimits
from streamrank.boards.board import Board, SolveJob
from streamrank.boards.identification import format_item_names
from streamrank.boards.incremental_solver import MIN_INCREMENTAL_ENTRIES, IncrementalSolver
from streamrank.boards.term_solving import TermSolver, has_terms
from streamrank.common.array_types import Ints
from streamrank.common.errors import DisconnectedError
from streamrank.model.parameter_blocks import AutoPriorBlock, ParameterBlock, SlotMultiplierBlock
from streamrank.model.solvers.accelerated import AcceleratedSolver, build_problem
from streamrank.model.solvers.incremental import UNTRACKED
from streamrank.model.solvers.iteration import BatchSolver, SolveResult

SolverFactory = Callable[[list[Board]], BatchSolver]

_MAX_GROUPED_BOARD_ENTRIES = 20_000  # below this, the call overhead exceeds a sweep
_GROUP_ENTRIES = 200_000


class BatchSolveJob:
    """A solver for several boards. A paused board reuses it until the board has new events."""

    def __init__(self, boards: list[Board], create_solver: SolverFactory | None = None) -> None:
        boards = sorted(boards, key=lambda board: board.index)
        self._positions = {board: position for position, board in enumerate(boards)}
        if not boards[0].prior and not has_terms(boards[0]):
            _require_connected(boards[0])
        self._solver = (create_solver or _create_accelerated_solver)(boards)
        boards[0].store.arrays.boards["pending_batch"][[board.index for board in boards]] = 0

    def run(self, boards: list[Board], limits: SolveLimits, deadline: float) -> list[SolveResult]:
        """Iterate on a subset of this job's `boards`. Return the results in board index order."""
        boards = sorted(boards, key=self._positions.__getitem__)
        boards[0].store.boards["residual_mode"][[board.index for board in boards]] = UNTRACKED
        positions = [self._positions[board] for board in boards]
        results = self._solver.run(positions, limits.tol, limits.max_iterations, deadline)
        for board, result in zip(boards, results, strict=True):
            board.store_result(result)
            board.job = None if result.convergence.converged or result.stalled else self
        return results


def _create_accelerated_solver(boards: list[Board]) -> BatchSolver:
    store = boards[0].store
    boards[0].repack_store()
    indices = np.array([board.index for board in boards])
    board_nodes = [board.get_counted_nodes() for board in boards]
    nodes, node_counts = np.concatenate(board_nodes), np.array(list(map(len, board_nodes)))
    scales = np.array([board.scale for board in boards])
    problem = build_problem(store, indices, nodes, scales, boards[0].options.estimator == "asr-mle")
    blocks: list[ParameterBlock] = []
    if any(board.options.position_bias for board in boards):
        blocks.append(SlotMultiplierBlock(store, problem))
    if any(is_auto := [board.options.prior == "auto" for board in boards]):
        blocks.append(AutoPriorBlock(store, problem, np.array(is_auto), scales))
    amplifications = np.array([board.amplification for board in boards])
    return AcceleratedSolver(store, problem, node_counts, blocks, amplifications)


def _create_certified_solver(boards: list[Board]) -> BatchSolver:
    """Create a solver that runs one of the paper's algorithms on one board that has counts."""
    from streamrank.model.paper.solver import CertifiedSolver  # SciPy is slow to import

    (board,) = boards
    nodes, prior = board.get_counted_nodes(), board.prior / board.scale
    counts = board.copy_effective_counts(nodes)
    return CertifiedSolver(board.options.solver, board.store, nodes, counts, prior)


class SolveScheduler:
    """Divides a time budget between boards, and keeps each large board's incremental solver."""

    def __init__(self) -> None:
        self._incremental_solvers: dict[Board, IncrementalSolver] = {}

    def solve_boards(self, boards: Sequence[Board], limits: SolveLimits, seconds: float) -> None:
        """Run at least one iteration on every board, with equal shares of `seconds`."""
        deadline, remaining = time.monotonic() + seconds, len(boards)

        def allocate_deadline(board_count: int) -> float:
            nonlocal remaining
            now, fraction = time.monotonic(), min(board_count / max(remaining, 1), 1)
            remaining -= board_count
            return now + (deadline - now) * fraction

        batch_boards = [board for board in boards if not _supports_incremental_solve(board)]
        for job, members in _create_jobs(batch_boards):
            job.run(members, limits, allocate_deadline(len(members)))
        for board in filter(_supports_incremental_solve, boards):
            self._solve_large_board(board, limits, allocate_deadline(1))

    def _solve_large_board(self, board: Board, limits: SolveLimits, deadline: float) -> None:
        tol, max_iterations, rough_tol = limits
        solver = self._incremental_solvers.setdefault(board, IncrementalSolver(board))
        board.is_stalled, board.store.has_deadline = False, deadline < math.inf
        is_small_batch = solver.register_batch(tol)
        if is_small_batch and solver.try_solve(limits, deadline):
            return
        is_unbounded = deadline == math.inf and not max_iterations
        if is_small_batch and is_unbounded and solver.needs_mixing_test(tol):
            solver.perturb_weights()
            test_limits = SolveLimits(min(tol, 1e-6), None)
            (result,) = BatchSolveJob([board]).run([board], test_limits, deadline)
            solver.record_mixing_test(result.amplification)
            return
        job, members = next(_create_jobs([board]))
        job.run(members, limits, deadline)
        if is_small_batch and (rough_tol or board.convergence.converged):
            solver.resume_tracking(tol, bool(rough_tol))


def _supports_incremental_solve(board: Board) -> bool:
    options = board.options
    is_supported = options.solver == "accelerated" and options.prior != 0 and not options.set_prior
    is_large = is_supported and board.entry_count > MIN_INCREMENTAL_ENTRIES
    return is_large and not has_terms(board) and bool(board.record["last_ranking"] < 0)


def _create_jobs(boards: Sequence[Board]) -> Iterator[tuple[SolveJob, list[Board]]]:
    """Yield jobs that cover `boards`, each with the subset of its boards to solve."""
    paused: dict[SolveJob, list[Board]] = defaultdict(list)
    groups: dict[str, list[Board]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for board in boards:
        size, estimator = board.entry_count, board.options.estimator
        if board.job and not board.has_new_events:
            paused[board.job].append(board)
        elif has_terms(board):
            yield BatchSolveJob([board], TermSolver), [board]
        elif board.options.solver != "accelerated" and len(_refresh_nodes(board)):
            yield BatchSolveJob([board], _create_certified_solver), [board]
        elif size > _MAX_GROUPED_BOARD_ENTRIES or not board.options.prior:
            yield BatchSolveJob([board]), [board]
        else:
            groups[estimator].append(board)
            sizes[estimator] += size
            if sizes[estimator] > _GROUP_ENTRIES:
                del sizes[estimator]
                group = groups.pop(estimator)
                yield BatchSolveJob(group), group
    yield from paused.items()
    for group in groups.values():
        yield BatchSolveJob(group), group


def _refresh_nodes(board: Board) -> Ints:
    """Drop the counts that have decayed to zero, and return the nodes that still have counts."""
    if board.options.half_life:
        board.rescale_counts()
    return board.get_counted_nodes()


def _require_connected(board: Board) -> None:
    from streamrank.model.compact_chain import CompactChain  # SciPy is slow to import

    nodes = _refresh_nodes(board)
    chain = CompactChain(board.copy_effective_counts(nodes), len(nodes))
    disconnected = nodes[chain.find_disconnected_nodes()]
    if not len(disconnected):
        return
    names = board.get_item_names(disconnected)
    subjects = [format_item_names(names)] if names else []
    if board.record["no_choice_index"] in disconnected:
        subjects.append("the no-choice item")
    raise DisconnectedError(
        f"with prior=0 the scores are not finite: no chain of wins leads both ways between the"
        f" other items and {', '.join(subjects)}. Use a prior above 0, or remove these items"
    )
