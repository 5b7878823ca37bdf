"""Differences between scores, with standard errors that account for their covariance."""

import math
from dataclasses import replace
from typing import Self, TypeVar

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.common.errors import OptionError
from streamrank.snapshot.data import SnapshotData
from streamrank.snapshot.records import Anchor, Comparison

SnapshotT = TypeVar("SnapshotT", bound="ComparisonQueries")


class ComparisonQueries(SnapshotData):
    """Without `covariance`, the standard error of a gap is its upper bound, the sum of two `se`."""

    def compare(self, a: str | int, b: str | int) -> Comparison:
        """Return the score of `a` minus that of `b`, and the probability that `a` is stronger.

        Raises:
            KeyError: An item is not published.
            ValueError: `a` and `b` are the same item.
        """
        first, second = self.get_index(a), self.get_index(b)
        if first == second:
            raise ValueError(f"a and b must be different items, but both are {str(a)!r}")
        gap = float(self.scores[first] - self.scores[second])
        se = float(self.compute_gap_errors(np.array([first]), second)[0])
        is_comparable = bool(self.component[first] == self.component[second])
        if math.isnan(se):
            return Comparison(gap, None, None, True, is_comparable)
        probability = math.erfc(-gap / max(se, 1e-300) / math.sqrt(2)) / 2
        return Comparison(gap, se, probability, self.covariance is None, is_comparable)

    def compute_gap_errors(self, indices: Ints, other_index: int) -> Floats:
        """Compute the standard error of each score at `indices` minus that at `other_index`."""
        se = self.unanchored.se
        if self.covariance is None:
            return np.where(indices == other_index, 0.0, se[indices] + se[other_index])
        other = int(self.slots[other_index]), float(se[other_index])
        return self.covariance.compute_gap_errors(self.slots[indices], se[indices], *other)

    def anchor_scores(self, item: str | int, value: float = 0.0) -> Self:
        """Return a snapshot in which `item` has score `value`, and `se` is relative to `item`.

        Weights, ranks, rank intervals, probabilities and comparisons do not change.

        Raises:
            KeyError: `item` is not published.
            ValueError: `value` is not finite, or exceeds ±1e9.
        """
        fitted, anchor = self.unanchored, self.resolve_anchor(item, value)
        scores, se = fitted.compute_anchored_columns(np.arange(len(self)), anchor)
        no_choice = fitted.no_choice_score
        return replace(
            self,
            scores=scores,
            se=se,
            no_choice_score=None if no_choice is None else no_choice + anchor.offset,
            anchor=anchor,
            anchor_source=fitted,
        )

    def resolve_anchor(self, item: str | int, value: float) -> Anchor:
        """Return the anchor that gives `item` the score `value`. Raises as `anchor_scores`."""
        offset = validate_anchor_value(value) - float(self.unanchored.scores[self.get_index(item)])
        return Anchor(str(item), float(value), offset, self.covariance is None)

    def compute_anchored_columns(self, indices: Ints, anchor: Anchor) -> tuple[Floats, Floats]:
        """Compute the scores and standard errors at `indices`, relative to `anchor`."""
        scores, anchor_index = self.unanchored.scores, self.get_index(anchor.item)
        gaps = scores[indices] - scores[anchor_index]
        return gaps + anchor.value, self.compute_gap_errors(indices, anchor_index)


def validate_anchor_value(value: float) -> float:
    """Return `value`, or raise ValueError if adding it would round the scores away."""
    if not abs(value) <= 1e9:
        raise ValueError(f"the anchor's value must be a number within ±1e9, not {value!r}")
    return float(value)


def parse_anchor(text: str) -> tuple[str, float | None]:
    """Parse ITEM=VALUE, split at the last "=", or ITEM alone. Raises ValueError."""
    item, separator, value = text.rpartition("=")
    if text and not separator:
        return text, None
    try:
        if item:
            return item, validate_anchor_value(float(value))
    except ValueError:
        pass
    raise ValueError(f"an anchor must be ITEM=VALUE with a number within ±1e9, not {text!r:.200}")


def apply_anchor_option(snapshot: SnapshotT, anchor: str | tuple[str | int, float]) -> SnapshotT:
    """Anchor `snapshot` at "ITEM=VALUE" or (item, value). Raises OptionError."""
    try:
        item, value = parse_anchor(anchor) if isinstance(anchor, str) else anchor
        return snapshot.anchor_scores(item, value or 0.0)
    except (KeyError, TypeError, ValueError) as error:
        raise OptionError(f"invalid anchor {anchor!r:.200}: {error.args[0]}") from None
