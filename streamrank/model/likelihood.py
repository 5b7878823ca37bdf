"""The log-likelihood of all of a board's counts, as a function of one parameter vector.

Every result is a sum over rows, so the results of a cluster's shards can be added.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.model import row_derivatives
from streamrank.model.ranking_likelihood import RankingLikelihood
from streamrank.storage.counts import Counts, find_ranking_rows, split_rows
from streamrank.storage.general_rows import GeneralRows

MAX_MATRIX_SIZE = 500  # sparse parameters; beyond it, systems are solved by conjugate gradients


class ParameterLayout(NamedTuple):
    """The parameter vector: scores, log slot multipliers, coefficients, and the tie intercept.

    The first two are the sparse parameters, and the last two the dense ones.
    """

    node_count: int
    slot_count: int  # 0 without position bias
    feature_count: int
    has_tie: bool
    no_choice_node: int = -1

    @property
    def sparse_count(self) -> int:
        return self.node_count + self.slot_count

    @property
    def size(self) -> int:
        return self.sparse_count + self.feature_count + self.has_tie

    @property
    def nodes(self) -> slice:
        return slice(self.node_count)

    @property
    def slots(self) -> slice:
        return slice(self.node_count, self.sparse_count)

    @property
    def features(self) -> slice:
        return slice(self.sparse_count, self.sparse_count + self.feature_count)


class Derivatives(NamedTuple):
    """The log-likelihood, its gradient, and the parts of the information, in comparisons."""

    log_likelihood: float
    comparison_count: float
    gradient: Floats
    diagonal: Floats  # of the sparse parameters; a slot's is summed by alternative
    border: Floats  # sparse by dense
    block: Floats  # dense by dense
    matrix: Floats | None  # sparse by sparse; None on a large board, or one with rankings


class Likelihood(Protocol):
    """A log-likelihood, whose rows may be on other machines."""

    def compute_derivatives(self, parameters: Floats) -> Derivatives:
        """Evaluate at `parameters`, which is the point of the other methods from then on."""

    def multiply_vector(self, vector: Floats) -> Floats:
        """Multiply `vector` by the sparse parameters' information."""

    def sum_squared_curvatures(self) -> Floats:
        """Sum, by node, the squared information that two-sided rows give it with other nodes."""


def sum_derivatives(parts: Sequence[Derivatives]) -> Derivatives:
    """Add the derivatives of disjoint sets of rows."""
    fields = zip(*parts, strict=True)
    return Derivatives._make(None if any(v is None for v in f) else sum(f) for f in fields)


class RowLikelihood:
    """The `Likelihood` of counts in this process. `scale` is the comparisons per stored count."""

    def __init__(
        self, counts: Counts, rows: GeneralRows, layout: ParameterLayout, scale: float
    ) -> None:
        self._layout, self._scale = layout, scale
        sets, rankings = split_rows(counts, find_ranking_rows(counts))
        parts = [rows, _convert_pairs(counts), _convert_sets(sets)]
        parts = [_pad_features(part, layout.feature_count) for part in parts if len(part.draws)]
        self._parts = [_add_slot_members(part, layout) for part in parts]
        self._curvatures = [np.zeros(len(part.wins)) for part in parts]
        self._count = float(rankings.set_wins.sum())
        self._count += sum(part.wins.sum() + part.draws.sum(where=part.has_draw) for part in parts)
        self._rankings = None
        if len(rankings.members):
            ranking_rows = _add_slot_members(_convert_sets(rankings), layout)
            offsets = rankings.opponent_offsets
            self._rankings = RankingLikelihood(ranking_rows, offsets, layout.sparse_count)

    def compute_derivatives(self, parameters: Floats) -> Derivatives:
        layout, scale, log_likelihood = self._layout, self._scale, 0.0
        sparse_count, dense_count = layout.sparse_count, layout.size - layout.sparse_count
        has_matrix = sparse_count <= MAX_MATRIX_SIZE and not self._rankings
        gradient, diagonal = np.zeros(layout.size), np.zeros(sparse_count)
        border, block = np.zeros((sparse_count, dense_count)), np.zeros((dense_count, dense_count))
        matrix = np.zeros((sparse_count * has_matrix,) * 2)
        chunk = np.empty((layout.feature_count + 5, row_derivatives.CHUNK_SIZE))
        for rows, curvatures in zip(self._parts, self._curvatures, strict=True):
            sums = row_derivatives.RowSums(gradient, diagonal, border, block, matrix, curvatures)
            log_likelihood += row_derivatives.add_two_sided_rows(rows, parameters, sums, chunk)
            if len(rows.wins) > 2 * len(rows.draws):
                scratch = np.empty((2, layout.feature_count))
                log_likelihood += row_derivatives.add_larger_rows(rows, parameters, sums, scratch)
        if self._rankings:
            log_likelihood += self._rankings.add_derivatives(parameters, gradient, diagonal)
        block += np.tril(block, -1).T
        return Derivatives(
            scale * log_likelihood,
            scale * self._count,
            scale * gradient,
            scale * diagonal,
            scale * border,
            scale * block,
            scale * (matrix + matrix.T) if has_matrix else None,
        )

    def multiply_vector(self, vector: Floats) -> Floats:
        result = np.zeros(self._layout.sparse_count)
        for rows, curvatures in zip(self._parts, self._curvatures, strict=True):
            row_derivatives.add_row_products(rows, curvatures, vector, result)
        if self._rankings:
            result += self._rankings.multiply_vector(vector)
        return self._scale * result

    def sum_squared_curvatures(self) -> Floats:
        layout, result = self._layout, np.zeros(self._layout.sparse_count)
        for rows, curvatures in zip(self._parts, self._curvatures, strict=True):
            starts = rows.member_starts[rows.starts]
            node_counts = np.add.reduceat(rows.members < layout.node_count, starts[:-1], dtype=int)
            squares = (self._scale * curvatures[rows.starts[:-1]]) ** 2 * (node_counts - 1)
            # As in the sweeps' statistics, a row with slots counts as a set and adds nothing.
            squares *= (np.diff(rows.starts) == 2) & (node_counts == np.diff(starts))
            result += np.bincount(rows.members, np.repeat(squares, np.diff(starts)), len(result))
        return result[layout.nodes]


def _create_rows(starts: Ints, members: Ints, slots: Ints, wins: Floats) -> GeneralRows:
    """Create rows that have one member in each alternative, and no features or draws."""
    return GeneralRows(
        starts=starts.astype(np.uint32),
        has_draw=np.zeros(len(starts) - 1, np.bool_),
        draws=np.zeros(len(starts) - 1),
        member_starts=np.arange(len(members) + 1, dtype=np.uint32),
        slots=slots.astype(np.uint8),
        features=np.zeros((len(members), 0)),
        wins=wins,
        members=members.astype(np.uint32),
    )


def _convert_pairs(counts: Counts) -> GeneralRows:
    members = np.column_stack([counts.winners, counts.losers]).ravel()
    wins = np.zeros(len(members))
    wins[::2] = counts.pair_wins
    return _create_rows(np.arange(0, len(members) + 1, 2), members, np.zeros_like(members), wins)


def _convert_sets(counts: Counts) -> GeneralRows:
    return _create_rows(counts.starts, counts.members, counts.slots, counts.set_wins)


def _pad_features(rows: GeneralRows, feature_count: int) -> GeneralRows:
    if rows.features.shape[1] == feature_count:
        return rows
    return rows._replace(features=np.zeros((len(rows.wins), feature_count)))


def _add_slot_members(rows: GeneralRows, layout: ParameterLayout) -> GeneralRows:
    """Make each alternative's slot one of its members, in the rows that depend on the slots."""
    if not layout.slot_count:
        return rows
    is_no_choice = rows.members[rows.member_starts[:-1]] == layout.no_choice_node
    is_dependent = np.logical_or.reduceat((rows.slots > 0) | is_no_choice, rows.starts[:-1])
    has_slot = np.repeat(is_dependent, np.diff(rows.starts)) & ~is_no_choice
    slot_members = rows.slots[has_slot].astype(np.uint32) + np.uint32(layout.node_count)
    ends = rows.member_starts[1:][has_slot].astype(np.int64)
    return rows._replace(
        members=np.insert(rows.members, ends, slot_members),
        member_starts=(rows.member_starts + np.append(0, has_slot.cumsum())).astype(np.uint32),
    )
