"""`--backfill` and `--start-at` take effect once, whatever interrupts the service."""

import shutil
import signal
import threading
import time

import pytest

from streamrank.common.errors import OptionError, StreamrankError
from streamrank.files.sources import InputReader
from streamrank.pipeline.roles import Role
from streamrank.service.cluster_stream import serve_on_ray
from tests.kafka import peer
from tests.service.fault_injection import FaultInjectedInstance
from tests.service.instances import (
    create_settings,
    encode_pair,
    get_metric,
    read_snapshots,
    run_in_thread,
    run_to_end,
)
from tests.service.test_several_topics import read_comparisons

pytestmark = pytest.mark.usefixtures("single_partition_topic")


@pytest.fixture
def history(tmp_path):
    directory = tmp_path / "history"
    directory.mkdir()
    (directory / "1.csv").write_text("winner,loser\na,b\na,b\n")
    (directory / "2.jsonl").write_bytes(encode_pair("b", "c"))
    return directory


@pytest.fixture
def blocked_reader(monkeypatch):
    """Block each backfill after its first batch. Yield the events (is_blocked, is_released)."""
    is_blocked, is_released = threading.Event(), threading.Event()
    read_batches = InputReader.read_batches

    def read_and_block(*arguments):
        for batch in read_batches(*arguments):
            yield batch
            is_blocked.set()
            is_released.wait()

    monkeypatch.setattr(InputReader, "read_batches", read_and_block)
    yield is_blocked, is_released
    is_released.set()


def test_a_backfill_counts_once_across_a_stop_a_restart_and_a_lost_disk(
    broker, topic, tmp_path, history, blocked_reader
):
    is_blocked, is_released = blocked_reader
    state_dir = tmp_path / "state"
    peer.produce_values(broker, topic, [encode_pair("a", "d")])
    with run_in_thread(broker, topic, state_dir, backfill=str(history)) as (_, wait):
        wait(is_blocked.is_set)
    assert not list(state_dir.glob("*.npz"))
    assert peer.consume_messages(broker, f"{topic}.state") == []
    is_released.set()

    for live_count in (1, 2, 3):
        run_to_end(broker, topic, state_dir, backfill=str(history))
        assert read_comparisons(broker, topic) == {
            "a": 2 + live_count,
            "b": 3,
            "c": 1,
            "d": live_count,
        }
        peer.produce_values(broker, topic, [encode_pair("a", "d")])
        if live_count == 2:
            shutil.rmtree(state_dir)
            shutil.rmtree(history)


def test_a_standby_takes_the_backfill_from_the_leader(
    broker, topic, tmp_path, history, blocked_reader, leader_stack
):
    is_blocked, is_released = blocked_reader
    flags = {"backfill": str(history), "takeover_after": 6}
    leader = run_in_thread(broker, topic, tmp_path / "leader", **flags)
    _, wait = leader_stack.enter_context(leader)
    wait(is_blocked.is_set)
    with run_in_thread(broker, topic, tmp_path / "standby", **flags) as (status, wait):
        wait(lambda: status.role is Role.STANDBY)
        is_released.set()
        wait(lambda: get_metric(status, "restores_total", source="copy"))
        leader_stack.close()
        peer.produce_values(broker, topic, [encode_pair("a", "d")])
        wait(lambda: "d" in read_comparisons(broker, topic))
    assert read_comparisons(broker, topic) == {"a": 3, "b": 3, "c": 1, "d": 1}


def test_a_failed_backfill_saves_nothing(broker, topic, tmp_path, history):
    (history / "3.jsonl").write_text('{"winner": "a", "loser": "e", "weight": -1}')
    with pytest.raises(StreamrankError, match=r"(?s)3\.jsonl, line 1.*--backfill-skip-invalid"):
        run_to_end(broker, topic, tmp_path, backfill=str(history))
    with pytest.raises(StreamrankError, match="does not exist"):
        run_to_end(broker, topic, tmp_path, backfill=str(tmp_path / "missing"))
    assert read_snapshots(broker, topic) == []

    run_to_end(broker, topic, tmp_path, backfill=f"{history}/*", backfill_skip_invalid=True)
    assert read_comparisons(broker, topic) == {"a": 2, "b": 3, "c": 1}


def test_a_backfill_stops_at_max_memory(broker, topic, tmp_path, history, blocked_reader):
    with pytest.raises(StreamrankError, match="needs more than max_memory, 1 MiB"):
        run_to_end(broker, topic, tmp_path, backfill=str(history), max_memory="1MiB")


def test_ray_rejects_a_backfill(tmp_path):
    with pytest.raises(OptionError, match="--ray cannot read --backfill"):
        serve_on_ray(create_settings("localhost:1", "games", tmp_path, backfill="history"))


def test_start_at_skips_older_records_once_even_out_of_order(broker, topic, tmp_path):
    start_ms = int(time.time() - 3600) * 1000
    producer = peer.create_producer(broker)

    def produce_losers(**offsets_ms):
        for loser, offset_ms in offsets_ms.items():
            producer.produce(topic, encode_pair("a", loser), timestamp=start_ms + offset_ms)
        peer.flush_producer(producer, topic)

    produce_losers(old=-1000, first=0, unordered=-1, second=1000, last_unordered=-5)
    with pytest.raises(OptionError, match="start_at is in the future"):
        run_to_end(broker, topic, tmp_path, start_at=time.time() + 3600)
    with run_in_thread(broker, topic, tmp_path, False, start_at=start_ms / 1000) as (_, wait):
        wait(lambda: "second" in read_comparisons(broker, topic))
    produce_losers(late=-2000, third=2000)

    status = run_to_end(broker, topic, tmp_path, start_at=time.time())

    assert status.view().ingest_stats.records == 4  # two of them in the replay
    assert read_comparisons(broker, topic) == {
        "a": 4,
        "first": 1,
        "second": 1,
        "late": 1,
        "third": 1,
    }


def test_the_mapping_applies_to_the_files_that_have_its_paths(broker, topic, tmp_path):
    history = tmp_path / "history"
    history.mkdir()
    value = b'{"type": "game", "result": {"won": "a", "lost": "b"}}'
    (history / "mapped.jsonl").write_bytes(value + b'\n{"type": "login"}\n')
    (history / "plain.csv").write_text("winner,loser\na,c\n")
    peer.produce_values(broker, topic, [value])
    columns = {"winner": "result.won", "loser": "result.lost"}
    inputs = [{"topic": topic, "columns": columns, "where": {"type": "game"}}]

    run_to_end(broker, None, tmp_path, inputs=inputs, backfill=str(history))

    assert read_comparisons(broker, topic) == {"a": 3, "b": 2, "c": 1}


def test_a_kill_in_mid_backfill_counts_each_event_once(broker, topic, tmp_path, history):
    peer.produce_values(broker, topic, [encode_pair("a", "d")])
    instance = FaultInjectedInstance(
        broker, topic, tmp_path / "instance", "--backfill", str(history)
    )
    instance.log.with_name("trigger").write_text("backfilling SIGKILL")
    with instance:
        assert instance.process.wait() == -signal.SIGKILL

    run_to_end(broker, topic, instance.state_dir, backfill=str(history))

    assert read_comparisons(broker, topic) == {"a": 3, "b": 3, "c": 1, "d": 1}
