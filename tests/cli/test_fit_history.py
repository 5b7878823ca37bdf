"""`fit --history`, `fit_history`, and the hint about dates."""

import csv
import io
import json
from datetime import UTC, datetime

import numpy as np
import pytest

import streamrank
from streamrank.batch.periods import compute_period_ends, parse_period
from streamrank.common.errors import OptionError
from tests.cli.test_evaluate import generate_drifting_events

DAY = 86400
EVENTS = generate_drifting_events(days=25)
HINT = "--half-life auto"


@pytest.mark.parametrize(
    "options", [{}, {"half_life": "5d", "anchor": "3=1"}, {"half_life": "auto"}]
)
def test_each_period_equals_a_fit_of_its_prefix_in_any_event_order(options):
    shuffled = np.random.default_rng(0).permutation(EVENTS).tolist()
    history = streamrank.fit_history(shuffled, "10d", **options)
    assert [snapshot.time.timestamp() / DAY for snapshot in history] == [0, 10, 20, 24]
    for snapshot in history:
        prefix = [event for event in shuffled if event["ts"] <= snapshot.time.timestamp()]
        expected = streamrank.fit(prefix, **options)
        indices = snapshot.find_all(expected.items)
        assert (snapshot.events, len(snapshot)) == (len(prefix), len(expected))
        assert snapshot.scores[indices] == pytest.approx(expected.scores, abs=2e-5)
        assert snapshot.se[indices] == pytest.approx(expected.se, abs=2e-5)
    assert history.to_pandas().groupby("time").size().tolist() == list(map(len, history))


@pytest.mark.parametrize(
    "period, time, expected",
    [
        ("1y", "1972-12-31T23:00", "1973-01-01"),
        ("1y", "1900-01-01", "1900-01-01"),
        ("10y", "1872-11-30", "1880-01-01"),
        ("1w", "2024-02-29", "2024-03-04"),
        ("1d", "1969-12-30T01:00", "1969-12-31"),
    ],
)
def test_periods_end_on_calendar_boundaries(period, time, expected):
    times = [datetime.fromisoformat(t).replace(tzinfo=UTC).timestamp() for t in (time, expected)]
    assert compute_period_ends(np.array(times[:1]), parse_period(period)).tolist() == times[1:]


def test_undated_marks_follow_the_previous_event_and_disconnected_periods_are_omitted():
    games = [("a", "b"), ("b", "a"), ("a", "b"), ("a", "b")]
    events = [{"winner": a, "loser": b, "ts": DAY * day} for day, (a, b) in enumerate(games)]
    events.insert(3, {"item": "b", "hidden": True})
    history = streamrank.fit_history(events, "1d", prior=0)
    assert [snapshot.items for snapshot in history] == [["a", "b"], ["a"], ["a"]]
    with pytest.raises(streamrank.DisconnectedError):
        streamrank.fit_history(events[:1], "1d", prior=0)
    with pytest.raises(OptionError, match="pick one with board="):
        streamrank.fit_history([events[0], events[1] | {"board": "other"}], "1d")


def test_all_output_formats_list_the_selected_items_of_each_period(cli, write_events, tmp_path):
    arguments = "fit", write_events(EVENTS), "--history", "10d", "--item", 3, "--item", 7
    rows = list(csv.DictReader(io.StringIO(cli(*arguments, "--format", "csv").stdout)))
    assert [row["time"][:10] for row in rows[::2]] == [f"1970-01-{d:02}" for d in (1, 11, 21, 25)]
    final = streamrank.fit(EVENTS)[rows[-1]["item"]]
    assert int(rows[-1]["rank"]) == final.rank
    assert float(rows[-1]["upper"]) == pytest.approx(final.score + 1.96 * final.se, abs=1e-4)
    messages = map(json.loads, cli(*arguments, "--format", "json").stdout.splitlines())
    scores = [(m["time"], str(item["score"])) for m in messages for item in m["items"]]
    assert scores == [(row["time"], row["score"]) for row in rows]
    table = cli(*arguments, "--plot", "plot.svg").stdout.splitlines()
    assert table[-1].split()[:4] == [
        "1970-01-25",
        str(final.rank),
        final.item,
        f"{final.score:+.3f}",
    ]
    assert "2 of 20 items" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--history", "0"], "from 1ms to 1000y"),
        (["--history", "soon"], "not a duration"),
        (["--history", "1d"], 'line 2: a history needs a "ts"'),
        (["--history", "1d", "--skip-invalid", "--item", "x"], "no item 'x'"),
        (["--history", "1d", "--suggest", 1], "cannot be used with --suggest"),
        (["--item", "a"], "needs --history"),
    ],
)
def test_invalid_history_input_is_rejected(cli, write_events, flags, message):
    result = cli("fit", write_events([EVENTS[0], {"winner": "a", "loser": "b"}]), *flags)
    assert result.exit_code and message in result.stderr


@pytest.mark.parametrize("row_count", [1, 10_000])
def test_fit_mentions_auto_only_if_the_dates_span_years(cli, write_events, row_count):
    def fit_until(date, *flags):
        lines = ["winner,loser,date", *["a,b,2020-01-01"] * row_count, f"b,a,{date}"]
        result = cli("fit", write_events(lines, "games.csv"), *flags)
        assert result.exit_code == 0
        return result.stderr

    assert HINT in fit_until("2023-06-01")
    assert HINT not in fit_until("2020-06-01") + fit_until("not a date")
    assert HINT not in fit_until("2023-06-01", "--half-life", "1y")
