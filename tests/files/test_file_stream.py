import gzip
import io
import json
import threading

import pytest

from streamrank.common.errors import StreamrankError
from streamrank.files.sink import FileSink
from streamrank.files.stream_sources import FileSource, PipeSource
from streamrank.formats.dead_letters import create_dead_letters

A, B, C = b'{"a": 1}\n', b'{"b": 2}\n', b'{"c": 3}\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.jsonl"


@pytest.fixture
def source_factory(path, tmp_path):
    sources = []

    def open_source(offset=0, batch_records=100):
        sources.append(FileSource(path, tmp_path, batch_records, threading.Event()))
        sources[-1].seek({"file": {0: offset}} if offset else {})
        return sources[-1]

    yield open_source
    for source in sources:
        source.close()


def read_values(source):
    values = [value for records in source.read(0) for value in records.values]
    if source.error:
        raise source.error
    return values


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_a_line_counts_once_and_only_when_it_is_complete(path, source_factory):
    path.write_bytes(A + B[:4])
    source = source_factory()
    assert read_values(source) == [A]
    assert read_values(source) == []
    append_bytes(path, B[4:-1])
    assert read_values(source) == [B[:-1]]
    append_bytes(path, b"\n" + C)
    assert read_values(source) == [C]


def test_offsets_are_bytes_and_a_restart_resumes_at_an_offset(path, source_factory):
    path.write_bytes(b"\xef\xbb\xbf" + A + b"\r\n" + B + C)
    (records,) = source_factory(batch_records=3).read(0)
    assert (records.values, records.offsets.tolist(), records.next_offset) == ([A, B], [0, 14], 23)
    (records,) = source_factory(23).read(0)
    assert records.values == [C]
    assert records.get_record(0).headers == (("line", b"4"),)


def rotate_file(path):
    path.rename(path.with_suffix(".1"))
    path.write_bytes(C * 3)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "change",
    [lambda path: path.write_bytes(A), lambda path: path.write_bytes(B + B + C), rotate_file],
    ids=["truncated", "edited", "rotated"],
)
def test_a_change_to_counted_lines_stops_the_service(path, source_factory, change, restart):
    path.write_bytes(A + B)
    source = source_factory()
    assert read_values(source) == [A, B]
    change(path)
    with pytest.raises(StreamrankError, match="no longer starts with"):
        read_values(source_factory(len(A + B)) if restart else source)


def test_a_file_may_be_replaced_by_a_longer_copy(path, source_factory):
    path.write_bytes(A)
    source = source_factory()
    assert read_values(source) == [A]
    (temporary_path := path.with_suffix(".draft")).write_bytes(A + B)
    temporary_path.replace(path)
    assert read_values(source) == [B]


def test_a_gzip_file_is_rejected_with_a_remedy(path, source_factory):
    path.write_bytes(gzip.compress(A))
    with pytest.raises(StreamrankError, match="--input -"):
        read_values(source_factory())


def test_counts_from_kafka_are_not_mixed_with_a_file(path, tmp_path, source_factory):
    path.write_bytes(A)
    for source in (source_factory(), PipeSource(path, tmp_path, 10)):
        with pytest.raises(StreamrankError, match=r"other input \(votes\)"):
            source.seek({"votes": {0: 5}})


def test_a_pipe_is_read_in_bounded_batches_to_its_end(path, tmp_path):
    path.write_bytes(A + B + b"\n" + C[:-1])
    source = PipeSource(path, tmp_path, 2)
    source.seek({"pipe": {0: 10}})
    offsets = []
    while not source.is_at_end():
        batch = [offset for records in source.read(1) for offset in records.offsets]
        assert len(batch) <= 2
        offsets += batch
    assert offsets == [10, 11, 13]


def test_a_dead_letter_read_again_after_a_crash_is_stored_once(path, tmp_path, source_factory):
    path.write_bytes(A + b"\xff oops\n")
    for _ in range(2):
        (records,) = source_factory().read(0)
        messages = list(create_dead_letters(records, 1, [(records.values[1], "broken")], 1 << 20))
        FileSink(io.BytesIO(), tmp_path / "dead.jsonl").write(messages, {})
    stored = json.loads((tmp_path / "dead.jsonl").read_bytes())
    assert stored == {"line": 2, "error": "broken", "value": "\\xff oops"}


def test_an_unfinished_last_line_is_not_lag(path, source_factory):
    path.write_bytes(A + B[:4])
    source = source_factory()
    assert (read_values(source), read_values(source)) == ([A], [])
    assert source.get_lag() == {"file": {0: 0}}
    append_bytes(path, B[4:])
    assert source.get_lag()["file"][0] > 0


def test_a_pipe_returns_long_lines_one_at_a_time(path, tmp_path):
    path.write_bytes((b"x" * (3 << 20) + b"\n") * 4)
    source, line_counts = PipeSource(path, tmp_path, 100), []
    source.seek({})
    while not source.is_at_end():
        line_counts.append(sum(len(records.values) for records in source.read(1)))
        assert source.get_lag()["pipe"][0] <= 1
    assert (max(line_counts), sum(line_counts)) == (1, 4)
