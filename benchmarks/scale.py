"""Time and memory for a tenfold increase in items, with each size in a separate process."""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import click
import numpy as np

from benchmarks.games import GameSampler
from benchmarks.harness import time_call
from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_columns
from streamrank.formats.checkpoint import read_state, write_state
from streamrank.formats.weights import WeightsEncoder
from streamrank.formats.weights_assembler import WeightsAssembler
from streamrank.warmup import warm_up

BATCH_SIZE = 10_000


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def assemble_snapshot(messages):
    assembler = WeightsAssembler()
    for message in messages:
        assembler.add_record(message.key, message.value)
    return assembler.get_latest_snapshot("default")


def measure_build(items, path):
    warm_up()
    sampler, boards, row = GameSampler(items), LocalBoardSet(ModelOptions()), {"ingest, s": 0.0}
    idle = get_peak_megabytes()
    while boards.get_sizes().edges < 20 * items:
        columns = dict(zip(("winner", "loser"), sampler.sample_games(BATCH_SIZE), strict=True))
        seconds, _ = time_call(lambda c=columns: boards.apply_events(decode_columns(c, 0.0)))
        row["ingest, s"] += seconds
    row["cold solve, s"], _ = time_call(boards.solve_boards, ["default"])
    assert boards["default"].is_exact
    row["peak memory, MB"] = get_peak_megabytes()
    row["peak over idle, MB"] = get_peak_megabytes() - idle
    row["checkpoint ingest pause, s"], state = time_call(boards.export_state)
    with path.open("wb") as file:
        row["checkpoint write, s"], _ = time_call(write_state, file, state)
    row["checkpoint size, MB"] = path.stat().st_size / 2**20
    del state
    row["se, s"], _ = time_call(boards["default"].compute_standard_errors)
    row["peak with checkpoint and se, MB"] = get_peak_megabytes()
    snapshot = boards.build_snapshot("default")
    row["top(1000), s"], _ = time_call(snapshot.top, 1000)
    row["suggest(100), s"], _ = time_call(snapshot.suggest, 100)
    encoder = WeightsEncoder(0.01, 10**6)
    row["encoding a full copy, s"], messages = time_call(encoder.encode_full_copy, snapshot)
    row["assembling a full copy, s"], copy = time_call(assemble_snapshot, messages)
    assert np.array_equal(copy.scores, snapshot.scores)
    return row


def measure_restore(path):
    warm_up()
    start = time.perf_counter()
    with path.open("rb") as file:
        read_seconds, state = time_call(read_state, file, path.name)
    assert LocalBoardSet.from_state(state, ModelOptions()).get_sizes().edges
    return {"checkpoint read, s": read_seconds, "total restore, s": time.perf_counter() - start}


def run_in_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@click.command(help=__doc__)
@click.option("--items", default=1_000_000, help="The larger size; pairs are 20 times as many.")
def main(items):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "checkpoint.npz"
        small, large = (
            run_in_process(measure_build, size, path) | run_in_process(measure_restore, path)
            for size in (items // 10, items)
        )
    print(f"{'items':36}{items // 10:12,}{items:12,}")
    for name in small:
        print(f"{name:36}{small[name]:12.3f}{large[name]:12.3f}{large[name] / small[name]:8.1f}x")


if __name__ == "__main__":
    main()
