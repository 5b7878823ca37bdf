"""Builds Kafka clients with safe defaults, and creates, lists and writes to topics."""

import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, errors
from kafka.admin import ConfigResource

from streamrank.common.address import parse_address
from streamrank.common.errors import OptionError, StreamrankError
from streamrank.kafka.auth.connections import NetworkClientFactory, describe_auth_failure
from streamrank.kafka.auth.settings import SecuritySettings
from streamrank.kafka.throttling import wait_for_delivery

_DEFAULTS = {
    "client_id": "streamrank",
    "bootstrap_timeout_ms": 5000,
    "reconnect_backoff_max_ms": 2000,
    "metrics_enabled": False,
    "allow_auto_create_topics": False,
    "auto_offset_reset": "none",  # any other policy silently skips or repeats records
    "enable_auto_commit": False,
    "isolation_level": "read_committed",
}
_MAX_PENDING_RECORDS = 20_000  # limit on the unacknowledged records of `send_values`
_DELIVERY_TIMEOUT_SECONDS = 60.0
# The library's own delivery timeout includes throttled time; `wait_for_delivery` replaces it.
NO_DELIVERY_TIMEOUT_MS = 2**31 - 1

# Closing a client cancels its metadata request, which the library would log as an error.
logging.getLogger("kafka.cluster").addFilter(lambda entry: "Cancelled" not in entry.getMessage())


class BrokerError(StreamrankError):
    """Kafka was unreachable, or rejected a request."""


class AuthenticationError(BrokerError):
    """The credentials or a certificate were rejected. The error is not retriable."""


@contextmanager
def translate_errors(action: str) -> Iterator[None]:
    """Convert a KafkaError in the block to a BrokerError that names the failed `action`."""
    try:
        yield
    except errors.KafkaError as error:
        raise BrokerError(f"could not {action}: {error}") from error


@dataclass(frozen=True)
class Connection:
    """The address and client settings of a cluster, and a factory for its clients.

    In increasing precedence, a client gets `_DEFAULTS`, the factory method's `config`, and those of
    the user's `settings` that it supports.
    """

    bootstrap_servers: str
    settings: Mapping[str, object] = field(default_factory=dict, repr=False)
    security: SecuritySettings = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "security", SecuritySettings(self.settings))
        if "@" in self.bootstrap_servers:
            raise OptionError("bootstrap_servers takes HOST:PORT; credentials are Kafka settings")
        for server in self._split_servers():
            parse_address(server, "bootstrap_servers", default_port=9092)

    def create_consumer(self, **config: object) -> KafkaConsumer:
        return self._build_client(KafkaConsumer, config)

    def create_producer(self, **config: object) -> KafkaProducer:
        return self._build_client(KafkaProducer, config)

    def create_admin(self, **config: object) -> KafkaAdminClient:
        return self._build_client(KafkaAdminClient, config)

    def _split_servers(self) -> list[str]:
        # Java and librdkafka accept a listener prefix, as in PLAINTEXT://HOST:PORT.
        servers = self.bootstrap_servers.strip(", ").split(",")
        return [server.strip().rpartition("://")[2] for server in servers]

    def _build_client(self, client: Any, config: Mapping[str, object]) -> Any:
        factory = NetworkClientFactory(self.security.reload_password)
        merged = {**_DEFAULTS, "kafka_client": factory, **config, **self.security.build_arguments()}
        arguments = {k: v for k, v in merged.items() if k in client.DEFAULT_CONFIG or k in config}
        try:
            return client(bootstrap_servers=self._split_servers(), **arguments)
        except (errors.KafkaError, ValueError) as error:
            failure = factory.abort_bootstrap()
            target = f"{self.bootstrap_servers} ({self.security})"
            if cause := describe_auth_failure(failure):
                raise AuthenticationError(f"could not connect to {target}: {cause}") from None
            if not isinstance(error, errors.KafkaTimeoutError):
                raise BrokerError(f"could not connect to {target}: {error}") from error
            raise BrokerError(
                f"no Kafka broker answered at {target} within "
                f"{arguments['bootstrap_timeout_ms'] / 1000:g} s: check the address, that the "
                "broker is running, and that security.protocol is that of its listener"
                + (f". The last attempt failed with: {failure}" if failure else "")
            ) from error


def list_topics(connection: Connection) -> list[str]:
    with translate_errors("list topics"), closing(connection.create_admin()) as admin:
        return sorted(admin.list_topics())


def read_topic_config(admin: KafkaAdminClient, name: str) -> dict[str, str]:
    """Return the configuration of topic `name`; empty without the DescribeConfigs permission."""
    with translate_errors(f"read the settings of {name}"):
        described = admin.describe_configs([ConfigResource("topic", name)], False, "all")
    return {key: entry["value"] for key, entry in described["topic"][name].items()}


def create_topics(
    connection: Connection, topics: Mapping[str, Mapping[str, str]], partitions: int = -1
) -> list[str]:
    """Create the missing `topics`, each with its configuration, and return their names.

    The replication factor is the broker's default, as is the partition count if `partitions` is -1.
    """
    for name in topics:
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
            raise OptionError(
                f"{name!r} is not a topic name: use up to 249 letters, digits, '.', '_' and '-'"
            )
    action = f"create {', '.join(topics)}"
    with translate_errors(action), closing(connection.create_admin()) as admin:
        # Listing first lets an account without the Create permission use existing topics.
        missing = sorted(topics.keys() - set(admin.list_topics()))
        if missing:
            new_topics = {n: {"num_partitions": partitions, "configs": topics[n]} for n in missing}
            for result in admin.create_topics(new_topics, raise_errors=False)["topics"]:
                error_type = errors.for_code(result["error_code"])
                if error_type not in (errors.NoError, errors.TopicAlreadyExistsError):
                    cause = result["error_message"] or error_type.__name__
                    raise BrokerError(f"could not create topic {result['name']}: {cause}")
            admin.wait_for_topics(missing)
    return missing


def send_values(connection: Connection, topic: str, values: Iterable[bytes]) -> int:
    """Send each value as one record, creating `topic` if missing. Return the record count."""
    create_topics(connection, {topic: {}})
    producer = connection.create_producer(
        linger_ms=20,
        batch_size=256 << 10,
        compression_type="lz4",
        delivery_timeout_ms=NO_DELIVERY_TIMEOUT_MS,
    )
    pending: deque[Any] = deque()
    record_count = 0
    try:
        with translate_errors(f"send to {topic}"):
            try:
                for value in values:
                    pending.append(producer.send(topic, value))
                    record_count += 1
                    if len(pending) > _MAX_PENDING_RECORDS:
                        wait_for_delivery(producer, pending.popleft(), _DELIVERY_TIMEOUT_SECONDS)
            finally:
                # flush() does not report expired records, so check each delivery.
                for delivery in pending:
                    wait_for_delivery(producer, delivery, _DELIVERY_TIMEOUT_SECONDS)
    finally:
        producer.close(timeout=5)
    return record_count
