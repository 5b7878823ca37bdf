"""The output flags of `fit` and `top`, and the output that they select."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from streamrank.cli.flags import OUTPUT_FILE, Callback, add_count_flag, add_format_flag
from streamrank.common.errors import OptionError
from streamrank.common.order import Order
from streamrank.common.text import find_closest_name
from streamrank.snapshot import Snapshot
from streamrank.snapshot.comparison import parse_anchor
from streamrank.snapshot.descriptions import CAUTIOUS_ANCHOR_NOTE
from streamrank.snapshot.scales import SCALES

_TABLE_ROWS = 50
_MAX_HINT_ITEMS = 10_000
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _validate_plot_path(_context: object, _flag: object, path: Path | None) -> Path | None:
    """Reject a plot path that would otherwise fail only after the fit."""
    if path and path.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.BadParameter(f"the file name must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"directory {str(path.parent)!r} does not exist")
    if path and not find_spec("matplotlib"):
        raise click.BadParameter("plotting requires matplotlib: in a clone, pip install '.[plot]'")
    return path


def _parse_anchor_flag(
    _context: object, _flag: object, text: str | None
) -> tuple[str, float | None] | None:
    try:
        return None if text is None else parse_anchor(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_ANCHOR_HELP = "Give ITEM this value on the scale, with all intervals relative to it."
_TOP_HELP = f"Items to list per board; 0 is all.  [default: {_TABLE_ROWS} in a table, else all]"
_SCALE_HELP = "elo is 1000 + 400 × log10 of the odds against an average item."
_PLOT_HELP = "Also draw the scores and their intervals, as PNG, SVG or PDF."
_SUGGEST_HELP = "List the K most informative pairs to compare; csv and json list only these."
_SUGGEST_TOP_HELP = "Suggest pairs for finding the best N items, not the whole order."
_FLAGS = (
    add_format_flag(["table", "json", "csv"], "json is one snapshot message per board per line."),
    add_count_flag("--top", "row_count", minimum=0, text=_TOP_HELP),
    click.option("--scale", type=click.Choice(list(SCALES)), default="score", help=_SCALE_HELP),
    click.option("--anchor", metavar="ITEM=VALUE", callback=_parse_anchor_flag, help=_ANCHOR_HELP),
    click.option("--plot", type=OUTPUT_FILE, callback=_validate_plot_path, help=_PLOT_HELP),
    add_count_flag("--suggest", metavar="K", text=_SUGGEST_HELP),
    add_count_flag("--suggest-top", text=_SUGGEST_TOP_HELP),
)


@dataclass(frozen=True)
class RankingOutput:
    """The values of the output flags. A `row_count` of 0 lists all items; None is the default."""

    output_format: str
    row_count: int | None
    scale: str
    anchor: tuple[str, float | None] | None  # the item, and its value on `scale`
    plot: Path | None
    suggest: int | None
    suggest_top: int | None

    def __post_init__(self) -> None:
        if self.suggest_top and not self.suggest:
            raise click.UsageError("--suggest-top needs --suggest K")
        if self.output_format == "json" and self.scale != "score" and not self.plot:
            raise click.UsageError("a snapshot message has one scale: use --format table or csv")

    def write_rankings(self, snapshots: Sequence[Snapshot], order: Order) -> None:
        """Write `snapshots` to standard output in the selected format, and save the plot."""
        self.validate_anchor(snapshots)
        snapshots = list(map(self.anchor_snapshot, snapshots))
        writers = {"table": self._write_table, "json": self._write_json, "csv": self._write_csv}
        writers[self.output_format](snapshots, order)
        if self.plot:
            from streamrank.cli.plot import save_plot

            save_plot(self.plot, snapshots, self.row_count, order, SCALES[self.scale])

    def validate_anchor(self, snapshots: Sequence[Snapshot]) -> None:
        """Report the boards that lack the anchor item. Raises OptionError if all of them do."""
        if self.anchor and (boards := require_item("--anchor", self.anchor[0], snapshots)):
            click.echo(f"Not anchored, for lack of item {self.anchor[0]!r}: {boards}.", err=True)

    def anchor_snapshot(self, snapshot: Snapshot) -> Snapshot:
        """Anchor `snapshot`, if it has the anchor item."""
        if self.anchor is None or self.anchor[0] not in snapshot:
            return snapshot
        (item, value), scale = self.anchor, SCALES[self.scale]
        score = 0.0 if value is None else (value - scale.origin) / scale.unit
        return snapshot.anchor_scores(item, score)

    def _suggest_pairs(self, snapshot: Snapshot) -> list[tuple[str, str]]:
        return snapshot.suggest(self.suggest or 0, self.suggest_top)

    def _write_table(self, snapshots: Sequence[Snapshot], order: Order) -> None:
        from streamrank.cli.tables import print_ranking, print_suggestions

        row_count = _TABLE_ROWS if self.row_count is None else self.row_count or None
        for index, snapshot in enumerate(snapshots):
            if index:
                click.echo()
            print_ranking(snapshot, row_count, order, SCALES[self.scale])
            if self.suggest:
                print_suggestions(snapshot, self._suggest_pairs(snapshot))

    def _write_json(self, snapshots: Sequence[Snapshot], order: Order) -> None:
        from streamrank.formats.snapshots import dump_json, encode_snapshot

        for snapshot in snapshots:
            if self.suggest:
                pairs = self._suggest_pairs(snapshot)
                click.echo(dump_json({"board": snapshot.board, "pairs": pairs}))
            else:
                click.echo(encode_snapshot(snapshot, self.row_count or None, order))

    def _write_csv(self, snapshots: Sequence[Snapshot], order: Order) -> None:
        from streamrank.cli.tables import build_csv_rows, print_csv

        rows: Iterable[Sequence[object]]
        if self.suggest:
            rows = [("first", "second", "board")]
            rows += [(*pair, s.board) for s in snapshots for pair in self._suggest_pairs(s)]
        else:
            row_count, scale = self.row_count or None, SCALES[self.scale]
            rows = build_csv_rows(snapshots, lambda s: s.top(row_count, order), scale)
            if any(snapshot.anchor and snapshot.anchor.cautious for snapshot in snapshots):
                click.echo(CAUTIOUS_ANCHOR_NOTE, err=True)
        print_csv(rows)


def require_item(flag: str, item: str, snapshots: Sequence[Snapshot]) -> str:
    """Describe the boards that lack `item`, or return "". Raises OptionError if all lack it."""
    if not (missing := [snapshot.board for snapshot in snapshots if item not in snapshot]):
        return ""
    boards = f"board {missing[0]!r}"
    boards += f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
    if len(missing) == len(snapshots):
        closest = find_closest_name(item, snapshots[0].items[:_MAX_HINT_ITEMS])
        hint = f"; did you mean {closest!r}?" if closest else ""
        raise OptionError(f"{flag}: no item {item!r} on {boards}{hint}")
    return boards


def add_ranking_output(command: Callback) -> Callback:
    """Add the output flags, and the argument `output`, to `command`."""

    @functools.wraps(command)
    def run_with_output(**arguments: Any) -> None:
        output = RankingOutput(*(arguments.pop(field.name) for field in fields(RankingOutput)))
        command(output=output, **arguments)

    for flag in reversed(_FLAGS):
        flag(run_with_output)
    return run_with_output
