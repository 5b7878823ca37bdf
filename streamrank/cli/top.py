"""`streamrank top`: prints the latest published ranking."""

import click

from streamrank.cli.flags import add_settings
from streamrank.cli.output import RankingOutput, add_ranking_output
from streamrank.config.settings import Settings


@click.command()
@add_ranking_output
@click.option("--board", metavar="NAME", help="Show only this board.")
@click.option(
    "--timeout",
    type=click.FloatRange(0),
    default=10.0,
    show_default=True,
    metavar="SECONDS",
    help="Maximum wait for the first snapshot.",
)
@add_settings("bootstrap_servers", "topic", "weights_topic", "kafka", "order")
def top(output: RankingOutput, board: str | None, timeout: float, settings: Settings) -> None:
    """Show the ranking that the service last published."""
    from streamrank.kafka.reader import SnapshotReader

    servers, topic = settings.get_required("bootstrap_servers"), settings.get_required("topic")
    service = settings.service
    reader = SnapshotReader(servers, topic, service.kafka, weights_topic=service.weights_topic)
    with reader:
        if board is not None:
            snapshots = [reader.latest(board, timeout)]
        else:
            snapshots = sorted(reader.poll(timeout), key=lambda snapshot: snapshot.board)
        # If there are no snapshots, `latest` raises an error that names what is missing.
        output.write_rankings(snapshots or [reader.latest(timeout=0)], settings.task.order)
