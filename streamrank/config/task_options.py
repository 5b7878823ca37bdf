"""Options for solving and publishing, and limits on input records."""

from pydantic import Field

from streamrank.common.order import Order
from streamrank.config.model_options import Duration, NonNegative, OptionGroup


class TaskOptions(OptionGroup):
    """Options for solving and publishing boards during ingestion."""

    top_k: int = Field(1000, ge=0, description="Number of items in a snapshot message.")
    order: Order = Field("score", description="Sort by score, or by its lower 95% bound.")
    min_change: NonNegative = Field(0.01, description="Score change threshold for partial updates.")
    iterations: int = Field(5, ge=1, description="Maximum iterations per snapshot on a busy board.")
    tol: float = Field(
        1e-6, gt=0, allow_inf_nan=False, description="Score error at which a board has converged."
    )
    publish_interval: Duration = Field(0.05, description="Minimum time between publishing rounds.")
    snapshot_interval: Duration = Field(
        2.5, description="Maximum time between a busy board's snapshot messages."
    )
    publish_share: float = Field(
        0.1, gt=0, le=1, description="Fraction of time for solving and publishing during a backlog."
    )
    se_share: float = Field(
        0.1, ge=0, le=1, description="Fraction of time that a thread spends on standard errors."
    )
    idle_after: Duration = Field(
        0.25, description="Idle time after which a board is solved to tol and published in full."
    )
    join_window: Duration = Field(
        1800.0, description="Maximum event time between an impression and its clicks."
    )
    max_record_bytes: int = Field(
        16 << 20, ge=64, description="Reject a larger input record without parsing it."
    )
    max_record_pairs: int = Field(
        20_000_000, ge=1, description="Reject a record that implies more loser→winner pairs."
    )
    max_nesting: int = Field(
        1024, ge=4, le=1024, description="Reject a record whose arrays and objects nest deeper."
    )
    max_message_bytes: int = Field(
        1_000_000, ge=65_536, description="Maximum size of a published key, value and headers."
    )
