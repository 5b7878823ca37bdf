"""Formats snapshots as terminal tables and as CSV rows."""

import csv
import io
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TextIO

import click
from click import style
from rich.cells import cell_len

from streamrank.cli.terminal import escape_controls
from streamrank.common.order import Order
from streamrank.formats.snapshots import dump_json, encode_rows
from streamrank.snapshot import Z95, Row, Snapshot
from streamrank.snapshot.descriptions import describe_terms
from streamrank.snapshot.notebook import format_rank_range
from streamrank.snapshot.scales import SCORE, ScoreScale

if TYPE_CHECKING:
    from rich.console import Console

_UNLIMITED_WIDTH = 1 << 16
_GAP = "  "
_NAME_COLUMNS = ("item", "compare next", "with")
_MAX_NAME_WIDTH = 48
_MAX_BAR_WIDTH = 40
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n']")
_NEGATIVE_INTEGER = re.compile(r"-[0-9]+")


def open_console() -> "Console":
    """Return a console on standard output, without markup, that wraps only on a terminal."""
    from rich.console import Console

    _replace_unencodable_output()
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    return console


def print_ranking(snapshot: Snapshot, k: int | None, order: Order, scale: ScoreScale) -> None:
    """Print a heading, the top `k` rows (None: all), and notes on their interpretation."""
    report, rows = snapshot.convergence, snapshot.top(k, order)
    counts = f": {len(snapshot):,} items, {snapshot.events:,} events, {snapshot.estimator}, "
    failure = f"NOT CONVERGED (scores may be off by {report.error:.2g})"
    status = style("converged", "green") if report.converged else style(failure, "red", bold=True)
    lines = [style(escape_controls(snapshot.board), bold=True) + counts + status]
    lines += _format_ranking(snapshot, rows, scale)
    if (omitted_count := len(snapshot) - len(rows)) > 0:
        lines.append(style(f"… and {omitted_count:,} more; --top 0 lists all.", dim=True))
    if snapshot.components > 1:
        summary = f"No comparison joins the {snapshot.components:,} components"
        lines.append(style(f"{summary}: scores are comparable only within one.", "yellow"))
    if snapshot.positions:
        factors = "  ".join(f"{slot}: ×{m:.3g}" for slot, m in enumerate(snapshot.positions, 1))
        lines.append(f"Slot multipliers  {factors}")
    if snapshot.positions and len(snapshot.positions) == 2 and snapshot.positions[1] > 0:
        bonus = -scale.unit * math.log(snapshot.positions[1])
        lines.append(f"Being first (at home) is worth {bonus:+.{scale.digits}f} in {scale.name}.")
        if snapshot.position_se and (margin := Z95 * scale.unit * snapshot.position_se[1]) > 0:
            lines[-1] += f" Its 95% interval is ±{margin:.{scale.digits}f}."
    if snapshot.no_choice_score is not None:
        score_text = scale.format_score(snapshot.no_choice_score)
        lines.append(f"Choosing nothing has {scale.name} {score_text}.")
    lines += map(escape_controls, describe_terms(snapshot, scale))
    print_lines(lines)


def _format_ranking(snapshot: Snapshot, rows: list[Row], scale: ScoreScale) -> list[str]:
    click_rates = [item.get("click_rate") for item in encode_rows(snapshot, rows)]
    margins = [Z95 * (row.se or 0) for row in rows]
    columns = {
        "rank": [f"{row.rank:,}" for row in rows],
        "item": [escape_controls(row.item) for row in rows],
        scale.name: [scale.format_score(row.score) for row in rows],
        "95%": [f"±{m * scale.unit:.{scale.digits}f}" if m else "" for m in margins],
        "rank range": list(map(format_rank_range, rows)),
        "weight": [f"{row.weight:#.3g}" for row in rows],
        "click rate": ["" if rate is None else f"{100 * rate:#.3g}%" for rate in click_rates],
        "comparisons": [f"{round(row.comparisons, 1):,}" for row in rows],
        "component": [str(row.component) if snapshot.components > 1 else "" for row in rows],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells) or name == "item"}
    heading, rule, *lines = align_columns(columns)
    width = min(shutil.get_terminal_size().columns - len(rule) - 3, _MAX_BAR_WIDTH)
    if sys.stdout.isatty() and any(margins) and width >= _MAX_BAR_WIDTH // 4:
        lines = list(map("{}  {}".format, lines, _format_bars(rows, margins, width)))
    return [style(heading, bold=True), style(rule, dim=True), *lines]


def _format_bars(rows: list[Row], margins: list[float], width: int) -> Iterator[str]:
    """Yield each confidence interval as a line of at most `width` cells, marking the score."""
    spans = [(r.score - m, r.score, r.score + m) for r, m in zip(rows, margins, strict=True)]
    min_score, max_score = min(span[0] for span in spans), max(span[2] for span in spans)
    for span in spans:
        fractions = ((value - min_score) / (max_score - min_score) for value in span)
        lower, score, upper = (round(fraction * (width - 1)) for fraction in fractions)
        yield " " * lower + style("─" * (score - lower) + "●" + "─" * (upper - score), "blue")


def print_suggestions(snapshot: Snapshot, pairs: list[tuple[str, str]]) -> None:
    """Print the `pairs` to compare next, with the win probability of the first item."""
    outcomes = [snapshot.outcome_probabilities(*pair) for pair in pairs]
    columns = {
        "compare next": [escape_controls(first) for first, _ in pairs],
        "with": [escape_controls(second) for _, second in pairs],
        "chance of the first": [f"{outcome.win:.0%}" for outcome in outcomes],
    }
    if snapshot.tie_score is not None:
        columns["of a draw"] = [f"{outcome.draw:.0%}" for outcome in outcomes]
    heading, rule, *lines = align_columns(columns)
    print_lines(["", style(heading, bold=True), style(rule, dim=True), *lines])


def align_columns(columns: Mapping[str, list[str]]) -> list[str]:
    """Return the heading, rule and row lines. Rich's Table takes seconds for 10,000 rows."""
    padded, total_width = [], -len(_GAP)
    for heading, cells in columns.items():
        cells = [heading, *cells]
        if heading in _NAME_COLUMNS:
            widths = list(map(cell_len, cells))
            width = min(max(widths), _MAX_NAME_WIDTH)  # a longer name shifts only its own row
            padded.append([c + " " * (width - w) for c, w in zip(cells, widths, strict=True)])
        else:
            width = max(map(len, cells))
            padded.append([cell.rjust(width) for cell in cells])
        total_width += width + len(_GAP)
    heading, *lines = map(_GAP.join, zip(*padded, strict=True))
    return [heading, "─" * total_width, *lines]


def print_lines(lines: list[str]) -> None:
    """Write `lines` to standard output, without styles under NO_COLOR."""
    _replace_unencodable_output()
    click.echo("\n".join(lines), color=False if os.environ.get("NO_COLOR") else None)


def _replace_unencodable_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def build_csv_rows(
    snapshots: Sequence[Snapshot],
    select_rows: Callable[[Snapshot], list[Row]],
    scale: ScoreScale,
    has_times: bool = False,
) -> Iterator[Sequence[object]]:
    """Yield the header, then the selected rows of each snapshot, after its time if `has_times`."""
    scaled = [] if scale is SCORE else [scale.name]
    optional = ["click_rate"] if any(s.no_choice_score is not None for s in snapshots) else []
    optional += ["variance", "offset"] if any(s.variances is not None for s in snapshots) else []
    board_fields = list(map(_build_board_fields, snapshots))
    board_columns = list(dict.fromkeys(name for fields in board_fields for name in fields))
    time_column = ["time"] if has_times else []
    yield *time_column, *Row._fields, "board", *scaled, "lower", "upper", *optional, *board_columns
    for snapshot, values in zip(snapshots, board_fields, strict=True):
        board_cells = list(map(values.get, board_columns))
        rows = select_rows(snapshot)
        times = [dump_json(snapshot.time).decode().strip('"')] if has_times else []
        for row, fields in zip(rows, encode_rows(snapshot, rows), strict=True):
            bounds = [
                None if row.se is None else scale(row.score + z * row.se) for z in (-Z95, Z95)
            ]
            scaled_scores = [scale(row.score)] * len(scaled)
            optional_cells = *map(fields.get, optional), *board_cells
            yield *times, *row, snapshot.board, *scaled_scores, *bounds, *optional_cells


def _build_board_fields(snapshot: Snapshot) -> dict[str, object]:
    """Return the CSV columns that are constant on a board. An unidentified coefficient is empty."""
    fields: dict[str, object] = {"anchor": snapshot.anchor.item} if snapshot.anchor else {}
    for name, coefficient in snapshot.coefficients.items():
        fields[f"coefficient_{name}"] = coefficient.value if coefficient.identified else None
        fields[f"se_{name}"] = coefficient.se
    if snapshot.tie_score is not None:
        fields["tie_score"], fields["tie_se"] = snapshot.tie_score, snapshot.tie_se
        fields["even_draw_probability"] = snapshot.even_draw_probability
    return fields


def print_csv(rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` to standard output, in UTF-8."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    write_csv(sys.stdout, rows)
    sys.stdout.flush()


def write_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` as CSV, escaping spreadsheet formulas and terminal control characters."""
    if file.isatty():
        rows = ([escape_controls(c) if type(c) is str else c for c in row] for row in rows)
    escaped_rows = ([_escape_formula(c) if type(c) is str else c for c in row] for row in rows)
    csv.writer(file).writerows(escaped_rows)


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to `text` that a spreadsheet would evaluate as a formula.

    Text that starts with an apostrophe is prefixed too, so that distinct ids stay distinct.
    """
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_INTEGER.fullmatch(text) else text
