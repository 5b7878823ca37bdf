"""Connects to a Ray cluster, or starts a local one that uses only the loopback interface."""

import io
import logging
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from unittest.mock import patch

from streamrank.common.address import parse_address
from streamrank.common.errors import OptionError, StreamrankError
from streamrank.config.cluster_options import ClusterOptions

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 5.0
_OBJECT_STORE_BYTES = 200 << 20  # messages are small, and the excess spills to disk


@contextmanager
def connect_to_cluster(options: ClusterOptions) -> Iterator[None]:
    """Connect to the cluster for the duration of the block. A local cluster stops on exit."""
    address, workers = str(options.ray), options.workers
    if address == "local":
        with (
            restrict_to_loopback() as node_arguments,
            _open_session("local", num_cpus=workers, **node_arguments),
        ):
            yield
    else:
        _check_reachable(address)
        with patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"), _open_session(address):
            yield


@contextmanager
def restrict_to_loopback() -> Iterator[dict[str, Any]]:
    """Bind any cluster started in this block to loopback, and yield its nodes' arguments.

    Enter it before Ray is first imported, which is when Ray reads the environment.
    """
    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # This also applies on Linux. Ray then binds only to loopback, and does not determine
        # its own address from the route to a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Any local user who can connect to a Ray port could otherwise run code.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_enable_worker_prestart": "0",  # avoids one idle process per CPU
    }
    with (
        # Not under TMPDIR: the path of a socket in it must stay under about 100 bytes.
        tempfile.TemporaryDirectory(
            prefix="ray-", dir="/tmp", ignore_cleanup_errors=True
        ) as directory,
        patch.dict(os.environ, environment, RAY_TMPDIR=directory),
    ):
        ray = _import_ray()
        if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise StreamrankError("Ray was imported before it could be restricted to loopback")
        accelerators = ray._private.accelerators.get_all_accelerator_resource_names() - {"GPU"}
        # Even with the dashboard and usage reports off, Ray starts the dashboard's process, which
        # queries three cloud providers' metadata servers. No setting disables that.
        with patch.object(ray._private.node.Node, "start_api_server"):
            yield {
                "include_dashboard": False,
                "num_gpus": 0,
                "resources": dict.fromkeys(accelerators, 0),  # detection would query them
                "object_store_memory": _OBJECT_STORE_BYTES,
            }


@contextmanager
def _open_session(address: str, **arguments: Any) -> Iterator[None]:
    ray = _import_ray()
    if ray.is_initialized():  # by the calling program, which is responsible for the shutdown
        yield
        return
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **arguments)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise StreamrankError(f"could not connect to Ray at {address!r}: {error}") from error
    try:
        with redirect_stdout(_LogWriter()):
            yield
    finally:
        ray.shutdown()


class _LogWriter(io.StringIO):
    """Logs Ray's messages about dead processes, since standard output is for rankings."""

    def write(self, text: str) -> int:
        if message := re.sub(r"\x1b\[\d*m", "", text).strip():
            log.warning("Ray output: %s", message)
        return len(text)


def _check_reachable(address: str) -> None:
    """Fail early if `address` is unreachable, because Ray would retry for minutes."""
    if address == "auto":
        return
    try:
        host_and_port = parse_address(address, "ray")
    except OptionError as error:
        raise OptionError(f"{error}, and is neither auto nor local") from None
    try:
        socket.create_connection(host_and_port, _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        message = f"could not connect to a Ray cluster at {address}: {error}"
        raise StreamrankError(message) from error


def _import_ray() -> Any:
    try:
        import ray
    except ModuleNotFoundError as error:
        raise OptionError("--ray requires Ray: in a clone, run pip install '.[ray]'") from error
    return ray
