"""Runs the service's start-up checks. Nothing is created, locked, joined or written."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from kafka import errors

from streamrank.boards import LocalBoardSet
from streamrank.cluster.settings import build_shard_config, check_shards
from streamrank.common.errors import OptionError, StreamrankError
from streamrank.common.text import format_count
from streamrank.config.settings import Settings
from streamrank.formats.checkpoint import DamagedCheckpointError
from streamrank.kafka.changelog.recovery import ChangelogRecovery
from streamrank.kafka.changelog.state_topic import StateTopic
from streamrank.kafka.client import Connection, read_topic_config, translate_errors
from streamrank.kafka.topic_monitor import TopicMonitor
from streamrank.persistence.checkpoints import read_latest_checkpoint
from streamrank.pipeline.task import LocalTask
from streamrank.service import kafka_rules
from streamrank.service.kafka_stream import (
    create_journal_config,
    get_topic_names,
    open_source,
)
from streamrank.service.sampling import Finding, FindingLevel, sample_file, sample_topic
from streamrank.service.tasks import create_deserializers
from streamrank.state import State

log = logging.getLogger(__name__)

_PERMISSIONS = {"input": {"READ"}, "state": {"READ", "WRITE"}}  # other topics need only WRITE


def run_checks(settings: Settings, sample_size: int | None = None) -> Iterator[Finding]:
    """Yield the findings. An error skips the rest of its stage and the stages that depend on it."""
    options = settings.service
    try:
        settings.validate_for_service()
        settings.web.read_token()
        if settings.cluster.ray:
            build_shard_config(settings)
        if bool(options.input) == bool(options.topic):
            raise OptionError("pass either -b HOST:PORT and -t TOPIC, or --input FILE")
        create_deserializers(settings)
        topics: list[tuple[str, str]] = []  # (role, name)
        connection = None
        if options.topic:
            topics += [("input", name) for name in settings.input_topics]
            topics += get_topic_names(settings).items()
            connection = Connection(settings.get_required("bootstrap_servers"), options.kafka)
            kafka_rules.validate_client_settings(settings, connection)
        elif options.input != "-" and not os.access(options.input or "", os.R_OK):
            raise OptionError(f"cannot read {options.input}")
    except StreamrankError as error:
        yield Finding("error", "options", str(error))
        return
    yield Finding("ok", "options", "valid")
    yield _check_state_directory(options.state_dir)
    subject = "connection"
    try:
        with ExitStack() as stack:
            admin, existing = None, dict[str, str]()
            if connection:
                admin = stack.enter_context(closing(connection.create_admin()))
                yield from _check_cluster(connection, admin)
                limits = kafka_rules.read_broker_limits(admin)
                for text in kafka_rules.find_broker_errors(settings, connection, admin, limits):
                    yield Finding("error", "brokers", text)
                subject = "topics"
                yield from _check_topics(settings, admin, topics, existing)
            subject = "checkpoint"
            try:
                yield from _check_recovery(settings, connection, admin, {*existing.values()})
            except StreamrankError as error:
                yield Finding("error", subject, str(error))
            subject = "sample"
            if sample_size and options.input:
                yield from sample_file(settings, options.input, sample_size)
            for name in settings.input_topics:
                if sample_size and connection and name in existing:
                    yield from sample_topic(settings, connection, name, sample_size)
    except StreamrankError as error:
        yield Finding("error", subject, str(error))


def _check_state_directory(directory: Path) -> Finding:
    nearest = next(filter(os.path.exists, (directory, *directory.resolve().parents)))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return Finding("error", "state directory", f"{nearest} is not a writable directory")
    status = "is writable" if nearest == directory else "will be created"
    return Finding("ok", "state directory", f"{directory} {status}")


def _check_cluster(connection: Connection, admin: Any) -> Iterator[Finding]:
    with translate_errors("describe the cluster"):
        cluster = admin.describe_cluster()
    brokers = ", ".join(f"{broker['host']}:{broker['port']}" for broker in cluster["brokers"])
    yield Finding("ok", "connection", f"{connection.security}; brokers {brokers}")
    if connection.security.protocol == "SASL_PLAINTEXT":
        yield Finding("warning", "connection", "credentials are sent without TLS: use SASL_SSL")
    if connection.security.build_arguments().get("ssl_check_hostname") is False:
        yield Finding("warning", "connection", "the brokers' host names are not verified")
    if warning := connection.security.describe_unused_settings():
        yield Finding("warning", "connection", warning)


def _check_topics(
    settings: Settings, admin: Any, topics: Sequence[tuple[str, str]], existing: dict[str, str]
) -> Iterator[Finding]:
    """Yield the findings for `topics`, adding the role of each that exists to `existing`."""
    with translate_errors("describe the topics"):
        descriptions = {t["name"]: t for t in admin.describe_topics([name for _, name in topics])}
    for role, name in topics:
        subject, topic = f"{role} topic", descriptions[name]
        error_type = errors.for_code(topic["error_code"])
        if error_type is errors.UnknownTopicOrPartitionError:
            level: FindingLevel = "warning" if role == "input" else "ok"
            yield Finding(level, subject, f"{name} does not exist; the service will create it")
        elif error_type is not errors.NoError:
            yield Finding("error", subject, f"{name}: {error_type.__name__}")
        else:
            existing[name] = role
            problems = list(_find_topic_problems(settings, admin, role, topic))
            partitions = format_count(len(topic["partitions"]), "partition")
            for level, text in problems or [("ok", f"has {partitions}")]:
                yield Finding(level, subject, f"{name} {text}")


def _find_topic_problems(
    settings: Settings, admin: Any, role: str, topic: Mapping[str, Any]
) -> Iterator[tuple[FindingLevel, str]]:
    if permissions := topic.get("authorized_operations"):
        for permission in sorted(_PERMISSIONS.get(role, {"WRITE"}) - set(permissions)):
            yield "error", f"needs the {permission} permission, which this account lacks"
    if any(partition["leader_id"] < 0 for partition in topic["partitions"]):
        yield "error", "has a partition with no leader"
    if not (config := read_topic_config(admin, topic["name"])):
        if role == "input" and not settings.service.allow_compacted:
            yield "warning", "may be compacted: checking requires DESCRIBE_CONFIGS"
        return
    policy, max_bytes = config["cleanup.policy"], config["max.message.bytes"]
    if problem := kafka_rules.find_cleanup_problem(settings, role, policy):
        yield problem
    if role != "input" and int(max_bytes) < (min_bytes := settings.task.max_message_bytes):
        yield "error", f"has max.message.bytes={max_bytes}, below max_message_bytes, {min_bytes}"


def _check_recovery(
    settings: Settings, connection: Connection | None, admin: Any, existing_roles: set[str]
) -> Iterator[Finding]:
    """Repeat the service's recovery, up to the first fetch."""
    with _collect_warnings() as warnings:
        if connection and existing_roles >= {"input", "state"}:
            state = _recover_state(settings, connection, admin)
        else:
            state = read_latest_checkpoint(settings.service.state_dir)
    yield from (Finding("warning", "checkpoint", record.getMessage()) for record in warnings)
    if state is None:
        message = f"no counts are stored for generation {settings.service.generation}"
        yield Finding("ok", "checkpoint", f"{message}, so the input will be read from its start")
        return
    if settings.cluster.ray:
        contents = format_count(check_shards(settings, state), "shard")
        task = LocalTask(LocalBoardSet(settings.model), settings.task)
        task.load_meta(state.meta)
    else:
        model_options = settings.model, settings.boards, settings.store
        task = LocalTask.from_state(state, *model_options, settings.task)
        sizes = task.view.sizes
        assert sizes
        contents = f"{format_count(sizes.items, 'item')} on {format_count(sizes.boards, 'board')}"
    if connection:
        with closing(open_source(settings)) as source:
            source.seek(task.offsets)
    yield Finding("ok", "checkpoint", f"version {task.version}, {contents}; the options match")


def _recover_state(settings: Settings, connection: Connection, admin: Any) -> State | None:
    options = settings.service

    def load_checkpoint() -> State | None:
        try:
            return read_latest_checkpoint(options.state_dir)
        except DamagedCheckpointError as error:
            log.warning("%s", error)  # names the files; recovery then uses the checkpoint copy
            raise

    config = create_journal_config(settings)
    with (
        closing(TopicMonitor(admin, config.topics)) as monitor,
        closing(StateTopic(connection, get_topic_names(settings)["state"])) as state_topic,
    ):
        return ChangelogRecovery(config, state_topic, monitor).recover_state(load_checkpoint)


@contextmanager
def _collect_warnings() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("streamrank"), BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
