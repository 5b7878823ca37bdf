"""Runs Apache Kafka for tests and benchmarks, as one node or a cluster.

`python -m tests.broker` prints `127.0.0.1:PORT` once the node is ready, and runs until SIGTERM.
"""

import base64
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

KAFKA_VERSION = "4.1.0"
ADDRESS_VARIABLE = "TEST_KAFKA_BROKER"

POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>streamrank</groupId><artifactId>broker</artifactId><version>1</version>
<dependencies>
<dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
<version>{KAFKA_VERSION}</version></dependency>
<dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId>
<version>1.7.36</version></dependency>
</dependencies></project>"""

PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
    "log.cleaner.backoff.ms": 500,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    "log.index.size.max.bytes": 1 << 20,
    "num.network.threads": 2,
    "num.io.threads": 2,
}

# The C1 compiler and the serial collector leave the most CPU to the code under test.
JVM_FLAGS = [
    "-Xms256m",
    "-Xmx1g",
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
]

# Kills the JVM's process group when standard input closes, which happens on any exit of the parent.
WATCHDOG = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@"'


class KafkaUnavailableError(Exception):
    """This machine cannot run Kafka. The message names the missing program."""


def download_jars():
    """Return the directory of Kafka's jars, which Maven downloads on first use."""
    if not shutil.which("java"):
        raise KafkaUnavailableError("Kafka needs Java 17 or later, and java is not on the PATH")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamrank"
    directory = cache / f"kafka-{KAFKA_VERSION}"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "kafka.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if directory.exists():
            return directory
        if not shutil.which("mvn"):
            raise KafkaUnavailableError("Maven fetches Apache Kafka, and mvn is not on the PATH")
        with tempfile.TemporaryDirectory(dir=cache) as build_directory:
            Path(build_directory, "pom.xml").write_text(POM)
            goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
            flags = ["-q", "-B", "-DincludeScope=runtime", "-DoutputDirectory=lib"]
            _run_command(["mvn", goal, *flags], build_directory)
            Path(build_directory, "lib").rename(directory)
    return directory


def _run_command(command, directory):
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = (socket.create_server(("127.0.0.1", 0)) for _ in range(count))
        servers = list(map(stack.enter_context, sockets))
        return [server.getsockname()[1] for server in servers]


class Broker:
    """A node that can be restarted with the same ports and data.

    `listeners` maps the names of extra listeners to security protocols, and `addresses` maps them
    to HOST:PORT. `properties` are added to server.properties, and `format_args` to the storage
    tool's arguments.
    """

    def __init__(self, properties=None, listeners=None, format_args=()):
        self._java = ["java", *JVM_FLAGS, "-cp", str(download_jars() / "*")]
        self._format_args = format_args
        self._process = None
        self.cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        protocols = {"CONTROLLER": "PLAINTEXT", "PLAINTEXT": "PLAINTEXT", **(listeners or {})}
        ports = find_free_ports(len(protocols))
        self.addresses = {n: f"127.0.0.1:{port}" for n, port in zip(protocols, ports, strict=True)}
        self.address = self.addresses["PLAINTEXT"]
        self.directory = Path(tempfile.mkdtemp(prefix="streamrank-kafka-"))
        self.log = self.directory / "server.log"
        endpoints = ",".join(f"{name}://{address}" for name, address in self.addresses.items())
        settings = {
            **PROPERTIES,
            "log.dirs": self.directory / "data",
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "listeners": endpoints,
            "advertised.listeners": endpoints,
            "listener.security.protocol.map": ",".join(f"{n}:{p}" for n, p in protocols.items()),
            **(properties or {}),
        }
        self.append_properties(settings)

    def append_properties(self, properties):
        """Append `properties` for the next start. A later value overrides an earlier one."""
        with (self.directory / "server.properties").open("a") as file:
            file.writelines(f"{key}={value}\n" for key, value in properties.items())

    def start(self, timeout=120):
        """Return once the node serves requests."""
        if not (self.directory / "data").exists():
            tool = ["kafka.tools.StorageTool", "format", f"--cluster-id={self.cluster_id}"]
            tool += ["-c", "server.properties", *self._format_args]
            _run_command([*self._java, *tool], self.directory)
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", WATCHDOG, "sh", *self._java, "kafka.Kafka", "server.properties"],
                cwd=self.directory,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + timeout
        while "Kafka Server started" not in self.log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop(kill=True)
                raise RuntimeError(f"Kafka did not start:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.1)

    def stop(self, kill=False):
        """Shut down with SIGTERM, or with SIGKILL if `kill` is set. The data is kept."""
        if self._process:
            self._process.send_signal(signal.SIGKILL if kill else signal.SIGTERM)
            self._process.wait()
            self._process.stdin.close()
            self._process = None

    def restart(self, kill=False):
        self.stop(kill)
        self.start()

    def close(self):
        self.stop(kill=True)
        shutil.rmtree(self.directory)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()


class BrokerCluster:
    """Nodes that each replicate every partition. A majority must acknowledge a write."""

    def __init__(self, size):
        self.nodes = [Broker({"node.id": number}) for number in range(size)]
        self.address = ",".join(node.address for node in self.nodes)
        voters = (f"{n}@{node.addresses['CONTROLLER']}" for n, node in enumerate(self.nodes))
        shared = {
            "controller.quorum.voters": ",".join(voters),
            "default.replication.factor": size,
            "offsets.topic.replication.factor": size,
            "transaction.state.log.replication.factor": size,
            "min.insync.replicas": size // 2 + 1,
            "transaction.state.log.min.isr": size // 2 + 1,
            "leader.imbalance.check.interval.seconds": 5,  # restores preferred leaders
        }
        for node in self.nodes:
            node.cluster_id = self.nodes[0].cluster_id
            node.append_properties(shared)

    def __enter__(self):
        with ExitStack() as stack, ThreadPoolExecutor(len(self.nodes)) as pool:
            for node in self.nodes:
                stack.callback(node.close)
            list(pool.map(Broker.start, self.nodes))  # concurrently, since each waits for a quorum
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()


@contextmanager
def provide_broker():
    """Yield the address in TEST_KAFKA_BROKER, or start a node for the duration of the block."""
    if os.environ.get(ADDRESS_VARIABLE):
        yield os.environ[ADDRESS_VARIABLE]
    else:
        with Broker() as broker:
            yield broker.address


def main():
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    try:
        with Broker() as broker:
            print(broker.address, flush=True)
            signal.pause()
    except (KafkaUnavailableError, RuntimeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
