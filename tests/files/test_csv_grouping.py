"""Grouped CSV rows against the rows that the csv module reads."""

import gzip
import random
from collections import Counter
from contextlib import ExitStack

import pytest

from streamrank.common.errors import EventError
from streamrank.config.read_options import FileOptions
from streamrank.files import csv_grouping, delimited
from streamrank.files.lines import open_file
from streamrank.formats.tables.batch import ReadProgress
from streamrank.formats.tables.normalization import normalize_chunks

CELLS = [
    "a",
    " b",
    "é ",
    "",
    'c"d',
    'c""d',
    '"c""d"',
    '"x,y"',
    ' "p\r\nq" ',
    '""',
    "0123456789" * 2,
]
IRREGULAR_LINES = ["a", "a,b,c,d,e", "a,b,c,,", '"a" "b",c,d', '"a"b,c,d', "z" * 300 + ",b,c", '"a']


@pytest.fixture(autouse=True)
def _small_buffers(monkeypatch):
    monkeypatch.setattr(delimited, "GROUP_FROM_BYTES", 0)
    monkeypatch.setattr(csv_grouping, "_BLOCK_BYTES", 101)
    monkeypatch.setattr(csv_grouping, "_GROUP_CELLS", 150)
    monkeypatch.setattr(csv_grouping, "_GROUP_VALUES", 21)
    monkeypatch.setattr(csv_grouping, "_CHUNK_ROWS", 20)


def count_rows(path, is_grouped):
    """Return the count of each row or the error, and whether every chunk was grouped."""
    counts, is_complete = Counter(), True
    with open_file(path) as opened, ExitStack() as stack:
        table = delimited.CsvTable(opened, FileOptions(), stack, ReadProgress())
        chunks = table.read_grouped_rows([0, 2], (0, 1)) if is_grouped else table.read_rows([0, 2])
        try:
            for rows in normalize_chunks(chunks, table):
                is_complete &= rows.repeats is not None
                for index in range(len(rows)):
                    key = rows.cells[0][index], rows.cells[2][index]
                    counts[key] += 1 if rows.repeats is None else rows.repeats[index]
        except EventError as error:
            return str(error), False
    return counts, is_complete


@pytest.mark.parametrize("irregular_line", [None, *IRREGULAR_LINES])
def test_grouped_rows_equal_those_of_the_csv_module(write_file, irregular_line):
    for seed in range(12):
        rng = random.Random(seed)
        lines = [",".join(rng.choices(CELLS, k=rng.choice([0, 3, 3, 4]))) for _ in range(200)]
        if irregular_line:
            lines.insert(rng.randrange(201), irregular_line)
        text = "Tïtle\nwinner,note,loser,extra"
        text += "".join(rng.choice(["\n", "\r\n", "\r"]) + line for line in lines)
        content = (text + rng.choice(["", "\n", "\r"])).encode(rng.choice(["utf-8", "utf-8-sig"]))
        path = write_file(gzip.compress(content) if seed % 3 == 0 else content)
        counts, is_complete = count_rows(path, is_grouped=True)
        assert counts == count_rows(path, is_grouped=False)[0]
        assert is_complete or irregular_line
