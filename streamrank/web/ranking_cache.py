"""Caches sorted snapshots of the queried boards, at a bounded CPU cost to ingest.

A small board is sorted by the first query on each snapshot. From its first query, a large board has
a background task that sorts each newest snapshot within a CPU share, and queries read the last
result. A board without queries is never sorted.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from streamrank.common.order import Order
from streamrank.snapshot import Snapshot
from streamrank.web.sorted_snapshot import SortedSnapshot
from streamrank.web.time_budget import ThrottledExecutor

MAX_SMALL_BOARD_ITEMS = 5000  # sorted in under a millisecond
_SMALL_CACHE_CAPACITY = 256
_IDLE_TIMEOUT_SECONDS = 900.0  # from a large board's last query to its eviction
_POLL_INTERVAL_SECONDS = 0.05


@dataclass
class _LargeBoardEntry:
    ranking: asyncio.Future[SortedSnapshot]
    refresh_task: asyncio.Task[None]  # the event loop keeps only a weak reference
    last_query_time: float = 0.0


class RankingCache:
    """Not thread-safe: use it only on the event loop's thread."""

    def __init__(self, get_snapshots: Callable[[], Mapping[str, Snapshot]], order: Order) -> None:
        self._get_snapshots = get_snapshots
        self._order = order
        self._small_boards: OrderedDict[str, SortedSnapshot] = OrderedDict()  # in LRU order
        self._large_boards: dict[str, _LargeBoardEntry] = {}
        self._executor = ThrottledExecutor(cpu_share=0.15)

    async def get_ranking(self, latest: Snapshot) -> SortedSnapshot:
        """Return `latest` sorted or, for a large board, the newest snapshot sorted so far."""
        if (entry := self._large_boards.get(latest.board)) is None:
            if len(latest) <= MAX_SMALL_BOARD_ITEMS:
                return self._sort_small_board(latest)
            refresh_task = asyncio.create_task(self._refresh_until_idle(latest.board))
            entry = _LargeBoardEntry(self._schedule_sort(latest), refresh_task)
            self._large_boards[latest.board] = entry
        entry.last_query_time = time.monotonic()
        return await asyncio.shield(entry.ranking)

    def _sort_small_board(self, snapshot: Snapshot) -> SortedSnapshot:
        ranking = self._small_boards.pop(snapshot.board, None)
        if ranking is None or ranking.snapshot is not snapshot:
            ranking = SortedSnapshot(snapshot, self._order)
        self._small_boards[snapshot.board] = ranking
        if len(self._small_boards) > _SMALL_CACHE_CAPACITY:
            self._small_boards.popitem(last=False)
        return ranking

    def _schedule_sort(self, snapshot: Snapshot) -> asyncio.Future[SortedSnapshot]:
        def sort_newest() -> SortedSnapshot:
            # A newer snapshot may have been published during the executor's delay.
            return SortedSnapshot(self._get_snapshots().get(snapshot.board, snapshot), self._order)

        return asyncio.ensure_future(self._executor.run_job(sort_newest))

    async def _refresh_until_idle(self, board: str) -> None:
        entry = self._large_boards[board]
        try:
            while time.monotonic() - entry.last_query_time < _IDLE_TIMEOUT_SECONDS:
                if (latest := self._get_snapshots().get(board)) is None:
                    break
                if latest is not (await entry.ranking).snapshot:
                    await (newer_ranking := self._schedule_sort(latest))
                    entry.ranking = newer_ranking
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        finally:
            del self._large_boards[board]
