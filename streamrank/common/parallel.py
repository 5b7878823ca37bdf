"""Runs independent steps in parallel. Kernels and most NumPy operations release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_MIN_PARALLEL_SIZE = 500_000  # array elements; for fewer, starting a thread saves nothing


def run_in_parallel(steps: Sequence[Callable[[], T]], element_count: int) -> list[T]:
    """Return the results of `steps`, after all have ended. The first runs in this thread.

    They run in order if `element_count`, the size of their input, is small.
    """
    if element_count < _MIN_PARALLEL_SIZE or len(steps) < 2:
        return [step() for step in steps]
    with ThreadPoolExecutor(len(steps) - 1, "parallel") as executor:
        futures = [executor.submit(step) for step in steps[1:]]
        return [steps[0](), *(future.result() for future in futures)]
