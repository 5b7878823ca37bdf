"""CPU time and bytes per event of boards with features or teams.

python -m benchmarks.general_rows [--events N]
"""

import argparse
import json
import time
from typing import Any

import numpy as np

from streamrank import Ranker


def create_columns(
    event_count: int, item_count: int, team_size: int, feature_count: int
) -> dict[str, Any]:
    """Simulate two-sided events, as arguments of `Ranker.update_pairs`."""
    rng = np.random.default_rng(0)
    steps = rng.integers(1, item_count // (2 * team_size), size=(event_count, 2 * team_size))
    members = (steps.cumsum(axis=1) + rng.integers(item_count, size=(event_count, 1))) % item_count
    sides = rng.permuted(members, axis=1).reshape(event_count, 2, team_size)
    values = rng.normal(size=(event_count, 2, feature_count))
    utilities = rng.normal(0, 0.5, item_count)[sides].sum(axis=2) + 0.2 * values.sum(axis=2)
    is_swapped = (utilities + rng.gumbel(size=(event_count, 2))).argmax(axis=1) == 1
    sides[is_swapped], values[is_swapped] = sides[is_swapped, ::-1], values[is_swapped, ::-1]
    winners, losers = sides.transpose(1, 0, 2) if team_size > 1 else sides[:, :, 0].T
    features = {f"x{index}": values[:, :, index].copy() for index in range(feature_count)}
    return {"winners": winners.copy(), "losers": losers.copy(), "features": features or None}


def measure_board(columns: dict[str, Any]) -> dict[str, float]:
    ranker, start = Ranker(features=list(columns["features"] or ())), time.process_time()
    ranker.update_pairs(**columns)
    ingested = time.process_time()
    assert ranker.solve(with_se=False).convergence.converged
    solved, boards, event_count = time.process_time(), ranker._boards, len(columns["winners"])
    state_bytes = sum(array.nbytes for array in boards.export_state().arrays.values())
    return {
        "ingest_seconds": round(ingested - start, 3),
        "solve_seconds": round(solved - ingested, 3),
        "store_bytes_per_event": round(boards.get_sizes().bytes / event_count),
        "checkpoint_bytes_per_event": round(state_bytes / event_count),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    event_count = parser.parse_args().events
    for name, shape in (("4 features", (100, 1, 4)), ("5 against 5", (100_000, 5, 0))):
        measure_board(create_columns(2000, *shape))  # loads the kernels
        print(json.dumps({"board": name} | measure_board(create_columns(event_count, *shape))))


if __name__ == "__main__":
    main()
