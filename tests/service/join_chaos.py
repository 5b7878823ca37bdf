"""The chaos run for the join: graphcm, repeated for as long as the faults last."""

import os
from pathlib import Path

import orjson

import streamrank
from tests.kafka import peer
from tests.pipeline import join_log
from tests.service import join_load
from tests.service.chaos import ChaosRun
from tests.service.instances import read_dead_letters, read_snapshots, wait_until
from tests.service.join_load import WINDOW


class JoinChaosRun(ChaosRun):
    def __init__(self, broker, topic, directory, seed):
        super().__init__(broker, topic, directory, seed)
        self.input_topics = [topic, f"{topic}-clicks"]
        self.slates = join_log.read_graphcm(Path(os.environ["STREAMRANK_DATA"]))
        self.joined_slates = []

    def create_config(self):
        lines = [f"join_window = {WINDOW}"]
        for table in join_log.create_inputs(self.topic, f"{self.topic}-clicks"):
            lines += ["[[inputs]]", f'topic = "{table["topic"]}"', f'kind = "{table["kind"]}"']
            lines += [f'columns.{role} = "{path}"' for role, path in table["columns"].items()]
        return "\n".join(lines)

    def produce_events(self):
        while not self.stop_event.is_set():
            first_number = 2 * len(self.joined_slates)
            impressions, clicks = join_log.split_slates(
                self.slates, WINDOW, self.seed, first_number
            )
            clicks += join_load.create_orphan_clicks(impressions)
            for deliveries in join_load.group_deliveries(impressions, clicks, self.seed):
                self.produce_deliveries(deliveries)
                self.stop_event.wait(0.1)
            self.joined_slates += self.slates
        self.produce_deliveries([(False, join_load.create_closing_impression(impressions))])

    def produce_deliveries(self, deliveries):
        join_load.produce_deliveries(self.writer, self.input_topics, self.partitions, deliveries)

    def is_partial_version(self, snapshot):
        """Each impression is a comparison for each of its 10 items at most."""
        return snapshot.comparisons.sum() > 10 * snapshot.events

    def audit_output(self):
        impressions, clicks = (peer.consume_messages(self.address, t) for t in self.input_topics)
        orphans = [(c.partition(), c.offset()) for c in clicks if b"missing" in c.value()]
        leader, standby = self.wait_for_leader()
        leader.wait_for_metrics(open_impressions=1, lag_records=0)
        standby.wait_for_metrics(open_impressions=1)
        errors = [self.measure_final_error(0)]
        version = read_snapshots(self.address, self.topic)[-1]["version"]
        self.stop_leader(leader, standby)
        self.kill_until_replaced(*self.wait_for_leader())
        errors.append(self.measure_final_error(version + 1))

        published = read_snapshots(self.address, self.topic)
        versions = [message["version"] for message in published]
        published = [message for message in published if message["board"] == "default"]
        positions = [
            (str(r.partition()), r.offset(), orjson.loads(r.value())["id"]) for r in impressions
        ]

        def count_covered(message):
            offsets = message["offsets"][self.topic]
            return len(
                {key for p, offset, key in positions if offset < offsets.get(p, 0)} - {"last"}
            )

        guarantees = {
            "scores differ from the fit of the joined log": max(errors) < 1e-5,
            "a snapshot's events are not the impressions before its offsets": all(
                message["events"] == count_covered(message) for message in published[::10]
            ),
            "dead letters are not exact": sorted(read_dead_letters(self.address, self.topic))
            == sorted(orphans),
            "versions do not increase": versions == sorted(set(versions)),
        }
        statistics = {
            "records": len(impressions) + len(clicks),
            "events": len(self.joined_slates),
            "dead letters": len(orphans),
            "snapshots": len(versions),
            "largest score error": max(errors),
        }
        return statistics, [message for message, holds in guarantees.items() if not holds]

    def measure_final_error(self, min_version):
        with streamrank.SnapshotReader(self.address, self.topic) as reader:

            def get_final_snapshot():
                last = reader.latest("default", timeout=60)
                is_final = last.events >= len(self.joined_slates) and last.convergence.converged
                return is_final and last.version >= min_version and last

            return join_log.measure_score_error(wait_until(get_final_snapshot), self.joined_slates)
