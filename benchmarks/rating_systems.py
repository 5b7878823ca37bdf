"""Log-loss and CPU time of `half_life="auto"`, kickscore, whole-history-rating and openskill.

The protocol is that of `streamrank evaluate`: each batch of the last quarter is predicted from the
games before it, and a draw counts as half a win. No system gets home advantage or margins.

kickscore and Whole-History Rating refit the whole history for each batch. So a stream has up to
three tables: all of it, as many of its newest games as kickscore has time for, and as many as every
system has time for.
The peers' settings were selected per stream on a third quarter, by `--tune`.
"""

import argparse
import csv
import gzip
import math
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from itertools import product

import numpy as np
import orjson

from benchmarks.harness import get_data_directory

DAY, YEAR = 86400, 365.25 * 86400
FIRST_FIT_ITERATIONS, REFIT_ITERATIONS = 10, 2
EVALUATE_BATCH_COUNT = 100  # per quarter


def parse_time(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def load_games(stream):
    """Return (winner, loser, is_draw, epoch seconds) for each game, oldest first."""
    if stream == "tennis":
        with gzip.open(get_data_directory() / "tennis.jsonl.gz") as lines:
            events = (orjson.loads(line) for line in lines if b'"ts":"201' in line)
            events = [event for event in events if event["ts"] >= "2015"]
        return [(e["winner"], e["loser"], False, parse_time(e["ts"])) for e in events]
    games = []
    with (get_data_directory() / f"{stream}.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["home_score"].isdigit():
                margin = int(row["home_score"]) - int(row["away_score"])
                sides = (row["home_team"], row["away_team"])[:: -1 if margin < 0 else 1]
                games.append((*sides, margin == 0, parse_time(row["date"])))
    return games


class Streamrank:
    GRID = ((),)

    def __init__(self, draw_rate):
        from streamrank import Ranker

        self._ranker = Ranker(half_life="auto")

    def train_games(self, games, is_first):
        winners, losers, draws, times = zip(*games, strict=True)
        self._ranker.update_pairs(winners, losers, ts=times, ties=draws)
        self._snapshot = self._ranker.solve(tol=1e-2, max_iterations=None if is_first else 5)

    def predict_game(self, first, second, time):
        return self._snapshot.probabilities([first, second])[0]


class Kickscore:
    # The constant's variance, and the variance and years of an exponential kernel.
    GRID = ((0.03, 0.15, 1), (0.03, 0.15, 3), (0.3, 0.3, 3), (0.3, 0.3, 15), (0.75, 0.25, 70))

    def __init__(self, draw_rate, constant, variance, years):
        import kickscore
        from kickscore.kernel import Constant, Exponential

        self._kernel = Constant(constant) + Exponential(variance, years)
        self._has_draws = draw_rate > 0
        self._model = kickscore.BinaryModel()
        if self._has_draws:
            self._model = kickscore.TernaryModel(margin=1.6 * draw_rate)

    def _add_items(self, *names):
        for name in names:
            if name not in self._model.item:
                self._model.add_item(name, self._kernel)
                self._model.item[name].fitter.fit()

    def train_games(self, games, is_first):
        for winner, loser, is_draw, seconds in games:
            self._add_items(winner, loser)
            tie = {"tie": is_draw} if self._has_draws else {}
            self._model.observe([winner], [loser], seconds / YEAR, **tie)
        self._model.fit(max_iter=FIRST_FIT_ITERATIONS if is_first else REFIT_ITERATIONS)

    def predict_game(self, first, second, time):
        self._add_items(first, second)
        probabilities = self._model.probabilities([first], [second], time / YEAR)
        return (1 + probabilities[0] - probabilities[-1]) / 2


class WholeHistoryRating:
    GRID = tuple(product((3, 14, 60), (0.5, 1.5, 4)))  # Elo points squared per day, and prior wins

    def __init__(self, draw_rate, w2, prior_wins):
        from whr.whole_history_rating import WHR

        self._model = WHR({"w2": w2, "initial_prior_wins": prior_wins})
        self._has_draws = draw_rate > 0

    def train_games(self, games, is_first):
        for winner, loser, is_draw, seconds in games:
            self._model.create_game(
                winner, loser, "D" if is_draw else "B", seconds // DAY + 40_000, 0
            )
        self._model.iterate(FIRST_FIT_ITERATIONS if is_first else REFIT_ITERATIONS)

    def predict_game(self, first, second, time):
        model = self._model
        predict = (
            model.win_draw_loss_probabilities if self._has_draws else model.probability_future_match
        )
        probabilities = predict(first, second, account_for_uncertainty=True)
        return (1 + probabilities[0] - probabilities[-1]) / 2


class Openskill:
    GRID = tuple(product((6, 12, 24), (0.2, 0.6, 1.8)))  # beta and tau

    def __init__(self, draw_rate, beta, tau):
        # `predict_win` is a probit, so it is overconfident with the default, logistic model.
        from openskill.models import ThurstoneMostellerFull

        self._model, self._ratings = (
            ThurstoneMostellerFull(beta=beta, tau=tau, epsilon=0.1 + 2 * beta * draw_rate),
            {},
        )

    def _get_teams(self, *names):
        return [[self._ratings.get(name) or self._model.rating()] for name in names]

    def train_games(self, games, is_first):
        for winner, loser, is_draw, _ in games:
            teams = self._model.rate(self._get_teams(winner, loser), ranks=[1, 1 if is_draw else 2])
            (self._ratings[winner],), (self._ratings[loser],) = teams

    def predict_game(self, first, second, time):
        return self._model.predict_win(self._get_teams(first, second))[0]


SYSTEMS = {  # slowest first
    "whole-history-rating": WholeHistoryRating,
    "kickscore": Kickscore,
    "openskill": Openskill,
    "streamrank": Streamrank,
}
SETTINGS = {
    "football": {WholeHistoryRating: (3, 0.5), Kickscore: (0.75, 0.25, 70), Openskill: (6, 0.2)},
    "tennis": {WholeHistoryRating: (60, 1.5), Kickscore: (0.3, 0.3, 3), Openskill: (12, 0.2)},
    "nfl": {WholeHistoryRating: (60, 0.5), Kickscore: (0.03, 0.15, 3), Openskill: (12, 0.2)},
}


def replay_games(name, settings, games, start, batch_count):
    """Return the log-loss of `games[start:]`, and the CPU seconds of training and predicting."""
    warnings.simplefilter("ignore")
    draw_rate = np.mean([game[2] for game in games[:start]])
    warm_up = SYSTEMS[name](draw_rate, *settings)  # imports and compilation are not timed
    warm_up.train_games(games[:200], True)
    warm_up.predict_game(*games[200][:2], games[200][3])
    start_seconds, loss = time.process_time(), 0.0
    system, size = (
        SYSTEMS[name](draw_rate, *settings),
        math.ceil((len(games) - start) / batch_count),
    )
    for offset in range(start, len(games), size):
        is_first = offset == start
        system.train_games(games[0 if is_first else offset - size : offset], is_first)
        for winner, loser, is_draw, seconds in games[offset : offset + size]:
            probability = system.predict_game(winner, loser, seconds)
            loss -= (
                math.log(probability * (1 - probability)) / 2 if is_draw else math.log(probability)
            )
    return loss / (len(games) - start), time.process_time() - start_seconds


def tune_settings(name, games, batch_count):
    prefix, start = games[: len(games) * 3 // 4], len(games) // 2
    for settings in SYSTEMS[name].GRID:
        loss, seconds = replay_games(name, settings, prefix, start, batch_count)
        print(f"  {name} {settings}: {loss:.4f} in {seconds:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--games", type=int, default=7000, help="for every system")
    parser.add_argument("--kickscore-games", type=int, default=24_000)
    parser.add_argument("--batches", type=int, default=20, help="per quarter of those games")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    tables = []
    with ProcessPoolExecutor(2) as pool:
        for stream in arguments.streams:
            games, settings = load_games(stream), SETTINGS[stream]
            if arguments.tune:
                print(stream)
                for name in arguments.systems:
                    tune_settings(name, games[-arguments.games :], arguments.batches)
                continue
            windows = [(2, games, EVALUATE_BATCH_COUNT)]
            has_draws = any(game[2] for game in games)  # they slow Whole-History Rating eightfold
            windows.append((int(has_draws), games[-arguments.kickscore_games :], arguments.batches))
            if has_draws:
                windows.append((0, games[-arguments.games :], arguments.batches))
            for first_index, selected, batch_count in windows:
                names = [name for name in list(SYSTEMS)[first_index:] if name in arguments.systems]
                protocol = selected, len(selected) * 3 // 4, batch_count
                futures = {
                    name: pool.submit(
                        replay_games, name, settings.get(SYSTEMS[name], ()), *protocol
                    )
                    for name in names
                }
                counts = f"{len(selected):,} of {len(games):,} games, {batch_count} test batches"
                tables.append((f"{stream}: {counts}", futures))
        for title, futures in tables:
            print(f"\n{title}")
            for name, future in futures.items():
                loss, seconds = future.result()
                print(f"  {name:22}log-loss {loss:.4f}{seconds:8.2f} s", flush=True)


if __name__ == "__main__":
    main()
