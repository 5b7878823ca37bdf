"""Each test runs a copy of the package, with a few small kernels added, in new processes."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numba.core.registry import cpu_target

import streamrank
from streamrank.common.kernel_cache import select_portable_cpu

MODULES = {
    "probe_constants": "OFFSET = 100\n",
    "probe_layout": "from collections import namedtuple\nPair = namedtuple('Pair', 'left right')\n",
    "probe_callee": """
from streamrank.common.jit import jit_inline
from streamrank.probe_constants import OFFSET

@jit_inline
def transform(value):
    return 2 * value + OFFSET
""",
    "probe": """
from streamrank import probe_layout
from streamrank.cli.compiling import announce_compiling
from streamrank.common.jit import jit_kernel
from streamrank.probe_callee import transform

@jit_kernel
def compute(pair):
    return transform(pair.left)

with announce_compiling():
    print(compute(probe_layout.Pair(1, 5)), len(compute.stats.cache_hits))
""",
}


@pytest.fixture
def package(tmp_path):
    directory, ignore = (
        tmp_path / "streamrank",
        shutil.ignore_patterns("__pycache__", "precompiled"),
    )
    shutil.copytree(Path(streamrank.__file__).parent, directory, ignore=ignore)
    for name, source in MODULES.items():
        (directory / f"{name}.py").write_text(source)
    return directory


def run_probe(package, **variables):
    """Return the kernel's result, whether it was loaded from the cache, and standard error."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command, env = [sys.executable, "-B", "-m", "streamrank.probe"], environment | variables
    result = subprocess.run(command, cwd=package.parent, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    value, hit_count = map(int, result.stdout.split())
    return value, hit_count > 0, result.stderr


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_kernels_run_uncached_when_no_directory_is_writable(package):
    # A file in place of the directory also blocks the root user, unlike permissions.
    blocker = package / "__pycache__"
    blocker.touch()
    value, _, errors = run_probe(package, HOME=str(blocker), XDG_CACHE_HOME=str(blocker))
    assert value == 102
    assert "set NUMBA_CACHE_DIR" in errors


def test_the_cache_is_invalidated_by_exactly_what_is_compiled_in(package):
    assert run_probe(package)[:2] == (102, False)
    replace_text(package / "probe_constants.py", "100", "100\nUNUSED = 1")
    replace_text(package / "model" / "chain.py", "import numpy", "# edited\nimport numpy")
    assert run_probe(package)[:2] == (102, True)
    for module, old, new, expected in [
        ("probe_callee", "2 *", "3 *", 103),
        ("probe_constants", "100", "200", 203),
        ("probe_layout", "left right", "right left", 215),
    ]:
        replace_text(package / f"{module}.py", old, new)
        assert run_probe(package)[:2] == (expected, False)


def test_a_cached_signature_may_name_a_module_that_has_been_renamed(package):
    run_probe(package)
    (package / "probe_layout.py").rename(package / "probe_tuples.py")
    replace_text(package / "probe.py", "probe_layout", "probe_tuples")
    assert run_probe(package)[:2] == (102, False)


def list_cache_files(package):
    return list((package / "__pycache__").glob("*.nbc"))


def test_a_corrupt_file_is_replaced_and_an_outdated_one_is_deleted(package):
    run_probe(package)
    for path in (paths := list_cache_files(package)):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0xFF
        path.write_bytes(data)
    assert run_probe(package)[:2] == (102, False)
    assert run_probe(package)[:2] == (102, True)
    replace_text(package / "probe_constants.py", "100", "200")
    assert run_probe(package)[:2] == (202, False)
    assert len(list_cache_files(package)) == len(paths) == 2


def test_concurrent_processes_keep_the_code_of_each_signature(package):
    replace_text(package / "probe.py", "Pair(1, 5)", "Pair(VALUE, 5)")
    header = "import os, numpy\nVALUE = numpy.array([257, 1], 'u2').view(os.environ['DTYPE'])[0]\n"
    replace_text(package / "probe.py", "from streamrank import", f"{header}from streamrank import")
    dtypes = {"u1": 1, "u2": 257, "u4": 65793}
    with ThreadPoolExecutor(len(dtypes)) as pool:
        for is_cached in (False, True):
            results = pool.map(lambda dtype: run_probe(package, DTYPE=dtype)[:2], dtypes)
            assert list(results) == [(2 * value + 100, is_cached) for value in dtypes.values()]


def test_precompiled_kernels_load_only_for_their_source_and_options(package):
    _, cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    cpu_name = select_portable_cpu(cpu_name, features)
    run_probe(package, NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES="")
    (blocker := package / "__pycache__").rename(package / "precompiled")
    blocker.touch()
    read_only = {"HOME": str(blocker), "XDG_CACHE_HOME": str(blocker)}
    assert run_probe(package, **read_only) == (102, True, "")
    assert run_probe(package, NUMBA_BOUNDSCHECK="1", **read_only)[:2] == (102, False)
    replace_text(package / "probe_constants.py", "100", "200")
    assert run_probe(package, **read_only)[:2] == (202, False)


def test_a_cpu_without_avx2_does_not_load_kernels_that_use_it():
    features = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+sse4.2"
    assert select_portable_cpu("haswell", features) == "x86-64-v3"
    assert select_portable_cpu("haswell", features.replace("+avx2", "-avx2")) == "generic"
    assert select_portable_cpu("neoverse-n1", "+neon") == "generic"
