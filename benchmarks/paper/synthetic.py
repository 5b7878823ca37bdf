"""Figure 1, and error against L, on comparisons drawn from known weights."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from benchmarks.paper.runs import CountedEvents
from streamrank.model.compact_chain import CompactChain

ITEM_COUNT = 500
COMPARISONS = round(300 * math.log2(ITEM_COUNT))
STOP_TOLERANCE = 1e-4  # on the L1 norm of a step
PANELS = [(topology, size) for size in (2, 5) for topology in ("random", "star")]


def sample_sets(rng, topology, size):
    if topology == "star":  # sets of 5 need 501 items, so that all are full
        set_count = math.ceil((ITEM_COUNT - 1) / (size - 1))
        others = np.arange(set_count * (size - 1)).reshape(set_count, size - 1)
        return np.pad(others + 1, [(0, 0), (1, 0)])
    set_count = round(ITEM_COUNT * math.log2(ITEM_COUNT))
    sets = np.unique(np.sort(rng.integers(ITEM_COUNT, size=(2 * set_count, size))), axis=0)
    return rng.permutation(sets[np.diff(sets).all(axis=1)])[:set_count]


def sample_events(rng, topology, size, comparisons):
    """Return events, their counts and the true weights, resampling until the estimate is finite."""
    while True:
        sets = sample_sets(rng, topology, size)
        true_weights = rng.random(sets.max() + 1)
        weights = true_weights[sets]
        wins = rng.multinomial(comparisons, weights / weights.sum(axis=1, keepdims=True))
        events = [
            {"items": members, "winner": winner, "weight": count}
            for members, counts in zip(sets.astype(str).tolist(), wins.tolist(), strict=True)
            for winner, count in zip(members, counts, strict=True)
            if count
        ]
        counted = CountedEvents(events)
        if not len(CompactChain(counted.graph.counts, len(true_weights)).find_disconnected_nodes()):
            return events, counted, true_weights[list(map(int, counted.items))] / true_weights.sum()


def compute_l1_distance(weights, other):
    return np.abs(weights / weights.sum() - other / other.sum()).sum()


class ErrorCurve(NamedTuple):
    errors: np.ndarray  # mean L1 error by iteration, from 0; constant after a trial stops
    iterations: np.ndarray  # the iteration count of each trial


def compute_figure_1(topology, size, trials):
    """Return an ErrorCurve for each method."""
    rng, runs = np.random.default_rng([1, size, topology == "star"]), defaultdict(list)
    for _ in range(trials):
        _, counted, true_weights = sample_events(rng, topology, size, COMPARISONS)
        for name, (iterations, previous, factors) in counted.create_methods().items():
            errors = [compute_l1_distance(previous, true_weights)]
            for weights in iterations:
                errors.append(compute_l1_distance(weights, true_weights))
                if compute_l1_distance(weights * factors, previous * factors) <= STOP_TOLERANCE:
                    break
                previous = weights
            runs[name].append(errors)
    max_length = max(len(errors) for trials in runs.values() for errors in trials)
    curves = {}
    for name, histories in runs.items():
        padded = [np.pad(errors, (0, max_length - len(errors)), "edge") for errors in histories]
        curves[name] = ErrorCurve(np.mean(padded, 0), np.array(list(map(len, histories))) - 1)
    return curves


FITS = {"ASR": {"solver": "power"}, "default solver, asr-mle": {"estimator": "asr-mle"}}


def compute_error_by_comparisons(size, comparisons, trials):
    """Return each method's mean total-variation error at each L, on the random topology."""
    rng, errors = np.random.default_rng([2, size]), np.zeros((len(FITS), len(comparisons)))
    for column, count in enumerate(comparisons):
        for _ in range(trials):
            events, _, true_weights = sample_events(rng, "random", size, count)
            for row, options in enumerate(FITS.values()):
                snapshot = CountedEvents(events, **options).solve_board()
                assert snapshot.convergence.converged
                distance = compute_l1_distance(snapshot.weights, true_weights)
                errors[row, column] += distance / 2 / trials
    return dict(zip(FITS, errors, strict=True))


def fit_slope(comparisons, errors):
    return np.polyfit(np.log(comparisons), np.log(errors), 1)[0]
