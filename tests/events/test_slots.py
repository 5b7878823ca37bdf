"""The field `slots`, and slot numbers in long-form files."""

import numpy as np
import pytest

import streamrank
from streamrank.common.errors import EventError
from streamrank.events import decode_events
from tests.support import solve_events

OPTIONS = {"no_choice": True, "position_bias": True}
CLICK = {"items": ["a", "b"], "winner": "b"}
INVALID_SLOTS = [[1], [1, 2, 3], [0, 1], [1, 2.5], [1, None], [True, 2], ["1", "2"], "12", 3, {}]
INVALID_SLOTS += [[], [[1], [2]], [1, 10**400], [1, float("nan")]]
# (slot, clicks, impressions with no click): the odds are 1/2, 1/4 and 1/8.
CLICK_COUNTS = [(1, 1000, 2000), (2, 1000, 4000), (5, 1000, 8000)]


def decode_slots(event):
    batch = decode_events([{"winner": "x", "loser": "y"}, event], 0.0)
    participants = batch.participants[2:]
    items = batch.tokens.decode_strings(participants["token"])
    return dict(zip(items, (participants["slot"].astype(int) + 1).tolist(), strict=True))


def assert_recovers_multipliers(snapshot):
    assert np.take(snapshot.positions, [0, 1, 4]) == pytest.approx([1, 0.5, 0.25], rel=1e-4)


@pytest.mark.parametrize(
    "outcome", [{"winner": "c"}, {"winner": None}, {"tie": True}, {"ranking": ["b", ["c", "a"]]}]
)
@pytest.mark.parametrize("slots", [[7, 2, 2], (7.0, 2, 2), np.array([7, 2, 2])])
def test_slots_align_with_items_in_every_shape(outcome, slots):
    event = {"items": ["a", "b", "c"], "slots": slots} | outcome
    assert decode_slots(event) == {"a": 7, "b": 2, "c": 2}


def test_slots_past_the_last_multiplier_share_it():
    event = {"items": list(range(200)), "slots": list(range(200, 0, -1)), "winner": 150}
    assert decode_slots(event) == {str(item): min(200 - item, 128) for item in range(200)}


def test_slates_of_one_item_fit_the_multipliers_of_their_slots():
    events = [
        {"items": ["a"], "slots": [slot], "winner": winner, "weight": weight}
        for slot, *weights in CLICK_COUNTS
        for winner, weight in zip(("a", None), weights, strict=True)
    ]
    assert_recovers_multipliers(solve_events(events, **OPTIONS))


@pytest.mark.parametrize(
    "event",
    [*(CLICK | {"slots": s} for s in INVALID_SLOTS), {"ranking": ["b", "a"], "slots": [1, 2]}],
    ids=lambda event: str(event["slots"])[:20],
)
def test_invalid_slots_are_rejected_only_under_position_bias(event):
    with pytest.raises(EventError, match='"slots" must be a list of integers from 1'):
        streamrank.Ranker(position_bias=True).update([CLICK, event])
    assert solve_events([CLICK, event]).scores == pytest.approx(solve_events([CLICK] * 2).scores)


def test_slots_are_part_of_the_payload_only_under_position_bias():
    event = CLICK | {"id": 1}
    assert solve_events([event, event | {"slots": [4, 2]}]).events == 1
    same_slots = [event | {"slots": None}, event | {"items": ["b", "a"], "slots": [2, 1]}]
    assert solve_events([event, *same_slots], position_bias=True).events == 1
    with pytest.raises(EventError, match="different content"):
        solve_events([event, event | {"slots": [4, 2]}], position_bias=True)


@pytest.mark.parametrize("first_slot", [0, 1])
def test_slot_numbers_in_a_long_form_file_are_positions(tmp_path, first_slot):
    rows = [
        f"{slot}-{chosen},a,{slot - 1 + first_slot},{chosen},{weight}\n"
        for slot, *weights in CLICK_COUNTS
        for chosen, weight in zip((1, 0), weights, strict=True)
    ]
    (path := tmp_path / "log.csv").write_text("group,item,slot,chosen,weight\n" + "".join(rows))
    assert_recovers_multipliers(streamrank.fit(path, columns={"weight": "weight"}, **OPTIONS))


@pytest.mark.parametrize("slot", ["1.5", "-1"])
def test_an_invalid_slot_number_in_a_file_names_its_line(tmp_path, slot):
    (path := tmp_path / "log.csv").write_text(f"group,item,slot,chosen\n1,a,1,1\n1,b,{slot},0\n")
    with pytest.raises(EventError, match=r"line 3.*a display slot is an integer from 1"):
        streamrank.fit(path, **OPTIONS)
    assert streamrank.fit(path).events == 1
