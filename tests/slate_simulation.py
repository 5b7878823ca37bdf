"""Compares the pairwise and the full likelihood with the truth, on simulated slates."""

from typing import NamedTuple

import numpy as np

import streamrank
from tests.choice_simulation import compute_errors

_BATCH_EVENTS = 50_000


class Accuracy(NamedTuple):
    error: float  # root mean square, against the true scores
    coverage: float  # of the 95% intervals
    tercile_coverages: tuple[float, ...]  # from the weakest third of the items to the strongest


def sample_slates(rng, item_count, count, size, is_similar):
    """Sample slates of distinct items. A similar slate spans at most a tenth of the indices."""
    width = item_count // 10 if is_similar else item_count
    offsets = np.sort(rng.integers(width - size + 1, size=(count, size))) + np.arange(size)
    return offsets + rng.integers(item_count - width + 1, size=(count, 1))


def compare_likelihoods(seed, item_count, count, size, click_rate=1.0, is_similar=False, **options):
    """Return the `Accuracy` of the full and of the pairwise fit of the same slates.

    A `click_rate` below 1 adds a no-choice alternative, with that rate on an average slate.
    """
    rng, has_no_choice = np.random.default_rng(seed), click_rate < 1
    scores = np.sort(rng.normal(size=item_count))
    no_choice_weight = size * np.exp(scores).mean() * (1 / click_rate - 1)
    # The ids change with the seed, because their hashes select the rivals.
    ids = rng.permutation(item_count)
    true_scores = np.empty(item_count)
    true_scores[ids] = scores
    options["no_choice"] = has_no_choice
    rankers = [streamrank.Ranker(max_set_members=limit, **options) for limit in (None, 0)]
    for start in range(0, count, _BATCH_EVENTS):
        slates = sample_slates(rng, item_count, min(count - start, _BATCH_EVENTS), size, is_similar)
        totals = np.exp(scores[slates]).cumsum(axis=1)
        thresholds = rng.random(len(slates)) * (totals[:, -1] + no_choice_weight)
        chosen = (totals < thresholds[:, None]).sum(axis=1)
        shown = ids[slates]
        winners = shown[np.arange(len(shown)), chosen % size].astype(object)
        winners[chosen == size] = None
        for ranker in rankers:
            ranker.update_columns(items=shown, winner=winners.tolist())
    return [_measure_accuracy(ranker.solve(1e-4, with_se=True), true_scores) for ranker in rankers]


def _measure_accuracy(snapshot, true_scores):
    errors = compute_errors(snapshot, true_scores)
    is_covered = abs(errors) < 1.96 * snapshot.se
    terciles = np.array_split(is_covered[np.argsort(true_scores[np.array(snapshot.items, int)])], 3)
    return Accuracy(errors.std(), is_covered.mean(), tuple(part.mean() for part in terciles))
