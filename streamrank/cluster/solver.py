"""The coordinator's part of message passing: sum the shards' flows, and update every weight.

All weights are updated simultaneously, which without damping oscillates on a star or on two items.
The convergence test is that of the local solver: a small estimated error, and every item's
imbalance small relative to the prior.
"""

import numpy as np

from streamrank.boards.base_board import SolveLimits
from streamrank.cluster.blocks import BoardBlocks
from streamrank.cluster.board import MergedBoard
from streamrank.cluster.messages import FlowMessage, ShardGroup
from streamrank.cluster.shard import Shard
from streamrank.cluster.sparse_correction import PairEdges, SparseCorrection
from streamrank.common.array_types import Floats, Ints
from streamrank.model.problem import compute_node_priors
from streamrank.model.rates import MAX_ITEM_WEIGHT, MIN_ITEM_WEIGHT, compute_anchor_rate
from streamrank.model.solvers.anderson_solver import AndersonSolver
from streamrank.model.solvers.sweep import balance_components

_STEP = 0.75  # the fraction of an update that is applied; the rest is the item's self-loop
_BIASED_STEP = 0.6  # an item, its slot and no-choice may all correct one error, and 3 · step < 2
_UNCORRECTED_ITERATIONS = 60  # a board that needs more gets a SparseCorrection


class DistributedSolver(AndersonSolver):
    """Iterates on boards that share an estimator. A board can resume until its counts change."""

    iteration_limit = 10_000

    def __init__(self, boards: list[MergedBoard], shards: ShardGroup) -> None:
        self._node_starts = starts = np.cumsum([0, *(len(board.nodes) for board in boards)])
        self._blocks = {
            index: BoardBlocks(board)
            for index, board in enumerate(boards)
            if board.options.position_bias or board.options.prior == "auto"
        }
        segments = [board.weights[board.nodes] for board in boards]
        for index, blocks in self._blocks.items():  # a board's block values follow its weights
            segments[index] = np.append(segments[index], blocks.get_values())
        point, segment_starts = np.concatenate(segments), np.cumsum([0, *map(len, segments)])
        amplifications = np.array([board.amplification for board in boards])
        super().__init__(point, segment_starts, amplifications)
        node_counts = np.diff(starts)
        self._has_nodes = node_counts > 0
        self._anderson.segments["is_nonconvex"] = np.diff(segment_starts) > node_counts
        self._node_positions: Ints | slice = slice(None)  # indices of the weights in `_point`
        if self._blocks:
            shifts = np.repeat((segment_starts - starts)[:-1], node_counts)
            self._node_positions = np.arange(starts[-1]) + shifts
        steps = [_BIASED_STEP if board.slot_count > 1 else _STEP for board in boards]
        self._steps = np.repeat(steps, node_counts)
        self._boards, self._shards = boards, shards
        self._indices = {board: index for index, board in enumerate(boards)}
        self._mle = boards[0].options.estimator == "asr-mle"
        self._shard_nodes = [
            np.concatenate([nodes + start for nodes, start in zip(shard, starts, strict=False)])
            for shard in zip(*(board.shard_positions for board in boards), strict=True)
        ]
        component_counts = [board.components.max(initial=-1) + 1 for board in boards]
        offsets = np.cumsum([0, *component_counts])
        labels = [board.components + offset for board, offset in zip(boards, offsets, strict=False)]
        self._components = np.concatenate(labels).astype(np.int32)
        self._board_priors = np.repeat([board.prior for board in boards], np.diff(starts))
        self._is_no_choice = np.concatenate([board.nodes == 0 for board in boards])
        self._priors = compute_node_priors(self._board_priors, self._is_no_choice, self._mle)
        self._corrections: dict[int, SparseCorrection] = {}

    def solve_boards(self, boards: list[MergedBoard], limits: SolveLimits, deadline: float) -> None:
        """Call `run` for `boards`, a subset of this solver's, and store the results in them."""
        indices = sorted(self._indices[board] for board in boards)
        results = self.run(indices, limits.tol, limits.max_iterations, deadline)
        for index, result in zip(indices, results, strict=True):
            board = self._boards[index]
            board.weights[board.nodes] = self._point[self._starts[index] :][: len(board.nodes)]
            self._store_block_values(index)
            board.store_result(result)
            board.solver = None if result.convergence.converged or result.stalled else self

    def _get_span(self, index: int) -> slice:
        """Return the indices of a board's nodes among those of all boards."""
        return slice(self._node_starts[index], self._node_starts[index + 1])

    def _get_block_span(self, index: int) -> slice:
        return slice(self._starts[index] + len(self._boards[index].nodes), self._starts[index + 1])

    def _store_block_values(self, index: int) -> None:
        if index in self._blocks:
            self._blocks[index].set_values(self._point[self._get_block_span(index)])
            span, prior = self._get_span(index), self._boards[index].prior
            self._board_priors[span] = prior
            self._priors[span] = compute_node_priors(prior, self._is_no_choice[span], self._mle)

    def _compute_image(self, active: Ints) -> Floats:
        with_blocks = [index for index in active.tolist() if index in self._blocks]
        for index in with_blocks:
            self._store_block_values(index)
        point, priors = self._point[self._node_positions], self._board_priors
        inflows, outflows = flows = np.empty((2, len(point)))
        flows[:] = compute_anchor_rate(point, self._priors, self._mle)
        messages = self._add_shard_flows(active, point, flows)
        outflows *= point
        imbalances = abs(inflows - outflows) / (priors if self._mle else priors * point)
        nonempty = np.flatnonzero(self._has_nodes)
        self._imbalances[nonempty] = np.maximum.reduceat(imbalances, self._node_starts[nonempty])

        factors = inflows / outflows
        for index in active[self._progress["iterations"][active] >= _UNCORRECTED_ITERATIONS]:
            if index not in self._corrections:
                self._add_correction(index)
            span = self._get_span(index)
            factors[span] = self._corrections[index].compute_factors(point[span], *flows[:, span])
        weights: Floats = (point * factors**self._steps).clip(MIN_ITEM_WEIGHT, MAX_ITEM_WEIGHT)
        balance_components(weights, self._components, self._priors, self._mle)
        if not self._blocks:
            return weights
        image = self._point.copy()
        image[self._node_positions] = weights
        for index in with_blocks:
            span, block_span = self._get_span(index), self._get_block_span(index)
            statistics = [message.statistics.get(self._boards[index].name) for message in messages]
            values = self._blocks[index].compute_image(point[span], self._priors[span], statistics)
            image[block_span] *= (values / image[block_span]) ** self._steps[span.start]
        return image

    def _add_shard_flows(self, active: Ints, weights: Floats, flows: Floats) -> list[FlowMessage]:
        names = [self._boards[index].name for index in active.tolist()]
        with_blocks = [self._boards[index] for index in active.tolist() if index in self._blocks]
        parameters = {board.name: board.parameters for board in with_blocks}
        positions = self._shard_nodes
        if len(active) < len(self._boards):
            is_active = np.zeros(len(self._boards), np.bool_)
            is_active[active] = True
            is_active_node = np.repeat(is_active, np.diff(self._node_starts))
            positions = [nodes[is_active_node[nodes]] for nodes in positions]
        calls = [(names, weights[nodes], parameters) for nodes in positions]
        messages = self._shards.call_all(Shard.compute_flows, calls)
        for nodes, message in zip(positions, messages, strict=True):
            for total, part in zip(flows, message.flows, strict=True):
                total[nodes] += part
        return messages

    def _add_correction(self, index: int) -> None:
        board = self._boards[index]
        calls = [([board.name],)] * len(self._shards)
        replies = self._shards.call_all(Shard.get_largest_edges, calls)
        shard_edges = [
            PairEdges(nodes[edges.winners], nodes[edges.losers], edges.wins)
            for nodes, edges in zip(board.shard_positions, replies, strict=True)
        ]
        self._corrections[index] = SparseCorrection(shard_edges, self._mle)
        self._restart_stage(index)
