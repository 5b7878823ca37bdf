"""Kafka backlog throughput for slates that are read through `shown[].sku`, and for unmapped ones.

Both kinds of records have the same size. Timing and checks are those of the drain benchmark.
"""

from contextlib import ExitStack

import click

from benchmarks.backlogs import MappedSlateBacklog, PaddedSlateBacklog
from benchmarks.drain import drain_with_service, print_report, time_consumer
from tests.broker import provide_broker


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--events", default=1_000_000)
@click.option("--items", default=25_000)
@click.option("--rounds", default=3, help="Number of runs of each kind, after one warm-up run.")
def main(events, items, rounds):
    types = {"mapped, shown[].sku": MappedSlateBacklog, "unmapped": PaddedSlateBacklog}
    backlogs = {name: backlog_type(events, items, 0, 4) for name, backlog_type in types.items()}
    with provide_broker() as broker, ExitStack() as stack:
        topics = {
            name: stack.enter_context(backlog.produce_topic(broker, 200, "none"))
            for name, backlog in backlogs.items()
        }
        runs = {name: [] for name in backlogs}
        for _ in range(rounds + 1):
            for name, backlog in backlogs.items():
                runs[name].append(time_consumer(drain_with_service, broker, topics[name], backlog))
    print_report({name: times[1:] for name, times in runs.items()}, events)


if __name__ == "__main__":
    main()
