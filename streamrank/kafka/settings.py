"""Converts users' Kafka client settings to kafka-python's keyword arguments."""

import socket
from collections.abc import Mapping
from typing import Annotated, Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from pydantic import Field, TypeAdapter, ValidationError

from streamrank.common.errors import OptionError
from streamrank.config.model_options import describe_unknown_key

_DEFAULTS: dict[str, Any] = {
    **KafkaAdminClient.DEFAULT_CONFIG,
    **KafkaProducer.DEFAULT_CONFIG,
    **KafkaConsumer.DEFAULT_CONFIG,
}

# Java's and librdkafka's names, where they differ by more than dots for underscores.
_ALIASES = {
    "compression_codec": "compression_type",
    "fetch_message_max_bytes": "max_partition_fetch_bytes",
    "fetch_wait_max_ms": "fetch_max_wait_ms",
    "max_in_flight": "max_in_flight_requests_per_connection",
    "message_max_bytes": "max_request_size",
    "message_timeout_ms": "delivery_timeout_ms",
    "queue_buffering_max_ms": "linger_ms",
    "sasl_mechanisms": "sasl_mechanism",
    "sasl_password": "sasl_plain_password",
    "sasl_username": "sasl_plain_username",
    "socket_receive_buffer_bytes": "receive_buffer_bytes",
    "socket_send_buffer_bytes": "send_buffer_bytes",
    "socket_timeout_ms": "request_timeout_ms",
    "socks5_proxy": "proxy_url",
    "ssl_ca_location": "ssl_cafile",
    "ssl_certificate_location": "ssl_certfile",
    "ssl_cipher_suites": "ssl_ciphers",
    "ssl_crl_location": "ssl_crlfile",
    "ssl_key_location": "ssl_keyfile",
    "ssl_key_password": "ssl_password",
}

_EXACTNESS_REASON = "exact counts depend on it"
_RESERVED = {
    "bootstrap_servers": "use --bootstrap-servers",
    "group_id": "use --group",
    "group_instance_id": "use --instance",
    "transactional_id": "use --group",
    "allow_auto_create_topics": "missing topics are created with the settings that they need",
    "partition_assignment_strategy": "the service reads every partition",
    "consumer_timeout_ms": "use --exit-at-end, or the timeout argument of a SnapshotReader method",
    "auto_commit_interval_ms": "offsets are committed with each transaction",
    "exclude_internal_topics": "topics are never subscribed to by pattern",
    **{name: "client metrics are not exported" for name in _DEFAULTS if name.startswith("metric")},
    "auto_offset_reset": _EXACTNESS_REASON,
    "check_crcs": _EXACTNESS_REASON,
    "enable_auto_commit": _EXACTNESS_REASON,
    "enable_idempotence": _EXACTNESS_REASON,
    "isolation_level": _EXACTNESS_REASON,
    **{name: _EXACTNESS_REASON for name in _DEFAULTS if name.endswith("serializer")},
}

_CHOICES: dict[str, dict[str, object]] = {
    "acks": {"all": -1, "-1": -1},  # other values can lose an acknowledged record
    "compression_type": {"none": None} | {c: c for c in ("gzip", "snappy", "lz4", "zstd")},
    "security_protocol": {p.lower(): p for p in ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")},
}

# Settings whose type or valid range cannot be inferred from the default.
_TYPES: dict[str, Any] = {
    "receive_buffer_bytes": Annotated[int, Field(ge=-1, lt=2**31)],
    "send_buffer_bytes": Annotated[int, Field(ge=-1, lt=2**31)],
    "transaction_timeout_ms": Annotated[int, Field(gt=0, lt=2**31)],
    # Outside these ranges the producer is not idempotent.
    "retries": Annotated[int, Field(gt=0)],
    "max_in_flight_requests_per_connection": Annotated[int, Field(gt=0, le=5)],
}

_OBJECT_SETTINGS = ("ssl_context", "sasl_oauth_token_provider")  # their default is None

# kafka-python accepts these settings and never applies them.
_SOCKET_BUFFERS = {"receive_buffer_bytes": socket.SO_RCVBUF, "send_buffer_bytes": socket.SO_SNDBUF}


def normalize_name(key: str) -> str:
    """Return kafka-python's name for `key`, given in any supported spelling."""
    name = key.strip().lower().replace(".", "_").replace("-", "_")
    return _ALIASES.get(name, name)


def convert_settings(settings: Mapping[str, object]) -> dict[str, Any]:
    """Validate each name and convert each value. Errors omit values, which may be secrets."""
    converted: dict[str, Any] = {}
    for key, value in settings.items():
        name = normalize_name(key)
        if name in _RESERVED:
            raise OptionError(f"Kafka setting {key!r} cannot be changed: {_RESERVED[name]}")
        if name not in _DEFAULTS:
            known_keys = [k.replace("_", ".") if "." in key else k for k in (*_DEFAULTS, *_ALIASES)]
            raise OptionError(f"Kafka settings: {describe_unknown_key(key, known_keys)}")
        is_scalar = isinstance(value, str | int | float)
        converted[name] = _convert_value(key, name, str(value)) if is_scalar else value
    for name, option in _SOCKET_BUFFERS.items():
        if (size := converted.get(name) or 0) > 0:  # -1 and 0 select the system's default
            options = converted.get("socket_options", _DEFAULTS["socket_options"])
            converted["socket_options"] = [*options, (socket.SOL_SOCKET, option, size)]
    return converted


def _convert_value(key: str, name: str, text: str) -> object:
    if name in _CHOICES:
        if text.lower() not in _CHOICES[name]:
            raise OptionError(f"Kafka setting {key!r} must be one of {', '.join(_CHOICES[name])}")
        return _CHOICES[name][text.lower()]
    value_type = _TYPES.get(name, str if _DEFAULTS[name] is None else type(_DEFAULTS[name]))
    value: object
    if name == "api_version":
        value_type, value = tuple[int, ...], text.split(".")
    elif name in _TYPES or (value_type in (str, bool, int, float) and name not in _OBJECT_SETTINGS):
        value = text.upper() if name == "sasl_mechanism" else text
    else:
        raise OptionError(f"Kafka setting {key!r} takes a Python object, not text")
    try:
        return TypeAdapter(value_type).validate_python(value)
    except ValidationError as error:
        raise OptionError(f"Kafka setting {key!r}: {error.errors()[0]['msg']}") from None
