"""Seeded fuzzing with array bounds checks: `python -m tests.fuzz [--scale N] [--seed N]`.

Prints the outcome counts of each target. A failure prints its round name, which `--only` reruns.
"""

import argparse
import faulthandler
import json
import os
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter

ROUND_TIMEOUT_SECONDS = 240  # includes kernel compilation


def assert_bounds_checks_enabled():
    """Check that an IndexError propagates from a kernel compiled without numba's runtime."""
    import numpy as np

    from streamrank.kafka.fetch.checksum import compute_checksum

    try:
        compute_checksum(np.frombuffer(bytes(16), np.uint8), 0, 17)
    except IndexError:
        return
    sys.exit("bounds checks are disabled: an out-of-range read raised no IndexError")


def run_targets(scale, seed, only):
    from tests.fuzz import checkpoints, events, framing, json_columns, record_formats

    targets = {
        "framing": (framing.run_round, 3000),
        "events": (events.run_round, 100),
        "json-columns": (json_columns.run_round, 1000),
        "record-formats": (record_formats.run_round, 400),
        "checkpoint-bytes": (checkpoints.run_bytes_round, 500),
        "checkpoint-contents": (checkpoints.run_contents_round, 300),
    }
    failures = set()
    for target, (run_round, round_count) in targets.items():
        outcomes = Counter()
        names = [f"{target}/{seed}/{number}" for number in range(int(round_count * scale))]
        if only and only != target:
            names = [only] if only.startswith(f"{target}/") else []
        for name in names:
            faulthandler.dump_traceback_later(ROUND_TIMEOUT_SECONDS, exit=True)
            try:
                run_round(random.Random(name), outcomes)
            except Exception as error:
                outcomes["failed"] += 1
                location = traceback.extract_tb(error.__traceback__)[-1][:2]
                if location not in failures:
                    failures.add(location)
                    print(f"round {name}: {traceback.format_exc()[-1500:]}", file=sys.stderr)
        print(json.dumps({"target": target, "rounds": len(names), **outcomes}), flush=True)
    return bool(failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplier of the round counts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", metavar="TARGET[/SEED/ROUND]")
    arguments = parser.parse_args()
    faulthandler.enable()
    # Cached kernels have no bounds checks, so use an empty cache. NUMBA_OPT=0 compiles faster.
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=cache_directory, NUMBA_OPT="0")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        import numba

        warnings.simplefilter("ignore", numba.NumbaWarning)  # checked kernels cannot be cached
        assert_bounds_checks_enabled()
        sys.exit(run_targets(arguments.scale, arguments.seed, arguments.only))


if __name__ == "__main__":
    main()
