"""Plots items' scores over time with their 95% bands, one panel per board."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from streamrank.cli.plot import count_panels, create_figure, format_label
from streamrank.snapshot import Z95, Snapshot
from streamrank.snapshot.scales import ScoreScale

_MAX_ITEMS = 20
_COLOUR_COUNT = 10  # further lines are dashed
_MAX_MARKED_POINTS = 40


def save_history_plot(
    path: Path, panels: Sequence[tuple[Sequence[Snapshot], list[str]]], scale: ScoreScale
) -> None:
    """Plot `panels`, each a board's snapshots and the ids of the items to draw."""
    panels = panels[: count_panels(len(panels))]
    if any(len(items) > _MAX_ITEMS for _, items in panels):
        click.echo(f"The plot has the first {_MAX_ITEMS} items of a board.", err=True)
    with create_figure(path, 10, 4.8 * max(len(panels), 1)) as figure:
        for index, (history, items) in enumerate(panels, 1):
            axes = figure.add_subplot(len(panels), 1, index)
            _draw_panel(axes, history, items[:_MAX_ITEMS], scale)


def _draw_panel(
    axes: Axes, history: Sequence[Snapshot], items: list[str], scale: ScoreScale
) -> None:
    times: Any = [snapshot.time for snapshot in history]
    scores, margins = np.full((2, len(items), len(history)), np.nan)
    for column, snapshot in enumerate(history):
        is_known = (indices := snapshot.find_all(items)) >= 0
        scores[is_known, column] = scale.origin + scale.unit * snapshot.scores[indices[is_known]]
        margins[is_known, column] = scale.unit * Z95 * snapshot.se[indices[is_known]]
    lines = []
    for index, (score, margin) in enumerate(zip(scores, margins, strict=True)):
        colour, style = f"C{index}", "--" if index >= _COLOUR_COUNT else "-"
        marked = slice(None) if len(times) <= _MAX_MARKED_POINTS else [len(times) - 1]
        lines += axes.plot(times, score, f"o{style}", color=colour, ms=3, lw=1.4, markevery=marked)
        axes.fill_between(times, score - margin, score + margin, color=colour, alpha=0.1, lw=0)
    axes.legend(
        lines, map(format_label, items), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    last = history[-1]
    counts = f"{len(items):,} of {len(last):,} items, {last.events:,} events"
    axes.set_title(f"{format_label(last.board)}: {counts}", loc="left")
    axes.set_ylabel(f"{scale.name.capitalize()}, with 95% interval")
    locator: Any = AutoDateLocator()  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
