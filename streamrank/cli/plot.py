"""Plots scores with their 95% intervals, one panel per board."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import wrap
from typing import Any

import click
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from streamrank.cli.terminal import escape_controls
from streamrank.common.errors import StreamrankError
from streamrank.common.order import Order
from streamrank.snapshot import Z95, Row, Snapshot
from streamrank.snapshot.descriptions import describe_terms
from streamrank.snapshot.scales import ScoreScale

_DEFAULT_ROWS = 30
_MAX_ROWS, _MAX_BOARDS = 500, 12
_MAX_LABEL_LENGTH = 40
_MAX_NOTE_LENGTH = 72
_ROW_INCHES, _FRAME_INCHES, _NOTE_INCHES = 0.22, 1.0, 0.15
_POINT_STYLE: dict[str, Any] = {"fmt": "o", "markersize": 4, "elinewidth": 1.4}
# Ids are never parsed as TeX, and SVG keeps them as text for the viewer's fonts to render.
_STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "font.size": 9}


def save_plot(
    path: Path, snapshots: Sequence[Snapshot], k: int | None, order: Order, scale: ScoreScale
) -> None:
    """Plot the top `k` items (0: all) of each board, up to `_MAX_BOARDS` and `_MAX_ROWS` in all."""
    plotted = snapshots[: count_panels(len(snapshots))]
    row_count = min(_DEFAULT_ROWS if k is None else k or _MAX_ROWS, _MAX_ROWS // len(plotted))
    rows = [snapshot.top(row_count, order) for snapshot in plotted]
    heights = [_ROW_INCHES * (len(board_rows) + 1) for board_rows in rows]
    notes = [_format_notes(snapshot, scale) for snapshot in plotted]
    frame_inches = _FRAME_INCHES * len(plotted) + _NOTE_INCHES * sum(map(len, notes))
    with create_figure(path, 8, sum(heights) + frame_inches) as figure:
        panels = figure.subplots(len(plotted), squeeze=False, height_ratios=heights)[:, 0]
        for axes, snapshot, board_rows, lines in zip(panels, plotted, rows, notes, strict=True):
            _draw_panel(axes, snapshot, board_rows, scale)
            if lines:
                _draw_notes(axes, lines)


def count_panels(board_count: int) -> int:
    """Return the number of boards to plot, and report any that are omitted."""
    if board_count > _MAX_BOARDS:
        note = f"The plot has the first {_MAX_BOARDS} of {board_count:,} boards; use --board."
        click.echo(note, err=True)
    return min(board_count, _MAX_BOARDS)


@contextmanager
def create_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of the given size in inches, and then save it to `path`."""
    with rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:  # type: ignore[arg-type]
        warnings.simplefilter("always")
        yield (figure := Figure((width, height), 150, layout="constrained"))
        try:
            figure.savefig(path)
        except OSError as error:
            raise StreamrankError(f"cannot write {path}: {error.strerror}") from None
    if path.suffix.lower() != ".svg" and any("Glyph" in str(w.message) for w in caught):
        click.echo("The plot's font lacks some characters; an SVG plot shows them.", err=True)


def _draw_panel(axes: Axes, snapshot: Snapshot, rows: list[Row], scale: ScoreScale) -> None:
    components = list(dict.fromkeys(row.component for row in rows))
    for colour, component in enumerate(components):
        members = {index: row for index, row in enumerate(rows) if row.component == component}
        scores = [scale(row.score) for row in members.values()]
        margins = [scale.unit * Z95 * (row.se or 0) for row in members.values()]
        axes.errorbar(scores, list(members), xerr=margins, color=f"C{colour}", **_POINT_STYLE)
    axes.set_yticks(range(len(rows)), [format_label(row.item) for row in rows])
    ranks = axes.secondary_yaxis("right")
    ranks.set_yticks(range(len(rows)), [str(row.rank) for row in rows], color="0.45")
    ranks.tick_params(length=0)
    ranks.spines[:].set_visible(False)
    axes.set_ylim(len(rows) - 0.3, -0.7)
    prefix = f"best {len(rows):,} of " if len(rows) < len(snapshot) else ""
    suffix = "" if snapshot.convergence.converged else ", NOT CONVERGED"
    counts = f"{len(snapshot):,} items, {snapshot.events:,} events"
    axes.set_title(f"{format_label(snapshot.board)}: {prefix}{counts}{suffix}", loc="left")
    legend = "; colours are components, not comparable" if len(components) > 1 else ""
    axes.set_xlabel(f"{scale.name.capitalize()}, with 95% interval{legend}")
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _format_notes(snapshot: Snapshot, scale: ScoreScale) -> list[str]:
    lines = map(escape_controls, describe_terms(snapshot, scale))
    return [
        part for line in lines for part in wrap(line, _MAX_NOTE_LENGTH, subsequent_indent="    ")
    ]


def _draw_notes(axes: Axes, lines: list[str]) -> None:
    """Draw `lines` below the x-axis label, aligned with the left edge of `axes`."""
    coordinates = "axes fraction", axes.xaxis.label
    style: dict[str, Any] = {"family": "monospace", "size": 7.5, "color": "0.25", "va": "top"}
    axes.annotate("\n".join(lines), (0, 0), (0, -6), coordinates, "offset points", **style)


def format_label(name: str) -> str:
    """Escape and truncate an id."""
    text = escape_controls(name)
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"
