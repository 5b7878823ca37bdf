"""Interleaved timing of implementations, with their results checked."""

import gc
import os
import statistics
import sys
import time
from pathlib import Path

STALLED = " (stalled)"  # marks a peer that cannot reach the target error


def get_data_directory():
    if not os.environ.get("STREAMRANK_DATA"):
        sys.exit("Set STREAMRANK_DATA to the directory of real data sets (see docs/benchmarks.md).")
    return Path(os.environ["STREAMRANK_DATA"])


def time_call(function, *arguments):
    """Return the elapsed seconds and the result of a call, with garbage collection disabled."""
    gc.disable()
    try:
        start = time.perf_counter()
        result = function(*arguments)
        return time.perf_counter() - start, result
    finally:
        gc.enable()


def tune_tolerance(compute_error, target, start=1e-1):
    """Return the largest tolerance, in steps of 10 ** (1/4), whose error is at most `target`.

    If the error stops decreasing above `target`, return the tolerance at which it stopped.
    """
    errors = []
    for step in range(60):
        errors.append(compute_error(tolerance := start * 10 ** (-step / 4)))
        if errors[-1] <= target:
            return tolerance
        if errors[-8:] == errors[-1:] * 8:
            return start * 10 ** (-errors.index(errors[-1]) / 4)
    raise AssertionError(f"no tolerance reaches a true error of {target}")


def compare_runners(title, runners, target, rounds):
    """Call the runners alternately, and return the median seconds of each.

    Each returns (seconds, true error). The first is the baseline of the ratios.
    """
    runs = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            runs[name].append(runner())
    return print_report(title, runs, target)


def print_report(title, runs, target):
    print(f"\n{title}")
    baseline, medians = [seconds for seconds, _ in next(iter(runs.values()))], {}
    for name, results in runs.items():
        times, errors = zip(*results, strict=True)
        ratios = [seconds / base for seconds, base in zip(times, baseline, strict=True)]
        medians[name] = statistics.median(times)
        print(
            f"  {name:44}{medians[name] * 1e3:10.1f} ms   error {max(errors):7.1e}"
            f"{statistics.median(ratios):9.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
        assert max(errors) <= target or name.endswith(STALLED), f"{name}: error > {target}"
    return medians
