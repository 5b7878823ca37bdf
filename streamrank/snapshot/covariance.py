"""The covariance of a board's scores, in the form that comparisons of two items need."""

from dataclasses import dataclass, field, replace

import numpy as np

from streamrank.common.array_types import Floats, Ints


@dataclass(frozen=True, eq=False, repr=False)
class ScoreCovariance:
    """The covariance of the scores of the items in `slots`. Other items are uncorrelated.

    It has one of two forms. The exact form is `gap_variances`. The low-rank form, whose size is
    linear in the item count, is diag(`residual_variances`) + `factor` · `factor`ᵀ.
    """

    slots: Ints  # each item's index in the catalogue, ascending
    # The variance of score i − score j for i > j, at index i · (i − 1) / 2 + j.
    gap_variances: Floats | None = None
    factor: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    residual_variances: Floats = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        for array in self._get_arrays():
            array.flags.writeable = False

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._get_arrays())

    def _get_arrays(self) -> list[Floats | Ints]:
        arrays = self.slots, self.gap_variances, self.factor, self.residual_variances
        return [array for array in arrays if array is not None]

    def renumber_slots(self, new_slots: Ints) -> "ScoreCovariance":
        """Return a copy in which slot s is `new_slots[s]`. `new_slots` must be ascending."""
        return replace(self, slots=new_slots[self.slots].astype(np.int32))

    def compute_gap_errors(
        self, slots: Ints, se: Floats, other_slot: int, other_se: float
    ) -> Floats:
        """Compute the standard error of each score in `slots` minus the score of `other_slot`.

        `se` and `other_se` are the items' own standard errors. The result is NaN where either is.
        """
        variances = se**2 + other_se**2
        rows, other_row = self._find_rows(slots), int(self._find_rows(np.array([other_slot]))[0])
        if other_row >= 0:
            is_stored = (rows >= 0) & (rows != other_row) & ~np.isnan(variances)
            variances[is_stored] = self._compute_gap_variances(rows[is_stored], other_row)
        return np.sqrt(np.where(slots == other_slot, 0.0, variances))

    def _find_rows(self, slots: Ints) -> Ints:
        """Return the index of each of `slots` in `self.slots`, or −1."""
        if not len(self.slots):
            return np.full(len(slots), -1)
        rows = self.slots.searchsorted(slots.astype(self.slots.dtype)).clip(max=len(self.slots) - 1)
        return np.where(self.slots[rows] == slots, rows, -1)

    def _compute_gap_variances(self, rows: Ints, other_row: int) -> Floats:
        if self.gap_variances is not None:
            high, low = np.maximum(rows, other_row), np.minimum(rows, other_row)
            return np.asarray(self.gap_variances[high * (high - 1) // 2 + low])
        differences = np.subtract(self.factor[rows], self.factor[other_row], dtype=np.float32)
        residuals = self.residual_variances[rows] + self.residual_variances[other_row]
        return np.asarray(residuals + np.einsum("ij,ij->i", differences, differences))
