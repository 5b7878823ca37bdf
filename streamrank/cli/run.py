"""`streamrank run`: starts the service."""

import click

from streamrank.cli.flags import SERVICE_OPTIONS, add_settings
from streamrank.common.errors import OptionError
from streamrank.config.settings import Settings
from streamrank.monitoring.logs import configure_logging


@click.command()
@add_settings(*SERVICE_OPTIONS)
def run(settings: Settings) -> None:
    """Rank events continuously from a Kafka topic or a growing file.

    With -b and -t, snapshots go to TOPIC.snapshots and TOPIC.weights, and invalid records to
    TOPIC.dead. With --input, snapshots go to standard output. SIGTERM or Ctrl-C stops it cleanly;
    a second Ctrl-C stops it immediately.
    """
    options = settings.service
    if options.input and options.topic:
        raise OptionError("pass either --input or --topic (--topic none unsets a configured one)")
    if not options.input and not options.topic:
        raise OptionError("no input is set: pass -b HOST:PORT and -t TOPIC, or --input FILE")
    if options.input and options.start_at is not None:
        raise OptionError("--start-at needs record timestamps, which --input FILE does not have")
    with configure_logging(options.log_format, options.log_level):
        if settings.cluster.ray:
            from streamrank.service.cluster_stream import serve_on_ray

            serve_on_ray(settings)
        elif options.input:
            from streamrank.service.file_stream import serve_file

            serve_file(settings, options.input)
        else:
            from streamrank.service.kafka_stream import create_kafka_stream
            from streamrank.service.runner import run_service

            run_service(settings, create_kafka_stream(settings))
