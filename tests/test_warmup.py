import subprocess
import sys

# A kernel has been compiled if Python called it, or a kernel that has been compiled does.
LIST_UNCOMPILED_KERNELS = """
import importlib, inspect, pkgutil
from numba.core.dispatcher import Dispatcher
from streamrank.warmup import warm_up

warm_up()
kernels = set()
for name in ("storage", "model", "events", "boards", "formats", "pipeline", "kafka"):
    package = importlib.import_module(f"streamrank.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        values = vars(importlib.import_module(module.name)).values()
        kernels.update(value for value in values if isinstance(value, Dispatcher))
assert len(kernels) > 50
used = [kernel for kernel in kernels if kernel.signatures]
for kernel in used:
    names, scope = kernel.py_func.__code__.co_names, kernel.py_func.__globals__
    modules = [vars(scope[name]) for name in names if inspect.ismodule(scope.get(name))]
    called = [namespace.get(name) for namespace in (scope, *modules) for name in names]
    used += [callee for callee in called if isinstance(callee, Dispatcher) and callee not in used]
print(*sorted(f"{kernel.__module__}.{kernel.__name__}" for kernel in kernels - set(used)))
"""


def test_warm_up_compiles_every_service_kernel():
    command = [sys.executable, "-c", LIST_UNCOMPILED_KERNELS]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == []
    assert result.stderr == ""
