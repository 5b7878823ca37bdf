"""The two hot paths compared with their lower bounds: JSON parsing and memory reads."""

import time

import click
import numpy as np
import orjson

from benchmarks import scipy_peers
from benchmarks.games import GameSampler
from benchmarks.harness import time_call
from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_columns
from streamrank.formats.json_events import JsonDeserializer, decode_records
from streamrank.formats.packed_values import PackedValues
from streamrank.model.solvers.accelerated import build_problem
from streamrank.model.solvers.sweep import run_sweep

PART_RECORDS = 16_000
ENTRY_BYTES = 12  # a 4-byte item index and an 8-byte count


def measure_min_time(function, *arguments, rounds=5):
    return min(time_call(function, *arguments)[0] for _ in range(rounds))


def measure_ingest(events, items):
    values = GameSampler(items).sample_json(events)
    packed = PackedValues.from_values(values)  # as the Kafka source returns them

    def parse_values():
        for start in range(0, events, 512):
            list(map(orjson.loads, values[start : start + 512]))

    def decode_values():
        for start in range(0, events, PART_RECORDS):
            part = packed[start : start + PART_RECORDS]
            JsonDeserializer(1024).decode_values(part, np.full(len(part), 2e9), True, PART_RECORDS)

    chunks = [chunk.events for chunk in decode_records(values, time.time(), True)]

    def count_events():
        boards = LocalBoardSet(ModelOptions())
        assert sum(boards.apply_events(chunk).event_count for chunk in chunks) == events

    print(f"{events:,} events on {items:,} items; ns per event")
    stages = {"orjson alone": parse_values, "decoding": decode_values, "counting": count_events}
    for name, function in stages.items():
        print(f"  {name:16}{measure_min_time(function) / events * 1e9:6.0f}", flush=True)


def measure_sweeps(items):
    winners, losers = GameSampler(items).sample_games(20 * items)
    boards = LocalBoardSet(ModelOptions())
    for start in range(0, len(winners), 100_000):
        batch = slice(start, start + 100_000)
        boards.apply_events(decode_columns({"winner": winners[batch], "loser": losers[batch]}, 0.0))
    board, wins = boards["default"], scipy_peers.count_wins(winners, losers, items)
    board.repack_store()
    nodes = board.get_counted_nodes()
    block = np.ones(board.entry_count * ENTRY_BYTES // 8, np.int64)
    times = {
        "reading as many bytes": measure_min_time(block.max),
        "SciPy product": measure_min_time(wins.dot, np.ones(items)),
    }
    for name, mle in (("asr sweep", False), ("asr-mle sweep", True)):
        problem = build_problem(board.store, np.array([0]), nodes, np.ones(1), mle)
        times[name] = measure_min_time(run_sweep, board.store.arrays, problem, np.empty(len(nodes)))
    print(f"\n{items:,} items, {board.entry_count:,} pairs; ns per pair")
    for name, seconds in times.items():
        print(f"  {name:24}{seconds / board.entry_count * 1e9:6.2f}", flush=True)


@click.command(help=__doc__)
@click.option("--items", "sizes", default=[25_000, 1_000_000], multiple=True)
def main(sizes):
    measure_ingest(4_000_000, 5000)
    for items in sizes:
        measure_sweeps(items)


if __name__ == "__main__":
    main()
