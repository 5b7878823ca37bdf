"""The keys that a new generation deletes and the marks that it keeps, on a real broker."""

from contextlib import ExitStack, closing

import orjson
import pytest
from kafka import TopicPartition

from streamrank import SnapshotReader
from streamrank.kafka.client import Connection, create_topics
from tests.kafka import peer
from tests.service.instances import encode_pair, run_in_thread, run_to_end

pytestmark = pytest.mark.usefixtures("single_partition_topic")

SMALL_MESSAGES = {"max_message_bytes": 65_536, "se_share": 0}


def encode_mark(item, board, hidden=True):
    return orjson.dumps({"item": item, "hidden": hidden, "board": board})


def encode_ring(board):
    """Encode a board that occupies several keys of the weights topic."""
    return [encode_pair(f"{n:0250}", f"{(n + 1) % 600:0250}", board=board) for n in range(600)]


def expire_input(broker, topic):
    with closing(Connection(broker).create_admin()) as admin:
        admin.delete_records({TopicPartition(topic, 0): -1})


def count_recorded_marks(broker, topic):
    records = peer.consume_messages(broker, f"{topic}.state")
    values = [r.value() for r in records if r.key().startswith(b"progress") and r.value()]
    return sum(len(orjson.loads(value)["hidden_marks"]) for value in values)


def get_items_by_board(broker, topic):
    with SnapshotReader(broker, topic) as reader:
        return {name: set(reader.latest(name, 60).items) for name in reader.boards(60)}


def test_every_key_of_an_obsolete_board_is_deleted(broker, topic, tmp_path, monkeypatch):
    monkeypatch.setattr("streamrank.formats.stale_keys._TOMBSTONES_PER_ROUND", 2)
    peer.produce_values(broker, topic, [*encode_ring("old/0"), *encode_ring("kept")])
    # No saved state contains these boards, so only the output topics list them.
    with run_in_thread(broker, topic, tmp_path, durable=False, **SMALL_MESSAGES) as (status, wait):
        wait(lambda: status.view().ingest_stats.events == 1200)
    assert {"old/0/2", "kept/2"} < peer.read_live_keys(broker, f"{topic}.weights")
    expire_input(broker, topic)
    values = [encode_pair("a", "b", board=board) for board in ["new"] * 5 + ["kept"]]
    peer.produce_values(broker, topic, values)

    with SnapshotReader(broker, topic) as reader:
        assert reader.boards(60) == ["kept", "old/0"]
        run_to_end(broker, topic, tmp_path, generation=2, batch_records=1)
        assert reader.boards(60) == ["kept", "new"]

    assert peer.read_live_keys(broker, f"{topic}.snapshots") == {"kept", "new"}
    assert peer.read_live_keys(broker, f"{topic}.weights") == {"kept/0", "new/0"}
    records = peer.consume_messages(broker, f"{topic}.snapshots")
    assert [record.key() for record in records if record.value() is None] == [b"old/0"]


def test_a_restart_finishes_deleting_obsolete_boards(broker, topic, tmp_path):
    peer.produce_values(broker, topic, [encode_pair("a", "b", board="old")])
    run_to_end(broker, topic, tmp_path)
    expire_input(broker, topic)
    peer.produce_values(broker, topic, [encode_pair("a", "b", board="new")])
    with run_in_thread(broker, topic, tmp_path, generation=2, max_memory="1MiB") as (status, wait):
        wait(lambda: status.leader)  # reads nothing, so the obsolete boards are unknown
    assert peer.read_live_keys(broker, f"{topic}.snapshots") == {"old"}

    run_to_end(broker, topic, tmp_path, generation=2)

    assert peer.read_live_keys(broker, f"{topic}.snapshots") == {"new"}


def test_saved_boards_are_deleted_without_read_permission(broker, topic, tmp_path, monkeypatch):
    peer.produce_values(broker, topic, [*encode_ring("old"), encode_pair("a", "b", board="kept")])
    run_to_end(broker, topic, tmp_path, **SMALL_MESSAGES)
    expire_input(broker, topic)
    peer.produce_values(broker, topic, [encode_pair("a", "b", board="kept")])
    monkeypatch.setattr("streamrank.kafka.changelog.generation.list_live_keys", lambda *_: None)

    run_to_end(broker, topic, tmp_path / "new", generation=2)

    assert peer.read_live_keys(broker, f"{topic}.snapshots") == {"kept"}
    assert peer.read_live_keys(broker, f"{topic}.weights") == {"kept/0"}


@pytest.mark.parametrize("lost", ["state directory", "state topic"])
def test_hidden_marks_outlive_their_events_and_two_generations(broker, topic, tmp_path, lost):
    games = {
        board: [encode_pair(x, "c", board=board) for x in "ab"] for board in ("active", "idle")
    }
    marks = [encode_mark("a", "active"), encode_mark("b", "idle"), encode_mark("b", "active")]
    marks.append(encode_mark("b", "active", hidden=False))
    peer.produce_values(broker, topic, [*games["active"], *games["idle"], *marks])
    run_to_end(broker, topic, tmp_path / "1")

    def run_generation(generation, values):
        expire_input(broker, topic)
        peer.produce_values(broker, topic, values)
        if lost == "state directory":
            run_to_end(broker, topic, tmp_path / str(generation), generation=generation)
        else:
            state_topic = f"{topic}.state{generation}"
            run_to_end(
                broker, topic, tmp_path / "1", generation=generation, state_topic=state_topic
            )
        return get_items_by_board(broker, topic)

    assert run_generation(2, games["active"]) == {"active": {"b", "c"}}
    values = [*games["active"], *games["idle"], encode_mark("a", "active", hidden=False)]
    assert run_generation(3, values) == {"active": {"a", "b", "c"}, "idle": {"a", "c"}}
    with SnapshotReader(broker, topic) as reader:
        assert reader.latest("idle", 60).events == 2


def test_a_standby_of_the_next_generation_inherits_the_leaders_last_marks(broker, topic, tmp_path):
    peer.produce_values(broker, topic, [encode_pair("a", "b")])
    with ExitStack() as standby_stack:
        with run_in_thread(broker, topic, tmp_path / "1") as (leader, wait):
            wait(lambda: leader.view().snapshots and get_items_by_board(broker, topic))
            standby, wait_for_standby = standby_stack.enter_context(
                run_in_thread(broker, topic, tmp_path / "2", generation=2)
            )
            wait_for_standby(lambda: standby.ready)
            peer.produce_values(broker, topic, [encode_mark("a", "default")])
            wait(lambda: leader.view().ingest_stats.events == 2)
            expire_input(broker, topic)
        peer.produce_values(broker, topic, [encode_pair("a", "c")])
        wait_for_standby(lambda: standby.leader and standby.view().ingest_stats.events == 1)

    assert get_items_by_board(broker, topic) == {"default": {"c"}}


def test_marks_that_no_saved_state_holds_survive(broker, topic, tmp_path, monkeypatch):
    monkeypatch.setattr("streamrank.kafka.changelog.hidden_marks._MARK_BYTES_PER_ROUND", 1)
    marks = [encode_mark(item, "default") for item in "abc"]
    peer.produce_values(broker, topic, [*marks, encode_mark("c", "default", hidden=False)])
    # Without checkpoints there are no copies either, as after a crash.
    with run_in_thread(broker, topic, tmp_path, durable=False) as (status, wait):
        wait(lambda: status.leader and count_recorded_marks(broker, topic) >= 3)
        wait(lambda: status.view().ingest_stats.events == 4)
    expire_input(broker, topic)
    peer.produce_values(broker, topic, [encode_pair("a", "b"), encode_pair("c", "d")])

    run_to_end(broker, topic, tmp_path, generation=2)

    assert get_items_by_board(broker, topic) == {"default": {"c", "d"}}


def test_a_new_generation_may_read_another_input_topic(broker, topic, tmp_path):
    peer.produce_values(broker, topic, [encode_mark("a", "default")])
    run_to_end(broker, topic, tmp_path / "old")
    create_topics(Connection(broker), {f"{topic}-v2": {}}, partitions=1)
    peer.produce_values(broker, f"{topic}-v2", [encode_pair("a", "b")])
    outputs = {f"{stream}_topic": f"{topic}.{stream}" for stream in ("snapshots", "weights")}

    run_to_end(broker, f"{topic}-v2", tmp_path / "new", generation=2, **outputs)

    assert get_items_by_board(broker, topic) == {"default": {"b"}}
