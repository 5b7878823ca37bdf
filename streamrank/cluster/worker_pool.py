"""The workers as Ray actors: remote calls, and distinguishing a dead worker from an error."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.exceptions import RayError, RayTaskError

from streamrank.boards.sharded_state import build_worker_states, join_states
from streamrank.cluster.messages import ShardGroup, T
from streamrank.cluster.shard import Shard, ShardConfig
from streamrank.cluster.worker import Worker
from streamrank.common.errors import StreamrankError
from streamrank.state import State

log = logging.getLogger(__name__)

_START_TIMEOUT_SECONDS = 300.0  # long enough for a cluster to add a node
_CLOSE_TIMEOUT_SECONDS = 10.0


class WorkerLostError(StreamrankError):
    """A worker process died, so its counts are lost."""


class WorkerPool(ShardGroup):
    """Workers that start together from one state. The pool is unusable once any worker dies."""

    def __init__(
        self,
        config: ShardConfig,
        worker_count: int,
        state: State | None = None,
        lost_error: type[Exception] = WorkerLostError,
    ) -> None:
        """Start the workers from `state`. `lost_error` is raised when a worker has died."""
        states = build_worker_states(state, worker_count) if state else [None] * worker_count
        self._lost_error = lost_error
        self._closed, self._call_count, self._calls_changed = False, 0, threading.Condition()
        # Additional threads wait for input, resolve claims and compute standard errors.
        actor: Any = ray.remote(RankingWorker)
        actor = actor.options(
            num_cpus=1, scheduling_strategy="SPREAD", max_concurrency=5, enable_task_events=False
        )
        self._actors = [actor.remote() for _ in range(worker_count)]
        try:
            self._wait_for_start()
            resolver = partial(_resolve_remote_claims, self._actors[0])
            calls = [(config, resolver if i else None, state) for i, state in enumerate(states)]
            self.call_workers(Worker.load_shard, calls)
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._actors)

    def call_all(self, method: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> list[T]:
        return self.call_workers(Worker.call_shard, [(method, *values) for values in arguments])

    def call_shard(self, worker: int, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a `Shard` method on one worker, and return its result."""
        ref = self.submit_call(worker, Worker.call_shard, method, *arguments)
        return self.get_results([ref])[0]

    def call_workers(self, method: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> list[T]:
        """Call a `Worker` method on all workers concurrently, with one argument tuple for each."""
        with self._calls_changed:
            if self._closed:
                raise self._lost_error("the workers have been stopped")
            self._call_count += 1
        try:
            refs = [self.submit_call(i, method, *call) for i, call in enumerate(calls)]
            return self.get_results(refs)
        finally:
            with self._calls_changed:
                self._call_count -= 1
                self._calls_changed.notify_all()

    def submit_call(self, worker: int, method: Callable[..., Any], *arguments: Any) -> Any:
        """Start a call to a `Worker` method, and return its object reference."""
        return self._actors[worker].call_method.remote(method, *arguments)

    def get_ready_refs(self, refs: list[Any], timeout: float) -> list[Any]:
        """Return the ready `refs`, after waiting up to `timeout` seconds for the first."""
        if timeout > 0:
            ray.wait(refs, timeout=timeout)
        return list(ray.wait(refs, num_returns=len(refs), timeout=0)[0])

    def get_results(self, refs: Sequence[Any]) -> list[Any]:
        """Wait for `refs`. A worker's StreamrankError is raised again with the same type."""
        try:
            results = ray.get(list(refs))
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if not isinstance(cause, RayError):
                raise
            raise self._lost_error(f"a Ray worker died ({type(cause).__name__})") from error
        for result in results:
            if isinstance(result, _SerializedError):
                raise result.build_error()
        return list(results)

    def export_state(self) -> State:
        """Return the state of all shards. Each array stays on its node until it is read."""
        shards, refs = [], [actor.store_state.remote() for actor in self._actors]
        for meta, stored in self.get_results(refs):
            arrays: dict[str, Any] = {key: _RemoteArray(self, *stored[key]) for key in stored}
            shards.append(State(meta, arrays))
        return join_states(shards)

    def close(self) -> None:
        """Kill the workers, and wait until other threads' calls to `call_workers` have failed.

        The `se` thread must not be inside Ray during `ray.shutdown`, nor call it afterwards.
        """
        with self._calls_changed:
            self._closed = True
            for actor in self._actors:
                ray.kill(actor)
            self._calls_changed.wait_for(lambda: not self._call_count, _CLOSE_TIMEOUT_SECONDS)

    def _wait_for_start(self) -> None:
        if (cpus := ray.cluster_resources().get("CPU", 0)) < len(self):
            log.warning("waiting for the Ray cluster to grow from %g CPUs to %d", cpus, len(self))
        refs = [self.submit_call(worker, Worker.get_address) for worker in range(len(self))]
        started, _ = ray.wait(refs, num_returns=len(self), timeout=_START_TIMEOUT_SECONDS)
        if len(started) < len(self):
            raise StreamrankError(
                f"only {len(started)} of {len(self)} workers started within "
                f"{_START_TIMEOUT_SECONDS:g} s: each needs one free CPU of the Ray cluster"
            )
        for worker, address in enumerate(self.get_results(refs)):
            log.info("worker %d is %s", worker, address)


@dataclass(frozen=True)
class _RemoteArray:
    """An array in a node's object store, fetched when NumPy converts it."""

    pool: WorkerPool
    ref: Any
    nbytes: int

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.pool.get_results([self.ref])[0], dtype)


def _resolve_remote_claims(actor: Any, claims: Any) -> Any:
    """Send `claims` to `actor`, the worker that owns the shared deduplicator."""
    return ray.get(actor.call_method.remote(Worker.call_shard, Shard.resolve_claims, claims))


@dataclass(frozen=True)
class _SerializedError:
    """An error's fields. Unpickling the error itself would call its constructor with `args`."""

    error_type: type[StreamrankError]
    arguments: tuple[Any, ...]
    attributes: dict[str, Any]

    def build_error(self) -> StreamrankError:
        error = self.error_type.__new__(self.error_type, *self.arguments)
        vars(error).update(self.attributes)
        return error


class RankingWorker:
    """The Ray actor class. Its name appears in process lists."""

    def __init__(self) -> None:
        self._worker = Worker()

    def call_method(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(self._worker, *arguments)
        except StreamrankError as error:
            return _SerializedError(type(error), error.args, vars(error))

    def store_state(self) -> tuple[dict[str, Any], dict[str, tuple[Any, int]]]:
        state = self._worker.call_shard(Shard.export_state)
        return state.meta, {name: (ray.put(a), a.nbytes) for name, a in state.arrays.items()}
