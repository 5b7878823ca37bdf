"""`memcpy` for kernels. A loop over bytes is several times slower on short strings."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic  # type: ignore[untyped-decorator]
def copy_bytes(
    _typing: Any, target: Any, target_start: Any, source: Any, source_start: Any, size: Any
) -> Any:
    """Copy `size` bytes between two contiguous uint8 arrays, without bounds checking."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def get_address(index: int) -> Any:
            array = context.make_array(signature.args[index])(context, builder, arguments[index])
            if context.enable_boundscheck:  # under the fuzzer
                end = builder.add(arguments[index + 1], arguments[4])
                limit = builder.add(array.nitems, array.nitems.type(1))
                for offset in (arguments[index + 1], end):
                    cgutils.do_boundscheck(context, builder, offset, limit)
            return builder.gep(array.data, [arguments[index + 1]])

        cgutils.raw_memcpy(builder, get_address(0), get_address(2), arguments[4], 1)

    return types.void(target, types.intp, source, types.intp, types.intp), generate_code
