"""The publish stage: solves and publishes the boards in `BoardQueues`, one time slice at a time."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np

from streamrank.boards import BoardSet
from streamrank.boards.identification import format_causes
from streamrank.config.task_options import TaskOptions
from streamrank.formats.messages import Message
from streamrank.formats.rounding import count_decimals
from streamrank.formats.snapshots import Offsets, encode_snapshot
from streamrank.formats.weights import WeightsEncoder
from streamrank.pipeline.board_queues import (
    DEFERRAL_SECONDS,
    BoardQueues,
    get_first_time,
    pop_due_names,
)
from streamrank.pipeline.pacing import PublishRateLimiter, SnapshotSchedule, estimate_send_seconds
from streamrank.pipeline.standard_errors import StandardErrorRefresher
from streamrank.pipeline.view import PublishStats
from streamrank.snapshot import Snapshot

log = logging.getLogger(__name__)

_SLICE_SECONDS = 0.05  # a slice starts no new work after this
_SOLVE_SECONDS = 0.02  # a solve starts no new iteration after this, since input is waiting
_MAX_GROUP_ITEMS = 20_000  # small boards are solved together, up to this many items
_BOARD_OVERHEAD_ITEMS = 200  # the fixed cost of a board, in items
_SMALL_BOARD_ITEMS = 256  # up to this many items, a full copy is cheaper than computing a delta
_CONVERGENCE_TIMEOUT_SECONDS = 600.0  # of solving, after which a board is published unconverged


@dataclass
class _PublishSlice:
    """The output of one time slice, and its cost."""

    now: float  # epoch seconds at `start`
    start: float  # on the monotonic clock, like `deadline`
    deadline: float
    offsets: Offsets
    messages: list[Message] = field(default_factory=list)
    delays: list[float] = field(default_factory=list)
    event_count: int = 0
    item_count: int = 0
    snapshot_count: int = 0
    full_copy_count: int = 0
    solve_seconds: float = 0.0


class Publisher:
    """Solves boards and encodes them as messages."""

    def __init__(
        self, boards: BoardSet, options: TaskOptions, has_weights: bool, clock: Callable[[], float]
    ) -> None:
        self.version = 0
        self.snapshots: dict[str, Snapshot] = {}
        self.stats = PublishStats()
        self._boards, self._options = boards, options
        self._has_weights, self._clock = has_weights, clock
        self._limiter = PublishRateLimiter(options)
        self._refresher = StandardErrorRefresher(boards, options.se_share, clock)
        self._encoders: dict[str, WeightsEncoder] = {}
        self._oldest_event_time: float | None = None  # of the events since the last slice
        self.schedule_full_copies()

    @property
    def max_part_counts(self) -> dict[str, int]:
        """The number of weights topic keys that each multi-part board has used."""
        return {name: e.max_parts for name, e in self._encoders.items() if e.max_parts > 1}

    @max_part_counts.setter
    def max_part_counts(self, counts: Mapping[str, int]) -> None:
        self._encoders = {name: self._create_encoder(count) for name, count in counts.items()}

    def track_events(self, oldest_time: float) -> None:
        """Record that boards have changed, by events from `oldest_time` (epoch seconds) on."""
        if self._oldest_event_time is None or oldest_time < self._oldest_event_time:
            self._oldest_event_time = oldest_time

    def schedule_full_copies(self) -> None:
        """Queue every board for republishing, behind the boards that get events from now on."""
        self._boards.clear_changes()
        self._queues, self._oldest_event_time = BoardQueues(self._boards.names), None
        self._schedule = SnapshotSchedule(self._options.snapshot_interval)
        for encoder in self._encoders.values():
            encoder.require_full_copy()

    def get_wait_seconds(self, is_idle: bool, has_backlog: bool) -> float:
        """Return the seconds until `publish_slice` has work, or infinity if all is final."""
        queues, limiter = self._queues, self._limiter
        if queues.pending or queues.republishing or queues.converging:
            work_time = -math.inf
        elif self._oldest_event_time is not None:
            work_time = min(limiter.next_event_time, self._schedule.due_time)
        else:
            work_time = min(
                get_first_time(queues.idle),
                get_first_time(queues.deferred, limiter.next_final_time),
                self._get_copy_time(),
                self._schedule.due_time,
                self._refresher.due_time,
            )
        due_time = max(work_time, limiter.get_next_slice_time(is_idle, has_backlog))
        return max(0.0, due_time - self._clock())

    def publish_slice(self, now: float, offsets: Offsets, has_backlog: bool) -> list[Message]:
        current, queues = self._begin_slice(now, offsets, _SLICE_SECONDS), self._queues
        for name in self._refresher.collect_results():
            if name not in queues:
                queues.awaiting_copy[name] = current.start + DEFERRAL_SECONDS
        for queue in (queues.pending, queues.republishing):  # each gets at least one group
            while queue:
                group = self._select_group(queue)
                self._solve_group(current, group, self._options.iterations)
                for name in group:
                    self._emit_board(current, name, is_final=False)
                if self._clock() >= current.deadline:
                    break
        if not has_backlog:
            # A separate deadline, so that busy boards cannot starve the converging ones.
            is_busy = queues.pending or queues.republishing
            current.deadline = self._clock() + _SLICE_SECONDS / (5 if is_busy else 1)
            self._converge_idle_boards(current)
            while self._clock() >= self._get_copy_time():
                self._emit_board(current, next(iter(queues.awaiting_copy)), is_final=True)
        for name in self._schedule.pop_due_names(current.start):
            if name not in queues.pending:  # a new version, since versions rise across all boards
                self._emit_version(current, name, is_final=False)
        self._refresher.start_job()
        return self._end_slice(current)

    def publish_final(self, now: float, offsets: Offsets) -> list[Message]:
        """Publish the final version of every board, without a deadline."""
        current = self._begin_slice(now, offsets, math.inf)
        names = self._queues.list_names()
        self._solve_group(current, names, None)
        names += self._schedule.pop_due_names(math.inf) + self._refresher.refresh_remaining()
        for name in dict.fromkeys(names):
            self._emit_board(current, name, is_final=True)
        return self._end_slice(current)

    def _get_copy_time(self) -> float:
        """Return when the first board that awaits a full copy may be published, or infinity."""
        deferral_end = get_first_time(self._queues.awaiting_copy, self._limiter.next_final_time)
        return max(self._limiter.next_copy_time, deferral_end)

    def _begin_slice(self, now: float, offsets: Offsets, seconds: float) -> _PublishSlice:
        start = self._clock()
        if self._oldest_event_time is not None:
            self._queues.add_pending(self._boards.get_changed_names(), self._oldest_event_time)
            self._oldest_event_time = None
        offsets_copy = {topic: dict(partitions) for topic, partitions in offsets.items()}
        return _PublishSlice(now, start, start + seconds, offsets_copy)

    def _select_group(self, names: Iterable[str]) -> list[str]:
        """Return the leading `names` to solve in one call: at least one."""
        group: list[str] = []
        item_count = 0
        for name in names:
            item_count += _BOARD_OVERHEAD_ITEMS + len(self.snapshots.get(name, ()))
            if group and item_count > _MAX_GROUP_ITEMS:
                break
            group.append(name)
        return group

    def _solve_group(
        self, current: _PublishSlice, names: list[str], max_iterations: int | None
    ) -> float:
        """Solve `names`, with a timeout if `current` has a deadline. Return the elapsed seconds."""
        start = self._clock()
        # Between full copies, an update well under min_change would not be sent.
        rough_tol = self._options.min_change / 4 if max_iterations else None
        if names := [name for name in names if self._boards[name].needs_solving]:
            max_seconds = None if current.deadline == math.inf else _SOLVE_SECONDS
            tol = self._options.tol
            self._boards.solve_boards(names, tol, max_iterations, max_seconds, rough_tol)
            is_urgent = not (max_iterations and self._limiter.has_low_rate)
            self._refresher.mark_stale(names, is_urgent)
        seconds = self._clock() - start
        current.solve_seconds += seconds
        return seconds

    def _converge_idle_boards(self, current: _PublishSlice) -> None:
        """Solve the boards whose `idle_after` has elapsed, in round-robin order."""
        queues = self._queues
        for name in pop_due_names(queues.idle, current.start):
            if self._is_small(name):
                queues.converging[name] = 0.0
            else:
                queues.deferred[name] = current.start + DEFERRAL_SECONDS
        has_budget = current.start >= self._limiter.next_final_time
        names = pop_due_names(queues.deferred, math.inf if has_budget else current.start)
        queues.converging.update(dict.fromkeys(names, 0.0))
        while queues.converging:
            group = self._select_group(queues.converging)
            seconds = self._solve_group(current, group, None)
            for name in group:
                elapsed = queues.converging.pop(name) + seconds
                if self._boards[name].needs_solving and elapsed < _CONVERGENCE_TIMEOUT_SECONDS:
                    queues.converging[name] = elapsed
                elif not self._is_small(name):
                    queues.awaiting_copy[name] = current.start + DEFERRAL_SECONDS
                elif not self._schedule.is_deferred(name):  # otherwise that version is final
                    self._emit_board(current, name, is_final=True)
            if self._clock() >= current.deadline:
                break

    def _is_small(self, name: str) -> bool:
        """Return whether each version of the board is sent whole, so that none is deferred."""
        return not self._has_weights or len(self.snapshots[name]) <= _SMALL_BOARD_ITEMS

    def _emit_board(self, current: _PublishSlice, name: str, is_final: bool) -> None:
        """Publish a version of the board, and move it to its next queue."""
        is_exact = self._emit_version(current, name, is_final)
        if (event_time := self._queues.pending.get(name)) is not None:
            delay = current.now - event_time + self._clock() - current.start
            current.delays.append(max(0.0, delay))
        self._queues.remove_board(name)
        if not (is_final or is_exact):
            self._queues.idle[name] = current.start + self._options.idle_after

    def _emit_version(self, current: _PublishSlice, name: str, is_final: bool) -> bool:
        """Append a new version's messages. Return whether it is converged and sent in full."""
        self.version += 1
        first_index = len(current.messages)
        self._refresher.refresh_if_small(name)
        time = datetime.fromtimestamp(current.now, UTC)
        snapshot = self._boards.build_snapshot(name)
        snapshot = replace(snapshot, version=self.version, time=time, offsets=current.offsets)
        self._log_unidentified_features(snapshot)
        previous = self.snapshots.get(name)
        current.event_count += abs(snapshot.events - (0 if previous is None else previous.events))
        self.snapshots[name] = snapshot
        current.snapshot_count += 1
        current.item_count += len(snapshot)
        # Without a weights topic, the snapshot messages are the only output.
        is_required = is_final or not self._has_weights or _has_new_hidden_items(snapshot, previous)
        if is_required or not self._schedule.defer_if_early(name, current.start, snapshot.events):
            options, key = self._options, name.encode()
            max_bytes = options.max_message_bytes - len(key)
            is_exact = is_final or snapshot.convergence.converged or self._is_small(name)
            decimals = None if is_exact else count_decimals(options.min_change)
            value = encode_snapshot(snapshot, options.top_k, options.order, max_bytes, decimals)
            current.messages.append(Message("snapshots", key, value))
            self._schedule.record_message(name, current.start, snapshot.events, len(value))
        is_full = not self._has_weights or self._emit_weights(current, snapshot, is_final)
        if is_final and not self._is_small(name):
            total_bytes = sum(message.size for message in current.messages[first_index:])
            self._limiter.record_final_version(current.start, total_bytes)
        return is_full and snapshot.convergence.converged

    def _log_unidentified_features(self, snapshot: Snapshot) -> None:
        """Log the unidentified features, unless the previous version flagged all of them."""
        names = _get_unidentified_names(snapshot)
        if names - _get_unidentified_names(self.snapshots.get(snapshot.board)):
            causes = self._boards[snapshot.board].identification.causes
            log.warning("%s", format_causes(snapshot, causes))

    def _emit_weights(self, current: _PublishSlice, snapshot: Snapshot, is_final: bool) -> bool:
        """Append the board's weights messages, and return whether they are a full copy."""
        if snapshot.board not in self._encoders:
            self._encoders[snapshot.board] = self._create_encoder()
        encoder, is_small = self._encoders[snapshot.board], len(snapshot) <= _SMALL_BOARD_ITEMS
        is_full = (
            is_final
            or is_small
            or not encoder.can_encode_delta(snapshot)
            or (encoder.is_copy_due and self._clock() >= self._limiter.next_copy_time)
        )
        start = self._clock()
        messages = encoder.encode_full_copy(snapshot) if is_full else encoder.encode_delta(snapshot)
        if is_full and not is_small:
            send_seconds = estimate_send_seconds(len(messages), sum(m.size for m in messages))
            self._limiter.record_full_copy(start, self._clock() - start + send_seconds)
        current.messages += messages
        current.full_copy_count += is_full
        return is_full

    def _create_encoder(self, max_parts: int = 0) -> WeightsEncoder:
        return WeightsEncoder(self._options.min_change, self._options.max_message_bytes, max_parts)

    def _end_slice(self, current: _PublishSlice) -> list[Message]:
        seconds, messages, totals = self._clock() - current.start, current.messages, self.stats
        size = sum(message.size for message in messages)
        cost = seconds + estimate_send_seconds(len(messages), size)
        self._limiter.record_slice(current.start, cost, has_sent=bool(messages))
        if current.event_count:
            self._limiter.record_events(current.start, current.event_count, current.item_count)
        self.stats = PublishStats(
            snapshots=totals.snapshots + current.snapshot_count,
            full_copies=totals.full_copies + current.full_copy_count,
            bytes=totals.bytes + size,
            pending_boards=len(self._queues.pending) + len(self._queues.republishing),
            last_time=current.now if messages else totals.last_time,
            delays=totals.delays.add_observations(current.delays),
            solve_seconds=totals.solve_seconds + current.solve_seconds,
            encode_seconds=totals.encode_seconds + seconds - current.solve_seconds,
        )
        return messages


def _has_new_hidden_items(snapshot: Snapshot, previous: Snapshot | None) -> bool:
    if previous is None or snapshot.hidden_slots is None:
        return False
    return previous.hidden_slots is None or not np.array_equal(
        snapshot.hidden_slots, previous.hidden_slots
    )


def _get_unidentified_names(snapshot: Snapshot | None) -> set[str]:
    coefficients = snapshot.coefficients if snapshot is not None else None
    return {name for name, value in (coefficients or {}).items() if not value.identified}
