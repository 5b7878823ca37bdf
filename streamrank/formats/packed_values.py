"""Record values in one buffer, in the format in which `marshal` writes the elements of a list."""

import marshal
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streamrank.common.array_types import Bytes, Ints

VALUE_TAG, VALUE_HEADER_BYTES = ord("s"), 5  # the tag, then the length in little-endian order


class PackedValues(Sequence[bytes]):
    """Creates `bytes` objects only on access. The header of value i is at packed[bounds[i]]."""

    def __init__(self, packed: Bytes, bounds: Ints) -> None:
        self.packed, self.bounds = packed, bounds

    @classmethod
    def from_values(cls, values: Sequence[bytes]) -> "PackedValues":
        if isinstance(values, PackedValues):
            return values
        packed = bytearray(marshal.dumps(list(values), 2))  # version 2 writes no references
        # The list's own header has the size of a value's.
        bounds = np.append(0, measure_values(values)) + VALUE_HEADER_BYTES
        return cls(np.frombuffer(packed, np.uint8), bounds.cumsum())

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[bytes]:
        # Loading a marshalled list is the fastest way to create many bytes objects.
        body = self.packed[self.bounds[0] : self.bounds[-1]].data
        values: list[bytes] = marshal.loads(b"[" + len(self).to_bytes(4, "little") + body)
        return iter(values)

    def __getitem__(self, index: Any) -> Any:
        selected = range(len(self.bounds) - 1)[index]
        if isinstance(selected, int):
            return marshal.loads(self.packed[self.bounds[selected] :].data)
        if selected.step != 1 or not selected:
            return [self[i] for i in selected]
        return PackedValues(self.packed, self.bounds[selected.start : selected.stop + 1])


def measure_values(values: Sequence[bytes]) -> Ints:
    """Return the byte count of each of `values`."""
    if isinstance(values, PackedValues):
        return np.diff(values.bounds) - VALUE_HEADER_BYTES
    return np.fromiter(map(len, values), np.int64, len(values))
