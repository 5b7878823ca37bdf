"""Kafka backlog throughput of the whole service for mapped JSON, Avro and Protobuf.

Each topic holds the same games. The baseline is unmapped JSON, and the mapped JSON records have
the same size: only their keys differ. The binary records are smaller. Timing and the check of the
scores are those of the drain benchmark, and include fetching and compiling the schema.
"""

import json
import tempfile
import uuid
from contextlib import ExitStack
from functools import partial

import click
import numpy as np
import orjson
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

import streamrank
from benchmarks.backlogs import Backlog
from benchmarks.drain import time_consumer
from benchmarks.topics import create_temporary_topic
from tests.broker import provide_broker
from tests.kafka.peer import produce_values
from tests.registry import provide_registry
from tests.schema_registry.support import (
    build_record_schema,
    compile_message_class,
    encode_avro,
    encode_frame,
)
from tests.service.instances import run_to_end

COLUMNS = {"winner": "victor", "loser": "rival"}
AVRO_SCHEMA = build_record_schema(victor="string", rival="string")
PROTO = 'syntax = "proto3"; message Game { string victor = 1; string rival = 2; }'


def build_cases(registry_url):
    """Return the encoder of a (winner, loser) pair and the service's flags, by case name."""
    with SchemaRegistryClient({"url": registry_url}) as client:
        avro_frame, protobuf_frame = (
            encode_frame(client.register_schema(uuid.uuid4().hex, schema))
            for schema in (Schema(json.dumps(AVRO_SCHEMA), "AVRO"), Schema(PROTO, "PROTOBUF"))
        )
    game_class = compile_message_class(PROTO, "Game")
    flags = {"columns": COLUMNS, "schema_registry_url": registry_url}
    return {
        "unmapped JSON": (lambda a, b: orjson.dumps({"winner": a, "loser": b}), {}),
        "mapped JSON": (lambda a, b: orjson.dumps({"victor": a, "rival": b}), {"columns": COLUMNS}),
        "Avro": (
            lambda a, b: avro_frame + encode_avro("string", a) + encode_avro("string", b),
            flags,
        ),
        "Protobuf": (
            lambda a, b: protobuf_frame + b"\0" + game_class(victor=a, rival=b).SerializeToString(),
            flags,
        ),
    }


def drain_topic(flags, broker, topic, backlog):
    output = f"{topic}.{uuid.uuid4().hex[:8]}"
    topics = {f"{name}_topic": f"{output}.{name}" for name in ("snapshots", "weights", "dead")}
    with tempfile.TemporaryDirectory() as directory:
        run_to_end(broker, topic, directory, **topics, **flags)

    def check_result():
        with streamrank.SnapshotReader(broker, output) as reader:
            snapshot = reader.latest(timeout=60)
        assert snapshot.events == backlog.events
        expected = [backlog.scores[item] for item in snapshot.items]
        assert np.abs(snapshot.scores - expected).max() < 1e-5

    return check_result


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--events", default=4_000_000)
@click.option("--items", default=5_000)
@click.option("--rounds", default=5, help="Number of runs of each format, after one warm-up run.")
def main(events, items, rounds):
    backlog = Backlog(events, items)
    with provide_broker() as broker, provide_registry() as registry_url, ExitStack() as stack:
        runners = {}
        for name, (encode_pair, flags) in build_cases(registry_url).items():
            topic = stack.enter_context(create_temporary_topic(broker, "formats"))
            values = map(encode_pair, backlog.winners, backlog.losers)
            produce_values(broker, topic, values, batch_num_messages=200)
            runners[name] = partial(time_consumer, partial(drain_topic, flags), broker, topic)
        runs = [{name: run(backlog) for name, run in runners.items()} for _ in range(rounds + 1)]
    print(f"{'':16}{'events/s':>12}{'CPU µs/event':>14}   rate relative to the first (min to max)")
    for name in runners:
        wall_seconds, cpu_seconds = np.median([run[name] for run in runs[1:]], axis=0)
        ratios = [run["unmapped JSON"][0] / run[name][0] for run in runs[1:]]
        print(
            f"{name:16}{events / wall_seconds:12,.0f}{cpu_seconds / events * 1e6:14.2f}"
            f"   {np.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
