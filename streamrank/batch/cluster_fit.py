"""Fits a file whose parts are counted by Ray workers."""

import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import cast

from streamrank.batch import fit as fitting
from streamrank.boards import LocalBoardSet
from streamrank.cluster.boards import ShardedBoardSet
from streamrank.cluster.runtime import connect_to_cluster
from streamrank.cluster.settings import build_shard_config
from streamrank.cluster.shard import Shard, ShardConfig
from streamrank.common.errors import EventError, OptionError, StreamrankError
from streamrank.common.process import tune_interpreter
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.config.settings import Settings
from streamrank.events.grammar import HIDE, SHOW
from streamrank.files.sources import InputReader
from streamrank.formats.tables.batch import InputBatch, Part, SkipReport
from streamrank.snapshot import Snapshot

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3


def fit_on_ray(
    settings: Settings, source: InputReader, board: str | None, max_iterations: int | None
) -> list[Snapshot]:
    """Return the snapshots of the solved boards. If a worker dies, the fit restarts."""
    config = build_shard_config(settings)
    if not source.is_rereadable:
        raise OptionError("with --ray every worker opens the file itself, so it cannot be a pipe")
    with connect_to_cluster(settings.cluster):
        from streamrank.cluster.worker_pool import WorkerLostError, WorkerPool

        attempt = 1
        while True:
            try:
                with closing(WorkerPool(config, settings.cluster.workers)) as pool:
                    jobs = [(job,) for job in create_file_jobs(source, config, len(pool))]
                    results = pool.call_all(Shard.run_job, jobs)
                    if errors := [r for r in results if isinstance(r, EventError)]:
                        raise min(errors, key=lambda error: error.index)
                    boards = ShardedBoardSet(config, pool)
                    names, tol = fitting.select_boards(boards, board), settings.task.tol
                    solved = fitting.solve_boards(boards, names, tol, max_iterations, with_se=True)
                    snapshots = list(solved)
            except WorkerLostError as error:
                if (attempt := attempt + 1) > _MAX_ATTEMPTS:
                    raise
                log.warning("%s; restarting the fit", error)
            else:
                for report in results:
                    source.skipped.merge_report(cast(SkipReport, report))
                return snapshots


def create_file_jobs(
    source: InputReader, config: ShardConfig, worker_count: int
) -> list["partial[SkipReport | EventError]"]:
    """Return one job per worker, which counts that worker's part of `source`."""
    requirements = ReadRequirements.from_models([config.options, *config.overrides.values()])
    file_sizes = {os.path.abspath(path): os.path.getsize(path) for path in source.paths}
    job = partial(_ingest_part, file_sizes, source.options, requirements, time.time())
    return [partial(job, (worker, worker_count)) for worker in range(worker_count)]


def _ingest_part(
    file_sizes: dict[str, int],
    options: FileOptions,
    requirements: ReadRequirements,
    now: float,
    part: Part,
    boards: LocalBoardSet,
) -> SkipReport | EventError:
    """Count `part` in a worker. An EventError is returned, so that the earliest is reported."""
    for path, size in file_sizes.items():
        if not os.path.isfile(path) or os.path.getsize(path) != size:
            raise StreamrankError(
                f"{path} is missing or has a different size on {socket.gethostname()}: with --ray, "
                "every node needs the same finished file at the same path"
            )
    with InputReader(list(file_sizes), options) as source, tune_interpreter():
        batches = _order_undated_marks(source.read_batches(now, requirements, part))
        try:
            fitting.ingest_batches(boards, source, batches)
        except EventError as error:
            return error
        return source.skipped


def _order_undated_marks(batches: Iterator[InputBatch]) -> Iterator[InputBatch]:
    """Add the file position to the time of marks without `ts`, so that the later one wins."""
    for batch in batches:
        events = batch.events
        shapes = events.event_headers["shape"]
        undated = ((shapes == HIDE) | (shapes == SHOW)) & ~events.has_ts
        if undated.any():
            times = events.times + undated * batch.position
            batch = replace(batch, events=replace(events, times=times))
        yield batch
