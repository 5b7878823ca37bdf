import gzip

import pytest

from streamrank.common.errors import StreamrankError
from streamrank.files import lines
from streamrank.files.lines import read_lines

TEXT = '{"a": "é"}\n\n  \n{"b": "\u2028"}\n{"c": 3}'
NUMBERED = [(1, '{"a": "é"}'), (4, '{"b": "\u2028"}'), (5, '{"c": 3}')]


@pytest.mark.parametrize("block_bytes", [1, 7, 1 << 20])
@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        (TEXT + "\n\n").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids=["plain", "blank-end", "bom-crlf", "utf-16", "gzip"],
)
def test_lines_do_not_depend_on_encoding_or_blocks(write_file, monkeypatch, content, block_bytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes)
    assert [
        (number, value.decode())
        for block in read_lines(write_file(content, "events"))
        for number, value in zip(block.get_line_numbers(), block.get_values(), strict=True)
    ] == NUMBERED


def test_a_truncated_gzip_file_is_rejected(tmp_path):
    (path := tmp_path / "events.gz").write_bytes(gzip.compress(TEXT.encode())[:-9])
    with pytest.raises(StreamrankError, match="truncated gzip"):
        list(read_lines(path))


def test_an_oversized_line_is_rejected_with_its_number(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 1 << 20)
    (path := tmp_path / "events").write_bytes(b"{}\n" + b"x" * (3 << 20))
    with pytest.raises(StreamrankError, match="line 2: longer than 1 MiB"):
        list(read_lines(path))
