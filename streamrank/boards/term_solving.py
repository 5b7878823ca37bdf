"""Connects a board that has features, teams or Davidson draws to the Newton solver."""

from collections.abc import Sequence

import numpy as np

from streamrank.boards.base_board import UNSOLVED
from streamrank.boards.board import Board
from streamrank.boards.identification import create_undetermined_error
from streamrank.model.likelihood import ParameterLayout, RowLikelihood
from streamrank.model.parameter_blocks import INITIAL_AUTO_PRIOR, compute_variance_ratios
from streamrank.model.solvers.iteration import SolveResult
from streamrank.model.solvers.newton import NewtonSolver, TermProblem, UndeterminedScoresError


def has_terms(board: Board) -> bool:
    """Return whether `board` has general rows, or parameters that only they determine."""
    options = board.options
    return board.has_general_rows or bool(options.features) or options.tie_model == "davidson"


class TermSolver(NewtonSolver):
    """Starts from one board's stored parameters, and stores them after each run."""

    def __init__(self, boards: list[Board]) -> None:
        (board,) = boards
        self._board, self._nodes = board, board.get_counted_nodes()
        nodes, options, record, arrays = (
            self._nodes,
            board.options,
            board.record,
            board.store.arrays,
        )
        has_no_choice = len(nodes) and nodes[-1] == record["no_choice_index"]
        layout = ParameterLayout(
            node_count=len(nodes),
            slot_count=max(int(record["slots"]), 1) if options.position_bias else 0,
            feature_count=len(board.coefficients),
            has_tie=options.tie_model == "davidson",
            no_choice_node=len(nodes) - 1 if has_no_choice else -1,
        )
        counts, rows = board.copy_effective_counts(nodes), board.get_general_rows(nodes)
        multipliers = arrays.multipliers[record["multipliers"], : layout.slot_count]
        weights = np.append(arrays.weights[nodes], multipliers)
        tie_scores = [record["tie_score"]] * layout.has_tie
        parameters = np.concatenate([np.log(weights), board.coefficients, tie_scores])
        problem = TermProblem(layout, board.prior)
        if options.prior == "auto":
            ratios = compute_variance_ratios(arrays.boards[[board.index]], np.array([board.scale]))
            prior = board.prior if len(nodes) else INITIAL_AUTO_PRIOR
            problem = TermProblem(layout, prior, float(ratios[0]))
        super().__init__(RowLikelihood(counts, rows, layout, board.scale), problem, parameters)

    def run(
        self, indices: Sequence[int], tol: float, max_iterations: int | None, deadline: float
    ) -> list[SolveResult]:
        board = self._board
        board.convergence, board.job = UNSOLVED, None  # these remain if the solver raises
        try:
            results = super().run(indices, tol, max_iterations, deadline)
        except UndeterminedScoresError as error:
            nodes = self._nodes[error.nodes]
            raise create_undetermined_error(board.get_item_names(nodes), error) from None
        self._store_parameters()
        board.identification = self.identification
        return results

    def _store_parameters(self) -> None:
        board, layout, arrays = self._board, self._layout, self._board.store.arrays
        parameters = self.parameters if layout.node_count else np.zeros(layout.size)
        arrays.weights[self._nodes] = np.exp(parameters[layout.nodes])
        multipliers = arrays.multipliers[board.record["multipliers"]]
        multipliers[: layout.slot_count] = np.exp(parameters[layout.slots])
        board.coefficients[:] = parameters[layout.features]
        board.record["tie_score"] = parameters[-1] if layout.has_tie else 0.0
        board.record["prior"] = self.prior
