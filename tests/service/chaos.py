"""Two instances under load, a seeded series of faults, and an audit of all that was published.

`python -m tests.service.chaos --faults 120 --seed 1` is the full run, on brokers of its own.
The load has pairs, slates, and impressions and clicks to join.
With `--join`, it is only graphcm from STREAMRANK_DATA, as impressions and clicks.
"""

import argparse
import logging
import random
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import orjson

import streamrank
from streamrank.kafka.client import BrokerError, Connection, create_topics
from tests.broker import Broker, BrokerCluster
from tests.kafka import peer
from tests.quotas import apply_quotas
from tests.service.fault_injection import STAGES, FaultInjectedInstance
from tests.service.instances import encode_pair, read_dead_letters, read_snapshots, wait_until
from tests.service.slate_load import BOARDS, SlateLoad

# Long names and small messages, so that every version and every copy has several parts.
ITEMS = [f"{number:.>400}" for number in range(200)]
FLAGS = ["--takeover-after", "2s", "--checkpoint-interval", "1s", "--copy-interval", "3s"]
FLAGS += ["--max-message-bytes", "65536", "--top-k", "1", "--publish-interval", "100ms"]
FLAGS += ["--max-record-bytes", "100000", "-X", "client.id=chaos"]
# Records with future timestamps go to this board, where event time changes the counts.
DECAYING_BOARD, HALF_LIFE_SECONDS = "decaying", 300
SILENT_LOGGER = logging.Logger("producer", logging.CRITICAL)  # suppresses connection errors
STARTUP_STAGES = ("restoring", "replaying", "fenced")
FAULTS = [
    *(("kill_at_stage", stage) for stage in STAGES),
    *(("freeze_at_stage", stage) for stage in ("counted", "sending", "uncommitted")),
    ("kill_instances",),
    ("kill_until_replaced",),
    ("stop_leader",),
    ("delete_state_directories",),
    ("corrupt_checkpoints", "flip"),
    ("corrupt_checkpoints", "truncate"),
    ("restart_broker", "kill"),
    ("restart_broker", "stop"),
    ("add_partition",),
    ("apply_quota", "request_percentage", 5),
    ("apply_quota", "producer_byte_rate", 100_000),
    ("apply_quota", "consumer_byte_rate", 100_000),
]


class ChaosRun:
    """Each fault is a method that takes the leader and the other instance."""

    def __init__(self, broker, topic, directory, seed, protected=True):
        self.broker, self.address, self.topic = broker, broker.address, topic
        self.seed, self.rng = seed, random.Random(seed)
        self.input_topics, self.partitions = [topic], 3
        self.stop_event = threading.Event()
        self.writer = self.create_writer()
        self.slate_load = SlateLoad(topic, 100, slate_size=5, max_set_members=3000, seed=seed)
        config_path = directory / "config.toml"
        config_path.write_text(self.create_config())
        flags = *FLAGS, "--config", str(config_path)
        self.instances = [
            FaultInjectedInstance(self.address, topic, directory / name, *flags)
            for name in ("a", "b")
        ]
        for instance in () if protected else self.instances:
            instance.log.with_name("unprotected").touch()

    def create_writer(self):
        return peer.create_producer(
            self.address, message_timeout_ms=0, compression_type="lz4", logger=SILENT_LOGGER
        )

    def run_faults(self, faults):
        """Inject `faults`, and return the audit's statistics and the violated guarantees."""
        any_timestamp = {"message.timestamp.after.max.ms": str(2**63 - 1)}
        topic_configs = dict.fromkeys(self.input_topics, any_timestamp)
        create_topics(Connection(self.address), topic_configs, self.partitions)
        self.slate_load.create_topics(self.address)
        first, second = self.instances
        with first, second, ThreadPoolExecutor(2) as pool:
            try:
                self.wait_for_leader()
                load, reader = pool.submit(self.produce_events), pool.submit(self.read_versions)
                for number, (name, *arguments) in enumerate(faults, 1):
                    leader, other = self.wait_for_leader()
                    time.sleep(self.rng.random())
                    print(time.strftime("%X"), number, name, *arguments, flush=True)
                    getattr(self, name)(leader, other, *arguments)
                self.wait_for_leader()
            finally:
                self.stop_event.set()
            load.result()
            statistics, violations = self.audit_output()
            statistics["versions read live"], reader_violations = reader.result()
            return statistics, violations + reader_violations

    def create_config(self):
        table = f"[boards.{DECAYING_BOARD}]\nhalf_life = {HALF_LIFE_SECONDS}"
        return f"{self.slate_load.create_config()}\n{table}"

    def audit_output(self):
        for partition in range(self.partitions):  # the default board then covers all the input
            self.writer.produce(self.topic, encode_pair(*ITEMS[:2]), partition=partition)
        peer.flush_producer(self.writer, self.topic)
        inputs = peer.consume_messages(self.address, self.topic)
        ends = {str(record.partition()): record.offset() + 1 for record in inputs}
        with streamrank.SnapshotReader(self.address, self.topic) as final:

            def get_final_snapshot():
                last = final.latest(timeout=60)
                offsets = {str(p): n for p, n in last.offsets[self.topic].items() if n}
                return offsets == ends and last.convergence.converged and last

            last = wait_until(get_final_snapshot)
            decay_errors = self.audit_decay(final, inputs)
        statistics, violations = audit_topics(self.address, self.topic, inputs, last)
        leader, _ = self.wait_for_leader()
        slate_statistics, slate_errors = self.slate_load.audit_output(self.address, leader)
        return statistics | slate_statistics, violations + decay_errors + slate_errors

    def audit_decay(self, reader, inputs):
        """Check that the leader and the standby cap event time identically, at the clock."""
        leader, standby = self.wait_for_leader()
        before = reader.latest(DECAYING_BOARD, timeout=60)
        self.stop_leader(leader, standby)
        version = reader.latest(DECAYING_BOARD, timeout=60).version
        self.kill_until_replaced(*self.wait_for_leader())
        wait_until(lambda: reader.latest(DECAYING_BOARD, timeout=60).version > version)
        after = reader.latest(DECAYING_BOARD, timeout=60)
        send_times = [orjson.loads(r.value())["send_time"] for r in inputs if is_decaying(r)]
        min_count = sum(2 ** ((sent - time.time()) / HALF_LIFE_SECONDS) for sent in send_times)
        is_unchanged = np.allclose(before.comparisons, after.comparisons, rtol=1e-9)
        checks = {
            "decayed counts differ after a takeover": is_unchanged,
            "event time passed the clock": min_count <= after.comparisons[0] <= len(send_times),
            "decayed events are not exact": after.events == len(send_times),
        }
        return [message for message, passed in checks.items() if not passed]

    def wait_for_leader(self):
        """Wait until exactly one instance leads."""

        def find_leader():
            for leader, other in (self.instances, self.instances[::-1]):
                metrics = leader.scrape_metrics()
                is_leading = metrics.get("leader") and metrics["ready"]
                if is_leading and not other.scrape_metrics().get("leader"):
                    return leader, other

        return wait_until(find_leader)

    def produce_events(self):
        with ThreadPoolExecutor(1) as pool:
            slates = pool.submit(self.produce_slates)
            self.produce_pairs()
            slates.result()

    def produce_slates(self):
        writer = self.create_writer()
        while not (self.stop_event.wait(0.1) and self.slate_load.has_crossed_limit):
            self.slate_load.produce_batch(writer, 10)
        self.slate_load.close_impressions(writer)

    def produce_pairs(self):
        rng, writer = random.Random(self.seed), self.writer
        number, with_ids = 0, []
        while not self.stop_event.wait(0.02):
            for _ in range(10):
                number += 1
                value = encode_pair(*sorted(rng.sample(ITEMS, 2), reverse=number % 3 > 0))
                sample = rng.random()
                timestamp_ms = int(time.time() * 1000)
                if sample < 0.0005:
                    value = b"invalid %d, over max_record_bytes" % number + b" " * 200_000
                elif sample < 0.001:
                    value = encode_pair("a", "b", note="invalid, with a timestamp in microseconds")
                    timestamp_ms *= 1000
                elif sample < 0.03:
                    value = b"invalid %d" % number
                elif sample < 0.2:
                    with_ids.append(value := encode_pair(*rng.sample(ITEMS, 2), id=number))
                elif sample < 0.25 and with_ids:
                    value = with_ids.pop(rng.randrange(len(with_ids)))
                elif sample > 0.99:
                    value = encode_pair(
                        "a", "b", board=DECAYING_BOARD, send_time=timestamp_ms / 1000
                    )
                    timestamp_ms += rng.choice([0, 50 * 60_000])
                partition = rng.randrange(self.partitions)
                writer.produce(self.topic, value, partition=partition, timestamp=timestamp_ms)
            writer.poll(0)
        peer.flush_producer(writer, self.topic)

    def read_versions(self):
        """Read the weights live, and check each version."""
        version_count, version, violations = 0, 0, []
        while not self.stop_event.wait(0.5):
            with (
                suppress(BrokerError, TimeoutError),
                streamrank.SnapshotReader(self.address, self.topic) as reader,
            ):
                while not self.stop_event.is_set():
                    for snapshot in reader.poll(1):
                        version_count += 1
                        if snapshot.board != "default":
                            continue
                        if self.is_partial_version(snapshot):
                            violations.append("a reader saw a partial version")
                        if snapshot.version < version:
                            violations.append("a reader saw an older version after a newer")
                        version = snapshot.version
        return version_count, sorted(set(violations))

    def is_partial_version(self, snapshot):
        """Each event is two comparisons, which exposes mixed versions."""
        return snapshot.comparisons.sum() != 2 * snapshot.events

    def set_trigger(self, instance, stage, signal_number):
        temporary_path = instance.log.with_name("trigger.partial")
        temporary_path.write_text(f"{stage} {signal_number.name}")
        return temporary_path.rename(temporary_path.with_name("trigger"))

    def wait_for_trigger(self, instance, other, trigger):
        """Wait until `trigger` fires. Restart `other` if it has become the leader meanwhile."""
        while trigger.exists():
            time.sleep(0.3)
            is_ready = instance.scrape_metrics().get("ready")
            if is_ready and other.scrape_metrics().get("leader") and trigger.exists():
                other.process.terminate()
                other.process.wait()
                other.start()

    def kill_at_stage(self, leader, other, stage):
        if stage in STARTUP_STAGES:
            leader.kill()
            shutil.rmtree(leader.state_dir)  # so that there is something to replay
        trigger = self.set_trigger(leader, stage, signal.SIGKILL)
        if stage in STARTUP_STAGES:
            leader.start()
            while trigger.exists() and stage == "replaying":  # the copy may have been up to date
                if leader.scrape_metrics().get("leader"):
                    self.stop_leader(leader, other)
                time.sleep(0.1)
        self.wait_for_trigger(leader, other, trigger)
        assert leader.process.wait() == -signal.SIGKILL
        leader.start()

    def freeze_at_stage(self, leader, other, stage):
        self.wait_for_trigger(leader, other, self.set_trigger(leader, stage, signal.SIGSTOP))
        other.wait_for_metrics(leader=1)
        time.sleep(self.rng.random())
        leader.process.send_signal(signal.SIGCONT)
        leader.wait_for_metrics(leader=0)

    def kill_instances(self, *instances):
        for instance in instances:
            instance.kill()
            instance.start()

    def kill_until_replaced(self, leader, other):
        leader.kill()
        other.wait_for_metrics(leader=1)
        leader.start()

    def stop_leader(self, leader, other):
        leader.process.terminate()
        leader.process.wait()
        other.wait_for_metrics(leader=1)
        leader.start()

    def delete_state_directories(self, *instances):
        for instance in instances:
            instance.kill()
            shutil.rmtree(instance.state_dir, ignore_errors=True)
            instance.start()

    def corrupt_checkpoints(self, leader, other, mode):
        latest = leader.state_dir / "checkpoint.npz"
        wait_until(latest.exists)
        leader.kill()
        for path in sorted(leader.state_dir.glob("*.npz"))[: self.rng.randint(1, 2)]:
            data = bytearray(path.read_bytes())
            index = self.rng.randrange(len(data))
            data[index] ^= 0xFF
            path.write_bytes(data[:index] if mode == "truncate" else data)
        leader.start()

    def restart_broker(self, leader, other, mode):
        for instance in (leader, other):
            instance.wait_for_metrics(ready=1)  # an unreachable broker at start-up is an error
        if isinstance(self.broker, BrokerCluster):
            node = self.rng.choice(self.broker.nodes)
            node.stop(kill=mode == "kill")
            self.wait_for_snapshot()  # from the other nodes
            node.start()
            wait_until(self.is_replicated)
        else:
            self.broker.restart(kill=mode == "kill")
        self.wait_for_snapshot()

    def wait_for_snapshot(self):
        topic = f"{self.topic}.snapshots"
        initial_count = len(peer.consume_messages(self.address, topic))
        wait_until(lambda: len(peer.consume_messages(self.address, topic)) > initial_count)

    def is_replicated(self):
        topics = self.writer.list_topics(timeout=30).topics.values()
        return all(len(p.isrs) == len(p.replicas) for t in topics for p in t.partitions.values())

    def apply_quota(self, leader, other, quota, value):
        with apply_quotas(self.address, "chaos", **{quota: value}):
            time.sleep(3)
            self.wait_for_snapshot()

    def add_partition(self, *_):
        with closing(Connection(self.address).create_admin()) as admin:
            admin.create_partitions(dict.fromkeys(self.input_topics, self.partitions + 1))
            admin.wait_for_topics(self.input_topics)
        for topic in self.input_topics:
            self.writer.list_topics(topic, 30)
        self.partitions += 1


def is_decaying(record):
    return DECAYING_BOARD.encode() in record.value()


def audit_topics(address, topic, inputs, last):
    """Compare the output topics with values computed independently from the input topic."""
    invalid, positions, events = [], defaultdict(list), {}
    for record in inputs:
        position = record.partition(), record.offset()
        if b"invalid" in record.value():
            invalid.append(position)
        elif not is_decaying(record):
            event = orjson.loads(record.value())
            key = event.get("id", position)
            events[key] = event
            positions[key].append(position)
    # An id occurs at most twice.
    first_and_last = np.array([(pair[0], pair[-1]) for pair in positions.values()])

    published = read_snapshots(address, topic)
    versions = [message["version"] for message in published]
    likelihoods = [[m["likelihood"] for m in published if m["board"] == board] for board in BOARDS]
    published = [message for message in published if message["board"] == "default"]
    covered_offsets = np.zeros((len(published), first_and_last[..., 0].max() + 1), int)
    for row, message in zip(covered_offsets, published, strict=True):
        for partition, offset in message["offsets"][topic].items():
            if offset:
                row[int(partition)] = offset
    covered = [
        (first_and_last[..., 1] < row[first_and_last[..., 0]]).any(axis=1).sum()
        for row in covered_offsets
    ]
    comparisons = Counter(e[role] for e in events.values() for role in ("winner", "loser"))
    fit = streamrank.fit(list(events.values()))
    expected = dict(zip(fit.items, fit.scores, strict=True))
    error = max(abs(s - expected[item]) for item, s in zip(last.items, last.scores, strict=True))
    guarantees = {
        "counts are not exact": dict(zip(last.items, last.comparisons, strict=True)) == comparisons,
        "a snapshot's events are not those before its offsets": covered
        == [message["events"] for message in published],
        "scores differ from the batch fit": error < 1e-5,
        "dead letters are not exact": sorted(read_dead_letters(address, topic, topic))
        == sorted(invalid),
        "a pairwise board became full again": all(names == sorted(names) for names in likelihoods),
        "versions do not increase": versions == sorted(set(versions)),
        "a snapshot covers less input than an earlier one": (
            np.diff(covered_offsets, axis=0) >= 0
        ).all(),
    }
    statistics = {
        "records": len(inputs),
        "events": len(events),
        "dead letters": len(invalid),
        "snapshots": len(published),
        "largest score error": float(error),
    }
    return statistics, [message for message, holds in guarantees.items() if not holds]


def main():
    from tests.service.join_chaos import JoinChaosRun  # which imports this module

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--brokers", type=int, default=1)
    parser.add_argument("--join", action="store_true")
    arguments = parser.parse_args()
    rng, faults = random.Random(arguments.seed), []
    while len(faults) < arguments.faults:
        faults += rng.sample(FAULTS, len(FAULTS))
    directory = Path(tempfile.mkdtemp(prefix="streamrank-chaos-"))
    print("logs are in", directory)
    with BrokerCluster(arguments.brokers) if arguments.brokers > 1 else Broker() as broker:
        run_type = JoinChaosRun if arguments.join else ChaosRun
        chaos = run_type(broker, "games", directory, arguments.seed)
        statistics, violations = chaos.run_faults(faults[: arguments.faults])
    print(statistics)
    assert not violations, violations
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
