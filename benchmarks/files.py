"""`streamrank fit` on a large CSV file, compared with DuckDB only reading and grouping that file.

Both run as commands, start-up included. DuckDB's in-process query time is shown too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import numpy as np

from benchmarks.harness import time_call

# Item k has strength 2k / items. An arena log also has ties, and columns that are not needed.
GAMES_QUERY = """
    WITH draws AS (
        SELECT i, (hash(i) % $items)::INT AS a, (hash(-i - 1) % ($items - 1))::INT AS step,
            hash(i + $rows) / 2.0 ** 64 AS uniform
        FROM range($rows) t(i)
    ), sides AS (SELECT *, (a + step + 1) % $items AS b FROM draws)
    SELECT i, 'model-' || a AS a, 'model-' || b AS b,
        uniform < 1 / (1 + exp(2 * (b - a) / $items)) AS won
    FROM sides
"""
LAYOUTS = {
    "winner,loser": ("if(won, a, b) AS winner, if(won, b, a) AS loser", "winner, loser"),
    "arena log": (
        "1700000000 + i AS tstamp, a AS model_a, b AS model_b, "
        "if(i % 5 = 0, 'tie', if(won, 'model_a', 'model_b')) AS winner, i % 9973 AS judge",
        "model_a, model_b, winner",
    ),
}
GROUP_SCRIPT = """
import sys, time, duckdb
start = time.perf_counter()
duckdb.sql("SET enable_progress_bar = false")
duckdb.sql(f"CREATE TABLE t AS SELECT {sys.argv[2]}, count(*) n FROM '{sys.argv[1]}' GROUP BY ALL")
print(time.perf_counter() - start, duckdb.sql("SELECT sum(n) FROM t").fetchall()[0][0])
"""


def run_python(*arguments):
    return time_call(subprocess.check_output, [sys.executable, *map(str, arguments)])


def time_fit(path, rows):
    seconds, output = run_python("-m", "streamrank", "fit", path, "--format=json", "--top=50")
    message = json.loads(output)
    assert message["events"] == rows and message["convergence"]["converged"], message
    assert message["items"][0]["se"] > 0
    return seconds


def time_duckdb(path, keys, rows):
    seconds, output = run_python("-c", GROUP_SCRIPT, path, keys)
    query_seconds, counted = output.split()
    assert int(counted) == rows
    return seconds, float(query_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--items", type=int, nargs="+", default=[100, 1000, 100_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false")
        path = Path(directory, "games.csv")
        path.write_text("winner,loser\na,b\nb,a\n")
        time_fit(path, 2)  # warm-up
        print(f"fit on two rows: {min(time_fit(path, 2) for _ in range(options.rounds)):.2f} s")
        print(f"\n{options.rows:,} rows; median seconds, and the ratio of fit to DuckDB")
        print(f"{'layout':14}{'items':>8}{'fit':>8}{'DuckDB':>8}{'ratio':>7}{'query':>11}")
        for name, (columns, keys) in LAYOUTS.items():
            for items in options.items:
                parameters = {"rows": options.rows, "items": items}
                games = connection.sql(f"SELECT {columns} FROM ({GAMES_QUERY})", params=parameters)
                games.write_csv(str(path))
                os.sync()  # keeps write-back out of the timed runs
                rounds = [
                    (time_fit(path, options.rows), *time_duckdb(path, keys, options.rows))
                    for _ in range(options.rounds)
                ]
                fit_time, duckdb_time, query_time = np.median(rounds, axis=0)
                timings = f"{fit_time:8.2f}{duckdb_time:8.2f}{fit_time / duckdb_time:7.2f}"
                print(f"{name:14}{items:8,}{timings}{query_time:11.2f}", flush=True)


if __name__ == "__main__":
    main()
