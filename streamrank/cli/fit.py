"""`streamrank fit`: ranks the events in a file."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamrank.cli.flags import OUTPUT_FILE, add_count_flag, add_settings
from streamrank.cli.inputs import add_file_input, show_progress
from streamrank.cli.output import RankingOutput, add_ranking_output
from streamrank.cli.terminal import escape_controls
from streamrank.common.errors import StreamrankError
from streamrank.common.process import tune_interpreter
from streamrank.config.cluster_options import ClusterOptions
from streamrank.config.model_options import ModelOptions, StoreOptions, parse_duration
from streamrank.config.read_options import OVERALL_BOARD, ReadRequirements
from streamrank.config.settings import Settings
from streamrank.snapshot import Snapshot

if TYPE_CHECKING:
    from streamrank.files.sources import InputReader

_MAX_SIMILARITY_ITEMS = 50_000
_MIN_HINT_YEARS = 2
_HISTORY_HELP = "List the ranking as of the end of each period, such as 30d or 1y."
_ITEM_HELP = "With --history, list only this item. Repeat it for several."
_TRACE_HELP = "Write each iteration's residual and error to this CSV file."


@click.command()
@add_ranking_output
@click.option("--board", metavar="NAME", help="Rank only this board.")
@click.option("--overall", is_flag=True, help=f"Add the board {OVERALL_BOARD}, of all events.")
@click.option("--history", "period", metavar="PERIOD", help=_HISTORY_HELP)
@click.option("--item", "items", multiple=True, metavar="NAME", help=_ITEM_HELP)
@add_file_input
@add_count_flag("--max-iterations", text="Iteration limit.")
@click.option("--trace", type=OUTPUT_FILE, help=_TRACE_HELP)
@add_settings("tol", "order", ModelOptions, StoreOptions, ClusterOptions, import_numba=False)
def fit(
    source: "InputReader",
    output: RankingOutput,
    board: str | None,
    period: str | None,
    items: tuple[str, ...],
    max_iterations: int | None,
    trace: Path | None,
    settings: Settings,
) -> None:
    """Rank the results in a file.

    FILE is CSV, TSV, Excel, Parquet, PrefLib or JSON, plain or gzip, or - for standard input.
    Several files, a glob or a directory are read as one input.

    These columns need no flags: winner,loser; model_a,model_b,winner; left,right,winner; two names
    with two scores; winner1,winner2,loser1,loser2; and one row per shown item or finisher.

    If a board does not converge, its scores are printed and the exit status is 1.
    """
    if period is not None:
        conflicts = {"--ray": settings.cluster.ray, "--suggest": output.suggest, "--trace": trace}
        if flag := next((flag for flag, value in conflicts.items() if value), None):
            raise click.UsageError(f"--history cannot be used with {flag}")
        return _fit_history(settings, source, output, board, max_iterations, period, items)
    if items:
        raise click.UsageError("--item needs --history PERIOD")
    with show_progress(source, "Reading"), tune_interpreter():
        if settings.cluster.ray:
            from streamrank.batch.cluster_fit import fit_on_ray

            solved = fit_on_ray(settings, source, board, max_iterations)
        else:
            solved = _fit_locally(settings, source, board, max_iterations)
    now = datetime.now(UTC)
    snapshots = [replace(snapshot, version=1, time=now) for snapshot in solved]
    output.write_rankings(snapshots, settings.task.order)
    if similar_ids := next(filter(None, map(_find_similar_ids, snapshots)), None):
        first, second = similar_ids
        click.echo(escape_controls(f"{first!r} and {second!r} count as two items."), err=True)
    _suggest_auto_half_life(settings, source)
    if trace:
        _write_trace(trace, snapshots)
    if unconverged := [snapshot for snapshot in snapshots if not snapshot.convergence.converged]:
        from streamrank.batch.fit import format_convergence_warning

        raise StreamrankError("\n".join(map(format_convergence_warning, unconverged)))


def _fit_locally(
    settings: Settings, source: "InputReader", board: str | None, max_iterations: int | None
) -> list[Snapshot]:
    # A large file is scanned while numba and the kernels load.
    source.start_reading(ReadRequirements.from_models([settings.model, *settings.boards.values()]))
    # This imports numba from a shallow stack. Under the imports of `batch.fit`, its frequent calls
    # can cross a chunk boundary of CPython's frame stack, and each then maps and unmaps a chunk.
    from streamrank.cli.compiling import announce_compiling

    with announce_compiling():
        from streamrank.batch import fit as batch_fit

        batch_fit.fit([{"winner": "a", "loser": "b"}])
        boards = batch_fit.load_boards(source, settings.model, settings.boards, settings.store)
        names, tol = batch_fit.select_boards(boards, board), settings.task.tol
        return list(batch_fit.solve_boards(boards, names, tol, max_iterations, with_se=True))


def _fit_history(
    settings: Settings,
    source: "InputReader",
    output: RankingOutput,
    board: str | None,
    max_iterations: int | None,
    period: str,
    items: Sequence[str],
) -> None:
    from streamrank.batch.history import format_period_warning, solve_periods
    from streamrank.batch.periods import parse_period
    from streamrank.cli.compiling import announce_compiling
    from streamrank.cli.history import HistoryOutput

    writer = HistoryOutput(output, items, settings.task.order)
    options = settings.model, settings.boards, settings.store
    limits = settings.task.tol, max_iterations
    with show_progress(source, "Reading"), announce_compiling():
        solved = solve_periods(source, parse_period(period), *options, board, *limits, True)
        histories = writer.collect_snapshots(solved)
    writer.write_histories(histories)
    _suggest_auto_half_life(settings, source)
    if unconverged := [s for history in histories for s in history if not s.convergence.converged]:
        raise StreamrankError(format_period_warning(unconverged[0]))


def _suggest_auto_half_life(settings: Settings, source: "InputReader") -> None:
    """Mention `--half-life auto` if the dates span years, and the options leave it open."""
    models = [settings.model, *settings.boards.values()]
    if settings.cluster.ray or any(
        "half_life" in model.model_fields_set or not model.supports_terms for model in models
    ):
        return
    from streamrank.batch.date_span import estimate_date_span

    years = estimate_date_span(source, ReadRequirements.from_models(models)) / parse_duration("1y")
    if years >= _MIN_HINT_YEARS:
        click.echo(
            f"The dates span {int(years)} years or more, and old results count as much as new ones."
            " For current strength, add --half-life auto.",
            err=True,
        )


def _find_similar_ids(snapshot: Snapshot) -> tuple[str, str] | None:
    """Return two ids that differ only in case, whitespace or trailing periods, if any.

    Boards above `_MAX_SIMILARITY_ITEMS` are skipped: their ids are unlikely to be typed manually.
    """
    seen: dict[str, str] = {}
    for item in snapshot.items if len(snapshot) <= _MAX_SIMILARITY_ITEMS else ():
        if (first := seen.setdefault("".join(item.casefold().split()).rstrip("."), item)) != item:
            return first, item
    return None


def _write_trace(path: Path, snapshots: Sequence[Snapshot]) -> None:
    from streamrank.cli.tables import write_csv

    rows = [(s.board, t.iterations, t.residual, t.error) for s in snapshots for t in s.trace]
    try:
        with path.open("w", encoding="utf-8", newline="") as file:
            write_csv(file, [("board", "iteration", "residual", "error"), *rows])
    except OSError as error:
        raise StreamrankError(f"cannot write {path}: {error.strerror}") from None
