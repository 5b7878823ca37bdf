"""Clicks earned by `Snapshot.sample` and by Beta-Bernoulli Thompson sampling, in a closed loop.

Each policy selects slates, observes simulated clicks on them, and is updated after each round. A
third of the catalogue is released during the run.

python -m benchmarks.closed_loop --seeds 10
"""

import argparse

import numpy as np

import streamrank

MULTIPLIERS = np.array([1.0, 0.7, 0.5])
SLATE_SIZE = len(MULTIPLIERS)
NO_CHOICE_SCORE = 4.0


class SnapshotPolicy:
    def __init__(self, item_count):
        self._ranker = streamrank.Ranker(no_choice=True, position_bias=True, prior="auto")
        self._snapshot = self._ranker.solve()

    def select_slate(self, candidates, rng):
        return list(map(int, self._snapshot.sample(candidates, SLATE_SIZE, rng)))

    def update_policy(self, events):
        self._ranker.update(events)
        self._snapshot = self._ranker.solve(tol=1e-3, max_iterations=50, with_se=True)


class BetaPolicy:
    """Beta-Bernoulli Thompson sampling, from a uniform prior."""

    PRIOR = (1.0, 1.0)

    def __init__(self, item_count):
        self._counts = np.tile(self.PRIOR, (item_count, 1))  # clicks and non-clicks

    def select_slate(self, candidates, rng):
        rates = rng.beta(*self._counts[candidates].T)
        return [candidates[index] for index in np.argsort(-rates)[:SLATE_SIZE]]

    def update_policy(self, events):
        for event in events:
            for item in event["items"]:
                self._counts[item, int(item != event["winner"])] += 1


class InformedBetaPolicy(BetaPolicy):
    """The same, from a prior with about the mean and the variance of the true click rates."""

    PRIOR = (1.0, 50.0)


def simulate_clicks(policy_class, seed, item_count=150, round_count=100, round_size=200):
    """Return the expected number of clicks on the slates that the policy selects."""
    rng = np.random.default_rng(seed)
    strengths = np.exp(rng.normal(size=item_count) - NO_CHOICE_SCORE)
    policy, expected_clicks = policy_class(item_count), 0.0
    for round_index in range(round_count):
        candidates = list(range(item_count * (2 * round_count + round_index) // (3 * round_count)))
        events = []
        for _ in range(round_size):
            slate = policy.select_slate(candidates, rng)
            cumulative = np.cumsum(strengths[slate] * MULTIPLIERS)
            cumulative /= 1 + cumulative[-1]
            expected_clicks += cumulative[-1]
            winner = [*slate, None][cumulative.searchsorted(rng.random())]
            events.append({"items": slate, "winner": winner})
        policy.update_policy(events)
    return expected_clicks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--items", type=int, default=150)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--round-size", type=int, default=200)
    arguments = parser.parse_args()
    sizes = arguments.items, arguments.rounds, arguments.round_size
    clicks = {
        policy: np.array([simulate_clicks(policy, seed, *sizes) for seed in range(arguments.seeds)])
        for policy in (SnapshotPolicy, BetaPolicy, InformedBetaPolicy)
    }
    for policy, values in clicks.items():
        differences = values - clicks[SnapshotPolicy]
        se = differences.std(ddof=1) / np.sqrt(len(differences))
        print(
            f"{policy.__name__}: {values.mean():.0f} clicks, {differences.mean():+.0f} ± {se:.0f}"
        )


if __name__ == "__main__":
    main()
