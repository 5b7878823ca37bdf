"""The output of `fit --history`: a table, CSV, JSON and a plot."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import click
from click import style

from streamrank.batch.history import append_snapshot
from streamrank.cli.output import RankingOutput, require_item
from streamrank.cli.tables import align_columns, build_csv_rows, print_csv, print_lines
from streamrank.cli.terminal import escape_controls
from streamrank.common.order import Order
from streamrank.formats.snapshots import build_summary, dump_json, encode_rows
from streamrank.snapshot import Z95, Row, Snapshot
from streamrank.snapshot.scales import SCALES

_TABLE_ROWS = 10  # per period
_PLOT_ITEMS = 6


@dataclass(frozen=True)
class HistoryOutput:
    """Writes the snapshots of each period. `items`, if there are any, replace the leading rows."""

    output: RankingOutput
    items: Sequence[str]
    order: Order

    def collect_snapshots(self, snapshots: Iterable[Snapshot]) -> list[list[Snapshot]]:
        """Anchor `snapshots`, and return those of each board, in the order of the board names."""
        by_board: dict[str, list[Snapshot]] = {}
        for snapshot in snapshots:
            board_snapshots = by_board.setdefault(snapshot.board, [])
            append_snapshot(board_snapshots, self.output.anchor_snapshot(snapshot))
        histories = [by_board[name] for name in sorted(by_board)]
        return [[s for s in history if s.anchor] or history for history in histories]

    def write_histories(self, histories: list[list[Snapshot]]) -> None:
        """Write `histories` to standard output in the selected format, and save the plot."""
        output, latest = self.output, [history[-1] for history in histories]
        output.validate_anchor(latest)
        for item in self.items:
            require_item("--item", item, latest)
        if output.output_format == "table":
            for index, history in enumerate(histories):
                print_lines([""] * bool(index) + self._format_table(history))
        elif output.output_format == "csv":
            snapshots, scale = list(chain.from_iterable(histories)), SCALES[output.scale]
            print_csv(build_csv_rows(snapshots, self._select_rows, scale, has_times=True))
        else:
            for snapshot in chain.from_iterable(histories):
                items = encode_rows(snapshot, self._select_rows(snapshot))
                click.echo(dump_json(build_summary(snapshot) | {"items": items}))
        if output.plot:
            from streamrank.cli.history_plot import save_history_plot

            names = [[row.item for row in self._select_rows(s, _PLOT_ITEMS)] for s in latest]
            panels = [panel for panel in zip(histories, names, strict=True) if panel[1]]
            save_history_plot(output.plot, panels, SCALES[output.scale])

    def _select_rows(self, snapshot: Snapshot, default_count: int | None = None) -> list[Row]:
        if not self.items:
            count = self.output.row_count
            return snapshot.top(default_count if count is None else count or None, self.order)
        indices = snapshot.find_top_indices(len(snapshot), self.order)
        is_selected = (indices[:, None] == snapshot.find_all(self.items)).any(axis=1)
        return snapshot.build_rows(indices[is_selected], is_selected.nonzero()[0] + 1)

    def _format_table(self, history: list[Snapshot]) -> list[str]:
        scale, last = SCALES[self.output.scale], history[-1]
        entries = [(s, row) for s in history for row in self._select_rows(s, _TABLE_ROWS)]
        clock_times = {f"{snapshot.time:%H%M%S%f}" for snapshot in history}
        length = 10 if clock_times == {"0" * 12} else 19
        length += 4 * any(s.time and s.time.microsecond for s in history[:-1])
        margins = [Z95 * scale.unit * (row.se or 0) for _, row in entries]
        columns = {
            "as of (UTC)": [f"{s.time}"[:length].removesuffix("+00:") for s, _ in entries],
            "rank": [f"{row.rank:,}" for _, row in entries],
            "item": [escape_controls(row.item) for _, row in entries],
            scale.name: [scale.format_score(row.score) for _, row in entries],
            "95%": [f"±{margin:.{scale.digits}f}" if margin else "" for margin in margins],
            "comparisons": [f"{round(row.comparisons, 1):,}" for _, row in entries],
        }
        if has_components := any(row.component for _, row in entries):
            columns["component"] = [str(row.component) for _, row in entries]
        heading, rule, *lines = align_columns(columns)
        counts = f": {len(history):,} periods, {len(last):,} items, {last.events:,} events"
        title = style(escape_controls(last.board), bold=True) + counts
        lines = [title, style(heading, bold=True), style(rule, dim=True), *lines]
        if not self.items and len(entries) < sum(map(len, history)):
            note = "Only the leaders of each period; --top 0 lists all, and --item NAME one."
            lines.append(style(note, dim=True))
        if has_components:
            lines.append(style("Scores are comparable only within one component.", "yellow"))
        return lines
