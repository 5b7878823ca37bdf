import runpy
from types import SimpleNamespace

import pytest

from streamrank.cluster.runtime import restrict_to_loopback


@pytest.fixture(scope="module")
def ray_address():
    """A cluster of two nodes on loopback. Commands find its token in their environment."""
    with restrict_to_loopback() as node_arguments:
        cluster = pytest.importorskip("ray.cluster_utils").Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=2, no_monitor=True, **node_arguments)
            yield cluster.address
        finally:
            cluster.shutdown()


@pytest.fixture(scope="session")
def reference_model(data):
    """An independent, dense implementation of the model's terms, stored next to the data."""
    path = data.parent / "reference_model.py"
    if not path.exists():
        pytest.skip("the parent directory of STREAMRANK_DATA has no reference_model.py")
    return SimpleNamespace(**runpy.run_path(str(path)))
