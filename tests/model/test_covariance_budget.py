"""The estimate of the covariances' memory bounds what boards keep under their limits."""

from dataclasses import replace

import numpy as np
import pytest

from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions
from streamrank.events import decode_columns
from streamrank.model.covariance_budget import compute_covariance_limit, estimate_covariance_bytes
from streamrank.model.uncertainty import estimate_uncertainty


@pytest.mark.parametrize("board_count", [1, 3])
def test_the_estimate_is_a_close_upper_bound_for_boards_of_exact_size(board_count):
    boards, items = LocalBoardSet(ModelOptions.from_values()), np.arange(600)
    for name in range(board_count):
        columns = {"winner": items, "loser": np.roll(items, 1), "board": np.full(600, name)}
        boards.apply_events(decode_columns(columns, 0.0))
    boards.solve_boards(boards.names)
    kept_bytes = 0
    for name in boards.names:
        limit = compute_covariance_limit(board_count, boards[name].entry_count)
        inputs = replace(boards[name].build_covariance_input()[1], max_covariance_bytes=limit)
        kept_bytes += estimate_uncertainty(inputs).covariance.nbytes
    sizes = boards.get_sizes()
    estimate = estimate_covariance_bytes(board_count, sizes.items, sizes.edges)
    assert 0.98 * kept_bytes < estimate < 3 * kept_bytes  # the index arrays are counted by item


def test_the_estimate_of_many_boards_is_limited_by_the_shared_total():
    assert estimate_covariance_bytes(1000, 1_000_000, 0) == 32 << 20
