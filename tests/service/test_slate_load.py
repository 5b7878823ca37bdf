"""The audit of the chaos run's and the soak's slates detects each kind of error."""

import pytest

import streamrank
from tests.service.slate_load import MODEL, audit_snapshot, create_slates

EVENTS = [slate | {"weight": 1} for slate in create_slates(20, 4, 400, seed=0)]
CLICKED = next(event for event in EVENTS if event["winner"])
OTHERS = [event for event in EVENTS if event is not CLICKED]


@pytest.mark.parametrize(
    ("counted", "limit", "expected"),
    [
        (EVENTS, 500, None),
        (EVENTS, None, "max_set_members was not applied"),
        (OTHERS, 500, "events are not exact"),
        ([*EVENTS, CLICKED], 500, "counts are not exact"),
        ([*OTHERS, CLICKED | {"winner": None}], 500, "scores differ from the batch fit"),
        ([*OTHERS, CLICKED | {"slots": [4, 3, 2, 1]}], 500, "positions differ from the batch fit"),
    ],
)
def test_the_audit_detects_one_wrong_event(counted, limit, expected):
    fit = streamrank.fit(EVENTS, **MODEL, max_set_members=0, tol=1e-9)
    snapshot = streamrank.fit(counted, **MODEL, max_set_members=limit)
    _, failures = audit_snapshot(snapshot, EVENTS, fit)
    assert expected in failures if expected else failures == []
