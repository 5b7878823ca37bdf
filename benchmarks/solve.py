"""Time of a cold solve to a true score error of 1e-6, excluding ingest.

Every implementation gets the largest tolerance that reaches that error. The time of streamrank
covers all of `Ranker.solve`, snapshot included.
"""

import os
import pickle
from functools import partial

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # with two, L-BFGS takes over twice as long

import click
import numpy as np

import streamrank
from benchmarks import games, scipy_peers
from benchmarks.harness import STALLED, compare_runners, time_call, tune_tolerance

TARGET = 1e-6


def create_runners(winners, losers, estimator):
    wins = scipy_peers.count_wins(winners, losers, max(winners.max(), losers.max()) + 1)
    expected, losses = scipy_peers.solve_reference(estimator, wins), wins.sum(axis=0)
    ranker = streamrank.Ranker(estimator=estimator)
    ranker.update_pairs(winners, losers)
    pickled = pickle.dumps(ranker)

    def time_ranker(tolerance):
        seconds, snapshot = time_call(pickle.loads(pickled).solve, tolerance)
        return seconds, np.abs(snapshot.scores - expected[np.array(snapshot.items, int)]).max()

    def time_peer(peer, tolerance):
        seconds, scores = time_call(peer, wins, losses, None, tolerance)
        return seconds, np.abs(scores - expected).max()

    peers = dict(scipy_peers.PEERS[estimator])
    if estimator == "asr":
        peers["the paper's power method in SciPy"] = scipy_peers.solve_power_method
    solvers = {"streamrank": time_ranker}
    solvers |= {name: partial(time_peer, peer) for name, peer in peers.items()}
    tuned = {}
    for name, solver in solvers.items():
        start = {"SciPy Newton-CG": 1e-2, "streamrank": 1e-3, "SciPy bicgstab, scaled": 1e-5}
        tolerance = tune_tolerance(lambda t, e=solver: e(t)[1], TARGET, start.get(name, 1e-6))
        is_stalled = name in peers and solver(tolerance)[1] > TARGET
        tuned[name + STALLED if is_stalled else name] = partial(solver, tolerance)
    return tuned | {"streamrank at its default tol": partial(time_ranker, 1e-6)}


@click.command(help=__doc__)
@click.option("--rounds", default=5)
def main(rounds):
    for name, pairs in (("tennis", games.load_tennis()), ("a ladder", games.sample_ladder())):
        times = {}
        for estimator in ("asr", "asr-mle"):
            title, runners = f"Cold {estimator} solve of {name}", create_runners(*pairs, estimator)
            times[estimator] = compare_runners(title, runners, TARGET, rounds)["streamrank"]
        print(f"  asr-mle takes {times['asr-mle'] / times['asr']:.1f} times our asr time")


if __name__ == "__main__":
    main()
