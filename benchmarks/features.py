"""The cost of each event shape and option, per implied loser→winner pair.

Each case runs from its first event to a converged snapshot: through the library (`update` with
dicts) and through the service's task (JSON records in, messages out, `se` included). Ratios are
relative to plain pairs.
"""

import time
from datetime import UTC, datetime

import click
import numpy as np
import orjson

import streamrank
from benchmarks.games import GameSampler
from benchmarks.harness import time_call
from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.formats.records import Records
from streamrank.pipeline.task import LocalTask, TaskOptions

START_TIME, BATCH_SIZE = 1_700_000_000, 50_000


def make_pair(order, **fields):
    return {"winner": order[0], "loser": order[1], **fields}


def make_slate(items, winner):
    return {"items": items, "winner": winner}


def format_time(offset):
    return datetime.fromtimestamp(START_TIME + offset, UTC).isoformat()


DECAY, BIAS, NO_CHOICE = {"half_life": "1d"}, {"position_bias": True}, {"no_choice": True}
# By name: a function of a ranking r and an event index n, the implied pair count, and options.
CASES = {
    "pairs": (lambda r, n: make_pair(r), 1, {}),
    "pairs, asr": (lambda r, n: make_pair(r), 1, {"estimator": "asr"}),
    "pairs, integer ids": (lambda r, n: make_pair([int(item[1:]) for item in r]), 1, {}),
    "weights": (lambda r, n: make_pair(r, weight=1 + n % 7 / 2), 1, {}),
    "half_life, epoch ts": (lambda r, n: make_pair(r, ts=START_TIME + n), 1, DECAY),
    "half_life, ISO ts": (lambda r, n: make_pair(r, ts=format_time(n)), 1, DECAY),
    "ids": (lambda r, n: make_pair(r, id=f"event-{n}"), 1, {}),
    "10% retracted": (lambda r, n: make_pair(r, retract=n % 10 == 0), 1, {}),
    "10% hidden": (lambda r, n: make_pair(r) if n % 10 else {"item": r[0], "hidden": True}, 1, {}),
    "prior auto": (lambda r, n: make_pair(r), 1, {"prior": "auto"}),
    "set_prior": (lambda r, n: make_pair(r), 2, {"set_prior": 0.2}),
    "ties": (lambda r, n: {"items": r[:2], "tie": True}, 2, {}),
    "home advantage": (lambda r, n: make_slate(r[:2] if n % 3 else r[1::-1], r[0]), 1, BIAS),
    "slates of 5": (lambda r, n: make_slate(sorted(r), r[0]), 4, {}),
    "no_choice": (lambda r, n: make_slate(sorted(r), None if n % 10 else r[0]), 5, NO_CHOICE),
    "slates, position_bias": (lambda r, n: make_slate(r[n % 5 :] + r[: n % 5], r[0]), 4, BIAS),
    "two winners of 5": (lambda r, n: make_slate(sorted(r), r[:2]), 8, {}),
    "rankings of 5": (lambda r, n: {"ranking": r}, 10, {}),
    "tied ranks": (lambda r, n: {"ranking": [r[0], r[1:3], *r[3:]]}, 11, {}),
    "top 2 of 5": (lambda r, n: {"ranking": r[:2], "items": sorted(r)}, 7, {}),
}


def fit_with_library(events, options):
    ranker = streamrank.Ranker(**options)
    for start in range(0, len(events), BATCH_SIZE):
        ranker.update(events[start : start + BATCH_SIZE])
    return ranker.solve()


def ingest_values(values, options):
    task = LocalTask(LocalBoardSet(ModelOptions(**options)), TaskOptions())
    for start in range(0, len(values), BATCH_SIZE):
        batch = values[start : start + BATCH_SIZE]
        offsets, times = start + np.arange(len(batch)), np.full(len(batch), time.time() - 60)
        records = Records("T", 0, batch, offsets, times, offsets[-1] + 1, None)
        assert not task.ingest_batch([records], time.time())
    return task


def measure_shapes(pairs, items):
    print(f"\n{pairs:,} implied pairs on {items:,} items; ns per pair")
    print(f"{'':24}{'library':>16}{'task: ingest':>16}{'task: total':>16}")
    rankings = GameSampler(items).sample_rankings(pairs, 5).tolist()
    orders = [[f"p{i}" for i in row] for row in rankings]
    base = None
    for name, (make_event, implied, options) in CASES.items():
        values = [orjson.dumps(make_event(r, n)) for n, r in enumerate(orders[: pairs // implied])]
        events, runs = list(map(orjson.loads, values)), []
        for _ in range(2 if pairs > 10_000 else 9):
            library_time, snapshot = time_call(fit_with_library, events, options)
            ingest_time, task = time_call(ingest_values, values, options)
            finish_time, _ = time_call(task.publish_final_snapshots, time.time())
            served = task.view.snapshots["default"]
            assert served.events == len(events) and served.convergence.converged
            assert np.abs(served.scores - snapshot.scores).max() < 1e-5
            runs.append((library_time, ingest_time, ingest_time + finish_time))
        costs = np.min(runs, axis=0) / pairs * 1e9
        base = costs if base is None else base
        cells = (f"{cost:9.0f} {cost / b:5.2f}x" for cost, b in zip(costs, base, strict=True))
        print(f"{name:24}{''.join(cells)}", flush=True)


def measure_many_boards(count=2_000_000):
    print(f"\n{count:,} pairs through the task")
    small, large = (np.c_[GameSampler(size).sample_games(count)] for size in (20, 25_000))
    boards = np.random.default_rng(0).integers(10_000, size=count).tolist()
    streams = {
        "one board of 25,000 items": [make_pair((f"p{i}", f"p{j}")) for i, j in large.tolist()],
        "10,000 boards of 20 items": [
            make_pair((f"p{i}", f"p{j}"), board=f"b{board}")
            for (i, j), board in zip(small.tolist(), boards, strict=True)
        ],
    }
    for name, events in streams.items():
        seconds, task = time_call(ingest_values, list(map(orjson.dumps, events)), {})
        finish_time, _ = time_call(task.publish_final_snapshots, time.time())
        assert sum(snapshot.events for snapshot in task.view.snapshots.values()) == count
        print(f"  {name}: {count / seconds:,.0f} events/s in, then {finish_time:.2f} s to publish")


@click.command(help=__doc__)
@click.option("--size", "sizes", type=(int, int), multiple=True, help="Implied pairs, and items.")
def main(sizes):
    for pairs, items in sizes or [(1_000, 50), (500_000, 20_000)]:
        measure_shapes(pairs, items)
    measure_many_boards()


if __name__ == "__main__":
    main()
