"""Limits the time that publishing takes from ingestion, and the bytes that it sends."""

import math

from streamrank.config.task_options import TaskOptions

# Messages are sent outside the task, so sending is charged at an estimate of Kafka's cost.
_SECONDS_PER_TRANSACTION = 0.01
_SECONDS_PER_MESSAGE = 20e-6
_SECONDS_PER_BYTE = 1 / 100e6

_CAUGHT_UP_SHARE = 0.8  # without a backlog, latency matters more than throughput
_FULL_COPY_SHARE = 0.1

# Below either rate a round's fixed cost exceeds that of its events, so rounds are further apart.
_LOW_EVENTS_PER_SECOND, _LOW_EVENTS_PER_ITEM_SECOND = 500, 0.01
_LOW_RATE_INTERVAL_SECONDS, _MAX_INTERVAL_FACTOR = 0.18, 4  # the factor is of `publish_interval`
_BURST_ROUNDS = 2  # after a pause, this many further rounds are not delayed

_FINAL_BYTES_PER_SECOND, _FINAL_BURST_BYTES = 10_000, 250_000  # for all boards together
_MAX_FINAL_DEBT_SECONDS = 30.0

_MIN_DEFERRED_BYTES = 10_000  # a smaller snapshot message is sent with every version
_SNAPSHOT_BYTES_PER_SECOND, _SNAPSHOT_BYTES_PER_EVENT = 40_000, 56  # for each board


def estimate_send_seconds(message_count: int, total_bytes: int) -> float:
    return message_count * _SECONDS_PER_MESSAGE + total_bytes * _SECONDS_PER_BYTE


def _clamp_outlier(seconds: float, previous_seconds: float) -> float:
    """Bound a one-off stall (compilation, a suspended process), which `1 / share` would amplify."""
    return min(seconds, max(1.0, 4 * previous_seconds))


class _TokenBucket:
    """A rate limit whose costs and `burst` are in seconds."""

    def __init__(self, burst: float, max_debt: float) -> None:
        self.next_time = -math.inf  # the earliest time of the next use
        self._burst, self._max_debt = burst, max_debt

    def record_use(self, now: float, cost: float) -> None:
        self.next_time = min(max(self.next_time, now - self._burst) + cost, now + self._max_debt)


class PublishRateLimiter:
    """After c seconds of work, the next work of that kind starts c / share seconds later."""

    def __init__(self, options: TaskOptions) -> None:
        self.next_copy_time = -math.inf  # the earliest start of a deferrable full copy
        self.has_low_rate = False  # of the events in the last slice that published any
        self._options = options
        self._slice_start = self._event_slice_start = -math.inf
        self._slice_cost = self._copy_cost = 0.0
        self._has_sent = False
        interval = min(_LOW_RATE_INTERVAL_SECONDS, _MAX_INTERVAL_FACTOR * options.publish_interval)
        self._low_rate_interval = interval
        self._event_rounds = _TokenBucket(_BURST_ROUNDS * interval, interval)
        burst_seconds = _FINAL_BURST_BYTES / _FINAL_BYTES_PER_SECOND
        self._final_bytes = _TokenBucket(burst_seconds, _MAX_FINAL_DEBT_SECONDS)

    @property
    def next_event_time(self) -> float:
        """The earliest start of a slice for new events."""
        return self._event_rounds.next_time if self.has_low_rate else -math.inf

    @property
    def next_final_time(self) -> float:
        """The time from which a large board's final version is not deferred to save bytes."""
        return self._final_bytes.next_time

    def get_next_slice_time(self, is_idle: bool, has_backlog: bool) -> float:
        """Return the earliest start of the next time slice of solving and publishing."""
        share = self._options.publish_share
        if is_idle:
            share = 1.0
        elif not has_backlog:
            share = max(share, _CAUGHT_UP_SHARE)
        interval = self._options.publish_interval if self._has_sent else 0.0
        return self._slice_start + max(interval, self._slice_cost / share)

    def record_slice(self, start: float, seconds: float, has_sent: bool) -> None:
        self._slice_start, self._has_sent = start, has_sent
        commit_seconds = _SECONDS_PER_TRANSACTION if has_sent else 0.0
        self._slice_cost = _clamp_outlier(seconds, self._slice_cost) + commit_seconds

    def record_events(self, start: float, event_count: int, item_count: int) -> None:
        """Record a slice that published `event_count` new events, on boards of `item_count`."""
        seconds = min(start - self._event_slice_start, self._low_rate_interval)
        low_rate = max(_LOW_EVENTS_PER_SECOND, _LOW_EVENTS_PER_ITEM_SECOND * item_count)
        self.has_low_rate = event_count < low_rate * seconds
        self._event_slice_start = start
        if self.has_low_rate:
            self._event_rounds.record_use(start, self._low_rate_interval)

    def record_final_version(self, start: float, total_bytes: int) -> None:
        self._final_bytes.record_use(start, total_bytes / _FINAL_BYTES_PER_SECOND)

    def record_full_copy(self, start: float, seconds: float) -> None:
        cost = _clamp_outlier(seconds, self._copy_cost)
        self._copy_cost = max(self._copy_cost, cost)  # small boards may come between large ones
        self.next_copy_time = max(self.next_copy_time, start) + cost / _FULL_COPY_SHARE


class SnapshotSchedule:
    """Spaces a board's snapshot messages by their size, since each one repeats the top items.

    The next message is due after a time or a number of events, both proportional to that size.
    """

    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._limits: dict[str, tuple[float, int]] = {}  # a time, and the board's event count
        self._deferred: dict[str, float] = {}  # the due time, if the last version had no message
        self._min_due_time = math.inf  # a lower bound

    @property
    def due_time(self) -> float:
        """A lower bound of the time at which a deferred message is due, or infinity."""
        return self._min_due_time if self._deferred else math.inf

    def is_deferred(self, name: str) -> bool:
        return name in self._deferred

    def defer_if_early(self, name: str, now: float, event_count: int) -> bool:
        """Defer the message of board `name` and return True, unless it is due."""
        due_time, due_count = self._limits.get(name, (-math.inf, 0))
        if now >= due_time or event_count >= due_count:
            return False
        self._min_due_time = min(self.due_time, due_time)
        self._deferred[name] = due_time
        return True

    def record_message(self, name: str, now: float, event_count: int, size: int) -> None:
        self._deferred.pop(name, None)
        if size > _MIN_DEFERRED_BYTES:
            seconds = min(size / _SNAPSHOT_BYTES_PER_SECOND, self._max_seconds)
            self._limits[name] = now + seconds, event_count + size // _SNAPSHOT_BYTES_PER_EVENT

    def pop_due_names(self, now: float) -> list[str]:
        if now < self.due_time:
            return []
        names = [name for name, due_time in self._deferred.items() if due_time <= now]
        for name in names:
            del self._deferred[name]
        self._min_due_time = min(self._deferred.values(), default=math.inf)
        return names
