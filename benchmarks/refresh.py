"""Time to add 10,000 events and solve again to a true score error under 0.01, batch after batch.

streamrank runs `update_pairs` and `solve(tol=1e-3)`. Each peer adds the batch to a sparse matrix
and solves from its last scores, at the largest tolerance that sufficed on the warm-up batches,
reduced whenever the error exceeds the target. Peers receive item indices, so they do no id lookup.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # with two, L-BFGS takes over twice as long

import click
import numpy as np

import streamrank
from benchmarks import scipy_peers
from benchmarks.games import GameSampler
from benchmarks.harness import print_report, time_call

BATCH_SIZE, TARGET_ERROR, WARM_UP_ROUNDS = 10_000, 1e-2, 2


class WarmStartedPeer:
    def __init__(self, solve, scores):
        self.solve, self.scores, self.tolerance = solve, scores, 1.0

    def time_refresh(self, wins, losses, expected):
        while True:
            seconds, scores = time_call(self.solve, wins, losses, self.scores, self.tolerance)
            if (error := np.abs(scores - expected).max()) <= TARGET_ERROR:
                self.scores = scores
                return seconds, error
            self.tolerance /= 10**0.5


def compare_refresh(items, estimator, rounds):
    sampler, ranker = GameSampler(items), streamrank.Ranker(estimator=estimator)
    history = sampler.sample_games(20 * items)
    for start in range(0, 20 * items, 1_000_000):
        ranker.update_pairs(*(column[start : start + 1_000_000] for column in history))
    ranker.solve()
    wins = scipy_peers.count_wins(*history, items)
    losses, expected = wins.sum(axis=0), scipy_peers.solve_reference(estimator, wins)
    solvers = scipy_peers.PEERS[estimator]
    peers = {name: WarmStartedPeer(solve, expected) for name, solve in solvers.items()}

    def refresh_ranker(batch):
        ranker.update_pairs(*batch)
        return ranker.solve(tol=1e-3)

    def add_batch(batch):
        new_wins = scipy_peers.count_wins(*batch, items)
        return wins + new_wins, losses + np.bincount(batch[1], None, items)

    runs = {name: [] for name in ("streamrank", *peers)}
    for _ in range(WARM_UP_ROUNDS + rounds):
        batch = sampler.sample_games(BATCH_SIZE)
        seconds, snapshot = time_call(refresh_ranker, batch)
        add_seconds, (wins, losses) = time_call(add_batch, batch)
        expected = scipy_peers.solve_reference(estimator, wins, expected)
        assert snapshot.convergence.converged
        error = np.abs(snapshot.scores - expected[np.array(snapshot.items, int)]).max()
        runs["streamrank"].append((seconds, error))
        for name, peer in peers.items():
            seconds, error = peer.time_refresh(wins, losses, expected)
            runs[name].append((add_seconds + seconds, error))
    title = f"Refresh under {estimator}: {items:,} items, {wins.nnz:,} pairs"
    measured = {name: run[WARM_UP_ROUNDS:] for name, run in runs.items()}
    return print_report(title, measured, TARGET_ERROR)["streamrank"]


@click.command(help=__doc__)
@click.option("--items", "sizes", default=[25_000, 1_000_000], multiple=True)
@click.option("--rounds", default=7)
def main(sizes, rounds):
    for items in sizes:
        asr, mle = (compare_refresh(items, estimator, rounds) for estimator in ("asr", "asr-mle"))
        print(f"  asr-mle takes {mle / asr:.1f} times our asr time")


if __name__ == "__main__":
    main()
