"""The FILE argument, the flags for reading it, and the progress bar."""

import functools
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, get_args

import click

from streamrank.cli.flags import INPUT_FLAGS, MAPPING_KEYS, Callback
from streamrank.cli.terminal import escape_controls
from streamrank.config.input_options import build_inputs
from streamrank.config.read_options import DateForm, FileOptions
from streamrank.config.sources import read_config_file

if TYPE_CHECKING:
    from streamrank.files.sources import InputReader

_PROGRESS_DELAY_SECONDS = 1.5  # shorter jobs show no progress bar


_PLACES_FROM_HELP = "The rank of the winner. With 1, a rank of 0 or less marks a non-finisher."
_BYE_HELP = "Skip games against this placeholder; '' for none.  [default: bye]"
_DATE_FORMS = click.Choice(get_args(DateForm))
_INPUT_PATH = click.Path(allow_dash=True)
_FLAGS = (
    click.argument("files", nargs=-1, required=True, metavar="FILE...", type=_INPUT_PATH),
    *(INPUT_FLAGS[key] for key in MAPPING_KEYS),
    click.option("--places-from", type=click.IntRange(0, 1), metavar="0|1", help=_PLACES_FROM_HELP),
    click.option("--bye", default=FileOptions().bye, metavar="NAME", help=_BYE_HELP),
    click.option("--dates", type=_DATE_FORMS, help="Format of ambiguous dates."),
    click.option("--decimal", type=click.Choice(["point", "comma"]), help="Decimal separator."),
    click.option("--encoding", metavar="NAME", help="Such as cp1252.  [default: UTF-8 or UTF-16]"),
    click.option("--sheet", metavar="NAME", help="The workbook sheet to read."),
    click.option("--dedupe", is_flag=True, help="Count table rows that share an id once."),
    click.option("--skip-invalid", is_flag=True, help="Skip invalid rows, and count them."),
)


def add_file_input(command: Callback, use_inputs: bool = True) -> Callback:
    """Add FILE, the flags for reading it, and the argument `source` to `command`.

    With `use_inputs`, the mappings in the --config file apply to FILE.
    """

    @functools.wraps(command)
    def run_with_source(files: tuple[str, ...], **arguments: Any) -> None:
        from streamrank.files.sources import InputReader

        values = {key: arguments.pop(key) for key in FileOptions.model_fields if key in arguments}
        if use_inputs and (config := arguments.get("config")):
            values["inputs"] = build_inputs(read_config_file(config), [])  # Settings reports errors
        options = FileOptions.from_values(**values)
        paths = files if len(files) > 1 else files[0]
        with _raise_gc_threshold(), InputReader(paths, options) as source:
            try:
                command(source=source, **arguments)
            finally:
                if source.columns:
                    click.echo(escape_controls(f"Columns: {source.columns}."), err=True)
                for note in source.skipped.format_notes():
                    click.echo(escape_controls(note), err=True)

    for flag in reversed(_FLAGS):
        flag(run_with_source)
    return run_with_source


@contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    """Raise the GC threshold: scanning numba's modules takes a third of a small job."""
    previous_threshold = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*previous_threshold)


@contextmanager
def show_progress(
    source: "InputReader", label: str, final_label: str = "Solving"
) -> Iterator[None]:
    """On a terminal, show a progress bar with `label`, then `final_label` after the last read."""
    finished = threading.Event()

    def draw_bar() -> None:
        if finished.wait(_PROGRESS_DELAY_SECONDS):
            return
        from rich.console import Console
        from rich.progress import Progress, TimeElapsedColumn

        columns = *Progress.get_default_columns()[:3], TimeElapsedColumn()
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            bar.add_task(label, total=None)
            while not finished.wait(0.1):
                fraction = None if source.progress.is_done else source.progress.get_fraction()
                (task,) = bar.tasks
                task.description = final_label if source.progress.is_done else label
                task.total = None if fraction is None else 1
                task.completed = min(fraction or 0, 0.999)

    thread = threading.Thread(target=draw_bar if sys.stderr.isatty() else None, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
