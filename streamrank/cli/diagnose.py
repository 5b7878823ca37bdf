"""`streamrank diagnose`: reports the connectivity of a file's comparison graph."""

import shutil
import textwrap
from typing import TYPE_CHECKING

import click

from streamrank.cli.flags import add_format_flag, add_settings
from streamrank.cli.inputs import add_file_input, show_progress
from streamrank.cli.terminal import escape_controls
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.config.settings import Settings

if TYPE_CHECKING:
    from streamrank.files.sources import InputReader


@click.command()
@add_format_flag(["text", "json"], "json is one object per board per line.")
@click.option("--board", metavar="NAME", help="Diagnose only this board.")
@add_file_input
@add_settings(ModelOptions, StoreOptions)
def diagnose(
    source: "InputReader", output_format: str, board: str | None, settings: Settings
) -> None:
    """Report the weakest cut of a file's comparison graph.

    Also prints its components, degree ratio, spectral gaps, and the paper's error bound.
    """
    import orjson

    from streamrank.batch.diagnose import diagnose_boards
    from streamrank.batch.fit import load_boards, select_boards

    with show_progress(source, "Reading", final_label="Diagnosing"):
        boards = load_boards(source, settings.model, settings.boards, settings.store)
        diagnoses = diagnose_boards(boards, select_boards(boards, board))
    if output_format == "json":
        click.echo(b"\n".join(map(orjson.dumps, diagnoses)))
    else:
        reports = ("\n".join(map(_wrap_line, result.format_lines())) for result in diagnoses)
        click.echo("\n\n".join(reports))


def _wrap_line(line: str) -> str:
    width = max(shutil.get_terminal_size((100, 24)).columns, 40)
    line = escape_controls(line)
    return textwrap.fill(line, width, subsequent_indent="    ", break_on_hyphens=False)
