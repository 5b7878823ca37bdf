"""A complete fit through the library, compared with other rating libraries on the same input.

Needs the `bench` extra. Each peer is warmed up, and conversion to its input format is not timed.
"""

import gzip
import time
from functools import partial

import click
import numpy as np
import orjson

import streamrank
from benchmarks.games import GameSampler
from benchmarks.harness import compare_runners, get_data_directory, time_call, tune_tolerance


def compute_error(items, scores, expected):
    difference = np.asarray(scores) - [expected[str(item)] for item in items]
    return np.abs(difference - difference.mean()).max()


def sample_arena_votes(interned):
    """Sample 1.7 million decisive votes. With `interned`, equal names are one string object."""
    with gzip.open(get_data_directory() / "arena.jsonl.gz") as lines:
        rows = [row for row in map(orjson.loads, lines) if "loser" in row]
    weights = np.array([row["weight"] for row in rows], float)
    votes = np.random.default_rng(0).choice(len(rows), 1_700_000, p=weights / weights.sum())
    names = {}
    columns = [
        np.array([names.setdefault(row[side], row[side]) for row in rows], object)[votes].tolist()
        for side in ("winner", "loser")
    ]
    return columns if interned else orjson.loads(orjson.dumps(columns))


def compare_on_arena(rounds, interned):
    import evalica
    import pandas as pd
    from arena_rank.models.bradley_terry import BradleyTerry
    from arena_rank.utils.data_utils import PairDataset

    winners, losers = sample_arena_votes(interned)
    outcomes = [evalica.Winner.X] * len(winners)
    frame = pd.DataFrame({"model_a": winners, "model_b": losers, "winner": "model_a"})
    exact = evalica.bradley_terry(winners, losers, outcomes, tolerance=1e-12, limit=10_000).scores
    expected = np.log(exact).to_dict()

    def fit_ranker(with_se):
        ranker = streamrank.Ranker(prior=0)
        ranker.update_pairs(winners, losers)
        return ranker.solve(with_se=with_se)

    def time_ranker(with_se):
        seconds, snapshot = time_call(fit_ranker, with_se)
        return seconds, compute_error(snapshot.items, snapshot.scores, expected)

    def time_evalica(tolerance):
        solve = partial(evalica.bradley_terry, tolerance=tolerance, limit=9999)
        seconds, fit = time_call(solve, winners, losers, outcomes)
        return seconds, compute_error(fit.scores.index, np.log(fit.scores), expected)

    def fit_arena_rank():
        data = PairDataset.from_pandas(frame)
        fit = BradleyTerry(n_competitors=len(data.competitors)).compute_ratings_and_cis(data)
        return {key: np.asarray(value) for key, value in fit.items()}

    def time_arena_rank():
        seconds, fit = time_call(fit_arena_rank)
        scores = fit["ratings"] * np.log(10) / 400
        return seconds, compute_error(fit["competitors"], scores, expected)

    time_ranker(True), time_arena_rank()
    tolerance = tune_tolerance(lambda t: time_evalica(t)[1], 1e-5, 1e-4)
    kind = "one string object per model" if interned else "one string object per vote"
    runners = {"streamrank": partial(time_ranker, False)}
    runners["evalica"] = partial(time_evalica, tolerance)
    compare_runners(f"1.7M votes on {len(expected)} models, {kind}", runners, 1e-5, rounds)
    runners = {"streamrank": lambda: time_ranker(True), "arena-rank": time_arena_rank}
    compare_runners("With intervals (arena-rank's own tolerance)", runners, 1e-2, rounds)


def compare_with_choix(shape, rounds, items=6000):
    """Compare with choix's fastest method, one-pass LSR. It receives the prior as extra games."""
    import choix

    orders = GameSampler(items).sample_rankings(100_000, 2 if shape == "pairs" else 5).tolist()
    data = orders + [game for item in range(items) for game in ([item, items], [items, item])]
    if shape == "pairs":
        columns, peer = np.array(orders).T.tolist(), choix.lsr_pairwise
    elif shape == "slates":
        events = [{"items": order, "winner": order[0]} for order in orders]
        data, peer = [(order[0], order[1:]) for order in data], choix.lsr_top1
    else:
        events, peer = [{"ranking": order} for order in orders], choix.lsr_rankings
    expected = dict(zip(map(str, range(items + 1)), peer(items + 1, data), strict=True))

    def fit_ranker():
        ranker = streamrank.Ranker(estimator="asr")
        ranker.update_pairs(*columns) if shape == "pairs" else ranker.update(events)
        return ranker.solve()

    def time_ranker():
        time.sleep(0.3)  # wait for choix's BLAS threads to stop spinning
        seconds, snapshot = time_call(fit_ranker)
        return seconds, compute_error(snapshot.items, snapshot.scores, expected)

    def time_choix():
        seconds, scores = time_call(peer, items + 1, data)
        return seconds, compute_error(range(items + 1), scores, expected)

    time_ranker()
    runners = {"streamrank": time_ranker, f"choix {peer.__name__}": time_choix}
    compare_runners(f"{items:,} items, 100,000 {shape}", runners, 1e-5, rounds)


@click.command(help=__doc__)
@click.option("--rounds", default=5)
def main(rounds):
    for shape in ("pairs", "slates", "rankings"):
        compare_with_choix(shape, rounds)
    for interned in (True, False):
        compare_on_arena(rounds, interned)


if __name__ == "__main__":
    main()
