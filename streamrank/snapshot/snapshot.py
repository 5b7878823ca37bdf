"""A board's ranking at one moment. It is immutable and holds no counts."""

from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from streamrank.snapshot.catalogue import Catalogue
from streamrank.snapshot.comparison import ComparisonQueries
from streamrank.snapshot.descriptions import describe_terms
from streamrank.snapshot.exploration import ExplorationQueries
from streamrank.snapshot.notebook import render_notes, render_table
from streamrank.snapshot.prediction import PredictionQueries
from streamrank.snapshot.ranking import RankingQueries
from streamrank.snapshot.records import Z95, Convergence, Row

if TYPE_CHECKING:
    import pandas

_NOTEBOOK_ROWS = 25


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot(RankingQueries, PredictionQueries, ComparisonQueries, ExplorationQueries):
    """A board's scores, standard errors and metadata. Every array aligns with `items`."""

    @classmethod
    def create_empty(cls, estimator: str = "asr-mle") -> "Snapshot":
        """Create the snapshot of a board with no events."""
        indices, values = np.zeros(0, np.int64), np.zeros(0)
        arrays = indices, values, values, values, indices
        return cls(Catalogue([]), *arrays, 0, Convergence(True, 0, 0.0, 0.0), estimator=estimator)

    def __repr__(self) -> str:
        return f"<Snapshot of {self.board!r}: {len(self)} items, {self.events} events>"

    def _repr_html_(self) -> str:
        rows = self.top(_NOTEBOOK_ROWS)
        caption = f"<b>{escape(self.board)}</b>: {len(self):,} items"
        caption += f", {self.events:,} events, {escape(self.estimator)}"
        if len(rows) < len(self):
            caption += f"; the first {len(rows)}"
        if not self.convergence.converged:
            caption += ". <b>Not converged</b>"
        if self.components > 1:
            caption += f". Scores compare only within each of {self.components:,} components"
        notes = describe_terms(self)
        return render_table(caption, rows, show_component=self.components > 1) + render_notes(notes)

    def precompute_lookups(self) -> None:
        """Cache the passes over all items that `build_rows`, `find_all` and `sample` need."""
        self.find_all([""])
        self.is_hidden("")
        sorted_bounds = [np.sort(bounds) for bounds in self._bounds]
        vars(self).update(
            log_total=self.log_total,
            _sorted_bounds=sorted_bounds,
            _variances=self._variances,
        )

    def to_pandas(self) -> "pandas.DataFrame":
        """Return all items, best first, with the fields of `Row` and 95% `lower` and `upper`."""
        import pandas

        order = self.find_top_indices(len(self))
        scores, se, intervals = self.scores[order], self.se[order], self.rank_intervals(order)
        ranges = (pandas.arrays.IntegerArray(ranks.copy(), ranks == 0) for ranks in intervals.T)
        fields = self.get_names(order), np.arange(1, len(self) + 1), self.weights[order], scores, se
        columns = *fields, self.comparisons[order], self.component[order], *ranges
        bounds = {"lower": scores - Z95 * se, "upper": scores + Z95 * se}
        rates = {} if self.click_rates is None else {"click_rate": self.click_rates[order]}
        rates |= {name: values[order] for name, values in self.forecast_columns.items()}
        return pandas.DataFrame(dict(zip(Row._fields, columns, strict=True)) | bounds | rates)
