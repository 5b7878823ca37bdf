import json
import math

import numpy as np
import pytest

from streamrank.common.errors import OptionError
from streamrank.formats.snapshots import encode_snapshot
from streamrank.snapshot import Convergence
from tests.published import make_snapshot


def list_item_ids(message):
    return [row["item"] for row in json.loads(message)["items"]]


def test_the_message_has_the_documented_fields():
    snapshot = make_snapshot(
        {"b": 0.0, "a": math.log(3)},
        se=np.array([np.nan, 0.5]),
        comparisons=np.array([4.0, 2.5]),
        component=np.array([0, 1]),
        components=2,
        version=17,
        events=4,
        offsets={"T": {0: 9}},
    )
    row = ("item", "rank", "weight", "score", "se", "comparisons", "component")
    row += ("best_rank", "worst_rank")
    top_row = ("a", 1, pytest.approx(0.75), math.log(3), 0.5, 2.5, 1, 1, 2)
    new_row = ("b", 2, pytest.approx(0.25), 0.0, None, 4, 0, None, None)
    assert json.loads(encode_snapshot(snapshot)) == {
        "format": 1,
        "board": "default",
        "version": 17,
        "time": "2027-01-02T12:00:00Z",
        "estimator": "asr-mle",
        "likelihood": "full",
        "prior": 1.0,
        "half_life": None,
        "events": 4,
        "item_count": 2,
        "components": 2,
        "offsets": {"T": {"0": 9}},
        "convergence": {"converged": True, "iterations": 3, "residual": 2e-9, "error": 4e-7},
        "items": [dict(zip(row, values, strict=True)) for values in (top_row, new_row)],
    }


def test_positions_and_the_no_choice_score_appear_where_they_apply():
    snapshot = make_snapshot({"a": 0.0}, positions=(1.0, 0.5), no_choice_score=0.0)
    message = json.loads(encode_snapshot(snapshot))
    assert (message["positions"], message["no_choice_score"]) == ([1.0, 0.5], 0.0)


def test_an_unknown_error_and_an_empty_board_are_valid_json():
    convergence = Convergence(np.False_, np.int64(0), np.float64(1), math.inf)
    message = json.loads(encode_snapshot(make_snapshot({}, convergence=convergence, time=None)))
    assert message["items"] == []
    assert message["time"] is message["convergence"]["error"] is None


def test_an_item_with_a_large_se_ranks_first_by_score_but_not_by_lower_bound():
    snapshot = make_snapshot({"new": 2.0, "old": 1.0, "poor": -3.0}, se=np.array([1.0, 0.1, 0.1]))
    assert list_item_ids(encode_snapshot(snapshot, 2)) == ["new", "old"]
    assert list_item_ids(encode_snapshot(snapshot, 2, "lower")) == ["old", "new"]


@pytest.mark.parametrize("filler", ["x", "\x01", '"', "é"])
def test_long_ids_shorten_the_list_no_more_than_the_limit_requires(filler):
    names = [f"{rank:04}{filler * 500}" for rank in range(300)]
    snapshot = make_snapshot({name: -rank / 100 for rank, name in enumerate(names)})
    message = encode_snapshot(snapshot, 1000, max_bytes=65_536)
    count = len(list_item_ids(message))
    assert list_item_ids(message) == names[:count]
    assert json.loads(message)["item_count"] == 300
    assert len(message) <= 65_536 < len(encode_snapshot(snapshot, count + 1))
    assert encode_snapshot(snapshot, 1000, max_bytes=len(message)) == message
    shorter = encode_snapshot(snapshot, 1000, max_bytes=len(message) - 1)
    assert len(list_item_ids(shorter)) == count - 1


def test_a_limit_below_the_summary_is_an_error():
    snapshot = make_snapshot({"a": 0.0}, offsets={"T": dict.fromkeys(range(20_000), 1)})
    with pytest.raises(OptionError, match="max_message_bytes is too small"):
        encode_snapshot(snapshot, max_bytes=65_536)
