"""Kafka as the service's source and journal."""

import hashlib
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kafka import errors

from streamrank.common.errors import OptionError, StreamrankError
from streamrank.config.settings import Settings
from streamrank.kafka import client
from streamrank.kafka.changelog.copies import CopyWriter
from streamrank.kafka.changelog.journal import KafkaJournal
from streamrank.kafka.changelog.mappings import compute_mapping_fingerprint
from streamrank.kafka.changelog.recovery import JournalConfig
from streamrank.kafka.changelog.state_topic import StateTopic
from streamrank.kafka.client import BrokerError, Connection
from streamrank.kafka.election import LeaderElection
from streamrank.kafka.fetch.batches import select_bulk_bytes
from streamrank.kafka.fetch.source import KafkaSource, PositionLostError
from streamrank.kafka.replayed_copies import find_redundant_copies
from streamrank.kafka.sink import KafkaSink, PublishStatus, build_topic_configs
from streamrank.kafka.timestamps import TimestampRange
from streamrank.kafka.topic_monitor import TopicMonitor
from streamrank.pipeline.protocols import RecoverableError, ReplayableSource, StreamEndpoints
from streamrank.service import kafka_rules
from streamrank.service.memory import get_available_memory
from streamrank.service.runner import ReconnectableStream

log = logging.getLogger(__name__)

_ADMIN_TIMEOUT_MS = 10_000
_CHUNK_BYTES = 900_000  # under the broker's default limit, even if compression adds a little

# Errors that persist until ACLs or settings change.
_PERMANENT_ERRORS = (
    errors.AuthorizationError,
    errors.InconsistentGroupProtocolError,
    errors.InvalidRecordError,
    errors.InvalidSessionTimeoutError,
    errors.InvalidTransactionTimeoutError,
    errors.KafkaConfigurationError,
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.UnsupportedVersionError,
)


def get_input_topics(settings: Settings) -> tuple[str, ...]:
    return settings.input_topics or (settings.get_required("topic"),)


def get_topic_names(settings: Settings) -> dict[str, str]:
    """Return the names of the output topics, by stream."""
    options, topic = settings.service, settings.get_required("topic")
    snapshots = options.snapshots_topic or f"{topic}.snapshots"
    names = {
        "snapshots": snapshots,
        "weights": options.weights_topic or f"{topic}.weights",
        "dead": options.dead_topic or f"{topic}.dead",
        # Named after the snapshots, like the group: two services may rank one input.
        "state": options.state_topic or f"{snapshots.removesuffix('.snapshots')}.state",
    }
    inputs = get_input_topics(settings)
    if len({*inputs, *names.values()}) < len(inputs) + len(names):
        raise OptionError("the input topic and each output topic need names of their own")
    return names


def get_group_name(settings: Settings) -> str:
    """Return the consumer group, which is also the transactional id."""
    return settings.service.group or f"streamrank.{get_topic_names(settings)['snapshots']}"


def create_journal_config(settings: Settings) -> JournalConfig:
    topics, has_registry = get_input_topics(settings), bool(settings.service.schema_registry_url)
    mappings = {
        t: compute_mapping_fingerprint(settings.get_inputs(t), has_registry) for t in topics
    }
    return JournalConfig(topics, get_group_name(settings), settings.service.generation, mappings)


def open_source(settings: Settings, share: tuple[int, int] = (0, 1)) -> KafkaSource:
    options = settings.service
    connection = Connection(settings.get_required("bootstrap_servers"), options.kafka)
    memory_bytes = (options.max_memory or get_available_memory()) // share[1]
    return KafkaSource(
        connection,
        get_input_topics(settings),
        options.batch_records,
        options.batch_wait,
        share,
        max_value_bytes=settings.task.max_record_bytes,
        start_time=options.start_at,
        tracks_activity=settings.has_join,
        find_skipped_bounds=partial(
            find_redundant_copies, connection, get_topic_names(settings)["dead"]
        ),
        max_bulk_bytes=select_bulk_bytes(memory_bytes),
    )


def create_kafka_stream(
    settings: Settings, source: Callable[[], ReplayableSource] | None = None
) -> ReconnectableStream:
    """Return the stream. After its first connection, transient broker errors are recoverable."""
    connector = _KafkaConnector(settings, source or partial(open_source, settings))
    return ReconnectableStream(connector.open_stream)


@dataclass
class _KafkaConnector:
    settings: Settings
    create_source: Callable[[], ReplayableSource]
    _publish_status: PublishStatus = field(default_factory=PublishStatus)
    _has_connected: bool = False
    _will_reconnect: bool = False  # if so, the group membership is kept on close

    @contextmanager
    def open_stream(self) -> Iterator[StreamEndpoints]:
        with ExitStack() as stack:
            self._will_reconnect = False
            try:
                yield self._connect_clients(stack)
            except RecoverableError:
                self._will_reconnect = True
                raise
            except BrokerError as error:
                if not self._has_connected or isinstance(error.__cause__, _PERMANENT_ERRORS):
                    raise
                self._will_reconnect = True
                raise RecoverableError(str(error)) from error

    def _connect_clients(self, stack: ExitStack) -> StreamEndpoints:
        settings, options = self.settings, self.settings.service
        connection = Connection(settings.get_required("bootstrap_servers"), options.kafka)
        kafka_rules.validate_client_settings(settings, connection)
        topics, outputs = get_input_topics(settings), get_topic_names(settings)
        group, max_bytes = get_group_name(settings), settings.task.max_message_bytes

        admin = connection.create_admin(request_timeout_ms=_ADMIN_TIMEOUT_MS)
        stack.callback(admin.close)
        with client.translate_errors("list topics"):
            existing_topics = set(admin.list_topics())
        limits = kafka_rules.read_broker_limits(admin)
        if not self._has_connected:
            problems = kafka_rules.find_broker_errors(settings, connection, admin, limits)
            if message := "\n".join(problems):
                raise StreamrankError(message)
        for topic in topics:
            if topic in existing_topics:
                self._validate_topic(admin, "input", topic)
            else:
                self._create_input_topic(connection, topic)
        if not existing_topics.issuperset(outputs.values()):
            client.create_topics(connection, build_topic_configs(outputs, max_bytes), partitions=1)
        configs = {role: self._validate_topic(admin, role, name) for role, name in outputs.items()}
        if not self._has_connected:
            if warning := connection.security.describe_unused_settings():
                log.warning("%s", warning)
            names = ", ".join(outputs.values())
            log.info("ranking %s into %s (%s)", ", ".join(topics), names, connection.security)
        self._has_connected = True

        monitor = stack.enter_context(closing(TopicMonitor(admin, [*topics, *outputs.values()])))
        election = LeaderElection(admin, group, options.instance or _derive_instance_name(settings))
        stack.callback(lambda: election.close(leave=not self._will_reconnect and monitor.reachable))
        election.join_group(connection, topics, options.takeover_after)
        sink = KafkaSink(
            connection,
            outputs,
            group,
            max_bytes,
            timestamp_ranges={"dead": TimestampRange.from_topic_config(configs["dead"])},
            max_timeout_ms=limits.get(kafka_rules.MAX_TRANSACTION_TIMEOUT),
            status=self._publish_status,
        )
        stack.callback(sink.close)
        state_topic = stack.enter_context(closing(StateTopic(connection, outputs["state"])))
        source = stack.enter_context(closing(self.create_source()))
        copies = CopyWriter(options.copy_interval, min(_CHUNK_BYTES, max_bytes))
        config = create_journal_config(settings)
        return source, KafkaJournal(config, source, state_topic, sink, election, monitor, copies)

    def _validate_topic(self, admin: Any, role: str, topic: str) -> dict[str, str]:
        """Reject a `cleanup.policy` that would lose data, and return the topic's configuration."""
        config = client.read_topic_config(admin, topic)
        policy = config.get("cleanup.policy", "")
        if problem := kafka_rules.find_cleanup_problem(self.settings, role, policy):
            level, text = problem
            if level == "error":
                raise StreamrankError(f"topic {topic} {text}")
            if not self._has_connected:
                log.warning("topic %s %s", topic, text)
        allow_compacted = self.settings.service.allow_compacted
        is_required = role == "state" or (role == "input" and not allow_compacted)
        if is_required and not policy and not self._has_connected:
            log.warning("cannot check whether %s is compacted: grant DescribeConfigs on it", topic)
        return config

    def _create_input_topic(self, connection: Connection, topic: str) -> None:
        if self._has_connected:
            raise PositionLostError(f"topic {topic} has been deleted")
        if self.settings.service.exit_at_end:
            raise StreamrankError(f"topic {topic!r} does not exist, so there is nothing to rank")
        client.create_topics(connection, {topic: {}})
        log.warning("topic %s did not exist, and has been created", topic)


def _derive_instance_name(settings: Settings) -> str:
    """Derive a name that survives emptying the state directory, and differs for a copy of it."""
    identity = f"{socket.gethostname()}:{settings.service.state_dir.resolve()}"
    return hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]
