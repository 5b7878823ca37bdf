"""Assembles the service around a source and a sink, and rebuilds it after recoverable errors."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from typing import Any

from streamrank.boards.hidden_marks import HiddenMarks
from streamrank.common import process
from streamrank.common.errors import OptionError
from streamrank.config.model_options import ModelOptions
from streamrank.config.service_defaults import apply_service_defaults
from streamrank.config.settings import Settings
from streamrank.monitoring.status import ServiceStatus
from streamrank.persistence.checkpoints import CheckpointDirectory
from streamrank.pipeline import protocols
from streamrank.pipeline.protocols import Journal, RecoverableError, StreamEndpoints, StreamTask
from streamrank.pipeline.roles import Role
from streamrank.pipeline.sink_journal import SinkJournal
from streamrank.service.background import CheckpointWriter
from streamrank.service.loop import ServiceLoop
from streamrank.service.memory import MemoryBound
from streamrank.service.tasks import build_local_task
from streamrank.service.web_server import serve_http
from streamrank.state import State
from streamrank.warmup import warm_up_fetching, warm_up_join, warm_up_kernels

log = logging.getLogger(__name__)

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 5.0
_BACKOFF_RESET_SECONDS = 60.0  # an attempt that lasts this long resets the backoff


class ReconnectableStream:
    """A context manager that connects on each entry, so it is reusable after an error."""

    def __init__(self, connect: Callable[[], AbstractContextManager[StreamEndpoints]]) -> None:
        self._connect = connect

    def __enter__(self) -> StreamEndpoints:
        self._connection = self._connect()
        return self._connection.__enter__()

    def __exit__(self, *exception: Any) -> bool | None:
        return self._connection.__exit__(*exception)


def run_service(
    settings: Settings,
    stream: AbstractContextManager[StreamEndpoints] | StreamEndpoints,
    *,
    weights: bool = True,
    durable: bool = True,
    build_task: Callable[[State | None, HiddenMarks], StreamTask] | None = None,
    get_worker_bytes: Callable[[], int] = int,
    status: ServiceStatus | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Run until a signal, until `stop` is set, or with `exit_at_end` until the input ends.

    Args:
        stream: the source and the output. It is opened last, so a process that cannot lock the
            state directory or bind the port does not affect other instances. A
            `ReconnectableStream` is opened again after each `RecoverableError`.
        weights: whether to publish the weights stream.
        durable: whether to read and write checkpoints.
        build_task: creates the task from a saved state, or from hidden marks if the state is None.
        get_worker_bytes: returns the resident bytes of the largest worker process.
        status: updated during the run, for other threads to read.
    """
    settings.validate_for_service()
    settings = apply_service_defaults(settings)
    process.use_single_malloc_arena()
    options = settings.service
    status, stop = status or ServiceStatus(), stop or threading.Event()
    build_task = build_task or partial(build_local_task, settings, weights)
    memory = MemoryBound(options.max_memory, get_worker_bytes)
    status.memory_limit = memory.limit_bytes

    def recover_state(journal: Journal) -> State | None:
        if state := journal.recover_state(checkpoints.load_state if checkpoints else lambda: None):
            status.counters.restores[journal.restore_source] += 1
        return state

    def run_attempt() -> None:
        with nullcontext(stream) if isinstance(stream, tuple) else stream as (source, output):
            status.broker_reachable = True
            journal = SinkJournal(output) if isinstance(output, protocols.Sink) else output
            try:
                state = recover_state(journal)
                task, is_new = build_task(state, journal.inherited_marks), state is None
                del state  # the task has copied what it needs
            except OptionError as error:
                remedy = "raise --generation" if journal is output else f"empty {options.state_dir}"
                raise OptionError(f"{error}. To reset the counts, {remedy}") from None
            writer, interval = None, options.checkpoint_interval
            if checkpoints:
                writer = CheckpointWriter(checkpoints, journal, interval, status.counters)
            loop = ServiceLoop(task, source, journal, writer, memory, status, stop)
            if options.backfill and is_new:
                from streamrank.service.backfill import Backfill  # imports the file readers

                backfill = Backfill(settings, weights, journal.inherited_marks, memory)
                loop.backfill = backfill.build_task
            elif options.backfill:
                log.info("--backfill is not read, because there are saved counts")
            loop.run(options.exit_at_end)

    with ExitStack() as stack:
        stack.enter_context(process.handle_stop_signals(stop))
        checkpoints = None
        if durable:
            checkpoints = stack.enter_context(closing(CheckpointDirectory(options.state_dir)))
        stack.enter_context(serve_http(settings, status))
        if not options.exit_at_end:  # a finite run loads only the kernels that it needs
            _warm_up_service(settings)
        stack.enter_context(process.tune_interpreter())
        if isinstance(stream, ReconnectableStream):
            run_with_retries(run_attempt, status, stop)
        else:
            run_attempt()


def _warm_up_service(settings: Settings) -> None:
    """Load or compile the first batches' kernels, before the instance joins its group."""
    models = [settings.model, *settings.boards.values()]
    for options in {_get_kernel_key(model): model for model in models}.values():
        warm_up_kernels(options)
    if settings.has_join:
        warm_up_join()
    if settings.service.bootstrap_servers:
        warm_up_fetching()


def _get_kernel_key(options: ModelOptions) -> str:
    """Boards whose options differ only in the values of numbers use the same kernels."""
    values = options.model_dump().values()
    return repr([bool(value) if isinstance(value, int | float) else value for value in values])


def run_with_retries(
    run_attempt: Callable[[], None], status: ServiceStatus, stop: threading.Event
) -> None:
    """Call `run_attempt` again after each `RecoverableError`, with exponential backoff."""
    backoff = _MIN_BACKOFF_SECONDS
    while True:
        start = time.monotonic()
        try:
            return run_attempt()
        except RecoverableError as error:
            status.set_role(Role.FENCED)
            if stop.is_set():
                raise
            if time.monotonic() - start > _BACKOFF_RESET_SECONDS:
                backoff = _MIN_BACKOFF_SECONDS
            log.warning("%s; restoring the committed state in %g s", error, backoff)
        status.counters.interruptions += 1
        status.offset_total = None
        status.broker_reachable = False  # until the next connection succeeds
        process.release_memory()
        if stop.wait(backoff):
            return status.set_role(Role.STOPPING)
        status.set_role(Role.RESTORING)
        backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
