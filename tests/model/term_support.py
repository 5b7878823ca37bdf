"""Simulated events with teams, features and draws, and their comparison with the oracle."""

import numpy as np

from streamrank import Ranker
from tests import oracle


def simulate_events(seed, count=400, item_count=12, features=(), team_size=1, max_sides=2):
    """Simulate slates, rankings and games. A fifth of the games with ranks have equal ranks."""
    rng = np.random.default_rng(seed)
    scores, events = rng.normal(0, 0.5, item_count), []
    for _ in range(count):
        is_slate = rng.random() < 0.3
        sizes = rng.integers(1, 2 if is_slate else team_size + 1, rng.integers(2, max_sides + 1))
        teams = np.split(rng.choice(item_count, sizes.sum(), replace=False), sizes.cumsum()[:-1])
        values = {name: rng.normal(size=len(teams)) for name in features}
        utilities = [scores[team].sum() for team in teams] + rng.gumbel(size=len(teams))
        utilities += sum(values.values()) * 0.4 - 0.3 * np.arange(len(teams))
        ranks = (-utilities).argsort().argsort() + 1
        event = {"weight": int(rng.integers(1, 4))}
        if features:
            event["features"] = {name: column.tolist() for name, column in values.items()}
        if is_slate:
            items = [f"p{team[0]}" for team in teams]
            events.append(event | {"items": items, "winner": items[ranks.argmin()]})
            continue
        if rng.random() < 0.2:
            ranks[ranks == 2] = 1
        names = [[f"p{item}" for item in team] for team in teams]
        events.append(event | {"teams": names, "ranks": ranks.tolist()})
    return events


def solve_events(events, tol=1e-6, **options):
    ranker = Ranker(**options)
    ranker.update(events)
    return ranker.solve(tol)


def get_parameters(snapshot):
    """Return the snapshot's parameters, keyed as by `oracle.fit_term_model`."""
    values = {("item", item): s for item, s in oracle.get_scores_by_item(snapshot).items()}
    values |= {("feature", name): c.value for name, c in (snapshot.coefficients or {}).items()}
    values |= {("slot", i): np.log(m) for i, m in enumerate(snapshot.positions or ()) if i}
    intercepts = {"tie": snapshot.tie_score, oracle.NO_CHOICE: snapshot.no_choice_score}
    return values | {("intercept", k): v for k, v in intercepts.items() if v is not None}


def compute_error(snapshot, expected):
    """Compute the largest error of any parameter. `snapshot` must have converged."""
    assert snapshot.convergence.converged
    actual = get_parameters(snapshot)
    assert actual.keys() == expected.keys()
    return max(abs(actual[key] - expected[key]) for key in actual)


def centre_scores(parameters):
    """Subtract the mean item score from the scores, including that of the no-choice item."""
    mean = np.mean([value for (kind, _), value in parameters.items() if kind == "item"])
    return {
        (kind, name): value - mean * (kind == "item" or name == oracle.NO_CHOICE)
        for (kind, name), value in parameters.items()
    }
