"""Groups the equal rows of a large CSV file in bounded memory, in a background thread."""

from codecs import BOM_UTF8
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np

from streamrank.common.array_types import Ints
from streamrank.common.columns import DictionaryColumn
from streamrank.files import cell_encoding
from streamrank.files.cell_encoding import BATCH_ROWS, CellDictionary, CsvBlock
from streamrank.files.lines import InputFile, open_file, translate_read_errors
from streamrank.formats.tables.batch import ReadProgress
from streamrank.formats.tables.rows import RowChunk
from streamrank.storage.hashing import PADDING_BYTES, create_hash_table, reserve_keys

_BLOCK_BYTES = 4 << 20  # a longer record is irregular
_GROUP_CELLS = 1 << 25  # the cells that are grouped together
_GROUP_VALUES = 1 << 21  # the distinct values after which a group ends
_CHUNK_ROWS = 1 << 21
_MIN_NEW_CELLS = 1 << 12


class CsvFormat(NamedTuple):
    separator: str
    width: int  # the header's cell count
    header_bytes: int  # up to the first record, without a byte-order mark


class CsvGrouper:
    """Reads UTF-8 records up to the first irregular one. On exit it stops its thread."""

    def __init__(
        self,
        opened: InputFile,
        csv_format: CsvFormat,
        columns: Sequence[int],
        progress: ReadProgress,
    ) -> None:
        self.record_count = 0  # read so far, including blank lines
        self.is_complete = False  # whether every record has been read
        self._opened, self._format, self._columns = opened, csv_format, list(dict.fromkeys(columns))
        self._progress, self._is_cancelled = progress, False
        self._pool = ThreadPoolExecutor(1, "group")

    def __enter__(self) -> Self:
        self._chunks = self._generate_chunks()
        self._future = self._pool.submit(next, self._chunks, None)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_cancelled = True
        self._pool.shutdown()
        self._chunks.close()
        self._progress.set_fraction(None)

    def iterate_chunks(self) -> Iterator[RowChunk]:
        """Yield the chunks, preparing the next while the caller processes the current one."""
        while (rows := self._future.result()) is not None:
            self._future = self._pool.submit(next, self._chunks, None)
            yield rows

    def _generate_chunks(self) -> Generator[RowChunk, None, None]:
        encoder = GroupEncoder(len(self._columns))
        with open_file(self._opened.path, self._opened.encoding) as opened:
            self._progress.get_fraction = opened.get_fraction_read
            block, offset, status = self._create_block(opened), 0, cell_encoding.END_OF_TEXT
            while status != cell_encoding.IRREGULAR_RECORD and not self._is_cancelled:
                if status == cell_encoding.END_OF_TEXT:
                    self.is_complete = block.is_last
                    if block.is_last or block.size - offset == _BLOCK_BYTES:
                        break
                    block, offset = self._read_block(opened, block, offset), 0
                status, offset, record_count = encoder.encode_records(block, offset)
                self.record_count += record_count
                if encoder.is_full:
                    yield from encoder.drain_chunks(self._columns)
        if not self._is_cancelled:
            yield from encoder.drain_chunks(self._columns)

    def _create_block(self, opened: InputFile) -> CsvBlock:
        """Skip the header of `opened`, and return an empty block."""
        has_mark = opened.encoding == "utf-8-sig" and opened.head.startswith(BOM_UTF8)
        with translate_read_errors(self._opened.name):
            opened.stream.read(self._format.header_bytes + has_mark * len(BOM_UTF8))
        column_indices = np.full(self._format.width, -1)
        column_indices[self._columns] = np.arange(len(self._columns))
        text = np.zeros(_BLOCK_BYTES + 1 + PADDING_BYTES, np.uint8)
        separator = ord(self._format.separator)
        return CsvBlock(text, 0, False, separator, column_indices, max(self._columns) + 1)

    def _read_block(self, opened: InputFile, block: CsvBlock, offset: int) -> CsvBlock:
        """Return the text of `block` from `offset` on, followed by more of the file."""
        text, size = block.text, block.size - offset
        text[:size] = text[offset : block.size]
        with translate_read_errors(self._opened.name):
            size += (byte_count := opened.stream.readinto(text[size:_BLOCK_BYTES].data))
        text[size] = ord("\n")
        return block._replace(size=size, is_last=not byte_count)


class GroupEncoder:
    """Collects dictionary-encoded rows, and then merges the equal ones."""

    def __init__(self, column_count: int) -> None:
        self._column_count = column_count
        self._batch_cells = np.empty((BATCH_ROWS * column_count, 4), np.uint64)
        self._clear_rows()

    def _clear_rows(self) -> None:
        shape = _GROUP_CELLS // self._column_count, self._column_count
        self._codes, self._row_count = np.empty(shape, np.int32), 0
        self._table, self._value_counts = create_hash_table(), np.zeros(shape[1], np.int64)
        self._values: list[list[str]] = [[] for _ in range(self._column_count)]

    @property
    def is_full(self) -> bool:
        return self._row_count == len(self._codes) or self._value_counts.sum() >= _GROUP_VALUES

    def encode_records(self, block: CsvBlock, offset: int) -> tuple[int, int, int]:
        """Add records from `offset` on. Return the status, the next offset and the record count."""
        value_count = int(self._value_counts.sum())
        capacity = max(value_count // 4, _MIN_NEW_CELLS) + len(self._batch_cells)
        self._table = reserve_keys(self._table, value_count + capacity)
        new_cells = np.empty((capacity, 3), np.int64)
        dictionary = CellDictionary(self._table, self._value_counts, new_cells, self._batch_cells)
        status, offset, row_count, blank_count, new_count = cell_encoding.encode_records(
            block, offset, dictionary, self._codes[self._row_count :]
        )
        self._row_count += row_count
        text = block.text.data
        for column, start, end in zip(*new_cells[:new_count].T.tolist(), strict=True):
            cell = str(text[start:end], "utf-8", "surrogateescape")
            self._values[column].append(cell[1:].replace('""', '"') if cell[:1] == '"' else cell)
        return status, offset, row_count + blank_count

    def drain_chunks(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        """Remove the rows, and yield the distinct ones in the order of their codes."""
        values = self._values
        bit_counts = [max(len(column_values) - 1, 0).bit_length() for column_values in values]
        groups = _merge_equal_rows(self._codes[: self._row_count], bit_counts)
        self._clear_rows()
        for codes, repeats, distinct_count in groups:
            cells = {
                column: DictionaryColumn(values[index], codes[index].astype(np.intp, copy=False))
                for index, column in enumerate(columns)
            }
            chunk = RowChunk(cells, np.full(len(repeats), -1), repeats, distinct_count)
            yield chunk if len(chunk) == distinct_count else chunk.select_rows(slice(None))


def _merge_equal_rows(codes: Ints, bit_counts: list[int]) -> Iterator[tuple[list[Ints], Ints, int]]:
    """Yield chunks of the distinct rows of `codes`: their columns, their counts, and the total.

    No rows are merged if a row's `bit_counts` exceed a word, since few are then equal.
    """
    if sum(bit_counts) >= 64 or not len(codes):
        for start in range(0, len(codes), _CHUNK_ROWS):
            rows = codes[start : start + _CHUNK_ROWS]
            yield list(rows.T), np.ones(len(rows), np.int64), len(codes)
        return
    keys: Ints = codes[:, 0].astype(np.int32 if sum(bit_counts) < 32 else np.int64)
    for column, bit_count in enumerate(bit_counts[1:], 1):
        keys <<= bit_count
        keys |= codes[:, column]
    del codes
    keys.sort()
    is_first = np.append(True, keys[1:] != keys[:-1])
    distinct_count = int(np.count_nonzero(is_first))
    step = _CHUNK_ROWS * len(keys) // distinct_count
    is_first[::step] = True
    for start in range(0, len(keys), step):
        starts = np.flatnonzero(flags := is_first[start : start + step])
        distinct_keys = keys[start:][starts]
        columns: list[Ints] = []
        for bit_count in reversed(bit_counts):
            columns.append(distinct_keys & (1 << bit_count) - 1)
            distinct_keys >>= bit_count
        yield columns[::-1], np.diff(starts, append=len(flags)), distinct_count
