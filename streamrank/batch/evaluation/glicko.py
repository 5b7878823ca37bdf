"""The Glicko-2 baseline, after Glickman's "Example of the Glicko-2 system".

An item's rating period is closed when it next plays in a later one, so idle items cost nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from streamrank.batch.evaluation.elo import INTERCEPT, SCORE_PER_POINT, update_intercept
from streamrank.batch.evaluation.games import GameBatch, GameEncoder
from streamrank.batch.evaluation.results import PredictionScore
from streamrank.batch.evaluation.slates import SlateBatch
from streamrank.common.array_types import Floats, RecordArray, create_record_dtype
from streamrank.common.jit import jit_inline, jit_internal, jit_no_alloc
from streamrank.events import EventBatch
from streamrank.storage.rows import grow_array

_TAU = 0.5  # limits the change of a volatility
_VOLATILITY_TOLERANCE, _MAX_ITERATIONS = 1e-6, 100
_MAX_GAP = 30.0  # keeps probabilities away from 0 and 1 when large weights make a rating diverge
# The first three fields are as of the start of `period`. The sums are over its games so far.
PLAYER = create_record_dtype(
    rating="f8", variance="f8", volatility="f8", period="f8", information="f8", gradient="f8"
)


class _GlickoSettings(NamedTuple):
    period: float
    variance: float  # of a new item, and the maximum after idle periods
    volatility: float  # of a new item
    position_bias: bool


class GlickoBaseline:
    """Predicts a batch as if each open period ended before it. Ratings are in natural log-odds.

    A team's rating and variance are the sums of its members'. Under `position_bias`, a home
    advantage is learned as in Elo. `deviation` is in Elo points, and `period` in the games' time.
    """

    def __init__(
        self,
        encoder: GameEncoder,
        period: float,
        deviation: float,
        volatility: float,
        position_bias: bool = False,
    ) -> None:
        self.players, self._homes = np.zeros(0, PLAYER), np.zeros(0, INTERCEPT)
        variance = (deviation * SCORE_PER_POINT) ** 2
        self._settings = _GlickoSettings(float(period), variance, float(volatility), position_bias)
        self._encoder = encoder

    def replay_batch(
        self, chunks: list[EventBatch], slates: SlateBatch | None, is_scored: bool
    ) -> PredictionScore:
        batches, sums = self._encoder.encode_chunks(chunks), np.zeros(3)
        for games in batches:
            self.players = grow_array(self.players, int(games.items.max(initial=0)) + 1)
            self._homes = grow_array(self._homes, int(games.boards.max(initial=0)) + 1)
            if is_scored:
                _score_games(self.players, self._homes, games, self._settings, sums)
        for games in batches:
            _update_players(self.players, self._homes, games, self._settings)
        return PredictionScore(*sums.tolist())


@jit_inline
def _compute_attenuation(variance: float) -> float:
    """Return Glickman's g."""
    return 1 / math.sqrt(1 + 3 * variance / math.pi**2)


@jit_inline
def _compute_probability(gap: float) -> float:
    return 1 / (1 + math.exp(-min(max(gap, -_MAX_GAP), _MAX_GAP)))


@jit_inline
def _compute_posterior(player: Any, volatility: float) -> tuple[float, float]:
    """Return the rating and the variance at the end of the item's open period (steps 6 and 7)."""
    variance = 1 / (1 / (player.variance + volatility**2) + max(player.information, 0.0))
    return player.rating + variance * player.gradient, variance


@jit_inline
def _add_idle_variance(variance: float, volatility: float, count: float, limit: float) -> float:
    return max(variance, min(variance + max(count, 0.0) * volatility**2, limit))


@jit_internal
def _compute_slope(player: Any, log_variance: float) -> float:
    """Return Glickman's f, whose root is the logarithm of the new squared volatility."""
    drift = math.exp(log_variance)
    total = player.variance + 1 / player.information + drift
    surprise = (player.gradient / player.information) ** 2 - total
    prior_slope = (log_variance - 2 * math.log(player.volatility)) / _TAU**2
    return float(drift * surprise / (2 * total**2) - prior_slope)


@jit_internal
def _solve_volatility(player: Any) -> float:
    """Return the new volatility, by the Illinois algorithm (step 5)."""
    first = 2 * math.log(player.volatility)
    excess = (player.gradient / player.information) ** 2 - player.variance - 1 / player.information
    second = math.log(excess) if excess > 0 else first - _TAU
    while excess <= 0 and _compute_slope(player, second) < 0:
        second -= _TAU
    first_slope, second_slope = _compute_slope(player, first), _compute_slope(player, second)
    for _ in range(_MAX_ITERATIONS):
        if abs(second - first) <= _VOLATILITY_TOLERANCE or first_slope == second_slope:
            break
        middle = first + (first - second) * first_slope / (second_slope - first_slope)
        middle_slope = _compute_slope(player, middle)
        if middle_slope * second_slope <= 0:
            first, first_slope = second, second_slope
        else:
            first_slope /= 2
        second, second_slope = middle, middle_slope
    return math.exp(first / 2)


@jit_internal
def _open_period(player: Any, period: float, settings: _GlickoSettings) -> None:
    if not player.volatility:
        player.variance, player.volatility = settings.variance, settings.volatility
    elif period > player.period:
        if player.information > 1e-12:
            player.volatility = min(_solve_volatility(player), math.sqrt(settings.variance))
        rating, variance = _compute_posterior(player, player.volatility)
        player.rating = min(max(rating, -_MAX_GAP), _MAX_GAP)
        idle_count = period - player.period - 1
        player.variance = _add_idle_variance(
            variance, player.volatility, idle_count, settings.variance
        )
    else:
        return
    player.period, player.information, player.gradient = period, 0.0, 0.0


@jit_no_alloc
def _update_players(
    players: RecordArray, homes: RecordArray, games: GameBatch, settings: _GlickoSettings
) -> None:
    for game in range(len(games.results)):
        period, weight = np.floor(games.times[game] / settings.period), games.weights[game]
        home, home_sign = homes[games.boards[game]], games.home_signs[game] * settings.position_bias
        gap, variance = home.rating * home_sign, 0.0
        for member in range(games.starts[game], games.starts[game + 1]):
            player = players[games.items[member]]
            _open_period(player, period, settings)
            gap += games.signs[member] * player.rating
            variance += player.variance
        for member in range(games.starts[game], games.starts[game + 1]):
            player = players[games.items[member]]
            attenuation = _compute_attenuation(max(variance - player.variance, 0.0))
            expected = _compute_probability(attenuation * gap)
            player.information += weight * attenuation**2 * expected * (1 - expected)
            residual = games.signs[member] * (games.results[game] - expected)
            player.gradient += weight * attenuation * residual
        if home_sign:
            expected = _compute_probability(_compute_attenuation(variance) * gap)
            residual = weight * home_sign * (games.results[game] - expected)
            update_intercept(home, residual, abs(weight) * expected * (1 - expected))


@jit_no_alloc
def _score_games(
    players: RecordArray,
    homes: RecordArray,
    games: GameBatch,
    settings: _GlickoSettings,
    sums: Floats,
) -> None:
    """Add the weighted log-loss, hits and weight of the predictions to `sums`."""
    for game in range(len(games.results)):
        period, weight = np.floor(games.times[game] / settings.period), games.weights[game]
        gap, total_variance = homes[games.boards[game]].rating * games.home_signs[game], 0.0
        for member in range(games.starts[game], games.starts[game + 1]):
            player, rating, variance = players[games.items[member]], 0.0, settings.variance
            if player.volatility:
                rating, variance = _compute_posterior(player, player.volatility)
                count = period - player.period
                variance = _add_idle_variance(variance, player.volatility, count, settings.variance)
            gap += games.signs[member] * rating
            total_variance += variance
        if weight > 0:
            expected = _compute_probability(_compute_attenuation(total_variance) * gap)
            result, hit = games.results[game], (np.sign(gap) + 1) / 2
            loss = -result * math.log(expected) - (1 - result) * math.log(1 - expected)
            sums[0] += weight * loss
            sums[1] += weight * (result * hit + (1 - result) * (1 - hit))
            sums[2] += weight
