"""The memory estimates, against the peak that tracemalloc measures."""

import tracemalloc

import numpy as np
import orjson
import pytest

from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_events


def measure_peak_bytes(operation):
    tracemalloc.start()
    try:
        operation()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("event_count", "item_count"), [(20_000, 2), (20, 200)])
def test_the_estimates_bound_the_memory_of_a_batch_and_of_a_state(event_count, item_count):
    rng, boards = np.random.default_rng(0), LocalBoardSet(ModelOptions())
    boards.apply_events(decode_events([{"ranking": [1, 2, 3]}], 0.0))  # loads the kernels
    boards.export_state()
    for _ in range(3):
        rankings = rng.permutation(50_000)[: event_count * item_count].reshape(-1, item_count)
        events = decode_events([{"ranking": ranking} for ranking in rankings.tolist()], 0.0)
        size_before, estimate = boards.get_sizes().bytes, boards.estimate_apply_bytes(events)
        boards.apply_events(events)
        assert boards.get_sizes().bytes - size_before <= estimate <= 10 * boards.get_sizes().bytes
    # tracemalloc also counts pages that are never written: the residual arrays, and the spare
    # capacity of orjson's output buffer.
    names = boards["default"].catalogue.names
    spare_bytes = measure_peak_bytes(lambda: orjson.dumps(names)) - len(orjson.dumps(names))
    unwritten_bytes = 24 * boards.get_sizes().edges + spare_bytes
    peak = measure_peak_bytes(boards.export_state)
    assert peak - unwritten_bytes <= boards.estimate_state_bytes() <= 3 * peak


@pytest.mark.parametrize(
    ("side_count", "team_size", "feature_count", "rank_step"),
    [(2, 1, 4, 1), (2, 5, 0, 1), (2, 1, 0, 0), (30, 2, 1, 1)],
)
def test_the_estimates_bound_general_rows(side_count, team_size, feature_count, rank_step):
    rng, names = np.random.default_rng(0), [f"x{i}" for i in range(feature_count)]
    boards = LocalBoardSet(ModelOptions.from_values(features=names))

    def create_event():
        teams = rng.choice(500, (side_count, team_size), replace=False).tolist()
        features = {name: rng.random(side_count).tolist() for name in names}
        ranks = [side * rank_step for side in range(side_count)]
        return {"teams": teams, "ranks": ranks, "features": features}

    for _ in range(3):
        events = decode_events([create_event() for _ in range(8000 // side_count)], 0.0)
        size_before, estimate = boards.get_sizes().bytes, boards.estimate_apply_bytes(events)
        boards.apply_events(events)
        assert boards.get_sizes().bytes - size_before <= estimate <= 20 * boards.get_sizes().bytes
        boards.export_state()  # loads the kernels
    peak, unwritten_bytes = measure_peak_bytes(boards.export_state), 24 * boards.get_sizes().edges
    if boards["default"].has_general_rows:
        unwritten_bytes = 0
    assert peak - unwritten_bytes <= boards.estimate_state_bytes() <= 3 * peak
