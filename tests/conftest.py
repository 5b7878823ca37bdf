import importlib.util
import os
from pathlib import Path

import pytest

# On small matrices, BLAS threads only add synchronization overhead.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

pytest_plugins = ["tests.kafka_fixtures"]

_INTEGRATION_FIXTURES = {
    "broker",
    "browser",
    "data",
    "listeners",
    "private_broker",
    "ray_address",
    "registry_url",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that `make test-unit` leaves out because of a fixture that they use."""
    for item in items:
        if _INTEGRATION_FIXTURES.intersection(item.fixturenames):
            item.add_marker("integration")


@pytest.fixture(scope="session")
def data():
    """The directory of real data sets."""
    if not os.environ.get("STREAMRANK_DATA"):
        pytest.skip("STREAMRANK_DATA does not name a directory of real data sets")
    return Path(os.environ["STREAMRANK_DATA"]).resolve()


@pytest.fixture(scope="session")
def reference(data):
    """An independent, slow implementation of the estimate, stored next to the data."""
    path = data.parent / "reference.py"
    if not path.exists():
        pytest.skip("the parent directory of STREAMRANK_DATA has no reference.py")
    spec = importlib.util.spec_from_file_location("reference", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Fail a skipped test in CI, which has every dependency, so that no skip hides a bug."""
    report = yield
    # pytest-xdist cannot send captured text that holds a lone surrogate.
    report.sections = [
        (n, t.encode(errors="backslashreplace").decode()) for n, t in report.sections
    ]
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"skipped under CI=true: {report.longrepr}"
    return report
