"""The on-disk cache of compiled kernels, and the precompiled kernels that the package ships.

numba's cache checks only the kernel's own source file, although callees, global constants and
tuple layouts from other files are compiled into the kernel. This one checks those too. It finds
them through the kernel's bytecode and signature, so it needs no list of modules.

Each overload is one file, which is named by digests of all that determines its code and is written
atomically. There is no index, so concurrent processes cannot pair a signature with the wrong code.
"""

import hashlib
import inspect
import pickle
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import config, serialize
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

PRECOMPILED_DIRECTORY = Path(__file__).parents[1] / "precompiled"
loaded_paths: set[Path] = set()  # the files from which this process has loaded kernels

_PACKAGE_NAME = __name__.partition(".")[0]
_X86_V3 = "x86-64-v3"
_X86_V3_FEATURES = {"+avx", "+avx2", "+bmi", "+bmi2", "+f16c", "+fma", "+lzcnt", "+movbe"}
_CHECKSUM_BYTES = 4


def enable_cache(dispatcher: Any, compiler: Callable[..., object]) -> None:
    """Load `dispatcher` from disk, and save it if any cache directory is writable.

    `compiler` is the function that created it, whose source file holds the compiler options.
    """
    dispatcher._cache = _KernelCache(dispatcher.py_func, compiler)


@cache
def select_portable_cpu(cpu_name: str, features: str) -> str:
    """Return the LLVM CPU name of the precompiled kernels that the given CPU can run."""
    is_x86_v3 = cpu_name == _X86_V3 or set(features.split(",")) >= _X86_V3_FEATURES
    return _X86_V3 if is_x86_v3 else "generic"


class _KernelCache(NullCache):  # type: ignore[misc]
    def __init__(self, function: FunctionType, compiler: Callable[..., object]) -> None:
        self._function = function
        self._compiler_hash = _hash_file(compiler.__code__.co_filename)
        _hash_file(function.__code__.co_filename)  # read it now, as imported
        self._prefix = f"{function.__module__}.{function.__name__}.{sys.implementation.cache_tag}"

    @property
    def cache_path(self) -> str | None:
        """The writable cache directory, if there is one."""
        path = self._function.__code__.co_filename
        for locator_class in CompileResultCacheImpl._locator_classes:
            if locator := locator_class.from_function(self._function, path):
                return str(locator.get_cache_path())
        return None

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load without importing numba's compiler, which takes longer than a small fit."""
        rtsys.initialize(context)
        for path in self._list_candidates(signature, context.codegen().magic_tuple()):
            if payload := _read_payload(path):
                loaded_paths.add(path)
                return CompileResult._rebuild(context, *payload)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Save `result`, and delete the files of other versions of the kernel's source."""
        directory = self.cache_path
        if directory is None or result.library.has_dynamic_globals:  # addresses in this process
            return
        path = Path(directory, self._get_file_name(signature, result.codegen.magic_tuple()))
        with suppress(OSError):  # a full disk only causes another compilation
            _write_payload(path, result._reduce())
            for other in path.parent.glob(f"{self._prefix}.*.nbc"):
                if not other.name.startswith(self._get_versioned_prefix()):
                    other.unlink(missing_ok=True)

    def _list_candidates(self, signature: Any, target: tuple[str, str, str]) -> Iterator[Path]:
        triple, cpu_name, features = target
        portable_target = triple, select_portable_cpu(cpu_name, features), ""
        yield PRECOMPILED_DIRECTORY / self._get_file_name(signature, portable_target)
        if directory := self.cache_path:
            yield Path(directory, self._get_file_name(signature, target))

    def _get_versioned_prefix(self) -> str:
        # Callees may be defined after the kernel, so they are looked up only now.
        hashes = self._compiler_hash, _hash_call_graph(self._function)
        return f"{self._prefix}.{_compute_digest(hashes, numba.__version__)}"

    def _get_file_name(self, signature: Any, target: tuple[str, str, str]) -> str:
        options = config.BOUNDSCHECK, int(config.OPT), config.DEBUGINFO_DEFAULT
        digest = _compute_digest(_describe_type(signature), target, options)
        return f"{self._get_versioned_prefix()}.{digest}.nbc"


def _compute_digest(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()


def _read_payload(path: Path) -> Any:
    """Return None if the file is unreadable or corrupt, or names a class that no longer exists."""
    with suppress(OSError, ImportError, AttributeError):
        content = path.read_bytes()
        data = content[_CHECKSUM_BYTES:]
        if data and zlib.crc32(data) == int.from_bytes(content[:_CHECKSUM_BYTES]):
            return pickle.loads(data)
    return None


def _write_payload(path: Path, payload: object) -> None:
    data = serialize.dumps(payload)
    temporary_path = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(zlib.crc32(data).to_bytes(_CHECKSUM_BYTES) + data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _describe_type(numba_type: Any) -> object:
    """Include field names: numba's type names ignore a reordering of fields of one type."""
    if not isinstance(numba_type, tuple | list | types.BaseTuple):
        return str(numba_type)
    members = [_describe_type(member) for member in numba_type]
    if isinstance(numba_type, types.BaseNamedTuple):
        tuple_class = numba_type.instance_class
        return tuple_class.__module__, tuple_class.__qualname__, numba_type.fields, members
    return members


@cache
def _hash_file(path: str) -> int:
    with open(path, "rb") as file:
        return zlib.crc32(file.read())


@cache
def _hash_call_graph(root: FunctionType) -> int:
    """Compute a checksum of `root` and of every function that it calls, transitively."""
    functions, checksum = [root], 0
    for function in functions:
        description, callees = _describe_function(function)
        checksum = zlib.crc32(description, checksum)
        functions += [callee for callee in callees if callee not in functions]
    return checksum


@cache
def _describe_function(function: FunctionType) -> tuple[bytes, list[FunctionType]]:
    """Return its file's checksum with the values of its constants, and its direct callees."""
    names = list(dict.fromkeys(_list_names(function.__code__)))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += function.__defaults__ or ()
    parts: list[object] = [_hash_file(function.__code__.co_filename)]
    callees: list[FunctionType] = []
    for value in values:
        if isinstance(value, np.ndarray):
            parts.append((value.dtype, value.shape, zlib.crc32(value.tobytes())))
        elif isinstance(value, int | float | str | bytes | np.generic | np.dtype):
            parts.append(value)
        elif isinstance(value, tuple):
            values += value
        elif isinstance(value, type):
            parts.append((value.__qualname__, getattr(value, "_fields", None)))
        elif isinstance(value, ModuleType):
            if _is_in_package(value.__name__):
                attributes = [vars(value)[name] for name in names if name in vars(value)]
                values += [a for a in attributes if not any(a is v for v in values)]
        elif callable(value):
            callee = inspect.unwrap(value)  # dispatchers and intrinsics wrap a Python function
            if isinstance(callee, FunctionType) and _is_in_package(callee.__module__):
                callees.append(callee)
    return repr(parts).encode(), callees


def _list_names(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that `code` and its nested functions refer to."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _is_in_package(module_name: str) -> bool:
    return module_name.partition(".")[0] == _PACKAGE_NAME
