"""Logs the first rejection of each reason, with an example and the remedy."""

import logging

from streamrank.pipeline.view import IngestStats

log = logging.getLogger(__name__)

REMEDIES = {
    "json": "send each record as UTF-8 JSON: one event, or an array of events",
    "shape": 'send objects such as {"winner": "a", "loser": "b"} or {"ranking": ["a", "b", "c"]}',
    "ambiguous": "give each event the fields of one shape only",
    "id": "give items, boards and event ids as non-empty strings or integers",
    "limit": "send smaller events or records, or raise the option that the error names",
    "outside": 'list every winner and every ranked item in "items"',
    "duplicate": "name each item once in an event",
    "members": "send at least two items, or set --no-choice if one item may be shown alone",
    "weight": 'send a positive, finite "weight", or omit it',
    "ts": 'send "ts" as ISO 8601 or epoch seconds, and record timestamps as epoch milliseconds',
    "no_choice": "set --no-choice to count events in which nothing was chosen; "
    "stored counts must then be rebuilt",
    "conflict": "give each event its own id, or retract the earlier event before correcting it",
    "feature": 'send one finite number per side in "features" for each name in --features',
    "teams": "rank teams with --estimator asr-mle, and without --set-prior",
}


class RejectionLog:
    """Remembers which reasons it has logged."""

    def __init__(self) -> None:
        self._logged_reasons: set[str] = set()

    def log_new_reasons(self, ingest_stats: IngestStats) -> None:
        """Log one warning for each reason that `ingest_stats` shows for the first time."""
        for reason, example in ingest_stats.first_rejections.items():
            if reason not in self._logged_reasons:
                self._logged_reasons.add(reason)
                log.warning(
                    "first invalid event with reason %s, at offset %d of %s, partition %d: %s. "
                    "It starts with %r. Remedy: %s. Each such event is a dead letter, and counts "
                    "in streamrank_rejected_events_total",
                    reason,
                    example.offset,
                    example.topic,
                    example.partition,
                    example.message,
                    example.value.decode(errors="replace"),
                    REMEDIES.get(reason, "correct the producer"),
                )
