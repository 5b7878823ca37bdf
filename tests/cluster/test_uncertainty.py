"""Standard errors and the covariance as sums over shards, against those of one process."""

import numpy as np
import pytest

from tests.cluster.shards import InProcessShardGroup
from tests.model.test_uncertainty import (
    SCENARIOS,
    build_snapshot,
    generate_scenario,
    get_gap_errors,
    get_other_errors,
)
from tests.support import solve_events


@pytest.mark.parametrize("exact_size", [0, 1500])
@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_errors_on_shards_match_those_in_one_process(scenario, exact_size):
    events = generate_scenario(scenario, event_count=500) * 2  # equal rows on different shards
    events = [event | {"ts": 1e9 + index} for index, event in enumerate(events)]
    shards = InProcessShardGroup(3, half_life=2000, **scenario.options)
    shards.scatter_events(np.random.default_rng(0), events)
    shards.solve_and_snapshot(tol=1e-9)
    actual = build_snapshot(shards.boards["default"], exact_size)
    expected = solve_events(events, True, half_life=2000, **scenario.options)
    order, tolerances = (
        actual.find_all(expected.items),
        (1e-5, 1e-5) if exact_size else (0.15, 2e-3),
    )
    assert actual.se[order] == pytest.approx(expected.se, rel=tolerances[0])
    assert get_other_errors(actual) == pytest.approx(get_other_errors(expected), rel=tolerances[1])
    if exact_size:
        np.testing.assert_allclose(
            get_gap_errors(actual)[order][:, order], get_gap_errors(expected), 1e-5
        )
