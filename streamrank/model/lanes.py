"""A SIMD vector type of LANES float64 values, for kernels.

A plain loop over so short a row is dominated by aliasing checks, and makes the information product
1.5 times slower. The type supports `+`, `-` and multiplication by a scalar. Arrays must be
C-contiguous, with LANES columns.
"""

import operator
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from streamrank.common.array_types import Floats

LANES = 16
_LLVM_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


def allocate_aligned_rows(row_count: int) -> Floats:
    """Allocate zeroed rows aligned to 64 bytes, so that each spans two cache lines, not three."""
    buffer = np.zeros(row_count * LANES + 8)
    return buffer[-buffer.ctypes.data % 64 // 8 :][: row_count * LANES].reshape(row_count, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("lanes")
register_model(_VectorType)(partial(models.PrimitiveModel, be_type=_LLVM_VECTOR))


def _get_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    view = context.make_array(signature.args[0])(context, builder, arguments[0])
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(view.data, _LLVM_VECTOR.as_pointer()), [row])


def _is_float_matrix(array: Any) -> bool:
    return bool((array.dtype, array.ndim, array.layout) == (types.float64, 2, "C"))


@intrinsic  # type: ignore[untyped-decorator]
def load_row(_typing: Any, array: Any, row: Any) -> Any:
    """Return `array[row]` as a vector."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_row_pointer(context, builder, signature, arguments), align=8)

    return (_VECTOR(array, row), generate_code) if _is_float_matrix(array) else None


@intrinsic  # type: ignore[untyped-decorator]
def store_row(_typing: Any, array: Any, row: Any, value: Any) -> Any:
    """Set `array[row]` to the vector `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_row_pointer(context, builder, signature, arguments)
        builder.store(arguments[2], pointer, align=8)

    return (types.void(array, row, _VECTOR), generate_code) if _is_float_matrix(array) else None


def _define_operator(operation: Any, instruction: str, left_type: Any) -> None:
    @type_callable(operation)  # type: ignore[untyped-decorator]
    def create_typer(_context: Any) -> Any:
        return lambda left, right: _VECTOR if (left, right) == (left_type, _VECTOR) else None

    @lower_builtin(operation, left_type, _VECTOR)  # type: ignore[untyped-decorator]
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        left, right = arguments
        if left_type != _VECTOR:
            first = builder.insert_element(_LLVM_VECTOR(None), left, cgutils.int32_t(0))
            left = builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(None))
        return getattr(builder, instruction)(left, right)


_define_operator(operator.add, "fadd", _VECTOR)
_define_operator(operator.sub, "fsub", _VECTOR)
_define_operator(operator.mul, "fmul", types.float64)
