"""`streamrank evaluate`: selects model options by replaying a log."""

import math
import shlex
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from streamrank.cli.flags import Decorator, add_count_flag, add_format_flag, add_settings
from streamrank.cli.inputs import add_file_input, show_progress
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.config.read_options import ReadRequirements
from streamrank.config.settings import Settings

if TYPE_CHECKING:
    from streamrank.batch.evaluation import CandidateResult, EvaluationReport
    from streamrank.events import EventBatch
    from streamrank.files.sources import InputReader

_COLUMNS = {  # the heading and the format specification of each metric
    "tuning_log_loss": ("tuning log-loss", ".4f"),
    "test_log_loss": ("test log-loss", ".4f"),
    "test_difference": ("difference", "+.4f"),
    "test_difference_se": ("se", ".4f"),
    "test_accuracy": ("test accuracy", ".1%"),
    "test_mrr": ("MRR", ".3f"),
    "test_ndcg_at_10": ("NDCG@10", ".3f"),
}


def _parse_value_list(_context: object, _flag: object, texts: list[str]) -> list[str | None]:
    values = [value.strip() for text in texts for value in text.split(",")]
    return [None if value == "none" else value for value in values]


def _create_grid_option(name: str, example: str) -> Decorator:
    text = f"Values to try instead of the defaults, such as {example}."
    return click.option(name, multiple=True, callback=_parse_value_list, metavar="LIST", help=text)


@click.command()
@_create_grid_option("--estimator", "asr-mle,asr")
@_create_grid_option("--half-life", "none,90d,auto")
@_create_grid_option("--prior", "0.5,2,auto")
@click.option("--margin/--no-margin", default=None, help="Use the margin of scores, or not.")
@add_count_flag("--batch", text="Events per predicted batch.")
@add_format_flag(["table", "json"], "json is one object with all results.")
@add_file_input
@add_settings("no_choice", "position_bias", "set_prior", "features", "tie_model", StoreOptions)
def evaluate(
    source: "InputReader", batch: int | None, output_format: str, settings: Settings, **grid: Any
) -> None:
    """Replay a log, oldest first, and compare the predictions of each setting and the baselines.

    The first half is for training, the third quarter for tuning, and the last quarter for testing.
    Where the log allows them, --half-life auto, --position-bias (home advantage), --margin and
    --no-choice are tried too. Give a flag, or its opposite, to fix its value.
    """
    from streamrank.batch import evaluation
    from streamrank.cli.compiling import announce_compiling

    def read_events() -> Iterable["EventBatch"]:
        batches = source.read_batches(now, requirements)
        return evaluation.filter_valid_events(batches, source.handle_rejections, *options)

    grid["margin"] = [] if grid["margin"] is None else [grid["margin"]]
    now, options = time.time(), (settings.model, settings.boards, settings.store)
    requirements = ReadRequirements.from_models([settings.model, *settings.boards.values()])
    slots = requirements.slots or "position_bias" not in settings.model.model_fields_set
    requirements = replace(requirements, timestamps=True, event_order=True, slots=slots)
    with announce_compiling(), show_progress(source, "Replaying"):
        # A pipe cannot be read twice.
        buffered = None if source.is_rereadable else list(read_events())
        read = read_events if buffered is None else lambda: buffered
        report = evaluation.evaluate_settings(read, *options, grid, batch)
    flags = _format_flags(report.recommended_options, settings.model)
    (_print_json if output_format == "json" else _print_table)(report, flags)


def _format_flags(options: Mapping[str, Any], configured: ModelOptions) -> str:
    """Return the flags that select `options`, both with and without the `configured` options."""
    flags = []
    for name in dict.fromkeys(["estimator", "half_life", "prior", *options]):
        value, flag = options[name], name.replace("_", "-")
        default = ModelOptions.model_fields[name].default
        if name not in ("estimator", "prior") and value == default == getattr(configured, name):
            continue
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag} {_format_value(value)}")
    return " ".join(flags)


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return shlex.quote(",".join(value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _get_metrics(report: "EvaluationReport", candidate: "CandidateResult") -> dict[str, float]:
    test = candidate.test
    difference, se = candidate.compare_test_loss(report.results["streamrank"][0])
    return {
        "tuning_log_loss": candidate.tuning.log_loss,
        "test_log_loss": test.log_loss,
        "test_difference": difference,
        "test_difference_se": se,
        "test_accuracy": test.accuracy,
        **({"test_mrr": test.mrr, "test_ndcg_at_10": test.ndcg} if report.is_slate_log else {}),
    }


def _print_json(report: "EvaluationReport", flags: str) -> None:
    import orjson

    results = {
        method: [
            {"estimator": method, **candidate.settings, **_get_metrics(report, candidate)}
            for candidate in candidates
        ]
        for method, candidates in report.results.items()
    }
    counts = {"events": report.event_count, "batch": report.batch_size}
    summary = {**counts, "out_of_order": report.out_of_order, "flags": flags}
    click.echo(orjson.dumps(summary | results))


def _print_table(report: "EvaluationReport", flags: str) -> None:
    from rich.table import Table

    from streamrank.cli.tables import open_console

    selected = [candidates[0] for candidates in report.results.values()]
    best, *baselines = selected
    listed = [*report.results["streamrank"], *baselines]
    if not report.is_slate_log:  # each K, with the other settings of the best
        best_elo, *others = report.results["elo"]
        listed += [c for c in others if {**best_elo.settings, "k": c.settings["k"]} == c.settings]
    table = Table("settings", box=None, pad_edge=False)
    for name in _get_metrics(report, best):
        table.add_column(_COLUMNS[name][0], justify="right")
    for candidate in sorted(listed, key=lambda candidate: candidate.tuning.log_loss):
        metrics = _get_metrics(report, candidate).items()
        cells = ["" if math.isnan(v) else format(v, _COLUMNS[name][1]) for name, v in metrics]
        table.add_row(
            _format_label(candidate), *cells, style="bold" if candidate in selected else None
        )
    open_console().print(table)

    baseline = min(baselines, key=lambda candidate: candidate.test.log_loss)
    difference, se = baseline.compare_test_loss(best)
    click.echo(
        f"\n{report.event_count:,} events, {report.batch_size:,} per batch."
        " Lower log-loss is better."
        f"\nBest on the tuning part: {flags}"
        f"\nOn the test part it scores {best.test.log_loss:.4f},"
        f" and the best tuned baseline ({_format_label(baseline)}) {baseline.test.log_loss:.4f}:"
        f" a difference of {difference:+.4f}, with a paired standard error of {se:.4f}."
    )
    if report.out_of_order:
        click.echo(f"{report.out_of_order:,} events are out of timestamp order: sort the log.")


def _format_label(candidate: "CandidateResult") -> str:
    settings = dict(candidate.settings)
    name = settings.pop("estimator", candidate.method)
    return "  ".join([name, *(f"{key}={_format_value(value)}" for key, value in settings.items())])
