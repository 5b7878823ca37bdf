"""`streamrank demo`: runs the service on a simulated stream with a known ranking."""

import math

import click

from streamrank.cli.flags import add_settings
from streamrank.config.model_options import ModelOptions
from streamrank.config.settings import Settings

_DEFAULT_SECONDS = 20.0
_POSITIVE_NUMBER = click.FloatRange(0, math.inf, min_open=True, max_open=True)
_SECONDS_HELP = "Duration, excluding start-up.  [default: 20, or while the live page is open]"
_SERVERS_HELP = "Send the events through this broker, on temporary topics."
_ITEMS_HELP = "Number of items.  [default: 200]"


@click.command()
@click.option("--seconds", type=_POSITIVE_NUMBER, metavar="N", help=_SECONDS_HELP)
@click.option("-b", "--bootstrap-servers", "servers", metavar="HOST:PORT", help=_SERVERS_HELP)
@click.option("--items", type=click.IntRange(10, 10**6), default=200, metavar="N", help=_ITEMS_HELP)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Random seed.")
@add_settings("http", "http_token_file", "kafka", ModelOptions)
def demo(
    seconds: float | None, servers: str | None, items: int, seed: int, settings: Settings
) -> None:
    """Run the service on a simulated stream. Requires no broker.

    The event rate increases from 2,000 per second to this machine's maximum. The live page has a
    second board, whose true scores drift.
    """
    from streamrank.cli.demo.display import show_demo
    from streamrank.cli.demo.simulation import Simulation
    from streamrank.cli.demo.stream import DemoRunner
    from streamrank.service.web_server import serve_http

    if seconds and math.isnan(seconds):
        raise click.BadParameter("must be a number", param_hint="--seconds")
    settings.validate_for_service()
    duration = seconds or _DEFAULT_SECONDS
    runner = DemoRunner(Simulation(items, seed), duration, extend_while_viewed=seconds is None)
    with serve_http(settings, runner.status) as runner.web_server, show_demo(runner):
        runner.run(settings, servers)
