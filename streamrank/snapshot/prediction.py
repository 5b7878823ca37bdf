"""The probabilities of an event's outcomes."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import chain

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.snapshot.calibration import compute_calibration_factor
from streamrank.snapshot.data import SnapshotData, take_values
from streamrank.snapshot.records import OutcomeProbabilities
from streamrank.snapshot.sampling import compute_click_rates

Side = str | int | Iterable[str | int]  # an item id, or the ids of a team's members
FeatureValues = Mapping[str, Iterable[float]]  # by feature name, one value per side


class PredictionQueries(SnapshotData):
    """A side's utility is Σ member scores + Σ coefficient × feature value + log slot multiplier.

    Under `half_life = "auto"` the first sum is Σ (score + offset), shrunk for the variances.
    """

    @cached_property
    def click_rates(self) -> Floats | None:
        """Each item's click probability, alone in the first slot; None without `no_choice`."""
        if self.no_choice_score is None:
            return None
        rates = self._compute_click_rates(*self.get_item_utilities(np.arange(len(self))))
        rates.flags.writeable = False
        return rates

    def get_click_rates(self, items: Iterable[Side]) -> Floats | None:
        """Return `click_rates` for `items`, or teams. An id that is not published has score 0."""
        if self.no_choice_score is None:
            return None
        return self._compute_click_rates(*self._sum_members(list(map(get_members, items))))

    def _compute_click_rates(self, utilities: Floats, variances: Floats) -> Floats:
        calibrated = utilities * compute_calibration_factor(variances)
        return compute_click_rates(calibrated, self.unanchored.no_choice_score or 0.0)

    def _sum_members(self, sides: list[list[str]]) -> tuple[Floats, Floats]:
        """Return the sum of the members' utilities and of their variances, for each side."""
        utilities, variances = self.get_item_utilities(self.find_all(chain.from_iterable(sides)))
        starts = np.cumsum([0, *map(len, sides)])[:-1]
        return np.add.reduceat(utilities, starts), np.add.reduceat(variances, starts)

    def get_item_utilities(self, indices: Ints) -> tuple[Floats, Floats]:
        """Return the utility and variance of the items at `indices`, where −1 is a new item."""
        # An anchor's offset would not cancel between teams of different sizes.
        utilities = take_values(self.unanchored.scores, indices, 0.0)
        if self.variances is None or self.item_offsets is None:
            return utilities, np.zeros(len(indices))
        variances = take_values(self.variances, indices, self.new_item_variance or 0.0)
        return utilities + take_values(self.item_offsets, indices, 0.0), variances

    def probabilities(
        self, items: Iterable[Side], features: FeatureValues | None = None, displayed: bool = False
    ) -> Floats:
        """Compute each side's probability of being chosen, given that one of `items` is.

        Args:
            items: The sides: each an id, or a list of ids for a team. An id that is not published
                has score 0.
            features: By name, one value per side, as in an event. An omitted feature has value 0.
            displayed: Treat `items` as in display order, and apply the slot multipliers.

        Raises:
            ValueError: `items` or a team is empty, an id is repeated, a feature is unknown or has
                invalid values, or `displayed` is set and the board has no `position_bias`.
        """
        if isinstance(features, bool | np.bool_):  # `displayed` was the second parameter in 0.1.0
            features, displayed = None, bool(features)
        return _compute_softmax(self._compute_utilities(items, features, displayed))

    def outcome_probabilities(
        self,
        first: Side,
        second: Side,
        features: FeatureValues | None = None,
        displayed: bool = False,
    ) -> OutcomeProbabilities:
        """Compute the probabilities that `first` wins, draws and loses against `second`.

        Without `tie_model="davidson"`, `draw` is 0 and `win` counts a draw as half a win. The
        arguments and errors are those of `probabilities`.
        """
        utilities = self._compute_utilities([first, second], features, displayed)
        return compute_outcome_probabilities(utilities[0], utilities[1], self.tie_score)

    @property
    def even_draw_probability(self) -> float | None:
        """The probability of a draw between equal sides; None without Davidson draws."""
        if self.tie_score is None:
            return None
        return compute_outcome_probabilities(0.0, 0.0, self.tie_score).draw

    def compute_no_choice_probability(
        self, items: Iterable[Side], features: FeatureValues | None = None, displayed: bool = False
    ) -> float | None:
        """Compute the probability that none of `items` is chosen; None without `no_choice`."""
        if (no_choice_score := self.unanchored.no_choice_score) is None:
            return None
        utilities = self._compute_utilities(items, features, displayed)
        return float(_compute_softmax(np.append(utilities, no_choice_score))[-1])

    def _compute_utilities(
        self, items: Iterable[Side], features: FeatureValues | None, displayed: bool
    ) -> Floats:
        sides = _parse_sides(items)
        utilities, variances = self._sum_members(sides)
        utilities *= compute_calibration_factor(variances.mean())
        if features is not None and not hasattr(features, "items"):
            raise ValueError(f"features must map names to one number per side, not {features!r}")
        for name, values in () if features is None else features.items():
            utilities += self._compute_feature_term(name, values, len(sides))
        if displayed:
            if self.positions is None:
                raise ValueError(
                    f"displayed needs position_bias, which is off on board {self.board!r}"
                )
            utilities += np.log(self.positions).take(range(len(sides)), mode="clip")
        return utilities

    def _compute_feature_term(self, name: str, values: Iterable[float], side_count: int) -> Floats:
        if (coefficient := self.coefficients.get(name)) is None:
            known = ", ".join(map(repr, self.coefficients)) or "none"
            raise ValueError(f"no feature {name!r} on board {self.board!r}, which has {known}")
        try:
            array = np.array([] if isinstance(values, str | bytes) else list(values), float)
        except (TypeError, ValueError, OverflowError):
            array = np.zeros(0)
        if array.shape != (side_count,) or not np.isfinite(array).all():
            raise ValueError(
                f"feature {name!r} must be {side_count} finite numbers, one per side,"
                f" not {values!r:.200}"
            )
        with np.errstate(all="ignore"):
            if coefficient.relative and array.sum() <= -1:
                raise ValueError(f"relative feature {name!r} must have a total above -1")
            term = coefficient.value * (
                array / (array.sum() + 1) if coefficient.relative else array
            )
        if not np.abs(term).max() < 1e300:
            raise ValueError(f"feature {name!r} gives no finite utility for {values!r:.200}")
        return np.asarray(term)


def compute_outcome_probabilities(
    first_utility: float, second_utility: float, tie_score: float | None
) -> OutcomeProbabilities:
    """Apply Davidson's model: a draw's utility is `tie_score` plus the sides' mean utility."""
    half_gap = (first_utility - second_utility) / 2
    utilities = np.array([half_gap, -np.inf if tie_score is None else tie_score, -half_gap])
    return OutcomeProbabilities(*_compute_softmax(utilities).tolist())


def _compute_softmax(utilities: Floats) -> Floats:
    strengths: Floats = np.exp(utilities - utilities.max())
    return strengths / float(strengths.sum())


def get_members(side: Side) -> list[str]:
    """Return the ids on `side`, as text."""
    is_team = not isinstance(side, str | bytes) and isinstance(side, Iterable)
    return list(map(str, side)) if is_team else [str(side)]  # type: ignore[arg-type]


def _parse_sides(items: Iterable[Side]) -> list[list[str]]:
    sides = [] if isinstance(items, str) else list(map(get_members, items))
    if not sides or not all(sides) or len(set(chain.from_iterable(sides))) < sum(map(len, sides)):
        raise ValueError(
            "items must be a list of one or more different items, or of non-empty teams with no"
            f" member in common, not {items!r:.200}"
        )
    return sides
