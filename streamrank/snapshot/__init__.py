"""A board's ranking at one moment, and the queries on it."""

from streamrank.snapshot.catalogue import Catalogue
from streamrank.snapshot.records import (
    Z95,
    Anchor,
    Coefficient,
    Comparison,
    Convergence,
    OutcomeProbabilities,
    Row,
    Trace,
)
from streamrank.snapshot.snapshot import Snapshot

__all__ = [
    "Z95",
    "Anchor",
    "Catalogue",
    "Coefficient",
    "Comparison",
    "Convergence",
    "OutcomeProbabilities",
    "Row",
    "Snapshot",
    "Trace",
]
