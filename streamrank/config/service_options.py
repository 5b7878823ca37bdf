"""Options of the service: inputs, outputs, timing and resource limits."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, ByteSize, Field

from streamrank.common.epoch import convert_epoch
from streamrank.config.model_options import Duration, OptionGroup


def _parse_time(value: object) -> float:
    """Convert ISO 8601, which defaults to UTC, or an epoch number to epoch seconds."""
    text = str(value)
    try:
        if text.replace(".", "", 1).isdigit() and len(text) != 8:  # 8 digits are YYYYMMDD
            return float(convert_epoch(float(text)))
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a time such as 2024-01-31T12:00:00Z") from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


Time = Annotated[float, BeforeValidator(_parse_time), Field(allow_inf_nan=False)]


class ServiceOptions(OptionGroup):
    """Options of the service that do not affect the model."""

    bootstrap_servers: str | None = Field(None, description="Kafka brokers, as HOST:PORT,...")
    topic: str | None = Field(None, description="Input topic of events.")
    allow_compacted: bool = Field(
        False, description="Read a compacted topic. Safe only if no two records share a key."
    )
    input: str | None = Field(
        None, description="JSON Lines file to follow instead of a topic, or - for standard input."
    )
    schema_registry_url: str | None = Field(
        None, repr=False, description="Schema Registry for Avro, Protobuf and JSON Schema records."
    )
    schema_registry: dict[str, str | int | float | bool] = Field(
        {}, repr=False, description="Credentials and TLS settings of the Schema Registry."
    )
    backfill: str | None = Field(
        None, description="File, directory or glob to count once, before the input topics."
    )
    backfill_skip_invalid: bool = Field(
        False, description="Skip invalid rows of --backfill instead of stopping."
    )
    start_at: Time | None = Field(None, description="Skip the records older than this time.")
    snapshots_topic: str | None = Field(None, description="Default: TOPIC.snapshots.")
    weights_topic: str | None = Field(None, description="Default: TOPIC.weights.")
    dead_topic: str | None = Field(None, description="Default: TOPIC.dead.")
    state_topic: str | None = Field(None, description="Recovery state. Default: TOPIC.state.")
    group: str | None = Field(
        None,
        description="Consumer group and transactional id. Default: streamrank.SNAPSHOTS_TOPIC.",
    )
    kafka: dict[str, str | int | float | bool] = Field(
        {}, repr=False, description="Kafka client settings."
    )
    state_dir: Path = Field(Path("streamrank-state"), description="Directory for checkpoints.")
    http: str = Field(
        "127.0.0.1:9464",
        description="HOST:PORT for the page, API, metrics and health checks, or off.",
    )
    log_format: Literal["text", "json"] = Field("text", description="Log as text or JSON Lines.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="Minimum severity of logged messages."
    )
    exit_at_end: bool = Field(False, description="Converge and exit at the end of the input.")
    batch_records: int = Field(20_000, ge=1, description="Maximum records per micro-batch.")
    batch_wait: Duration = Field(0.01, description="Maximum wait for a micro-batch to fill.")
    checkpoint_interval: Duration = Field(30.0, description="Time between checkpoints.")
    copy_interval: Duration = Field(300.0, description="Time between checkpoint copies to Kafka.")
    takeover_after: Duration = Field(
        10.0, description="Session timeout after which a standby replaces an unresponsive leader."
    )
    instance: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,248}$",
        description="Group instance id. Default: derived from the host name and state directory.",
    )
    generation: int = Field(1, ge=1, description="Increase to reset counts and reread the topic.")
    max_memory: ByteSize | None = Field(
        None,
        gt=0,
        description="Memory limit, such as 4GiB, enforced by pausing ingestion. "
        "Default: 3/4 of the cgroup's or machine's memory.",
    )
