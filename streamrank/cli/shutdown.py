"""Ends the process safely while daemon threads are still running.

A thread that is blocked on a pipe or an unreachable broker cannot be joined, and the Kafka client
starts daemon threads of its own. Normal finalization runs the destructors of native libraries
(OpenSSL, OpenBLAS, LLVM) and locks the standard streams, which can crash or hang such a process.
"""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def skip_unsafe_finalization() -> Iterator[None]:
    """If the block raises (SystemExit too) while a daemon thread runs, exit without finalizing.

    The exit status and the `atexit` handlers are as in a normal exit.
    """
    try:
        yield
    except BaseException as error:
        if not any(thread.daemon for thread in threading.enumerate()):
            raise
        exit_status = 1
        try:
            if isinstance(error, SystemExit) and isinstance(error.code, int | None):
                exit_status = error.code or 0
            else:
                traceback.print_exc()
            atexit._run_exitfuncs()
            sys.stderr.flush()
            if exit_status == 0:  # after a failure, a blocked writer may hold the stream's lock
                sys.stdout.flush()
        finally:
            os._exit(exit_status)
