"""The peak resident memory of a real process stays under --max-memory, for any input."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import orjson
import pytest

from streamrank.config.model_options import ModelOptions
from streamrank.kafka.client import Connection, create_topics
from streamrank.warmup import warm_up_kernels
from tests.kafka import peer
from tests.service.instances import ServiceInstance, encode_pair, read_dead_letters, wait_until

LIMIT_MIB = 512
# With set_prior a ranking is stored as sets, so a small input needs much memory.
FLAGS = ["--checkpoint-interval", "0.2", "--copy-interval", "0.2", "--set-prior", "0.1"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads VmHWM from procfs")


@pytest.fixture(scope="module", autouse=True)
def compile_kernels():
    """Compilation in the measured process would count towards its peak."""
    warm_up_kernels(ModelOptions.from_values(set_prior=0.1))


def create_rankings(ranking_count, item_count):
    rng = np.random.default_rng(0)
    return [{"ranking": rng.permutation(1000)[:item_count].tolist()} for _ in range(ranking_count)]


def assert_peak_within(process, limit_mib):
    status = Path(f"/proc/{process.pid}/status").read_text()
    if "VmHWM:" in status:  # absent once the process has exited
        assert int(status.split("VmHWM:")[1].split()[0]) <= limit_mib << 10


def wait_within_limit(process, condition, limit_mib=LIMIT_MIB):
    wait_until(lambda: assert_peak_within(process, limit_mib) or condition())


@pytest.mark.parametrize("shape", ["rankings", "new items"])
def test_file_input_pauses_and_saves_under_the_limit(shape, tmp_path):
    lines = [[0] * 490_000, create_rankings(350, 700)]
    if shape == "rankings":
        lines += create_rankings(2000, 200)
    else:
        starts = range(0, 600_000, 10_000)
        lines += [[{"winner": n, "loser": -n} for n in range(s + 1, s + 10_001)] for s in starts]
    path, log, state_dir = tmp_path / "events.jsonl", tmp_path / "log", tmp_path / "state"
    path.write_bytes(b"\n".join(map(orjson.dumps, lines)))
    command = [sys.executable, "-m", "streamrank", "run", "--http", "off", "--input", path, *FLAGS]
    command += ["--state-dir", state_dir, "--max-memory", f"{LIMIT_MIB}MiB"]
    with log.open("w") as stderr:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr)
    try:
        wait_within_limit(process, lambda: "reading is paused" in log.read_text())
        process.terminate()
        wait_within_limit(process, lambda: process.poll() is not None)
    finally:
        process.kill()
    assert process.returncode == 0
    assert len((state_dir / "dead.jsonl").read_bytes().splitlines()) == 2
    with np.load(state_dir / "checkpoint.npz") as checkpoint:
        assert checkpoint["arrays/board_events"].sum() > 0


def test_a_leader_and_a_replay_pause_and_stop_under_their_limits(broker, topic, tmp_path):
    rankings = list(map(orjson.dumps, create_rankings(2000, 200)))
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    values = [orjson.dumps([0] * 490_000), encode_pair("a", "b"), *rankings]
    peer.produce_values(broker, topic, values)
    flags = ["--set-prior", "0.1", "--checkpoint-interval", "1h", "--max-memory"]
    with ServiceInstance(broker, topic, tmp_path / "leader", *flags, "800MiB") as leader:
        wait_within_limit(leader.process, lambda: leader.scrape_metrics().get("memory_paused"), 800)
        wait_until(
            lambda: (m := leader.scrape_metrics())["records_total"] + m["lag_records"] == 2002
        )

        def is_published():
            snapshots = peer.consume_messages(broker, f"{topic}.snapshots")
            return snapshots and orjson.loads(snapshots[-1].value())["events"] >= event_count

        event_count = leader.scrape_metrics()["events_total"]
        wait_within_limit(leader.process, is_published, 800)
        with ServiceInstance(broker, topic, tmp_path / "standby", *flags, "450MiB") as standby:
            wait_within_limit(
                standby.process, lambda: standby.scrape_metrics().get("memory_paused"), 450
            )
            assert 0 < standby.scrape_metrics()["events_total"] < event_count
            assert not standby.scrape_metrics()["ready"]
        leader.process.terminate()  # a clean stop writes a checkpoint and a copy at once
        wait_within_limit(leader.process, lambda: leader.process.poll() is not None, 800)
        assert leader.process.returncode == 0
    assert read_dead_letters(broker, topic) == [(0, 0)]
