"""Feeds a simulation to the service, in process or through a broker."""

import math
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from streamrank.cli.demo.simulation import DriftingSimulation, Simulation
from streamrank.config.model_options import ModelOptions
from streamrank.config.service_options import ServiceOptions
from streamrank.config.settings import Settings
from streamrank.formats.messages import Message
from streamrank.formats.records import Record, Records
from streamrank.monitoring.status import ServiceStatus
from streamrank.pipeline.protocols import Offsets, StreamEndpoints
from streamrank.service.runner import run_service
from streamrank.service.web_server import WebServerHandle
from streamrank.warmup import warm_up_kernels

DRIFTING_BOARD = "drifting"  # the second board

_INITIAL_EVENTS = 2000
_INITIAL_RATE = 2000.0  # events per second
_RAMP_DECADES = 4  # the final rate, 10^4 times the initial one, saturates any machine
_MAX_RAMP_SECONDS = 12.0
_BATCH_EVENTS = 50_000
_MAX_BACKLOG = 4 * _BATCH_EVENTS
_RECORD_EVENTS = 100  # events per Kafka record: the in-process producer is slow per record
_SLEEP_SECONDS = 0.02
_PAGE_TIMEOUT_SECONDS = 10.0  # a page with no request for this long counts as closed


class DemoRunner:
    """Runs the service on a stream whose rate increases until the service is saturated.

    Timing starts at the first snapshot, so it excludes compilation and connecting. With
    `extend_while_viewed`, the demo continues at the initial rate after `seconds`, while the page of
    `web_server` is open.
    """

    def __init__(self, simulation: Simulation, seconds: float, extend_while_viewed: bool) -> None:
        self.status = ServiceStatus()
        self.web_server: WebServerHandle | None = None
        self._drifting = DriftingSimulation(DRIFTING_BOARD)
        self._extend_while_viewed = extend_while_viewed
        self.simulation = simulation
        self.seconds = seconds
        self._stop = threading.Event()
        self._sent_count = 0
        self._start_time: float | None = None
        self._generated_seconds = 0.0

    @property
    def elapsed_seconds(self) -> float:
        """The time since the first snapshot, or 0 before it."""
        return 0.0 if self._start_time is None else time.monotonic() - self._start_time

    def run(self, settings: Settings, servers: str | None) -> None:
        """Run the service without storing state. A configured topic is never used."""
        service = ServiceOptions.from_values(
            http="off",
            bootstrap_servers=servers,
            topic=f"streamrank-demo-{uuid.uuid4().hex[:8]}" if servers else None,
            kafka=settings.service.kafka,
        )
        decaying = ModelOptions.from_values(half_life="20s")
        boards = {**settings.boards, DRIFTING_BOARD: decaying}
        settings = replace(settings, service=service, boards=boards, inputs=())
        # Compile first, or the task would count compilation in the cost of a snapshot.
        warm_up_kernels(settings.model)
        warm_up_kernels(decaying)
        stream = self._open_kafka(settings) if servers else (_SimulationSource(self), _NullSink())
        run_service(settings, stream, durable=False, status=self.status, stop=self._stop)

    def poll_events(self) -> list[bytes]:
        """Return the events that are due, sleeping if they are few. Stop the service at the end."""
        view = self.status.view()
        stats, has_published = view.ingest_stats, view.publish_stats.last_time
        backlog = self._sent_count - stats.events - sum(stats.rejected.values())
        if self._start_time is None and self._sent_count and not backlog and has_published:
            self._start_time = time.monotonic()
        events = [] if self._sent_count else self.simulation.generate_events(_INITIAL_EVENTS)
        if self._is_finished() or stats.rejected:
            if not backlog:
                self._stop.set()
        elif self._start_time is not None and backlog < _MAX_BACKLOG:
            events = self._generate_due_events()
        if len(events) < _BATCH_EVENTS // 2:
            time.sleep(_SLEEP_SECONDS)
        self._sent_count += len(events)
        return events

    def _is_finished(self) -> bool:
        if self._extend_while_viewed and self.web_server:
            idle_seconds = time.monotonic() - self.web_server.api.last_status_request_time
            if idle_seconds < _PAGE_TIMEOUT_SECONDS:
                return False
        return self.elapsed_seconds >= self.seconds

    def _generate_due_events(self) -> list[bytes]:
        now = self.elapsed_seconds
        interval = now - self._generated_seconds
        self._generated_seconds = now
        progress = min(now / min(0.8 * self.seconds, _MAX_RAMP_SECONDS), 1.0)
        rate = _INITIAL_RATE * (10 ** (_RAMP_DECADES * progress) if now < self.seconds else 1)
        count = min(math.ceil(rate * interval), _BATCH_EVENTS)
        return self.simulation.generate_events(count) + self._drifting.advance_time(interval)

    @contextmanager
    def _open_kafka(self, settings: Settings) -> Iterator[StreamEndpoints]:
        from streamrank.kafka.client import Connection, create_topics, send_values, translate_errors
        from streamrank.service.kafka_stream import create_kafka_stream

        connection = Connection(settings.get_required("bootstrap_servers"), settings.service.kafka)
        topic = settings.get_required("topic")
        with closing(connection.create_admin()) as admin:
            try:
                create_topics(connection, {topic: {}})
                with create_kafka_stream(settings) as stream, ThreadPoolExecutor(1) as pool:
                    send_future = pool.submit(send_values, connection, topic, self._encode_arrays())
                    send_future.add_done_callback(lambda _: self._stop.set())
                    try:
                        yield stream
                    finally:
                        self._stop.set()
                    send_future.result()
            finally:
                with translate_errors(f"delete the topics of {topic}"):
                    admin.delete_topics([t for t in admin.list_topics() if t.startswith(topic)])

    def _encode_arrays(self) -> Iterator[bytes]:
        while not self._stop.is_set():
            events = self.poll_events()
            for start in range(0, len(events), _RECORD_EVENTS):
                yield b"[%b]" % b",".join(events[start : start + _RECORD_EVENTS])


class _SimulationSource:
    """An in-process source with one record per event, like a topic with one partition."""

    def __init__(self, demo: DemoRunner) -> None:
        self._demo = demo
        self._offset = 0

    def seek(self, offsets: Offsets) -> None:
        """Ignore `offsets`: the demo has no checkpoint."""

    def read(self, timeout: float) -> Sequence[Records]:
        if not (values := self._demo.poll_events()):
            return []
        end = self._offset + len(values)
        offsets, times = np.arange(self._offset, end), np.full(len(values), time.time())
        self._offset = end
        return [Records("demo", 0, values, offsets, times, end, lambda i: Record(None, values[i]))]

    def get_lag(self) -> Offsets:
        return {}

    def is_at_end(self) -> bool:
        return False


class _NullSink:
    def write(self, messages: Sequence[Message], offsets: Offsets) -> None:
        """Discard `messages`: the screen reads the snapshots from the task's view."""
