"""The information matrix of all of a board's parameters: the sum of the terms of its rows."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from streamrank.common.array_types import Flags, Floats
from streamrank.model import general_entries, general_information, information, ranking_information
from streamrank.model.draw_variance import (
    DrawJoin,
    compute_variance_ratios,
    compute_variances,
    get_half_draws,
)
from streamrank.model.information import MatrixLayout
from streamrank.model.lanes import LANES
from streamrank.model.problem import compute_node_priors
from streamrank.storage.counts import Counts, find_ranking_rows, split_rows
from streamrank.storage.general_rows import GeneralRows


class InformationMatrix(Protocol):
    """An information matrix, whose terms may be on other machines."""

    @property
    def anchor(self) -> Floats: ...
    def compute_diagonal(self) -> Floats: ...
    def to_dense(self) -> Floats: ...
    def multiply_vectors(self, vectors: Floats, result: Floats) -> None: ...
    def sample_noise(self, rng: np.random.Generator) -> Floats: ...
    def has_unequal_teams(self) -> bool: ...


@dataclass(frozen=True)
class LocalMatrix:
    terms: information.SparseTerms
    rankings: ranking_information.RankingTerms | None
    general: general_information.GeneralTerms | None
    is_cancelled: Callable[[], bool] | None

    @property
    def anchor(self) -> Floats:
        return self.terms.anchor

    def compute_diagonal(self) -> Floats:
        self._raise_if_cancelled()
        diagonal = information.compute_diagonal(self.terms)
        if self.rankings:
            diagonal += ranking_information.compute_diagonal(self.rankings, len(diagonal))
        if self.general:
            deviations = general_entries.allocate_deviations(self.general)
            general_entries.add_diagonal(self.general, deviations, diagonal)
        return diagonal

    def to_dense(self) -> Floats:
        dense, next_set = np.zeros((len(self.anchor), len(self.anchor))), 0
        while next_set < len(self.terms.set_totals):
            self._raise_if_cancelled()
            next_set = information.subtract_set_terms(self.terms, dense, next_set)
        next_ranking = 0
        while self.rankings and next_ranking < len(self.rankings.starts) - 1:
            self._raise_if_cancelled()
            next_ranking = ranking_information.add_off_diagonal(self.rankings, dense, next_ranking)
        information.complete_dense(self.terms, dense)
        if len(self.terms.members) or self.rankings:
            self._fill_slot_columns(dense)
        if general := self.general:
            half, next_row = np.zeros_like(dense), 0
            deviations = general_entries.allocate_deviations(general)
            if general_entries.has_only_pairs(general):
                self._raise_if_cancelled()
                general_entries.add_dense_pairs(general, half)
                next_row = len(general.values)
            while next_row < len(general.values):
                self._raise_if_cancelled()
                next_row = general_entries.add_dense_half(general, deviations, half, next_row)
            dense += half
            dense += half.T
        return dense

    def _fill_slot_columns(self, dense: Floats) -> None:
        """Write the slots' rows and columns for the sets and rankings, from matrix products."""
        matrix = replace(self, general=None)
        for start in range(self.terms.slot_offset + 1, len(dense), LANES):
            columns, width = np.empty((len(dense), LANES)), min(LANES, len(dense) - start)
            matrix.multiply_vectors(np.eye(len(dense), LANES, -start), columns)
            dense[:, start : start + width] = columns[:, :width]
            dense[start : start + width] = columns[:, :width].T

    def multiply_vectors(self, vectors: Floats, result: Floats) -> None:
        self._raise_if_cancelled()
        information.multiply_vectors(self.terms, vectors, result)
        if self.rankings:
            ranking_information.add_product(self.rankings, vectors, result)
        if self.general:
            general_information.add_product(self.general, vectors, result)

    def sample_noise(self, rng: np.random.Generator) -> Floats:
        self._raise_if_cancelled()
        noise = information.sample_noise(self.terms, rng)
        if self.rankings:
            ranking_information.add_noise(self.rankings, rng, noise)
        if self.general:
            general_information.add_noise(self.general, rng, noise)
        return noise

    def has_unequal_teams(self) -> bool:
        """Return whether a constant added to all scores changes a probability."""
        if not self.general or len((rows := self.general.rows).members) == len(rows.wins):
            return False
        is_change = np.diff(rows.member_starts, 2) != 0
        is_change[rows.starts[1:-1] - 1] = False
        return bool(is_change.any())

    def scale_terms(self, join: DrawJoin, ratios: Floats) -> "LocalMatrix":
        """Return a copy in which the terms that `join` found are multiplied by `ratios`."""
        terms, general = join.scale_terms(self.terms, ratios)
        terms = terms._replace(anchor=terms.anchor.copy())
        return replace(self, terms=terms, general=general or self.general)

    def _raise_if_cancelled(self) -> None:
        if self.is_cancelled and self.is_cancelled():
            raise CancelledError


@dataclass(frozen=True)
class CovarianceInput:
    """An immutable copy of one board, so that standard errors can be computed on any thread."""

    counts: Counts
    scale: float  # the number of comparisons per stored count
    weights: Floats
    multipliers: Floats  # of the display slots
    in_mean: Flags  # the nodes that may be part of the mean
    prior: float
    mle: bool
    is_no_choice: Flags  # of each node
    general_rows: GeneralRows | None = field(default=None, kw_only=True)
    pair_draws: GeneralRows | None = field(default=None, kw_only=True)
    coefficients: Floats = field(default_factory=lambda: np.zeros(0), kw_only=True)
    # The indices of the redundant features, which have no standard error. Those with a
    # coefficient of 0 are held there, and the others are fitted for all of them.
    fixed_features: tuple[int, ...] = field(default=(), kw_only=True)
    tie_score: float | None = field(default=None, kw_only=True)  # None unless "davidson"
    # The number of fitted `multipliers`, including the first. With 0 they are constants.
    slot_count: int = field(default=0, kw_only=True)
    # The limit on the exact form of the scores' covariance. A larger one is sampled instead.
    max_covariance_bytes: float = field(default=np.inf, kw_only=True)
    # Once this returns true, the next matrix operation raises CancelledError.
    is_cancelled: Callable[[], bool] | None = field(default=None, kw_only=True)

    @property
    def layout(self) -> MatrixLayout:
        tie_count, slot_count = int(self.tie_score is not None), max(int(self.slot_count) - 1, 0)
        return MatrixLayout(len(self.weights), len(self.coefficients), tie_count, slot_count)

    @property
    def has_half_draws(self) -> bool:
        """Whether any draw is stored as two half wins."""
        return any(
            rows and get_half_draws(rows).any() for rows in (self.general_rows, self.pair_draws)
        )

    def build_matrix(self, power: int) -> LocalMatrix:
        """Build the matrix of the local rows, with terms scaled by their mean weight to `power`."""
        priors = compute_node_priors(self.prior, self.is_no_choice, self.mle) / self.scale
        sets, ranked = split_rows(self.counts, find_ranking_rows(self.counts))
        weights, multipliers, layout = self.weights, self.multipliers, self.layout
        terms = information.build_terms(sets, weights, multipliers, priors, power, layout)
        rankings = general = None
        if len(ranked.members):
            rankings = ranking_information.build_terms(ranked, weights, multipliers, power, layout)
        if (rows := self.general_rows) and len(rows.wins):
            if held := [k for k in self.fixed_features if not self.coefficients[k]]:
                rows = rows._replace(features=rows.features.copy())
                rows.features[:, held] = 0.0
            tie_weight = float(np.exp(self.tie_score or 0.0))
            values = np.log(weights), np.array(self.coefficients), np.log(multipliers), tie_weight
            parameters = general_information.Parameters(*values)
            general, tie_information = general_information.build_terms(rows, parameters, layout)
            terms.anchor[layout.tie_index :][: layout.tie_count] += tie_information
        return LocalMatrix(terms, rankings, general, self.is_cancelled)

    def build_matrices(
        self, discounts_draws: bool = True
    ) -> tuple[InformationMatrix, InformationMatrix]:
        """Build the balance equations' Jacobian and variance, which may be one object."""
        jacobian = self.build_matrix(0 if self.mle else 1)
        variance = jacobian if self.mle else self.build_matrix(2)
        if not discounts_draws:
            return jacobian, variance
        if self.pair_draws and self.pair_draws.draws.any():
            terms = jacobian.terms if self.mle else self.build_matrix(0).terms
            join = DrawJoin(terms, None, self.pair_draws, np.arange(len(self.weights)))
            keys, draws = join.list_draws()
            ratios = compute_variance_ratios(join.sum_information(keys), draws)
            variance = variance.scale_terms(join, ratios)
        # Equal general rows are merged, so they need no join.
        if (general := variance.general) and (draws := get_half_draws(general.rows)).any():
            general = general._replace(values=compute_variances(general.values, draws))
            terms = variance.terms._replace(anchor=variance.anchor.copy())
            variance = replace(variance, terms=terms, general=general)
        return jacobian, variance
