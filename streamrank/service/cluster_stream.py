"""Runs the service with its counts and Kafka consumers distributed across Ray workers."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from streamrank.boards.hidden_marks import HiddenMarks, apply_marks
from streamrank.cluster.runtime import connect_to_cluster
from streamrank.cluster.settings import build_shard_config
from streamrank.cluster.shard import Shard
from streamrank.common.errors import OptionError
from streamrank.common.process import tune_interpreter
from streamrank.config.service_defaults import apply_service_defaults
from streamrank.config.settings import Settings
from streamrank.pipeline.protocols import RecoverableError
from streamrank.service.kafka_stream import create_kafka_stream, open_source
from streamrank.service.runner import run_service
from streamrank.service.tasks import create_deserializers
from streamrank.state import State

if TYPE_CHECKING:
    from streamrank.cluster.streaming import ShardedSource, ShardedTask
    from streamrank.cluster.worker import WorkerInput


def serve_on_ray(settings: Settings) -> None:
    if settings.service.input:
        raise OptionError(
            "--ray distributes a topic's partitions, so it cannot follow --input. "
            "For a finished file, use fit --ray"
        )
    if settings.service.backfill:
        raise OptionError(
            "--ray cannot read --backfill: run without --ray, or `streamrank send` the files to a "
            "topic of their own and add it to [[inputs]]"
        )
    if settings.has_join:
        raise OptionError("--ray cannot join impressions to clicks: run these inputs without --ray")
    settings.validate_for_service()
    workers = _WorkerManager(apply_service_defaults(settings))
    with connect_to_cluster(settings.cluster), closing(workers):
        stream = create_kafka_stream(settings, source=workers.create_source)
        run_service(
            settings, stream, build_task=workers.build_task, get_worker_bytes=workers.get_max_rss
        )


class _WorkerManager:
    """Restarts all workers whenever the service builds a task, such as after a worker dies."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._config = settings, build_shard_config(settings)
        self._tasks: list[ShardedTask] = []  # the current one, if any

    def build_task(self, state: State | None, marks: HiddenMarks) -> "ShardedTask":
        # Ray is imported only once `connect_to_cluster` has set up its environment.
        from streamrank.cluster.streaming import ShardedTask
        from streamrank.cluster.worker_pool import WorkerPool

        self.close()
        settings, config = self._settings, self._config
        shards = state and State(state.meta["boards"], state.arrays)
        pool = WorkerPool(config, settings.cluster.workers, shards, lost_error=RecoverableError)
        self._tasks.append(ShardedTask(config, pool, settings.task, state))
        if marks and not state:  # one shard suffices, since the coordinator merges all marks
            pool.call_shard(0, Shard.run_job, partial(apply_marks, marks=marks, now=time.time()))
        return self._tasks[0]

    def create_source(self) -> "ShardedSource":
        from streamrank.cluster.streaming import ShardedSource

        return ShardedSource(lambda: self._tasks[0], partial(_open_worker_source, self._settings))

    def get_max_rss(self) -> int:
        return max((size for task in self._tasks for size in task.resident_bytes), default=0)

    def close(self) -> None:
        while self._tasks:
            self._tasks.pop().pool.close()


@contextmanager
def _open_worker_source(settings: Settings, share: tuple[int, int]) -> Iterator["WorkerInput"]:
    """Open the source in a worker. `share` is (worker index, worker count)."""
    with tune_interpreter(), closing(open_source(settings, share)) as source:
        yield source, create_deserializers(settings)
