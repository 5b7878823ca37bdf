"""Conversion between the states of several shards and one combined State."""

from collections.abc import Sequence

import numpy as np

from streamrank.boards.decay import StoredClock, read_clocks
from streamrank.boards.general_state import SECTION_PREFIXES
from streamrank.common.errors import OptionError
from streamrank.state import State


def join_states(shards: Sequence[State]) -> State:
    arrays = {
        f"{i}/{name}": a for i, shard in enumerate(shards) for name, a in shard.arrays.items()
    }
    return State({"shards": [shard.meta for shard in shards]}, arrays)


def split_state(state: State) -> list[State]:
    """Invert `join_states`. An unsharded `state` is returned as the only element."""
    if "shards" not in state.meta:
        return [state]
    shards = [State(meta, {}) for meta in state.meta["shards"]]
    for key, array in state.arrays.items():
        index, name = key.split("/", 1)
        if index.isdigit():  # other prefixes are sections of the task
            shards[int(index)].arrays[name] = array
    return shards


def split_for_workers(state: State, worker_count: int) -> list[State]:
    """Return the stored shards. Raises OptionError unless `worker_count` workers can load them."""
    if "shards" not in state.meta:
        raise OptionError(
            "the stored counts were made without --ray: run without it, or reset the state and"
            " read the input again"
        )
    if len(shards := split_state(state)) > worker_count:
        raise OptionError(
            f"the stored counts are sharded across {len(shards)} workers: run with at least as"
            " many workers, or reset the state and read the input again"
        )
    return shards


def build_worker_states(state: State, worker_count: int) -> list[State]:
    """Return each worker's initial state, including the clocks of all boards.

    Any partitioning of the counts is valid, so an added worker starts with none.
    """
    shards = split_for_workers(state, worker_count)
    clocks = _merge_clocks(shards)
    shards += [_create_empty_state(shards[0]) for _ in range(worker_count - len(shards))]
    return [State({**shard.meta, "cluster_clocks": clocks}, shard.arrays) for shard in shards]


def _merge_clocks(shards: Sequence[State]) -> dict[str, StoredClock]:
    """Return each board's latest clock, so that all shards change `half_life` at the same time."""
    clocks: dict[str, StoredClock] = {}
    for shard in shards:
        for name, clock in read_clocks(shard).items():
            if name not in clocks or clock.newest > clocks[name].newest:
                clocks[name] = clock
    return clocks


def _create_empty_state(template: State) -> State:
    arrays = {
        name: np.asarray(array)[:0].copy()
        for name, array in template.arrays.items()
        if not name.startswith(SECTION_PREFIXES)
    }
    arrays |= {"starts": np.zeros(1, np.int64), "item_ids": np.frombuffer(b"[]", np.uint8)}
    return State({"boards": [], "options": []}, arrays)
