"""Compiles the kernels that the package ships, so that no command waits for the compiler.

`python -m streamrank.cli.precompile [OUTPUT_DIRECTORY]` is run by the build hook. The kernels are
for this Python and numba, and for every CPU of the family that `select_portable_cpu` returns.
"""

import gc
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from numba.core.registry import cpu_target

import streamrank
from streamrank.cli import main
from streamrank.common import kernel_cache
from streamrank.warmup import list_warm_up_steps

_MAX_WORKERS = 2  # further workers would mostly compile the same kernels


def precompile_kernels(output_directory: Path) -> None:
    """Replace this Python version's kernels in `output_directory`."""
    _, cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    # The workers inherit this environment.
    os.environ["NUMBA_CPU_NAME"] = kernel_cache.select_portable_cpu(cpu_name, features)
    os.environ["NUMBA_CPU_FEATURES"] = ""
    for name in [name for name in os.environ if name.startswith("STREAMRANK_")]:
        del os.environ[name]
    steps = _list_steps()
    _run_steps(steps, min(_MAX_WORKERS, os.cpu_count() or 1))
    # A second run loads only the kernels that Python calls, which contain their callees.
    paths = _run_steps(steps, 1)
    if not paths:
        sys.exit("no cache directory is writable: set NUMBA_CACHE_DIR to a writable directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    names = {path.name for path in paths}
    for path in output_directory.glob(f"*.{sys.implementation.cache_tag}.*.nbc"):
        if path.name not in names:
            path.unlink(missing_ok=True)
    for path in paths:
        if path.parent.resolve() != output_directory.resolve():
            shutil.copyfile(path, output_directory / path.name)


def _list_steps() -> list[Callable[[], object]]:
    """Return the service's steps and those of batch fits, whose array types may differ."""
    sizes = [(10, 50), (3000, 200_000)]
    fits = [partial(step, *size) for step in (_fit_files, _fit_arrays) for size in sizes]
    return [*list_warm_up_steps(), *fits]


def _run_steps(steps: list[Callable[[], object]], worker_count: int) -> set[Path]:
    """Run `steps` in new processes, and return the files from which they loaded kernels."""
    # Garbage collection would repeatedly traverse the compiler's long-lived objects.
    with ProcessPoolExecutor(worker_count, get_context("spawn"), gc.disable) as pool:
        return set().union(*pool.map(_run_step, steps))


def _run_step(step: Callable[[], object]) -> set[Path]:
    step()
    return kernel_cache.loaded_paths


def _create_pairs(item_count: int, pair_count: int) -> list[list[int]]:
    rng = np.random.default_rng(0)
    first, offsets = rng.integers([0, 1], item_count, size=(pair_count, 2)).T
    pairs: list[list[int]] = np.c_[first, (first + offsets) % item_count].tolist()
    return pairs


def _fit_files(item_count: int, pair_count: int) -> None:
    """Run `streamrank fit` on each common layout."""
    layouts = [
        ("csv", "winner,loser\n", "item{0},item{1}\n"),
        ("csv", "winner,loser\n", "{0},{1}\n"),
        ("csv", "date,home,away,home_score,away_score\n", "2020-01-01,t{0},t{1},{2},1\n"),
        ("jsonl", "", '{{"winner":"item{0}","loser":"item{1}"}}\n'),
    ]
    pairs, output = _create_pairs(item_count, pair_count), io.StringIO()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for extension, header, row in layouts:
            rows = (row.format(*pair, index % 3) for index, pair in enumerate(pairs))
            (path := Path(f"events.{extension}")).write_text(header + "".join(rows))
            with redirect_stdout(output), redirect_stderr(output):
                main(["fit", str(path)], standalone_mode=False)


def _fit_arrays(item_count: int, pair_count: int) -> None:
    ranker = streamrank.Ranker()
    ranker.update_pairs(*np.array(_create_pairs(item_count, pair_count)).T)
    ranker.solve()


if __name__ == "__main__":
    precompile_kernels(Path(sys.argv[1]) if sys.argv[1:] else kernel_cache.PRECOMPILED_DIRECTORY)
