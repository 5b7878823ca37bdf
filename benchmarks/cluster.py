"""Memory and CPU per Ray worker, and bytes per iteration, as workers and data grow.

Each worker counts its part of a JSON Lines file of pairwise games. Workers may outnumber cores, so
times are CPU times. Every fit is checked against a single-process fit.
"""

import argparse
import pickle
import sys
import tempfile
import time
from contextlib import closing, redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from benchmarks.games import GameSampler
from streamrank.batch.cluster_fit import create_file_jobs
from streamrank.boards import LocalBoardSet
from streamrank.cluster.boards import ShardedBoardSet
from streamrank.cluster.messages import ShardGroup
from streamrank.cluster.runtime import connect_to_cluster
from streamrank.cluster.shard import Shard, ShardConfig
from streamrank.config.cluster_options import ClusterOptions
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.files.sources import InputReader
from streamrank.warmup import warm_up_kernels

MODEL = ShardConfig(ModelOptions.from_values(), {}, StoreOptions.from_values())
BOARD_NAMES = ["default"]
HEADERS = (
    "workers",
    *("counts MB", "grown MB", "ingest s", "ms/iter"),  # maximum over the workers
    "coord ms/iter",
    *("MB/iter", "MB/summary", "saved MB"),  # sum over the workers
    *("iterations", "error"),
)


class MeteredWorkerPool(ShardGroup):
    """A worker pool proxy that sums the pickled bytes of its calls and their results."""

    def __init__(self, pool: ShardGroup):
        self.pool, self.bytes, self.seconds = pool, 0, 0.0

    def __len__(self):
        return len(self.pool)

    def call_all(self, method, arguments):
        arguments = list(arguments)
        results = self.pool.call_all(method, arguments)
        start = time.process_time()
        self.bytes += sum(len(pickle.dumps(part, 5)) for part in [*arguments, *results])
        self.seconds += time.process_time() - start
        return results

    def export_state(self):
        return self.pool.export_state()


def write_games(path, items, events):
    sampler = GameSampler(items)
    with path.open("w") as file:
        for first in range(0, events, 1 << 20):
            games = (side.tolist() for side in sampler.sample_games(min(events - first, 1 << 20)))
            file.write("".join(map('{{"winner":"p{}","loser":"p{}"}}\n'.format, *games)))


def get_usage(boards: LocalBoardSet):
    return time.process_time(), psutil.Process().memory_info().rss, boards.get_sizes().bytes


def get_sorted_scores(snapshot):
    assert snapshot.convergence.converged
    return snapshot.scores[np.argsort(snapshot.items)]


def print_row(*cells):
    print("".join(f"{cell:>{len(name) + 3}}" for cell, name in zip(cells, HEADERS, strict=True)))


def fit_in_process(path):
    boards, start = LocalBoardSet(*MODEL), time.process_time()
    create_file_jobs(InputReader(path), MODEL, 1)[0](boards)
    counted = time.process_time()
    boards.solve_boards(BOARD_NAMES)
    seconds, snapshot = time.process_time() - counted, boards.build_snapshot(*BOARD_NAMES)
    iterations = snapshot.convergence.iterations
    saved = sum(array.nbytes for array in boards.export_state().arrays.values())
    print_row(
        *("no Ray", f"{boards.get_sizes().bytes / 1e6:.0f}", "", f"{counted - start:.2f}"),
        *(f"{seconds / iterations * 1e3:.1f}", "", "", "", f"{saved / 1e6:.0f}", iterations, ""),
    )
    return get_sorted_scores(snapshot)


def fit_on_ray(path, workers, expected):
    from streamrank.cluster.worker_pool import WorkerPool

    with closing(WorkerPool(MODEL, workers)) as pool:

        def run_on_workers(job):
            return np.array(pool.call_all(Shard.run_job, [(job,)] * workers))

        run_on_workers(lambda _: warm_up_kernels(MODEL.options))
        idle = run_on_workers(get_usage)
        jobs = create_file_jobs(InputReader(path), MODEL, workers)
        pool.call_all(Shard.run_job, [(job,) for job in jobs])
        counted = run_on_workers(get_usage)
        meter = MeteredWorkerPool(pool)
        boards = ShardedBoardSet(MODEL, meter)
        boards.solve_boards(BOARD_NAMES, max_iterations=1)  # the first summary includes all ids
        # Simulate new events, so that the next summary is measured without known ids.
        changes = pool.call_shard(0, Shard.drain_changes)
        boards.record_changes(0, replace(changes, newest_times={BOARD_NAMES[0]: -np.inf}))
        meter.bytes = 0
        boards.build_snapshot(*BOARD_NAMES)
        summary_bytes, before = meter.bytes, run_on_workers(get_usage)
        meter.bytes, start = 0, time.process_time() - meter.seconds
        boards.solve_boards(BOARD_NAMES)
        coordinator_seconds = time.process_time() - meter.seconds - start
        solved = run_on_workers(get_usage)
        snapshot = boards.build_snapshot(*BOARD_NAMES)
        saved = sum(array.nbytes for array in meter.export_state().arrays.values())

    iterations = snapshot.convergence.iterations
    error = abs(get_sorted_scores(snapshot) - expected).max()
    print_row(
        workers,
        f"{solved[:, 2].max() / 1e6:.0f}",
        f"{(solved - idle)[:, 1].max() / 1e6:.0f}",
        f"{(counted - idle)[:, 0].max():.2f}",
        f"{(solved - before)[:, 0].max() / iterations * 1e3:.1f}",
        f"{coordinator_seconds / iterations * 1e3:.1f}",
        f"{meter.bytes / iterations / 1e6:.1f}",
        f"{summary_bytes / 1e6:.1f}",
        f"{saved / 1e6:.0f}",
        iterations + 1,
        f"{error:.0e}",
    )
    assert error <= 1e-5
    return idle[:, 1].max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=float, nargs="+", default=[2e6, 8e6])
    parser.add_argument("--items", type=float, default=1e5)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    arguments = parser.parse_args()
    warm_up_kernels(MODEL.options)
    cluster = ClusterOptions.from_values(ray="local", workers=max(arguments.workers))
    output = redirect_stdout(sys.stdout)  # the Ray context redirects stdout
    with connect_to_cluster(cluster), output, tempfile.TemporaryDirectory() as directory:
        for events in map(int, arguments.events):
            print(f"\n{events:,} games among {arguments.items:,.0f} items")
            write_games(path := Path(directory, "games.jsonl"), int(arguments.items), events)
            print_row(*HEADERS)
            expected = fit_in_process(path)
            idle_bytes = max(fit_on_ray(path, workers, expected) for workers in arguments.workers)
    print(f"\nAn idle worker uses {idle_bytes / 1e6:.0f} MB, which `grown MB` excludes.")


if __name__ == "__main__":
    main()
