"""`streamrank send`: produces a file's events to the input topic."""

import time
from functools import partial
from typing import TYPE_CHECKING

import click

from streamrank.cli.flags import add_settings
from streamrank.cli.inputs import add_file_input, show_progress
from streamrank.common.text import format_count
from streamrank.config.read_options import ReadRequirements
from streamrank.config.settings import Settings

if TYPE_CHECKING:
    from streamrank.files.sources import InputReader


@click.command()
@partial(add_file_input, use_inputs=False)
@add_settings("bootstrap_servers", "topic", "kafka", "features")
def send(source: "InputReader", settings: Settings) -> None:
    """Send a file's events to the input topic.

    FILE is any input that `fit` reads. A table is validated completely before any of it is sent.
    Each line of JSON events is sent unchanged as one record: the service validates it, and writes
    an invalid one to the dead-letter topic. A table's feature columns are sent if --features names
    them.
    """
    from streamrank.kafka.client import Connection, send_values

    servers, topic = settings.get_required("bootstrap_servers"), settings.get_required("topic")
    with show_progress(source, "Checking"):
        needed = ReadRequirements.from_models([settings.model, *settings.boards.values()])
        records = source.read_records(time.time(), needed.features, needed.required_features)
    with show_progress(source, "Sending"):
        record_count = send_values(Connection(servers, settings.service.kafka), topic, records)
    click.echo(f"Sent {format_count(record_count, 'record')} to {topic}.")
