"""The dense sandwich covariance of a fit, from its definition, with no code from the package."""

from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import numpy as np

TIE, NO_CHOICE = ("intercept", "tie"), ("intercept", "no_choice")
INTERCEPT_PRIOR = 1e-3


class Errors(NamedTuple):
    se: np.ndarray  # aligned with the snapshot's items
    gap_se: np.ndarray  # of every two items
    other_se: dict  # by ("feature", name), ("slot", index) or TIE


def parse_sides(event):
    """Return the members of each side in display order, and the side indices at each rank."""
    if "loser" in event:
        return [[event["winner"]], [event["loser"]]], [[0], [1]]
    if "teams" in event:
        order = sorted(range(len(event["teams"])), key=event["ranks"].__getitem__)
        groups = groupby(order, event["ranks"].__getitem__)
        return event["teams"], [list(group) for _, group in groups]
    tiers = [event["items"]] if event.get("tie") else event.get("ranking") or [event["winner"]]
    tiers = [tier if isinstance(tier, list) else [tier] for tier in tiers if tier is not None]
    items = event.get("items") or [item for tier in tiers for item in tier]
    return [[item] for item in items], [[items.index(item) for item in tier] for tier in tiers]


def iter_choices(event, snapshot):
    """Yield (alternatives, count, draw count). An alternative is a set of (parameter, value)."""
    sides, groups = parse_sides(event)
    has_slots = snapshot.positions is not None and event.keys() & {"items", "teams"}
    alternatives = [
        frozenset(
            [(("item", str(item)), 1.0) for item in side]
            + [(("feature", name), event["features"][name][i]) for name in snapshot.coefficients]
            + [(("slot", i), 1.0)] * bool(has_slots and i)
        )
        for i, side in enumerate(sides)
    ]
    if snapshot.no_choice_score is not None and event.keys() >= {"items", "winner"}:
        groups = groups or [[len(sides)]]
        alternatives.append(frozenset([(NO_CHOICE, 1.0)]))
    elif snapshot.tie_score is not None and len(sides) == 2:
        tie = defaultdict(float, {TIE: 1.0})
        for parameter, value in [*alternatives[0], *alternatives[1]]:
            tie[parameter] += value / 2
        yield [*alternatives, frozenset(tie.items())], 1, 0
        return
    remaining = set(range(len(alternatives)))
    for group in groups:
        remaining -= set(group)
        for index in group if remaining else ():
            yield [alternatives[i] for i in (index, *remaining)], 1, 0
        if len(group) > 1:
            yield [alternatives[i] for i in group], 1, int(len(group) == 2)


def compute_errors(events, snapshot):
    """Compute the standard errors at the estimates in `snapshot`, which has no decay."""
    values = {("item", i): score for i, score in zip(snapshot.items, snapshot.scores, strict=True)}
    values |= {("feature", name): c.value for name, c in snapshot.coefficients.items()}
    values |= {("slot", i): np.log(m) for i, m in enumerate(snapshot.positions or ()) if i}
    values |= {TIE: snapshot.tie_score, NO_CHOICE: snapshot.no_choice_score}
    values = {parameter: value for parameter, value in values.items() if value is not None}
    indices = {parameter: index for index, parameter in enumerate(values)}
    estimates, item_count = np.array(list(values.values())), len(snapshot)
    totals = defaultdict(lambda: np.zeros(2))
    for event in events:
        for alternatives, *counts in iter_choices(event, snapshot):
            totals[frozenset(alternatives)] += np.multiply(counts, event.get("weight", 1))
    priors = [{"item": snapshot.prior, "intercept": INTERCEPT_PRIOR}.get(k, 0) for k, _ in values]
    information = np.diag(np.array(priors) / 2 / np.cosh(estimates.clip(-50, 50) / 2) ** 2)
    variance = information.copy()
    for alternatives, (count, draws) in totals.items():
        columns = sorted({indices[p] for alternative in alternatives for p, _ in alternative})
        design = np.zeros((len(alternatives), len(columns)))
        for row, alternative in enumerate(alternatives):
            for parameter, value in alternative:
                design[row, columns.index(indices[parameter])] = value
        utilities = (design - design[0]) @ estimates[columns]
        probabilities = np.exp(utilities) / np.exp(utilities).sum()
        deviations = design - probabilities @ design
        term = count * deviations.T @ (probabilities[:, None] * deviations)
        information[np.ix_(columns, columns)] += term
        if draws:
            term *= max(0, 1 - draws / 4 / (count * probabilities.prod()))
        variance[np.ix_(columns, columns)] += term
    scales = np.outer(*[information.diagonal() ** -0.5] * 2)
    inverse = np.linalg.pinv(information * scales, 1e-12, hermitian=True) * scales
    inverse[:item_count] -= inverse[:item_count].mean(axis=0)
    covariance = inverse @ variance @ inverse.T
    variances, items = covariance.diagonal(), slice(item_count)
    gaps = variances[items, None] + variances[items] - 2 * covariance[items, items]
    other_se = dict(list(zip(values, np.sqrt(variances), strict=True))[item_count:])
    return Errors(np.sqrt(variances[items]), np.sqrt(abs(gaps)), other_se)
