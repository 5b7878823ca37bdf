"""Solver status and snapshot building, shared by local and sharded boards."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamrank.boards.protocols import RankedBoard
from streamrank.common.array_types import Floats, Ints, RecordArray
from streamrank.common.errors import OptionError
from streamrank.common.jit import jit_no_alloc
from streamrank.config.model_options import ModelOptions
from streamrank.model.identification import Identification
from streamrank.model.solvers.iteration import SolveResult
from streamrank.model.uncertainty import Uncertainty
from streamrank.snapshot import Catalogue, Coefficient, Convergence, Snapshot
from streamrank.storage.store import NEGLIGIBLE_COUNT
from streamrank.storage.update_helpers import find_root

UNSOLVED = Convergence(False, 0, 1.0, 1.0)


class ItemArrays(NamedTuple):
    """The arrays that a snapshot is read from, by node index."""

    records: RecordArray  # dtype ITEM
    marks: RecordArray  # dtype MARK
    weights: Floats
    se: Floats
    scratch: Ints


class SolveLimits(NamedTuple):
    """The stopping criteria of a solve. See `BoardSet.solve_boards`."""

    tol: float
    max_iterations: int | None
    rough_tol: float | None = None


class _SnapshotColumns(NamedTuple):
    slots: Ints
    scores: Floats
    comparisons: Floats
    se: Floats
    component: Ints
    hidden_slots: Ints


class BaseBoard(RankedBoard):
    def __init__(self, name: str, options: ModelOptions) -> None:
        self.name, self.options = name, options
        self.catalogue = Catalogue([])
        self.convergence = UNSOLVED
        self.trace: Sequence[Convergence] = ()
        self.is_stalled = False  # whether the last solve stopped reducing the error
        self.amplification = 1.0  # estimated ratio of the error to one iteration's step
        # Its covariance is by catalogue index. Its `se` is empty, since that is stored by node.
        self.uncertainty: Uncertainty | None = None
        self.identification = Identification({}, {})  # as of the last solve

    def __len__(self) -> int:
        return len(self.catalogue.names)

    @property
    @abstractmethod
    def prior(self) -> float: ...

    @property
    @abstractmethod
    def has_new_events(self) -> bool:
        """Whether events were applied after the last solve."""

    @property
    @abstractmethod
    def is_pairwise(self) -> bool:
        """Whether the board counts every choice as pairs."""

    @property
    def is_exact(self) -> bool:
        return self.convergence.converged and not self.has_new_events

    @property
    def needs_solving(self) -> bool:
        return self.has_new_events or not (self.convergence.converged or self.is_stalled)

    def store_result(self, result: SolveResult) -> None:
        self.convergence, self.trace = result.convergence, result.trace
        self.is_stalled = result.stalled
        # The estimate is halved, because new comparisons may have made the graph mix faster.
        self.amplification = max(result.amplification / 2, 1.0)

    def get_item_nodes(self) -> Ints:
        """Return the node of each item in the catalogue, ascending. By default they start at 1."""
        return np.arange(1, len(self) + 1, dtype=np.uint32)

    def set_uncertainty(self, nodes: Ints, uncertainty: Uncertainty) -> None:
        self.set_standard_errors(nodes, uncertainty.se)
        if (covariance := uncertainty.covariance) and len(covariance.slots):
            covariance = covariance.renumber_slots(self.get_item_nodes().searchsorted(nodes))
        self.uncertainty = uncertainty._replace(se=np.zeros(0), covariance=covariance)

    def _create_snapshot(
        self,
        arrays: ItemArrays,
        item_nodes: Ints,
        no_choice_node: int,
        event_count: int,
        scale: float = 1.0,
        positions: tuple[float, ...] | None = None,
        coefficients: Floats | None = None,
        tie_score: float | None = None,
    ) -> Snapshot:
        """Build a snapshot of the items that have counts and are not hidden.

        `item_nodes` is aligned with the catalogue, `no_choice_node` is −1 without `no_choice`, and
        `scale` converts stored counts to decayed counts.
        """
        dtypes = (np.int32, float, float, float, np.int32, np.int32)
        columns = _SnapshotColumns(*(np.empty(len(item_nodes), dtype) for dtype in dtypes))
        row_count, hidden_count, component_count, mean_score = _fill_columns(
            arrays, item_nodes, no_choice_node, scale, columns
        )
        has_level = self.prior or self.identification.is_level_identified
        if centre := 0.0 if has_level else mean_score:
            columns.scores[:row_count] -= centre
        no_choice_score, uncertainty = None, self.uncertainty
        if no_choice_node >= 0:
            no_choice_score = float(np.log(arrays.weights[no_choice_node]) - centre)
        return Snapshot(
            catalogue=self.catalogue,
            slots=columns.slots[:row_count],
            scores=columns.scores[:row_count],
            comparisons=columns.comparisons[:row_count],
            se=columns.se[:row_count],
            component=columns.component[:row_count],
            components=component_count,
            convergence=UNSOLVED if self.has_new_events else self.convergence,
            board=self.name,
            estimator=self.options.estimator,
            likelihood="pairwise" if self.is_pairwise else "full",
            prior=self.prior,
            events=event_count,
            half_life=self.options.half_life,
            positions=positions,
            no_choice_score=no_choice_score,
            coefficients={} if coefficients is None else self._create_coefficients(coefficients),
            tie_score=tie_score,
            trace=self.trace,
            covariance=uncertainty.covariance if uncertainty else None,
            tie_se=uncertainty.tie_se if uncertainty else None,
            position_se=uncertainty.get_position_se(positions) if uncertainty else None,
            hidden_slots=columns.hidden_slots[:hidden_count].copy() if hidden_count else None,
        )

    def _create_coefficients(self, values: Floats) -> dict[str, Coefficient]:
        options, coefficients = self.options, {}
        for index, name in enumerate(options.feature_names):
            errors = self.uncertainty.coefficient_se if self.uncertainty else ()
            se = float(errors[index]) if index < len(errors) else math.nan
            coefficients[name] = Coefficient(
                float(values[index]),
                None if math.isnan(se) else se,
                relative=options.relative_features[index],
                identified=index not in self.identification.causes,
            )
        return coefficients


def validate_solve_limits(tol: float, max_iterations: int | None) -> None:
    if not 0 < tol < math.inf:
        raise OptionError(f"tol must be a finite number above 0, not {tol!r}")
    if max_iterations is not None and max_iterations < 1:
        raise OptionError(f"max_iterations must be 1 or more, not {max_iterations!r}")


@jit_no_alloc
def _fill_columns(
    arrays: ItemArrays, nodes: Ints, no_choice_node: int, scale: float, columns: _SnapshotColumns
) -> tuple[int, int, int, float]:
    """Return the numbers of rows, hidden items and components, and the mean of all scores."""
    row_count = hidden_count = component_count = item_count = 0
    score_sum, labels = 0.0, arrays.scratch
    if no_choice_node >= 0:
        labels[no_choice_node] = -1
    for slot in range(len(nodes)):
        node = nodes[slot]
        labels[node] = -1  # a component's root is its lowest node, so this precedes any read
        if arrays.marks[node].hidden:
            columns.hidden_slots[hidden_count], hidden_count = slot, hidden_count + 1
        if arrays.records[node].max_count * scale <= NEGLIGIBLE_COUNT:
            continue
        score = np.log(arrays.weights[node])
        score_sum, item_count = score_sum + score, item_count + 1
        if arrays.marks[node].hidden:
            continue
        root_node = find_root(arrays.records, node)
        if labels[root_node] < 0:
            labels[root_node], component_count = component_count, component_count + 1
        columns.slots[row_count], columns.component[row_count] = slot, labels[root_node]
        columns.scores[row_count], columns.se[row_count] = score, arrays.se[node]
        columns.comparisons[row_count] = max(arrays.records[node].comparisons, 0.0) * scale
        row_count += 1
    return row_count, hidden_count, component_count, score_sum / max(item_count, 1)
