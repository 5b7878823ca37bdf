"""The task's state for other threads: immutable values that are replaced atomically."""

from bisect import bisect_left
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from streamrank.boards import StoreSizes
from streamrank.pipeline.history import BoardHistory
from streamrank.snapshot import Snapshot

DELAY_BOUNDS = (0.0005, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 600.0)


@dataclass(frozen=True)
class DelayHistogram:
    """A histogram of seconds. The last bucket counts the values above all DELAY_BOUNDS."""

    counts: tuple[int, ...] = (0,) * (len(DELAY_BOUNDS) + 1)
    total: float = 0.0

    def add_observations(self, delays: Iterable[float]) -> "DelayHistogram":
        """Return a copy of this histogram with `delays` added."""
        counts, total = list(self.counts), self.total
        for delay in delays:
            counts[bisect_left(DELAY_BOUNDS, delay)] += 1
            total += delay
        return DelayHistogram(tuple(counts), total)


@dataclass(frozen=True)
class RejectionExample:
    """An invalid event or record. `value` and `message` hold untrusted text."""

    topic: str
    partition: int
    offset: int
    value: bytes  # truncated
    message: str


@dataclass(frozen=True)
class IngestStats:
    """Ingestion totals since this process started."""

    records: int = 0
    events: int = 0
    duplicates: int = 0
    excluded: int = 0  # records that no input selected
    rejected: Mapping[str, int] = field(default_factory=dict)  # by reason
    log_loss: float = 0.0  # summed over `predicted` choices, each under the scores before its step
    predicted: float = 0.0
    guess_log_loss: float = 0.0  # the same sum with all outcomes of a choice equally probable
    batch_log_loss: float | None = None  # per choice, in the last step that had choices
    decode_seconds: float = 0.0
    apply_seconds: float = 0.0
    first_rejections: Mapping[str, RejectionExample] = field(default_factory=dict)  # by reason


def merge_ingest_stats(worker_stats: Sequence[IngestStats]) -> IngestStats:
    """Sum the totals of several workers."""
    losses = [stats.batch_log_loss for stats in worker_stats if stats.batch_log_loss is not None]
    merged: dict[str, Any] = {
        "rejected": dict(sum((Counter(stats.rejected) for stats in worker_stats), Counter())),
        "batch_log_loss": sum(losses) / len(losses) if losses else None,
        "first_rejections": dict(ChainMap(*(dict(s.first_rejections) for s in worker_stats))),
    }
    for name in {definition.name for definition in fields(IngestStats)} - merged.keys():
        merged[name] = sum(getattr(stats, name) for stats in worker_stats)
    return IngestStats(**merged)


@dataclass(frozen=True)
class PublishStats:
    """Publishing totals since this process started."""

    snapshots: int = 0
    full_copies: int = 0
    bytes: int = 0
    pending_boards: int = 0  # boards that are still pending after the last time slice
    last_time: float = 0.0  # of the last snapshot, in epoch seconds
    delays: DelayHistogram = DelayHistogram()
    solve_seconds: float = 0.0
    encode_seconds: float = 0.0


@dataclass(frozen=True)
class JoinStats:
    """The join's current size, and its totals since this process started."""

    open_impressions: int = 0
    state_bytes: int = 0
    matched_clicks: int = 0
    repeated_clicks: int = 0
    unmatched_clicks: int = 0


@dataclass(frozen=True)
class TaskView:
    """The task's snapshots and totals at one point in time."""

    snapshots: Mapping[str, Snapshot] = field(default_factory=dict)  # the latest of each board
    sizes: StoreSizes | None = None  # as of the last published snapshot
    ingest_stats: IngestStats = IngestStats()
    publish_stats: PublishStats = PublishStats()
    join_stats: JoinStats = JoinStats()
    # Shared between views: look up a board, and do not iterate. Each value is immutable.
    histories: Mapping[str, BoardHistory] = field(default_factory=dict)
    history_bytes: int = 0
