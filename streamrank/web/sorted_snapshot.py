"""A sorted snapshot, on which a page or item query takes time proportional to its result."""

from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Ints
from streamrank.common.order import Order
from streamrank.snapshot import Row, Snapshot
from streamrank.web.search_index import get_search_index

_SEARCH_PREFIX_SIZE = 16384


class SearchResult(NamedTuple):
    match_count: int
    equal_count: int  # the matches that equal the text, ignoring case and accents
    rows: list[Row]


class SortedSnapshot:
    """The constructor sorts every item, in NumPy calls that release the GIL."""

    def __init__(self, snapshot: Snapshot, order: Order) -> None:
        snapshot.precompute_lookups()
        get_search_index(snapshot.catalogue).index_full_chunks()
        self.snapshot = snapshot
        self.order = order
        self._indices = snapshot.find_top_indices(len(snapshot), order)
        self._ranks = np.empty(len(snapshot), np.int64)
        self._ranks[self._indices] = np.arange(1, len(snapshot) + 1)

    def get_page(self, offset: int, limit: int) -> list[Row]:
        return self._build_rows(self._indices[offset : offset + limit])

    def get_row(self, item: str) -> Row:
        """Return the row of `item`. Raises KeyError if it is not published."""
        return self._build_rows(np.array([self.snapshot.get_index(item)]))[0]

    def search_items(self, text: str, limit: int, offset: int = 0) -> SearchResult:
        """Return one page of the ids that contain `text`, ignoring case and accents.

        The order is: the id `text`, the ids that equal it after folding, then the others by rank.
        """
        snapshot, search_index = self.snapshot, get_search_index(self.snapshot.catalogue)
        is_match = search_index.find_matches(text)
        is_dense = not len(snapshot) or snapshot.slots[-1] == len(snapshot) - 1
        is_match = is_match[: len(snapshot)] if is_dense else is_match.take(snapshot.slots)
        match_count, end = int(np.count_nonzero(is_match)), offset + limit
        # Frequent matches are found among the highest ranks, without a pass over all of them.
        indices = self._indices[:_SEARCH_PREFIX_SIZE]
        if len(indices := indices[is_match[indices]][:end]) < min(end, match_count):
            ranks = self._ranks[np.flatnonzero(is_match)]
            ranks.partition(min(end, match_count) - 1)
            indices = self._indices[np.sort(ranks[:end]) - 1]
        slots = search_index.find_equal_slots(text).tolist() if match_count else []
        equal = snapshot.find_all({text, *(snapshot.catalogue.names[slot] for slot in slots)})
        equal = equal[equal >= 0]
        equal = equal[np.lexsort((self._ranks[equal], equal != snapshot.find_all([text])[0]))]
        indices = np.append(equal, indices[~np.isin(indices, equal)])[offset:end]
        return SearchResult(match_count, len(equal), self._build_rows(indices))

    def _build_rows(self, indices: Ints) -> list[Row]:
        return self.snapshot.build_rows(indices, self._ranks[indices])
