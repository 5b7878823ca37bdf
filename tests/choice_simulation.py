"""Simulated choices that follow the model exactly."""

import numpy as np


def sample_sets(rng, item_count, count, set_size, popularity=None):
    sets = rng.choice(item_count, (3 * count, set_size), p=popularity)
    return sets[(np.diff(np.sort(sets), axis=1) > 0).all(axis=1)][:count]


def sample_rankings(rng, true_scores, sets):
    """Sort each set into a Plackett-Luce order."""
    return np.take_along_axis(sets, np.argsort(-true_scores[sets] - rng.gumbel(size=sets.shape)), 1)


def generate_events(rng, true_scores, shape, events_per_item):
    set_size = {"pairs": 2, "slates": 4, "rankings": 4}[shape]
    item_count = len(true_scores)
    sets = sample_sets(rng, item_count, events_per_item * item_count // set_size, set_size)
    orders = sample_rankings(rng, true_scores, sets).tolist()
    if shape == "rankings":
        return [{"ranking": order} for order in orders]
    return [{"items": s, "winner": o[0]} for s, o in zip(sets.tolist(), orders, strict=True)]


def generate_clicks(rng, true_scores, multipliers, count):
    """Generate slates from a long-tailed catalogue, of which a tenth get a click."""
    popularity = 1 / (np.arange(len(true_scores)) + 10)
    popularity /= popularity.sum()
    sets = sample_sets(rng, len(true_scores), count, len(multipliers), popularity)
    strengths = np.exp(true_scores[sets]) * multipliers
    strengths = np.c_[strengths, np.full(len(sets), 9 * strengths.sum(axis=1).mean())]
    chosen = (np.log(strengths) + rng.gumbel(size=strengths.shape)).argmax(axis=1)
    return [
        {"items": shown, "winner": shown[index] if index < len(shown) else None}
        for shown, index in zip(sets.tolist(), chosen.tolist(), strict=True)
    ]


def compute_errors(snapshot, true_scores):
    """Compute the estimated minus the true scores, both centred."""
    difference = snapshot.scores - true_scores[np.array(snapshot.items, int)]
    return difference - difference.mean()
