"""Conversion of events to the paper's graph, and each method's sequence of iterates."""

import time

import numpy as np

from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_events
from streamrank.model.paper import algorithms
from streamrank.model.paper.graph import ComparisonGraph

ASR, DEFAULT = "ASR", "default solver"


class CountedEvents:
    """Events counted by the product, for the paper's estimator without an anchor."""

    def __init__(self, events, **options):
        self._boards = LocalBoardSet(ModelOptions(**{"estimator": "asr", "prior": 0, **options}))
        self._boards.apply_events(decode_events(events, time.time()), strict=True)
        board = self._boards["default"]
        nodes = board.get_counted_nodes()
        self.items = board.get_item_names(nodes)
        self.graph = ComparisonGraph(board.copy_effective_counts(nodes), len(nodes))

    def solve_board(self, max_iterations=None):
        self._boards.solve_boards(["default"], max_iterations=max_iterations)
        return self._boards.build_snapshot("default")

    def create_methods(self):
        """Return each method's iterator, initial weights, and factors that convert weights to π.

        As in the paper, every chain starts from a uniform π, and LSR is not damped.
        """
        graph, ones = self.graph, np.ones(self.graph.size)
        if graph.is_pairwise:
            baseline = {"RC": (algorithms.iterate_rank_centrality(graph, ones), ones, ones)}
        else:
            iterates = algorithms.iterate_luce_spectral(graph, ones, damping=0)
            baseline = {"LSR": (iterates, ones, ones)}
        start = 1 / graph.degrees
        return {
            ASR: (algorithms.iterate_power_method(graph, start), start, graph.degrees),
            **baseline,
            DEFAULT: (self._iterate_default_solver(), ones, ones),
        }

    def _iterate_default_solver(self):
        while not (snapshot := self.solve_board(1)).convergence.converged:
            yield snapshot.weights
        while True:
            yield snapshot.weights
