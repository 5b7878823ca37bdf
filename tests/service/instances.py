"""Helpers that run the service on Kafka, in a thread or a process, and read its output."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.request import urlopen

import orjson
from prometheus_client.parser import text_string_to_metric_families

from streamrank.config.settings import Settings
from streamrank.monitoring.metrics import Metrics
from streamrank.monitoring.status import ServiceStatus
from streamrank.service.kafka_stream import create_kafka_stream
from streamrank.service.runner import run_service
from tests.broker import find_free_ports
from tests.kafka import peer


def encode_pair(winner, loser, **fields):
    return orjson.dumps({"winner": winner, "loser": loser, **fields})


def create_settings(broker, topic, state_dir, **flags):
    flags = {"bootstrap_servers": broker, "topic": topic, "state_dir": state_dir, **flags}
    return Settings.from_sources({"http": "off", **flags}, {})


def run_to_end(broker, topic, state_dir, **flags):
    """Run the service in this thread until the input ends, and return its status."""
    settings = create_settings(broker, topic, state_dir, exit_at_end=True, **flags)
    status = ServiceStatus()
    run_service(settings, create_kafka_stream(settings), status=status)
    return status


@contextmanager
def run_in_thread(broker, topic, state_dir, durable=True, **flags):
    """Yield the status, and a function that waits for a condition or raises the service's error."""
    settings = create_settings(broker, topic, state_dir, **flags)
    status, stop = ServiceStatus(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        stream = create_kafka_stream(settings)
        future = pool.submit(
            run_service, settings, stream, durable=durable, status=status, stop=stop
        )

        def wait_or_raise(condition):
            return wait_until(lambda: future.result() if future.done() else condition())

        try:
            yield status, wait_or_raise
        finally:
            stop.set()
    future.result()


def get_metric(status, name, **labels):
    return Metrics(status).registry.get_sample_value(f"streamrank_{name}", labels)


def read_snapshots(broker, topic):
    values = [message.value() for message in peer.consume_messages(broker, f"{topic}.snapshots")]
    return [orjson.loads(value) for value in values if value is not None]


def read_dead_letters(broker, topic, input_topic=None):
    """Return the input partition and offset of each dead letter, or of those of `input_topic`."""
    headers = [dict(record.headers()) for record in peer.consume_messages(broker, f"{topic}.dead")]
    if input_topic:
        headers = [h for h in headers if h["__connect.errors.topic"] == input_topic.encode()]
    return [
        tuple(int(h[f"__connect.errors.{k}"]) for k in ("partition", "offset")) for h in headers
    ]


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_seconds} s"
        time.sleep(0.1)
    return result


class ServiceInstance:
    """A service process. `directory` holds its state directory and its log."""

    def __init__(self, broker, topic, directory, *flags):
        directory.mkdir(exist_ok=True)
        self.state_dir, self.log = directory / "state", directory / "log"
        self.process = None
        self._arguments = ["run", "-b", broker, "-t", topic, "--state-dir", str(self.state_dir)]
        self._arguments += flags

    def start(self):
        self._http_address = f"127.0.0.1:{find_free_ports(1)[0]}"
        self.process = self._launch_process([*self._arguments, "--http", self._http_address])

    def _launch_process(self, arguments):
        with self.log.open("a") as log:
            return subprocess.Popen([sys.executable, "-m", "streamrank", *arguments], stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def scrape_metrics(self):
        """Return samples by unprefixed name, summed over labels; {} if the scrape fails."""
        assert self.process.poll() in (None, -9), self.log.read_text()[-3000:]
        try:
            with urlopen(f"http://{self._http_address}/metrics", timeout=5) as response:
                text = response.read().decode()
        except OSError:
            return {}
        values = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                name = sample.name.removeprefix("streamrank_")
                values[name] = values.get(name, 0) + sample.value
        return values

    def wait_for_metrics(self, **expected):
        """Wait until the metrics have the `expected` values, and return all of them."""
        try:
            return wait_until(
                lambda: expected.items() <= (m := self.scrape_metrics()).items() and m
            )
        except AssertionError as error:
            error.add_note(f"waiting for {expected}\n{self.log.read_text()[-3000:]}")
            raise

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
