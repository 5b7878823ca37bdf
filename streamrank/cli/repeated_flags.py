"""Rejects a single-value flag that is repeated with different values: click would keep the last."""

from collections.abc import Sequence
from copy import copy

import click


def reject_conflicting_flags(command: click.Command, arguments: Sequence[str]) -> None:
    """Raise UsageError on a conflict. The message omits the values, which may be secrets."""
    options = [
        copy(parameter)
        for parameter in command.params
        if isinstance(parameter, click.Option) and not parameter.multiple and not parameter.count
    ]
    names = {option.name for option in options}
    other_parameters = [parameter for parameter in command.params if parameter.name not in names]
    for option in options:
        option.multiple = True
    collector = click.Command(command.name, params=[*options, *other_parameters])
    context = click.Context(collector, resilient_parsing=True)  # the real parse reports errors
    values, _, _ = collector.make_parser(context).parse_args(list(arguments))
    for option in options:
        occurrences = values.get(option.name or "")
        if isinstance(occurrences, list) and len(set(occurrences)) > 1:
            flag = "/".join((*option.opts, *option.secondary_opts))
            raise click.UsageError(f"{flag} takes one value, but was given different values")
