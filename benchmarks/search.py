"""CPU time of a search among many ids, against a plain loop over the ids."""

import argparse
import time
import uuid
from collections.abc import Callable
from functools import partial

import numpy as np

from streamrank.snapshot import Catalogue, Convergence, Snapshot
from streamrank.web.sorted_snapshot import SortedSnapshot


def measure_milliseconds(function: Callable[[], object]) -> float:
    start = time.thread_time()
    function()
    return 1000 * (time.thread_time() - start)


def count_matches(names: list[str], text: str) -> int:
    return sum(text in name.casefold() for name in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    count, rng = parser.parse_args().items, np.random.default_rng(0)
    workloads: dict[str, tuple[Callable[[int], str], list[str]]] = {
        "short": ("item-{}".format, ["item", "7", "12345", "absent"]),
        "uuid": (lambda _: str(uuid.UUID(bytes=rng.bytes(16))), ["a", "3f2a", "3f2a9c1e-77b0-4"]),
        "accented": ("Zoë Müller {}".format, ["zoe muller", "ller 123"]),
    }
    for label, (create_name, texts) in workloads.items():
        names, ones = list(map(create_name, range(count))), np.ones(count)
        arrays = np.arange(count), rng.normal(size=count), ones, ones, np.zeros(count, np.int32)
        snapshot = Snapshot(Catalogue(names), *arrays, 1, Convergence(True, 1, 0.0, 0.0))
        start = time.thread_time()
        ranking = SortedSnapshot(snapshot, "score")
        print(f"{label} ids: first sort and indexing {time.thread_time() - start:.2f} s")
        for text in texts:
            times = [
                measure_milliseconds(partial(ranking.search_items, text, 10)) for _ in range(3)
            ]
            loop = measure_milliseconds(partial(count_matches, names, text))
            print(
                f"  {text!r}: first {times[0]:.1f} ms, best {min(times):.1f} ms, loop {loop:.0f} ms"
            )


if __name__ == "__main__":
    main()
