"""graphcm as impression and click topics on a real broker, against the fit of the joined log."""

import shutil

import orjson
import pytest

import streamrank
from streamrank.kafka.client import Connection, create_topics
from tests.kafka import peer
from tests.pipeline import join_log
from tests.service import join_load
from tests.service.instances import get_metric, run_in_thread, run_to_end
from tests.service.join_load import WINDOW


class JoinTopics:
    """Two topics of three partitions, of which the last stays empty."""

    def __init__(self, broker, topic, data):
        self.broker, self.topics = broker, [topic, f"{topic}-clicks"]
        create_topics(Connection(broker), {name: {} for name in self.topics}, partitions=3)
        self.flags = {"inputs": join_log.create_inputs(*self.topics), "join_window": WINDOW}
        self.slates = join_log.read_graphcm(data)
        impressions, clicks = join_log.split_slates(self.slates, WINDOW, seed=1)
        self.orphans = join_load.create_orphan_clicks(impressions)
        self.click_count = len(clicks)
        self.groups = list(join_load.group_deliveries(impressions, clicks + self.orphans, seed=1))
        self.closing_group = [(False, join_load.create_closing_impression(impressions))]
        self._writer = peer.create_producer(broker, linger_ms=0)
        for name in self.topics:
            self._writer.list_topics(name, 30)

    def produce_groups(self, groups):
        for group in groups:
            join_load.produce_deliveries(self._writer, self.topics, 2, group)

    def assert_scores(self):
        with streamrank.SnapshotReader(self.broker, self.topics[0]) as reader:
            snapshot = reader.latest("default", timeout=60)
        assert snapshot.events == len(self.slates)
        assert join_log.measure_score_error(snapshot, self.slates) < 1e-5

    def read_dead_clicks(self):
        letters = peer.consume_messages(self.broker, f"{self.topics[0]}.dead")
        return sorted((orjson.loads(m.value()) for m in letters), key=lambda click: click["ts"])


@pytest.fixture
def topics(broker, topic, data):
    return JoinTopics(broker, topic, data)


def test_live_topics_give_the_scores_of_the_joined_log(broker, topic, topics, tmp_path):
    with run_in_thread(broker, topic, tmp_path, **topics.flags) as (status, wait_or_raise):
        wait_or_raise(lambda: status.leader)
        topics.produce_groups([*topics.groups, topics.closing_group])
        wait_or_raise(lambda: get_metric(status, "events_total") == len(topics.slates) + 1)
        wait_or_raise(lambda: get_metric(status, "open_impressions") == 1)
        results = ("matched", "repeated", "unmatched")
        counts = [get_metric(status, "clicks_total", result=result) for result in results]
    matched_count = sum(len(set(slate["winner"])) for slate in topics.slates)
    assert counts == [matched_count, topics.click_count - matched_count, len(topics.orphans)]
    topics.assert_scores()
    assert topics.read_dead_clicks() == topics.orphans


def test_a_backlog_gives_the_scores_of_the_joined_log_across_a_lost_state_directory(
    broker, topic, topics, tmp_path
):
    rows = [row for group in [*topics.groups, topics.closing_group] for row in group]
    half, flags = len(rows) // 2, {"batch_records": 200, **topics.flags}
    topics.produce_groups([rows[:half]])
    run_to_end(broker, topic, tmp_path / "state", **flags)
    shutil.rmtree(tmp_path / "state")
    topics.produce_groups([rows[half:]])
    with run_in_thread(broker, topic, tmp_path / "state", **flags) as (status, wait_or_raise):
        wait_or_raise(lambda: get_metric(status, "open_impressions") == 1)
    assert status.counters.restores["copy"] == 1
    topics.assert_scores()
    assert topics.read_dead_clicks() == topics.orphans
