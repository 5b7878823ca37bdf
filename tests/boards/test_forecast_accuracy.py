"""`half_life = "auto"` on real streams. The limits are near the best tuned peers on each."""

import pytest

from benchmarks.forecasts import (
    NOW,
    WITH_MARGINS,
    compute_test_loss,
    read_games,
    read_shuffled_votes,
)
from streamrank.events import decode_events


@pytest.mark.parametrize(
    ("name", "max_loss", "max_loss_with_margins"),
    [("football", 0.5595, 0.5420), ("tennis", 0.5730, None), ("nfl", 0.6435, 0.6265)],
)
def test_last_quarter_loss_is_within_the_limit(data, name, max_loss, max_loss_with_margins):
    events = decode_events(read_games(data, name), NOW)
    assert compute_test_loss(events, half_life="auto") <= max_loss
    if max_loss_with_margins:
        assert compute_test_loss(events, half_life="auto", **WITH_MARGINS) <= max_loss_with_margins


def test_constant_strengths_are_predicted_as_well_as_without_decay(data):
    votes = read_shuffled_votes(data, 200_000)
    assert compute_test_loss(votes, half_life="auto") <= compute_test_loss(votes) + 0.001
