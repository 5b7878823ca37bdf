"""Slates, and impressions and clicks to join, for the chaos run and the soak, with their audit.

Both streams cycle through one pool of slates, so each board must equal a weighted fit of the pool.
"""

import numpy as np
import orjson

import streamrank
from streamrank.kafka.client import Connection, create_topics
from tests.pipeline.join_log import START_TIME
from tests.service.instances import read_dead_letters, wait_until

BOARDS = ("slates", "joined")
MODEL = {"no_choice": True, "position_bias": True}
_WINDOW = 40  # in seconds of event time, which advances by one second for each batch
_PARTITION_COUNT = 2


class SlateLoad:
    """`max_set_members` is crossed after `max_set_members / slate_size` slates."""

    def __init__(self, topic, item_count, slate_size, max_set_members, seed):
        self.topic, self.max_set_members = topic, max_set_members
        self.topics = [f"{topic}-{name}" for name in ("slates", "views", "taps")]
        self.slate_count = self.record_count = self.click_count = 0
        self._pool = create_slates(item_count, slate_size, 4 * max_set_members // slate_size, seed)
        self._batch_count, self._late_clicks, self._orphan_positions = 0, [], []

    @property
    def has_crossed_limit(self):
        return self.slate_count >= len(self._pool) // 2

    def create_config(self):
        lines = [f"join_window = {_WINDOW}"]
        for board in BOARDS:
            lines += [f"[boards.{board}]", f"max_set_members = {self.max_set_members}"]
            lines += [f"{option} = true" for option in MODEL]
        kinds = ("comparison", "comparison", "impression", "click")
        for topic, kind in zip([self.topic, *self.topics], kinds, strict=True):
            lines += ["[[inputs]]", f'topic = "{topic}"', f'kind = "{kind}"']
        return "\n".join(lines)

    def create_topics(self, address):
        create_topics(Connection(address), {topic: {} for topic in self.topics}, _PARTITION_COUNT)

    def produce_batch(self, writer, size):
        """Send `size` slates to each board, with repeated, early, late and orphan records."""
        slates, views, taps = self.topics
        self._batch_count += 1
        ts = START_TIME + self._batch_count
        self._produce_late_clicks(writer)
        for number in range(self.slate_count, self.slate_count + size):
            slate = self._pool[number % len(self._pool)]
            self._produce_row(writer, slates, slate | {"board": "slates"})
            copy_count = 1 if number % 11 else 2
            if slate["winner"] is not None:
                self.click_count += 1
                click = {"impression": number, "item": slate["winner"], "ts": ts}
                self._late_clicks += [click] * (copy_count - (number % 3 == 0))
                if number % 3 == 0:
                    self._produce_row(writer, taps, click)
            impression = {"id": number, "items": slate["items"], "board": "joined", "ts": ts}
            for _ in range(copy_count):
                self._produce_row(writer, views, impression)
        self.slate_count += size
        orphan = {"impression": "missing", "item": "a", "ts": ts}
        self._produce_row(writer, taps, orphan, on_delivery=self._record_orphan)
        # Event time must not advance while the broker is down, or matches would expire.
        assert writer.flush(600) == 0

    def close_impressions(self, writer):
        """Send the remaining clicks, then one impression, on another board, that expires all."""
        self._produce_late_clicks(writer)
        assert writer.flush(600) == 0
        ts = START_TIME + self._batch_count + 3 * _WINDOW
        self._produce_row(
            writer, self.topics[1], {"id": "last", "items": ["a"], "board": "last", "ts": ts}
        )
        assert writer.flush(600) == 0

    def audit_output(self, address, leader):
        """Return the statistics and the violated guarantees, after `close_impressions`."""
        leader.wait_for_metrics(open_impressions=1, lag_records=0, waiting_boards=0, converged=1)
        repeats = np.bincount(np.arange(self.slate_count) % len(self._pool)).tolist()
        events = [slate | {"weight": n} for slate, n in zip(self._pool, repeats, strict=False)]
        fit = streamrank.fit(events, **MODEL, max_set_members=0, tol=1e-9)
        errors, violations = [], []
        with streamrank.SnapshotReader(address, self.topic) as reader:
            for board in BOARDS:
                snapshot = reader.latest(board, timeout=60)
                error, failures = audit_snapshot(snapshot, events, fit)
                errors.append(error)
                violations += [f"{board}: {failure}" for failure in failures]

        def read_orphans():
            return sorted(read_dead_letters(address, self.topic, self.topics[2]))

        if wait_until(read_orphans) != sorted(self._orphan_positions):
            violations.append("the dead letters of clicks are not exact")
        statistics = {"slates per board": self.slate_count, "clicks": self.click_count}
        return statistics | {"largest slate score error": max(errors)}, violations

    def _produce_late_clicks(self, writer):
        for click in self._late_clicks:
            self._produce_row(writer, self.topics[2], click)
        self._late_clicks = []

    def _produce_row(self, writer, topic, row, **options):
        self.record_count += 1
        partition = self.record_count % _PARTITION_COUNT
        writer.produce(topic, orjson.dumps(row), partition=partition, **options)

    def _record_orphan(self, error, message):
        assert error is None, error
        self._orphan_positions.append((message.partition(), message.offset()))


def create_slates(item_count, slate_size, slate_count, seed):
    """Draw single clicks from the model, so that a pairwise board's state is bounded."""
    rng = np.random.default_rng(seed)
    scores, slates = rng.normal(size=item_count), []
    for _ in range(slate_count):
        members = rng.choice(item_count, slate_size, replace=False)
        utilities = np.r_[scores[members] - np.log1p(np.arange(slate_size)), 1.0]
        items = [f"sku-{member}" for member in members]
        choice = np.argmax(utilities + rng.gumbel(size=slate_size + 1))
        slates.append({"items": items, "winner": [*items, None][choice]})
    return slates


def audit_snapshot(snapshot, events, fit):
    """Compare `snapshot` with the weighted `events`. Return the score error and the failures."""
    shown = dict.fromkeys(fit.items, 0)
    for event in events:
        for item in shown.keys() & event["items"]:
            shown[item] += event["weight"]
    expected = dict(zip(fit.items, fit.scores, strict=True))
    scores = zip(snapshot.items, snapshot.scores, strict=True)
    error = float(max(abs(score - expected.get(item, np.inf)) for item, score in scores))
    comparisons = dict(zip(snapshot.items, snapshot.comparisons.round(6), strict=True))
    guarantees = {
        "events are not exact": snapshot.events == sum(event["weight"] for event in events),
        "counts are not exact": comparisons == shown,
        "max_set_members was not applied": snapshot.likelihood == "pairwise",
        "scores differ from the batch fit": error < 1e-5,
        "positions differ from the batch fit": np.allclose(snapshot.positions, fit.positions, 1e-5),
    }
    return error, [message for message, holds in guarantees.items() if not holds]
