"""The item ids that a board and its snapshots share."""

import threading

_INDEX_CHUNK_SIZE = 4096  # names indexed per lock acquisition


class Catalogue:
    """A board's item ids in order of arrival. It is append-only, so snapshots share it."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._indices: dict[str, int] = {}
        self._lock = threading.Lock()

    def find_index(self, name: str, name_count: int | None = None) -> int | None:
        """Return the index of `name`, or None, after indexing at least `name_count` names.

        The index is extended on demand, so it costs nothing during ingest, and in chunks, so that
        other threads can acquire the GIL and the lock meanwhile.
        """
        end = len(self.names) if name_count is None else name_count
        for _ in range(len(self._indices), end, _INDEX_CHUNK_SIZE):
            with self._lock:
                start = len(self._indices)
                chunk = self.names[start : start + _INDEX_CHUNK_SIZE]
                self._indices.update(zip(chunk, range(start, start + len(chunk)), strict=True))
        return self._indices.get(name)

    def __reduce__(self) -> tuple[type["Catalogue"], tuple[list[str]]]:
        return Catalogue, (self.names,)
