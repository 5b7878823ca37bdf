"""Runs Apicurio Registry, which implements Confluent's Schema Registry API, for tests.

`python -m tests.registry` prints the registry's URL once it is ready, and runs until SIGTERM.
With `--download`, it only fills the cache of jars.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

from tests.broker import JVM_FLAGS, WATCHDOG, _run_command, find_free_ports

APICURIO_VERSION = "2.3.1.Final"
URL_VARIABLE = "TEST_SCHEMA_REGISTRY"
_NAME = f"apicurio-registry-app-{APICURIO_VERSION}"


class RegistryNotInstalledError(Exception):
    """This machine cannot run the registry. The message names the missing program."""


def download_registry():
    """Return the path of the registry's main jar, which Maven downloads on first use."""
    if not shutil.which("java"):
        raise RegistryNotInstalledError("the registry needs Java 17, and java is not on the PATH")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamrank"
    directory = cache / _NAME
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "registry.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.exists():
            if not shutil.which("mvn"):
                raise RegistryNotInstalledError("Maven fetches the registry: install mvn")
            with tempfile.TemporaryDirectory(dir=cache) as build_directory:
                goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:unpack"
                artifact = f"io.apicurio:apicurio-registry-app:{APICURIO_VERSION}:tar.gz:all"
                flags = ["-q", "-B", f"-Dartifact={artifact}", "-DoutputDirectory=app"]
                _run_command(["mvn", goal, *flags], build_directory)
                Path(build_directory, "app").rename(directory)
    return directory / f"{_NAME}-runner.jar"


@contextmanager
def run_registry(timeout_seconds=180):
    """Yield the URL of a new, empty registry."""
    (port,) = find_free_ports(1)
    url = f"http://127.0.0.1:{port}/apis/ccompat/v6"
    flags = [*JVM_FLAGS, "-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}"]
    command = ["sh", "-c", WATCHDOG, "sh", "java", *flags, "-jar", download_registry()]
    with (
        tempfile.TemporaryDirectory(prefix="streamrank-registry-") as directory,
        open(log_path := Path(directory, "server.log"), "w") as log,
        subprocess.Popen(
            command,
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            deadline = time.monotonic() + timeout_seconds
            while not _is_ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the registry failed:\n{log_path.read_text()[-3000:]}")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def _is_ready(url):
    try:
        with urlopen(f"{url}/subjects", timeout=10):
            return True
    except OSError:
        return False


@contextmanager
def provide_registry():
    """Yield the URL in TEST_SCHEMA_REGISTRY, or start a registry for the duration of the block."""
    if os.environ.get(URL_VARIABLE):
        yield os.environ[URL_VARIABLE]
    else:
        with run_registry() as url:
            yield url


def main():
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    try:
        if sys.argv[1:] == ["--download"]:
            download_registry()
            return
        with run_registry() as url:
            print(url, flush=True)
            signal.pause()
    except (RegistryNotInstalledError, RuntimeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
