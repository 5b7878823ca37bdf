"""The requirements on topics, brokers and client settings that `run` and `check` share."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

from kafka import errors
from kafka.admin import ConfigResource

from streamrank.common.errors import OptionError
from streamrank.config.settings import Settings
from streamrank.kafka.client import Connection, translate_errors
from streamrank.kafka.election import POLL_TIMEOUT_MS

TopicProblem = tuple[Literal["warning", "error"], str]

_REPLICATION_SETTINGS = {
    "__transaction_state": "transaction.state.log.replication.factor",
    "__consumer_offsets": "offsets.topic.replication.factor",
}
MAX_TRANSACTION_TIMEOUT = "transaction.max.timeout.ms"
_MIN_SESSION_TIMEOUT = "group.min.session.timeout.ms"
_MAX_SESSION_TIMEOUT = "group.max.session.timeout.ms"
_TIMEOUT_SETTINGS = (MAX_TRANSACTION_TIMEOUT, _MIN_SESSION_TIMEOUT, _MAX_SESSION_TIMEOUT)
_BROKER_SETTINGS = (*_REPLICATION_SETTINGS.values(), *_TIMEOUT_SETTINGS)


def validate_client_settings(settings: Settings, connection: Connection) -> None:
    """Raise OptionError for a client setting that would override `takeover_after`."""
    arguments, seconds = connection.security.build_arguments(), settings.service.takeover_after
    timeout_ms = int(seconds * 1000)
    if arguments.get("session_timeout_ms", timeout_ms) != timeout_ms:
        raise OptionError(
            f"Kafka setting session.timeout.ms conflicts with --takeover-after ({seconds:g} s): "
            "remove it, and set --takeover-after"
        )
    if arguments.get("heartbeat_interval_ms", 0) > timeout_ms / 3:
        raise OptionError(
            "Kafka setting heartbeat.interval.ms must be at most a third of --takeover-after "
            f"({seconds:g} s)"
        )
    if arguments.get("max_poll_interval_ms", POLL_TIMEOUT_MS) < POLL_TIMEOUT_MS:
        raise OptionError(
            f"Kafka setting max.poll.interval.ms must be at least {POLL_TIMEOUT_MS}: "
            "--takeover-after sets how soon an unresponsive leader is replaced"
        )


def find_cleanup_problem(settings: Settings, role: str, policy: str) -> TopicProblem | None:
    """Return the problem, if any, with `cleanup.policy` on the topic that has `role`."""
    if role == "input":
        if "compact" in policy and not settings.service.allow_compacted:
            return "error", (
                "is compacted, so events may be removed before they are counted or replayed: set "
                "its cleanup.policy=delete, or pass --allow-compacted if no two records share a key"
            )
    elif role == "dead":
        if "compact" in policy:
            text = "is compacted, so it rejects a dead letter with no key"
            return "error", f"{text}: set cleanup.policy=delete"
    elif "delete" in policy:
        text = "loses its last records when they expire: set cleanup.policy=compact"
        return ("error", text) if role == "state" else ("warning", text)
    return None


def read_broker_limits(admin: Any) -> dict[str, int]:
    """Return the relevant settings of one broker; empty without DescribeConfigs."""
    with suppress(errors.KafkaError):
        broker_id = str(admin.describe_cluster()["brokers"][0]["broker_id"])
        resource = ConfigResource("broker", broker_id, list(_BROKER_SETTINGS))
        config = admin.describe_configs([resource], False, "all")["broker"][broker_id]
        return {name: int(entry["value"]) for name, entry in config.items() if entry["value"]}
    return {}


def find_broker_errors(
    settings: Settings, connection: Connection, admin: Any, limits: Mapping[str, int]
) -> Iterator[str]:
    """Yield an error for each setting that prevents joining the group or a transaction."""
    with translate_errors("describe the cluster"):
        broker_count = len(admin.describe_cluster()["brokers"])
        internal_topics = admin.describe_topics(list(_REPLICATION_SETTINGS))
    for topic in internal_topics:
        name = _REPLICATION_SETTINGS[topic["name"]]
        is_missing = topic["error_code"] == errors.UnknownTopicOrPartitionError.errno
        if is_missing and limits.get(name, 0) > broker_count:
            yield (
                f"the broker setting {name}={limits[name]} exceeds the number of live brokers, "
                f"{broker_count}, so {topic['name']} cannot be created: lower it, or add brokers"
            )
    timeout_ms = connection.security.build_arguments().get("transaction_timeout_ms", 0)
    if timeout_ms > (limit := limits.get(MAX_TRANSACTION_TIMEOUT, timeout_ms)):
        yield (
            "Kafka setting transaction.timeout.ms exceeds the broker setting "
            f"{MAX_TRANSACTION_TIMEOUT}={limit}: lower it, or remove it"
        )
    seconds = settings.service.takeover_after
    timeout_ms = int(seconds * 1000)
    for name, clamp in ((_MIN_SESSION_TIMEOUT, max), (_MAX_SESSION_TIMEOUT, min)):
        if clamp(timeout_ms, limits.get(name, timeout_ms)) != timeout_ms:
            yield f"--takeover-after ({seconds:g} s) violates the broker's {name}={limits[name]}"
