"""How the loop orders ingest, delivery and checkpoints when its sink is slow or fails."""

import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import orjson
import pytest

from streamrank.common.process import handle_stop_signals
from streamrank.config.settings import Settings
from streamrank.formats.records import Record, Records
from streamrank.monitoring.status import ServiceStatus
from streamrank.service.runner import run_service

VALUES = [b'{"winner": "a", "loser": "b"}', b"invalid"]


class RepeatingSource:
    """A source of `batch_count` batches, each with one valid and one invalid record."""

    def __init__(self, batch_count):
        self.offset, self.end = 0, 2 * batch_count
        self.timeouts = []

    def seek(self, offsets):
        self.offset = offsets.get("t", {}).get(0, 0)

    def read(self, timeout):
        if self.is_at_end():
            self.timeouts.append(timeout)
            time.sleep(timeout)
            return []
        offsets = np.arange(self.offset, self.offset + 2)
        self.offset += 2
        return [
            Records("t", 0, VALUES, offsets, None, self.offset, lambda i: Record(None, VALUES[i]))
        ]

    def get_lag(self):
        return {"t": {0: self.end - self.offset}}

    def is_at_end(self):
        return self.offset == self.end


class BlockingSink:
    """A sink that delivers nothing until `unblocked` is set."""

    def __init__(self, error=None):
        self.unblocked, self.error, self.messages = threading.Event(), error, []

    def write(self, messages, offsets):
        self.unblocked.wait()
        if self.error:
            raise self.error
        self.messages += messages


@pytest.fixture
def service_starter(tmp_path):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:

        def start_service(source, sink, **flags):
            flags = {"state_dir": tmp_path, "http": "off", "checkpoint_interval": 1e-6, **flags}
            status = ServiceStatus()
            settings = Settings.from_sources(flags, {})
            future = pool.submit(run_service, settings, (source, sink), status=status, stop=stop)
            return status, future

        yield start_service
        stop.set()


def wait_until(condition, future):
    while not condition():
        assert not future.done(), future.exception()
        time.sleep(0.01)


def test_a_blocked_round_delays_checkpoints_but_not_ingestion(service_starter, tmp_path):
    sink = BlockingSink()
    status, future = service_starter(RepeatingSource(200), sink, exit_at_end=True)
    wait_until(lambda: status.view().ingest_stats.events == 200, future)
    saved_early = (tmp_path / "checkpoint.npz").exists()
    sink.unblocked.set()
    future.result()
    assert not saved_early
    assert (tmp_path / "checkpoint.npz").exists()
    assert sum(message.stream == "dead" for message in sink.messages) == 200
    last = [message for message in sink.messages if message.stream == "snapshots"][-1]
    assert orjson.loads(last.value)["events"] == 200


def test_a_failed_delivery_stops_the_service_and_saves_nothing(service_starter, tmp_path):
    sink = BlockingSink(OSError("no delivery"))
    status, future = service_starter(RepeatingSource(3), sink)
    wait_until(lambda: status.view().ingest_stats.events == 3, future)
    sink.unblocked.set()
    with pytest.raises(OSError, match="no delivery"):
        future.result()
    assert not status.ready
    assert not (tmp_path / "checkpoint.npz").exists()


def test_a_converged_service_only_waits_for_input(service_starter):
    source, sink = RepeatingSource(3), BlockingSink()
    sink.unblocked.set()
    status, future = service_starter(source, sink)
    wait_until(lambda: len(source.timeouts) > 2 and min(source.timeouts[-3:]) > 0.2, future)
    assert status.ready
    assert status.view().snapshots["default"].convergence.converged


def test_a_second_ctrl_c_terminates_immediately():
    script = f"""
import signal, threading, time
from streamrank.common import process
with process.{handle_stop_signals.__name__}(stop := threading.Event()):
    signal.raise_signal(signal.SIGINT)
    print(stop.is_set(), flush=True)
    signal.raise_signal(signal.SIGINT)
    print("still here")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("True\n", -signal.SIGINT)
