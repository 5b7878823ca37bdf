"""CRC-32C for kernels. With tiny batches, a library call per batch would dominate the cost."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamrank.common.array_types import Bytes, RecordArray
from streamrank.common.jit import jit_no_alloc


def _build_crc_tables() -> RecordArray:
    """Build the slicing-by-8 tables of CRC-32C: row k is for a byte followed by k zero bytes."""
    row = np.arange(256, dtype=np.uint32)
    rows = []
    for _ in range(8):
        for _ in range(8):
            row = (row >> 1) ^ ((row & 1) * np.uint32(0x82F63B78))
        rows.append(row)
    return np.array(rows)


_CRC_TABLES = _build_crc_tables()


def _update_with_tables(crc: int, word: int) -> int:
    mixed = 0
    for i in range(8):
        mixed ^= _CRC_TABLES[7 - i, ((word ^ crc) >> 8 * i) & 0xFF]
    return mixed


@intrinsic  # type: ignore[untyped-decorator]
def _update_crc(_typing: Any, crc: Any, word: Any) -> Any:
    """Add the 8 bytes of a little-endian `word` to `crc`, in one instruction if the CPU has it."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *_, cpu_features = context.codegen().magic_tuple()
        if "+crc32" not in cpu_features.split(","):
            return context.compile_internal(builder, _update_with_tables, signature, arguments)
        function_type = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        name = "llvm.x86.sse42.crc32.64.64"
        callee = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(callee, arguments)

    return types.int64(types.int64, types.int64), generate_code


@jit_no_alloc
def compute_checksum(data: Bytes, position: int, stop: int) -> int:
    crc = 0xFFFFFFFF
    while position + 8 <= stop:
        word: Any = 0
        for i in range(8):  # compiles to one load
            word |= np.int64(data[np.uint64(position + i)]) << 8 * i
        crc, position = _update_crc(crc, word), position + 8
    for index in range(position, stop):
        crc = _CRC_TABLES[0, (crc ^ data[np.uint64(index)]) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF
