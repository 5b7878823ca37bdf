"""Renders the demo: the top items with their true scores, throughput, error and convergence."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from streamrank.cli.demo.simulation import Simulation, SimulationAccuracy
from streamrank.snapshot import Snapshot

TOP_K = 10
_SPARKLINE_LEVELS = "▁▂▃▄▅▆▇█"
_TREND_WIDTH = 24
_BAR_WIDTH = 22
_RATE_WINDOW_SECONDS = 1.0


@dataclass(frozen=True)
class DemoSample:
    """The demo's metrics at `seconds` after its start."""

    seconds: float
    events: int
    rate: float  # events per second over `_RATE_WINDOW_SECONDS`
    accuracy: SimulationAccuracy


class DemoScreen:
    """Stores the samples, and renders the latest."""

    def __init__(self, simulation: Simulation, seconds: float) -> None:
        self.samples: list[DemoSample] = []
        self._snapshots: deque[Snapshot] = deque(maxlen=4)  # arrows show the rank change over these
        self._simulation = simulation
        self._seconds = seconds
        self._spinner = Spinner("dots", Text("Starting", "dim"), style="cyan")

    def record_sample(self, seconds: float, events: int, snapshot: Snapshot) -> None:
        """Append a sample for `snapshot`, taken at `seconds` after `events` events."""
        start_seconds, start_events = self._find_window_start(seconds)
        interval = seconds - start_seconds
        rate = (events - start_events) / interval if self.samples and interval > 0 else 0.0
        accuracy = self._simulation.compute_accuracy(snapshot, TOP_K)
        self.samples.append(DemoSample(seconds, events, rate, accuracy))
        self._snapshots.append(snapshot)

    def render_heading(self) -> Text:
        """Return the line that describes the demo."""
        items = len(self._simulation.names)
        description = f" ranks {items:,} items with hidden true scores, at a rising rate"
        return Text.assemble(("streamrank", "bold cyan"), description)

    def format_log_line(self) -> str:
        """Format the latest sample as one log line."""
        latest = self.samples[-1]
        return (
            f"{latest.seconds:5.1f} s {latest.events:>12,} events {latest.rate:>10,.0f} events/s   "
            f"error {latest.accuracy.error:.4f}   top {TOP_K}: {latest.accuracy.top_found} right"
        )

    def render_live(self) -> RenderableType:
        """Render the progress bar, the top items and the metrics."""
        if not self.samples:
            return self._spinner
        elapsed = self.samples[-1].seconds
        bar = ProgressBar(self._seconds, elapsed, 76, complete_style="cyan", finished_style="cyan")
        return Group(bar, Text(), Text(), self._render_top_items(), Text(), self._render_metrics())

    def render_result(self) -> RenderableType:
        """Render the final top items and metrics."""
        top_items = self._render_top_items(is_final=True)
        return Group(Text(), top_items, Text(), self._render_metrics(is_final=True))

    def _find_window_start(self, seconds: float) -> tuple[float, int]:
        for sample in reversed(self.samples):
            if sample.seconds <= seconds - _RATE_WINDOW_SECONDS:
                return sample.seconds, sample.events
        return (self.samples[0].seconds, self.samples[0].events) if self.samples else (0.0, 0)

    def _render_top_items(self, is_final: bool = False) -> Table:
        latest, simulation = self.samples[-1], self._simulation
        baseline = self._snapshots[-1 if is_final else 0]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        table.add_column("rank", justify="right")
        table.add_column("", width=1)
        table.add_column("item", width=16, no_wrap=True)
        table.add_column("weight", width=_BAR_WIDTH, no_wrap=True)
        for heading in ("score", "truth", "true rank"):
            table.add_column(heading, justify="right", no_wrap=True)
        rows = self._snapshots[-1].top(TOP_K)
        for row in rows:
            index = simulation.index[row.item]
            true_rank = int(simulation.ranks[index])
            previous_rank = baseline[row.item].rank if row.item in baseline else math.inf
            colour = "green" if true_rank == row.rank else "yellow" if true_rank <= 20 else "red"
            arrow = "▲" if row.rank < previous_rank else "▼" if row.rank > previous_rank else ""
            table.add_row(
                str(row.rank),
                Text(arrow, "green" if row.rank < previous_rank else "red"),
                row.item,
                Text("━" * max(round(_BAR_WIDTH * row.weight / rows[0].weight), 1), colour),
                Text(f"{row.score:+.3f}", "bold"),
                f"{simulation.scores[index] + latest.accuracy.offset:+.3f}",
                Text(f"{true_rank} {'✓' if true_rank == row.rank else ' '}", colour),
            )
        return table

    def _render_metrics(self, is_final: bool = False) -> Table:
        latest = self.samples[-1]
        report, found = self._snapshots[-1].convergence, latest.accuracy.top_found
        rates = [sample.rate for sample in self.samples]
        errors = [math.log(sample.accuracy.error + 1e-9) for sample in self.samples]
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim")
        table.add_column(justify="right", style="bold", min_width=11)
        table.add_column()
        table.add_row("events", f"{latest.events:,}", f"in {latest.seconds:.1f} s")
        rate, unit = (max(rates), " events/s at peak") if is_final else (latest.rate, " events/s")
        table.add_row("throughput", f"{rate:,.0f}", _render_sparkline(rates, "cyan", unit))
        error_trend = _render_sparkline(errors, "magenta", " RMS, against the truth")
        table.add_row("error", f"{latest.accuracy.error:.4f}", error_trend)
        dots = Text.assemble(("● " * found, "green"), ("○ " * (TOP_K - found), "dim"))
        table.add_row(f"true top {TOP_K}", f"{found} found", dots)
        state = Text("converged", "green") if report.converged else Text("tracking", "yellow")
        bound = f"within about {report.error:.0e} of the exact fit" if report.error < 1 else ""
        table.add_row("solver", state, bound)
        return table


def _render_sparkline(values: Sequence[float], colour: str, label: str) -> Text:
    """Render `values` as a sparkline of at most `_TREND_WIDTH` characters, then `label`."""
    width = min(len(values), _TREND_WIDTH)
    sampled = [values[(index + 1) * len(values) // width - 1] for index in range(width)]
    low, span = min(sampled), max(sampled) - min(sampled) or 1.0
    max_level = len(_SPARKLINE_LEVELS) - 1
    bars = "".join(_SPARKLINE_LEVELS[round((value - low) / span * max_level)] for value in sampled)
    return Text.assemble((bars.ljust(_TREND_WIDTH), colour), label)
