"""Time and memory of long rankings, and the time of an incremental solve on large slates."""

import click
import numpy as np

from benchmarks.harness import time_call
from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_events


def sample_rankings(rng, true_scores, size, count):
    sets = (rng.choice(len(true_scores), size, replace=False) for _ in range(count))
    return [s[np.argsort(-true_scores[s] - rng.gumbel(size=size))].tolist() for s in sets]


def measure_rankings(item_count, size, count):
    rng, boards = np.random.default_rng(0), LocalBoardSet(ModelOptions())
    orders = sample_rankings(rng, rng.normal(size=item_count), size, count)
    events = decode_events([{"ranking": order} for order in orders], 0.0)
    count_seconds, _ = time_call(boards.apply_events, events)
    solve_seconds, _ = time_call(boards.solve_boards, boards.names)
    board = boards["default"]
    se_seconds, _ = time_call(board.compute_standard_errors)
    assert board.convergence.converged
    return (
        f"{count:7,} x {size:7,}  count {count_seconds:6.3f} s  solve {solve_seconds:6.3f} s"
        f" ({board.convergence.iterations:3} iterations)  se {se_seconds:6.3f} s"
        f"  {board.store.nbytes / (size * count):4.0f} bytes per member"
    )


def measure_incremental_solve(item_count, size, count):
    rng, boards = np.random.default_rng(0), LocalBoardSet(ModelOptions())
    true_scores, times = rng.normal(size=item_count), []
    for batch_size in (count, 0, *[max(count // 100, 1)] * 10):
        orders = sample_rankings(rng, true_scores, size, batch_size)
        boards.apply_events(decode_events([{"items": o, "winner": o[0]} for o in orders], 0.0))
        limits = (1e-6, None, 0.02 if len(times) > 1 else None, 1e-3)
        times.append(time_call(boards.solve_boards, ["default"], *limits)[0])
    return f"{count:7,} x {size:7,}  slowest solve with a budget of 20 ms: {max(times[2:]):.3f} s"


@click.command(help=__doc__)
@click.option("--members", "member_count", default=1_000_000)
@click.option("--race", "race_sizes", default=[5000, 50_000, 500_000], multiple=True)
def main(member_count, race_sizes):
    measure_rankings(2000, 2000, 1), measure_rankings(50, 50, 1)  # loads the kernels
    measure_incremental_solve(2000, 50, 3000)
    print("Rankings")
    for size in (20, 100, 1000):
        print(measure_rankings(5000, size, member_count // size), flush=True)
    for size in race_sizes:
        print(measure_rankings(size, size, 1), flush=True)
    print("Slates")
    for size in (50, 500):
        print(measure_incremental_solve(5000, size, member_count // size), flush=True)


if __name__ == "__main__":
    main()
