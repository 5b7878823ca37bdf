"""Reports kernel compilation, which makes a first run slow."""

import sys
from contextlib import AbstractContextManager

from numba.core import event

_CACHED_MESSAGE = "Compiling for this machine; later runs use the cache."
_UNCACHED_MESSAGE = (
    "Compiling for this machine. No cache directory is writable, so every run will compile: "
    "set NUMBA_CACHE_DIR to a writable directory."
)


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """Prints one message. Kernels that load from the cache raise no event."""

    has_printed = False

    def on_start(self, start_event: event.Event) -> None:
        dispatcher = start_event.data["dispatcher"]
        if not self.has_printed and dispatcher.__module__.startswith("streamrank."):
            self.has_printed = True
            message = _CACHED_MESSAGE if dispatcher.stats.cache_path else _UNCACHED_MESSAGE
            # sys.stderr is resolved at call time, since a live display may have redirected it.
            print(message, file=sys.stderr)

    def on_end(self, end_event: event.Event) -> None:
        pass


def announce_compiling() -> AbstractContextManager[object]:
    """Return a context that reports the first kernel compilation on standard error."""
    listener = _CompilationListener()
    context: AbstractContextManager[object] = event.install_listener("numba:compile", listener)
    return context
