"""Coverage of 95% intervals in simulation, and their time on votes with four features."""

import argparse
import time

import numpy as np

import streamrank
from tests.term_simulation import Scenario, measure_coverage

SCENARIOS = {
    "pairs": Scenario(),
    "35% draws as half wins": Scenario(draws="half"),
    "Davidson draws": Scenario(draws="davidson"),
    "3 features": Scenario(feature_count=3),
    "3 features, half wins": Scenario(feature_count=3, draws="half"),
    "teams of 2, 3 features, half wins": Scenario(2, 3, "half"),
    "teams of 2, 2 features, Davidson, slots": Scenario(2, 2, "davidson", position_bias=True),
}


def measure_interval_seconds(vote_count, item_count=130):
    """Return the least time that `with_se` adds to the solve of a converged board."""
    rng = np.random.default_rng(0)
    winners = rng.integers(item_count, size=vote_count)
    losers = (winners + rng.integers(1, item_count, vote_count)) % item_count
    names = [f"f{index}" for index in range(4)]
    ranker = streamrank.Ranker(features=names)
    for pairs in np.array_split(np.c_[winners, losers], 100):
        ranks = np.where(rng.random((len(pairs), 1)) < 0.35, [1, 1], [1, 2]).tolist()
        columns = pairs.tolist(), ranks, rng.random((len(pairs), 4, 2)).tolist()
        ranker.update(
            [
                {"items": items, "ranks": order, "features": dict(zip(names, values, strict=True))}
                for items, order, values in zip(*columns, strict=True)
            ]
        )
    seconds = {False: [], True: []}
    for with_se in [False, True] * 5:
        start = time.perf_counter()
        ranker.solve(with_se=with_se)
        seconds[with_se].append(time.perf_counter() - start)
    return min(seconds[True]) - min(seconds[False])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=30)
    parser.add_argument("--events", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--votes", type=int, default=1_000_000)
    arguments, failures = parser.parse_args(), []
    seconds = measure_interval_seconds(arguments.votes)
    print(f"intervals of {arguments.votes:,} votes with four features: {seconds * 1e3:.0f} ms")
    for name, scenario in SCENARIOS.items():
        sizes = arguments.items, arguments.events
        coverages = measure_coverage(scenario, range(arguments.seeds), *sizes)
        print(
            f"{name:42}", *(f"{kind} {value:.1%} " for kind, value in coverages.items()), flush=True
        )
        failures += [(name, kind) for kind, value in coverages.items() if not 0.93 <= value <= 0.97]
    assert not failures, f"coverage outside 93% to 97%: {failures}"


if __name__ == "__main__":
    main()
