"""One deduplicator for all workers, so that duplicates are detected across shards.

Only claims are sent: 48 bytes for each event that has an id or, under `half_life`, a capped `ts` or
`retract`.
"""

from collections.abc import Callable

import numpy as np

from streamrank.boards import IngestResult, LocalBoardSet
from streamrank.boards.deduplication import EventDeduplicator
from streamrank.boards.registry import DEFAULT_BOARD
from streamrank.common.array_types import Ints, RecordArray
from streamrank.events import EventBatch
from streamrank.events.flattening import tokenize_strings
from streamrank.storage.hashing import Words

ClaimResolver = Callable[[RecordArray], RecordArray]

_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class RemoteDeduplicator(EventDeduplicator):
    """Forwards claims to the worker that owns the windows, and stores nothing itself."""

    def __init__(self, resolver: ClaimResolver) -> None:
        super().__init__(1)
        self._resolver = resolver

    def compute_board_keys(self, events: EventBatch, boards: Ints, selected: slice) -> Words:
        """Derive the keys from the board names, because board indices differ between workers."""
        tokens = events.event_headers["board"][selected]
        keys: Words = np.full(len(tokens), tokenize_strings([DEFAULT_BOARD]).fingerprints[0, 0])
        keys[tokens >= 0] = events.tokens.fingerprints[tokens[tokens >= 0], 0]
        keys *= _ODD_MULTIPLIER
        return keys

    def resolve_claims(self, claims: RecordArray, strict: bool) -> RecordArray:
        return self._resolver(claims)


class ShardBoardSet(LocalBoardSet):
    """One worker's boards, with a flag that is set when they receive a retraction."""

    has_retractions = False

    def apply_events(self, events: EventBatch, strict: bool = False) -> IngestResult:
        self.has_retractions |= bool(events.event_headers["retract"].any())
        return super().apply_events(events, strict)
