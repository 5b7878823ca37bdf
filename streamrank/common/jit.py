"""Decorators that compile kernels: cached on disk, without the GIL, and typed for mypy."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from streamrank.common.kernel_cache import enable_cache

F = TypeVar("F", bound=Callable[..., object])

# The CPython wrapper takes most of the compile time, so functions that only kernels call omit it.
_NO_WRAPPER = {"_nrt": False, "no_cpython_wrapper": True}
_REORDER_FLAGS = {"reassoc", "contract", "nsz"}


def _compile_kernel(function: F, **options: Any) -> F:
    dispatcher = njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    enable_cache(dispatcher, _compile_kernel)
    return cast(F, dispatcher)


def jit_kernel(function: F) -> F:
    """Compile a function that may allocate arrays."""
    return _compile_kernel(function)


def jit_no_alloc(function: F) -> F:
    """Compile a function that allocates no arrays.

    Without reference counting, passing a tuple of arrays to another kernel has no overhead.
    """
    return _compile_kernel(function, _nrt=False)


def jit_inline(function: F) -> F:
    """Compile a small function into the kernels that call it. Python cannot call it."""
    return _compile_kernel(function, forceinline=True, **_NO_WRAPPER)


def jit_inline_fastmath(function: F) -> F:
    """Compile as `jit_inline` does, and allow floating-point sums to be reordered."""
    return _compile_kernel(function, forceinline=True, fastmath=_REORDER_FLAGS, **_NO_WRAPPER)


def jit_internal(function: F) -> F:
    """Compile a larger function once, for kernels to call. Python cannot call it."""
    return _compile_kernel(function, **_NO_WRAPPER)


def jit_fastmath(function: F) -> F:
    """Compile as `jit_no_alloc` does, and allow sums to be reordered for vectorization."""
    return _compile_kernel(function, _nrt=False, fastmath=_REORDER_FLAGS)


def jit_polymorphic(function: F) -> F:
    """Keep `function` as Python, for NumPy arrays, and let kernels inline it for scalars."""
    register_jitable(error_model="numpy", forceinline=True, _nrt=False)(function)
    return function


@intrinsic  # type: ignore[untyped-decorator]
def prefetch_element(_typing: Any, array: Any, row: Any) -> Any:
    """Start loading `array[row]` into the CPU cache, in a kernel. `row` may be out of range."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        view = context.make_array(array)(context, builder, arguments[0])
        index = context.cast(builder, arguments[1], row, types.intp)
        offset = builder.mul(index, builder.extract_value(view.strides, 0))
        address = builder.gep(builder.bitcast(view.data, cgutils.voidptr_t), [offset])
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        callee = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        flags = map(cgutils.int32_t, (0, 3, 1))  # read, high locality, data cache
        builder.call(callee, [address, *flags])

    return types.void(array, row), generate_code
