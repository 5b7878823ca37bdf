"""The first rejection of each reason is logged."""

import pytest

from streamrank.events import REASONS
from streamrank.kafka.client import Connection, create_topics
from streamrank.monitoring.logs import configure_logging
from streamrank.monitoring.rejection_log import REMEDIES, RejectionLog
from streamrank.pipeline.view import merge_ingest_stats
from tests.kafka import peer
from tests.pipeline.driver import TaskDriver
from tests.service.instances import encode_pair, run_to_end


def test_every_reason_has_a_remedy():
    assert set(REASONS) <= set(REMEDIES)


def test_each_reason_is_logged_once_with_an_example_and_a_remedy(broker, topic, tmp_path, caplog):
    no_click = b'{"items": ["x", "y"], "winner": null}'
    create_topics(Connection(broker), {topic: {}}, partitions=1)
    values = [encode_pair("a", "b"), *[no_click] * 5, encode_pair("a", "a"), encode_pair("b", "b")]
    peer.produce_values(broker, topic, values)
    run_to_end(broker, topic, tmp_path, batch_records=2)
    first, second = (r.getMessage() for r in caplog.records if r.name.endswith("rejection_log"))
    assert f"reason no_choice, at offset 1 of {topic}, partition 0" in first
    assert no_click.decode() in first and "set --no-choice" in first
    assert "reason duplicate, at offset 6" in second


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_an_example_is_one_short_printable_line(log_format, capsys):
    driver = TaskDriver()
    driver.ingest_values([b"\x1b[2J\nforged %s \xff\xe2\x80\xae" + b"x" * 10_000])
    with configure_logging(log_format, "info"):
        RejectionLog().log_new_reasons(driver.task.view.ingest_stats)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable() and "forged %s" in line and len(line) < 1000


def test_merged_workers_keep_an_example_of_each_reason():
    drivers = TaskDriver(), TaskDriver()
    drivers[0].ingest_values([b"first"])
    drivers[1].ingest_values([b"second", b"7"])
    merged = merge_ingest_stats([driver.task.view.ingest_stats for driver in drivers])
    assert merged.rejected == {"json": 2, "shape": 1}
    values = {reason: example.value for reason, example in merged.first_rejections.items()}
    assert values == {"json": b"first", "shape": b"7"}
