"""Output messages as every sink receives them."""

from typing import Literal

import msgspec

OutputStream = Literal["snapshots", "weights", "dead"]
Headers = tuple[tuple[str, bytes | None], ...]

_HEADER_FRAMING = 10  # two lengths, each a varint of up to five bytes


class Message(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """One record to publish. A value of None is a tombstone.

    `kafka/record_batches.py` depends on the order of the fields.
    """

    stream: OutputStream
    key: bytes | None
    value: bytes | None
    headers: Headers = ()
    timestamp_ms: int | None = None  # None means the time of sending

    @property
    def size(self) -> int:
        """The bytes that count towards the size limit."""
        return len(self.key or b"") + len(self.value or b"") + measure_headers(self.headers)


def measure_headers(headers: Headers) -> int:
    """Return the bytes of `headers` that count towards the size limit."""
    size = _HEADER_FRAMING * len(headers)
    for name, value in headers:
        size += len(name.encode()) + len(value or b"")
    return size
