"""A snapshot's fields, and the lookup of items by id."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.snapshot.catalogue import Catalogue
from streamrank.snapshot.covariance import ScoreCovariance
from streamrank.snapshot.records import Anchor, Coefficient, Convergence


@dataclass(frozen=True, eq=False, repr=False)
class SnapshotData:
    """The base class of each group of queries. Every array aligns with `items`."""

    catalogue: Catalogue
    slots: Ints  # each item's index in the catalogue, ascending
    scores: Floats
    comparisons: Floats
    se: Floats  # NaN until first computed
    component: Ints  # scores compare only within one; numbered from 0
    components: int
    convergence: Convergence
    board: str = "default"
    estimator: str = "asr-mle"
    prior: float = 1.0  # the strength in use, also when it was chosen automatically
    events: int = 0
    positions: tuple[float, ...] | None = None  # each display slot's multiplier
    no_choice_score: float | None = None
    trace: Sequence[Convergence] = ()  # after each iteration of the last solve
    version: int = 0
    time: datetime | None = None
    offsets: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    # Fields added after 0.1.0 need a class-level default, because its pickles lack them.
    likelihood: Literal["full", "pairwise"] = "full"
    hidden_slots: Ints | None = None  # each hidden item's index in the catalogue, ascending
    coefficients: Mapping[str, Coefficient] = field(default_factory=dict)  # by feature name
    tie_score: float | None = None  # the intercept of a draw, under tie_model="davidson"
    tie_se: float | None = None
    position_se: tuple[float, ...] | None = None  # of the logarithm of each of `positions`
    half_life: float | Literal["auto"] | None = None  # in seconds
    # The next three are None unless `half_life` is "auto". See `PredictionQueries`.
    variances: Floats | None = None
    item_offsets: Floats | None = None  # the effect of each item's activity on its utility
    new_item_variance: float | None = None
    covariance: ScoreCovariance | None = None  # None until `se` is computed, and in a reader
    anchor: Anchor | None = None  # set by `anchor_scores`
    anchor_source: Self | None = None  # the snapshot that `anchor_scores` derived this one from

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"coefficients": {}} | state)  # a factory leaves no class-level default

    def __post_init__(self) -> None:
        for array in (self.slots, self.scores, self.comparisons, self.se, self.component):
            array.flags.writeable = False
        for column in (self.variances, self.item_offsets):
            if column is not None:
                column.flags.writeable = False

    def __len__(self) -> int:
        return len(self.scores)

    def __contains__(self, item: str | int) -> bool:
        return self.find_index(item) is not None

    @cached_property
    def items(self) -> list[str]:
        """The ids, as text."""
        return self.get_names(np.arange(len(self)))

    @property
    def unanchored(self) -> Self:
        """This snapshot with the fitted scores and `se`, as they were before `anchor_scores`."""
        return self if self.anchor_source is None else self.anchor_source

    @property
    def forecast_columns(self) -> dict[str, Floats]:
        """`variances` and `item_offsets` by their published names; empty if there are none."""
        if self.variances is None or self.item_offsets is None:
            return {}
        return {"variance": self.variances, "offset": self.item_offsets}

    def get_names(self, indices: Ints) -> list[str]:
        """Return the item ids at `indices`."""
        return list(map(self.catalogue.names.__getitem__, self.slots[indices].tolist()))

    def find_index(self, item: str | int) -> int | None:
        """Return the index of `item` in the arrays, or None if it is not published."""
        index = int(self.find_all([item])[0])
        return None if index < 0 else index

    def get_index(self, item: str | int) -> int:
        """Return the index of `item` in the arrays. Raises KeyError if it is not published."""
        if (index := self.find_index(item)) is None:
            raise KeyError(f"no item {str(item)!r} on board {self.board!r}")
        return index

    def find_all(self, items: Iterable[str | int]) -> Ints:
        """Return each item's index in the arrays, or −1 if it is not published."""
        name_count = int(self.slots[-1]) + 1 if len(self) else 0
        found = (self.catalogue.find_index(str(item), name_count) for item in items)
        slots = np.array([-1 if slot is None else slot for slot in found], np.int64)
        if not len(self):
            return np.full(len(slots), -1)
        indices = self.slots.searchsorted(slots.astype(self.slots.dtype)).clip(max=len(self) - 1)
        return np.where(self.slots[indices] == slots, indices, -1)

    def is_hidden(self, item: str | int) -> bool:
        """Return whether `item` is marked as hidden, as opposed to published or unseen."""
        if (hidden := self.hidden_slots) is None or not len(hidden):
            return False
        slot = self.catalogue.find_index(str(item), int(hidden[-1]) + 1)
        if slot is None or slot > hidden[-1]:
            return False
        return bool(hidden[hidden.searchsorted(hidden.dtype.type(slot))] == slot)

    def get_scores(self, items: Iterable[str | int]) -> Floats:
        """Return the score of each id in `items`; 0, before any anchor, if it is not published."""
        return take_values(
            self.scores, self.find_all(items), self.anchor.offset if self.anchor else 0
        )


def take_values(values: Floats, indices: Ints, default: float) -> Floats:
    """Return `values[indices]`, with `default` where an index is −1."""
    taken = np.full(len(indices), float(default))
    taken[indices >= 0] = values[indices[indices >= 0]]
    return taken
