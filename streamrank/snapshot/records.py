"""The value types that a snapshot returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamrank.common.array_types import Floats

Z95 = 1.959963984540054  # the half-width of a 95% interval, in standard errors


@dataclass(frozen=True)
class Convergence:
    """A solve's accuracy. `converged` implies a true score error within ten times `tol`."""

    converged: bool
    iterations: int
    residual: float  # total-variation size of the last step
    error: float  # estimated largest score error


class Trace(Sequence[Convergence]):
    """A solve's iterations. Each `Convergence` is created on access, as most are never read."""

    COLUMN_COUNT = 4

    def __init__(self, rows: Floats) -> None:
        """Wrap `rows`, which has one column for each field of `Convergence`."""
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return tuple(Trace(self._rows[index]))
        converged, iterations, residual, error = self._rows[index].tolist()
        return Convergence(bool(converged), int(iterations), residual, error)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace | tuple) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return repr(tuple(self))


@dataclass(frozen=True)
class Coefficient:
    """The utility of one unit of a feature."""

    value: float
    se: float | None = None  # None until first computed, and if not `identified`
    relative: bool = False  # each value is divided by (the event's total + 1)
    identified: bool = True  # False if the data cannot separate it from the other parameters


@dataclass(frozen=True)
class Anchor:
    """The item that scores and standard errors are relative to."""

    item: str
    value: float  # its score
    offset: float  # the amount added to every fitted score
    cautious: bool  # without the covariance, each `se` is an upper bound


class Comparison(NamedTuple):
    """The difference between the scores of two items, a and b."""

    gap: float  # a's score minus b's
    se: float | None  # None until the `se` of both items is computed
    probability: float | None  # that a's true score is the higher; not the probability of a win
    cautious: bool  # without the covariance, `se` is an upper bound and `probability` nearer to ½
    comparable: bool  # whether both are in one component


class OutcomeProbabilities(NamedTuple):
    """The probabilities of the first side's results. They sum to 1."""

    win: float
    draw: float
    loss: float


class Row(NamedTuple):
    """The published fields of one item."""

    item: str
    rank: int
    weight: float
    score: float
    se: float | None
    comparisons: float
    component: int
    best_rank: int | None  # the range of ranks that is consistent with the 95% intervals
    worst_rank: int | None
