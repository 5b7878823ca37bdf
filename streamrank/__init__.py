"""Exact rankings from a stream of comparisons, by Accelerated Spectral Ranking."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamrank.batch.diagnose import diagnose as diagnose
    from streamrank.batch.fit import fit as fit
    from streamrank.batch.history import History as History
    from streamrank.batch.history import fit_history as fit_history
    from streamrank.common.errors import DisconnectedError as DisconnectedError
    from streamrank.common.errors import EventError as EventError
    from streamrank.common.errors import StreamrankError as StreamrankError
    from streamrank.kafka.reader import SnapshotReader as SnapshotReader
    from streamrank.model.paper.diagnosis import Diagnosis as Diagnosis
    from streamrank.ranker import Ranker as Ranker
    from streamrank.snapshot import Coefficient as Coefficient
    from streamrank.snapshot import Comparison as Comparison
    from streamrank.snapshot import Convergence as Convergence
    from streamrank.snapshot import OutcomeProbabilities as OutcomeProbabilities
    from streamrank.snapshot import Row as Row
    from streamrank.snapshot import Snapshot as Snapshot

# Imported on first use, so that `--help` and snapshot consumers do not import numba.
_MODULE_BY_NAME = {
    "Coefficient": "snapshot",
    "Comparison": "snapshot",
    "Convergence": "snapshot",
    "Diagnosis": "model.paper.diagnosis",
    "DisconnectedError": "common.errors",
    "EventError": "common.errors",
    "History": "batch.history",
    "OutcomeProbabilities": "snapshot",
    "Ranker": "ranker",
    "Row": "snapshot",
    "Snapshot": "snapshot",
    "SnapshotReader": "kafka.reader",
    "StreamrankError": "common.errors",
    "diagnose": "batch.diagnose",
    "fit": "batch.fit",
    "fit_history": "batch.history",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'streamrank' has no attribute {name!r}")
    return getattr(import_module(f"streamrank.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
