"""A temporary file of pickled values, for input that is needed again but may not fit in memory."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any


class FileSpool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, value: object) -> int:
        """Append `value` and return its offset. All writes must precede the first read."""
        offset = self._file.tell()
        pickle.dump(value, self._file)
        return offset

    def read(self, offset: int) -> Any:
        self._file.seek(offset)
        return pickle.load(self._file)


@contextmanager
def open_spool() -> Iterator[FileSpool]:
    with tempfile.TemporaryFile(prefix="streamrank-") as file:
        yield FileSpool(file)
