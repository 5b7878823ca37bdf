"""Fuzz targets for checkpoints with corrupt bytes, or with a valid encoding of invalid contents."""

import copy
import functools
import io
import random

import numpy as np

from streamrank.boards import LocalBoardSet
from streamrank.common.errors import StreamrankError
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.events import decode_events
from streamrank.formats.checkpoint import CheckpointError, read_state, write_state
from streamrank.state import State
from tests.boards.general_events import create_event
from tests.fuzz import events
from tests.fuzz.events import EDGE_VALUES, NOW, OPTIONS

STORE = StoreOptions.from_values(dedupe_window=16)
TERM_BOARDS = {
    "ladder": {"tie_model": "davidson", "half_life": "30d"},
    "arena": {"features": ["x", "y"], "no_choice": True, "position_bias": True},
}
OVERRIDES = events.OVERRIDES | {
    name: ModelOptions.from_values(**values) for name, values in TERM_BOARDS.items()
}


def apply_random_events(boards: LocalBoardSet, rng, count):
    valid_events = [events.create_valid_event(rng) for _ in range(count)]
    for name, values in TERM_BOARDS.items():
        valid_events += [create_event(rng, values) | {"board": name} for _ in range(count // 4)]
    valid_events.append({"items": [1, 2], "tie": True})
    boards.apply_events(decode_events(valid_events, NOW, True))


@functools.cache
def create_checkpoint(seed):
    boards, file = LocalBoardSet(OPTIONS, OVERRIDES, STORE), io.BytesIO()
    apply_random_events(boards, random.Random(seed), 40)
    events.solve_boards(boards)
    write_state(file, state := boards.export_state())
    return state, file.getvalue()


def run_bytes_round(rng, outcomes):
    """Check that corruption raises CheckpointError, unless the loaded state is unchanged."""
    state, data = create_checkpoint(rng.randrange(4))
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 5])):
        offset, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 512])
        patch = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size, b"9" * size, b""])
        data[offset : offset + rng.choice([size, size, size, 0, len(data)])] = patch
    try:
        actual = read_state(io.BytesIO(data), "the checkpoint")
    except CheckpointError:
        outcomes["rejected"] += 1
        return
    assert actual.meta == state.meta and actual.arrays.keys() == state.arrays.keys()
    for name, array in state.arrays.items():
        np.testing.assert_array_equal(actual.arrays[name], array, strict=True)
    outcomes["read"] += 1


def mutate_array(rng, array):
    draw, array = rng.random(), array.copy()
    if draw < 0.7 and array.size:
        if array.dtype.kind == "f":
            value = rng.choice([np.nan, np.inf, -np.inf, 0, -1, 1e300, -1e300, 1e-320, 3.5])
        else:
            existing = int(rng.choice(array.ravel())) % 2**62
            candidates = np.array([0, 1, -1, 200, 2**31, existing, existing + 1])
            value = rng.choice(candidates.astype(array.dtype))
        array.flat[rng.randrange(array.size)] = value
        return array
    dtype = rng.choice([np.int8, np.int64, np.float32])
    with np.errstate(all="ignore"):
        variants = [array[1:], array[:0], array[::-1], array[None], array.astype(dtype)]
    return rng.choice([*variants, np.concatenate([array, array]), np.array(3)])


def run_contents_round(rng, outcomes):
    """Check that a mutated state raises StreamrankError, or else restores to usable boards."""
    state, _ = create_checkpoint(rng.randrange(4))
    meta, arrays = copy.deepcopy(state.meta), dict(state.arrays)
    draw, name = rng.random(), rng.choice(sorted(arrays))
    if draw < 0.03:
        del arrays[name]
    elif draw < 0.15:
        container = rng.choice([meta, meta["boards"], meta["options"], meta["options"][0]])
        keys = list(container) if isinstance(container, dict) else range(len(container))
        container[rng.choice(keys)] = rng.choice([*EDGE_VALUES, *meta["boards"]])
    else:
        arrays[name] = mutate_array(rng, arrays[name])
    try:
        boards = LocalBoardSet.from_state(State(meta, arrays), OPTIONS, OVERRIDES, STORE)
    except StreamrankError:
        outcomes["rejected"] += 1
        return
    apply_random_events(boards, rng, 10)
    events.solve_boards(boards)
    LocalBoardSet.from_state(boards.export_state(), OPTIONS, OVERRIDES, STORE)
    outcomes["read"] += 1
