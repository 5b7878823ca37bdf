"""Large columns, whose equal integers share a token and whose features are read in blocks."""

import numpy as np
import pytest

from streamrank import EventError, Ranker


@pytest.mark.parametrize("lowest", [0, -3, -(2**63), 2**63 - 10])
def test_repeated_integers_are_the_items_of_their_text(lowest):
    winners = np.arange(3000) % 5 * 2 + lowest  # the odd offsets are in the range, but unused
    ranker = Ranker()
    ranker.update_pairs(winners, np.full(3000, "x"))
    snapshot = ranker.solve()
    counts = dict(zip(snapshot.items, snapshot.comparisons, strict=True))
    assert counts == {"x": 3000} | {str(lowest + offset): 600 for offset in range(0, 10, 2)}


@pytest.mark.parametrize("index", [0, 4095, 4096, 9999])
def test_an_invalid_feature_is_reported_at_its_event(index):
    values = np.ones((2, 10_000, 2))
    values[1, index, 1] = np.inf
    ranker, items = Ranker(features="x,y"), np.arange(10_000)
    with pytest.raises(EventError, match=f"event {index}: .*y") as raised:
        ranker.update_pairs(items, items + 1, features={"x": values[0], "y": values[1]})
    assert raised.value.index == index
