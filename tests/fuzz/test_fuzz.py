import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamrank.boards import LocalBoardSet
from tests.fuzz import events
from tests.fuzz.model import ReferenceModel

pytestmark = pytest.mark.integration


def test_short_fuzz_run_with_bounds_checks_passes():
    command = [sys.executable, "-m", "tests.fuzz", "--scale", "0.5"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reports = list(map(json.loads, result.stdout.splitlines()))
    assert len(reports) == 6
    # Each target must cover both accepted and rejected inputs.
    for report in reports:
        assert report["rejected"] and (report.get("read") or report.get("counted")), report


ids = st.sampled_from(["a", "b", "c", 1, "1"])
json_values = st.recursive(
    ids | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)
groups = st.lists(ids, min_size=1, max_size=4, unique=True)
shapes = st.one_of(
    st.fixed_dictionaries({"winner": ids, "loser": ids}),
    st.fixed_dictionaries({"items": groups, "winner": ids | groups | st.none()}),
    st.fixed_dictionaries(
        {"ranking": st.lists(ids | groups, max_size=3)}, optional={"items": groups}
    ),
)
overrides = st.dictionaries(st.sampled_from(events.FIELDS), json_values, max_size=2)
boards = st.sampled_from(["default", *events.BOARDS])
event = st.builds(
    lambda shape, board, fields: shape | {"board": board} | fields, shapes, boards, overrides
)
records = (event | st.lists(event | json_values, max_size=3)).map(lambda v: json.dumps(v).encode())


@settings(deadline=None, derandomize=True)
@given(st.lists(records | st.binary(max_size=8), min_size=1, max_size=8))
def test_each_event_is_applied_atomically(values):
    boards = LocalBoardSet(events.OPTIONS, events.OVERRIDES)
    model = ReferenceModel(lambda name: events.OVERRIDES.get(name, events.OPTIONS))
    events.apply_and_check(boards, model, values, events.NOW, Counter())
    events.assert_matches_model(boards, model)
