"""Patches kafka-python's private classes so that `poll()` returns whole fetch responses.

The library still finds leaders, runs fetch sessions, tracks positions and detects truncation.
"""

import ssl
from collections.abc import Iterator
from functools import partial
from typing import Any

from kafka import KafkaConsumer
from kafka.consumer.fetcher import Fetcher
from kafka.errors import KafkaConnectionError
from kafka.protocol.frame import KafkaBytes
from kafka.protocol.parser import KafkaProtocol

from streamrank.kafka.fetch.batches import PartitionFetch

_RECEIVE_BUFFER_BYTES = 1 << 20


def enable_bulk_fetch(consumer: KafkaConsumer) -> KafkaConsumer:
    """Make a new consumer's `poll()` return one `PartitionFetch` per partition, not records."""
    consumer._fetcher.__class__ = _BulkFetcher
    connect = consumer._manager._connect

    async def connect_with_large_buffer(node: object, connection: Any, **options: object) -> None:
        await connect(node, connection, **options)
        if transport := connection.transport:
            buffer = memoryview(bytearray(_RECEIVE_BUFFER_BYTES))
            transport._sock_recv = partial(
                _receive_into_buffer, transport._sock, connection.parser, buffer
            )
            connection.parser.__class__ = _ZeroCopyParser

    consumer._manager._connect = connect_with_large_buffer
    return consumer


class _BulkFetcher(Fetcher):  # type: ignore[misc]
    class PartitionRecords(Fetcher.PartitionRecords):  # type: ignore[misc]
        def _unpack_records(
            self, partition: Any, records: Any, *_: object
        ) -> Iterator[PartitionFetch]:
            aborted = [(t.first_offset, t.producer_id) for t in self.aborted_transactions]
            fetched = PartitionFetch.scan_batches(
                partition.topic, partition.partition, self.fetch_offset, records._buffer, aborted
            )
            if fetched.next_offset > self.fetch_offset:
                self.next_fetch_offset = fetched.next_offset
                self.leader_epoch = fetched.leader_epoch
                self.bytes_read = len(fetched.data)  # moves the partition to the end of the queue
                yield fetched
            self.drain()

    def fetch_records(self, *args: object, **kwargs: object) -> tuple[object, bool]:
        # The library sleeps when no fetch is in flight, even if that is because one just completed.
        records, is_idle = super().fetch_records(*args, **kwargs)
        return records, is_idle and not self._completed_fetches


def _receive_into_buffer(
    socket: Any, parser: Any, buffer: memoryview
) -> tuple[memoryview, Exception | None]:
    """Replace the library's 4 KiB reads, each of which releases and reacquires the GIL.

    The rest of a partly received frame is read in place. Only its last byte is then returned,
    which lets the parser finish the frame.
    """
    # A short read would leave decrypted bytes in a TLS socket, where `select` misses them.
    frame = None if isinstance(socket, ssl.SSLSocket) else parser._rbuffer
    target = buffer if frame is None else memoryview(frame)[frame.tell() :]
    try:
        size = socket.recv_into(target)
    except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
        return buffer[:0], None
    except OSError as error:
        return buffer[:0], KafkaConnectionError(error)
    if frame is not None and size:
        frame.seek(frame.tell() + size - 1)
        buffer[0], size = target[size - 1], 1
    return buffer[:size], None if size else KafkaConnectionError("socket disconnected")


class _ZeroCopyParser(KafkaProtocol):  # type: ignore[misc]
    def _process_response(self, frame: KafkaBytes) -> object:
        frame.__class__ = _ZeroCopyFrame
        return super()._process_response(frame)


class _ZeroCopyFrame(KafkaBytes):  # type: ignore[misc]
    def read(self, nbytes: int | None = None) -> object:
        """Return a view of the response body, which the library would copy twice."""
        return memoryview(self)[self.tell() :] if nbytes is None else super().read(nbytes)
