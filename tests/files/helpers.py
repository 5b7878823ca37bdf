import json
from pathlib import Path

import pytest

import streamrank
from streamrank.config.read_options import FileOptions
from streamrank.files.sources import InputReader

CASES = Path(__file__).parent / "cases"


def assert_fit_fails(source, error_type, pattern, **options):
    with pytest.raises(error_type, match=pattern):
        streamrank.fit(source, **options)


def get_scores(snapshot):
    return dict(zip(snapshot.items, snapshot.scores, strict=True))


def read_records(path, **options):
    """Return the events that `send` would produce from `path`, and the notes that it prints."""
    with InputReader(path, FileOptions.from_values(**options)) as source:
        return list(map(json.loads, source.read_records(2e9))), source.skipped.format_notes()


def assert_wins(snapshot, wins):
    """Assert that a two-item board equals the fit of pair events with the win counts `wins`."""
    first, second = wins
    pairs = [(first, second), (second, first)]
    events = [{"winner": w, "loser": x, "weight": wins[w]} for w, x in pairs if wins[w]]
    assert sorted(snapshot.items) == sorted(wins)
    assert snapshot[first].comparisons == pytest.approx(sum(wins.values()))
    assert snapshot[first].score == pytest.approx(streamrank.fit(events)[first].score, abs=1e-4)
