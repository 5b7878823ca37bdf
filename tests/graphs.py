"""Seeded comparison graphs that are hard to solve, and streams of every event shape."""

import numpy as np


def _make_pair(rng, first, second, weight, win_rate=None):
    """Give both items some wins, so that every graph here also has a fit with no prior."""
    fraction = rng.uniform(0.15, 0.85) if win_rate is None else win_rate
    return [
        {"winner": str(first), "loser": str(second), "weight": weight * fraction},
        {"winner": str(second), "loser": str(first), "weight": weight * (1 - fraction)},
    ]


def _sample_weight(rng):
    return float(10 ** rng.uniform(0, 6))


def generate_star(rng):
    weight = _sample_weight(rng)
    leaves = range(rng.integers(1, 300))
    return [e for leaf in leaves for e in _make_pair(rng, "hub", leaf, weight)]


def generate_path(rng):
    weight, win_rate = _sample_weight(rng), rng.choice([None, 0.55, 0.6])
    nodes = range(rng.integers(2, 300))
    return [e for node in nodes for e in _make_pair(rng, node, node + 1, weight, win_rate)]


def _generate_cluster(rng, name, size, weight):
    pairs = [(i, (i + 1) % size) for i in range(size)]
    pairs += [rng.choice(size, 2, replace=False) for _ in range(2 * size)]
    return [e for i, j in pairs for e in _make_pair(rng, f"{name}.{i}", f"{name}.{j}", weight)]


def generate_disconnected(rng, count=None):
    count, weight = count or rng.integers(2, 20), _sample_weight(rng)
    return [e for c in range(count) for e in _generate_cluster(rng, c, rng.integers(2, 25), weight)]


def generate_clusters(rng):
    count = rng.integers(2, 20)
    events = generate_disconnected(rng, count)
    for c in range(1, count):
        events += _make_pair(rng, f"{c}.0", f"{rng.integers(c)}.1", 10 ** rng.uniform(-1, 2))
    return events


def generate_large_count_pairs(rng):
    """Generate a graph with small counts in which some pairs have very large counts."""
    size = int(rng.integers(20, 300))
    events = _generate_cluster(rng, 0, size, 2.0)
    for i in range(0, size - 1, rng.integers(2, 40)):
        events += _make_pair(rng, f"0.{i}", f"0.{i + 1}", 10 * _sample_weight(rng), 0.5)
    return events


def generate_ranking_clusters(rng):
    """Generate clusters with internal rankings, connected by a few slates."""
    count, weight, events = rng.integers(2, 12), _sample_weight(rng), []
    for c in range(count):
        members = [f"{c}.{i}" for i in range(rng.integers(3, 15))]
        for order in (members, members[::-1], rng.permutation(members).tolist()):
            events.append({"ranking": order, "weight": weight * rng.uniform(0.5, 1)})
        for winner in (f"{c}.0", f"{c - 1}.1") if c else ():
            slate = [f"{c}.0", f"{c}.2", f"{c - 1}.1"]
            events.append({"items": slate, "winner": winner, "weight": rng.uniform(0.5, 5)})
    return events


HARD_GRAPHS = [
    generate_star,
    generate_path,
    generate_clusters,
    generate_disconnected,
    generate_large_count_pairs,
    generate_ranking_clusters,
]


def generate_mixed_events(rng, event_count=300, item_count=25):
    """Generate events of every comparison shape, some of them weighted."""
    events = []
    for _ in range(event_count):
        a, b, c, d, e = shown = [f"i{i}" for i in rng.choice(item_count, 5, replace=False)]
        shown = rng.permutation(shown).tolist()
        shapes = [
            {"winner": a, "loser": b},
            {"items": [a, b], "winner": b},
            {"items": shown, "winner": a},
            {"items": shown, "winner": [a, b]},
            {"items": [a, b], "tie": True},
            {"items": [a, b, c], "tie": True},
            {"ranking": [a, b, c, d]},
            {"ranking": [a, [b, c], d, e]},
            {"ranking": [[a, b], [c, d]]},
            {"ranking": [a, b], "items": shown},
        ]
        events.append(shapes[rng.integers(len(shapes))])
        if rng.random() < 0.3:
            events[-1]["weight"] = float(np.round(rng.uniform(0.1, 5), 1))
    return events
