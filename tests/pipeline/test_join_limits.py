"""At the store's limits, the join's results do not depend on where steps end."""

import random

import orjson
import pytest

from tests.pipeline.test_join import VIEWS, JoinDriver, create_click, create_impression

INPUTS = [
    {"topic": "views", "kind": kind, "where": {"type": kind}}
    for kind in ("impression", "click", "comparison")
]


def ingest_in_steps(rows, step_size, **flags):
    driver = JoinDriver(inputs=INPUTS, **flags)
    for start in range(0, len(rows), step_size):
        driver.ingest_rows(VIEWS, *rows[start : start + step_size])
    snapshots = driver.solve_boards(*sorted(driver.task.board_names))
    return snapshots, [orjson.loads(letter.value) for letter in driver.dead_letters]


@pytest.mark.parametrize("step_size", [1, 3])
def test_a_set_that_an_amendment_replaces_counts_towards_max_set_members(step_size):
    """With 4 of 8 items clicked, the sets have 28 members. With all 8, they have 24."""
    rows = [create_impression(0, "abcdefgh", id="v", type="impression")]
    rows += [create_click(1, item, impression="v", type="click") for item in "abcdefgh"]
    (first,), _ = ingest_in_steps(rows, step_size, max_set_members=25)
    (second,), _ = ingest_in_steps(rows, len(rows), max_set_members=25)
    assert first.likelihood == second.likelihood == "pairwise"


@pytest.mark.parametrize("limit", [{"max_items": 30}, {"max_boards": 3}], ids=str)
def test_comparisons_and_impressions_reach_a_limit_in_record_order(limit):
    rng, rows = random.Random(0), []
    for number in range(40):
        items, board = [f"i{n}" for n in rng.sample(range(30), 3)], f"b{rng.randrange(6)}"
        pair = {"winner": f"p{number % 7}", "loser": items[0], "board": [f"c{number % 2}", board]}
        rows += [
            create_impression(number, items, id=number, board=board, type="impression"),
            create_click(number, items[1], impression=number, type="click"),
            {**pair, "features": {"length": [1, 2]}, "type": "comparison"},
        ]
    expected_snapshots, expected_letters = ingest_in_steps(rows, 1, **limit)
    assert {row["type"] for row in expected_letters} == {"impression", "comparison"}
    for step_size in (7, len(rows)):
        snapshots, letters = ingest_in_steps(rows, step_size, **limit)
        assert letters == expected_letters
        for snapshot, expected in zip(snapshots, expected_snapshots, strict=True):
            assert (snapshot.board, snapshot.events) == (expected.board, expected.events)
            assert dict(zip(snapshot.items, snapshot.scores, strict=True)) == pytest.approx(
                dict(zip(expected.items, expected.scores, strict=True)), abs=1e-5
            )
