"""Generates flags from the option declarations, and passes validated settings to a command."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from streamrank.config.cluster_options import ClusterOptions
from streamrank.config.input_options import FEATURE_PREFIX, ROLES, GameOutcome, RecordFormat
from streamrank.config.model_options import ModelOptions, OptionGroup, StoreOptions
from streamrank.config.service_options import ServiceOptions
from streamrank.config.settings import FIELDS, TABLES, Settings
from streamrank.config.sources import PREFIX
from streamrank.config.task_options import TaskOptions

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]

OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)

_SERVICE_GROUPS = (ServiceOptions, ModelOptions, StoreOptions, TaskOptions, ClusterOptions)
MAPPING_KEYS = ("columns", "where", "outcomes", "winner_is")
SERVICE_OPTIONS: tuple[type[OptionGroup] | str, ...] = (
    *(*_SERVICE_GROUPS, "http_token_file", *MAPPING_KEYS, "format"),
)

_SHORT_FLAGS = {"bootstrap_servers": "-b", "topic": "-t", "kafka": "-X"}
_METAVARS = {
    "bootstrap_servers": "HOST:PORT",
    "backfill": "PATH",
    "features": "NAME,...",
    "half_life": "DURATION|auto",
    "join_window": "DURATION",
    "schema_registry_url": "URL",
    "start_at": "TIME",
    "http": "HOST:PORT",
    "http_token_file": "FILE",
    "input": "FILE",
    "prior": "NUMBER|auto",
    "state_dir": "DIR",
}


def add_settings(*options: type[OptionGroup] | str, import_numba: bool = True) -> Decorator:
    """Add `--config`, a flag for each of `options` (a group or a key), and a `settings` argument.

    Reporting compilation needs numba. A command that defers that import sets `import_numba=False`.
    """
    text = f"A TOML file of options. Flags override {PREFIX}* variables, which override the file."
    path, variable = click.Path(path_type=Path), f"{PREFIX}CONFIG"
    config_flag = click.option("--config", type=path, metavar="FILE", envvar=variable, help=text)
    keys: list[str] = []
    for option in options:
        keys += [option] if isinstance(option, str) else option.model_fields

    def decorate_command(command: Callback) -> Callback:
        @functools.wraps(command)
        def run_with_settings(config: Path | None, **arguments: Any) -> None:
            context = click.get_current_context()
            flags = {key: arguments.pop(key) for key in keys}
            for key in keys:
                if context.get_parameter_source(key) is not ParameterSource.COMMANDLINE:
                    del flags[key]
            settings = Settings.from_sources(flags, os.environ, config)
            # Only the commands that rank import numba.
            if import_numba and ModelOptions in options:
                from streamrank.cli.compiling import announce_compiling

                context.with_resource(announce_compiling())
            command(settings=settings, **arguments)

        for key in reversed(keys):
            (INPUT_FLAGS.get(key) or _create_flag(key))(run_with_settings)
        return config_flag(run_with_settings)

    return decorate_command


def add_count_flag(*names: str, text: str, minimum: int = 1, metavar: str = "N") -> Decorator:
    """Add an optional integer flag whose help is `text`."""
    return click.option(*names, type=click.IntRange(minimum), metavar=metavar, help=text)


def add_list_flag(*names: str, parse: Callable[..., Any], metavar: str, text: str) -> Decorator:
    """Add a repeatable flag. `parse` is the click callback that converts its values."""
    return click.option(*names, multiple=True, callback=parse, metavar=metavar, help=text)


def add_format_flag(formats: list[str], description: str) -> Decorator:
    """Add `--format` as the argument `output_format`. The first of `formats` is the default."""
    text, choice = f"{description}  [default: {formats[0]}]", click.Choice(formats)
    return click.option("--format", "output_format", type=choice, default=formats[0], help=text)


def _create_flag(key: str) -> Decorator:
    """Create the flag for `key`. Its text is not parsed, so all sources are validated alike."""
    info = FIELDS[key]
    name, description = key.replace("_", "-"), info.description or ""
    names = [*([_SHORT_FLAGS[key]] if key in _SHORT_FLAGS else []), f"--{name}", key]
    if key in TABLES:
        return add_list_flag(*names, parse=_parse_entries, metavar="KEY=VALUE", text=description)
    if info.annotation is bool:
        opposite = name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"
        return click.option(f"--{name}/--{opposite}", key, default=info.default, help=description)
    if (default := info.get_default(call_default_factory=True)) not in (None, ()):
        description += f"  [default: {default}]"
    return click.option(*names, metavar=_get_metavar(key), help=description)


def _get_metavar(key: str) -> str:
    annotation = FIELDS[key].annotation
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    types = {annotation, *get_args(annotation)}
    return _METAVARS.get(key) or ("N" if int in types else "NUMBER" if float in types else "TEXT")


def _parse_entries(_context: object, _flag: object, texts: list[str]) -> dict[str, str]:
    parts = [text.partition("=") for text in texts]
    if not all(key and separator for key, separator, _ in parts):
        raise click.BadParameter("expected KEY=VALUE")  # omits the text, which may be a secret
    if len(parts) > 1:
        from streamrank.kafka.settings import normalize_name

        values: dict[str, str] = {}
        for key, _, value in parts:
            if values.setdefault(normalize_name(key), value) != value:
                raise click.BadParameter(f"{key.strip()} was given different values")
    return {key.strip(): value for key, _, value in parts}


def _parse_columns(_context: object, _flag: object, texts: list[str]) -> dict[str, Any]:
    columns: dict[str, list[str]] = {}
    for role, separator, name in (text.partition("=") for text in texts):
        if not separator:
            raise click.BadParameter("expected ROLE=NAME, such as winner=victor")
        is_feature = (role := role.strip()).startswith(FEATURE_PREFIX)
        columns.setdefault(role if is_feature else role.replace("-", "_"), []).append(name)
    return columns


def _parse_outcomes(_context: object, _flag: object, texts: list[str]) -> dict[str, str]:
    parts = [text.rpartition("=") for text in texts]
    if not all(separator and meaning in _OUTCOMES for _, separator, meaning in parts):
        raise click.BadParameter(f"expected TEXT={'|'.join(_OUTCOMES)}")
    return {text: meaning for text, _, meaning in parts}


def _parse_conditions(_context: object, _flag: object, texts: list[str]) -> dict[str, list[str]]:
    conditions: dict[str, list[str]] = {}
    for path, separator, value in (text.partition("=") for text in texts):
        if not (separator and path.strip()):
            raise click.BadParameter("expected PATH=VALUE, such as type=vote")
        conditions.setdefault(path.strip(), []).append(value)
    return conditions


_OUTCOMES = get_args(GameOutcome)
_WHERE_HELP = "Read only records with this value. Repeat a PATH to accept any of several values."
_FORMAT_HELP = "Record format. auto is JSON, or Schema Registry framing.  [default: auto]"
_COLUMN_HELP = (
    f"Assign a role to a column or a path; ROLE= disables the role. Roles: {', '.join(ROLES)},"
    f" {FEATURE_PREFIX}NAME."
)
_OUTCOME_HELP = f"Map a value of the winner column to an outcome: {', '.join(_OUTCOMES)}."
_WINNER_IS_HELP = "Content of the winner column, for when an item is named tie or left."
INPUT_FLAGS: dict[str, Decorator] = {
    "columns": add_list_flag(
        "-c", "--column", "columns", parse=_parse_columns, metavar="ROLE=NAME", text=_COLUMN_HELP
    ),
    "where": add_list_flag(
        "--where", parse=_parse_conditions, metavar="PATH=VALUE", text=_WHERE_HELP
    ),
    "outcomes": add_list_flag(
        "--outcome", "outcomes", parse=_parse_outcomes, metavar="TEXT=MEANING", text=_OUTCOME_HELP
    ),
    "winner_is": click.option(
        "--winner-is", type=click.Choice(["name", "side"]), help=_WINNER_IS_HELP
    ),
    "format": click.option(
        "--format", type=click.Choice(get_args(RecordFormat)), help=_FORMAT_HELP
    ),
}
