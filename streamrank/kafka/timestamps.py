"""The range of record timestamps that a topic accepts and retains."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from streamrank.common.array_types import Flags, Ints

_MAX_AHEAD_MS = 3_600_000  # Kafka 4's default. On older brokers a later one would block retention
_USABLE_FRACTION = 0.5  # of each limit; the rest allows for clock skew, delivery and retention


@dataclass(frozen=True)
class TimestampRange:
    """Limits relative to the time of sending. The default range is empty."""

    max_age_ms: float = -math.inf
    max_ahead_ms: float = -math.inf

    @classmethod
    def from_topic_config(cls, config: Mapping[str, str]) -> Self:
        """Derive the range from `config`. An empty one (no DescribeConfigs) gives no range."""
        if not config:
            return cls()

        def get_limit(name: str) -> float:
            limit = float(config.get(name) or -1)
            return limit if limit >= 0 else math.inf

        difference_ms = get_limit("message.timestamp.difference.max.ms")  # before Kafka 4
        before_ms = min(get_limit("message.timestamp.before.max.ms"), get_limit("retention.ms"))
        after_ms = min(get_limit("message.timestamp.after.max.ms"), _MAX_AHEAD_MS)
        return cls(*(_USABLE_FRACTION * min(ms, difference_ms) for ms in (before_ms, after_ms)))

    def contains_timestamp(self, timestamp_ms: int | Ints, now_ms: float) -> bool | Flags:
        earliest, latest = max(0, now_ms - self.max_age_ms), now_ms + self.max_ahead_ms
        return (earliest <= timestamp_ms) & (timestamp_ms <= latest)
