"""Query latency at two catalogue sizes during ingest, and the effect of queries on ingest.

The service is `streamrank run --input -` in a separate process. One client sends queries back to
back over one connection.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from itertools import cycle
from threading import Thread

import numpy as np

from benchmarks.games import sample_outcomes

BLOCK_EVENTS = 1000  # events per write
STEADY_RATE = 20_000  # events per second
BOUNDED_QUERIES = ("top 10", "top 100, any page", "item", "probabilities of 100")


def create_blocks(items, rng):
    """Encode one pair per item, then max(`items`, 200,000) random pairs, in blocks."""
    first = np.concatenate([np.arange(items), rng.integers(items, size=max(items, 200_000))])
    second = (first + rng.integers(1, items, len(first))) % items
    winners, losers = sample_outcomes(rng, rng.standard_normal(items), first, second)
    pairs = zip(winners.tolist(), losers.tolist(), strict=True)
    lines = [b'{"winner":"item-%d","loser":"item-%d"}\n' % pair for pair in pairs]
    return [b"".join(lines[i : i + BLOCK_EVENTS]) for i in range(0, len(lines), BLOCK_EVENTS)]


def create_queries(items, rng):
    def sample_item_query(count):
        return "&".join(f"items=item-{n}" for n in rng.choice(items, count, replace=False))

    return {
        "top 10": lambda: "top",
        "top 100, any page": lambda: f"top?limit=100&offset={rng.integers(items - 100)}",
        "item": lambda: f"item?item=item-{rng.integers(items)}",
        "probabilities of 100": lambda: f"probabilities?{sample_item_query(100)}",
        "search": lambda: f"search?q=-{rng.integers(100, 1000)}",
        "suggestions": lambda: "suggestions",
    }


class ServiceClient:
    def __init__(self, process, blocks):
        self.rate = None  # events per second; None for unthrottled
        matches = (re.search(rb"http://127\.0\.0\.1:(\d+)", line) for line in process.stderr)
        self._connection = HTTPConnection("127.0.0.1", int(next(filter(None, matches))[1]))
        Thread(target=self._write_blocks, args=(process.stdin, blocks), daemon=True).start()

    def _write_blocks(self, pipe, blocks):
        due = time.monotonic()
        with suppress(OSError, ValueError):
            for block in cycle(blocks):
                pipe.write(block)
                due = due + BLOCK_EVENTS / self.rate if self.rate else time.monotonic()
                time.sleep(max(due - time.monotonic(), 0))

    def send_query(self, query):
        """Return the latency in seconds and the parsed response."""
        start = time.perf_counter()
        self._connection.request("GET", f"/api/v1/{query}")
        response = self._connection.getresponse()
        body = response.read()
        seconds = time.perf_counter() - start
        assert response.status == 200, body
        return seconds, json.loads(body)

    def count_published_events(self):
        has_boards = self.send_query("status")[1]["boards"]
        return self.send_query("boards")[1]["boards"][0]["events"] if has_boards else 0

    def measure_ingest_rate(self, function):
        """Return the events ingested per second while `function` runs."""
        before = self.send_query("status?since=1e12")[1]
        function()
        after = self.send_query("status?since=1e12")[1]
        return (after["events"] - before["events"]) / (after["time"] - before["time"])

    def measure_latencies(self, query, seconds):
        times, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            times.append(self.send_query(query())[0])
        return np.array(times) * 1e3


@contextmanager
def start_service(items, rng):
    command = [sys.executable, "-m", "streamrank", "run", "--input", "-", "--http", ":0"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, cwd=directory, bufsize=0, **pipes) as process,
    ):
        try:
            blocks = create_blocks(items, rng)
            service = ServiceClient(process, blocks)
            while service.count_published_events() < len(blocks) * BLOCK_EVENTS:
                time.sleep(0.2)
            yield service
        finally:
            process.kill()


def measure_queries(items, seconds):
    """Return each query's median latency in milliseconds at STEADY_RATE."""
    rng = np.random.default_rng(0)
    queries, medians = create_queries(items, rng), {}
    with start_service(items, rng) as service:
        base_rate = service.measure_ingest_rate(lambda: time.sleep(2.5 * seconds))
        first, top = service.send_query("top?limit=100")
        assert top["item_count"] == items
        assert (np.diff([row["score"] for row in top["items"]]) <= 0).all()
        print(f"\n{items:,} items; the first query took {first * 1e3:.0f} ms")
        query_items = partial(service.measure_latencies, queries["item"], 2.5 * seconds)
        loaded_rate = service.measure_ingest_rate(query_items)
        print(f"  peak ingest: {base_rate:,.0f} events/s, {loaded_rate:,.0f} under item queries")
        for rate, names in ((None, BOUNDED_QUERIES[::2]), (STEADY_RATE, queries)):
            service.rate = rate
            while rate and service.send_query("status")[1]["lag"]:
                time.sleep(0.1)
            title = f"ingest at {rate:,} events/s" if rate else "ingest at peak rate"
            print(f"  {title:32}{'median':>10}{'p99':>10}{'queries':>10}")
            for name in names:
                times = service.measure_latencies(queries[name], seconds)
                medians[name], p99 = np.percentile(times, [50, 99])
                print(f"    {name:30}{medians[name]:7.2f} ms{p99:7.1f} ms{len(times):10,}")
    return medians


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000, help="the larger catalogue")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each kind of query")
    options = parser.parse_args()
    small, large = (measure_queries(items, options.seconds) for items in (1000, options.items))
    growth = {name: large[name] / small[name] for name in BOUNDED_QUERIES}
    print("\nmedian, large over small: " + "; ".join(f"{n} {g:.2f}x" for n, g in growth.items()))
    assert max(growth.values()) < 3, f"median latency grew threefold or more: {growth}"
