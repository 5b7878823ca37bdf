"""Runs a task on a fake clock, so that no test depends on the speed of the machine."""

import json
import threading

import numpy as np

from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.formats.records import Record, Records
from streamrank.formats.weights_assembler import WeightsAssembler
from streamrank.pipeline.task import LocalTask, TaskOptions

EPOCH = 1.8e9
WIN = {"winner": "a", "loser": "b"}


def create_records(values, first_offset=0, partition=0, timestamp=None):
    """Build the `Records` that a source would return for events, bytes or `Record` objects."""
    originals = [
        v if isinstance(v, Record) else Record(None, v if isinstance(v, bytes) else encode_json(v))
        for v in values
    ]
    return Records(
        "T",
        partition,
        [record.value or b"" for record in originals],
        np.arange(first_offset, first_offset + len(values)),
        None if timestamp is None else np.full(len(values), timestamp),
        first_offset + len(values),
        originals.__getitem__,
    )


def encode_json(value):
    return json.dumps(value, separators=(",", ":")).encode()


def get_error_message(dead_letter):
    return dict(dead_letter.headers)["__connect.errors.exception.message"].decode()


def generate_games(count, item_count, seed=0, board="default"):
    rng = np.random.default_rng(seed)
    first = rng.integers(item_count, size=count)
    second = (first + rng.integers(1, item_count, size=count)) % item_count
    return [
        {"winner": str(a), "loser": str(b), "board": board}
        for a, b in zip(first.tolist(), second.tolist(), strict=True)
    ]


def assemble_snapshot(messages, board="default"):
    assembler = WeightsAssembler()
    for message in messages:
        assembler.add_record(message.key, message.value)
    return assembler.get_latest_snapshot(board)


class TaskDriver:
    """Each clock reading advances the time by `tick` seconds, which simulates work."""

    def __init__(self, tick=1e-4, weights=True, model=None, **options):
        self.time, self.tick = 0.0, tick
        self.boards = LocalBoardSet(model or ModelOptions())
        self.task = LocalTask(self.boards, TaskOptions(**options), weights, self.read_clock)
        self.log = []

    def read_clock(self):
        self.time += self.tick
        return self.time

    def ingest_values(self, values, age=0.0):
        offset = self.task.offsets.get("T", {}).get(0, 0)
        now = EPOCH + self.time
        return self.task.ingest_batch([create_records(values, offset, timestamp=now - age)], now)

    def publish_slice(self, idle=False):
        """Publish one time slice, and return its parsed snapshot messages."""
        return self._log_messages(self.task.publish_snapshots(EPOCH + self.time, idle))

    def publish_final(self):
        return self._log_messages(self.task.publish_final_snapshots(EPOCH + self.time))

    def run_until_idle(self):
        snapshots = []
        for _ in range(10_000):
            if self.task.is_finished:
                return snapshots
            for thread in threading.enumerate():
                if thread.name == "se":
                    thread.join()
            self.time += self.task.get_wait_seconds()
            snapshots += self.publish_slice(idle=True)
        raise AssertionError("the task still has work after 10,000 time slices")

    def read_weights(self, board="default"):
        """Return the snapshot that a reader of the weights topic assembles."""
        return assemble_snapshot([m for m in self.log if m.stream == "weights"], board)

    def _log_messages(self, messages):
        self.log += messages
        return [json.loads(m.value) for m in messages if m.stream == "snapshots"]
