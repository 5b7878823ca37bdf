"""Process-wide settings: signal handlers, the allocator and the interpreter."""

import ctypes
import gc
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_M_ARENA_MAX = -8  # from glibc's malloc.h


@contextmanager
def handle_stop_signals(stop: threading.Event) -> Iterator[None]:
    """Set `stop` on SIGTERM or SIGINT. A further SIGINT terminates the process immediately."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_signal(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if not stop.is_set():
            stop.set()

    previous_handlers = {number: signal.signal(number, handle_signal) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def use_single_malloc_arena() -> None:
    """Make threads that start from now on allocate from the main thread's heap.

    glibc would give each an arena whose top `malloc_trim` does not release. Short-lived threads
    reuse those arenas, so each would eventually retain the peak allocation of any job.
    """
    _call_glibc("mallopt", _M_ARENA_MAX, 1)


def release_memory() -> None:
    """Collect cyclic garbage, and return freed heap blocks to the operating system."""
    gc.collect()
    _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *arguments: int) -> None:
    if call := getattr(ctypes.CDLL(None), function, None):  # other C libraries lack these functions
        call(*arguments)


@contextmanager
def tune_interpreter() -> Iterator[None]:
    """Tune the interpreter for a loop that creates millions of short-lived acyclic objects."""
    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.freeze()
    gc.set_threshold(200_000)
    # A thread releases the GIL at each kernel or system call, and waits this long to reacquire it.
    sys.setswitchinterval(0.0001)
    # Freeing a 31 MiB block raises glibc's mmap threshold, so fetch buffers are reused. Otherwise
    # each buffer is unmapped, and the next one page-faults again.
    bytes(31 << 20)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)
        gc.unfreeze()
