"""The commands on a real Ray cluster of two nodes, and a real broker."""

import csv
import gzip
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from itertools import pairwise

import orjson
import psutil
import pytest

import streamrank
from streamrank.kafka.client import Connection, create_topics
from tests.kafka import peer
from tests.oracle import get_scores_by_item
from tests.pairwise_support import assert_same_fit, generate_events, solve_pairwise
from tests.pipeline.driver import generate_games

COMMAND = [sys.executable, "-m", "streamrank"]


@pytest.fixture(scope="module")
def tennis(data):
    return gzip.decompress((data / "tennis.jsonl.gz").read_bytes()).splitlines()


@pytest.fixture(scope="module")
def expected_scores(data):
    """The single-process scores, by estimator."""
    path = data / "tennis.jsonl.gz"
    return {
        name: get_scores_by_item(streamrank.fit(path, estimator=name, with_se=False))
        for name in ("asr", "asr-mle")
    }


@pytest.fixture(scope="module")
def tennis_topic(broker, tennis):
    topic = f"test-{uuid.uuid4().hex[:12]}"
    create_topics(Connection(broker), {topic: {}}, partitions=6)
    peer.produce_values(broker, topic, tennis, compression_type="lz4")
    return topic


def build_run_command(broker, topic, output, directory, ray_address, workers, *flags):
    command = [*COMMAND, "run", "-b", broker, "-t", topic, "--state-dir", directory, "--http=off"]
    command += [f"--{kind}-topic={output}.{kind}" for kind in ("snapshots", "weights", "dead")]
    return [*command, "--ray", ray_address, "--workers", str(workers), *flags]


def run_successfully(command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result


def read_latest_snapshot(broker, topic):
    with streamrank.SnapshotReader(broker, topic) as reader:
        return reader.latest(timeout=60)


@pytest.mark.parametrize(("workers", "estimator"), [(1, "asr-mle"), (2, "asr"), (4, "asr-mle")])
def test_tennis_matches_one_process(
    broker, tennis_topic, topic, tmp_path, ray_address, expected_scores, workers, estimator
):
    command = build_run_command(broker, tennis_topic, topic, tmp_path, ray_address, workers)
    run_successfully([*command, "--exit-at-end", "--estimator", estimator, "--se-share=0"])
    snapshot = read_latest_snapshot(broker, topic)
    assert snapshot.events == sum(snapshot.offsets[tennis_topic].values()) == 912_526
    assert snapshot.convergence.converged
    assert get_scores_by_item(snapshot) == pytest.approx(expected_scores[estimator], abs=1e-5)


def generate_noisy_records(tennis):
    """Yield tennis records with ids, mixed with duplicates, retractions and invalid JSON."""
    for first in range(0, len(tennis), 500):
        games = enumerate(tennis[first : first + 500], first)
        record = b"[" + b",".join(b'{"id":%d,%s' % (n, line[1:]) for n, line in games) + b"]"
        yield record
        if first % 10_000 == 0:
            loser = orjson.loads(tennis[first])["winner"]
            retracted = {"winner": f"retracted {first}", "loser": loser}
            yield from (record, b"broken %d" % first, orjson.dumps(retracted))
            yield orjson.dumps(retracted | {"retract": True})


def test_events_are_counted_exactly_once_after_a_worker_kill_and_state_directory_loss(
    broker, topic, tmp_path, ray_address, tennis, expected_scores
):
    records, directory = list(generate_noisy_records(tennis)), tmp_path / "state"
    invalid_records = [record for record in records if record.startswith(b"broken")]
    create_topics(Connection(broker), {topic: {}}, partitions=3)
    producer = peer.create_producer(broker, compression_type="lz4")

    def produce_fraction(start, end):
        for index in range(int(start * len(records)), int(end * len(records))):
            producer.produce(topic, records[index], partition=index % 3)
        peer.flush_producer(producer, topic)

    def wait_for_events(count):
        for snapshot in reader:
            if snapshot.events >= count:
                return

    produce_fraction(0, 0.3)
    command = build_run_command(
        broker, topic, topic, directory, ray_address, 2, "--checkpoint-interval=1"
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
        try:
            pattern = re.compile(r"worker \d is process (\d+)")
            lines = (match for line in service.stderr if (match := pattern.search(line)))
            workers = [psutil.Process(int(next(lines)[1])) for _ in range(2)]
            assert workers[0].ppid() != workers[1].ppid(), "expected the workers on different nodes"
            with streamrank.SnapshotReader(broker, topic) as reader:
                wait_for_events(200_000)
                produce_fraction(0.3, 0.6)
                wait_for_events(400_000)
                produce_fraction(0.6, 0.9)
                os.kill(workers[1].pid, signal.SIGKILL)
                produce_fraction(0.9, 0.95)
                assert int(next(lines)[1]) not in [worker.pid for worker in workers]
                wait_for_events(0.94 * len(tennis))
            service.terminate()
            assert service.wait(120) == 0, service.stderr.read()
        finally:
            service.kill()

    produce_fraction(0.95, 1)
    shutil.rmtree(directory)
    run_successfully(
        build_run_command(broker, topic, topic, directory, ray_address, 3, "--exit-at-end")
    )

    snapshot = read_latest_snapshot(broker, topic)
    assert (snapshot.se > 0).all()
    assert snapshot.events == len(tennis) + 2 * len(invalid_records)
    assert snapshot.convergence.converged
    assert get_scores_by_item(snapshot) == pytest.approx(expected_scores["asr-mle"], abs=1e-5)
    dead_letters = [message.value() for message in peer.consume_messages(broker, f"{topic}.dead")]
    assert sorted(dead_letters) == sorted(invalid_records)
    messages = peer.consume_messages(broker, f"{topic}.snapshots")
    published = [orjson.loads(message.value()) for message in messages]
    for before, after in pairwise(published):
        assert before["version"] < after["version"]
        assert before["events"] <= after["events"]


def build_fit_command(path, ray, *flags):
    return [*COMMAND, "fit", path, "--format", "json", "--ray", ray, *flags]


def test_fit_matches_one_process_on_a_table(data, ray_address):
    path = data / "llmfao.csv"
    result = run_successfully(build_fit_command(path, ray_address, "--workers", "2"))
    rows, expected = orjson.loads(result.stdout)["items"], streamrank.fit(path)
    assert {row["item"]: row["score"] for row in rows} == pytest.approx(
        get_scores_by_item(expected), abs=1e-5
    )
    assert [row["se"] for row in rows] == pytest.approx(
        [expected[row["item"]].se for row in rows], rel=1e-3
    )


def test_fit_writes_a_trace_row_for_each_iteration(tmp_path, ray_address):
    path, trace_path = tmp_path / "games.jsonl", tmp_path / "trace.csv"
    events = generate_games(300, 20, board="a") + generate_games(30, 3, board="b")
    path.write_bytes(b"\n".join(map(orjson.dumps, events)))
    result = run_successfully(
        build_fit_command(path, ray_address, "--workers", "1", "--trace", trace_path)
    )
    rows = list(csv.DictReader(trace_path.read_text().splitlines()))
    snapshots = list(map(orjson.loads, result.stdout.splitlines()))
    assert [snapshot["board"] for snapshot in snapshots] == ["a", "b"]
    for snapshot in snapshots:
        trace = [row for row in rows if row["board"] == snapshot["board"]]
        iteration_count = snapshot["convergence"]["iterations"]
        assert [int(row["iteration"]) for row in trace] == list(range(1, iteration_count + 1))
        assert float(trace[-1]["error"]) <= 1e-6 < float(trace[0]["error"])


def test_a_local_cluster_uses_loopback_preserves_file_order_and_stops_after_the_fit(tmp_path):
    """Blocks of lines are assigned round-robin, so one item's marks reach both workers."""
    path, block = tmp_path / "games.jsonl", b'{"winner":"a","loser":"b"}\n' * 40_000
    marks = [
        b'{"item":"%s","hidden":%s}\n' % (i, h) for i in (b"a", b"b") for h in (b"true", b"false")
    ]
    path.write_bytes(block.join([marks[0], marks[3], marks[1], b"broken\n" + marks[2], b""]))
    command = build_fit_command(path, "local", "--skip-invalid")
    processes, addresses = set(), set()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as fit:
        parent = psutil.Process(fit.pid)
        while fit.poll() is None:
            with suppress(psutil.Error):
                for process in [parent, *parent.children(recursive=True)]:
                    processes.add(process)
                    for socket in process.net_connections():
                        addresses.update(end.ip for end in (socket.laddr, socket.raddr) if end)
                    assert "dashboard.py" not in " ".join(process.cmdline())
            time.sleep(0.2)
        output, stderr = fit.communicate()
    assert fit.returncode == 0, stderr
    assert [row["item"] for row in orjson.loads(output)["items"]] == ["a"]
    assert b"Skipped 1 invalid event" in stderr
    assert b"line 120004" in stderr
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    _, alive = psutil.wait_procs(processes, 60)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_workers_convert_to_the_pairwise_likelihood_together(broker, tmp_path, ray_address):
    events, topic = generate_events(2, no_choice=True), f"test-{uuid.uuid4().hex[:12]}"
    create_topics(Connection(broker), {topic: {}}, partitions=2)
    producer = peer.create_producer(broker)
    for index, event in enumerate(events):  # only the worker of partition 0 exceeds the limit
        producer.produce(topic, orjson.dumps(event), partition=int(index < 16))
    peer.flush_producer(producer, topic)
    flags = "--no-choice", "--max-set-members=3000", "--exit-at-end"
    run_successfully(build_run_command(broker, topic, topic, tmp_path, ray_address, 2, *flags))
    with streamrank.SnapshotReader(broker, topic) as reader:
        assert_same_fit(reader.latest(timeout=60), solve_pairwise(events, no_choice=True), 1e-4)
