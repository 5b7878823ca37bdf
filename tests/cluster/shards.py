"""A ShardGroup in this process, for testing the sharded algorithms without Ray."""

from itertools import compress

import orjson

from streamrank.boards.sharded_state import build_worker_states, join_states
from streamrank.cluster import messages
from streamrank.cluster.boards import ShardedBoardSet
from streamrank.cluster.shard import Shard, ShardConfig
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.events import decode_events
from streamrank.state import State

NOW = 2e9


class InProcessShardGroup(list, messages.ShardGroup):
    def __init__(self, shard_count, overrides=None, states=None, store=None, **options):
        store = store or StoreOptions.from_values()
        self.model = ShardConfig(ModelOptions.from_values(**options), overrides or {}, store)
        for state in states or [None] * shard_count:
            self.append(Shard(self.model, self[0].resolve_claims if self else None, state))
        self.boards = ShardedBoardSet(self.model, self)

    def call_all(self, method, arguments):
        return [method(shard, *call) for shard, call in zip(self, arguments, strict=True)]

    def export_state(self):
        return join_states([shard.export_state() for shard in self])

    def send_events(self, shard, events, cap=NOW):
        applied = self[shard].boards.apply_events(decode_events(events, cap))
        self.boards.record_changes(shard, self[shard].drain_changes())
        return applied

    def scatter_events(self, rng, events):
        indices = rng.integers(len(self), size=len(events))
        for shard in range(len(self)):
            self.send_events(shard, list(compress(events, indices == shard)))

    def solve_and_snapshot(self, name="default", **limits):
        self.boards.solve_boards(self.boards.names, **limits)
        return self.boards.build_snapshot(name)

    def restart_shards(self, added=0, **changes):
        state = self.export_state()
        state = State(orjson.loads(orjson.dumps(state.meta)), state.arrays)
        options = self.model.options.model_dump(exclude_unset=True) | changes
        states = build_worker_states(state, len(self) + added)
        return InProcessShardGroup(
            len(states), self.model.overrides, states, self.model.store, **options
        )
