"""Record batches from kafka-python's own builder, valid and corrupt. No broker is needed."""

import gc
import random
import struct
import tracemalloc
import weakref
from dataclasses import replace

import cramjam
import pytest
import zstandard
from crc32c import crc32c
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.util import encode_varint
from msgspec import structs

from streamrank.formats.records import Record
from streamrank.kafka.fetch import batches, checksum, decompression, framing, snappy
from streamrank.kafka.fetch.batches import CorruptBatchError, PartitionFetch
from tests.fuzz.framing import build_batch, read_batches
from tests.pipeline.driver import TaskDriver

WIN = b'{"winner": "a", "loser": "b"}'


def test_the_checksum_without_the_cpu_instruction_is_crc32c():
    data, crc = random.Random(0).randbytes(800), 0xFFFFFFFF
    for (word,) in struct.iter_unpack("<q", data):
        crc = int(checksum._update_with_tables(crc, word))
    assert crc ^ 0xFFFFFFFF == crc32c(data)


@pytest.mark.parametrize("memory_bytes", [200 << 20, 2 << 30, 64 << 30])
def test_bulk_parts_are_small_relative_to_the_memory_limit(memory_bytes):
    values = [b"x" * 10_000] * 600
    (part,) = PartitionFetch.scan_batches("t", 0, 0, build_batch(0, values)).unpack_parts()
    parts = list(part.split_bulk_parts(20_000, batches.select_bulk_bytes(memory_bytes)))
    assert sum(map(len, parts)) == len(values)
    assert max(part.size for part in parts) <= max(1 << 20, memory_bytes / 1024)
    assert (parts[0].size > 1 << 20) == (memory_bytes > 1 << 30)


def test_the_checksum_is_crc32c_at_every_length():
    data = random.Random(0).randbytes(100)
    array = batches._to_readonly_array(data)
    for size in range(97):
        assert checksum.compute_checksum(array, 3, 3 + size) == crc32c(data[3 : 3 + size])


def test_a_last_batch_that_is_truncated_is_left_for_the_next_fetch():
    first, second = build_batch(0, [b"a", b"b"]), build_batch(2, [b"c"])
    for size in range(len(second)):
        (records,) = read_batches(first + second[:size])
        assert (records.values, records.next_offset) == ([b"a", b"b"], 2)


def test_any_flipped_bit_under_the_checksum_is_reported():
    data = build_batch(40, [b"a", b"b"])
    for bit in range(17 * 8, len(data) * 8):
        corrupt = bytearray(data)
        corrupt[bit // 8] ^= 1 << bit % 8
        with pytest.raises(CorruptBatchError, match="offset 40 on, fails its checksum"):
            read_batches(corrupt, 40)


def test_a_highly_compressed_fetch_is_decompressed_in_parts():
    value = b"x" * (5 << 20)
    parts = read_batches(b"".join(build_batch(offset, [value], codec=4) for offset in range(5)))
    assert [records.next_offset for records in parts] == [2, 4, 5]
    assert [actual for records in parts for actual in records.values] == [value] * 5


def test_a_record_without_a_timestamp_is_not_dated_1970():
    (records,) = read_batches(build_batch(0, [b"a"]) + build_batch(1, [b"b"], timestamp=-1))
    assert records.timestamps[0] == 5
    assert records.timestamps[1] > 1.7e9
    assert records.get_record(1).headers == (("name", None),)


blobs = st.none() | st.binary(max_size=20) | st.integers(0, 400).map(bytes)
entries = st.tuples(
    st.integers(1, 200),  # the offset gap, as after compaction
    st.integers(0, 2**42),
    st.builds(Record, blobs, blobs, st.lists(st.tuples(st.text(), blobs), max_size=2).map(tuple)),
)
logs = st.lists(st.tuples(st.integers(0, 4), st.lists(entries, min_size=1, max_size=4)), max_size=4)


@settings(deadline=None)
@given(logs, st.integers(0, 1000))
def test_arbitrary_records_round_trip(log, position):
    data, written, base_offset = b"", [], 0
    for codec, members in log:
        builder, delta = DefaultRecordBatchBuilder(2, codec, False, -1, -1, -1, 1 << 30), -1
        for gap, timestamp_ms, record in members:
            delta += gap
            builder.append(delta, timestamp_ms, record.key, record.value, list(record.headers))
            expected = structs.replace(record, timestamp_ms=timestamp_ms)
            offset, value = base_offset + delta, record.value or b""
            written.append((offset, timestamp_ms / 1000, value, expected))
        data += base_offset.to_bytes(8, "big") + bytes(builder.build())[8:]
        base_offset += delta + 1
    parts = read_batches(data, position)
    actual = [
        (part.offsets[i], part.timestamps[i], value, part.get_record(i))
        for part in parts
        for i, value in enumerate(part.values)
    ]
    assert actual == [entry for entry in written if entry[0] >= position]
    assert parts[-1].next_offset == max(base_offset, position)


def replace_body(data, body):
    data = bytearray(data[: framing.HEADER_BYTES] + body)
    data[8:12] = (len(data) - 12).to_bytes(4, "big")
    data[17:21] = crc32c(data[21:]).to_bytes(4, "big")
    return bytes(data)


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(batches, "_DECOMPRESSED_BYTES", 20_000)
    monkeypatch.setattr(decompression, "_CHUNK_BYTES", 3000)


@pytest.mark.parametrize("codec", [1, 2, 3, 4])
def test_a_large_batch_is_read_in_slices_from_any_offset(codec, small_slices):
    rng = random.Random(codec)
    values = [b"%d" % index + b" " * rng.choice([0, 300, 9000]) for index in range(200)]
    data = build_batch(0, values[:2], codec) + build_batch(2, values[2:199], codec)
    data += build_batch(199, values[199:])
    for offset in (0, 2, 3, 101, 198, 199):
        parts = read_batches(data, offset)
        assert [value for part in parts for value in part.values] == values[offset:]
        assert max(sum(map(len, part.values)) for part in parts) < 60_000
        for part in parts:  # a restart from `next_offset` neither skips nor repeats a record
            assert part.offsets.tolist() == list(range(offset, part.next_offset))
            offset = part.next_offset


@pytest.mark.parametrize("codec", [1, 2, 3, 4])
def test_an_oversized_record_is_one_dead_letter_and_its_neighbours_count(codec, small_slices):
    oversized = WIN + b" " * 400_000
    data = build_batch(0, [WIN + b" " * 99_000, oversized, WIN], codec) + build_batch(3, [WIN])
    task = TaskDriver().task

    (dead_letter,) = task.ingest_batch(read_batches(data, max_record_bytes=100_000), 10.0)

    headers = dict(dead_letter.headers)
    assert (dead_letter.key, dead_letter.value) == (b"key", oversized[:16384])
    assert dead_letter.timestamp_ms == 5000
    assert (headers["__connect.errors.offset"], headers["name"]) == (b"1", None)
    assert 0 < int(headers["streamrank.truncated"]) - len(oversized) < 30
    assert b"over max_record_bytes" in headers["__connect.errors.exception.message"]
    assert (task.view.ingest_stats.events, task.view.ingest_stats.rejected) == (3, {"limit": 1})
    assert task.offsets == {"t": {0: 4}}
    later_parts = read_batches(data, 2, max_record_bytes=100_000)
    assert not any(part.rejection_message for part in later_parts)


def test_the_malformed_end_of_a_large_batch_is_one_rejected_record_from_any_offset(small_slices):
    values = [b"x" * 9000] * 10
    body = build_batch(0, values[:6])[framing.HEADER_BYTES :] + bytes(50_000)
    data = replace_body(build_batch(0, values, codec=4), zstandard.compress(body))
    data += build_batch(10, [WIN])
    for offset in (0, 4, 6):
        parts = read_batches(data, offset)
        valid_offsets = [i for part in parts if not part.rejection_message for i in part.offsets]
        assert valid_offsets == [*range(offset, 6), 10]
        rejected = [(p.offsets.tolist(), p.next_offset) for p in parts if p.rejection_message]
        assert rejected == [([6], 10)]


def test_a_record_of_a_gigabyte_is_skipped_in_bounded_memory():
    size, win = 1 << 30, build_batch(0, [WIN, WIN])[framing.HEADER_BYTES :]
    prefix = bytearray()
    for number in (size + 10, 0, 0, 0, -1, size):  # length, attributes, deltas, key, value length
        encode_varint(number, prefix.append)
    body = zstandard.compress(prefix) + zstandard.compress(bytes(size >> 6)) * 64
    body += zstandard.compress(b"\0" + win[len(win) // 2 :])
    data = replace_body(build_batch(0, [b"x" * 1000] * 2, codec=4), body)
    read_batches(build_batch(0, [WIN + b" " * (9 << 20)], codec=4))  # loads the kernels
    tracemalloc.start()
    try:
        oversized, neighbour, _ = read_batches(data)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()
    assert "1,073,741,834 bytes" in oversized.rejection_message
    assert (neighbour.values, neighbour.offsets.tolist()) == ([WIN], [1])


def test_a_raw_snappy_block_is_decompressed_in_bounded_chunks(monkeypatch):
    monkeypatch.setattr(snappy, "_CHUNK_BYTES", 5000)
    rng = random.Random(0)
    words = [rng.randbytes(size) for size in (1, 5, 9, 70, 300, 3000)]
    uncompressed = b"".join(rng.choice([*words, rng.randbytes(80)]) for _ in range(1000))
    block = memoryview(bytes(cramjam.snappy.compress_raw(uncompressed)))

    chunks = list(decompression.decompress_chunks(2, block))

    assert b"".join(chunks) == uncompressed
    assert max(map(len, chunks)) < 5000 + 65_536 < len(uncompressed) / 4  # a literal is never split
    with pytest.raises(ValueError, match="declares"):
        list(decompression.decompress_chunks(2, block[:-1]))


def test_a_replayed_read_time_replaces_a_missing_timestamp():
    data = build_batch(0, [WIN], timestamp=-1)
    (part,) = PartitionFetch.scan_batches("t", 0, 0, data).unpack_parts()
    records = replace(part, read_time=1234.5).to_records()
    assert (records.timestamps.tolist(), records.read_time) == ([1234.5], 1234.5)
    assert records.get_record(0).timestamp_ms is None


def test_a_part_is_freed_without_the_cycle_collector():
    (part,) = PartitionFetch.scan_batches("t", 0, 0, build_batch(0, [WIN])).unpack_parts()
    reference = weakref.ref(part.cached_records)
    gc.disable()  # the service runs it rarely
    try:
        del part
        assert reference() is None
    finally:
        gc.enable()


def test_a_small_batch_cannot_exhaust_memory():
    body = zstandard.compress(bytes(16 << 20)) * 256  # 4 GiB
    data = replace_body(build_batch(0, [b"x" * 1000], codec=4), body)
    read_batches(build_batch(0, [WIN]))  # loads the kernels
    tracemalloc.start()
    try:
        assert read_batches(data)[0].rejection_message
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()
