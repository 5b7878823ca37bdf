"""Memory that background threads free returns to the operating system."""

import subprocess
import sys

import pytest

from streamrank.common import process

# Four threads hold 24 MiB each at one time, as a checkpoint, a copy and a round of output may.
SCRIPT = f"""
import sys, threading, psutil
from streamrank.common import process

def allocate_block():
    block = b"x" * (24 << 20)
    barrier.wait()

if sys.argv[1] == "shared":
    process.{process.use_single_malloc_arena.__name__}()
with process.{process.tune_interpreter.__name__}():
    barrier, before = threading.Barrier(4), psutil.Process().memory_info().rss
    threads = [threading.Thread(target=allocate_block) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    process.release_memory()
    print(psutil.Process().memory_info().rss - before >> 20)
"""


def measure_retained_mib(heap_mode):
    return int(subprocess.check_output([sys.executable, "-c", SCRIPT, heap_mode]))


def test_a_shared_heap_releases_memory_that_per_thread_heaps_retain():
    if measure_retained_mib("per-thread") < 48:
        pytest.skip("this allocator releases per-thread heap_mode too")
    assert measure_retained_mib("shared") < 8
