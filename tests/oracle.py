"""Dense reference estimates, computed from their definitions with no code from the package."""

from collections import defaultdict

import numpy as np
import scipy.sparse as sp

NO_CHOICE = "(no choice)"


def expand_choices(event):
    """Yield (winner, members, fraction) for each choice in `event`."""
    if "loser" in event:
        tiers = [[event["winner"]], [event["loser"]]]
    elif event.get("tie"):
        tiers = [event["items"]]
    else:
        tiers = event["ranking"] if "ranking" in event else [event["winner"]]
        tiers = [tier if isinstance(tier, list) else [tier] for tier in tiers]
    remaining = {*event.get("items", ()), *(item for tier in tiers for item in tier)}
    for tier in tiers:
        remaining.difference_update(tier)
        yield from ((item, {item} | remaining, 1) for item in tier if remaining)
        yield from ((item, set(tier), 1 / len(tier)) for item in tier if len(tier) > 1)


def count_choices(events, prior):
    """Return the items, and (winner, members, count) for each choice. The anchor is last."""
    wins = defaultdict(float)
    for event in events:
        for winner, members, fraction in expand_choices(event):
            wins[winner, frozenset(members)] += fraction * event.get("weight", 1)
    items = sorted({item for _, members in wins for item in members})
    index = {item: i for i, item in enumerate(items)}
    rows = [(index[w], [index[i] for i in members], n) for (w, members), n in wins.items()]
    for i in range(len(items) if prior else 0):
        rows += [(i, [i, len(items)], prior), (len(items), [i, len(items)], prior)]
    return items, rows


def compute_derivatives(rows, scores):
    """Compute the log-likelihood's gradient and the information matrix."""
    gradient = np.zeros(len(scores), scores.dtype)
    information = np.zeros((len(scores), len(scores)))
    for winner, members, count in rows:
        probabilities = np.exp(scores[members] - scores[members].max())
        probabilities /= probabilities.sum()
        losses = count * probabilities * (np.array(members) != winner)
        gradient[members] -= losses
        gradient[winner] += losses.sum()
        covariance = np.diag(probabilities) - np.outer(probabilities, probabilities)
        information[np.ix_(members, members)] += count * covariance
    return gradient, information


def _maximise_likelihood(rows, size):
    scores = np.zeros(size, np.longdouble)
    for _ in range(500):
        gradient, information = compute_derivatives(rows, scores)
        step = np.linalg.solve(information[:-1, :-1], gradient[:-1].astype(float))
        scores[:-1] += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-8:
            return scores.astype(float)
    raise AssertionError("Newton's method did not converge in 500 iterations")


def _solve_stationary(rows, size):
    """Solve by eliminating one state at a time, which keeps small weights accurate."""
    rates = np.zeros((size, size))
    for winner, members, count in rows:
        rates[members, winner] += count / len(members)
    for state in range(size - 1):
        rest = slice(state + 1, None)
        rates[rest, state] /= rates[state, rest].sum()
        rates[rest, rest] += rates[rest, state, None] * rates[state, rest]
    weights = np.ones(size)
    for state in range(size - 2, -1, -1):
        weights[state] = weights[state + 1 :] @ rates[state + 1 :, state]
    return np.log(weights)


def fit_scores(events, estimator="asr-mle", prior=1.0):
    items, rows = count_choices(events, prior)
    solve = _maximise_likelihood if estimator == "asr-mle" else _solve_stationary
    values = solve(rows, len(items) + bool(prior))[: len(items)]
    return dict(zip(items, values - (0 if prior else values.mean()), strict=True))


def fit_no_choice_model(events, prior=1.0):
    """Return the scores and standard errors by item, with NO_CHOICE as a weakly anchored item."""
    wins = defaultdict(float)
    for event in events:
        if "items" in event and "winner" in event:
            winner = NO_CHOICE if event["winner"] in (None, []) else event["winner"]
            event = event | {"items": [*event["items"], NO_CHOICE], "winner": winner}
        for winner, members, fraction in expand_choices(event):
            wins[str(winner), frozenset(map(str, members))] += fraction * event.get("weight", 1)
    items = sorted({item for _, members in wins for item in members})
    index, anchor = {item: i for i, item in enumerate(items)}, len(items)
    rows = [(index[w], [index[i] for i in members], n) for (w, members), n in wins.items()]
    for item, i in index.items():
        count = 1e-3 if item == NO_CHOICE else prior
        rows += [(i, [i, anchor], count), (anchor, [i, anchor], count)]
    scores = _maximise_likelihood(rows, anchor + 1)
    covariance = np.linalg.inv(compute_derivatives(rows, scores)[1][:-1, :-1])
    contrasts = np.eye(anchor) - (np.array(items) != NO_CHOICE) / (anchor - 1)
    se = np.sqrt(np.diag(contrasts @ covariance @ contrasts.T))
    return dict(zip(items, scores[:-1], strict=True)), dict(zip(items, se, strict=True))


def get_scores_by_item(snapshot):
    return dict(zip(snapshot.items, snapshot.scores, strict=True))


def compute_max_error(snapshot, expected):
    """Compute the largest score error. `snapshot` and `expected` must have the same items."""
    actual = get_scores_by_item(snapshot)
    expected = expected if isinstance(expected, dict) else get_scores_by_item(expected)
    assert actual.keys() == expected.keys()
    return max(abs(actual[item] - expected[item]) for item in actual)


def _expand_term_choices(event, features, tie_model, no_choice, position_bias):
    """Yield (utilities, index of the winner, fraction). A utility maps parameters to factors."""
    if "teams" in event:
        sides, ranks = event["teams"], event["ranks"]
    else:
        sides = [[item] for item in event["items"]]
        ranks = event.get("ranks") or [int(item != event["winner"]) for item in event["items"]]
    utilities = [
        {("item", str(item)): 1.0 for item in side}
        | {("feature", name): event["features"][name][index] for name in features}
        | ({("slot", index): 1.0} if position_bias and index else {})
        for index, side in enumerate(sides)
    ]
    if no_choice and "winner" in event:
        yield [*utilities, {("intercept", NO_CHOICE): 1.0}], [*ranks, 0].index(0), 1
    elif tie_model == "davidson" and len(sides) == 2:
        first, second = utilities
        tie = {key: (first.get(key, 0) + second.get(key, 0)) / 2 for key in first | second}
        winner = 2 if ranks[0] == ranks[1] else int(ranks[1] < ranks[0])
        yield [first, second, tie | {("intercept", "tie"): 1.0}], winner, 1
    elif "winner" in event:
        yield utilities, ranks.index(0), 1
    else:
        tiers = [[i for i, r in enumerate(ranks) if r == rank] for rank in sorted(set(ranks))]
        for winner, members, fraction in expand_choices({"ranking": tiers}):
            yield [utilities[i] for i in members], list(members).index(winner), fraction


def fit_term_model(
    events, prior=1.0, features=(), tie_model="half", no_choice=False, position_bias=False
):
    """Fit events with `teams` or `items`. Return the estimates by (kind, name), not centred.

    Slots are not smoothed. Coefficients have a Gaussian prior of precision 1e-6.
    """
    columns, entries, choices, counts, winners = {}, [], [], [], []
    for event in events:
        terms = features, tie_model, no_choice, position_bias
        for utilities, winner, fraction in _expand_term_choices(event, *terms):
            winners.append(len(choices) + winner)
            for utility in utilities:
                keys = [columns.setdefault(key, len(columns)) for key in utility]
                entries += [
                    (len(choices), *pair) for pair in zip(keys, utility.values(), strict=True)
                ]
                choices.append(len(counts))
            counts.append(fraction * event.get("weight", 1))
    rows, indices, values = zip(*entries, strict=True)
    design, counts = sp.csr_array((values, (rows, indices))), np.array(counts, float)
    design = design - design[np.array(winners)[choices]]  # relative to the chosen alternative
    grouping = sp.csr_array((np.ones(len(choices)), (choices, range(len(choices)))))
    kinds = np.array([kind for kind, _ in columns])
    pseudo_counts = prior * (kinds == "item") + 1e-3 * (kinds == "intercept")
    precisions, estimate = 1e-6 * (kinds == "feature"), np.zeros(len(columns))
    for _ in range(500):
        strengths = np.exp(design @ estimate)
        probabilities = strengths / (grouping @ strengths)[choices]
        weighted = sp.diags_array(probabilities) @ design
        means = grouping @ weighted
        gradient = -(counts @ means) - pseudo_counts * np.tanh(estimate / 2) - precisions * estimate
        information = design.T @ sp.diags_array(counts[choices]) @ weighted
        information = (information - means.T @ sp.diags_array(counts) @ means).toarray()
        information += np.diag(pseudo_counts / 2 / np.cosh(estimate / 2) ** 2 + precisions)
        if prior:
            step = np.linalg.solve(information, gradient)
        else:
            step = np.linalg.lstsq(information, gradient, rcond=1e-12)[0]
        estimate += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-7:
            return dict(zip(columns, estimate, strict=True))
    raise AssertionError("Newton's method did not converge in 500 iterations")
