"""The queues that a board passes through between a new event and its final version.

    pending or republishing -> idle -> deferred -> converging -> awaiting a full copy

A board with new events is pending. At a start or takeover every board is republishing, behind the
pending ones. Both get a few iterations, and are published. Unless that version is final (converged,
and sent in full), the board becomes idle. After `idle_after` without events it is solved to
tolerance, or until its solver stalls, and published in full. New events make it pending again.

A large board's final version is wasted if another event follows. So while the byte budget for
final versions is exhausted, it waits up to DEFERRAL_SECONDS before converging, and again after.
"""

import math
from collections.abc import Iterable
from itertools import takewhile

DEFERRAL_SECONDS = 2.5


class BoardQueues:
    """First-in, first-out queues of board names. A board is in at most one of them."""

    def __init__(self, republished_names: Iterable[str]) -> None:
        self.pending: dict[str, float] = {}  # the epoch time of its oldest unpublished event
        self.republishing = dict.fromkeys(republished_names)
        self.idle: dict[str, float] = {}  # the time at which `idle_after` ends
        self.deferred: dict[str, float] = {}  # the time at which its deferral ends
        self.converging: dict[str, float] = {}  # the seconds of solving so far
        self.awaiting_copy: dict[str, float] = {}  # the time at which its deferral ends
        self._queues = (
            self.pending,
            self.republishing,
            self.idle,
            self.deferred,
            self.converging,
            self.awaiting_copy,
        )

    def __contains__(self, name: str) -> bool:
        return any(name in queue for queue in self._queues)

    def list_names(self) -> list[str]:
        return [name for queue in self._queues for name in queue]

    def add_pending(self, names: Iterable[str], event_time: float) -> None:
        for name in names:
            if name not in self.pending:
                self.remove_board(name)
                self.pending[name] = event_time

    def remove_board(self, name: str) -> None:
        for queue in self._queues:
            queue.pop(name, None)


def get_first_time(queue: dict[str, float], max_time: float = math.inf) -> float:
    """Return the time of the first board, but at most `max_time`; infinity for an empty `queue`."""
    return min(next(iter(queue.values())), max_time) if queue else math.inf


def pop_due_names(queue: dict[str, float], now: float) -> list[str]:
    """Remove and return the leading boards whose time is at most `now`."""
    names = list(takewhile(lambda name: queue[name] <= now, queue))
    for name in names:
        del queue[name]
    return names
