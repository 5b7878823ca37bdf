"""The owner of the join's tables and names: capacity, compaction and serialization."""

from collections.abc import Mapping
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from streamrank.common.array_types import Ints, RecordArray
from streamrank.pipeline.join import tables
from streamrank.pipeline.join.matching import MAX_IMPRESSION_ITEMS
from streamrank.pipeline.join.names import NameTable
from streamrank.pipeline.join.tables import CLICK, ENTRY_COUNT, HEAP_SIZE, IMPRESSION, MEMBER

_MIN_CAPACITY = 1024


class _OpenEntries(NamedTuple):
    impressions: RecordArray
    members: RecordArray
    clicks: RecordArray
    names: list[str]


class JoinStore:
    def __init__(self) -> None:
        # "" is the default board. Indices are valid until the next `reserve_capacity`.
        self.name_table = NameTable([""])
        empty = (np.zeros(0, dtype) for dtype in (IMPRESSION, MEMBER, CLICK))
        self._build_tables(_OpenEntries._make([*empty, self.name_table.names]))

    @property
    def open_impression_count(self) -> int:
        return int(self.tables.impressions.counts[HEAP_SIZE])

    @property
    def member_count(self) -> int:
        """The number of stored members, including those of closed impressions."""
        last = self._get_entries(self.tables.impressions)[-1:]
        return int(last["start"].sum()) + int(last["size"].sum())

    @property
    def nbytes(self) -> int:
        """The allocated bytes, including spare capacity."""
        impressions, clicks, members, *indexes = self.tables
        arrays = [*impressions, *clicks, members, *(array for index in indexes for array in index)]
        return sum(array.nbytes for array in arrays) + self.name_table.nbytes

    def reserve_capacity(self, impression_count: int, member_count: int, click_count: int) -> None:
        """Compact the tables if the new rows do not fit, or if most entries have expired."""
        impressions, clicks = self.tables.impressions, self.tables.clicks
        stored_count = impressions.counts[ENTRY_COUNT] + clicks.counts[ENTRY_COUNT]
        open_count = impressions.counts[HEAP_SIZE] + clicks.counts[HEAP_SIZE]
        if (
            impressions.counts[ENTRY_COUNT] + impression_count > len(impressions.entries)
            or clicks.counts[ENTRY_COUNT] + click_count > len(clicks.entries)
            or self.member_count + member_count > len(self.tables.members)
            or stored_count > 2 * open_count + _MIN_CAPACITY
        ):
            self._build_tables(
                self._copy_open_entries(), impression_count, member_count, click_count
            )

    def find_waiting_records(self) -> Ints:
        """Return the record sequence number of each open click without a match, in order."""
        clicks = self._get_entries(self.tables.clicks)
        records: Ints = clicks["record"][clicks["is_open"] & (clicks["impression"] < 0)]
        return records

    def export_arrays(self) -> dict[str, NDArray[Any]]:
        impressions, members, clicks, names = self._copy_open_entries()
        text = np.frombuffer(orjson.dumps(names), np.uint8)
        return {"impressions": impressions, "members": members, "clicks": clicks, "names": text}

    def load_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Raise ValueError for inconsistent `arrays`, since the kernels do no bounds checking."""
        impressions = arrays["impressions"].astype(IMPRESSION, casting="equiv")
        members = arrays["members"].astype(MEMBER, casting="equiv")
        clicks = arrays["clicks"].astype(CLICK, casting="equiv")
        names, sizes = orjson.loads(arrays["names"].tobytes()), impressions["size"]
        codes = np.concatenate([impressions["board"], members["item_index"], clicks["item_index"]])
        if not (
            np.all((sizes > 0) & (sizes <= MAX_IMPRESSION_ITEMS))
            and np.all(np.isin(impressions["status"], (tables.COUNTED, tables.REJECTED)))
            and sizes.sum() == len(members)
            and np.all(codes < len(names))
            and len(set(names)) == len(names)
            and set(map(type, names)) <= {str}
            and np.all(clicks["impression"] < len(impressions))
        ):
            raise ValueError("the join's arrays are inconsistent")
        self._build_tables(_OpenEntries(impressions, members, clicks, names))

    @staticmethod
    def _get_entries(table: tables.Table) -> RecordArray:
        return table.entries[: table.counts[ENTRY_COUNT]]

    def _copy_open_entries(self) -> _OpenEntries:
        impressions, clicks = map(self._get_entries, self.tables[:2])
        is_open, names = impressions["is_open"], self.name_table.names
        members = self.tables.members[: self.member_count]
        members = members.compress(np.repeat(is_open, impressions["size"]))
        # A click whose impression has closed is final. The appended cells are for the index −1.
        clicks = clicks.compress(clicks["is_open"] & np.append(is_open, True)[clicks["impression"]])
        clicks["impression"] = np.append(is_open.cumsum() - 1, -1)[clicks["impression"]]
        impressions = impressions.compress(is_open)
        columns = impressions["board"], members["item_index"], clicks["item_index"]
        is_used = np.zeros(len(names), np.bool_)
        for codes in columns:
            is_used[codes] = True
        if 2 * np.count_nonzero(is_used) < len(names):
            names, new_codes = list(compress(names, is_used.tobytes())), is_used.cumsum() - 1
            for codes in columns:
                codes[:] = new_codes[codes]
        return _OpenEntries(impressions, members, clicks, names)

    def _build_tables(
        self,
        entries: _OpenEntries,
        impression_count: int = 0,
        member_count: int = 0,
        click_count: int = 0,
    ) -> None:
        """Replace the tables, with spare capacity that amortizes the cost of this call."""
        impressions, members, clicks, names = entries
        if names is not self.name_table.names:
            self.name_table = NameTable(names)
        impressions["start"] = impressions["size"].cumsum(dtype=np.int64) - impressions["size"]
        capacity = _compute_capacity(len(impressions) + impression_count)
        click_capacity = _compute_capacity(len(clicks) + click_count) + capacity // 4
        self.tables = tables.JoinTables(
            tables.create_table(impressions, capacity),
            tables.create_table(clicks, click_capacity),
            tables.extend_array(members, _compute_capacity(len(members) + member_count)),
            *map(tables.create_index, (capacity, capacity, click_capacity)),
        )
        tables.build_indexes(self.tables)


def _compute_capacity(row_count: int) -> int:
    return row_count * 7 // 4 + _MIN_CAPACITY
