"""The whole service's CPU time for a backlog of invalid records, compared with valid ones."""

import tempfile
from functools import partial

import click

from benchmarks.backlogs import Backlog
from benchmarks.drain import drain_with_service, time_consumer
from benchmarks.topics import wait_for_end_offset
from tests.broker import provide_broker
from tests.service.instances import run_to_end


class InvalidBacklog(Backlog):
    """Games without a loser."""

    def generate_events(self):
        for event in super().generate_events():
            yield {"winner": event["winner"], "other": event["loser"]}


class MostlyValidBacklog(Backlog):
    """Games of which one in 1,000 is cut off, or is otherwise malformed JSON."""

    def generate_records(self):
        for index, record in enumerate(super().generate_records()):
            if index % 1000 == 0:
                record = record[:-5] if index % 2000 else record.replace(b":", b";")
            yield record


def reject_with_service(broker, topic, backlog, interval=1):
    with tempfile.TemporaryDirectory() as directory:
        run_to_end(broker, topic, directory)
    return lambda: wait_for_end_offset(broker, f"{topic}.dead", backlog.events // interval)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--events", default=1_000_000)
def main(events):
    cases = {
        "warm-up": (Backlog(10_000, 5000), drain_with_service),
        "warm-up of dead letters": (InvalidBacklog(1000, 5000), reject_with_service),
        "valid": (Backlog(events, 5000), drain_with_service),
        "invalid": (InvalidBacklog(events, 5000), reject_with_service),
        "mostly valid": (
            MostlyValidBacklog(events, 5000),
            partial(reject_with_service, interval=1000),
        ),
    }
    cpu_seconds = {}
    with provide_broker() as broker:
        for name, (backlog, run_consumer) in cases.items():
            with backlog.produce_topic(broker, 200, "none") as topic:
                _, cpu_seconds[name] = time_consumer(run_consumer, broker, topic, backlog)
    valid, invalid = cpu_seconds["valid"], cpu_seconds["invalid"]
    print(f"CPU seconds: valid {valid:.2f}, invalid {invalid:.2f}, ratio {invalid / valid:.1f}")
    print(f"with 0.1% malformed records: ratio {cpu_seconds['mostly valid'] / valid:.2f}")


if __name__ == "__main__":
    main()
