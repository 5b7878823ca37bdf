"""Memory and time per snapshot of the service, on distinct slates from Kafka.

The service runs in its own process with `no_choice`, `position_bias` and default limits. The
producer keeps a bounded backlog, and the topic has a short retention, so little disk is needed.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

import numpy as np

import streamrank
from benchmarks.topics import create_temporary_topic
from tests.broker import provide_broker
from tests.kafka import peer
from tests.service.instances import ServiceInstance

CLICK_RATE = 0.15  # of a slate of average items
CHUNK_EVENTS, BACKLOG_EVENTS = 50_000, 500_000
RETENTION = {"retention.ms": "300000", "segment.bytes": str(128 << 20)}
MAX_PEAK_MIB, MAX_MEMORY_GROWTH, MAX_TIME_GROWTH = 1024, 1.1, 1.25


class SlateSampler:
    """Samples uniformly random slates, with clicks that follow the model."""

    def __init__(self, item_count, size, seed=0):
        self._rng, self._size = np.random.default_rng(seed), size
        self.scores = self._rng.normal(size=item_count)
        self.multipliers = np.arange(1, size + 1) ** -0.7
        self._weights = np.exp(self.scores)
        self._no_choice = self._weights.mean() * self.multipliers.sum() * (1 / CLICK_RATE - 1)
        # Fixed-width JSON values, each followed by a comma. The last one is the null winner.
        values = [f'"{item}",'.rjust(10) for item in range(item_count)] + ["null,".rjust(10)]
        self._values = np.array(values, "S10")

    def sample_records(self, count):
        """Return `count` JSON events."""
        slates = self._rng.integers(len(self.scores), size=(count, self._size))
        while (has_duplicate := (np.diff(np.sort(slates)) == 0).any(axis=1)).any():
            slates[has_duplicate] = self._rng.integers(
                len(self.scores), size=(has_duplicate.sum(), self._size)
            )
        totals = (self._weights[slates] * self.multipliers).cumsum(axis=1)
        thresholds = self._rng.random(count) * (totals[:, -1] + self._no_choice)
        chosen = (totals < thresholds[:, None]).sum(axis=1)
        winners = np.c_[slates, np.full(count, -1)][np.arange(count), chosen]
        prefixes = (np.full(count, text, "S10") for text in ('{"winner":', '"items": ['))
        columns = next(prefixes), self._values[winners], next(prefixes), self._values[slates]
        text = np.column_stack(columns).view(np.uint8)
        text = np.c_[text[:, :-1], np.tile(np.frombuffer(b"]}", np.uint8), (count, 1))]
        return text.view(f"S{text.shape[1]}").ravel().tolist()


class MeasuredInstance(ServiceInstance):
    def read_memory_mib(self, field):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) / 1024

    def read_progress(self):
        """Return the events, the snapshots, their solving and encoding seconds, and the MiB."""
        with urlopen(f"http://{self._http_address}/metrics", timeout=60) as response:
            lines = response.read().decode().splitlines()
        values = dict(line.rsplit(" ", 1) for line in lines if line.startswith("streamrank_"))
        stages = (f'stage_seconds_total{{stage="{stage}"}}' for stage in ("solve", "encode"))
        events, snapshots, *seconds = (
            float(values[f"streamrank_{name}"])
            for name in ("events_total", "snapshots_total", *stages)
        )
        return events, snapshots, sum(seconds), self.read_memory_mib("VmRSS")


def run_load(broker, topic, instance, sampler, event_count):
    """Produce `event_count` events. Return rows of the time and `read_progress`."""
    producer, sent_count, rows = peer.create_producer(broker, linger_ms=20), 0, []
    while not rows or rows[-1][1] < event_count:
        rows.append((time.monotonic(), *instance.read_progress()))
        if sent_count < min(event_count, rows[-1][1] + BACKLOG_EVENTS):
            for record in sampler.sample_records(min(CHUNK_EVENTS, event_count - sent_count)):
                producer.produce(topic, record)
                sent_count += 1
        else:
            time.sleep(0.2)
        producer.poll(0)
    return np.array(rows)


def summarize_interval(rows, start, end):
    """Return the events per second, maximum MiB, and ms per snapshot between two event counts."""
    first, last = rows[:, 1].searchsorted(start, "right") - 1, rows[:, 1].searchsorted(end)
    seconds, events, snapshots, snapshot_seconds, _ = rows[last] - rows[first]
    memory = rows[first : last + 1, 4].max()  # the median varies with the standard-error job
    return events / seconds, memory, 1e3 * snapshot_seconds / max(snapshots, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=20_000_000)
    parser.add_argument("--items", type=int, default=50_000)
    parser.add_argument("--size", type=int, default=20, help="items per slate")
    arguments = parser.parse_args()
    sampler, event_count = SlateSampler(arguments.items, arguments.size), arguments.events
    with (
        provide_broker() as broker,
        create_temporary_topic(broker, "slates", RETENTION) as topic,
        tempfile.TemporaryDirectory() as directory,
        MeasuredInstance(
            broker, topic, Path(directory), "--no-choice", "--position-bias"
        ) as service,
    ):
        service.wait_for_metrics(leader=1)
        rows = run_load(broker, topic, service, sampler, event_count)
        metrics = service.wait_for_metrics(board_events=event_count, converged=1)
        peak_mib = service.read_memory_mib("VmHWM")
        with streamrank.SnapshotReader(broker, topic) as reader:
            snapshot = reader.latest(timeout=60)

    print(f"{'events':>12}{'events/s':>12}{'maximum MiB':>12}{'ms/snapshot':>13}")
    for eighth in range(1, 9):
        end = event_count * eighth // 8
        rate, memory, milliseconds = summarize_interval(rows, end - event_count // 8, end)
        print(f"{end:12,}{rate:12,.0f}{memory:12.0f}{milliseconds:13.0f}")
    errors = snapshot.scores - sampler.scores[np.array(snapshot.items, int)]
    print(
        f"peak {peak_mib:.0f} MiB; {snapshot.likelihood} likelihood; RMS error {errors.std():.3f}"
    )
    print(f"{metrics['sets']:,.0f} sets; {metrics['checkpoints_total']:.0f} checkpoints")
    third, fourth = (
        summarize_interval(rows, event_count * n // 4, event_count * (n + 1) // 4) for n in (2, 3)
    )
    assert peak_mib < MAX_PEAK_MIB, f"the peak of {peak_mib:.0f} MiB exceeds {MAX_PEAK_MIB} MiB"
    if event_count >= 200 * arguments.items:  # with fewer, new (item, slot) pairs still appear
        assert fourth[1] < MAX_MEMORY_GROWTH * third[1], "memory grew in the second half"
        assert fourth[2] < MAX_TIME_GROWTH * third[2], "time per snapshot grew in the second half"


if __name__ == "__main__":
    main()
