"""Debezium change events that are delivered more than once."""

import numpy as np
import orjson
import pytest
from click.testing import CliRunner

from streamrank import Ranker, SnapshotReader
from streamrank.cli import main
from streamrank.config.input_options import InputOptions
from streamrank.formats.mapped_events import create_deserializer
from streamrank.kafka.client import Connection, create_topics
from tests import oracle
from tests.kafka import peer
from tests.schema_registry.support import build_parser
from tests.service.instances import run_to_end

SOURCES = {
    "postgresql": lambda index: {"lsn": 100 + index, "txId": 7},
    "mysql": lambda index: {"file": "binlog.000003", "pos": 154, "row": index},
    "sqlserver": lambda index: {"change_lsn": "27:758:3", "event_serial_no": index + 1},
}
COLUMNS = {"winner": ("winner",), "loser": ("loser",)}
AB, BA, AC = ({"id": 1, "winner": winner, "loser": loser} for winner, loser in ("ab", "ba", "ac"))
OTHER_ROWS = [AB | {"id": 2}, BA | {"id": 3}, AB | {"id": 4}]


def encode_change(op, before, after, source, **fields):
    return orjson.dumps({"op": op, "before": before, "after": after, "source": source, **fields})


def assert_scores_match(batches, expected_rows, columns=COLUMNS, input_count=1):
    inputs = [InputOptions(format="debezium", columns=columns)] * input_count
    deserializer, ranker = create_deserializer(inputs, 64, build_parser(None, "debezium")), Ranker()
    ranker.update(expected_pairs := [{"winner": "b", "loser": "a"}])
    for values in batches:
        decoded = deserializer.decode_values(values, np.full(len(values), 1e9), True, 1000)
        ranker._apply_events(decoded.events)
    expected_pairs += [{role: row[role] for role in COLUMNS} for row in expected_rows]
    snapshot = ranker.solve()
    scores = dict(zip(snapshot.items, snapshot.scores, strict=True))
    assert scores == pytest.approx(oracle.fit_scores(expected_pairs), abs=1e-5)


@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS | {"id": ("id",)}])
@pytest.mark.parametrize("connector", SOURCES)
def test_redelivered_updates_and_deletes_count_once(connector, columns):
    create_source = SOURCES[connector]
    snapshot = [encode_change("r", None, row, create_source(0)) for row in (AB, *OTHER_ROWS)]
    changes = [
        ("u", AB, BA),
        ("u", BA, AB),
        ("u", AB, AB),
        ("u", AB, BA),
        ("d", OTHER_ROWS[0], None),
    ]
    first, second = (
        [
            encode_change(*change, create_source(index) | {"sequence": str(ts_ms)}, ts_ms=ts_ms)
            for index, change in enumerate(changes)
        ]
        for ts_ms in (1, 2)
    )
    assert_scores_match([snapshot + first + second[3:], second], [BA, *OTHER_ROWS[1:]], columns)


@pytest.mark.parametrize("connector", ["mysql", "sqlserver"])
def test_equal_inserts_of_one_statement_each_count_once(connector):
    values = [encode_change("c", None, AB, SOURCES[connector](index)) for index in range(3)]
    assert_scores_match([values, values[1:]], [AB] * 3)


@pytest.mark.parametrize(
    ("op", "source"),
    [("c", {"lsn": 5}), *(("r", create_source(0)) for create_source in SOURCES.values())],
)
def test_equal_rows_of_a_copy_or_a_snapshot_all_count(op, source):
    assert_scores_match([[encode_change(op, None, AB, source)] * 3], [AB] * 3)


@pytest.mark.parametrize("source", [None, "text", {"ts_ms": 5, "txId": 7}, {"lsn": 0}])
def test_equal_updates_without_a_position_all_count(source):
    values = [encode_change("r", None, AB, source)] * 3 + [encode_change("u", AB, BA, source)] * 2
    assert_scores_match([values], [AB, BA, BA])


def test_snapshot_read_of_an_inserted_row_is_a_duplicate_under_a_mapped_id():
    values = [encode_change(op, None, AB, SOURCES["mysql"](i)) for i, op in enumerate("cr")]
    assert_scores_match([values], [AB], COLUMNS | {"id": ("id",)})


def test_each_input_counts_a_change_once():
    value = encode_change("c", None, AB, SOURCES["mysql"](0))
    assert_scores_match([[value, value]], [AB, AB], input_count=2)


@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS | {"id": ("id",)}])
@pytest.mark.parametrize("connector", SOURCES)
def test_a_delete_inherits_the_capped_time_of_its_row(connector, columns):
    inputs = [InputOptions(format="debezium", columns=columns)]
    deserializer = create_deserializer(inputs, 64, build_parser(None, "debezium"))
    ranker, row, create_source = Ranker(half_life=100), AB | {"ts": 1e9 + 500}, SOURCES[connector]
    insert = encode_change("c", None, row, create_source(0))
    delete = encode_change("d", row, None, create_source(1))
    other_insert = encode_change("c", None, BA | {"id": 2}, create_source(2))
    for values, timestamp in ([insert], 1e9), ([delete, delete, other_insert], 1e9 + 100):
        decoded = deserializer.decode_values(values, np.full(len(values), timestamp), True, 1000)
        ranker._apply_events(decoded.events)
    snapshot = ranker.solve()
    assert snapshot.comparisons.tolist() == pytest.approx([1, 1])
    scores = dict(zip(snapshot.items, snapshot.scores, strict=True))
    expected = oracle.fit_scores([{"winner": "b", "loser": "a"}])
    assert scores == pytest.approx(expected, abs=1e-5)


def test_replay_of_a_partly_rejected_update_retracts_once(broker, topic, tmp_path):
    values = [encode_change("r", None, row, {"lsn": 1}) for row in (AB, *OTHER_ROWS)]
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    peer.produce_values(broker, topic, [*values, encode_change("u", AB, AC, {"lsn": 2})])
    run_to_end(broker, topic, tmp_path, format="debezium", max_items=2)
    result = CliRunner().invoke(main, ["replay-dead", "-b", broker, "-t", topic])
    assert result.output == "Sent 1 dead letter (limit: 1).\n"
    run_to_end(broker, topic, tmp_path, format="debezium")
    expected = oracle.fit_scores([{role: r[role] for role in COLUMNS} for r in (AC, *OTHER_ROWS)])
    with SnapshotReader(broker, topic) as reader:
        assert oracle.compute_max_error(reader.latest(timeout=20), expected) < 1e-5
