"""`streamrank check`: validates the service's configuration without starting it."""

import click

from streamrank.cli.flags import SERVICE_OPTIONS, add_count_flag, add_settings
from streamrank.cli.terminal import escape_controls
from streamrank.config.settings import Settings

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


@click.command()
@add_count_flag("--sample", text="Show how the newest N records of each input are read.")
@add_settings(*SERVICE_OPTIONS)
def check(settings: Settings, sample: int | None) -> None:
    """Check the options, connection, topics and checkpoint.

    Takes the same options as `run`. It is read-only, so it is safe while the service is running.
    The exit status is 1 if there is an error, otherwise 0, even with warnings.
    """
    from streamrank.service import checks

    has_error = False
    for finding in checks.run_checks(settings, sample):
        level = click.style(f"{finding.level:8}", fg=_COLOURS[finding.level])
        click.echo(f"{level}{finding.subject:17}{escape_controls(finding.text)}")
        has_error |= finding.level == "error"
    if has_error:
        raise SystemExit(1)
