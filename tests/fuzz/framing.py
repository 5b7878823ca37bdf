"""Fuzz target for Kafka record batches. The CRC is recomputed, so corruption reaches the parser."""

import numpy as np
from crc32c import crc32c
from kafka.record.default_records import DefaultRecordBatchBuilder

from streamrank.kafka.fetch.batches import CorruptBatchError, PartitionFetch


def build_batch(base_offset, values, codec=0, timestamp=5000, transactional=False):
    builder = DefaultRecordBatchBuilder(2, codec, transactional, 7, 0, 0, 1 << 30)
    for delta, value in enumerate(values):
        builder.append(delta, timestamp, b"key", value, [("name", None)])
    return base_offset.to_bytes(8, "big") + bytes(builder.build())[8:]


def read_batches(data, offset=0, aborted=(), **limits):
    parts = PartitionFetch.scan_batches("t", 0, offset, data, aborted).unpack_parts(**limits)
    return [part.to_records() for part in parts]


def corrupt_batch(rng, data):
    data = bytearray(data)
    for _ in range(rng.randrange(1, 4)):
        position, size = rng.randrange(len(data)), rng.choice([1, 1, 1, 4, 11])
        byte = rng.choice([0, 1, 0x20, 0x30, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        data[position : position + size] = bytes([byte]) * size
    if rng.random() < 0.3:
        del data[rng.randrange(21, len(data)) :]
        data[8:12] = (len(data) - 12).to_bytes(4, "big")
    data[17:21] = crc32c(data[21:]).to_bytes(4, "big")
    return bytes(data)


def run_round(rng, outcomes):
    batches, expected = [], []
    for _ in range(rng.randrange(1, 4)):
        values = [rng.choice([None, b"", b"v" * rng.randrange(300)]) for _ in range(3)]
        codec = rng.choice([0, 0, 0, 1, 2, 3, 4])
        batches.append(build_batch(len(expected), values, codec, 1, rng.random() < 0.5))
        expected += [value or b"" for value in values]
    offset = rng.randrange(3)
    parts = read_batches(b"".join(batches), offset)
    assert [value for part in parts for value in part.values] == expected[offset:]

    corrupt_index = rng.randrange(len(batches))
    batches[corrupt_index] = corrupt_batch(rng, batches[corrupt_index])
    try:
        aborted = rng.choice([[], [(0, 7)], [(3, 7), (1, 9)]])
        parts = read_batches(b"".join(batches), offset, aborted)
        for records in parts:
            assert len(records.values) == len(records.offsets) == len(records.timestamps)
            assert np.isfinite(records.timestamps).all() and (records.offsets >= offset).all()
            for index, value in enumerate(records.values):
                assert (records.get_record(index).value or b"") == value
        outcomes["read"] += 1
    except CorruptBatchError:
        outcomes["rejected"] += 1
