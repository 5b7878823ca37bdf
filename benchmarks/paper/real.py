"""Figure 2 and Table 1, on real data."""

import gzip
from itertools import islice

import numpy as np
import orjson

from benchmarks.paper.runs import CountedEvents
from streamrank.model.paper.design import ComparisonDesign

SET_PRIOR = 0.2
ITERATIONS = {"sfwork": 60, "sfshop": 60, "tennis": 10_000}


def load_events(directory, name):
    """Load the events of a data set's largest component, the only one with a common scale."""
    with gzip.open(directory / f"{name}.jsonl.gz") as lines:
        events = list(map(orjson.loads, lines))
    counted = CountedEvents(events)
    labels = ComparisonDesign.from_graph(counted.graph).label_components()
    component = set(np.array(counted.items)[labels == np.bincount(labels).argmax()].tolist())
    return [event for event in events if str(event["winner"]) in component]


def compute_table_1(graph):
    """Return the item count, minimum and maximum set size, set count, and d_max / d_min."""
    design = ComparisonDesign.from_graph(graph)
    sizes = design.set_sizes
    return design.size, sizes.min(), sizes.max(), len(design.comparisons), design.degree_ratio


def compute_figure_2(events, observed, max_iterations):
    """Return sampled iteration numbers, and each method's log-likelihood per comparison at them.

    `observed` is the graph of the same events without the set prior.
    """
    sample_points = np.unique(np.geomspace(1, max_iterations, 300).round().astype(int))
    wins, comparisons = observed.wins.sum(axis=0), observed.comparisons

    def compute_likelihood(weights):
        total = wins @ np.log(weights) - comparisons @ np.log(observed.members @ weights)
        return total / comparisons.sum()

    curves = {}
    for name, (iterations, _, _) in (
        CountedEvents(events, set_prior=SET_PRIOR).create_methods().items()
    ):
        skips = np.diff(sample_points, prepend=0) - 1
        iterates = (next(islice(iterations, n, None)) for n in skips)
        curves[name] = np.array(list(map(compute_likelihood, iterates)))
    return sample_points, curves


def find_convergence_iteration(sample_points, curve, final, tolerance=1e-4):
    """Return the first sample point from which `curve` stays near `final`, or None."""
    is_near = np.logical_and.accumulate(np.abs(curve - final)[::-1] <= tolerance)[::-1]
    return int(sample_points[is_near.argmax()]) if is_near.any() else None
