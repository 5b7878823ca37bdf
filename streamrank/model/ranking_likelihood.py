"""The log-likelihood of stored rankings and its derivatives, in time linear in their length."""

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.model.segments import accumulate_rows
from streamrank.storage.general_rows import GeneralRows

_MAX_UTILITY = 340.0  # relative to the middle of a row's range, so that squares do not overflow


class RankingLikelihood:
    """Rankings as rows whose alternatives are in rank order. See `Counts.opponent_offsets`."""

    def __init__(self, rows: GeneralRows, opponent_offsets: Ints, sparse_count: int) -> None:
        self._rows, self._sparse_count = rows, sparse_count
        self._starts = starts = rows.starts.astype(np.int64)
        self._row_indices = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        self._winners = np.flatnonzero(rows.wins)
        self._wins = rows.wins[self._winners]
        self._opponents = (starts[self._row_indices] + opponent_offsets)[self._winners]

    def add_derivatives(self, parameters: Floats, gradient: Floats, diagonal: Floats) -> float:
        """Add to the sparse parameters' `gradient` and `diagonal`. Return the log-likelihood."""
        utilities, starts, winners = self._gather_values(parameters), self._starts, self._winners
        bounds = [extreme.reduceat(utilities, starts[:-1]) for extreme in (np.minimum, np.maximum)]
        utilities -= ((bounds[0] + bounds[1]) / 2)[self._row_indices]
        self._strengths = strengths = np.exp(utilities.clip(-_MAX_UTILITY, _MAX_UTILITY))
        opponents = self._sum_opponents(strengths)
        self._totals = totals = strengths[winners] + opponents
        self._rates = rates = self._wins / totals
        self._expected = strengths * self._sum_higher_ranks(rates)  # wins in the others' choices
        self._win_probabilities, self._loss_probabilities = (
            strengths[winners] / totals,
            opponents / totals,
        )
        flows = -self._expected
        flows[winners] += self._wins * self._loss_probabilities
        squares = strengths**2 * self._sum_higher_ranks(rates / totals)
        curvatures = np.maximum(self._expected - squares, 1e-12 * self._expected)
        curvatures[winners] += self._wins * self._win_probabilities * self._loss_probabilities
        gradient[: self._sparse_count] += self._scatter_values(flows)
        diagonal += self._scatter_values(curvatures)
        return float(self._wins @ np.log(self._win_probabilities))

    def multiply_vector(self, vector: Floats) -> Floats:
        """Multiply `vector` by the information at the last point of `add_derivatives`."""
        values, winners = self._gather_values(vector), self._winners
        opponent_means = self._sum_opponents(self._strengths * values) / self._totals
        means = self._win_probabilities * values[winners] + opponent_means
        products = self._expected * values
        products -= self._strengths * self._sum_higher_ranks(self._rates * means)
        deviations = self._loss_probabilities * values[winners] - opponent_means
        products[winners] += self._wins * self._win_probabilities * deviations
        return self._scatter_values(products)

    def _gather_values(self, vector: Floats) -> Floats:
        return np.add.reduceat(vector[self._rows.members], self._rows.member_starts[:-1])

    def _scatter_values(self, values: Floats) -> Floats:
        member_values = np.repeat(values, np.diff(self._rows.member_starts))
        return np.asarray(np.bincount(self._rows.members, member_values, self._sparse_count))

    def _sum_opponents(self, values: Floats) -> Floats:
        """For each winner, sum the `values` of the lower-ranked alternatives."""
        return np.asarray(accumulate_rows(self._starts, values, True)[self._opponents])

    def _sum_higher_ranks(self, values: Floats) -> Floats:
        """For each alternative, sum the `values` of the higher-ranked winners."""
        increments = np.bincount(self._opponents, values, len(self._row_indices))
        return accumulate_rows(self._starts, increments.astype(float), False)
