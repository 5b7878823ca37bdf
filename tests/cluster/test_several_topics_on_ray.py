"""Ray workers replay several topics, add a mapped topic, and apply `--start-at`."""

import subprocess
import time

import orjson

from streamrank.kafka.client import Connection, create_topics, list_topics
from tests.cluster.test_on_ray import build_run_command, run_successfully
from tests.kafka import peer
from tests.service.instances import encode_pair, wait_until
from tests.service.test_several_topics import read_comparisons

MAPPING = 'columns = { winner = "result.won", loser = "result.lost" }'


def test_workers_replay_two_topics_and_add_a_third(broker, topic, tmp_path, ray_address):
    second, third = f"{topic}-second", f"{topic}-mapped"
    create_topics(Connection(broker), {topic: {}, second: {}, third: {}}, partitions=2)
    tables = [f'[[inputs]]\ntopic = "{name}"\n' for name in (topic, second, third)]
    config = tmp_path / "config.toml"
    producer, start_ms = peer.create_producer(broker), int(time.time() - 60) * 1000
    for partition in (0, 1):
        producer.produce(topic, encode_pair("a", "c"), partition=partition)
        producer.produce(second, encode_pair("a", "d"), partition=partition)
        for loser, timestamp_ms in (("e", start_ms), ("old", start_ms - 1)):
            value = orjson.dumps({"result": {"won": "a", "lost": loser}})
            producer.produce(third, value, partition=partition, timestamp=timestamp_ms)
    peer.flush_producer(producer, topic)
    command = build_run_command(broker, topic, topic, tmp_path, ray_address, 2, "--config", config)

    def has_published_two_topics():
        has_output = f"{topic}.snapshots" in list_topics(Connection(broker))
        return has_output and read_comparisons(broker, topic).get("a") == 4

    config.write_text("".join(tables[:2]))
    with subprocess.Popen([*command, "--checkpoint-interval", "1h"]) as process:
        try:
            wait_until(lambda: process.poll() is not None or has_published_two_topics())
        finally:
            process.kill()
    config.write_text("".join(tables) + MAPPING)
    run_successfully([*command, "--start-at", str(start_ms), "--exit-at-end"])

    assert read_comparisons(broker, topic) == {"a": 6, "c": 2, "d": 2, "e": 2}
