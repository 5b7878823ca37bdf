"""Recovers the original record from a dead letter."""

import hashlib
from dataclasses import dataclass

from msgspec.structs import replace

from streamrank.formats import dead_letters
from streamrank.formats.messages import Message
from streamrank.formats.records import Record

IDENTITY_BYTES = 16
GENERATION_HEADER = "streamrank.generation"  # absent in generation 1
_CONTEXT_HEADERS = [
    dead_letters.ERROR_PREFIX + name
    for name in ("topic", "partition", "offset", "exception.message")
]
# The headers that follow the original ones, in order. All but `_CONTEXT_HEADERS` are optional.
_ADDED_HEADERS = (
    dead_letters.REASON_HEADER,
    dead_letters.INDEX_HEADER,
    dead_letters.TIMESTAMP_HEADER,
    *_CONTEXT_HEADERS,
    dead_letters.TRUNCATED_HEADER,
    GENERATION_HEADER,
)


@dataclass(frozen=True)
class DeadLetter:
    """A rejected record, with its position in the input."""

    record: Record
    topic: str
    partition: int
    offset: int
    reason: str | None  # None if the release that wrote it recorded no reason
    error_message: str
    is_truncated: bool
    identity: bytes  # equal if one generation has read the event's record twice
    generation: int


def add_generation_header(message: Message, generation: int) -> Message:
    """Return `message`, with the header that names `generation` if it is a dead letter."""
    if message.stream != "dead" or generation == 1:
        return message
    return replace(message, headers=(*message.headers, (GENERATION_HEADER, b"%d" % generation)))


def parse_dead_letter(stored: Record, location: str) -> DeadLetter | None:
    """Return None if `stored` is no dead letter. `location` is unique in the dead-letter topic."""
    headers, added = list(stored.headers), {}
    for name in reversed(_ADDED_HEADERS):
        if headers and headers[-1][0] == name:
            added[name] = (headers.pop()[1] or b"").decode(errors="replace")
    try:
        topic, partition, offset, error_message = (added[name] for name in _CONTEXT_HEADERS)
        position = int(partition), int(offset)
        generation = int(added.get(GENERATION_HEADER, 1))
        timestamp = added.get(dead_letters.TIMESTAMP_HEADER)
        timestamp_ms = stored.timestamp_ms if timestamp is None else int(timestamp)
    except (KeyError, ValueError):
        return None
    reason = added.get(dead_letters.REASON_HEADER)
    # A release that wrote no reason wrote no index either, and one record may repeat an event.
    index = added.get(dead_letters.INDEX_HEADER, "0") if reason else location
    origin = f"{generation}/{topic}/{partition}/{offset}/{timestamp_ms}/{index}/".encode()
    identity = hashlib.blake2b(origin + (stored.value or b""), digest_size=IDENTITY_BYTES).digest()
    record = Record(stored.key, stored.value, tuple(headers), timestamp_ms)
    is_truncated = dead_letters.TRUNCATED_HEADER in added
    return DeadLetter(
        record, topic, *position, reason, error_message, is_truncated, identity, generation
    )
