"""The `streamrank` command. Each subcommand is a module that defers its expensive imports."""

import atexit
import gc
import os
from importlib import import_module
from typing import Any

import click

from streamrank.cli.repeated_flags import reject_conflicting_flags
from streamrank.cli.shutdown import skip_unsafe_finalization
from streamrank.cli.terminal import escape_controls
from streamrank.common.errors import StreamrankError

# The dense matrices are small: more BLAS threads would only busy-wait and slow ingestion.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# At exit, the garbage collector would spend 0.1 s traversing numba's objects.
atexit.register(gc.freeze)

COMMANDS = ("check", "demo", "diagnose", "evaluate", "fit", "replay-dead", "run", "send", "top")


class _LazyCommandGroup(click.Group):
    """Imports only the requested command, and prints a StreamrankError without a traceback."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args or "args" in kwargs:  # called by another program, which owns the process
            return self.main(*args, **kwargs)
        with skip_unsafe_finalization():
            return self.main(**kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        module = import_module(".demo.command" if name == "demo" else f".{name}", __name__)
        command: click.Command = getattr(module, name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            reject_conflicting_flags(command, arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StreamrankError as error:
            lines = map(escape_controls, str(error).split("\n"))
            raise click.ClickException("\n       ".join(lines)) from None


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="streamrank", prog_name="streamrank")
def main() -> None:
    """Exact rankings from a stream of comparisons. Start with `streamrank demo`."""
