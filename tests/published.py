"""Synthetic snapshots for tests of published messages."""

from datetime import UTC, datetime

import numpy as np

from streamrank.snapshot import Catalogue, Convergence, Snapshot

NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)


def make_snapshot(scores, catalogue=None, **fields):
    """Build a snapshot from {item: score}. New items are added to `catalogue`."""
    catalogue = catalogue or Catalogue([])
    known = set(catalogue.names)
    catalogue.names.extend(name for name in scores if name not in known)
    slots = np.array(sorted(map(catalogue.find_index, scores)), dtype=np.int32)
    defaults = {
        "scores": np.array([scores[catalogue.names[slot]] for slot in slots], dtype=float),
        "comparisons": slots + 1.0,
        "se": np.full(len(slots), np.nan),
        "component": np.zeros(len(slots), np.int32),
        "components": 1,
        "convergence": Convergence(True, 3, 2e-9, 4e-7),
        "version": 1,
        "time": NOON,
    }
    return Snapshot(catalogue, slots, **defaults | fields)


def get_score_map(snapshot):
    return dict(zip(snapshot.items, snapshot.scores.tolist(), strict=True))


def make_long_names(count, length=1000):
    """Generate ids so long that a few dozen fill a small message."""
    return [str(number).rjust(length, "x") for number in range(count)]
