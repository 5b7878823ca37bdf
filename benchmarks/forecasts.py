"""Log-loss, CPU time and memory of `half_life = "auto"`. Needs STREAMRANK_DATA.

python -m benchmarks.forecasts [--events N]
"""

import argparse
import csv
import gzip
import math
import time
from dataclasses import replace

import numpy as np
import orjson

from benchmarks.harness import get_data_directory
from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_events
from streamrank.events.decoding import EventBatch

NOW = 2e9
BATCH_SIZE = 10_000
WITH_MARGINS = {"features": "home", "margin": True}


def read_games(directory, name):
    """Return the events of football, nfl or tennis (2015 to 2019), oldest first."""
    if name == "tennis":
        with gzip.open(directory / "tennis.jsonl.gz") as file:
            events = [orjson.loads(line) for line in file if b'"ts":"201' in line]
        return [event for event in events if event["ts"] >= "2015"]
    with (directory / f"{name}.csv").open(encoding="utf-8") as file:
        return [
            {
                "items": [row["home_team"], row["away_team"]],
                "scores": [int(row["home_score"]), int(row["away_score"])],
                "features": {"home": [int(row["neutral"].lower() == "false"), 0]},
                "ts": row["date"] + "T00:00:00Z",
            }
            for row in csv.DictReader(file)
            if row["home_score"].isdigit()
        ]


def read_shuffled_votes(directory, count):
    """Return `count` single arena votes in random order, 20 seconds apart."""
    with gzip.open(directory / "arena.jsonl.gz") as file:
        groups = list(map(orjson.loads, file))
    indices = np.repeat(np.arange(len(groups)), [group.pop("weight", 1) for group in groups])
    indices = np.random.default_rng(0).permutation(indices)[:count]
    events = decode_events([group | {"ts": 0} for group in groups], NOW).select_events(indices, [])
    return replace(events, times=20.0 * np.arange(len(events)), raw_times=None)


def compute_test_loss(events: EventBatch, **options) -> float:
    """Return the last quarter's log-loss, predicting a 400th at a time as `evaluate` does."""
    boards, count = LocalBoardSet(ModelOptions.from_values(**options)), len(events)
    boards.apply_events(events.slice_events(0, count * 3 // 4), strict=True)
    batch_size, loss, weight = math.ceil(count / 400), 0.0, 0.0
    for start in range(count * 3 // 4, count, batch_size):
        boards.solve_boards(boards.names, 1e-3)
        result = boards.apply_events(events.slice_events(start, start + batch_size), strict=True)
        loss, weight = loss + result.log_loss, weight + result.predicted_weight
    return loss / weight


def measure_ingest(lines, half_life):
    """Return CPU ns per event to decode and to count, and the bytes of the boards."""
    boards = LocalBoardSet(ModelOptions.from_values(half_life=half_life))
    decode_seconds = count_seconds = 0.0
    for start in range(0, len(lines), BATCH_SIZE):
        began = time.thread_time()
        events = decode_events(list(map(orjson.loads, lines[start : start + BATCH_SIZE])), NOW)
        decoded = time.thread_time()
        boards.apply_events(events, strict=True)
        decode_seconds += decoded - began
        count_seconds += time.thread_time() - decoded
    return (
        1e9 * count_seconds / len(lines),
        1e9 * decode_seconds / len(lines),
        boards.get_sizes().bytes,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000_000, help="of the arena's votes")
    arguments, directory = parser.parse_args(), get_data_directory()
    for name in ("football", "tennis", "nfl"):
        games = read_games(directory, name)
        events = decode_events(games, NOW)
        faster = replace(events, times=events.times / 500, raw_times=None)
        loss, faster_loss = (compute_test_loss(e, half_life="auto") for e in (events, faster))
        print(f"{name}: log-loss {loss:.4f}, 500 times faster {faster_loss:.4f}")
        if name != "tennis":
            loss = compute_test_loss(events, half_life="auto", **WITH_MARGINS)
            print(f"  with home advantage and margins {loss:.4f}")
        keys = ("winner", "loser", "items", "scores", "ts")
        lines = [orjson.dumps({key: game[key] for key in keys if key in game}) for game in games]
        runs = [[measure_ingest(lines, value) for value in ("auto", "5y")] for _ in range(5)]
        for value, (count, decode, size) in zip(("auto", "5y"), np.min(runs, axis=0), strict=True):
            print(
                f"  {value:>4}: decode {decode:.0f} ns, count {count:.0f} ns, {size / 1e6:.1f} MB"
            )
    votes = read_shuffled_votes(directory, arguments.events)
    auto, static = compute_test_loss(votes, half_life="auto"), compute_test_loss(votes)
    print(f"{len(votes):,} shuffled arena votes: auto {auto:.4f}, no decay {static:.4f}")


if __name__ == "__main__":
    main()
