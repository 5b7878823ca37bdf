"""The workloads of the drain benchmark: records, service options and reference scores."""

import uuid
from contextlib import contextmanager
from itertools import islice

import confluent_kafka
import numpy as np
import orjson

import streamrank
from benchmarks.games import GameSampler
from benchmarks.topics import create_temporary_topic, wait_for_end_offset

SLATE_SIZE = 10
_SLATE_CHUNK = 50_000


class Backlog:
    """Sampled games as 48-byte records."""

    def __init__(self, events, items, seed=0, partition_count=1):
        self.events, self.partition_count, self.options = events, partition_count, {}
        names = np.array([f"player-{i}" for i in range(items)], object)
        fit = self.sample_events(names, seed).solve(tol=1e-8)
        self.scores = dict(zip(fit.items, fit.scores, strict=True))

    def sample_events(self, names, seed):
        """Store the events, and return a Ranker that has counted them."""
        games = GameSampler(len(names), seed).sample_games(self.events)
        self.winners, self.losers = (names[column].tolist() for column in games)
        ranker = streamrank.Ranker()
        ranker.update_pairs(self.winners, self.losers)
        return ranker

    def generate_events(self):
        for winner, loser in zip(self.winners, self.losers, strict=True):
            yield {"winner": winner, "loser": loser}

    def generate_records(self):
        return map(orjson.dumps, self.generate_events())

    @contextmanager
    def produce_topic(self, broker, batch_size, codec):
        """Yield a temporary topic that contains the events."""
        config = {
            "bootstrap.servers": broker,
            "batch.num.messages": batch_size,
            "compression.type": codec,
            "queue.buffering.max.messages": 0,
            "message.timeout.ms": 0,
            "acks": 1,  # with 0, records sent before a new partition has its leader are lost
        }
        with create_temporary_topic(broker, "drain", partitions=self.partition_count) as topic:
            producer = confluent_kafka.Producer(config)
            for index, record in enumerate(self.generate_records()):
                producer.produce(topic, record, partition=index % self.partition_count)
            producer.flush()
            wait_for_end_offset(broker, topic, self.events, self.partition_count)
            yield topic


class RichBacklog(Backlog):
    """The same games as 200-byte records, with a UUID, an ISO time and unused nested fields."""

    def generate_events(self):
        rng = np.random.default_rng(0)
        start = np.datetime64("2025-01-01T00:00:00.000")
        times = np.datetime_as_string(start + 7 * np.arange(self.events), timezone="UTC")
        id_bytes = rng.bytes(16 * self.events)
        for index, event in enumerate(super().generate_events()):
            event_id = uuid.UUID(bytes=id_bytes[16 * index : 16 * index + 16])
            session = {"number": index % 1000, "tags": ["new", "ab"]}
            context = {"app": "web", "session": session}
            yield {"id": event_id, "ts": str(times[index]), **event, "context": context}


class SlateBacklog(Backlog):
    """Distinct slates, clicked under position bias. The service converts them to pairs."""

    def sample_events(self, names, seed):
        rng, shape = np.random.default_rng(seed), (self.events, SLATE_SIZE)
        steps = rng.integers(1, len(names) // SLATE_SIZE, shape)
        indices = (rng.integers(len(names), size=(self.events, 1)) + steps.cumsum(1)) % len(names)
        indices = rng.permuted(indices, axis=1)
        utilities = rng.normal(size=len(names))[indices] - np.log(np.arange(1, SLATE_SIZE + 1))
        utilities += rng.gumbel(size=shape)
        is_clicked = utilities.max(1) > 2.5 + rng.gumbel(size=self.events)
        self.slates, self.click_count = names[indices], int(is_clicked.sum())
        chosen = self.slates[np.arange(self.events), utilities.argmax(1)]
        self.winners = np.where(is_clicked, chosen, None)
        self.options = {"no_choice": True, "position_bias": True}
        ranker = streamrank.Ranker(**self.options, max_set_members=2_000_000)  # as in the service
        events = self.generate_events()
        while chunk := list(islice(events, _SLATE_CHUNK)):
            ranker.update(chunk)
        return ranker

    def generate_events(self):
        for slate, winner in zip(self.slates, self.winners, strict=True):
            yield {"items": slate.tolist(), "winner": winner}


class MappedSlateBacklog(SlateBacklog):
    """The same slates as lists of objects, which the service reads through `shown[].sku`."""

    def produce_topic(self, broker, batch_size, codec):
        self.options |= {"columns": {"items": "shown[].sku", "winner": "winner"}}
        return super().produce_topic(broker, batch_size, codec)

    def generate_records(self):
        for event in self.generate_events():
            shown = [{"sku": item} for item in event["items"]]
            yield orjson.dumps({"shown": shown, "winner": event["winner"]})


class PaddedSlateBacklog(SlateBacklog):
    """Unmapped slates, with an unused field that gives them the size of the mapped ones."""

    def generate_records(self):
        padding = "x" * (SLATE_SIZE * len('{"sku":}') - len(',"pad":""'))
        return (orjson.dumps(event | {"pad": padding}) for event in self.generate_events())


BACKLOGS = {"pairs": Backlog, "rich": RichBacklog, "slates": SlateBacklog}
