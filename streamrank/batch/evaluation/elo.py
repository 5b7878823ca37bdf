"""The Elo baseline. For a set of any size, the update is K times (result − expected result)."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streamrank.boards import LocalBoardSet
from streamrank.common.array_types import Bytes, Floats, Ints, RecordArray, create_record_dtype
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.storage.counts import Counts, is_ranking
from streamrank.storage.general_rows import (
    GeneralRows,
    get_alternative_range,
    get_first_members,
    get_side_range,
)
from streamrank.storage.general_table import GeneralTable
from streamrank.storage.rows import grow_array
from streamrank.storage.store import SLOT_COUNT, CountStore

SCORE_PER_POINT = math.log(10) / 400  # the score difference of one Elo point
_MAX_RATING = 100.0  # keeps exp() finite when large event weights make a rating diverge
_MIN_SLOT_INFORMATION = 10.0  # limits the first steps of a slot's rating
_MAX_SLOT_INFORMATION = 500.0  # that of 2,000 even games, so that the rating follows a trend
INTERCEPT = create_record_dtype(rating="f8", information="f8")
_MIN_FEATURE_COUNT, _MAX_FEATURE_COUNT = 40.0, 2000.0  # the same limits, in games
_FEATURE = create_record_dtype(value="f8", variance="f8", count="f8")


class _EloParameters(NamedTuple):
    ratings: Floats
    slots: RecordArray  # aligned with the store's flattened `multipliers`
    ties: RecordArray  # by board; dtype INTERCEPT
    features: RecordArray  # by board and feature


class EloBaseline:
    """Updates ratings per event, but predicts a batch from the ratings before it.

    Under `position_bias`, each slot after the first has a rating that is added to its item's. It is
    fitted by online Newton steps. For two sides, that is a home advantage. The tie score and the
    coefficients are fitted likewise. A team's rating is the sum of its members' ratings, and each
    member receives the team's update.
    """

    def __init__(
        self,
        k: float,
        options: ModelOptions,
        overrides: Mapping[str, ModelOptions],
        store: StoreOptions,
    ) -> None:
        self.boards = LocalBoardSet(options, overrides, store, self._apply_counts, self._apply_rows)
        self._step, self._ratings, self._store = k * SCORE_PER_POINT, np.zeros(0), CountStore()
        self._slots = np.zeros(0, INTERCEPT)  # aligned with the store's flattened `multipliers`
        self._ties, self._features = np.zeros(0, INTERCEPT), np.zeros((0, 0), _FEATURE)

    def update_weights(self) -> None:
        size = min(len(self._ratings), self._store.get_count("items"))
        np.exp(self._ratings[:size], out=self._store.arrays.weights[:size])
        multipliers = self._store.arrays.multipliers.reshape(-1)[: len(self._slots)]
        np.exp(self._slots["rating"][: len(multipliers)], out=multipliers)
        ties = self._ties["rating"][: len(self._store.boards)]
        self._store.boards["tie_score"][: len(ties)] = ties
        board_count, feature_count = self._features.shape
        self._store.coefficients[:board_count, :feature_count] = self._features["value"]

    def _apply_counts(self, store: CountStore, counts: Counts) -> None:
        boards = store.arrays.items["board"][counts.members]
        slot_indices = self._register_slots(store, boards, counts.slots)
        scratch = np.empty((2, len(counts.members) + 1))
        _update_ratings(self._ratings, self._slots, counts, slot_indices, self._step, scratch)

    def _apply_rows(self, store: CountStore, _table: GeneralTable, rows: GeneralRows) -> None:
        boards = store.arrays.items["board"][get_first_members(rows)]
        side_boards = np.repeat(boards, np.diff(rows.starts))
        slot_indices = self._register_slots(store, side_boards, rows.slots)
        self._ties = grow_array(self._ties, len(store.boards))
        if (previous := self._features).shape != store.coefficients.shape:
            self._features = np.zeros(store.coefficients.shape, _FEATURE)
            self._features[: len(previous), : previous.shape[1]] = previous
        parameters = _EloParameters(self._ratings, self._slots, self._ties, self._features)
        _update_rows(parameters, rows, boards, slot_indices, self._step, np.empty(len(rows.wins)))

    def _register_slots(self, store: CountStore, boards: Ints, slots: Bytes) -> Ints:
        """Grow the arrays to the size of `store`. Return the index of each of `slots`."""
        self._store, self._ratings = store, grow_array(self._ratings, store.get_count("items"))
        self._slots = grow_array(self._slots, store.arrays.multipliers.size)
        np.maximum.at(store.boards["slots"], boards, slots.astype(np.int32) + 1)
        return np.asarray(store.boards["multipliers"][boards] * np.int64(SLOT_COUNT) + slots)


@jit_inline
def _clip_rating(rating: float) -> float:
    return min(max(rating, -_MAX_RATING), _MAX_RATING)


@jit_inline
def update_intercept(record: Any, residual: float, information: float) -> None:
    """Take one online Newton step on the rating of a slot or of a draw."""
    record.information = min(record.information, _MAX_SLOT_INFORMATION) + information
    step = residual / (record.information + _MIN_SLOT_INFORMATION)
    record.rating = _clip_rating(record.rating + step)


@jit_no_alloc
def _update_ratings(
    ratings: Floats,
    slots: RecordArray,
    counts: Counts,
    slot_indices: Ints,
    step: float,
    scratch: Floats,
) -> None:
    for pair in range(len(counts.winners)):
        winner, loser = counts.winners[pair], counts.losers[pair]
        change = step * counts.pair_wins[pair] / (1 + np.exp(ratings[winner] - ratings[loser]))
        ratings[winner] = _clip_rating(ratings[winner] + change)
        ratings[loser] = _clip_rating(ratings[loser] - change)
    suffix_sums, rates = scratch[0], scratch[1]
    for row in range(len(counts.starts) - 1):
        start, end = counts.starts[row], counts.starts[row + 1]
        choice_count = suffix_sums[end] = rates[end] = 0.0
        for index in range(end - 1, start - 1, -1):
            strength = np.exp(ratings[counts.members[index]] + slots[slot_indices[index]].rating)
            suffix_sums[index], rates[index] = suffix_sums[index + 1] + strength, 0.0
            choice_count += counts.set_wins[index]
        # `rate` is Σ count / total strength, over the choices in which the member is an opponent.
        rate = 0.0 if is_ranking(counts, start) else choice_count / suffix_sums[start]
        for index in range(start, end):
            item, slot = counts.members[index], slots[slot_indices[index]]
            strength, own_rate = np.exp(ratings[item] + slot.rating), 0.0
            if is_ranking(counts, start):
                first_opponent = start + counts.opponent_offsets[index]
                own_rate = counts.set_wins[index] / (strength + suffix_sums[first_opponent])
                rates[first_opponent] += own_rate
            rate += rates[index]
            expected = strength * (rate + own_rate)
            residual = counts.set_wins[index] - expected
            ratings[item] = _clip_rating(ratings[item] + step * residual)
            if counts.slots[index] and choice_count:
                information = abs(expected) * max(1 - expected / choice_count, 0.0)
                update_intercept(slot, residual, information)


@jit_no_alloc
def _update_rows(
    parameters: _EloParameters,
    rows: GeneralRows,
    boards: Ints,
    slot_indices: Ints,
    step: float,
    values: Floats,
) -> None:
    """Update from each row in order. `values` holds each side's utility, strength and residual."""
    ratings, slots, ties, features = parameters
    feature_count = min(rows.features.shape[1], features.shape[1])
    for row in range(len(boards)):
        board, first, max_utility = boards[row], np.int64(rows.starts[row]), -np.inf
        choice_count = draw_count = rows.draws[row] * rows.has_draw[row]
        for side in get_alternative_range(rows, row):
            utility = slots[slot_indices[side]].rating
            for member in get_side_range(rows, side):
                utility += ratings[rows.members[member]]
            for feature in range(feature_count):
                utility += features[board, feature].value * rows.features[side, feature]
            values[side], max_utility = utility, max(max_utility, utility)
            choice_count += rows.wins[side]
        total = draw = 0.0
        for side in get_alternative_range(rows, row):
            values[side] = np.exp(values[side] - max_utility)
            total += values[side]
        if rows.has_draw[row]:
            draw = np.exp(ties[board].rating) * np.sqrt(values[first] * values[first + 1])
            total += draw
            draw /= total
            information = abs(choice_count) * draw * (1 - draw)
            update_intercept(ties[board], draw_count - choice_count * draw, information)
        for side in get_alternative_range(rows, row):
            share = values[side] / total + draw / 2
            values[side] = residual = rows.wins[side] + draw_count / 2 - choice_count * share
            for member in get_side_range(rows, side):
                item = rows.members[member]
                ratings[item] = _clip_rating(ratings[item] + step * residual)
            if rows.slots[side]:
                information = abs(choice_count) * share * (1 - share)
                update_intercept(slots[slot_indices[side]], residual, information)
        for feature in range(feature_count):
            _update_coefficient(features[board, feature], rows, row, feature, values, choice_count)


@jit_inline
def _update_coefficient(
    record: Any, rows: GeneralRows, row: int, feature: int, residuals: Floats, choice_count: float
) -> None:
    """Take one step, scaled by the feature's mean variance within a row, so that units cancel."""
    origin = rows.features[rows.starts[row], feature]
    side_count = float(rows.starts[row + 1] - rows.starts[row])
    gradient = total = squares = 0.0
    for side in get_alternative_range(rows, row):
        value = rows.features[side, feature] - origin
        gradient += residuals[side] * value
        total += value
        squares += value * value
    variance = (squares - total * total / side_count) / side_count
    if choice_count != 0 and variance > 0:
        record.count = min(record.count, _MAX_FEATURE_COUNT) + abs(choice_count)
        record.variance += (variance - record.variance) * abs(choice_count) / record.count
        record.value += gradient / (record.variance * (record.count + _MIN_FEATURE_COUNT))
