"""Prometheus metrics, computed at scrape time from the service's status."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from heapq import nlargest
from importlib.metadata import version
from itertools import accumulate

import prometheus_client
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector, CollectorRegistry

from streamrank.events.rejection import REASONS
from streamrank.monitoring.status import ServiceCounters, ServiceStatus
from streamrank.pipeline.view import DELAY_BOUNDS, IngestStats, JoinStats, PublishStats, TaskView
from streamrank.snapshot import Snapshot

MAX_LABELLED_BOARDS = 20


def _compute_convergence_rate(snapshot: Snapshot) -> float:
    """Return the geometric mean ratio of the last 10 residuals, or 0 with fewer than two."""
    residuals = [report.residual for report in snapshot.trace[-10:]]
    if len(residuals) < 2 or not residuals[0]:
        return 0.0
    return float((residuals[-1] / residuals[0]) ** (1 / (len(residuals) - 1)))


_BOARD_METRICS: dict[str, tuple[str, Callable[[Snapshot], float]]] = {
    "events": ("Valid events applied to a board.", lambda s: s.events),
    "items": ("Items published on a board.", len),
    "components": ("Connected components of a board.", lambda s: s.components),
    "converged": ("1 if a board's last snapshot had converged.", lambda s: s.convergence.converged),
    "pairwise": ("1 if a board's likelihood is pairwise.", lambda s: s.likelihood == "pairwise"),
    "estimated_error": ("A board's estimated largest score error.", lambda s: s.convergence.error),
    "convergence_rate": ("A board's residual ratio per iteration.", _compute_convergence_rate),
}


def _create_family(
    family_type: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    value: float | Mapping[str, float],
    label: str = "",
) -> Metric:
    """Create a metric with one sample, or with one per value of `label` if `value` is a mapping."""
    if not isinstance(value, Mapping):
        return family_type(f"streamrank_{name}", text, value)
    family = family_type(f"streamrank_{name}", text, labels=[label])
    for label_value, sample in value.items():
        family.add_metric([label_value], sample)
    return family


_create_counter = partial(_create_family, CounterMetricFamily)
_create_gauge = partial(_create_family, GaugeMetricFamily)


class Metrics(Collector):
    """Renders a `ServiceStatus`. Any thread may scrape it."""

    def __init__(self, status: ServiceStatus) -> None:
        self._status = status
        self._version = version("streamrank")
        self._public_registry = CollectorRegistry()
        self._public_registry.register(self)
        prometheus_client.ProcessCollector(registry=self._public_registry)
        self.registry = CollectorRegistry()
        self.registry.register(self._public_registry)
        self.registry.register(_BoardCollector(lambda: status.view().snapshots))

    def render_metrics(self) -> bytes:
        """Return all metrics in Prometheus's text format 0.0.4."""
        return prometheus_client.generate_latest(self.registry)

    def render_public_metrics(self) -> bytes:
        """Return the metrics that have no `board` label."""
        return prometheus_client.generate_latest(self._public_registry)

    def collect(self) -> Iterable[Metric]:
        view = self._status.view()
        yield from self._collect_service_metrics(view)
        yield from _collect_durability_metrics(self._status.counters)
        yield from _collect_input_metrics(view.ingest_stats)
        yield from _collect_join_metrics(view.join_stats)
        yield from _collect_output_metrics(view.publish_stats)
        yield from _collect_model_metrics(view)

    def _collect_service_metrics(self, view: TaskView) -> Iterator[Metric]:
        status = self._status
        yield _create_gauge("build_info", "The running release.", {self._version: 1}, "version")
        for name, text, value in (
            ("ready", "1 if the service is ready.", status.ready),
            ("leader", "1 if this instance is the one that publishes.", status.leader),
            ("broker_reachable", "0 while Kafka is unreachable.", status.broker_reachable),
            ("memory_paused", "1 while input waits for memory.", status.memory_paused),
            ("decoder_paused", "1 while input waits for the registry.", status.decoder_paused),
            ("memory_limit_bytes", "Memory at which input pauses; 0 if none.", status.memory_limit),
        ):
            yield _create_gauge(name, text, value)
        yield _create_counter("interruptions", "Reconnections.", status.counters.interruptions)
        lag = GaugeMetricFamily(
            "streamrank_lag_records", "Input offsets not yet read.", labels=["topic", "partition"]
        )
        for topic, partitions in status.lag.items():
            for partition, record_count in partitions.items():
                lag.add_metric([topic, str(partition)], record_count)
        yield lag
        stages = status.counters.stage_seconds | {
            "decode": view.ingest_stats.decode_seconds,
            "fold": view.ingest_stats.apply_seconds,
            "solve": view.publish_stats.solve_seconds,
            "encode": view.publish_stats.encode_seconds,
        }
        yield _create_counter("stage_seconds", "Time by stage.", stages, "stage")


def _collect_durability_metrics(counters: ServiceCounters) -> Iterator[Metric]:
    count, last_time, size = counters.checkpoints
    yield _create_counter("checkpoints", "Checkpoints written.", count)
    yield _create_counter("checkpoint_failures", "Failed writes.", counters.checkpoint_failures)
    yield _create_gauge("last_checkpoint_timestamp_seconds", "Last checkpoint time.", last_time)
    yield _create_gauge("last_checkpoint_bytes", "Size of the last checkpoint.", size)
    count, last_time, size = counters.copies
    yield _create_counter("state_copies", "Checkpoint copies sent to Kafka.", count)
    yield _create_gauge("last_state_copy_timestamp_seconds", "Time of the last copy.", last_time)
    yield _create_gauge("last_state_copy_bytes", "Size of the last copy.", size)
    yield _create_counter("restores", "Restores.", counters.restores, "source")


class _BoardCollector(Collector):
    """Collects the only series that contain board names."""

    def __init__(self, get_snapshots: Callable[[], Mapping[str, Snapshot]]) -> None:
        self._get_snapshots = get_snapshots
        self._labelled_boards: list[str] = []

    def collect(self) -> Iterable[Metric]:
        snapshots = self._get_snapshots()
        # A board keeps its label once it has one, so that the number of series stays bounded.
        names = self._labelled_boards
        if capacity := MAX_LABELLED_BOARDS - len(names):
            unlabelled = sorted(snapshots.keys() - names)
            names = names + nlargest(capacity, unlabelled, key=lambda name: snapshots[name].events)
            self._labelled_boards = names
        for metric, (text, get_value) in _BOARD_METRICS.items():
            values = {name: get_value(snapshots[name]) for name in names if name in snapshots}
            yield _create_gauge(f"board_{metric}", text, values, "board")


def _collect_input_metrics(stats: IngestStats) -> Iterator[Metric]:
    yield _create_counter("records", "Input records read.", stats.records)
    yield _create_counter("events", "Valid events counted.", stats.events)
    yield _create_counter("duplicate_events", "Events dropped for a repeated id.", stats.duplicates)
    yield _create_counter("excluded_records", "Records that no input selected.", stats.excluded)
    rejected = {**dict.fromkeys(REASONS, 0), **stats.rejected}
    yield _create_counter("rejected_events", "Invalid events.", rejected, "reason")
    yield _create_counter(
        "log_loss", "Log-loss of choices, predicted before counting.", stats.log_loss
    )
    yield _create_counter(
        "predicted_choices", "Choice weight in the log-loss sum.", stats.predicted
    )
    text = "Log-loss of the same choices, with all their outcomes equally probable."
    yield _create_counter("guess_log_loss", text, stats.guess_log_loss)
    ratio = stats.log_loss / stats.guess_log_loss if stats.guess_log_loss else math.nan
    text = "Log-loss divided by that of guessing, since the start; over 1 is worse."
    yield _create_gauge("relative_log_loss", text, ratio)
    last = math.nan if stats.batch_log_loss is None else stats.batch_log_loss
    yield _create_gauge("batch_log_loss", "Log-loss per choice of the last batch.", last)


def _collect_join_metrics(stats: JoinStats) -> Iterator[Metric]:
    yield _create_gauge(
        "open_impressions", "Impressions that a click can amend.", stats.open_impressions
    )
    yield _create_gauge("join_state_bytes", "Memory held by the join.", stats.state_bytes)
    clicks = {
        "matched": stats.matched_clicks,
        "repeated": stats.repeated_clicks,
        "unmatched": stats.unmatched_clicks,
    }
    yield _create_counter("clicks", "Clicks, by the result of the join.", clicks, "result")


def _collect_output_metrics(stats: PublishStats) -> Iterator[Metric]:
    yield _create_counter("snapshots", "Snapshots published.", stats.snapshots)
    yield _create_counter("full_copies", "Full copies of weights published.", stats.full_copies)
    yield _create_counter("published_bytes", "Size of the snapshots and weights.", stats.bytes)
    yield _create_gauge("waiting_boards", "Changed boards not yet published.", stats.pending_boards)
    yield _create_gauge("last_snapshot_timestamp_seconds", "Last snapshot time.", stats.last_time)
    bounds = [*map(str, DELAY_BOUNDS), "+Inf"]
    yield HistogramMetricFamily(
        "streamrank_snapshot_delay_seconds",
        "Time from the oldest unpublished event to the encoding of its snapshot.",
        buckets=list(zip(bounds, accumulate(stats.delays.counts), strict=True)),
        sum_value=stats.delays.total,
    )


def _collect_model_metrics(view: TaskView) -> Iterator[Metric]:
    for name, text in (
        ("boards", "Boards."),
        ("items", "Items, over all boards."),
        ("sets", "Distinct comparison sets other than plain pairs, over all boards."),
        ("edges", "Loser-to-winner pairs and members of sets, over all boards."),
    ):
        yield _create_gauge(name, text, getattr(view.sizes, name) if view.sizes else 0)
    state_bytes = view.sizes.bytes if view.sizes else 0
    yield _create_gauge("state_bytes", "Memory held by the counts.", state_bytes)
    yield _create_gauge("history_bytes", "Size of the stored history.", view.history_bytes)
    components = sum(snapshot.components for snapshot in view.snapshots.values())
    yield _create_gauge("components", "Connected components, over all boards.", components)
    pairwise = sum(snapshot.likelihood == "pairwise" for snapshot in view.snapshots.values())
    yield _create_gauge("pairwise_boards", "Boards that use the pairwise likelihood.", pairwise)
    reports = [snapshot.convergence for snapshot in view.snapshots.values()]
    unconverged = sum(not report.converged for report in reports)
    yield _create_gauge("converged", "1 if all last snapshots had converged.", not unconverged)
    yield _create_gauge("unconverged_boards", "Boards that have not converged.", unconverged)
    for name, field, text in (
        ("iterations", "iterations", "Iterations of the last solve"),
        ("residual", "residual", "Total-variation size of the last step"),
        ("estimated_error", "error", "Estimated largest score error"),
    ):
        max_value = max((getattr(report, field) for report in reports), default=0)
        yield _create_gauge(name, f"{text}, on the board where it is largest.", max_value)
    max_rate = max(map(_compute_convergence_rate, view.snapshots.values()), default=0)
    text = "Residual ratio per iteration, on the slowest board."
    yield _create_gauge("convergence_rate", text, max_rate)
